"""Moves examples between the micro-batches of an optimizer step, where that leaves the step's gradient as it is.

`balance_ranks` does so to give each rank the same work.
"""

import math
from typing import Any

from datasets import Dataset
from torch.utils.data import BatchSampler

from arrowfeed.core.errors import warn
from arrowfeed.hosts import compat
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.training.balancing import TOKEN_COLUMNS, BalancedBatches, example_costs

_DPO_LOSSES_BY_BATCH = ("aot", "aot_unpaired", "sft")


def check_balancing(trainer: Any) -> None:
    """Raise if `balance_ranks` would change the gradient, and warn if it might."""
    if not read_setting(trainer.args, "balance_ranks", False):
        return
    if reason := _obstacle_to_balancing(trainer):
        raise ValueError(f"balance_ranks cannot be used here: {reason}. Change that, or turn balance_ranks off.")
    if has_own_loss(trainer):
        warn(
            "balance_ranks moves examples between micro-batches. That changes the gradient if your own loss is a mean "
            "over each micro-batch's tokens, or compares its examples."
        )


def obstacle_to_regrouping(trainer: Any) -> str | None:
    """Return why a step's gradient depends on which examples share a pass, or None if it does not."""
    args = trainer.args
    if getattr(trainer, "calculate_KL", False):
        return 'the KL term depends on who shares a batch. loss_type="apo_zero_unpaired" has none'
    if compat.is_a(trainer, "DPOTrainer"):
        for loss_type in _DPO_LOSSES_BY_BATCH:
            if loss_type in args.loss_type:
                return f"loss_type {loss_type!r} depends on who shares a micro-batch"
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's auxiliary loss depends on who shares a micro-batch. router_aux_loss_coef=0 turns it off"
    if args.neftune_noise_alpha:
        return "neftune_noise_alpha scales its noise by the padded width of each micro-batch"
    width = _width_that_changes_positions(trainer.model.config)
    if width is not None and (getattr(args, "max_length", None) or math.inf) > width:
        return (
            f"the model's rotary embedding changes for a whole batch when one row has over {width:,} tokens. "
            "With a max_length of at most that, it never does"
        )
    if args.optim in ("lomo", "adalomo"):
        return "LOMO changes the weights after each micro-batch"
    if args.n_gpu > 1:
        return "DataParallel splits each batch again. `accelerate launch` does not"
    if compat.is_a(trainer, "SFTTrainer") and not trainer.model_accepts_loss_kwargs:
        return "this model's loss is a mean over each micro-batch"
    return None


def _width_that_changes_positions(config: Any) -> int | None:
    """Return the width of a batch above which the model turns its positions at other rates, if there is one."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # Each type of layer may have its own.
        kind = rope.get("rope_type", "") if isinstance(rope, dict) else ""
        if kind == "longrope":
            return rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if "dynamic" in kind:
            return config.max_position_embeddings
    return None


def _obstacle_to_balancing(trainer: Any) -> str | None:
    args, dataset = trainer.args, trainer.train_dataset
    has_tokens = isinstance(dataset, Dataset) and any(name in dataset.column_names for name in TOKEN_COLUMNS)
    if compat.generates(trainer) or not has_tokens:
        return "the lengths of a stream, or of rows that TRL makes while it trains, are not known ahead"
    if compat.is_a(trainer, "SFTTrainer") and args.world_size > 1 and not args.average_tokens_across_devices:
        return "without average_tokens_across_devices, a token's weight depends on its rank"
    return obstacle_to_regrouping(trainer)


def balance(trainer: Any, loader: Any) -> None:
    """Make the training loader deal each step's examples by their cost, if `balance_ranks` asks for it."""
    args = trainer.args
    if not read_setting(args, "balance_ranks", False) or args.world_size == 1:
        return
    shard: Any = getattr(loader, "batch_sampler", None)
    if type(getattr(shard, "batch_sampler", None)) is not BatchSampler or shard.split_batches:
        raise ValueError(
            "balance_ranks needs each rank to draw whole batches from the usual sampler. Turn it off, or leave out "
            "split_batches, dispatch_batches and any batch sampler."
        )
    costs = example_costs(trainer.train_dataset, trainer.model.config, args.max_length)
    ranks, accumulation = shard.num_processes, args.gradient_accumulation_steps
    shard.batch_sampler = BalancedBatches(shard.batch_sampler, costs, ranks, accumulation, pads=shard.even_batches)
