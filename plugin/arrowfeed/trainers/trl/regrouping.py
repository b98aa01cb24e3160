"""Whether examples can move between the passes of an optimizer step, and leave its gradient as it is."""

import math
from typing import Any

from arrowfeed.core.errors import warn
from arrowfeed.hosts import compat
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.trainers.trl.folding_choice import folding_choice
from arrowfeed.trainers.trl.token_losses import can_weight_tokens

_DPO_LOSSES_BY_BATCH = ("aot", "aot_unpaired", "sft")


def check_regrouping(trainer: Any) -> None:
    """Raise if `max_batch_tokens` or `balance_ranks` would change the gradient, and warn if one might."""
    asked = {"balance_ranks": _obstacle_to_balancing}
    if not compat.generates(trainer):
        asked["max_batch_tokens"] = obstacle_to_regrouping
    for name, obstacle in asked.items():
        if not read_setting(trainer.args, name, None):
            continue
        if reason := obstacle(trainer):
            raise ValueError(f"{name} cannot be used here: {reason}. Change that, or leave out {name}.")
        if has_own_loss(trainer):
            warn(
                f"{name} moves examples between micro-batches. That changes the gradient if your own loss is a mean "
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
    if folding_choice(trainer).adds_a_loss:
        return "a layer of the model adds a loss of its own for each batch"
    if args.neftune_noise_alpha:
        return "neftune_noise_alpha scales its noise by the padded width of each micro-batch"
    # A trainer that generates has no max_length, and looks at the width of each batch.
    width = width_that_changes_positions(trainer.model.config)
    if not compat.generates(trainer) and (args.max_length or math.inf) > width:
        return (
            f"the model's rotary embedding changes for a whole batch when one row has over {width:,} tokens. "
            "With a max_length of at most that, it never does"
        )
    if args.optim in ("lomo", "adalomo"):
        return "LOMO changes the weights after each micro-batch"
    if args.n_gpu > 1:
        return "DataParallel splits each batch again. `accelerate launch` does not"
    if compat.is_a(trainer, "SFTTrainer") and args.label_smoothing_factor and not compat.SMOOTHS_OVER_THE_STEP:
        return "in this release of transformers, label smoothing takes a mean over each micro-batch"
    if compat.uses_vision_collator(trainer):
        return "the lengths of rows that TRL's collator makes from images are not known ahead"
    if read_setting(args, "max_batch_tokens", None) and _keeps_only_the_last_gradient(args):
        return (
            "with an offloaded optimizer, some releases of ZeRO-1 and ZeRO-2 add up gradients only if "
            "gradient_accumulation_steps is above 1"
        )
    return None


def _keeps_only_the_last_gradient(args: Any) -> bool:
    plugin = args.deepspeed_plugin
    if plugin is None or args.gradient_accumulation_steps > 1:
        return False
    zero = plugin.deepspeed_config.get("zero_optimization", {})
    return zero.get("stage") in (1, 2) and zero.get("offload_optimizer", {}).get("device", "none") != "none"


def width_that_changes_positions(config: Any) -> float:
    """Return the width of a batch above which the model turns its positions at other rates. For most it is infinite."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # Each type of layer may have its own.
        kind = rope.get("rope_type", "") if isinstance(rope, dict) else ""
        if kind == "longrope":
            return rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if "dynamic" in kind:
            return config.max_position_embeddings
    return math.inf


def _obstacle_to_balancing(trainer: Any) -> str | None:
    args = trainer.args
    if compat.generates(trainer):
        return "the lengths of completions are not known ahead, and each rank trains on those that it has made"
    if compat.is_a(trainer, "SFTTrainer") and args.world_size > 1 and not args.average_tokens_across_devices:
        return "without average_tokens_across_devices, a token's weight depends on its rank"
    if compat.is_a(trainer, "SFTTrainer") and not (trainer.model_accepts_loss_kwargs or can_weight_tokens(trainer)):
        return "this model's loss is a mean over each micro-batch, and only TRL's own loss and collator can keep that"
    return obstacle_to_regrouping(trainer)
