"""The supervised fine-tuning job: label, limit the length, drop what has no target, pack."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.batch import MARK_IT
from arrowfeed.core.names import TREE_IDS
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import lengths_of, plain
from arrowfeed.engine.job import Job, Selection, carried, count_cuts
from arrowfeed.engine.report import PIECE_WITHOUT_TARGET, TOO_LONG, Report, review_outcome
from arrowfeed.engine.window import SHARED, Tokens, Window
from arrowfeed.rows.lists import labels_from
from arrowfeed.rows.packing import Pieces, check_packing
from arrowfeed.rows.tree_packing import blocks_of
from arrowfeed.rows.trees import ExampleTrees
from arrowfeed.rows.truncation import check_truncation
from arrowfeed.schema.examples import Chats, Examples, Tokenized
from arrowfeed.schema.in_loss import share_before_answer
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.settings.options import TOO_LONG_POLICIES
from arrowfeed.tasks.branching import Owned, branches_of, in_row_order
from arrowfeed.tasks.sft_labels import Labeller, with_mask
from arrowfeed.tasks.sft_trees import SelectedTrees, count_shared_starts, tokens_as_trees

NO_TARGET = "no token to train on"
NO_TARGET_LEFT = "no token to train on within max_length"
CUT_BEFORE_ANSWER = "max_length seems to end before the first answer, so only the prompt is trained. Raise it"
WRAPPED = 'wrapped packing lets documents see each other, which packing_strategy="bfd_split" prevents'

_IDS_AS_LABELS = {"labels": "input_ids"}


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """How examples become rows."""

    max_length: int | None = None
    truncation_mode: str = "keep_start"
    on_too_long: str = "truncate"
    packing: str | None = None
    """The strategy."""
    seed: int = 0
    max_images: int | None = None
    tree_rows: bool | str = False
    """With "auto" each conversation is a tree, and with True packed trees also share their starts."""

    def __post_init__(self) -> None:
        if self.on_too_long not in TOO_LONG_POLICIES:
            raise ValueError(f"`on_too_long` is {self.on_too_long!r}, but must be one of {TOO_LONG_POLICIES}.")
        if self.packing is not None:
            check_packing(self.max_length, self.packing)
        elif self.max_length is not None:
            check_truncation(self.max_length, self.truncation_mode)


class SFTJob(Job):
    kind, has_trace = "sft", True

    def __init__(
        self,
        shape: ExampleShape,
        labeller: Labeller,
        lengths: Lengths,
        *,
        already_packed: bool = False,
        formatted: bool = False,
    ) -> None:
        """`formatted` says that the column `text` comes from a `formatting_func`, and is not in the input."""
        self.shape, self.labeller, self.runs_own_code = shape, labeller, labeller.tokenizing.runs_own_code
        self.already_packed, self.formatted = already_packed, formatted
        self.row_form = "rows that are already packed" if already_packed else Job.row_form
        if shape.kind == "text" or (shape.kind == "text_pairs" and not labeller.loss.completion_only):
            self.aliases = _IDS_AS_LABELS
        self._set_lengths(lengths)

    def with_lengths(self, lengths: Lengths) -> "SFTJob":
        (job := copy.copy(self))._set_lengths(lengths)
        return job

    def training_every_token(self) -> "SFTJob":
        """Return a job that stores no labels, for chats whose tokens have all turned out to be trained."""
        job = copy.copy(self)
        if self.shape.is_conversational and not self.lengths.tree_rows:
            job.aliases = _IDS_AS_LABELS
        return job

    def _set_lengths(self, lengths: Lengths) -> None:
        self.lengths, self.seed, self.max_images = lengths, lengths.seed, lengths.max_images
        self.packing, self.row_capacity = lengths.packing, lengths.max_length if lengths.packing else None
        self.keeps_columns = not lengths.packing
        self.sorts_tokens = lengths.tree_rows is True
        if lengths.tree_rows:
            self.aliases = {}

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.shape.inputs + ("seq_lengths",) * self.already_packed

    def token_settings(self) -> dict[str, Any]:
        reading = {
            "shape": self.shape.settings(),
            "already packed": self.already_packed,
            "formatting_func": self.formatted,
        }
        return reading | self.labeller.settings()

    def row_settings(self) -> dict[str, Any]:
        is_unused = {
            "seed": not self.packing,
            "max_images": self.max_images is None,
            "tree_rows": not self.lengths.tree_rows,
        }
        return {name: value for name, value in asdict(self.lengths).items() if not is_unused.get(name)}

    def read(self, chunk: pa.Table, notes: Notes) -> Examples:
        return self.labeller.fit(self.examples(chunk, notes), notes)

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        examples = self.labeller.tokenizing.with_markers_as_text(self.read(chunk, notes), notes)
        tokens: Any
        owners, tokens = self._branches(chunk, examples, notes)
        ids = tokens["input_ids"]
        if self.already_packed:
            _check_packed(chunk, ids, notes)
        usable, lengths = notes.usable(len(chunk)), ids.lengths + tokens.get(SHARED, 0)
        notes.count("totals", "rows_added", usable[owners].sum() - usable.sum())
        notes.count("totals", "tokens_in", lengths[usable[owners]].sum())
        notes.count("totals", "tokens_masked", (lengths - tokens.get("targets", lengths))[usable[owners]].sum())
        if isinstance(examples, Tokenized) and examples.labels is not None:
            tokens["labels"] = ids.with_values(examples.labels)
        if isinstance(examples, Chats) and examples.prompt_lengths is None and not self.labeller.loss.assistant_only:
            # Of a split conversation, the last row stands for the whole, and the first has the opening.
            lasts = np.searchsorted(owners, owners, "right") - 1
            opening = (lengths[lasts] * share_before_answer(examples.conversations)[owners]).astype(np.int64)
            tokens["opening"] = np.minimum(opening, lengths) * (np.diff(owners, prepend=-1) > 0)
        if self.formatted:
            tokens["text"] = Ragged.from_strings(plain(chunk["text"].cast(pa.large_string())))
        return owners, tokens

    def _branches(self, chunk: pa.Table, examples: Examples, notes: Notes) -> Owned:
        split = self.labeller.rows_to_split(examples)
        if len(split) == 0:
            shared = {SHARED: np.zeros(len(chunk), np.int64)} if self.labeller.may_split else {}
            return np.arange(len(chunk)), self._tokens(chunk, examples, None, notes) | shared
        assert isinstance(examples, Chats)
        parts = branches_of(examples, split, self.labeller, partial(self._tokens, chunk), notes)
        if not self.labeller.loss.as_served:  # Nobody has asked for the split, and a whole row may need no marks.
            for row in set(split.tolist()) & notes.faults.keys():
                if (fault := notes.faults[row]).fix.endswith(MARK_IT):
                    notes.faults[row] = replace(fault, fix=f"{fault.fix}, or set split_turns=False")
        if len(others := np.setdiff1d(np.arange(len(chunk)), split)):
            tokens = self._tokens(chunk, examples.take(others), others, notes)
            parts.append((others, tokens | {SHARED: np.zeros_like(others)}))
        return in_row_order(parts)

    def _tokens(self, chunk: pa.Table, examples: Examples, owners: np.ndarray | None, notes: Notes) -> Tokens:
        """`owners` has the row of each example, if rows were split."""
        with nullcontext(notes) if owners is None else notes.of_pieces(owners) as piece_notes:
            ids, trained, spans = self.labeller.label(examples, piece_notes)
            self.labeller.tokenizing.reject_image_tokens(ids, piece_notes)
        return {"input_ids": ids} if self.aliases else with_mask(ids, trained) | spans

    def select(self, window: Window, notes: Notes) -> Selection:
        pieces, trained = self._pieces(window, notes)
        notes.count("noticed", WRAPPED, len(pieces.rows) * (self.packing == "wrapped"))

        def gather(at: np.ndarray) -> pa.Table:
            return self._table(window, pieces.take(at))

        trees, trace = trees_of(window, pieces), window.trace(pieces, window.numbers("input_ids"))
        return Selection(window.rows[pieces.rows], pieces.lengths, trained, gather, trees=trees, trace=trace)

    def arrange(self, selection: Selection, notes: Notes) -> Iterable[pa.Table]:
        if self.lengths.tree_rows:
            return self._tree_rows(selection, notes)
        is_wrapped = self.packing == "wrapped"
        tokens = tokens_as_trees(selection, None if is_wrapped else self.lengths.max_length)
        notes.count("totals", "tree_tokens", tokens)
        if not (is_wrapped or self.already_packed) and selection.images is None:
            count_shared_starts(selection, self.lengths.max_length, tokens, notes)
        if (
            self.packing is None and (np.diff(selection.rows) == 0).any()
        ):  # Split rows can be far larger than their input.
            return map(selection.table, blocks_of(selection.tokens))
        return super().arrange(selection, notes)

    def _tree_rows(self, selection: Selection, notes: Notes) -> Iterator[pa.Table]:
        trees, tokens = SelectedTrees(selection, self.lengths.max_length), 0
        shares_starts = self.packing is not None and self.lengths.tree_rows is True
        tables = trees.packed(self.seed, shares_starts=shares_starts) if self.packing else trees.unpacked(self.inputs)
        for table in tables:
            tokens += int(lengths_of(table[TREE_IDS]).sum())
            yield table
        notes.count("totals", "tree_tokens", tokens)
        if not shares_starts:
            count_shared_starts(selection, self.lengths.max_length, tokens, notes)

    def review(self, report: Report) -> None:
        # The later pieces of a chat would lack their context.
        splitting = "" if self.shape.is_conversational else ' pack with packing_strategy="bfd_split",'
        advice = f'Raise `max_length`,{splitting} or set on_too_long to "drop" or "error"'
        review_outcome(report, self.lengths.max_length, advice)

    def _table(self, window: Window, pieces: Pieces) -> pa.Table:
        ids = window.lists("input_ids", pieces)
        columns = {"input_ids": ids}
        if not self.aliases:
            columns["labels"] = ids.with_values(_labels(window, pieces, ids))
        own = {}
        if self.keeps_columns:
            if "attention_mask" in window.source.column_names and self.shape.kind == "tokenized":
                columns["attention_mask"] = ids.with_values(np.ones(len(ids.values), np.int8))
            replaced = [
                "input_ids",
                "labels",
                *self.shape.applied,
                *(self.shape.columns if self.shape.kind == "tokenized" else ()),
            ]
            own = carried(window.source, window.rows[pieces.rows], without=replaced)
            if self.formatted:
                own["text"] = window.lists("text").take(pieces.rows).to_strings().cast(pa.string())
        return pa.table(own | {name: lists.to_arrow() for name, lists in columns.items()})

    def _pieces(self, window: Window, notes: Notes) -> tuple[Pieces, np.ndarray]:
        """The pieces of the examples that fit and have a token to train on, and how many such tokens each has."""
        lengths, limit = window.numbers("input_ids"), self.lengths.max_length
        pieces = self._limited(window, notes)
        targets, in_example = pieces.lengths, lengths
        if "trained" in window:
            targets = window.count_set("trained", pieces, in_example := window.numbers("targets"))
        # Without a length limit TRL keeps every row.
        kept, had_target = (targets > 0) | (limit is None), in_example[pieces.rows] > 0
        split = self.lengths.packing == "bfd_split"
        notes.dropped(NO_TARGET, len(np.unique(pieces.rows[~kept & ~had_target])))
        notes.dropped(PIECE_WITHOUT_TARGET if split else NO_TARGET_LEFT, (~kept & had_target).sum())
        # A conversation that is trained on has also lost the turns of which nothing is left.
        input_rows = window.rows[pieces.rows]
        trained_cut = (in_example[pieces.rows] - targets)[np.isin(input_rows, input_rows[kept])].sum()
        pieces = pieces.take(kept)
        if "opening" in window and not split:
            notes.count("noticed", CUT_BEFORE_ANSWER, (pieces.stops < window.numbers("opening")[pieces.rows]).sum())
        if not split:
            count_cuts(notes, lengths[pieces.rows] - pieces.lengths, trained_cut)
        return pieces, targets[kept]

    def _limited(self, window: Window, notes: Notes) -> Pieces:
        lengths, limit = window.numbers("input_ids"), self.lengths.max_length
        pieces, too_long = (
            Pieces.limited(lengths, limit, self.packing, self.lengths.truncation_mode),
            lengths > (limit or lengths),
        )
        cause = f"it has {lengths[too_long][:1].sum():,} tokens, and max_length is {limit or 0:,}"
        return pieces.take(self._within_policy(too_long, "max_length", cause, window, notes)[pieces.rows])

    def _within_policy(self, over: np.ndarray, setting: str, cause: str, window: Window, notes: Notes) -> np.ndarray:
        """The examples that stay, given those that are `over` this setting."""
        policy, column = self.lengths.on_too_long, self.shape.columns[0]
        if self.already_packed:
            cause = f"the row is already packed, and is longer than {setting}={getattr(self.lengths, setting)}"
            column, fix = "input_ids", f"set `{setting}` to the length it was packed for"
        elif policy == "error":
            fix = f'raise `{setting}`, or set on_too_long to "truncate" or "drop"'
        else:
            notes.dropped(TOO_LONG.replace("max_length", setting), over.sum() * (policy == "drop"))
            return ~over | (policy == "truncate")
        notes.reject(window.rows[over], column=column, cause=cause, fix=fix, skippable=False)
        return ~over


def trees_of(window: Window, pieces: Pieces) -> ExampleTrees:
    return ExampleTrees.of(pieces, window.shared(), partial(_tails, window, pieces))


def _tails(window: Window, pieces: Pieces, at: np.ndarray, starts: np.ndarray) -> tuple[Ragged, np.ndarray]:
    tails = Pieces(pieces.rows[at], pieces.starts[at] + starts, pieces.stops[at])
    ids = window.lists("input_ids", tails)
    return ids, _labels(window, tails, ids)


def _labels(window: Window, pieces: Pieces, ids: Ragged) -> np.ndarray:
    if "labels" in window:
        return window.lists("labels", pieces).values
    if "trained" in window:
        return labels_from(ids.values, window.lists("trained", pieces).values.view(bool))
    return ids.values


def _check_packed(chunk: pa.Table, ids: Ragged, notes: Notes) -> None:
    documents = Ragged.from_arrow(chunk["seq_lengths"])
    notes.reject(
        np.flatnonzero(np.diff(offsets_of(documents.values)[documents.offsets]) != ids.lengths),
        column="seq_lengths",
        cause="the lengths do not add up to the row's tokens",
        fix="remove the column, or pack the data again",
    )
