"""The chosen rows of a training or evaluation set, read a chunk at a time, and as lines of JSON."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from datasets import Json

from arrowfeed.core import exact_json
from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import groups_of
from arrowfeed.core.tables import Row
from arrowfeed.engine.executor import progress_bar
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.io.dataset_rows import DatasetRows, cut
from arrowfeed.plain.sources import (
    Form,
    OpenAISource,
    PlainSource,
    PreferenceSource,
    PromptSource,
    RowFindings,
    SupervisedSource,
    TurnSource,
)
from arrowfeed.planning.choosing import choose
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.tasks.preference import PreferenceJob

_CHUNKS_AT_ONCE = 32


def _source(part: Any, tokens: Any, prepared: Any, dialect: str) -> PlainSource:
    is_by_turn = prepared.kind == "sft" and part.job.shape.is_conversational and part.job.labeller.loss.assistant_only
    if dialect == "openai":
        if not is_by_turn:
            raise ValueError(
                f'The dialect "openai" is for SFT on the answers of chats, and {part.source.alias!r} is not that. '
                'Set assistant_only_loss=True, with as_chat=True for plain text, or use the dialect "trl".'
            )
        return OpenAISource(part, tokens, prepared.processing_class)
    if prepared.kind == "sft":
        return (TurnSource if is_by_turn else SupervisedSource)(part, tokens)
    return (PreferenceSource if isinstance(part.job, PreferenceJob) else PromptSource)(part, tokens)


RowGroup = tuple[PlainSource, np.ndarray, np.ndarray]
"""A source, its rows in a chunk that are trained on, and their places in the chunk."""


class PlainSet:
    """The input rows of one set, in the order in which they were drawn."""

    def __init__(self, plan: SplitPlan, prepared: Any, dialect: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The preparation has made the same choice, and has given them.
            choice = choose(plan)
        self.sources = [_source(*own, prepared, dialect) for own in zip(plan.parts, choice.tokens, strict=True)]
        self.owners, self.rows, self._run = choice.owners, choice.rows, plan.run
        self.sizes = np.empty(len(self.rows), np.int64)
        for owner, at in groups_of(self.owners).items():
            inputs = DatasetRows(plan.parts[owner].inputs.dataset)
            self.sizes[at] = inputs.sizes(0, len(inputs))[self.rows[at]]

    def each(self, function: Callable[[list[RowGroup]], Any], activity: str) -> Iterator[Any]:
        """Apply the function to each chunk, where the rows are."""
        chunks = [(self.owners[start:stop], self.rows[start:stop]) for start, stop in cut(self.sizes, CHUNK_BYTES)]
        apply = partial(_apply, function, self.sources)
        with progress_bar(len(self.rows), self._run.label(activity), " rows") as progress:
            for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
                some = chunks[first : first + _CHUNKS_AT_ONCE]
                yield from self._run.executor.gather(apply, some)
                progress.update(sum(len(rows) for _, rows in some))


def _apply(function: Callable[[list[RowGroup]], Any], sources: Sequence[PlainSource], chunk: tuple[Any, Any]) -> Any:
    owners, rows = chunk
    groups = []
    for owner, at in groups_of(owners).items():
        if len(kept := at[sources[owner].are_trained(rows[at])]):
            groups.append((sources[owner], rows[kept], kept))
    return function(groups)


class JsonLines(NamedTuple):
    texts: list[bytes]
    has_only_text: bool
    """Whether each message has a role and a text, and nothing else."""
    keys: set[str]
    misread: int
    """How many rows have a number in a message that `datasets` does not read exactly."""


class PlainLayout:
    """The form in which each source's rows are written, once all have been looked at."""

    def __init__(self, findings: Mapping[Form, RowFindings], dialect: str) -> None:
        self.dialect = dialect
        self._forms = {form: form.with_prompts() if own.needs_prompts else form for form, own in findings.items()}
        self._defaults: dict[Form, Row] = {form: {} for form in self._forms.values()}
        for form, own in findings.items():
            self._defaults[self._forms[form]] |= own.defaults
        self.names: dict[Form, str] = {}
        for form in dict.fromkeys(self._forms.values()):
            name = "_".join(form.columns)
            self.names[form] = f"{name}_{len(self.names) + 1}" if name in self.names.values() else name

    def form_of(self, form: Form) -> Form:
        return self._forms.get(form, form)

    def rows(self, source: PlainSource, rows: np.ndarray) -> list[list[Row]]:
        """Return the plain rows of each input row."""
        form = self.form_of(source.form)
        written = zip(source.written(rows, form), source.own_columns(rows), strict=True)
        return [[self._finished(row, form, own) for row in plain] for plain, own in written]

    def _finished(self, row: Row, form: Form, own_columns: Row) -> Row:
        if form.columns == ("prompt",):  # It has all its columns, as the trainer's row does.
            return row
        if self.dialect == "openai" and row.get("tools"):  # For TRL they stay text, which `datasets` cannot change.
            row = row | {"tools": exact_json.loads(row["tools"])}
        row = {name: value for name, value in row.items() if value or name in form.columns}
        for name, value in (*own_columns.items(), *self._defaults[form].items()):
            if row.get(name) is None:
                row[name] = value
        return row

    def lines(self, groups: list[RowGroup]) -> dict[Form, JsonLines]:
        placed: defaultdict[Form, dict[int, list[Row]]] = defaultdict(dict)
        for source, inputs, places in groups:
            placed[self.form_of(source.form)].update(zip(places.tolist(), self.rows(source, inputs), strict=True))
        lines = {}
        for form, by_place in placed.items():
            rows = [row for place in sorted(by_place) for row in by_place[place]]
            has_only_text = not form.is_chat or all(_has_only_text(row, form) for row in rows)
            misread = 0 if has_only_text else sum(_is_misread([row[name] for name in form.columns]) for row in rows)
            lines[form] = JsonLines(list(map(_line, rows)), has_only_text, set(chain.from_iterable(rows)), misread)
        return lines


def _has_only_text(row: Row, form: Form) -> bool:
    messages = (message for name in form.columns if name != "label" for message in row[name])
    return all(len(message) == 2 and isinstance(message.get("content"), str) for message in messages)


def _is_misread(messages: list[Any]) -> bool:
    try:
        return Json().decode_example(Json().encode_example(messages)) != messages
    except (ValueError, OverflowError):
        return True


def _line(row: Row) -> bytes:
    try:
        return exact_json.dumps(row) + b"\n"
    except TypeError:
        return json.dumps(row, ensure_ascii=False, default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    if not isinstance(value, date):
        raise DataError(f"A column holds a {type(value).__name__}, which JSON cannot. Remove or convert that column.")
    return value.isoformat()
