"""Real text from Debian 12's packages, as paragraphs.

Off Debian 12, set ARROWFEED_BENCH_TEXT to a folder of `*.txt` files, which then stands for all the packages.
"""

import html
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

FOLDER = Path(os.environ.get("ARROWFEED_BENCH_DATA", Path.home() / ".cache" / "arrowfeed-benchmarks"))
LARGE_BYTES = 350_000_000
_OWN = os.environ.get("ARROWFEED_BENCH_TEXT")


def documentation() -> Iterator[str]:
    """35 MB: the sources of Python's and Linux's manuals, in sorted path order."""
    if _OWN:
        return _paragraphs(_read(Path(_OWN), "*.txt"))
    return _paragraphs(_read(_unpacked("packages", "python3.11-doc", "linux-doc-6.1"), "*.rst.txt"))


def source_code() -> Iterator[str]:
    """Linux's `*.c` files. Its headers are left out, since most of their bytes are generated lists of registers."""
    if _OWN:
        return
    with tarfile.open(next(_unpacked("source", "linux-source-6.1").rglob("linux-source-*.tar.xz")), "r|xz") as archive:
        files = (archive.extractfile(member) for member in archive if member.isfile() and member.name.endswith(".c"))
        yield from _paragraphs(file.read().decode(errors="replace") for file in files if file)


def translations() -> Iterator[str]:
    """Debian's handbook in some twenty-five languages."""
    pages = [] if _OWN else _read(_unpacked("handbook", "debian-handbook"), "*.html")
    blocks = (block for page in pages for block in page.split("</div>"))
    return _distinct(_paragraphs(html.unescape(re.sub("<[^>]*>", "", block)).strip() for block in blocks))


def large() -> Iterator[str]:
    """The documentation and then source code, up to `LARGE_BYTES`. No paragraph comes twice."""
    size = 0
    for paragraph in _distinct(chain(documentation(), source_code())):
        yield paragraph
        size += len(paragraph.encode()) + 2
        if size >= LARGE_BYTES:
            return
    raise RuntimeError(f"The large workloads need {LARGE_BYTES:,} bytes of distinct paragraphs, and found {size:,}.")


def _distinct(paragraphs: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for paragraph in paragraphs:
        if paragraph not in seen:
            seen.add(paragraph)
            yield paragraph


def _paragraphs(texts: Iterable[str]) -> Iterator[str]:
    return (paragraph for text in texts for paragraph in text.split("\n\n") if paragraph.strip())


def _read(folder: Path, pattern: str) -> Iterator[str]:
    return (file.read_text(encoding="utf-8", errors="replace") for file in sorted(folder.rglob(pattern)))


def _unpacked(name: str, *packages: str) -> Path:
    unpacked = FOLDER / name
    if not unpacked.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            subprocess.run(["apt-get", "download", *packages], cwd=scratch, check=True)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, "unpacked"], cwd=scratch, check=True)
            Path(scratch, "unpacked").rename(unpacked)
    return unpacked
