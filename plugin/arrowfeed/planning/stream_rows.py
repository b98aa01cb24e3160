"""Some rows of a stream, as a Dataset."""

from dataclasses import replace
from typing import Any

from datasets import Dataset, DatasetInfo, Features, IterableDataset, Json, LargeList, List

from arrowfeed.core.errors import DataError
from arrowfeed.core.tables import table_from_rows
from arrowfeed.io.features import exact_features, features_of


def undecoded(stream: IterableDataset) -> IterableDataset:
    """Return the stream with plain Python values, in which an image stays its bytes or its path."""
    stream = stream.with_format(None)
    if not stream.features:
        return stream
    # `decode(False)` would also leave JSON as text.
    features = Features(_without_media(dict(stream.features)))
    return stream if features == stream.features else stream.cast(features)


def _without_media(feature: Any) -> Any:
    if isinstance(feature, dict):
        return {name: _without_media(field) for name, field in feature.items()}
    if isinstance(feature, List | LargeList):
        return replace(feature, feature=_without_media(feature.feature))
    return replace(feature, decode=False) if hasattr(feature, "decode") and not isinstance(feature, Json) else feature


def dataset_of(rows: list[dict[str, Any]], stream: IterableDataset) -> Dataset:
    """It names the stream's files, since the paths of images start beside them."""
    info = DatasetInfo(download_checksums=stream.info.download_checksums)
    try:
        table = table_from_rows(rows)
    except DataError:  # A column holds objects, such as Pillow's images, which `datasets` knows how to store.
        return Dataset.from_list(rows, info=info)
    info.features = exact_features(features_of(table.schema, stream.features))
    return Dataset(table, info)
