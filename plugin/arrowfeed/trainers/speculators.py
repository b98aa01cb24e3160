"""The folder that speculators' own `prepare-data` writes, and that its trainer reads."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from arrowfeed.core.errors import printable
from arrowfeed.hosts.specforge import masked_batches
from arrowfeed.training.eagle3.vocabulary import TokenCounts

_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_len": pa.int64()})


def check_unused(folder: Path) -> None:
    """speculators adds hidden states and vocabulary maps to the folder, and would use them for other rows."""
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{printable(str(folder))} is not empty. Remove it, or choose another --output_dir.")


def save_folder(dataset: Dataset, counts: TokenCounts, folder: Path) -> None:
    """The rows must not be packed: speculators does that itself. The folder appears whole, or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        rows, finished = Path(scratch, "rows.arrow"), Path(scratch, "finished")
        with pa.ipc.new_stream(str(rows), _SCHEMA) as writer:
            for ids, trained in masked_batches(dataset):
                columns = [ids.to_arrow(), ids.with_values(trained.view(np.int8)).to_arrow(), ids.lengths]
                writer.write_table(pa.table(columns, _SCHEMA.names).cast(_SCHEMA))
        # Its loader counts on the format that is saved with the rows.
        Dataset.from_file(str(rows)).with_format("torch").save_to_disk(str(finished))
        met = np.flatnonzero(counts.counts)
        # speculators reads only this format here. A dict of integers loads with `weights_only`.
        torch.save(dict(zip(met.tolist(), counts.counts[met].tolist(), strict=True)), finished / "token_freq.pt")
        finished.replace(folder)
