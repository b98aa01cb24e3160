"""What makes a TRL trainer's steps cheaper: folded batches and balanced ranks. TRL's own losses run unchanged."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import accelerate.data_loader
import torch
from datasets import Dataset
from torch.utils.data import BatchSampler

from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import warn
from arrowfeed.hosts import compat
from arrowfeed.settings.options import check_fold_batches, read_setting, tell
from arrowfeed.trainers.compat import is_sharded
from arrowfeed.training.balancing import TOKEN_COLUMNS, BalancedBatches, example_costs
from arrowfeed.training.folding.decoder import LIBRARIES
from arrowfeed.training.folding.folding import Folding, remember_source

SHARE_METRIC = "computed_token_share"
HAS_IMAGES = "the data has images"
# The losses that are a sum over an optimizer step's examples, however these fall into micro-batches.
_GRPO_SUMS = ("grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo")


class Steps:
    """Kept on the trainer, and made once it has its model."""

    def __init__(self, trainer: Any) -> None:
        setting = check_fold_batches(read_setting(trainer.args, "fold_batches", "auto"))
        self._reports = trainer.prepare_reports
        folding = Folding(
            required=setting is True,
            is_sharded=is_sharded(trainer),
            has_own_loss=_has_own_loss(trainer),
            on_stop=self._not_folded,
        )
        obstacle = "fold_batches=False" if setting is False else _obstacle(trainer, folding, setting)
        noise = None if obstacle else _noise(trainer, folding)
        if setting is True and (obstacle or noise):
            raise ValueError(f'fold_batches is True, but {obstacle or noise}. Change that, or set it to "auto".')
        folding.is_noisy = bool(trainer.args.neftune_noise_alpha)  # Its hook is attached only when training starts.
        self.folding = None if obstacle else folding
        self.folds_training = not (obstacle or noise)
        self._outcome = (
            f"off, because {obstacle}" if obstacle else f"only without gradients, because {noise}" if noise else "on"
        )

    def announce(self, args: Any) -> None:
        self._reports["train"].folding = self._outcome
        tell(args, f"  {'folding':<10} {self._outcome}")

    def stop_folding(self, reason: str) -> None:
        self.folding = None
        self._not_folded(reason)

    def _not_folded(self, reason: str) -> None:
        self.folds_training, self._outcome = False, f"off, because {reason}"
        if "train" in self._reports:
            self._reports["train"].folding = self._outcome


def steps_of(trainer: Any) -> Steps:
    if trainer._arrowfeed.steps is None:
        trainer._arrowfeed.steps = Steps(trainer)
    return trainer._arrowfeed.steps


def _models(trainer: Any) -> list[Any]:
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def _has_own_loss(trainer: Any) -> bool:
    methods = (getattr(type(trainer), name) for name in ("compute_loss", "training_step"))
    is_overridden = any(not method.__module__.startswith(LIBRARIES) for method in methods)
    return is_overridden or (trainer.compute_loss_func is not None and not compat.generates(trainer))


def _obstacle(trainer: Any, folding: Folding, setting: Any) -> str | None:
    args = trainer.args
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    reasons = {
        "fast_prepare=False": setting == "auto" and not read_setting(args, "fast_prepare", True),
        "packed rows have no padding to spare": getattr(args, "packing", False)
        or getattr(trainer, "padding_free", False),
        HAS_IMAGES: compat.has_images(trainer) or trainer._arrowfeed.has_images,
        "the adapter adds virtual tokens": any(
            config.is_prompt_learning for config in getattr(trainer.model, "peft_config", {}).values()
        ),
        "tensor or context parallelism splits the work of each row": getattr(parallelism, "non_data_parallel_size", 1)
        > 1,
        "torch.compile would build the model again for each new shape": args.torch_compile,
        "DataParallel splits each batch. `accelerate launch` does not": args.n_gpu > 1,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        return reason
    try:
        return next(filter(None, (folding.decoder_of(model).obstacle() for model in _models(trainer))), None)
    except (StopIteration, AttributeError):
        return "the model is not one of transformers'"


def _noise(trainer: Any, folding: Folding) -> str | None:
    setting = "neftune_noise_alpha" if trainer.args.neftune_noise_alpha else folding.decoder_of(trainer.model).noise
    return setting and f"{setting} is above 0, and rows would share its noise"


@contextmanager
def folding_batches(trainer: Any, inputs: Any = None, *, logs: bool = True) -> Iterator[None]:
    if (folding := steps_of(trainer).folding) is None:
        yield
        return
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    with folding.active(_models(trainer), trainer.state.global_step, labels) as tokens:
        yield
    if logs and tokens[1]:
        compat.add_metric(trainer, "train" if trainer.model.training else "eval", SHARE_METRIC, tokens[0] / tokens[1])


def with_folding(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """For a method that takes a model and a batch. GRPO's also generate, so only its log-probabilities come here."""
    if compat.generates(trainer):
        return method(*args, **kwargs)
    with folding_batches(trainer, args[1] if len(args) > 1 else kwargs.get("inputs")):
        return method(*args, **kwargs)


def compute_loss(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    inputs: Any = args[1] if len(args) > 1 else kwargs.get("inputs")
    with compat.counting_tokens_once(trainer, inputs.get("position_ids") if trainer._arrowfeed.has_images else None):
        return with_folding(trainer, method, args, kwargs)


def log_probabilities(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    with folding_batches(trainer):
        return method(*args, **kwargs)


def get_batch_samples(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """accelerate's loader moves each batch to the device. Planning a fold needs it as the collator made it."""
    send = accelerate.data_loader.send_to_device

    def sending(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return remember_source(send(batch, *args, **kwargs), batch)

    with replaced(accelerate.data_loader, "send_to_device", sending) if steps_of(trainer).folding else nullcontext():
        return method(*args, **kwargs)


def prepare_inputs(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """GRPO shuffles completions into micro-batches. Within an optimizer step, those of one prompt are put together."""
    if not (compat.generates(trainer) and steps_of(trainer).folds_training and _may_regroup(trainer)):
        return method(*args, **kwargs)
    module = sys.modules["trl.trainer.grpo_trainer"]
    batches = min(trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps)
    with replaced(module, "split_tensor_dict", partial(_split_by_prompt, module.split_tensor_dict, batches)):
        return method(*args, **kwargs)


def _may_regroup(trainer: Any) -> bool:
    args = trainer.args
    fewer, more = sorted((args.steps_per_generation, args.gradient_accumulation_steps))
    is_a_sum = (
        args.loss_type in _GRPO_SUMS
        and args.top_entropy_quantile == 1
        and not any(getattr(args, name, 0) for name in ("entropy_coef", "use_adaptive_entropy"))
    )
    return fewer > 1 and more % fewer == 0 and is_a_sum and not getattr(trainer, "aux_loss_enabled", False)


def _split_by_prompt(split: Callable[..., Any], batches_in_step: int, batch: dict[str, Any], count: int) -> Any:
    rows = len(batch["prompt_ids"])
    if any(value is not None and not torch.is_tensor(value) for value in batch.values()) or "pixel_values" in batch:
        return split(batch, count)
    prompts = batch["prompt_ids"].unique(dim=0, return_inverse=True)[1]
    steps = torch.arange(rows, device=prompts.device) // (rows // count * batches_in_step)
    order = (steps * rows + prompts).argsort(stable=True)
    return split(
        {name: value[order] if value is not None and value.ndim else value for name, value in batch.items()}, count
    )


def get_train_dataloader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    loader, config = method(*args, **kwargs), trainer.args
    if not read_setting(config, "balance_ranks", False) or config.world_size == 1:
        return loader
    shard: Any = getattr(loader, "batch_sampler", None)
    if type(getattr(shard, "batch_sampler", None)) is not BatchSampler or shard.split_batches:
        raise ValueError(
            "balance_ranks needs each rank to draw whole batches from the usual sampler. Turn it off, or leave out "
            "split_batches, dispatch_batches and any batch sampler."
        )
    costs = example_costs(trainer.train_dataset, trainer.model.config, config.max_length)
    ranks, accumulation = shard.num_processes, config.gradient_accumulation_steps
    shard.batch_sampler = BalancedBatches(shard.batch_sampler, costs, ranks, accumulation, pads=shard.even_batches)
    return loader


def check_balancing(trainer: Any) -> None:
    """Moving an example to another micro-batch must leave the step's gradient as it is."""
    args, dataset = trainer.args, trainer.train_dataset
    if not read_setting(args, "balance_ranks", False):
        return
    is_sft, losses = compat.is_a(trainer, "SFTTrainer"), getattr(args, "loss_type", None)
    by_batch = {"aot", "aot_unpaired", "sft"}.intersection(losses) if isinstance(losses, list) else ()
    is_prepared = isinstance(dataset, Dataset) and set(TOKEN_COLUMNS) & set(dataset.column_names)
    reasons = {
        "the lengths of a stream, or of rows that TRL makes while it trains, are not known ahead": not is_prepared,
        'the KL term depends on who shares a batch. loss_type="apo_zero_unpaired" has none': getattr(
            trainer, "calculate_KL", False
        ),
        f"loss_type {min(by_batch, default='')!r} depends on who shares a micro-batch": by_batch,
        "the router's auxiliary loss depends on who shares a micro-batch. router_aux_loss_coef=0 turns it off": getattr(
            trainer, "aux_loss_enabled", False
        ),
        "without average_tokens_across_devices, a token's weight depends on its rank": is_sft
        and args.world_size > 1
        and not args.average_tokens_across_devices,
        "this model's loss is a mean over each micro-batch": is_sft and not trainer.model_accepts_loss_kwargs,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise ValueError(f"balance_ranks cannot be used here: {reason}. Change that, or turn balance_ranks off.")
    if _has_own_loss(trainer):
        warn(
            "balance_ranks moves examples between micro-batches. That changes the gradient if your own loss is a mean "
            "over each micro-batch's tokens, or compares its examples."
        )
