"""Plain rows that are chosen and written on Ray, from a bucket to a bucket."""

import json
from pathlib import Path

from arrowfeed import prepare_dataset
from tests.trainers.trl.both import rows_of


def test_ray_writes_the_same_messages_to_a_bucket(bucket, s3, cluster, small, tmp_path):
    s3.pipe(file := f"{bucket}/chat.jsonl", "".join(json.dumps(row) + "\n" for row in rows_of("chat", 300)).encode())
    settings = {"dedup": "exact", "test_split_size": 0.1}
    prepare_dataset(file, small, **settings).save_messages(tmp_path / "here")
    on_ray = prepare_dataset(file, small, executor="ray", prepare_cache_dir=f"{bucket}/cache", **settings)
    for _ in range(2):  # The second replaces the first.
        on_ray.save_messages(f"{bucket}/messages")
    written = {Path(name).name: data for name, data in s3.cat(s3.find(f"{bucket}/messages")).items()}
    assert written == {own.name: own.read_bytes() for own in (tmp_path / "here").iterdir()}
    assert written.keys() == {"README.md", "train.jsonl", "test.jsonl"}
