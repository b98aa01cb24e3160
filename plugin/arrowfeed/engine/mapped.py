"""Cache entries as one memory-mapped Dataset, which DataLoader workers reopen by path instead of copying."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from datasets.table import ConcatenationTable, MemoryMappedTable

from arrowfeed.engine.keys import key_of
from arrowfeed.engine.store import Entry


def open_dataset(
    entries: Sequence[Entry], source_features: Features | None = None, aliases: Mapping[str, str] | None = None
) -> Dataset:
    """Each of `aliases` is a further column that shares the bytes of a stored one."""
    blocks = [_with_aliases(MemoryMappedTable.from_file(str(entry.rows_file)), aliases or {}) for entry in entries]
    table = ConcatenationTable.from_blocks(blocks) if len(blocks) > 1 or aliases else blocks[0][0]
    fingerprint = key_of([entry.folder.name for entry in entries], aliases)[:16]
    return Dataset(table, DatasetInfo(features=features_of(table.schema, source_features)), fingerprint=fingerprint)


def features_of(schema: pa.Schema, source_features: Features | None) -> Features:
    """Columns that kept their type keep what Arrow cannot say of them, such as class names."""
    features = Features.from_arrow_schema(schema.remove_metadata())
    if source_features is not None:
        for field in source_features.type:
            if field.name in features and field.type == schema.field(field.name).type:
                features[field.name] = source_features[field.name]
    return features


def _with_aliases(table: MemoryMappedTable, aliases: Mapping[str, str]) -> list[MemoryMappedTable]:
    return [table, *(table.select([stored]).rename_columns([alias]) for alias, stored in aliases.items())]
