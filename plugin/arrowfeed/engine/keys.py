"""Keys made of everything that changes an output.

Data is keyed by its content, read at memory speed, and never by a name, a date or the fingerprint of `datasets`,
none of which has to change when the rows do.
"""

import json
import os
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

import arrowfeed
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import items_of, without_nulls

_Streams = defaultdict[str, xxh3_128]


def key_of(*parts: Any) -> str:
    """Return the key of some JSON values, which may be other keys."""
    return xxh3_128(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@cache
def code_key() -> str:
    """Return the key of arrowfeed's own code, so that a correction in it reaches data that is already cached."""
    digest = xxh3_128(arrowfeed.__version__.encode())
    # `Path.rglob` takes several times as long, and every preparation waits for this.
    for folder, subfolders, names in os.walk(Path(arrowfeed.__file__).parent):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".json"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def table_key(table: pa.Table) -> str:
    """Return a key that is equal for tables of equal schema and values, however they are chunked or sliced."""
    # Each buffer role has a running hash of its own, so chunk boundaries leave no trace.
    streams: _Streams = defaultdict(xxh3_128)
    for index, column in enumerate(table.columns):
        for chunk in column.chunks:
            _feed(streams, str(index), chunk)
    fields = [(field.name, str(field.type)) for field in table.schema]
    return key_of(fields, len(table), {role: stream.hexdigest() for role, stream in streams.items()})


def _feed(streams: _Streams, role: str, array: pa.Array) -> None:
    if len(array) == 0:
        return
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _feed(streams, role, array.storage)
    if pa.types.is_dictionary(kind):
        return _feed(streams, role, array.dictionary_decode())
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return _feed(streams, role, array.cast(pa.large_binary()))
    streams[f"{role}.null"].update(array.is_null().to_numpy(zero_copy_only=False).view(np.uint8))
    array = without_nulls(array)
    if len(array):
        _feed_values(streams, role, array)


def _feed_values(streams: _Streams, role: str, array: pa.Array) -> None:
    kind = array.type
    if pa.types.is_struct(kind):
        for index, field in enumerate(array.flatten()):
            _feed(streams, f"{role}/{index}", field)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        streams[f"{role}.length"].update(pc.list_value_length(array).to_numpy())
        _feed(streams, f"{role}/item", items_of(array))
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        rows = Ragged.from_strings(array.cast(pa.large_binary()))
        streams[f"{role}.length"].update(rows.lengths.data)
        streams[role].update(rows.values.data)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        streams[role].update(array.to_numpy(zero_copy_only=False).view(np.uint8))
    else:
        # Rare types. Their bytes may depend on the chunking, which costs a cache miss and never a stale hit.
        streams[role].update(pa.record_batch([pa.concat_arrays([array])], names=["values"]).serialize())
