"""Writers of rows. Each fills a folder, and returns the name of the data in it, or the entries of a mixture."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.cross.rows import Row

Data = str | list[Row]
Writer = Callable[[list[Row], Path], Data]

TEST_QUESTIONS = "questions.jsonl"
COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    "gz": partial(gzip.compress, compresslevel=6),
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=1),
}


def _lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _written(file: Path, text: str, encoding: str = "utf-8") -> str:
    file.parent.mkdir(exist_ok=True)
    file.write_text(text, encoding=encoding)
    return file.name


def json_lines(rows: list[Row], folder: Path, encoding: str = "utf-8") -> str:
    return _written(folder / "data.jsonl", _lines(rows), encoding)


def compressed(rows: list[Row], folder: Path, suffix: str) -> str:
    file = folder / f"data.jsonl.{suffix}"
    file.write_bytes(COMPRESSIONS[suffix](_lines(rows).encode()))
    return file.name


def json_array(rows: list[Row], folder: Path) -> str:
    return _written(folder / "data.json", json.dumps(rows, indent=2))


def json_object(rows: list[Row], folder: Path) -> str:
    return _written(folder / "data.json", json.dumps({"data": rows}))


def file_for_each_row(rows: list[Row], folder: Path) -> str:
    for number, row in enumerate(rows):
        _written(folder / "data" / f"{number:06}.json", json.dumps(row, indent=2))
    return "data"


def message_for_each_row(rows: list[Row], folder: Path) -> str:
    messages = [
        {"conversation_id": f"chat-{number}", "turn": at, **message}
        for number, row in enumerate(rows)
        for at, message in enumerate(row["messages"])
    ]
    return json_lines(messages, folder)


def delimited(rows: list[Row], folder: Path, suffix: str) -> str:
    writer = csv.writer(text := io.StringIO(), delimiter="\t" if suffix == "tsv" else ",")
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    return _written(folder / f"data.{suffix}", text.getvalue())


def text_lines(rows: list[Row], folder: Path) -> str:
    return _written(folder / "data.txt", "".join(" ".join(row["text"].split()) + "\n" for row in rows))


def parquet(rows: list[Row], folder: Path) -> str:
    pq.write_table(pa.Table.from_pylist(rows), folder / "data.parquet")
    return "data.parquet"


def arrow(rows: list[Row], folder: Path) -> str:
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(folder / "data.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=1000)
    return "data.arrow"


def saved_dataset(rows: list[Row], folder: Path) -> str:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_list(rows).save_to_disk(folder / "data")
    return "data"


def with_image_files(rows: list[Row], folder: Path) -> str:
    pictures = []
    for number in range(16):
        Image.new("RGB", (64 + 12 * number, 200 - 8 * number), (16 * number, 90, 0)).save(data := io.BytesIO(), "JPEG")
        pictures.append(data.getvalue())
    (folder / "images").mkdir()
    for number, row in enumerate(rows):
        (folder / row["images"][0]).write_bytes(pictures[number % len(pictures)])
    return json_lines(rows, folder)


def mixture(rows: list[Row], folder: Path) -> list[Row]:
    """Make three sources of chats, the last as plain text, and a file with some of their questions."""
    first, second = rows[::3], rows[1::3]
    texts = [{"text": "\n\n".join(message["content"] for message in row["messages"])} for row in rows[2::3]]
    _written(folder / TEST_QUESTIONS, _lines({"question": row["messages"][-2]["content"]} for row in rows[::50]))
    return [
        {"path": _written(folder / "first.jsonl", _lines(first)), "share": 0.35, "assistant_only_loss": True},
        {"path": _written(folder / "second.jsonl", _lines(second)), "share": 0.35},
        {"path": _written(folder / "texts.jsonl", _lines(texts)), "share": 0.3},
    ]
