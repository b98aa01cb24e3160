"""A store at a URL, where there are neither locks nor renames.

URL/v1/KIND/KEY/DIGEST.arrow    the rows, named by their content, so that no writer changes another's
URL/v1/KIND/KEY/entry.json      names that file. It is written last, and is all that a reader trusts
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.mapped import mapped
from arrowfeed.engine.blobs import Blob, DamagedShard
from arrowfeed.engine.disk import local_cache
from arrowfeed.engine.entry import (
    ENTRY_FILE,
    ENTRY_FORMAT,
    BuildEntry,
    Entry,
    Write,
    commit_entry,
    data_file,
    seal,
    write_entry,
)
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.store import Store, Stored
from arrowfeed.io.objects import (
    check_bucket,
    objects_under,
    read_object,
    remove_object,
    size_of_object,
    time_of,
    write_object,
)

_OWN_FILE = re.compile(r"(?P<name>[^/]+/[0-9a-f]{32})/(?:[0-9a-f]{32}\.arrow|entry\.json)")


@dataclass(frozen=True)
class UrlEntry(Entry):
    """Its rows are downloaded when they are read, by the machine that reads them."""

    blob: Blob
    outline: tuple[int, list[str]]

    @property
    def file(self) -> Path:
        return self.blob.file()

    @property
    def rows(self) -> int:
        return self.outline[0]

    @property
    def schemas(self) -> list[pa.Schema]:
        return list(map(_schema_of, self.outline[1]))

    def tables(self) -> list[pa.Table]:
        try:
            return self.blob.tables()
        except DamagedShard:
            remove_object(self.folder / ENTRY_FILE)
            raise DamagedShard(f"The cached shard {self.folder} is damaged. Run again to build it anew.") from None


class UrlStore(Store):
    """Entries are built in this machine's cache, and mapped from there."""

    def __init__(self, url: Path) -> None:
        super().__init__(local_cache())
        self.location = url

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    def for_a_cluster(self) -> Store:
        return _ClusterStore(self.location)

    def find(self, name: str) -> Entry | None:
        if (remote := self._find_there(name)) is None:
            return None
        if entry := super().find(name):
            return entry
        if xxh3_128_hexdigest(data := read_object(remote.blob.path) or b"") != remote.blob.digest:
            return None
        with self._scratch(name, locked=False) as scratch:
            data_file(scratch).write_bytes(data)
            seal(scratch, remote.facts)
            commit_entry(scratch, self._folder(name))
        return super().find(name)

    def stored(self) -> list[Stored]:
        files = defaultdict(dict)  # type: ignore[var-annotated]
        for path, info in objects_under(self.location / f"v{ENTRY_FORMAT}").items():
            if own := _OWN_FILE.fullmatch(path):
                files[own["name"]][path.rpartition("/")[2]] = info
        if not files:
            check_bucket(self.location)
        found = [
            Stored(
                folder=self._there(name),
                name=name,
                size=sum(info["size"] for info in own.values()),
                last_used=max(time_of(info) for info in own.values()),
                finished=ENTRY_FILE in own,
            )
            for name, own in files.items()
        ]
        return sorted(found, key=lambda item: item.last_used)

    def remove(self, item: Stored) -> bool:
        for name in [ENTRY_FILE, *objects_under(item.folder)]:
            if _OWN_FILE.fullmatch(f"{item.name}/{name}"):
                remove_object(item.folder / name)
        return True

    def _there(self, name: str) -> Path:
        return self.location / f"v{ENTRY_FORMAT}" / name

    def _find_there(self, name: str) -> UrlEntry | None:
        text = read_object(self._there(name) / ENTRY_FILE)
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(text or b"")
            if record.pop("checksum") == key_of(name, record) and record["format"] == ENTRY_FORMAT:
                blob = Blob(self._there(name), record["digest"], record["size"])
                if size_of_object(blob.path) == blob.size:
                    return UrlEntry(blob.folder, record["facts"], False, blob, record["outline"])
        return None

    def _commit(self, name: str, build: BuildEntry, write: Write, *, locked: bool) -> Entry:
        entry = super()._commit(name, build, write, locked=locked)
        self._upload(name, entry)
        return Entry(entry.folder, entry.facts, built_here=True)

    def _upload(self, name: str, entry: Entry) -> UrlEntry:
        blob = Blob.put(mapped(entry.file), self._there(name))
        outline = entry.rows, [schema.serialize().hex().decode() for schema in entry.schemas]
        record = {
            "format": ENTRY_FORMAT,
            "digest": blob.digest,
            "size": blob.size,
            "outline": outline,
            "facts": entry.facts,
        }
        write_object(blob.folder / ENTRY_FILE, json.dumps(record | {"checksum": key_of(name, record)}).encode())
        return UrlEntry(blob.folder, entry.facts, True, blob, outline)


class _ClusterStore(UrlStore):
    """A machine keeps only its bounded folder of downloads, however many shards pass through it."""

    def for_a_cluster(self) -> Store:
        return self

    def find(self, name: str) -> Entry | None:
        return self._find_there(name)

    def try_get(self, name: str, build: BuildEntry, write: Write = write_entry) -> Entry | None:
        if entry := self.find(name):
            return entry
        with self._scratch(name, locked=False) as scratch:
            uploaded = self._upload(name, built := Entry(scratch, write(scratch, build), built_here=True))
            uploaded.blob.keep(mapped(built.file))
        return uploaded


@lru_cache(maxsize=64)
def _schema_of(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))
