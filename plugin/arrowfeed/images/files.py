"""The bytes behind a reference to an image, and what its header says.

PATH or URL              a file
FILE#bytes=START-STOP    an image that is embedded in a dataset's Arrow file
data:...;base64,DATA     the image itself
alpha:REFERENCE          the processor, and not the loader, decides what becomes of transparent pixels
"""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from string import punctuation
from typing import IO, Any, NamedTuple
from urllib.parse import quote
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.errors import printable
from arrowfeed.core.mapped import places_in_files
from arrowfeed.core.tables import is_list, is_valid
from arrowfeed.io.files import as_path, is_url
from arrowfeed.schema.media import data_url
from arrowfeed.schema.values import BadValue

ALPHA = "alpha:"
SLICE = re.compile(r"(.*)#bytes=(\d+)-(\d+)", re.DOTALL)

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "WEBP": b""}
_PNG_TAIL_BYTES = 2**16 + 2**10  # A PNG may have its EXIF, of 64 kB at most, after its pixels.
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_THUMBNAIL, _WEB_SECONDS = (160, 160), 60


class Header(NamedTuple):
    """The size is that of the image once it is turned upright."""

    width: int
    height: int
    is_transparent: bool


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ImportError("Images need Pillow. Install it with: pip install 'arrowfeed[vision]'") from None
    return PIL


def header_of(reference: str) -> Header:
    """Raise BadValue for a bad image. Only a file that lacks its format's ending is decoded, to see if it is whole."""
    with _opened(reference) as (picture, file):
        file.seek(max(0, file.seek(0, os.SEEK_END) - (_PNG_TAIL_BYTES if picture.format == "PNG" else 2)))
        tail = file.read()
        has_late_exif = b"eXIf" in tail and "exif" not in picture.info
        if picture.format not in _ENDINGS or not tail.endswith(_ENDINGS[picture.format]) or has_late_exif:
            width, height = pillow().ImageOps.exif_transpose(picture).size
        else:  # The own method of a PNG would decode it.
            is_turned = pillow().Image.Image.getexif(picture).get(_ORIENTATION) in _QUARTER_TURNS
            width, height = picture.size[:: -1 if is_turned else 1]
        return Header(width, height, picture.has_transparency_data)


def load(reference: str) -> Any:
    """Return the image upright and in RGB, as transformers loads a path. Raises BadValue."""
    with _opened(reference) as (picture, _):
        picture.load()
        pillow().ImageOps.exif_transpose(picture, in_place=True)
        return picture if picture.mode == "RGB" or reference.startswith(ALPHA) else picture.convert("RGB")


def thumbnail(reference: str) -> str:
    """Return a small copy of the image as a data URL."""
    picture = load(reference).convert("RGB")
    picture.thumbnail(_THUMBNAIL)
    picture.save(data := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()


def reference_to_object(picture: Any) -> str:
    """Return a reference that holds an image of Pillow's, without loss."""
    picture = picture if picture.mode in ("RGB", "RGBA", "LA", "P") else picture.convert("RGB")
    picture.save(data := io.BytesIO(), "PNG", compress_level=1)
    return data_url(data.getvalue())


def portable(reference: str) -> str:
    """Return a reference to the same image that does not point into another dataset's files."""
    if not SLICE.fullmatch(bare := reference.removeprefix(ALPHA)):
        return reference
    with _bytes_of(bare) as file:
        return reference.removesuffix(bare) + data_url(file.read())


def name_of(reference: str) -> str:
    """Return what a message calls this image."""
    reference = reference.removeprefix(ALPHA)
    is_embedded = reference.startswith("data:") or SLICE.fullmatch(reference)
    return "an embedded image" if is_embedded else f"the image {printable(reference[:300])}"


@contextmanager
def _opened(reference: str) -> Iterator[tuple[Any, IO[bytes]]]:
    images = pillow().Image
    try:
        with _bytes_of(reference.removeprefix(ALPHA)) as file:
            picture = images.open(file)
            if picture.width * picture.height > (images.MAX_IMAGE_PIXELS or np.inf):
                raise images.DecompressionBombError
            if picture.format == "EPS":  # Pillow would run it as a program.
                raise images.UnidentifiedImageError
            yield picture, file
    except FileNotFoundError:
        problem, fix = "does not exist", "restore it, or correct its path. Relative ones start at image_dir"
    except (images.DecompressionBombError, images.DecompressionBombWarning):
        problem = f"has more than {images.MAX_IMAGE_PIXELS:,} pixels"
        fix = "shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
    except images.UnidentifiedImageError:
        problem, fix = "is in no format that can be read", "save it as JPEG or PNG"
    except Exception as error:  # Each decoder and each file system has errors of its own.
        problem = f"cannot be read ({type(error).__name__}: {printable(str(error)[:200])})"
        fix = "restore it, or the access to it"
    else:
        return
    raise BadValue(f"{name_of(reference)} {problem}", fix) from None


def _bytes_of(reference: str) -> IO[bytes]:
    if reference.startswith("data:"):
        return io.BytesIO(base64.b64decode(reference.partition(",")[2]))
    if part := SLICE.fullmatch(reference):
        with pa.memory_map(part[1]) as file:
            file.seek(int(part[2]))
            return pa.BufferReader(file.read_buffer(int(part[3]) - int(part[2])))
    if reference.lower().startswith(("http://", "https://")):
        with urlopen(quote(reference, safe=punctuation), timeout=_WEB_SECONDS) as response:
            return io.BytesIO(response.read())
    path: Any = as_path(reference)
    if is_url(path):
        return io.BytesIO(path.read_bytes())  # One request costs less than one for each end of the file.
    if not path.is_file() and path.exists():
        raise OSError("it is a folder, a pipe or a device")
    return path.open("rb")


def with_slices(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace the bytes of a column of `datasets`' images by their places in a mapped file. None is read."""
    return pa.chunked_array([_with_slices(chunk) for chunk in column.chunks], column.type)


def _with_slices(array: pa.Array) -> pa.Array:
    if len(array) and is_list(array.type) and pa.types.is_struct(array.type.value_type) and hasattr(array, "offsets"):
        first, last = array.offsets[0], array.offsets[-1]
        items = _with_slices(array.values[first.as_py() : last.as_py()])
        return type(array).from_arrays(pc.subtract(array.offsets, first), items, array.type, mask=array.is_null())
    if array.type != pa.struct({"bytes": pa.binary(), "path": pa.string()}) or not len(array):
        return array
    data, paths = array.flatten()
    _, offsets, values = data.buffers()
    if values is None or not values.size or not (places := places_in_files([values])):
        return array
    bounds = np.frombuffer(offsets, np.int32, len(data) + 1, 4 * data.offset).astype(np.int64) + places[0][1]
    texts = pa.array(bounds).cast(pa.string())
    slices = pc.binary_join_element_wise(f"{places[0][0]}#bytes=", texts[:-1], "-", texts[1:], "")
    fields = [pa.nulls(len(array), pa.binary()), pc.if_else(is_valid(data), slices, paths)]
    return pa.StructArray.from_arrays(fields, fields=list(array.type), mask=array.is_null())
