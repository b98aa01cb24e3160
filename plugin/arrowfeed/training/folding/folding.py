"""Which forward passes are folded. Models are changed only inside `Folding.active`, so a saved one keeps no trace."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PreTrainedModel

from arrowfeed.core.compat import changes_to, replaced
from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.names import IGNORED
from arrowfeed.rows.folding import Fold, plan_fold
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.guard import problem_with
from arrowfeed.training.folding.prediction import MOST_SHARE

_CHECKED_STEPS = 2
# A pass is folded only if it has no other argument that is set, such as images, positions or a cache.
_UNDERSTOOD = {"input_ids", "attention_mask", "output_hidden_states", "output_router_logits", "return_dict"}
_UNDERSTOOD |= {"num_items_in_batch"}


class Folding:
    """For one trainer's models. `is_sharded` says that ranks must run each layer together."""

    def __init__(self, *, required: bool, is_sharded: bool, has_own_loss: bool, on_stop: Callable[[str], None]) -> None:
        self._required, self._is_sharded, self._on_stop = required, is_sharded, on_stop
        self._has_own_loss, self.is_noisy = has_own_loss, False
        self._decoders: dict[Any, Decoder] = {}
        self._checked: dict[Decoder, set[int]] = {}
        self._step, self._labels, self._is_active = 0, None, False
        self.stopped = self._all_stopped = False

    def decoder_of(self, model: Any) -> Decoder:
        whole = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        if whole not in self._decoders:
            self._decoders[whole] = Decoder(whole)
        return self._decoders[whole]

    @contextmanager
    def active(self, models: Sequence[Any], step: int, labels: Any = None) -> Iterator[list[int]]:
        """Gives the tokens that the block's passes computed, and those that their padded batches held."""
        tokens = [0, 0]
        with ExitStack() as changes:
            if not (self._is_active or self._all_stopped):
                self._step = step
                changes.enter_context(replaced(self, "_is_active", True))
                changes.enter_context(replaced(self, "_labels", labels))
                for decoder in map(self.decoder_of, models):
                    forward = partial(self._forward, decoder, decoder.module.forward, tokens)
                    changes.enter_context(replaced(decoder.module, "forward", forward))
            yield tokens

    def _forward(
        self, decoder: Decoder, forward: Callable[..., Any], tokens: list[int], /, *args: Any, **kwargs: Any
    ) -> Any:
        names = list(inspect.signature(type(decoder.module).forward).parameters)[1:] if args else []
        given = {
            name: value for name, value in (dict(zip(names, args, strict=False)) | kwargs).items() if value is not None
        }
        # Generation can take another number of passes on each rank, so it must not reach the guard's collectives.
        if (
            given.get("use_cache")
            or "position_ids" in given
            or (decoder.module.training and (self.is_noisy or decoder.noise))
        ):
            return forward(*args, **kwargs)
        if self._has_own_loss and decoder.has_foreign_hooks():
            self._stop("a layer has a forward hook, whose output your own loss may use")
        fold = None if self.stopped else self._plan(given)
        ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
        if self._is_trusted(decoder, forward, fold, ids, mask) and fold is not None and fold.share <= MOST_SHARE:
            try:
                outputs = decoder.folded(forward, fold, ids, mask, **given)
            except Exception as error:
                # A rank can stop alone, unless others wait for it in the layers that it has not reached.
                if self._is_sharded or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._stop(f"a folded batch failed ({type(error).__name__}: {str(error)[:200]})")
            else:
                tokens[:] = tokens[0] + len(fold.sources), tokens[1] + fold.places.size
                return outputs
        tokens[:] = (count + (0 if ids is None else ids.numel()) for count in tokens)
        return forward(*args, **kwargs)

    def _plan(self, given: dict[str, Any]) -> Fold | None:
        ids, mask, labels = given.get("input_ids"), given.get("attention_mask"), self._labels
        is_plain = {name for name, value in given.items() if value is not False} <= _UNDERSTOOD
        if not (is_plain and isinstance(ids, Tensor) and isinstance(mask, Tensor) and given.get("return_dict", True)):
            return None
        if ids.ndim != 2 or mask.shape != ids.shape:
            return None
        real, has_labels = on_the_cpu(mask) != 0, isinstance(labels, Tensor) and labels.shape == ids.shape
        # What a model predicts at a padding token is arbitrary, and a folded pass would make up something else.
        if has_labels and ((on_the_cpu(labels)[:, 1:] != IGNORED) & ~real[:, :-1]).any():
            return None
        return plan_fold(on_the_cpu(ids), real)

    def _is_trusted(
        self, decoder: Decoder, forward: Callable[..., Any], fold: Fold | None, ids: Any, mask: Any
    ) -> bool:
        """Checks a model's first pass in each of two steps at which every rank has a batch that can be folded."""
        checked = self._checked.setdefault(decoder, set())
        is_due = len(checked) < _CHECKED_STEPS and self._step not in checked and not self._all_stopped
        if is_due and all(gather_object([fold is not None])):
            assert fold is not None
            if problems := list(filter(None, gather_object([problem_with(decoder, forward, fold, ids, mask)]))):
                self._all_stopped = True
                self._stop(problems[0])
            checked.add(self._step)
        return bool(checked) and not self.stopped

    def _stop(self, problem: str) -> None:
        if self._required:
            raise ValueError(f'fold_batches is True, but {problem}. Set it to "auto" or False.')
        if not self.stopped:
            warn_on_this_rank(f"Batches are not folded, because {problem}. Training goes on as in stock TRL.")
            self._on_stop(problem)
        self.stopped = True


def remember_source(moved: Any, source: Any) -> Any:
    """Leaves each tensor of a batch that went to a device with its copy on the CPU."""
    for name, tensor in moved.items() if hasattr(moved, "items") else ():
        if torch.is_tensor(tensor) and not tensor.is_cpu and source[name].is_cpu:
            vars(tensor)["arrowfeed_source"] = source[name], changes_to(tensor)
    return moved


def on_the_cpu(tensor: Tensor) -> np.ndarray:
    """Reading from a device waits for all of its work, so the collator's tensor serves if nothing has changed since."""
    source, changes = vars(tensor).get("arrowfeed_source", (None, None))
    return (source if source is not None and changes == changes_to(tensor) else tensor.cpu()).numpy()
