"""The `datasets` features that give stored values back unchanged."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from datasets import Features, Json, LargeList, List

from arrowfeed.core import exact_json


@dataclass(repr=False, eq=False)
class ExactJson(Json):
    """`Json`, whose own parser reads 0.7 as 0.7000000000000001. It is saved as, and equal to, a plain `Json`."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else exact_json.loads(example_data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Json) and other.decode == self.decode


def exact_features(features: Features) -> Features:
    return Features({name: _exact(feature) for name, feature in features.items()})


def _exact(feature: Any) -> Any:
    if isinstance(feature, dict):
        return {name: _exact(field) for name, field in feature.items()}
    if isinstance(feature, List | LargeList):
        return replace(feature, feature=_exact(feature.feature))
    return ExactJson() if isinstance(feature, Json) and feature.decode else feature


def features_of(schema: pa.Schema, source_features: Features | None) -> Features:
    """Columns that kept their type keep what Arrow cannot say of them, such as class names."""
    features = Features.from_arrow_schema(schema.remove_metadata())
    if source_features is not None:
        for field in source_features.type:
            if field.name in features and field.type == schema.field(field.name).type:
                features[field.name] = source_features[field.name]
    return features
