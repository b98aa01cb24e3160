"""What makes a TRL trainer's steps cheaper: folded batches and balanced ranks. TRL's own losses run unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import accelerate.data_loader

from arrowfeed.core.compat import wrapped
from arrowfeed.hosts import compat
from arrowfeed.settings.options import check_fold_batches, read_setting, tell
from arrowfeed.trainers.compat import is_sharded, splits_rows
from arrowfeed.trainers.trl.regrouping import grouping_by_prompt, has_own_loss
from arrowfeed.training.folding.folding import Folding, Passes, remember_source

SHARE_METRIC = "computed_token_share"
HAS_IMAGES = "the data has images"


class Steps:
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


def steps_of(trainer: Any) -> Steps:
    if trainer._arrowfeed.steps is None:
        trainer._arrowfeed.steps = Steps(trainer)
    return trainer._arrowfeed.steps


def _models(trainer: Any) -> dict[str, Any]:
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
    for name, model in _models(trainer).items():
        decoder = folding.decoder_of(model)
        if decoder is None:
            return f"{name} is not one of transformers'"
        if obstacle := decoder.obstacle():
            return f"{name} {obstacle}"
    return None


@contextmanager
def folding_batches(trainer: Any, inputs: Any = None, *, logs: bool = True) -> Iterator[None]:
    """Fold the passes of the trainer's models inside the block, and log the share of tokens that they computed."""
    folding = steps_of(trainer).folding
    if folding is None:
        yield
        return
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    passes = Passes(trainer.state.global_step, labels, has_own_loss(trainer))
    with folding.active(_models(trainer).values(), passes):
        yield
    if logs and passes.padded:
        mode = "train" if trainer.model.training else "eval"
        compat.add_metric(trainer, mode, SHARE_METRIC, passes.computed / passes.padded)


def _inputs_of(args: tuple, kwargs: dict[str, Any]) -> Any:
    """Return the batch of a call that takes a model and a batch."""
    return args[1] if len(args) > 1 else kwargs.get("inputs")


def with_folding(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Fold a whole step, so that a user's `compute_loss` is covered too, unless the step also generates."""
    if compat.generates(trainer):
        return method(*args, **kwargs)
    with folding_batches(trainer, _inputs_of(args, kwargs)):
        return method(*args, **kwargs)


def compute_loss(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    inputs = _inputs_of(args, kwargs)
    positions = inputs.get("position_ids") if trainer._arrowfeed.has_images else None
    with compat.counting_tokens_once(trainer, positions), folding_batches(trainer, inputs):
        return method(*args, **kwargs)


def log_probabilities(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """GRPO and RLOO also score their completions outside the loss, with the model and with its reference."""
    with folding_batches(trainer):
        return method(*args, **kwargs)


def prepare_inputs(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if not steps_of(trainer).folds_training:
        return method(*args, **kwargs)
    with grouping_by_prompt(trainer):
        return method(*args, **kwargs)


def get_batch_samples(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """accelerate's loader moves each batch to the device. Planning a fold needs it as the collator made it."""
    if steps_of(trainer).folding is None:
        return method(*args, **kwargs)
    with wrapped(accelerate.data_loader, "send_to_device", _send_and_remember):
        return method(*args, **kwargs)


def _send_and_remember(send: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return remember_source(send(batch, *args, **kwargs), batch)


STEP_HOOKS: dict[str, Callable[..., Any]] = {
    "training_step": with_folding,
    "prediction_step": with_folding,
    "compute_loss": compute_loss,
    compat.LOG_PROBABILITIES: log_probabilities,
    "get_batch_samples": get_batch_samples,
}
"""Each hook runs in the place of a trainer's method, and gets the trainer, the method itself and its arguments."""
