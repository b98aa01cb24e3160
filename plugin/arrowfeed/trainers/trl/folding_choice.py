"""Whether a trainer's batches are folded, and what the report says about it."""

from typing import Any

from arrowfeed.hosts import compat
from arrowfeed.settings.options import check_fold_batches, read_setting, tell
from arrowfeed.trainers.compat import is_sharded, splits_rows
from arrowfeed.training.folding.folding import Folding

HAS_IMAGES = "the data has images"


class FoldingChoice:
    """Whether a trainer's batches are folded, and why not. It is made once the trainer has its models."""

    def __init__(self, trainer: Any) -> None:
        setting = check_fold_batches(read_setting(trainer.args, "fold_batches", "auto"))
        folding = Folding(
            required=setting is True,
            is_sharded=is_sharded(trainer),
            ranks_differ=_ranks_run_different_teachers(trainer),
            has_neftune=bool(trainer.args.neftune_noise_alpha),
            on_stop=self._report_off,
        )
        self._reports = trainer.prepare_reports
        self.folding: Folding | None = folding
        self._outcome = "on"
        if reason := _obstacle_in_settings(trainer, setting) or _obstacle_in_models(trainer, folding):
            self.stop_folding(reason)
        elif (decoder := folding.decoder_of(trainer.model)) and (noise := folding.noise_of(decoder)):
            reason = f"{noise} is above 0, and rows would share its noise"
            self._outcome = f"only without gradients, because {reason}"
        if reason and setting is True:
            raise ValueError(f'fold_batches is True, but {reason}. Change that, or set it to "auto".')

    @property
    def folds_training(self) -> bool:
        return self._outcome == "on"

    @property
    def shares_prefixes(self) -> bool:
        """Return whether a training pass computes a prefix once. A folded pass may also only leave out the padding."""
        return self.folds_training

    def announce(self, args: Any) -> None:
        self._reports["train"].folding = self._outcome
        tell(args, f"  {'folding':<10} {self._outcome}")

    def stop_folding(self, reason: str) -> None:
        self.folding = None
        self._report_off(reason)

    def _report_off(self, reason: str) -> None:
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


def _obstacle_in_settings(trainer: Any, setting: bool | str) -> str | None:
    args = trainer.args
    if setting is False:
        return "fold_batches=False"
    if setting == "auto" and not read_setting(args, "fast_prepare", True):
        return "fast_prepare=False"
    if getattr(args, "packing", False) or getattr(trainer, "padding_free", False):
        return "packed rows have no padding to spare"
    if compat.uses_vision_collator(trainer) or trainer._arrowfeed.has_images:
        return HAS_IMAGES
    if any(config.is_prompt_learning for config in getattr(trainer.model, "peft_config", {}).values()):
        return "the adapter adds virtual tokens"
    if splits_rows(trainer):
        return "tensor or context parallelism splits the work of each row"
    if args.torch_compile:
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
