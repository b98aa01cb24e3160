"""Draft training data as a job of the shared pipeline: rows of `input_ids` and `loss_mask`, packed or not."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import is_list, is_valid, lengths_of, plain, rows_from_table
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.pipeline import prepare
from arrowfeed.engine.report import Report
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.rows.packing import pack_table
from arrowfeed.rows.truncation import check_truncation, truncate
from arrowfeed.schema.examples import Chats, Examples
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.draft.masks import NO_ANSWER_FOUND, AnswerMasker, PlainMasker
from arrowfeed.tasks.draft.templates import resolve_template, template_variables
from arrowfeed.tasks.sft import NO_TARGET, NO_TARGET_LEFT

_REVISION = 2


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    chat_template: str | None = None
    max_length: int | None = 2048
    is_preformatted: bool = False
    train_only_last_turn: bool = False
    minimum_valid_tokens: int = 0
    packing: bool = False

    def __post_init__(self) -> None:
        if self.max_length is not None:
            check_truncation(self.max_length, "keep_start")
        elif self.packing:
            raise ValueError("Packing needs a max_length, but it is None. Set one, or set packing=False.")
        if self.minimum_valid_tokens < 0:
            raise ValueError(f"minimum_valid_tokens is {self.minimum_valid_tokens}, but must be at least 0.")


class DraftJob(Job):
    kind = "draft"

    def __init__(self, tokenizer: Any, shape: ExampleShape, settings: DraftSettings) -> None:
        if settings.is_preformatted and shape.kind != "text":
            raise DataError(
                f"is_preformatted=True reads a column of text, but {shape.columns[0]!r} holds something else. "
                "Leave the setting out."
            )
        self._tokenizer, self._shape, self._settings = tokenizer, shape, settings
        self._template = resolve_template(settings.chat_template, tokenizer)
        self._variables: list[str] = []
        self._masker: AnswerMasker | PlainMasker
        if shape.is_conversational or settings.is_preformatted:
            choices = {"preformatted": settings.is_preformatted, "last_turn_only": settings.train_only_last_turn}
            self._masker = AnswerMasker(tokenizer, self._template, **choices)
        else:
            self._masker = PlainMasker(tokenizer, shape)
        self.runs_own_code = self._masker.runs_own_code
        self._truncation = "keep_end" if tokenizer.truncation_side == "left" else "keep_start"
        self.row_capacity = settings.max_length if settings.packing else None

    def run(self, dataset: Dataset, run: Run, order: np.ndarray | None = None) -> tuple[Dataset, Report]:
        """As in SpecForge, a further column sets the template variable of its name."""
        variables = template_variables(self._tokenizer) if self._shape.is_conversational else set()
        self._variables = [name for name in dataset.column_names if name in variables - set(self._shape.columns)]
        self._shape = replace(self._shape, unread=tuple(name for name in self._shape.unread if name not in variables))
        columns = [name for name in dataset.column_names if name in (*self._shape.inputs, *self._variables)]
        return prepare(DatasetRows(dataset, columns, order), self, run)

    def review(self, report: Report) -> None:
        if NO_ANSWER_FOUND in report.noticed and not report.tokens_trained:
            marker = f"The header of {self._template.name!r} is {self._template.header!r}. " if self._template else ""
            raise DataError(
                f"No answer was found in any row of the {report.name} dataset, so nothing would be trained. {marker}"
                "Set chat_template to the name that fits this tokenizer, or leave it out to use the tokenizer's own."
            )

    def identity(self) -> Any:
        return [_REVISION, self._masker.identity(), asdict(self._shape), asdict(self._settings), self._truncation]

    def convert(self, chunk: pa.Table, notes: Notes) -> pa.Table:
        whole_ids, trained = self._masker.encode(self._read(chunk, notes), notes)
        ids, mask = whole_ids, whole_ids.with_values(trained)
        if (limit := self._settings.max_length) is not None:
            ids, mask = truncate(ids, limit, self._truncation), truncate(mask, limit, self._truncation)
        counts, minimum = mask.count_nonzero(), self._settings.minimum_valid_tokens
        kept, cut = notes.usable(len(chunk)), whole_ids.lengths - ids.lengths
        notes.count("totals", "tokens_in", whole_ids.lengths[kept].sum())
        notes.count("totals", "tokens_cut", cut[kept].sum())
        notes.count("totals", "rows_cut", np.count_nonzero(cut[kept]))
        lost = (counts == 0) & (cut > 0) & (minimum > 0 or self._settings.train_only_last_turn)
        for reason, rows in (
            ("empty", ids.lengths == 0),
            (NO_TARGET_LEFT, lost),
            (NO_TARGET if minimum == 1 else f"fewer than {minimum} tokens to train on", counts < minimum),
        ):
            notes.dropped(reason, np.count_nonzero(kept & rows))
            kept &= ~rows
        if not kept.all():
            ids, mask = ids.take(np.flatnonzero(kept)), mask.take(np.flatnonzero(kept))
        notes.count("totals", "tokens_out", len(ids.values))
        notes.count("totals", "tokens_trained", counts[kept].sum())
        return self.table(ids, mask)

    def table(self, ids: Ragged, mask: Ragged) -> pa.Table:
        return pa.table(
            {"input_ids": ids.to_arrow(), "loss_mask": mask.with_values(mask.values.view(np.int8)).to_arrow()}
        )

    def assemble(self, shard: pa.Table, notes: Notes) -> Iterable[pa.Table]:
        return [shard] if self.row_capacity is None else pack_table(shard, self.row_capacity, "bfd")

    def _read(self, chunk: pa.Table, notes: Notes) -> Examples:
        examples = self._shape.read(unnested(chunk) if self._shape.kind == "tokenized" else chunk, notes)
        if self._shape.kind in ("chat", "text"):
            for row in _empty_rows(chunk[self._shape.columns[0]]):  # SpecForge drops these, so they are no error.
                notes.faults.pop(row, None)
        if not isinstance(examples, Chats):
            return examples
        fixed = {"enable_thinking": True} if self._template and self._template.enables_thinking else {}
        return _with_variables(examples, chunk, self._variables, fixed)


def unnested(table: pa.Table) -> pa.Table:
    """Columns in SpecForge's shape, [1, n] per row, as plain lists."""
    for index, field in enumerate(table.schema):
        if is_list(field.type) and is_list(field.type.value_type):
            column = plain(table[index])
            if (lengths_of(column) == 1).all():
                table = table.set_column(index, field.name, column.flatten())
    return table


def _empty_rows(column: pa.ChunkedArray) -> list[int]:
    values = plain(column)
    return np.flatnonzero(lengths_of(values) == 0 if is_list(values.type) else ~is_valid(values)).tolist()


def _with_variables(chats: Chats, chunk: pa.Table, columns: Sequence[str], fixed: dict[str, Any]) -> Chats:
    conversations = chats.conversations
    if columns or (fixed and conversations.template_kwargs is not None):
        rows = rows_from_table(chunk.select(columns)) if columns else [{}] * len(chunk)
        merged = ({**own, **conversations.template_kwargs_of(row), **fixed} for row, own in enumerate(rows))
        variables = pa.array([json.dumps(values, default=str) for values in merged], TEXT)
    elif fixed:
        variables = pa.repeat(pa.scalar(json.dumps(fixed), TEXT), len(chunk))
    else:
        return chats
    return replace(chats, conversations=replace(conversations, template_kwargs=variables))
