"""The jobs of DPO, KTO and reward training. Rows stay whole, because these trainers' collators do the cutting."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, common_lengths
from arrowfeed.engine.job import Job, Selection, carried, count_cuts
from arrowfeed.engine.report import TOO_LONG, Report, review_outcome
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.rows.packing import TRL_BATCH_ROWS, Pieces
from arrowfeed.rows.truncation import check_truncation, truncate
from arrowfeed.schema.examples import Tokenized
from arrowfeed.schema.preferences import Labelled, PreferenceShape, Preferred
from arrowfeed.tasks.scoring import reject_empty, scored
from arrowfeed.tasks.tokenizing import Tokenizing
from arrowfeed.tokens.encoder import Encoded

PROMPT_TOO_LONG = "the prompt fills max_length"
IDENTICAL = "chosen and rejected are the same within max_length"
WRITTEN_ALIKE = "chosen and rejected are written as the same text"

Table = Callable[[np.ndarray], pa.Table]
"""Gives the examples with these numbers."""


@dataclass(frozen=True)
class Limit:
    max_length: int | None = None
    truncation_mode: str = "keep_start"

    def __post_init__(self) -> None:
        if self.max_length is not None:
            check_truncation(self.max_length, self.truncation_mode)

    def seen(self, ids: Ragged) -> Ragged:
        """What is left once the collator has cut."""
        return ids if self.max_length is None else truncate(ids, self.max_length, self.truncation_mode)


@dataclass(frozen=True)
class PreferenceJob(Job):
    shape: PreferenceShape
    tokenizing: Tokenizing
    limit: Limit

    keeps_columns = has_trace = True

    @property
    def runs_own_code(self) -> bool:  # type: ignore[override]
        return self.tokenizing.runs_own_code

    def token_settings(self) -> dict[str, Any]:
        return {"shape": self.shape.settings(), **self.tokenizing.settings}

    def row_settings(self) -> dict[str, Any]:
        return asdict(self.limit)

    def without_limit(self) -> "PreferenceJob":
        return replace(self, limit=Limit())

    def read(self, chunk: pa.Table, notes: Notes) -> Preferred | Labelled:
        examples, tokenizing = self.examples(chunk, notes), self.tokenizing
        if isinstance(examples, Labelled):
            [answers] = tokenizing.fit_answers([scored(examples.answers, notes, examples.labels)], notes)
            return replace(examples, answers=answers)
        # A reward model's conversations are not divided, and it is their last answer that is judged.
        chosen = scored(examples.chosen, notes, only_last=self.kind == "reward")
        return Preferred(*tokenizing.fit_answers([chosen, examples.rejected], notes))

    def read_to_encode(self, chunk: pa.Table, notes: Notes) -> Preferred | Labelled:
        """As `read`, with the template's markers in the data's text kept from becoming tokens."""
        examples, as_text = self.read(chunk, notes), self.tokenizing.with_markers_as_text
        if isinstance(examples, Labelled):
            reject_empty(examples.answers, None, notes, examples.labels)
            return replace(examples, answers=as_text(examples.answers, notes))
        # Of two texts without a prompt, one may well be the start of the other.
        if self.shape.sides[0].kind != "text":
            reject_empty(examples.chosen, self.shape.names.get("chosen"), notes)
        return Preferred(as_text(examples.chosen, notes), as_text(examples.rejected, notes))

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        tokens = self._tokens(self.read_to_encode(chunk, notes), notes)
        lengths = sum(column.lengths for column in tokens.values() if isinstance(column, Ragged))
        notes.count("totals", "tokens_in", (lengths * notes.usable(len(chunk))).sum())
        return np.arange(len(chunk)), tokens

    @abstractmethod
    def _tokens(self, examples: Any, notes: Notes) -> Tokens:
        """Each answer's ids begin with those of its prompt."""

    def review(self, report: Report) -> None:
        review_outcome(report, self.limit.max_length, "Raise `max_length`")

    def _without_long_prompts(self, prompt_tokens: np.ndarray, notes: Notes) -> np.ndarray:
        kept = np.ones(len(prompt_tokens), bool)
        if self.limit.max_length is None or self.limit.truncation_mode == "keep_end":
            return kept
        return _dropping(kept, prompt_tokens >= self.limit.max_length, PROMPT_TOO_LONG, notes)

    def _selection(
        self,
        window: Window,
        sides: Sequence[Ragged],
        prompt_tokens: np.ndarray,
        kept: np.ndarray,
        table: Table,
        notes: Notes,
    ) -> Selection:
        """`kept` has the numbers of the examples that are kept, in their order. KTO's go on from side to side."""
        lengths = np.array([side.lengths[kept] for side in sides])
        seen, answers = np.minimum(lengths, self.limit.max_length or lengths), lengths - prompt_tokens[kept]
        trained = np.minimum(answers, seen) if self.limit.truncation_mode == "keep_end" else answers - (lengths - seen)
        count_cuts(notes, lengths - seen, (answers - trained).sum())
        examples, ones = kept % max(1, len(window.rows)), np.ones(len(window.rows), np.int64)
        trace = window.trace(Pieces.whole(ones).take(examples), ones)
        return Selection(window.rows[examples], seen.sum(0), trained.sum(0), lambda at: table(kept[at]), trace=trace)


class DPOJob(PreferenceJob):
    kind = "dpo"

    def _tokens(self, examples: Any, notes: Notes) -> Tokens:
        tokenizing = self.tokenizing
        prompts, texts = tokenizing.prompts(examples.chosen, notes), tokenizing.texts(examples.chosen, notes)
        chosen, others = tokenizing.ids(texts, notes), tokenizing.texts(examples.rejected, notes)
        rejected = tokenizing.ids_like(others, Encoded(prompts, texts, chosen), notes)
        # Both sides must start with the same prompt ids.
        shared = np.minimum(tokenizing.prompt_tokens(prompts, texts, chosen, notes), common_lengths(chosen, rejected))
        for ids in (chosen, rejected):
            tokenizing.reject_image_tokens(ids, notes)
        return {"chosen": chosen, "rejected": rejected, "prompt": shared}

    def _fitting(self, window: Window, notes: Notes) -> np.ndarray:
        return self._without_long_prompts(window.numbers("prompt"), notes)

    def select(self, window: Window, notes: Notes) -> Selection:
        chosen, rejected, shared = window.lists("chosen"), window.lists("rejected"), window.numbers("prompt")
        kept = _dropping(self._fitting(window, notes), _same(chosen, rejected), WRITTEN_ALIKE, notes)
        kept = _dropping(kept, _same(self.limit.seen(chosen), self.limit.seen(rejected)), IDENTICAL, notes)

        def table(at: np.ndarray) -> pa.Table:
            columns = {
                "prompt_ids": _part(chosen, at, 0, shared),
                "chosen_ids": _part(chosen, at, shared, chosen.lengths),
                "rejected_ids": _part(rejected, at, shared, rejected.lengths),
            }
            return pa.table(carried(window.source, window.rows[at], without=self.shape.applied) | columns)

        return self._selection(window, [chosen, rejected], shared, np.flatnonzero(kept), table, notes)


class RewardJob(PreferenceJob):
    kind = "reward"
    defaults: ClassVar[Mapping[str, Any]] = {"margin": 0}  # type: ignore[misc]

    def _tokens(self, examples: Preferred, notes: Notes) -> Tokens:
        return {"chosen": self._ids(examples.chosen, notes), "rejected": self._ids(examples.rejected, notes)}

    def select(self, window: Window, notes: Notes) -> Selection:
        sides = [window.lists("chosen"), window.lists("rejected")]
        longer = np.maximum(sides[0].lengths, sides[1].lengths)
        kept = _dropping(np.ones(len(longer), bool), longer > (self.limit.max_length or longer), TOO_LONG, notes)
        renamed = self.shape.columns if self.shape.sides[0].kind == "tokenized" else ()

        def table(at: np.ndarray) -> pa.Table:
            chosen, rejected = (side.take(at).to_arrow() for side in sides)
            own = carried(window.source, window.rows[at], without=(*renamed, *self.shape.applied))
            return pa.table(own | {"chosen_ids": chosen, "rejected_ids": rejected})

        return self._selection(window, sides, np.zeros_like(longer), np.flatnonzero(kept), table, notes)

    def _ids(self, side: Any, notes: Notes) -> Ragged:
        return (
            side.ids if isinstance(side, Tokenized) else self.tokenizing.ids(self.tokenizing.texts(side, notes), notes)
        )


class KTOJob(PreferenceJob):
    kind = "kto"

    @property
    def rows_together(self) -> int:  # type: ignore[override]
        # The order of the rows, and so the KL completions, depend on TRL's batches of pairs.
        return TRL_BATCH_ROWS if self.shape.is_paired else 1

    def _tokens(self, examples: Preferred | Labelled, notes: Notes) -> Tokens:
        if isinstance(examples, Labelled):
            return self._side("answer", examples.answers, notes) | {"label": examples.labels.astype(np.int8)}
        tokens = self._side("chosen", examples.chosen, notes) | self._side("rejected", examples.rejected, notes)
        notes.count("totals", "rows_added", notes.usable(len(tokens["chosen"])).sum())
        return tokens

    def _side(self, name: str, answers: Any, notes: Notes) -> Tokens:
        tokenizing = self.tokenizing
        texts, prompts = tokenizing.texts(answers, notes), tokenizing.prompts(answers, notes)
        ids = tokenizing.ids(texts, notes)
        return {name: ids, f"{name} prompt": tokenizing.prompt_tokens(prompts, texts, ids, notes)}

    def select(self, window: Window, notes: Notes) -> Selection:
        sides = ("chosen", "rejected") if self.shape.is_paired else ("answer",)
        ids, rows = Ragged.concatenate([window.lists(side) for side in sides]), np.tile(window.rows, len(sides))
        prompt_tokens = np.concatenate([window.numbers(f"{side} prompt") for side in sides])
        labels = np.arange(len(rows)) < len(window.rows) if self.shape.is_paired else window.numbers("label") > 0
        kept = np.flatnonzero(self._without_long_prompts(prompt_tokens, notes))
        # TRL's order: of each batch of pairs, first the chosen answers.
        kept = kept[np.argsort(rows[kept] // TRL_BATCH_ROWS, kind="stable")]
        pair = [self.shape.names[side] for side in sides if self.shape.is_paired]

        def table(at: np.ndarray) -> pa.Table:
            columns = {
                "prompt_ids": _part(ids, at, 0, prompt_tokens),
                "completion_ids": _part(ids, at, prompt_tokens, ids.lengths),
                "label": labels[at],
            }
            return pa.table(carried(window.source, rows[at], without=(*pair, *self.shape.applied)) | columns)

        return self._selection(window, [ids], prompt_tokens, kept, table, notes)


def _same(first: Ragged, second: Ragged) -> np.ndarray:
    return common_lengths(first, second) == np.maximum(first.lengths, second.lengths)


def _dropping(kept: np.ndarray, unwanted: np.ndarray, reason: str, notes: Notes) -> np.ndarray:
    notes.dropped(reason, (kept & unwanted).sum())
    return kept & ~unwanted


def _part(ids: Ragged, rows: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> pa.Array:
    return ids.gather((ids.offsets[:-1] + starts)[rows], (ids.offsets[:-1] + stops)[rows]).to_arrow()
