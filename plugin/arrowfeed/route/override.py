"""A user's own `_prepare_dataset`, which gets the raw rows of every source before anything else reads them.

The rows that it passes to `super()` take the place of the source's. That call cannot return before the other sources
have been through the override too, so the calls are nested, and the innermost one prepares. Each call of `super()` then
returns the whole of its split, and what the override makes of that is trained.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from arrowfeed.route.request import DataSplit, SplitResult
from arrowfeed.settings.resolved import Settings

_TOKEN_COLUMNS = {"input_ids", "chosen_ids", "completion_ids"}


@dataclass(frozen=True, kw_only=True)
class PrepareCall:
    """The arguments of a call of `_prepare_dataset`."""

    dataset: Any
    settings: Settings
    processing_class: Any
    name: str


Answer = Callable[[PrepareCall], Any]
Prepare = Callable[[Sequence[DataSplit]], list[SplitResult]]


class Override:
    def __init__(self, run: Callable[[PrepareCall, Answer], Any], processing_class: Any) -> None:
        """`run` calls the user's method, and has its call of `super()` answered by the function that it is given."""
        self._run, self._processing_class = run, processing_class
        self._changes_prepared_rows: PrepareCall | None = None

    def around(self, prepare: Prepare, splits: Sequence[DataSplit]) -> list[SplitResult]:
        """Prepare the splits, with each of their sources passed through the override."""
        places = [(at, number) for at, split in enumerate(splits) for number in range(len(split.sources))]
        prepared: list[SplitResult] = []
        returned: dict[int, Any] = {}

        def enter(depth: int, splits: Sequence[DataSplit]) -> None:
            if depth == len(places):
                prepared[:] = prepare(splits)
                return
            at, number = places[depth]
            split, answers = splits[at], 0
            call = self._call_for(split, number)

            def answer(passed: PrepareCall) -> Any:
                nonlocal answers
                if answers and (len(places) > 1 or split.settings.change_rows):
                    raise ValueError(
                        "Your `_prepare_dataset` calls `super()` more than once, but each call prepares all the rows "
                        "that are mixed, held out or compared. Join your rows, and call it once."
                    )
                answers += 1
                enter(depth + 1, [*splits[:at], _with_call(split, number, call, passed), *splits[at + 1 :]])
                return prepared[at].dataset

            result = self._run(call, answer)
            if result is None:
                raise TypeError("Your `_prepare_dataset` returns None. Return the dataset.")
            if not answers:
                enter(depth + 1, [*splits[:at], _with_result(split, number, result), *splits[at + 1 :]])
            elif result is not prepared[at].dataset:
                returned[at] = result
                if split.name == "train":
                    self._changes_prepared_rows = call

        enter(0, splits)
        return [replace(rows, dataset=returned.get(at, rows.dataset)) for at, rows in enumerate(prepared)]

    def finish(self, held_out: SplitResult) -> SplitResult:
        """Give held-out rows what the override does after `super()`. They have had what it does before."""
        if (call := self._changes_prepared_rows) is None:
            return held_out
        return replace(held_out, dataset=self._run(replace(call, name=held_out.name), lambda _: held_out.dataset))

    def _call_for(self, split: DataSplit, number: int) -> PrepareCall:
        source = split.sources[number]
        settings = split.settings.changed(formatting_func=split.settings_of(source).formatting_func)
        return PrepareCall(
            dataset=source.dataset, settings=settings, processing_class=self._processing_class, name=split.name
        )


def _with_call(split: DataSplit, number: int, given: PrepareCall, passed: PrepareCall) -> DataSplit:
    sources = list(split.sources)
    sources[number] = replace(sources[number], dataset=passed.dataset)
    if (function := passed.settings.formatting_func) is not given.settings.formatting_func:
        sources[number] = replace(sources[number], settings={**sources[number].settings, "formatting_func": function})
    settings = passed.settings.changed(formatting_func=split.settings.formatting_func)
    return replace(split, sources=tuple(sources), settings=settings, processing_class=passed.processing_class)


def _with_result(split: DataSplit, number: int, result: Any) -> DataSplit:
    """For an override that does not call `super()`. Its result is prepared, unless it can be trained as it is."""
    sources = list(split.sources)
    sources[number] = replace(sources[number], dataset=result)
    columns = getattr(result, "column_names", None) or next(iter(result), ())
    if split.settings.has_own_collator or (split.takes_one_source_whole and not _TOKEN_COLUMNS.isdisjoint(columns)):
        split = split.changed(unprepared="your _prepare_dataset does not call super()")
    return split.with_sources(sources)
