"""A source with the job that prepares it, and the examples of several such parts as one selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.core.notes import Locate
from arrowfeed.core.ragged import groups_of, offsets_of
from arrowfeed.core.tables import is_json
from arrowfeed.engine.job import Job, Run, Selection
from arrowfeed.engine.streams import Detect, in_stream
from arrowfeed.engine.tracing import Tracing
from arrowfeed.io.provenance import Origin, origins_in
from arrowfeed.io.schemas import common_schema, conform
from arrowfeed.rows.trace import Trace
from arrowfeed.rows.trees import ExampleTrees


@dataclass(frozen=True, kw_only=True)
class MixedSource:
    alias: str
    dataset: Any
    share: float | None = None
    max_repeats: float = 1
    loss_weight: float = 1
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_held_out: bool = False
    """Whether its rows were held out of a source, whose report lists the lines that could not be read."""

    @property
    def is_as_given(self) -> bool:
        """Whether each row counts once."""
        return self.max_repeats == self.loss_weight == 1


@dataclass(frozen=True, kw_only=True)
class SourceJob:
    source: MixedSource
    job: Job
    run: Run
    inputs: Any
    """The `DatasetRows` that the job reads, or a stream."""
    head: pa.Table
    detect: Detect | None = None
    locate: Locate = in_stream
    """Says where a row of a stream came from."""
    was_stored: bool = False
    """Whether it is a Dataset that is read as a stream, because another source is one."""
    order: np.ndarray | None = None
    """The rows of such a Dataset as they are read, if it was shuffled for that."""
    origins: Sequence[Origin] = ()
    """Those of a stream's rows (`stream_places.py`). The first stands for any row whose place is unknown."""
    kept: Sequence[str] = ()
    """The columns that go with each example."""

    def tracing(self, *, is_alone: bool) -> tuple[Tracing, list[Origin]]:
        """Return what the source adds to its examples' trace, and the origins of rows that were prepared before.

        Beside other sources, such rows are this source's. Alone, they stay those of the sources that they had.
        """
        earlier = origins_in(self.source.dataset)
        origins = {old: own if is_alone else replace(own, source=self.source.alias) for old, own in earlier.items()}
        tracing = Tracing(
            loss_weight=self.source.loss_weight,
            weight_column=next(iter(self.job.shape.applied), None),
            kept=self.kept,
            renumbered={old: origin.number for old, origin in origins.items()},
        )
        return tracing, list(origins.values())


class ColumnMerger:
    """Gives the examples of all parts the same columns: those that they all have, in a type that holds them all."""

    def __init__(self, parts: Sequence[SourceJob], empty: Sequence[Selection]) -> None:
        """`empty` has a selection of each part's, from which no example is read."""
        first, jobs = parts[0], [part.job for part in parts]
        for part in parts:
            if part.job.row_form != first.job.row_form:
                raise DataError(
                    f"The source {first.source.alias!r} gives {first.job.row_form}, and {part.source.alias!r} gives "
                    f"{part.job.row_form}, which cannot share a batch. Give all sources one form."
                )
        self.aliases = first.job.aliases if all(job.aliases == first.job.aliases for job in jobs) else {}
        self._copies = [{} if self.aliases else job.aliases for job in jobs]
        schemas = [self._gather(part, own, own.rows[:0]).schema.remove_metadata() for part, own in enumerate(empty)]
        self._defaults = {name: value for job in jobs for name, value in job.defaults.items()}

        def is_kept(field: pa.Field) -> bool:
            types = [schema.field(field.name).type for schema in schemas if field.name in schema.names]
            is_in_all = len(types) == len(schemas) or field.name in self._defaults
            return first.job.needs_all_columns or (is_in_all and (len(set(types)) == 1 or not is_json(field.type)))

        widest = reduce(common_schema, schemas, None) if schemas[1:] else schemas[0]
        self.schema = pa.schema([field for field in widest if is_kept(field)])  # type: ignore[union-attr]
        traced = [own.trace.examples.values.schema for own in empty if own.trace is not None]
        self._traced = reduce(common_schema, traced, None)

    @property
    def types(self) -> str:
        """Those of all columns, for a key."""
        return f"{self.schema} {self._traced}"

    def merged(self, selections: Sequence[tuple[int, Selection]], places: Sequence[np.ndarray]) -> Selection:
        """Each selection comes with the number of its part, and `places` has a rising row for each of its examples."""
        order = np.argsort(rows := np.concatenate(places), kind="stable")
        firsts = offsets_of(np.array([len(own) for own in places]))

        def gather(at: np.ndarray) -> pa.Table:
            examples = order[at]
            groups = groups_of(np.searchsorted(firsts, examples, side="right") - 1)
            tables = [
                self._conformed(self._gather(*selections[owner], examples[own] - firsts[owner]))
                for owner, own in groups.items()
            ]
            table = pa.concat_tables(tables or [self.schema.empty_table()])
            return table.take(np.argsort(np.concatenate([*groups.values()]))) if tables[1:] else table

        tokens, trained = (
            np.concatenate([getattr(own, name) for _, own in selections]) for name in ("tokens", "trained")
        )
        trees = _joined_trees([own for _, own in selections], firsts, order)
        trace = self._joined_trace([own.trace for _, own in selections if own.trace is not None], order)
        if IMAGE_REFS not in self.schema.names:
            return Selection(rows[order], tokens[order], trained[order], gather, trees=trees, trace=trace)
        images = [np.zeros((len(own.rows), 2), int) if own.images is None else own.images for _, own in selections]
        return Selection(
            rows[order], tokens[order], trained[order], gather, np.concatenate(images)[order], trees, trace
        )

    def _joined_trace(self, traces: Sequence[Trace], order: np.ndarray) -> Trace | None:
        """The columns that are kept may have another type in each source."""
        conformed = [
            replace(trace, examples=replace(trace.examples, values=conform(trace.examples.values, self._traced)))
            for trace in traces
        ]
        return Trace.concatenate(conformed).take(order) if traces else None

    def _gather(self, part: int, selection: Selection, at: np.ndarray) -> pa.Table:
        table = selection.gather(at)
        for alias, stored in self._copies[part].items():
            table = table.append_column(alias, table[stored])
        return table

    def _conformed(self, table: pa.Table) -> pa.Table:
        missing: Mapping[str, Any] = {
            name: value for name, value in self._defaults.items() if name not in table.schema.names
        }
        for name, value in missing.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        return table if table.schema == self.schema else conform(table, self.schema)


def _joined_trees(selections: Sequence[Selection], firsts: np.ndarray, order: np.ndarray) -> ExampleTrees | None:
    """A tree's branches stay together, even where another source's examples come between them in `order`."""
    parts = [own.trees for own in selections if own.trees is not None]
    if len(parts) < len(selections):
        return None
    examples = np.concatenate([part.examples + first for part, first in zip(parts, firsts[:-1], strict=True)])
    return ExampleTrees.joined(parts, np.argsort(order)[examples])
