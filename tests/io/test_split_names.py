"""No file of a folder is kept out of training in silence because a word in its name is also that of a split."""

import warnings
from pathlib import Path

import pytest

from arrowfeed.io.split_names import splits_by_name


@pytest.mark.parametrize(
    ("names", "splits", "said"),
    [
        ("train.jsonl dev.jsonl test_set.jsonl.gz", "train validation test", None),
        ("gsm8k_train.jsonl gsm8k_dev.jsonl", "train validation", None),
        ("chats.jsonl chats_dev.jsonl", "train validation", None),
        ("cooking.jsonl dev/ops.jsonl", "train validation", None),
        ("data/train-00000-of-00001-ab1f.parquet data/dev-00000-of-00001-c3d.parquet", "train validation", None),
        ("train.jsonl math_test.jsonl", "train test", None),
        ("dev_ops.jsonl", "train", None),
        ("cooking.jsonl dev_ops.jsonl", "train train", "dev_ops.jsonl is read as training data"),
        ("strength_training.jsonl unit_testing.jsonl", "train train", "unit_testing.jsonl is read as training data"),
        ("cooking.jsonl math_test.jsonl", "train test", "math_test.jsonl is taken for the split 'test'"),
        ("train.jsonl dev_ops.jsonl", "train validation", "dev_ops.jsonl is taken for the split 'validation'"),
    ],
)
def test_the_split_of_each_file(names, splits, said):
    paths = [Path("set", name) for name in names.split()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = splits_by_name(Path("set"), paths)
    assert {path: split for split, own in found.items() for path in own} == dict(
        zip(paths, splits.split(), strict=True)
    )
    assert [said in str(each.message) for each in caught] == [True] * bool(said)
