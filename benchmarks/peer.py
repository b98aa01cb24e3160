"""The best supervised pipeline that we could write with tokenizers 1.0, transformers' Jinja and TRL's packer.

It runs in a process of its own, since it cannot share one with transformers' tokenizers. Unlike arrowfeed, it trusts
its input, checks nothing against TRL and keeps no cache.
"""

import gc
import json
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from transformers.utils.chat_template_utils import _compile_jinja_template

from benchmarks.harness import counted, stopwatch

BATCH = 1000
"""Rows, as in TRL's packer."""

_EDGE = "\x1e\x1f\x1e"
_GENERATION_TAG = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")


@dataclass(frozen=True)
class Job:
    environment: str
    """The folder with tokenizers 1.0."""
    tokenizer_file: str
    template: str
    """With generation tags."""
    special_tokens: dict[str, str]
    files: list[str]
    """One JSONL file, or a dataset's Arrow files."""
    max_length: int
    packing: bool
    processes: int
    output: str


class Encoder:
    def __init__(self, file: str) -> None:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(file)
        normalizer = repr(tokenizer.normalizer)
        self._nfc, self._sentencepiece = "NFC" in normalizer, "Replace" in normalizer
        self._compiled = tokenizer.compile()
        self._widths = np.zeros(self._compiled.get_vocab_size(), np.int32)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The flat ids and each row's offset."""
        encodings = self._compiled.encode_batch(texts, add_special_tokens=add_special_tokens)
        ids = np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings], dtype=np.int32)
        return ids, np.array([0, *accumulate(map(len, encodings))], np.int32)

    def encode_pieces(self, rows: list[list[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also the labels, where every second piece of a row is trained.

        There are no offsets, and pieces encoded apart would get other ids. So the tokens' widths in bytes are summed.
        """
        if self._nfc:
            rows = [[unicodedata.normalize("NFC", piece) for piece in row] for row in rows]
        ids, offsets = self.encode(["".join(row) for row in rows])
        starts = self._byte_starts(ids)
        places: list[int] = []
        for row, (start, stop) in zip(rows, pairwise(starts[offsets].tolist()), strict=True):
            *inner, end = accumulate(map(self._size, row), initial=start)
            if end != stop:
                # The tokenizer has dropped a byte that it lacks.
                *inner, _ = accumulate((int(self._byte_starts(self.encode([p])[0])[-1]) for p in row), initial=start)
            places += inner[1:]
        edges = np.array(places, np.int32)
        edges[::2] = np.searchsorted(starts, edges[::2], "right") - 1
        edges[1::2] = np.searchsorted(starts, edges[1::2])
        labels = np.full_like(ids, -100)
        for first, last in edges.reshape(-1, 2).tolist():
            labels[first:last] = ids[first:last]
        return ids, offsets, labels

    def _byte_starts(self, ids: np.ndarray) -> np.ndarray:
        """Asks only for the tokens that occur, which costs less than the whole vocabulary."""
        widths = self._widths.take(ids)
        unknown = np.flatnonzero(widths == 0)
        new = np.flatnonzero(np.bincount(ids[unknown]))
        self._widths[new] = list(map(self._width, self._compiled.decode_tokens(new.tolist())))
        widths[unknown] = self._widths.take(ids[unknown])
        starts = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(widths, out=starts[1:])
        return starts

    def _width(self, token: str) -> int:
        if not self._sentencepiece:
            return len(token)
        return 1 if len(token) == 6 and token.startswith("<0x") else self._size(token)

    def _size(self, text: str) -> int:
        if text.isascii():
            return len(text)
        return len((text.replace("▁", " ") if self._sentencepiece else text).encode())


class Pipeline:
    def __init__(self, job: Job) -> None:
        self._job, self._encoder = job, Encoder(job.tokenizer_file)
        # A mark in the output renders sooner than transformers' tracking of the same tags.
        self._template = _compile_jinja_template(_GENERATION_TAG.sub(rf"{{%\1 print '{_EDGE}' \2%}}", job.template))

    def run(self, rows: pa.Table | list[bytes]) -> datasets.Dataset:
        """Each process takes an equal share of the rows, from reading to writing."""
        cuts = np.linspace(0, len(rows), self._job.processes + 1).astype(int).tolist()
        shares = [(rows[a:b], f"{self._job.output}/{a}.arrow") for a, b in pairwise(cuts)]
        others = [get_context("fork").Process(target=self._write, args=share) for share in shares[1:]]
        for process in others:
            process.start()
        self._write(*shares[0])
        for process in others:
            process.join()
        return datasets.Dataset(_mapped([file for _, file in shares]), fingerprint="prepared")

    def _write(self, rows: pa.Table | list[bytes], file: str) -> None:
        from trl import pack_dataset

        table = pa.concat_tables(self._tokenized(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH))
        if self._job.packing:
            # Given fingerprints save datasets from hashing the table.
            options = {"cache_file_name": file, "new_fingerprint": "packed"}
            pack_dataset(datasets.Dataset(table, fingerprint="tokens"), self._job.max_length, map_kwargs=options)
        else:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)

    def _tokenized(self, batch: pa.Table | list[bytes]) -> pa.Table:
        if isinstance(batch, pa.Table) and "text" in batch.column_names:
            eos = self._job.special_tokens["eos_token"]
            ids, offsets = self._encoder.encode([text + eos for text in _strings(batch["text"])], True)
            return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)})
        ids, offsets, labels = self._encoder.encode_pieces(self._rendered(batch))
        columns = {"input_ids": ids, "labels": labels}
        table = pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
        if self._job.packing:
            return table
        limit = self._job.max_length
        table = table.filter(
            [b - a <= limit or bool(labels[a : a + limit].max() >= 0) for a, b in pairwise(offsets.tolist())]
        )
        return pa.table({name: pc.list_slice(table[name], 0, limit) for name in columns})

    def _rendered(self, batch: pa.Table | list[bytes]) -> list[list[str]]:
        if isinstance(batch, list):
            rows = map(orjson.loads, batch)
            return [self._pieces(row["messages"], _tools(row.get("tools"))) for row in rows]
        if "messages" in batch.column_names:
            return list(map(self._pieces, _chats(batch["messages"])))
        # The completion is the last assistant turn, so the prompt need not be rendered again.
        pairs = zip(_chats(batch["prompt"]), _chats(batch["completion"]), strict=True)
        return [["".join(pieces[:-2]), *pieces[-2:]] for pieces in (self._pieces(a + b) for a, b in pairs)]

    def _pieces(self, messages: list[dict], tools: list[dict] | None = None) -> list[str]:
        return self._template.render(messages=messages, tools=tools, **self._job.special_tokens).split(_EDGE)


def _tools(tools: str | list[dict] | None) -> list[dict] | None:
    return orjson.loads(tools) if isinstance(tools, str) else tools


def _strings(column: Any) -> list[str]:
    return column.to_numpy(zero_copy_only=False).tolist()


def _chats(column: pa.ChunkedArray) -> list[list[dict]]:
    """Field by field, which is quicker than `to_pylist`."""
    flat = pc.list_flatten(column)
    roles, contents = (_strings(pc.struct_field(flat, name)) for name in ("role", "content"))
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    return [messages[a:b] for a, b in pairwise(accumulate(pc.list_value_length(column).to_pylist(), initial=0))]


def _mapped(files: Sequence[str]) -> pa.Table:
    return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(file)).read_all() for file in files)


def main(job: Job) -> None:
    # Only now: transformers has checked the version of the usual tokenizers, and has not imported it.
    sys.path.insert(0, job.environment)
    from tokenizers import set_max_threads
    from trl import pack_dataset  # noqa: F401 - so that no import is timed

    datasets.disable_progress_bars()
    set_max_threads(max(1, (os.cpu_count() or 1) // job.processes))
    # The collector would walk through all that is imported, and make a forked process copy it.
    gc.freeze()
    table = None if job.files[0].endswith(".jsonl") else _mapped(job.files)
    with stopwatch() as watch:
        rows = Path(job.files[0]).read_bytes().splitlines() if table is None else table
        prepared = Pipeline(job).run(rows)
    print(json.dumps([watch.seconds, counted(prepared)]))


if __name__ == "__main__":
    main(Job(**json.load(sys.stdin)))
