"""Which forward passes are folded. Models are changed only inside `Folding.active`, so a saved one keeps no trace."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PreTrainedModel

from arrowfeed.core.compat import changes_to, wrapped
from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.names import IGNORED
from arrowfeed.rows.folding import Fold, plan_fold
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.guard import briefly, problem_with

_CHECKED_STEPS = 2
# A pass is folded only if it has no other argument that is set, such as images, positions or a cache.
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "num_items_in_batch",
}


@dataclass
class Passes:
    """The forward passes of one block: what the trainer knows about them, and how many tokens they had."""

    step: int
    labels: Any = None
    has_own_loss: bool = False
    most_tokens: int | None = None
    """A padded batch with more tokens is folded even if that takes longer."""
    computed: int = 0
    padded: int = 0


class Folding:
    """Folds the passes of one trainer's models, checks the first ones, and stops for good at the first problem.

    Args:
        required: A problem is an error, and not a reason to stop.
        is_sharded: The ranks must run each layer together.
        ranks_differ: The ranks may run different models in a step, so each checks its own passes alone.
        has_neftune: Training passes are noisy. The model does not show it before training starts.
        on_stop: Is called with the problem.
    """

    def __init__(
        self, *, required: bool, is_sharded: bool, ranks_differ: bool, has_neftune: bool, on_stop: Callable[[str], None]
    ) -> None:
        self._required, self._is_sharded, self._ranks_differ = required, is_sharded, ranks_differ
        self._has_neftune, self._on_stop = has_neftune, on_stop
        self._decoders: dict[PreTrainedModel, Decoder] = {}
        self._checked_steps: dict[Decoder, set[int]] = defaultdict(set)
        self._is_active = False
        # A rank that has stopped alone still takes part in the checks, or the others would wait for it.
        self._has_stopped = self._all_have_stopped = False

    def decoder_of(self, model: Any) -> Decoder | None:
        """Return the decoder inside any wrappers, or None if the model is not one of transformers'."""
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                if module not in self._decoders:
                    self._decoders[module] = Decoder(module)
                return self._decoders[module]
        return None

    def noise_of(self, decoder: Decoder) -> str | None:
        """Return the setting that makes a training pass random, or None. A shared prefix would share its noise."""
        return "neftune_noise_alpha" if self._has_neftune else decoder.noise

    @contextmanager
    def active(self, models: Iterable[Any], passes: Passes) -> Iterator[None]:
        """Fold these models' passes inside the block, and count their tokens. A block within another does nothing."""
        if self._is_active or self._all_have_stopped:
            yield
            return
        decoders = {self.decoder_of(model) for model in models}  # One model can have several roles.
        with ExitStack() as patches:
            for decoder in filter(None, decoders):
                patches.enter_context(wrapped(decoder.module, "forward", partial(self._forward, decoder, passes)))
            self._is_active = True
            try:
                yield
            finally:
                self._is_active = False

    def _forward(
        self, decoder: Decoder, passes: Passes, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = _arguments_by_name(decoder, args, kwargs)
        # Generation can take another number of passes on each rank, so it must not reach the check's collectives.
        may_be_generating = given.get("use_cache") or "position_ids" in given
        if may_be_generating or (decoder.module.training and self.noise_of(decoder)):
            return forward(*args, **kwargs)
        if passes.has_own_loss and decoder.has_foreign_hooks():
            self._stop("a layer has a forward hook, whose output your own loss may use")

        fold = None if self._has_stopped else _plan(given, passes.labels)
        ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
        self._check_if_due(decoder, passes.step, forward, fold, ids, mask)
        is_trusted = bool(self._checked_steps[decoder]) and not self._has_stopped
        tokens = 0 if ids is None else ids.numel()
        passes.padded += tokens
        if is_trusted and fold is not None and (fold.saves_enough or tokens > (passes.most_tokens or tokens)):
            try:
                outputs = decoder.folded(forward, fold, ids, mask, **given)
            except Exception as error:
                # A rank can stop alone, unless others wait for it in the layers that it has not reached.
                if self._is_sharded or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._stop(f"a folded batch failed ({briefly(error)})")
            else:
                passes.computed += len(fold.sources)
                return outputs
        passes.computed += tokens
        return forward(*args, **kwargs)

    def _check_if_due(
        self, decoder: Decoder, step: int, forward: Callable[..., Any], fold: Fold | None, ids: Any, mask: Any
    ) -> None:
        """Check a model's first pass in each of two steps at which every rank has a batch that can be folded."""
        checked = self._checked_steps[decoder]
        if self._all_have_stopped or step in checked or len(checked) >= _CHECKED_STEPS:
            return
        all_can_fold = all(self._from_every_rank(fold is not None))
        if fold is None or not all_can_fold:
            return
        problems = [each for each in self._from_every_rank(problem_with(decoder, forward, fold, ids, mask)) if each]
        if problems:
            self._all_have_stopped = True
            self._stop(problems[0])
        checked.add(step)

    def _from_every_rank(self, value: Any) -> list[Any]:
        return [value] if self._ranks_differ else gather_object([value])

    def _stop(self, problem: str) -> None:
        if self._required:
            raise ValueError(f'fold_batches is True, but {problem}. Set it to "auto" or False.')
        if not self._has_stopped:
            warn_on_this_rank(f"Batches are not folded, because {problem}. Training goes on as in stock TRL.")
            self._on_stop(problem)
        self._has_stopped = True


def _arguments_by_name(decoder: Decoder, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to the decoder, without those that are None."""
    if args:
        _self, *names = inspect.signature(type(decoder.module).forward).parameters
        kwargs = dict(zip(names, args, strict=False)) | kwargs
    return {name: value for name, value in kwargs.items() if value is not None}


def _plan(given: dict[str, Any], labels: Any) -> Fold | None:
    """Return the plan for a pass with these arguments, or None if it has to run as it is."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if any(name not in _UNDERSTOOD and value is not False for name, value in given.items()):
        return None
    if not given.get("return_dict", True):
        return None
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.ndim == 2 and mask.shape == ids.shape):
        return None
    real = on_the_cpu(mask) != 0
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        # What a model predicts at a padding token is arbitrary, and a folded pass would make up something else.
        predicted_from_padding = (on_the_cpu(labels)[:, 1:] != IGNORED) & ~real[:, :-1]
        if predicted_from_padding.any():
            return None
    return plan_fold(on_the_cpu(ids), real)


def remember_source(moved: Any, source: Any) -> Any:
    """Let each tensor of a batch that has moved to a device keep its copy on the CPU, and return the batch."""
    if hasattr(moved, "items"):
        for name, tensor in moved.items():
            if torch.is_tensor(tensor) and not tensor.is_cpu and source[name].is_cpu:
                vars(tensor)["arrowfeed_source"] = source[name], changes_to(tensor)
    return moved


def on_the_cpu(tensor: Tensor) -> np.ndarray:
    """Reading from a device waits for all of its work, so the collator's tensor serves if nothing has changed since."""
    source, changes = vars(tensor).get("arrowfeed_source", (None, None))
    if source is not None and changes == changes_to(tensor):
        return source.numpy()
    return tensor.cpu().numpy()
