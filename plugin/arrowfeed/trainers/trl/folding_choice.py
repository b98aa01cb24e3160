"""Whether a trainer's batches are folded, and what the report says about it."""

from typing import Any

from arrowfeed.core.compat import has_compiled_part
from arrowfeed.hosts import compat
from arrowfeed.settings.options import check_switch, read_setting, tell
from arrowfeed.trainers.compat import compiles, has_own_loss, is_sharded, splits_rows
from arrowfeed.training.folding.folding import Folding, FoldingRules
from arrowfeed.training.folding.guard import ADDS_A_LOSS
from arrowfeed.training.folding.noise import NEFTUNE

HAS_IMAGES = "the data has images"


class FoldingChoice:
    """Whether a trainer's batches are folded, and why not. It is made once the trainer has its models."""

    def __init__(self, trainer: Any) -> None:
        setting = check_switch("fold_batches", read_setting(trainer.args, "fold_batches", "auto"))
        rules = FoldingRules(
            is_required=setting is True,
            is_sharded=is_sharded(trainer),
            checks_alone=trainer.args.world_size == 1 or _ranks_run_different_teachers(trainer),
            rows_may_share_noise=_joins_rows(trainer) is None,
        )
        folding = Folding(rules, on_stop=self._report_off)
        self._reports = trainer.prepare_reports
        self.folding: Folding | None = folding
        self.for_trees = folding
        """A tree has no plain form, so it is folded even where other batches are not."""
        self._outcome = "on"
        self.folds_training = self.shares_prefixes = True
        """Whether a training pass leaves out the padding, and whether it also computes a prefix once."""
        self.adds_a_loss = False
        """Whether the guard has found a loss that a layer adds for each batch. No example may then change batches."""
        if reason := _obstacle_in_settings(trainer, setting) or _obstacle_in_models(trainer, folding):
            if setting is True:
                raise ValueError(f'fold_batches is True, but {reason}. Change that, or set it to "auto".')
            self.stop_folding(reason)
        elif (noise := _noise_of(trainer, folding)) and (reason := _joins_rows(trainer)):
            self.shares_prefixes = False
            self._outcome = f"on, but training shares no prefix, because {noise} is above 0 and {reason}"

    def announce(self, args: Any) -> None:
        self._reports["train"].folding = self._outcome
        tell(args, f"  {'folding':<10} {self._outcome}")

    def report_unpaid_passes(self, args: Any) -> None:
        if self.folding is None or not self.folds_training or not self.folding.unpaid_passes:
            return
        unpaid, total = self.folding.unpaid_passes, self.folding.unpaid_passes + self.folding.folded_passes
        outcome = (
            f"{self._outcome}. {unpaid:,} of {total:,} passes ran as they were, "
            "because folding them would have saved too little on this device"
        )
        self._reports["train"].folding = outcome
        tell(args, f"  {'folding':<10} {outcome}")

    def stop_folding(self, reason: str) -> None:
        self.folding = None
        self._report_off(reason)

    def _report_off(self, reason: str) -> None:
        self.folds_training = self.shares_prefixes = False
        self.adds_a_loss = reason == ADDS_A_LOSS
        self._outcome = f"off, because {reason}"
        if "train" in self._reports:
            self._reports["train"].folding = self._outcome


def folding_choice(trainer: Any) -> FoldingChoice:
    if trainer._arrowfeed.folding_choice is None:
        trainer._arrowfeed.folding_choice = FoldingChoice(trainer)
    return trainer._arrowfeed.folding_choice


def models_of(trainer: Any) -> dict[str, Any]:
    """Return the models that the trainer runs on its batches, under the names that the report gives them."""
    models = {"the model": trainer.model}
    if getattr(trainer, "ref_model", None) is not None:
        models["the reference model"] = trainer.ref_model
    for name, teacher in getattr(trainer, "teacher_models", {}).items():
        models["the teacher" if name is None else f"the teacher {name!r}"] = teacher
    return models


def _ranks_run_different_teachers(trainer: Any) -> bool:
    """Except under ZeRO-3, a rank skips each teacher for which its micro-batch has no row."""
    is_zero_3 = getattr(trainer.args.deepspeed_plugin, "zero_stage", None) == 3
    return len(getattr(trainer, "teacher_models", {})) > 1 and not is_zero_3


def _noise_of(trainer: Any, folding: Folding) -> str | None:
    """Return the setting that makes a training pass random. The model does not show NEFTune before training starts."""
    decoder = folding.decoder_of(trainer.model)
    assert decoder is not None
    return NEFTUNE if trainer.args.neftune_noise_alpha else decoder.noise.setting


def _joins_rows(trainer: Any) -> str | None:
    """Return why the loss is not a sum with one term for each row, or None if it is."""
    args = trainer.args
    if has_own_loss(trainer):
        return "your own loss may compare rows"
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's auxiliary loss is taken over all rows together"
    if compat.is_a(trainer, "DPOTrainer") or compat.is_a(trainer, "RewardTrainer"):
        return "the loss compares the two rows of a pair"
    if getattr(trainer, "calculate_KL", False) or (compat.is_a(trainer, "RLOOTrainer") and args.beta):
        return "the KL term of one row enters the loss of others"
    if getattr(args, "top_entropy_quantile", 1) < 1 or getattr(args, "use_adaptive_entropy", False):
        return "the entropy of one row enters the loss of others"
    return None


def _obstacle_in_settings(trainer: Any, setting: bool | str) -> str | None:
    args = trainer.args
    if setting is False:
        return "fold_batches=False"
    if setting == "auto" and not read_setting(args, "fast_prepare", True):
        return "fast_prepare=False"
    is_packed = getattr(args, "packing", False) or getattr(trainer, "padding_free", False)
    if is_packed and not trainer._arrowfeed.trains_on_trees:
        return "packed rows have no padding to spare"
    if compat.uses_vision_collator(trainer) or trainer._arrowfeed.has_images:
        return HAS_IMAGES
    if any(config.is_prompt_learning for config in getattr(trainer.model, "peft_config", {}).values()):
        return "the adapter adds virtual tokens"
    if splits_rows(trainer):
        return "tensor or context parallelism splits the work of each row"
    if compiles(args) or any(map(has_compiled_part, models_of(trainer).values())):
        return "torch.compile would build the model again for each new shape"
    if args.n_gpu > 1:
        return "DataParallel splits each batch. `accelerate launch` does not"
    return None


def _obstacle_in_models(trainer: Any, folding: Folding) -> str | None:
    for name, model in models_of(trainer).items():
        decoder = folding.decoder_of(model)
        if decoder is None:
            return f"{name} is not one of transformers'"
        if obstacle := decoder.obstacle():
            return f"{name} {obstacle}"
    return None
