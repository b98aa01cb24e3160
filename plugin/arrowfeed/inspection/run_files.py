"""The folder `examples` of a run, which has a Parquet row for each example of each step.

Each call of `train` is an attempt, with a random name. It writes files called `arrowfeed-STEP-ATTEMPT.parquet` after
their first step, and replaces the newest until that is full. A checkpoint lists the attempts that led to it. Steps that
did not lead to where a run goes on are set aside: their files get a leading underscore, which makes Parquet readers
pass over them. So nothing is deleted, and any checkpoint in the folder can still be resumed with its own steps.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arrowfeed.core.errors import DataError
from arrowfeed.io.provenance import Origin, Origins

EXAMPLES_FOLDER = "examples"
EXAMPLE_FILES = f"*{EXAMPLES_FOLDER}/*arrowfeed-[0-9]*-*.parquet*"
"""A pattern for the paths of all files that are written here, which leaves out a user's own."""
EXAMPLE = np.dtype(
    [
        ("step", "i4"),
        ("origin", "u4"),
        ("line", "u4"),
        ("trained_tokens", "i4"),
        ("loss", "f4"),
        ("has_loss", "?"),
        ("weight", "f4"),
    ]
)
_VERSION = 1
_NAME = re.compile(r"_?arrowfeed-(\d+)-([0-9a-f]+)\.parquet")
_FACTS = b"arrowfeed"
_FULL = 100_000


@dataclass(frozen=True)
class _File:
    path: Path
    first_step: int
    attempt: str

    @property
    def is_set_aside(self) -> bool:
        return self.path.name.startswith("_")


def _files_in(folder: Path) -> Iterator[_File]:
    for path in sorted(folder.glob("*.parquet")):
        if name := _NAME.fullmatch(path.name):
            yield _File(path, int(name[1]), name[2])


def _path(folder: Path, first_step: int, attempt: str, *, is_set_aside: bool = False) -> Path:
    return folder / f"{'_' if is_set_aside else ''}arrowfeed-{first_step:09d}-{attempt}.parquet"


def _replace(path: Path, table: pa.Table) -> None:
    """A reader, or a run that is killed, finds the old file or the new one, and never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="zstd")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path, **options: Any) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pq.ParquetFile(file, **options).read()
    except pa.ArrowException as error:
        raise DataError(f"{path} is damaged ({error}). Delete it to go on without its steps.") from error


def _keep_only(folder: Path, last_steps: Mapping[str, int]) -> None:
    """Show the steps of these attempts, each up to its last step, and set all others aside."""
    kept: dict[str, Path] = {}
    for file in sorted(_files_in(folder), key=lambda file: file.first_step):
        is_kept = file.first_step <= last_steps.get(file.attempt, 0)
        path = _path(folder, file.first_step, file.attempt, is_set_aside=not is_kept)
        if path != file.path:
            file.path.replace(path)
        if is_kept:
            kept[file.attempt] = path
    for attempt, path in kept.items():  # Only an attempt's last file can go on past its last step.
        try:
            table, last = _read(path), last_steps[attempt]
        except DataError:  # A machine that loses power can leave such a file. It must not stop the record.
            path.replace(path.with_name(f"_{path.name}"))
            continue
        within = int(np.searchsorted(table["step"], last, "right"))
        if within < len(table):
            _replace(path, table.slice(0, within))
            _replace(_path(folder, last + 1, attempt, is_set_aside=True), table.slice(within))


class ExampleWriter:
    """Writes one attempt's examples, which come in the order of their steps."""

    def __init__(self, folder: Path, attempt: str, kind: str, earlier: Mapping[str, int]) -> None:
        """`earlier` has the attempts that led to this one, each with its last step that counts."""
        self.folder, self._attempt, self._kind = folder, attempt, kind
        self._earlier: Mapping[str, int] | None = earlier
        """It is None once all other steps have been set aside."""
        self._examples: list[np.ndarray] = []
        """Those of the newest file."""
        self._is_written = True

    def add(self, examples: np.ndarray) -> None:
        if len(examples):
            self._examples.append(examples)
            self._is_written = False

    def write(self, origins: Origins) -> None:
        """If this fails, the examples are kept for the next call."""
        if self._earlier is not None:  # Nothing is added before that, or a step could be there twice.
            _keep_only(self.folder, self._earlier)
            self._earlier = None
        if self._is_written:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        examples = np.concatenate(self._examples)
        self._examples = [examples]
        _replace(_path(self.folder, examples["step"][0], self._attempt), _table_of(examples, origins, self._kind))
        self._is_written = True
        if len(examples) >= _FULL:
            self._examples = []


def _stored(name: str) -> str | None:
    """Parquet's text is UTF-8, which a file's name need not be."""
    return name.encode(errors="backslashreplace").decode() or None


def _table_of(examples: np.ndarray, origins: Origins, kind: str) -> pa.Table:
    numbers, owners = np.unique(examples["origin"], return_inverse=True)
    used = [origins.get(number) for number in numbers.tolist()]
    is_unknown = np.array([origin is None or not origin.unit for origin in used])[owners]
    columns = {
        "step": pa.array(examples["step"], pa.int64()),
        "source": pa.array([origin and _stored(origin.source) for origin in used], pa.string()).take(owners),
        "file": pa.array([origin and _stored(origin.file) for origin in used], pa.string()).take(owners),
        "line": pa.array(examples["line"], pa.int64(), mask=is_unknown),
        "trained_tokens": pa.array(examples["trained_tokens"], pa.int64()),
        "loss": pa.array(examples["loss"], mask=~examples["has_loss"]),
    }
    if (examples["weight"] != 1).any():
        columns["weight"] = pa.array(examples["weight"])
    facts = {"version": _VERSION, "kind": kind, "origins": [asdict(origin) for origin in used if origin]}
    return pa.table(columns, metadata={_FACTS: json.dumps(facts)})


@dataclass(frozen=True)
class RecordedRun:
    kind: str
    examples: np.ndarray
    """Of the type `EXAMPLE`, by step. Here `origin` is a place in `origins`."""
    origins: list[Origin | None]


def read_run(run: Path) -> RecordedRun:
    """Read the record in a run's `output_dir`. The folder `examples` itself may be given too."""
    folders = (run / EXAMPLES_FOLDER, run)
    files = [file for folder in folders for file in _files_in(folder) if not file.is_set_aside]
    if not files:
        raise DataError(
            f"{run} has no record of a run's examples. Give --run the output_dir of an SFT, DPO, KTO or reward run "
            "that has logged or saved a step, and had record_examples on."
        )
    places: dict[Origin | None, int] = {}
    pieces = []
    for file in files:
        table = _read(file.path, read_dictionary=["source", "file"])
        facts = json.loads((table.schema.metadata or {}).get(_FACTS, "{}"))
        if facts.get("version") != _VERSION:
            raise DataError(
                f"{file.path} has format {facts.get('version')}, and this arrowfeed reads {_VERSION}. "
                "Read it with the release that wrote it."
            )
        pieces.append(_examples_of(table, [Origin(**entry) for entry in facts["origins"]], places))
    examples = np.concatenate(pieces)
    return RecordedRun(facts["kind"], examples[np.argsort(examples["step"], kind="stable")], list(places))


def _examples_of(table: pa.Table, origins: list[Origin], places: dict[Origin | None, int]) -> np.ndarray:
    """Add the table's origins to `places`."""
    examples = np.zeros(len(table), EXAMPLE)
    for name in ("step", "line", "trained_tokens", "loss"):
        examples[name] = table[name].fill_null(0).to_numpy()
    examples["weight"] = table["weight"].to_numpy() if "weight" in table.column_names else 1
    examples["has_loss"] = table["loss"].is_valid().to_numpy()
    sources, files = (table[name].combine_chunks() for name in ("source", "file"))
    source_codes, file_codes = (names.indices.fill_null(-1).to_numpy().astype(np.int64) for names in (sources, files))
    has_line = table["line"].is_valid().to_numpy()
    codes = (source_codes << 33) + 2 * file_codes + has_line
    _, firsts, owners = np.unique(codes, return_index=True, return_inverse=True)
    by_names = {(_stored(origin.source), _stored(origin.file), bool(origin.unit)): origin for origin in origins}
    used = [by_names.get((sources[row].as_py(), files[row].as_py(), has_line[row])) for row in firsts.tolist()]
    examples["origin"] = np.array([places.setdefault(origin, len(places)) for origin in used])[owners]
    return examples
