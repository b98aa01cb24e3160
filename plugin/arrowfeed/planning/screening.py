"""What is noted about each row of a source before rows are chosen: its hashes, its shingles and any test question.

All marks but the hash of its tokens follow from what the row says, before any template. They
are stored for each shard of the source.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.chain import counts
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Job
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.engine.window import Shard, StoredTokens
from arrowfeed.images.files import ALPHA, portable
from arrowfeed.io.dataset_rows import Bounds, DatasetRows, cut, row_sizes
from arrowfeed.planning.benchmarks import Benchmarks
from arrowfeed.planning.parts import SourceJob
from arrowfeed.rows import duplicates, identity
from arrowfeed.rows.words import Folded
from arrowfeed.schema.content import PARTS, VERDICT, content_of
from arrowfeed.schema.preferences import Labelled
from arrowfeed.settings.options import MixOptions
from arrowfeed.tasks.images.encoding import found_in

KIND = "screening"
_CHUNK_BYTES = 2**19  # Each hash function passes over a chunk's words, which should stay in the processor's cache.
_TRAINED_COLUMNS = {"sft": ("weight", "seq_lengths"), "reward": ("margin",)}
_NOT_TRAINED = ("targets", "text", "opening", IMAGE_REFS)
"""Stored beside the tokens, and no part of what is trained. Images have a mark of their own."""


@dataclass(frozen=True, kw_only=True)
class Screen:
    dedup: str = "off"
    benchmarks: Benchmarks | None = None
    holds_out: bool = False

    @classmethod
    def of(cls, options: MixOptions) -> "Screen":
        benchmarks = Benchmarks(options.decontaminate) if options.decontaminate else None
        return cls(dedup=options.dedup, benchmarks=benchmarks, holds_out=bool(options.test_split_size))

    @property
    def is_needed(self) -> bool:
        return self.dedup != "off" or self.benchmarks is not None or self.holds_out

    def check(self, job: Job) -> None:
        if self.benchmarks and is_tokenized(job):
            raise DataError("`decontaminate` reads text, but the rows are token ids. Give the text, or turn it off.")

    def marks(self, table: pa.Table, job: Job, notes: Notes | None = None) -> pa.Table:
        """Return those marks of each row that the settings need. `rows/identity.py` explains the hashes."""
        examples, columns = job.examples(table, notes or Notes()), {}
        # Rows with other images are never equal, however alike their words.
        images = job.image_keys(table)
        if self.holds_out:
            openings = identity.openings_of(examples)
            openings = openings if images is None else identity.with_added(openings, _lasting_image_keys(table))
            columns["openings"] = openings.to_arrow()
        if self.dedup != "off":
            core, nothing = content_of(examples, core=True), np.zeros(len(table), np.uint64)
            columns["images"] = nothing if images is None else images
            columns["content"] = identity.part_hashes(Ragged.from_strings(core)) + columns["images"]
            # GRPO's answers are no part of its tokens.
            is_labelled = isinstance(examples, Labelled)
            columns["label"] = identity.value_hashes("label", core[VERDICT::PARTS]) if is_labelled else nothing
        if self.dedup == "near" or self.benchmarks:
            folded = Folded(content_of(examples))
        if self.dedup == "near":
            words = duplicates.words_of(folded, are_prompts=has_prompts(job))
            shingles = duplicates.shingles_of(words, are_prompts=has_prompts(job))
            manners = identity.manners_of(examples, _trained_turns(job))
            columns["manner"] = nothing if manners is None else manners
            columns["is prompt"] = np.full(len(table), has_prompts(job))
            columns["ends in answer"] = duplicates.ends_in_answer(folded)
            columns["words"] = identity.part_hashes(words) + columns["images"]
            columns["shingles"] = pa.FixedSizeListArray.from_arrays(shingles.to_arrow(), PARTS)
        if self.benchmarks:
            columns["question"] = self.benchmarks.questions.found_in(folded)
        return pa.table(columns)

    def stored_marks(self, part: SourceJob, tokens: StoredTokens) -> list[Entry]:
        def task_of(index: int) -> Task:
            def build(facts: Facts, advance: Advance) -> Iterator[pa.Table]:
                table = part.inputs.read(*tokens.bounds[index])
                chunks = [table[slice(*bounds)] for bounds in cut(row_sizes(table), _CHUNK_BYTES)]
                marks = pa.concat_tables(part.run.executor.map(lambda chunk: self.marks(chunk, part.job), chunks))
                if self.dedup != "off":
                    marks = marks.append_column("tokens", [_token_hashes(tokens.entries[index], len(table), part.job)])
                yield marks
                advance(len(table))

            return Task(lambda: tokens.entries[index].name, build)

        questions = self.benchmarks and self.benchmarks.key
        settings = {"dedup": self.dedup, "openings": self.holds_out, "questions": questions}
        return part.run.executor.run(Stage(KIND, settings), counts(tokens.bounds), task_of, part.run.label("Screening"))


def column_of(entries: Sequence[Entry], name: str, executor: Executor) -> np.ndarray:
    """Return one mark of all rows. Each shard is read where it lies."""
    return np.concatenate(executor.gather(lambda entry: entry.read()[name].to_numpy(), entries))


def trained_columns(job: Job) -> tuple[str, ...]:
    """The user's columns that change what training on a row does, although they are no part of its text.

    In GRPO those are the columns that the rewards get. An id, an index or a timestamp counts only if `dataset_columns`
    or a parameter of a reward function names it.
    """
    return getattr(job, "reward_columns", _TRAINED_COLUMNS.get(job.kind, ()))


def task_columns(job: Job, names: Sequence[str]) -> list[str]:
    """Those of the columns that stand beside a GRPO prompt. Other kinds of row say all in their text."""
    return [name for name in names if name not in job.shape.inputs] if job.kind == "grpo" else []


def hashes_of(
    part: SourceJob, tokens: StoredTokens, names: Collection[str], hashes: Callable[[dict[str, Any], int], np.ndarray]
) -> np.ndarray:
    """Apply `hashes` to those of these columns that the source has, a shard at a time."""
    dataset = part.source.dataset
    rows = DatasetRows(dataset, [name for name in dataset.column_names if name in names])
    if not rows.columns:
        return np.zeros(len(rows), np.uint64)

    def of_shard(bounds: Bounds) -> np.ndarray:
        table = rows.read(*bounds)
        return hashes({name: table[name] for name in rows.columns}, len(table))

    return np.concatenate(list(rows.each(of_shard, tokens.bounds)))


def _token_hashes(entry: Entry, rows: int, job: Job) -> np.ndarray:
    """Hash what each input row of a shard trains. A row may have no example, or several."""
    shard, hashes = Shard(entry.read()), np.zeros(rows, np.uint64)
    owners = shard.pop("source_row")
    # GRPO's messages are stored beside their ids, with keys that the template does not write.
    ignored = (*_NOT_TRAINED, "prompt") if job.kind == "grpo" else _NOT_TRAINED
    np.add.at(hashes, owners, identity.token_hashes({name: shard[name] for name in shard if name not in ignored}))
    return hashes


def shape_kind(job: Job) -> str:
    """MLM's shape is only the name of its column."""
    return getattr(getattr(job.shape, "sides", [job.shape])[0], "kind", "text")


def is_tokenized(job: Job) -> bool:
    return shape_kind(job) == "tokenized"


def has_prompts(job: Job) -> bool:
    """Whether its rows ask for an answer, and are not plain documents."""
    return job.kind in ("dpo", "kto", "reward", "grpo") or shape_kind(job) not in ("text", "tokenized")


def _trained_turns(job: Job) -> identity.TrainedTurns:
    settings: dict[str, Any] = job.token_settings()
    return identity.TrainedTurns(
        completion_only=bool(settings.get("completion_only_loss", True)),
        last_only=bool(settings.get("last_turn_only") or settings.get("train_only_last_turn")),
    )


def _lasting_image_keys(table: pa.Table) -> np.ndarray:
    """Hash each row's images in a way that outlasts a move of the data: by a file's name, or by embedded bytes."""

    def name_of(reference: str) -> str:
        reference = portable(reference).removeprefix(ALPHA)
        return reference if reference.startswith("data:") else reference.replace("\\", "/").rpartition("/")[2]

    hashes = np.zeros(len(table), np.uint64)
    for row, (_, images, _) in enumerate(found_in(table)):  # One row at a time, since embedded images are large.
        names = " ".join(name_of(reference) for reference, _, _ in images).encode(errors="replace")
        hashes[row] = xxh3_64_intdigest(names) if names else 0
    return hashes
