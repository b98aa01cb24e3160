"""Draft training data as a job of the chain: rows of `input_ids` and `loss_mask`, packed or not."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_list, is_valid, lengths_of, plain, rows_from_table
from arrowfeed.engine.job import Job, Selection, count_cuts
from arrowfeed.engine.report import Report
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.rows.packing import Pieces
from arrowfeed.rows.truncation import check_truncation
from arrowfeed.schema.examples import Chats, Examples
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.draft.masks import NO_ANSWER_FOUND, AnswerMasker, PlainMasker
from arrowfeed.tasks.draft.templates import resolve_template, template_variables
from arrowfeed.tasks.sft import NO_TARGET, NO_TARGET_LEFT
from arrowfeed.tasks.sft_labels import with_mask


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
        self.tokenizer, self.shape, self.settings = tokenizer, shape, settings
        self.template = resolve_template(settings.chat_template, tokenizer)
        self._variables: list[str] = []
        self._choose_masker()
        self._truncation = "keep_end" if tokenizer.truncation_side == "left" else "keep_start"
        self.packing, self.row_capacity = ("bfd", settings.max_length) if settings.packing else (None, None)

    def _choose_masker(self) -> None:
        settings = self.settings
        self._masker: AnswerMasker | PlainMasker
        if self.shape.is_conversational or settings.is_preformatted:
            choices = {"preformatted": settings.is_preformatted, "last_turn_only": settings.train_only_last_turn}
            self._masker = AnswerMasker(self.tokenizer, self.template, **choices)
        else:
            self._masker = PlainMasker(self.tokenizer, self.shape)
        self.runs_own_code = self._masker.runs_own_code

    @property
    def is_named(self) -> bool:
        """Whether one of SpecForge's templates says where the answers are."""
        return self.template is not None and isinstance(self._masker, AnswerMasker)

    def uncut(self) -> "DraftJob":
        """Return the job that gives each example whole, as a row of flat lists."""
        job = DraftJob.__new__(DraftJob)
        vars(job).update(vars(self), packing=None, row_capacity=None)
        job.settings = replace(self.settings, max_length=None, minimum_valid_tokens=0, packing=False)
        return job

    def by_specforge(self, reason: str) -> "DraftJob":
        """Return the job that leaves every row to SpecForge's parser."""
        assert self.template is not None
        job = copy.copy(self)
        job.template = replace(self.template, delegated=reason)
        job._choose_masker()
        return job

    def fitted(self, chunk: pa.Table, notes: Notes) -> Examples:
        return self._masker.fit(self.examples(chunk, notes), notes)

    def take_variables(self, columns: Sequence[str]) -> None:
        """As in SpecForge, a further column sets the template variable of its name."""
        variables = template_variables(self.tokenizer) if self.shape.is_conversational else set()
        self._variables = [name for name in columns if name in variables - set(self.shape.columns)]
        self.shape = replace(self.shape, unread=tuple(name for name in self.shape.unread if name not in variables))

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.shape.inputs, *self._variables)

    def rows_of(self, dataset: Dataset) -> DatasetRows:
        self.take_variables(dataset.column_names)
        return DatasetRows(dataset, [name for name in dataset.column_names if name in self.inputs])

    def review(self, report: Report) -> None:
        if NO_ANSWER_FOUND in report.noticed and not report.tokens_trained:
            marker = f"The header of {self.template.name!r} is {self.template.header!r}. " if self.template else ""
            raise DataError(
                f"No answer was found in any row of the {report.name} dataset, so nothing would be trained. {marker}"
                "Set chat_template to the name that fits this tokenizer, or leave it out to use the tokenizer's own."
            )

    def token_settings(self) -> dict[str, Any]:
        masking = {
            name: getattr(self.settings, name) for name in ("chat_template", "is_preformatted", "train_only_last_turn")
        }
        return {"shape": self.shape.settings(), "tokenizer or template": self._masker.identity(), **masking}

    def row_settings(self) -> dict[str, Any]:
        return asdict(self.settings) | {"truncation_side": self._truncation}

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        ids, trained = self._masker.encode(self.fitted(chunk, notes), notes)
        notes.count("totals", "tokens_in", ids.lengths[notes.usable(len(chunk))].sum())
        return np.arange(len(chunk)), with_mask(ids, trained)

    def select(self, window: Window, notes: Notes) -> Selection:
        lengths, minimum = window.numbers("input_ids"), self.settings.minimum_valid_tokens
        pieces = Pieces.limited(lengths, self.settings.max_length, None, self._truncation)
        counts, cut = window.count_set("trained", pieces, window.numbers("targets")), lengths - pieces.lengths
        kept = np.ones(len(lengths), bool)
        for reason, rows in (
            ("empty", lengths == 0),
            (NO_TARGET_LEFT, (counts == 0) & (cut > 0) & (minimum > 0 or self.settings.train_only_last_turn)),
            (NO_TARGET if minimum == 1 else f"fewer than {minimum} tokens to train on", counts < minimum),
        ):
            notes.dropped(reason, np.count_nonzero(kept & rows))
            kept &= ~rows
        pieces = pieces.take(kept)
        count_cuts(notes, cut[kept], (window.numbers("targets") - counts)[kept].sum())

        def table(at: np.ndarray) -> pa.Table:
            names = {"input_ids": "input_ids", "loss_mask": "trained"}
            return self.table({name: window.lists(own, pieces.take(at)).to_arrow() for name, own in names.items()})

        return Selection(window.rows[kept], pieces.lengths, counts[kept], table)

    def arrange(self, selection: Selection, notes: Notes) -> Iterable[pa.Table]:
        """There is no packing of TRL's to keep up with, so batches count the examples that are kept."""
        return super().arrange(replace(selection, rows=np.arange(len(selection.rows))), notes)

    def table(self, columns: dict[str, pa.Array]) -> pa.Table:
        return pa.table(columns)

    def examples(self, chunk: pa.Table, notes: Notes) -> Examples:
        examples = self.shape.read(unnested(chunk) if self.shape.kind == "tokenized" else chunk, notes)
        if self.shape.kind in ("chat", "text"):
            for row in _empty_rows(chunk[self.shape.columns[0]]):  # SpecForge drops these, so they are no error.
                notes.faults.pop(row, None)
        if not isinstance(examples, Chats):
            return examples
        fixed = {"enable_thinking": True} if self.template and self.template.enables_thinking else {}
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
