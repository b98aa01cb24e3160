"""The least that any preparation must do: load gigatoken, encode text that is already rendered, and write the ids.

No guard, label, packing or check. It runs in a process of its own, which starts soon because it needs no torch.
"""

import json
import sys
import tempfile
from pathlib import Path

import gigatoken
import pyarrow as pa

from arrowfeed.core.ragged import Ragged
from arrowfeed.tokens.native import as_awkward
from benchmarks.harness import stopwatch


def seconds(tokenizer_file: str, texts_file: str) -> float:
    texts = pa.ipc.open_stream(Path(texts_file).read_bytes()).read_next_batch()["text"]
    batch, loadable = as_awkward(Ragged.from_strings(texts)), Path(tokenizer_file).read_bytes()
    with tempfile.TemporaryDirectory() as folder, stopwatch() as watch:
        ids = gigatoken.Tokenizer.from_json(loadable).encode_batch(batch).layout
        table = pa.table({"input_ids": pa.LargeListArray.from_arrays(ids.offsets.data, ids.content.data)})
        with pa.ipc.new_stream(str(Path(folder, "rows.arrow")), table.schema) as writer:
            writer.write_table(table)
    return watch.seconds


if __name__ == "__main__":
    print(seconds(**json.load(sys.stdin)))
