"""The jobs of DPO, KTO and reward training. Rows stay whole, because these trainers' collators do the cutting."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.job import Job, carried
from arrowfeed.engine.report import TOO_LONG, Report, review_outcome
from arrowfeed.engine.shard import SOURCE_ROW
from arrowfeed.rows.packing import TRL_BATCH_ROWS
from arrowfeed.rows.truncation import check_truncation, truncate
from arrowfeed.schema.examples import Tokenized
from arrowfeed.schema.preferences import Labelled, PreferenceShape, Preferred
from arrowfeed.tasks.tokenizing import Tokenizing
from arrowfeed.tokens.prefixes import common_lengths

PROMPT_TOO_LONG = "the prompt fills max_length"
IDENTICAL = "chosen and rejected are the same within max_length"
WRITTEN_ALIKE = "chosen and rejected are written as the same text"

_REVISION = 2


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

    def identity(self) -> Any:
        return [_REVISION, asdict(self.shape), self.tokenizing.identity, asdict(self.limit)]

    def without_limit(self) -> "PreferenceJob":
        return replace(self, limit=Limit())

    @property
    def runs_own_code(self) -> bool:  # type: ignore[override]
        return self.tokenizing.runs_own_code

    def read(self, chunk: pa.Table, notes: Notes) -> Preferred | Labelled:
        examples, fit = self.shape.read(chunk, notes), self.tokenizing.fit
        if isinstance(examples, Labelled):
            return replace(examples, answers=fit(examples.answers, notes))
        return Preferred(fit(examples.chosen, notes), fit(examples.rejected, notes))

    def convert(self, chunk: pa.Table, notes: Notes) -> pa.Table:
        return self._convert(self.read(chunk, notes), chunk, notes)

    @abstractmethod
    def _convert(self, examples: Any, chunk: pa.Table, notes: Notes) -> pa.Table: ...

    def review(self, report: Report) -> None:
        review_outcome(report, self.limit.max_length, "Raise `max_length`")

    def _without_long_prompts(self, prompt_tokens: np.ndarray, notes: Notes) -> np.ndarray:
        kept = notes.usable(len(prompt_tokens))
        if self.limit.max_length is None or self.limit.truncation_mode == "keep_end":
            return kept
        return _dropping(kept, prompt_tokens >= self.limit.max_length, PROMPT_TOO_LONG, notes)

    def _count(self, sides: Sequence[Ragged], prompt_tokens: np.ndarray, kept: np.ndarray, notes: Notes) -> None:
        lengths = np.array([side.lengths for side in sides])
        seen = np.minimum(lengths, self.limit.max_length or lengths) * kept
        cut = lengths * kept - seen
        answers = lengths - prompt_tokens
        trained = np.minimum(answers, seen) if self.limit.truncation_mode == "keep_end" else (answers - cut) * kept
        notes.count("totals", "tokens_in", (lengths * notes.usable(len(kept))).sum())
        for total, amounts in {"tokens_out": seen, "tokens_trained": trained, "tokens_cut": cut}.items():
            notes.count("totals", total, amounts.sum())
        notes.count("totals", "rows_cut", cut.any(axis=0).sum())


class DPOJob(PreferenceJob):
    kind = "dpo"

    def _convert(self, examples: Preferred, chunk: pa.Table, notes: Notes) -> pa.Table:
        (chosen, rejected), shared = _encoded(examples, self.tokenizing, notes)
        kept = _dropping(self._without_long_prompts(shared, notes), _same(chosen, rejected), WRITTEN_ALIKE, notes)
        kept = _dropping(kept, _same(self.limit.seen(chosen), self.limit.seen(rejected)), IDENTICAL, notes)
        self._count([chosen, rejected], shared, kept, notes)
        rows = np.flatnonzero(kept)
        columns = {
            "prompt_ids": _part(chosen, rows, 0, shared),
            "chosen_ids": _part(chosen, rows, shared, chosen.lengths),
            "rejected_ids": _part(rejected, rows, shared, rejected.lengths),
        }
        return pa.table(carried(chunk, rows) | columns)


class RewardJob(PreferenceJob):
    kind = "reward"

    def _convert(self, examples: Preferred, chunk: pa.Table, notes: Notes) -> pa.Table:
        sides = [self._ids(side, notes) for side in (examples.chosen, examples.rejected)]
        longer = np.maximum(sides[0].lengths, sides[1].lengths)
        kept = _dropping(notes.usable(len(chunk)), longer > (self.limit.max_length or longer), TOO_LONG, notes)
        self._count(sides, np.zeros_like(longer), kept, notes)
        rows = np.flatnonzero(kept)
        chosen, rejected = (side.take(rows).to_arrow() for side in sides)
        renamed = self.shape.columns if isinstance(examples.chosen, Tokenized) else ()
        return pa.table(carried(chunk, rows, without=renamed) | {"chosen_ids": chosen, "rejected_ids": rejected})

    def _ids(self, side: Any, notes: Notes) -> Ragged:
        return (
            side.ids if isinstance(side, Tokenized) else self.tokenizing.ids(self.tokenizing.texts(side, notes), notes)
        )


class KTOJob(PreferenceJob):
    kind = "kto"

    @property
    def rows_together(self) -> int:  # type: ignore[override]
        return TRL_BATCH_ROWS if self.shape.is_paired else 1

    def _convert(self, examples: Preferred | Labelled, chunk: pa.Table, notes: Notes) -> pa.Table:
        if isinstance(examples, Labelled):
            sides = [(examples.answers, examples.labels)]
        else:
            sides = [(examples.chosen, np.ones(len(chunk), bool)), (examples.rejected, np.zeros(len(chunk), bool))]
            chunk = chunk.drop_columns([self.shape.names["chosen"], self.shape.names["rejected"]])
        # Both sides first, since a fault in either takes the pair out.
        encoded = [self._with_prompt(answers, notes) for answers, _ in sides]
        notes.count("totals", "rows_added", (len(sides) - 1) * notes.usable(len(chunk)).sum())
        tables = []
        for (ids, prompt_tokens), (_, labels) in zip(encoded, sides, strict=True):
            kept = self._without_long_prompts(prompt_tokens, notes)
            self._count([ids], prompt_tokens, kept, notes)
            rows = np.flatnonzero(kept)
            columns = {
                "prompt_ids": _part(ids, rows, 0, prompt_tokens),
                "completion_ids": _part(ids, rows, prompt_tokens, ids.lengths),
                "label": labels[rows],
                SOURCE_ROW: rows,
            }
            tables.append(pa.table(carried(chunk, rows) | columns))
        return pa.concat_tables(tables)

    def _with_prompt(self, answers: Any, notes: Notes) -> tuple[Ragged, np.ndarray]:
        tokenizing = self.tokenizing
        texts, prompts = tokenizing.texts(answers, notes), tokenizing.prompts(answers, notes)
        (ids,), prompt_tokens = tokenizing.with_one_prompt(prompts, texts, [tokenizing.ids(texts, notes)], notes)
        return ids, prompt_tokens

    def assemble(self, shard: pa.Table, notes: Notes) -> Iterable[pa.Table]:
        if self.shape.is_paired and len(shard):  # TRL's order: of each batch of pairs, first the chosen answers.
            source_rows, labels = shard[SOURCE_ROW].to_numpy(), shard["label"].to_numpy()
            order = np.lexsort((source_rows, ~labels, source_rows // TRL_BATCH_ROWS))
            runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)  # `take` would copy a batch of any size.
            shard = pa.concat_tables(shard.slice(run[0], len(run)) for run in runs)
        return [shard.drop_columns(SOURCE_ROW)]


class MismatchJob(Job):
    """Gives each KTO row the completion of the row before it in its batch, from which the KL term is estimated."""

    kind = "kto"

    def __init__(self, batch_size: int) -> None:
        self.rows_together = batch_size

    def identity(self) -> Any:
        return [_REVISION, "mismatch", self.rows_together]

    def convert(self, chunk: pa.Table, notes: Notes) -> pa.Table:
        return chunk

    def assemble(self, shard: pa.Table, notes: Notes) -> Iterable[pa.Table]:
        rows = np.arange(len(shard))
        before = np.where(rows % self.rows_together, rows, np.minimum(rows + self.rows_together, len(rows))) - 1
        return [pa.table(carried(shard, rows) | {"KL_completion_ids": shard["completion_ids"].take(before)})]


def _encoded(pairs: Any, tokenizing: Tokenizing, notes: Notes) -> tuple[Sequence[Ragged], np.ndarray]:
    """The ids of both sides, and how many of them are the prompt."""
    prompts, texts = tokenizing.prompts(pairs.chosen, notes), tokenizing.texts(pairs.chosen, notes)
    chosen, others = tokenizing.ids(texts, notes), tokenizing.texts(pairs.rejected, notes)
    rejected = tokenizing.ids_like(others, notes, prompts=prompts, known_texts=texts, known_ids=chosen)
    return tokenizing.with_one_prompt(prompts, texts, [chosen, rejected], notes)


def _same(first: Ragged, second: Ragged) -> np.ndarray:
    return common_lengths(first, second) == np.maximum(first.lengths, second.lengths)


def _dropping(kept: np.ndarray, unwanted: np.ndarray, reason: str, notes: Notes) -> np.ndarray:
    notes.dropped(reason, (kept & unwanted).sum())
    return kept & ~unwanted


def _part(ids: Ragged, rows: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> pa.Array:
    return ids.gather((ids.offsets[:-1] + starts)[rows], (ids.offsets[:-1] + stops)[rows]).to_arrow()
