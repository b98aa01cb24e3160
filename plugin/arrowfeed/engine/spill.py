"""The cache for inputs too large for memory, whose schema is known only once they have been read."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import pyarrow as pa

from arrowfeed.engine.store import Cache, writing
from arrowfeed.io.schemas import common_schema, conform

KIND = "loaded"


class Spill(Cache):
    # One entry holds a whole input, not a shard of it.
    patience_seconds = 1800.0

    def _write_rows(self, path: Path, tables: Iterable[pa.Table]) -> None:
        """A stream has one schema, so a table that widens it starts a new part, and the parts are joined at the end."""
        parts: list[Path] = []
        schema = None
        with ExitStack() as part:
            for table in tables:
                wider = common_schema(schema, table.schema)
                if schema is None or not wider.equals(schema, check_metadata=True):
                    part.close()
                    schema = wider
                    parts.append(path.with_name(f"{len(parts)}.arrow"))
                    writer = part.enter_context(writing(parts[-1], schema))
                writer.write_table(conform(table, schema))
        if len(parts) == 1:
            parts[0].rename(path)
            return
        with writing(path, schema) as writer:
            for table in chain.from_iterable(map(_consumed, parts)):
                writer.write_table(conform(table, schema))


def _consumed(part: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(part)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    part.unlink()
