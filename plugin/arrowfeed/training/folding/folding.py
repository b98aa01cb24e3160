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

from arrowfeed.core.compat import changes_to, replaced, wrapped
from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.names import IGNORED
from arrowfeed.rows.folding import Fold, fold_trees, plan_fold
from arrowfeed.rows.forest import Forest
from arrowfeed.training.folding.decoder import Decoder, model_in
from arrowfeed.training.folding.guard import briefly, problem_with, rows_of_a_batch, rows_of_a_tree

_CHECKED_STEPS = 2
# A pass is folded only if it has no other argument that is set, such as images, positions or a cache.
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "num_items_in_batch",
    # The heads of models that take images hand these on, also for text.
    "labels",
    "vision_feature_layer",
    "vision_feature_select_strategy",
    "vision_aspect_ratio",
}


@dataclass
class Passes:
    """The forward passes of one block: what the trainer knows about them, and how many tokens they had."""

    step: int
    labels: Any = None
    has_own_loss: bool = False
    most_tokens: int | None = None
    """A padded batch with more tokens is folded even if that takes longer."""
    forest: Forest | None = None
    """The block's batch is this forest, as one row. It has no plain form, so any problem is an error."""
    computed: int = 0
    padded: int = 0


@dataclass(frozen=True, kw_only=True)
class FoldingRules:
    is_required: bool
    """A problem is an error, and not a reason to stop. A batch is then folded even where the device gains nothing."""
    is_sharded: bool
    """The ranks must run each layer together."""
    checks_alone: bool
    """There is one rank, or the ranks may run different models in a step."""
    rows_may_share_noise: bool
    """TRL's loss is a sum over rows, so its expectation stays the same when rows have the same dropout."""


class Folding:
    """Folds the passes of one trainer's models, checks the first ones, and stops for good at the first problem."""

    def __init__(self, rules: FoldingRules, on_stop: Callable[[str], None]) -> None:
        self._rules, self._on_stop = rules, on_stop
        self._decoders: dict[PreTrainedModel, Decoder] = {}
        self._checked_steps: dict[tuple[Decoder, bool, bool], set[int]] = defaultdict(set)
        self._passes: Passes | None = None
        self._is_in_a_tree = False
        # A rank that has stopped alone still takes part in the checks, or the others would wait for it.
        self._has_stopped = self._all_have_stopped = False
        self.folded_passes = self.unpaid_passes = 0
        """The passes that were folded, and those that could have been, but for which it did not pay."""

    def decoder_of(self, model: Any) -> Decoder | None:
        """Return the decoder inside any wrappers, or None if the model is not one of transformers'."""
        if (inner := model_in(model)) is None:
            return None
        if inner not in self._decoders:
            self._decoders[inner] = Decoder(inner)
        return self._decoders[inner]

    @contextmanager
    def active(self, models: Iterable[Any], passes: Passes) -> Iterator[None]:
        """Fold these models' passes inside the block, and count their tokens. The outermost block counts for all."""
        with ExitStack() as patches:
            if self._passes is None:
                patches.enter_context(replaced(self, "_passes", passes))
                decoders = {self.decoder_of(model) for model in models}  # One model can have several roles.
                for decoder in filter(None, decoders):
                    patches.enter_context(wrapped(decoder.module, "forward", partial(self._forward, decoder, passes)))
            elif passes.forest is not None:
                patches.enter_context(replaced(self._passes, "forest", passes.forest))
            if passes.forest is not None:
                for decoder in self._decoders.values():
                    refuse = partial(self._refuse_as_a_plain_row, passes.forest)
                    patches.enter_context(decoder.model.get_input_embeddings().register_forward_pre_hook(refuse))
            yield

    def _refuse_as_a_plain_row(self, forest: Forest, embeddings: Any, inputs: tuple) -> None:
        """A call that goes round the decoder's `forward`, to a model inside it, would let branches see each other."""
        if not self._is_in_a_tree and inputs and inputs[0].shape == (1, forest.size):
            raise ValueError(
                "The batch is a tree, but it reached a part of the model without passing through its `base_model`. "
                "Call the whole model with `input_ids`, or set tree_rows=False."
            )

    def _forward(
        self, decoder: Decoder, passes: Passes, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = _arguments_by_name(decoder, args, kwargs)
        # Generation can take another number of passes on each rank, so it must not reach the check's collectives.
        may_be_generating = given.get("use_cache") or "position_ids" in given
        if passes.forest is not None and (_has_size_of(passes.forest, given) or not may_be_generating):
            with replaced(self, "_is_in_a_tree", True):
                return self._tree(decoder, passes, passes.forest, forward, given)
        if may_be_generating or self._all_have_stopped:
            return forward(*args, **kwargs)
        if passes.has_own_loss and decoder.has_foreign_hooks():
            self._stop("a layer has a forward hook, whose output your own loss may use")

        is_noisy = decoder.module.training and decoder.noise.setting is not None
        shares = not is_noisy or (self._rules.rows_may_share_noise and not passes.has_own_loss)
        fold = None if self._has_stopped else _plan(given, passes.labels, shares)
        ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
        tokens = 0 if ids is None else ids.numel()
        passes.padded += tokens
        is_wanted = fold is not None and self._is_worth_it(decoder, fold, ids.device, passes.most_tokens)
        self.unpaid_passes += fold is not None and not is_wanted

        # Other ranks may want to fold, and then this one has to check with them.
        if is_wanted or not self._rules.checks_alone:
            rows = None if fold is None else partial(rows_of_a_batch, fold, ids, mask, passes.most_tokens)
            if problem := self._check(decoder, passes, forward, rows):
                self._all_have_stopped = True
                self._stop(problem)
        if is_wanted and self._steps_checked(decoder, passes) and not self._has_stopped:
            assert fold is not None
            try:
                outputs = decoder.folded(forward, fold, ids, mask, **given)
            except Exception as error:
                self._stop(self._problem_behind(error, "a folded batch failed"))
            else:
                passes.computed += len(fold.sources)
                self.folded_passes += 1
                return outputs
        passes.computed += tokens
        return forward(*args, **kwargs)

    def _is_worth_it(self, decoder: Decoder, fold: Fold, device: torch.device, most_tokens: int | None) -> bool:
        if most_tokens is not None and fold.places.size > most_tokens:
            return True
        return fold.saves_enough and (self._rules.is_required or decoder.estimate(fold, device).pays)

    def _tree(
        self, decoder: Decoder, passes: Passes, forest: Forest, forward: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        given.pop("use_cache", None)
        if not (_has_size_of(forest, given) and _is_understood(given)):
            raise ValueError(
                "The batch is a tree, so the model has to be called with all of its `input_ids`, and with no "
                f"positions, embeddings or cache. It was called with {sorted(given)}. Or set tree_rows=False."
            )
        ids, _ = given.pop("input_ids"), given.pop("attention_mask", None)
        if problem := self._check(decoder, passes, forward, partial(rows_of_a_tree, forest, ids)):
            raise ValueError(f"This model cannot train on trees, because {problem}. Set tree_rows=False.")
        passes.padded += int(forest.depths.sum())
        distinct, places = fold_trees(forest, on_the_cpu(ids)[0]) or (forest, None)
        passes.computed += distinct.size
        return decoder.as_tree(forward, distinct, ids, places, **given)

    def _steps_checked(self, decoder: Decoder, passes: Passes) -> set[int]:
        """Passes with gradients have checks of their own, and so have trees."""
        return self._checked_steps[decoder, torch.is_grad_enabled(), passes.forest is not None]

    def _check(
        self, decoder: Decoder, passes: Passes, forward: Callable[..., Any], rows: Callable[[], Any] | None
    ) -> str | None:
        """Check a model's first pass in each of two steps at which every rank has `rows`, and return any problem."""
        checked = self._steps_checked(decoder, passes)
        if passes.step in checked or len(checked) >= _CHECKED_STEPS:
            return None
        if not all(self._from_every_rank(rows is not None)) or rows is None:
            return None
        try:
            own_problem = problem_with(decoder, forward, *rows(), as_tree=passes.forest is not None)
        except Exception as error:
            own_problem = self._problem_behind(error, "the model cannot run a folded batch")
        problem = next(filter(None, self._from_every_rank(own_problem)), None)
        if problem is None:
            checked.add(passes.step)
        return problem

    def _from_every_rank(self, value: Any) -> list[Any]:
        return [value] if self._rules.checks_alone else gather_object([value])

    def _problem_behind(self, error: Exception, what: str) -> str:
        """Return the problem to stop folding for, or raise if the run cannot go on."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        problem = f"{what} ({briefly(error)})"
        if self._rules.is_sharded:  # The other ranks wait for this one in the layers that it has not reached.
            raise RuntimeError(
                f"With sharded weights, training cannot go on: {problem}. Set fold_batches=False and tree_rows=False."
            ) from error
        return problem

    def _stop(self, problem: str) -> None:
        if self._rules.is_required:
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


def _is_understood(given: dict[str, Any]) -> bool:
    others = (value for name, value in given.items() if name not in _UNDERSTOOD)
    are_off = all(isinstance(value, int) and not value for value in others)  # Gemma 4 gets `logits_to_keep=0`.
    return are_off and given.get("return_dict", True)


def _has_size_of(forest: Forest, given: dict[str, Any]) -> bool:
    return isinstance(ids := given.get("input_ids"), Tensor) and ids.shape == (1, forest.size)


def _plan(given: dict[str, Any], labels: Any, shares: bool) -> Fold | None:
    """Return the plan for a pass with these arguments, or None if it has to run as it is."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not _is_understood(given):
        return None
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.ndim == 2 and mask.shape == ids.shape):
        return None
    real = on_the_cpu(mask) != 0
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        # What a model predicts at a padding token is arbitrary, and a folded pass would make up something else.
        predicted_from_padding = (on_the_cpu(labels)[:, 1:] != IGNORED) & ~real[:, :-1]
        if predicted_from_padding.any():
            return None
    return plan_fold(on_the_cpu(ids), real, shares=shares)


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
