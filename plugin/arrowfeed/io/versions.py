"""What a file held when it was read, as a short text from which a later run can tell whether it has changed.

    SIZE/CUTS/DIGEST    for a loaded file. The digest is made from those that key its shards, so it costs no reading.
                        CUTS lists the parts at which those shards end.
    SIZE@TIME           for a file that is streamed or mapped, and so is never read whole before it is used.

Run records and prepared folders keep these texts, so they are a stored format.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from arrowfeed.io.reader import DataFile


def version_by_content(size: int, digests: Sequence[tuple[int, str]]) -> str:
    """`digests` has the end of each run of the file's parts, with what `DataFile.scan` gives for that run."""
    cuts = ",".join(str(stop) for stop, _ in digests)
    return f"{size}/{cuts}/{xxh3_128_hexdigest(''.join(digest for _, digest in digests).encode())}"


def version_by_date(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}@{status.st_mtime}"


def is_other_version(path: Path, version: str) -> bool | None:
    """Return None if only the file's date differs, which copying changes too."""
    size = path.stat().st_size
    if "@" in version:
        if version == version_by_date(path):
            return False
        return None if version.startswith(f"{size}@") else True
    if not version.startswith(f"{size}/"):
        return True
    file, cuts = DataFile(path), map(int, version.split("/")[1].split(","))
    digests = [(stop, file.scan(range(start, stop))[0]) for start, stop in pairwise([0, *cuts])]
    return version != version_by_content(size, digests)
