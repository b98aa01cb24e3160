"""Finds each example's terms in a loss that other code computes, as TRL does for DPO, KTO and reward training.

The model's output becomes a tensor that notes which example each of its rows belongs to. An operation that keeps the
examples apart passes that on, and a mean over them becomes a term. Any other operation gives a plain tensor, so a loss
that is not a sum of such means is unknown and never wrong. The operations run on the plain tensors, which leaves the
loss and its graph as they were. No value is read from the device.

In `-logsigmoid(chosen - rejected).mean() * 0.8`, all up to `logsigmoid` means `_Rows`. The mean makes `ExampleTerms` of
them, with one `_Term`, and the sign and the number become its factor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import wrapt
from torch import Tensor

from arrowfeed.core.compat import changes_to

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "neg", "pow", "square", "abs", "sqrt"}
_CURVES = {"exp", "log", "log1p", "logaddexp", "sigmoid", "log_sigmoid", "softplus", "tanh", "relu", "clamp"}
_ELEMENTWISE = _ARITHMETIC | _CURVES | {"to", "float", "contiguous", "clone", "where", "masked_fill"}


@dataclass(frozen=True, eq=False)
class _Rows:
    """Says that each row of a tensor depends on one example."""

    examples: int
    owners: Tensor | None = None
    """The example of each row. None means the batch's order, once or, as for the two sides of pairs, repeated."""

    def owners_of(self, rows: Tensor) -> Tensor:
        return torch.arange(len(rows), device=rows.device) % self.examples if self.owners is None else self.owners


@dataclass(frozen=True)
class _Term:
    values: Tensor
    rows: _Rows | None = None
    """None for a term of the whole batch, which is the router's auxiliary loss."""
    mean: Callable[[Tensor], Tensor] = torch.mean
    factor: float = 1.0


@dataclass(frozen=True)
class ExampleTerms:
    """A loss, as a sum of means over examples."""

    terms: tuple[_Term, ...]

    def times(self, factor: float) -> ExampleTerms:
        return ExampleTerms(tuple(replace(term, factor=term.factor * factor) for term in self.terms))

    def losses(self) -> Tensor:
        """Return the loss of each example, without a gradient and without the terms of the whole batch."""
        parts = []
        for term in self.terms:
            if term.rows is not None:
                values, owners = term.values.detach().float(), term.rows.owners_of(term.values)
                own = values.new_zeros(term.rows.examples).scatter_reduce(0, owners, values, "mean", include_self=False)
                parts.append(term.factor * own)
        return sum(parts[1:], parts[0])

    def weighted(self, weights: Tensor) -> Tensor:
        """Return the loss with each example's values multiplied by its weight."""
        parts = []
        for term in self.terms:
            values = term.values
            if term.rows is not None:
                values = values * weights.to(values.device, non_blocking=True)[term.rows.owners_of(values)]
            parts.append(term.factor * term.mean(values))
        return sum(parts[1:], parts[0])


_Meaning = _Rows | ExampleTerms | None


class _Followed(Tensor):
    plain: Tensor
    meaning: _Meaning
    changes: int
    """How often `plain` had been changed in place when it got its meaning. A later change takes the meaning away."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: unfollowed(value) for name, value in (kwargs or {}).items()}
        # An operation in place changes its first operand, so the meanings are read before it runs.
        meanings = [_meaning_of(tensor) for tensor in _with_gradient([*args, *(kwargs or {}).values()])]
        args = unfollowed(args)
        result = function(*args, **options)
        if not meanings or None in meanings or not _with_gradient([result]):
            return result
        name = getattr(function, "__name__", "").strip("_")
        if all(isinstance(meaning, ExampleTerms) for meaning in meanings):
            return _following(result, None if options else _terms_after(name, meanings, args))
        if all(isinstance(meaning, _Rows) for meaning in meanings):
            return _following(result, _rows_after(name, meanings, args, options, result))
        return result


def unfollowed(value: Any) -> Any:
    """Return a tensor, or a list or tuple of them, as it is without being followed."""
    if type(value) in (list, tuple):
        return type(value)(map(unfollowed, value))
    return value.plain if isinstance(value, _Followed) else value


def terms_of(loss: Any) -> ExampleTerms | None:
    """Return the terms of a loss that was computed inside `following_examples`, or None if they are not known."""
    meaning = _meaning_of(loss)
    if isinstance(meaning, ExampleTerms) and any(term.rows is not None for term in meaning.terms):
        return meaning
    return None


@contextmanager
def following_examples(model: Any, input_ids: Tensor, examples: int) -> Iterator[Any]:
    """Yield a stand-in for the model, whose outputs for these ids are followed. Row `i` is of example `i % examples`.

    A forward hook would become part of a compiled model, and would also see the passes of a reference that shares it.
    """
    changed: list[tuple[Any, str, Tensor]] = []

    def forward(model: Any, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        outputs = model(*args, **kwargs)
        if torch.is_grad_enabled() and isinstance(outputs, dict) and _are_same(kwargs.get("input_ids"), input_ids):
            for name, meaning in _meanings_in(outputs, len(input_ids), examples).items():
                changed.append((outputs, name, outputs[name]))
                outputs[name] = _following(outputs[name], meaning)
        return outputs

    try:
        yield wrapt.FunctionWrapper(model, forward)
    finally:
        for outputs, name, tensor in changed:
            outputs[name] = tensor


def _are_same(given: Any, ids: Tensor) -> bool:
    """Only a copy has to be read. KTO makes one on a CPU that accelerate calls "cpu:0"."""
    return given is ids or (isinstance(given, Tensor) and torch.equal(given, ids.to(given.device)))


def _meanings_in(outputs: dict[str, Any], rows: int, examples: int) -> dict[str, _Meaning]:
    meanings: dict[str, _Meaning] = {}
    for name, value in outputs.items():
        if not isinstance(value, Tensor) or not value.requires_grad:
            continue
        if name == "aux_loss":
            meanings[name] = ExampleTerms((_Term(value),))
        elif name in ("log_probs", "logits") and len(value) == rows and rows % examples == 0:
            meanings[name] = _Rows(examples)
    return meanings


def _following(result: Any, meaning: _Meaning) -> Any:
    if meaning is None:
        return result
    if isinstance(result, tuple):
        return tuple(_following(part, meaning) for part in result)
    followed = result.as_subclass(_Followed)
    followed.plain, followed.meaning, followed.changes = result, meaning, changes_to(result)
    return followed


def _meaning_of(tensor: Any) -> _Meaning:
    is_unchanged = isinstance(tensor, _Followed) and changes_to(tensor.plain) == tensor.changes
    return tensor.meaning if is_unchanged else None


def _with_gradient(values: Any) -> list[Tensor]:
    """Return the tensors that need a gradient among these values. All others are constants, such as KTO's KL term."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _with_gradient(value)
        elif isinstance(value, Tensor) and unfollowed(value).requires_grad:
            found.append(value)
    return found


def _terms_after(name: str, operands: list[Any], args: Any) -> ExampleTerms | None:
    """Return the terms of an operation's result, if that is linear."""
    loss = ExampleTerms(tuple(term for operand in operands for term in operand.terms))
    number = next((value for value in args if isinstance(value, int | float)), None)
    if name in ("expand", "mean"):  # DPO repeats its "sft" term for each pair, and takes the mean of that.
        return loss
    if name == "add" and (len(operands) == 2 or number == 0):  # A sum of terms may begin with 0.
        return loss
    if name == "neg":
        return loss.times(-1)
    if name == "mul" and number is not None:
        return loss.times(number)
    return None


def _rows_after(name: str, operands: list[Any], args: Any, options: dict[str, Any], result: Any) -> _Meaning:
    """Return what an operation makes of rows, or None if it may mix examples."""
    rows, tensors = operands[0], _with_gradient([*args, *options.values()])
    first = tensors[0]
    if name in _ELEMENTWISE:
        are_aligned = all(tensor.ndim == result.ndim and len(tensor) == len(result) for tensor in tensors)
        return rows if are_aligned and all(other.owners is rows.owners for other in operands) else None
    if name in ("mean", "nanmean") and first.ndim == 1 and result.ndim == 0:
        return ExampleTerms((_Term(first, rows, getattr(torch, name)),))
    if name == "getitem":
        return _rows_at(args[1], rows, first, result)

    position = 2 if name == "chunk" else 1
    dim = options.get("dim", args[position] if len(args) > position else 0)
    if not isinstance(dim, int):
        return None
    if dim % first.ndim:
        return rows if name in ("sum", "mean", "squeeze") else None  # These work within each row.
    if name == "chunk" and rows.owners is None and all(len(part) % rows.examples == 0 for part in result):
        return rows  # The chosen and the rejected answers are each in the batch's order.
    if name == "index_select":  # KTO divides the examples by their labels, and joins their losses again.
        return replace(rows, owners=rows.owners_of(first)[options.get("index", args[-1])])
    if name == "cat" and len(result) == sum(map(len, tensors)):
        return replace(rows, owners=torch.cat(list(map(_Rows.owners_of, operands, tensors))))
    return None


def _rows_at(index: Any, rows: _Rows, tensor: Tensor, result: Tensor) -> _Rows | None:
    """Return the rows of `tensor[index]`. A mask makes a row of each token that it selects."""
    if isinstance(index, tuple) and all(isinstance(part, slice) for part in index):
        return rows if index[:1] == (slice(None),) else None
    if isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape:
        counts = index.reshape(len(index), -1).sum(1).to(tensor.device)
        return replace(rows, owners=rows.owners_of(tensor).repeat_interleave(counts, output_size=len(result)))
    return None
