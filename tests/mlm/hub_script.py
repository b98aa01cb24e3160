"""Reads a Hub on loopback in several ways, and prints what happened. The Hub's address is fixed on first import."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

from tests.mlm.hub import NAME, serving


def only_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise RuntimeError(f"The test tried to reach {args[0]}.")


def scenes(hub, scratch):
    import datasets
    from huggingface_hub import HfFileSystem

    from arrowfeed import IterableMLMDataset, StreamingMLMDataset
    from tests.mlm.tiny import rows_of, texts, wordpiece, write_parquet

    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # The libraries first retry by themselves, for minutes.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
    time.sleep = lambda seconds: None
    tokenizer = wordpiece()

    def build(cache, **settings):
        hub.downloads.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                dataset = StreamingMLMDataset(
                    tokenizer, 32, batch_size=20, cache_dir=scratch / cache, dataset=NAME, **settings
                )
                outcome = {
                    "rows": rows_of(dataset),
                    "built": dataset.report.shards_built,
                    "source": dataset.data_source,
                }
            except ConnectionError as error:
                outcome = {"error": str(error)}
        retries = sum("Trying again" in str(warning.message) for warning in caught)
        return outcome | {"retries": retries, "downloaded": sorted(set(hub.downloads))}

    yield "cold", build("a")
    yield "warm", build("a")
    yield "few", build("b", max_samples=5)
    hub.drops["train-1.parquet"] = 8
    yield "dropped", build("c")
    hub.drops["train-2.parquet"] = 10**6
    yield "gone", build("d")
    hub.drops.clear()
    yield "back", build("d")
    streams = [IterableMLMDataset(tokenizer, 32, dataset=NAME, epochs=1, rank=rank, world_size=3) for rank in range(3)]
    yield "shares", [rows_of(stream) for stream in streams]
    write_parquet(hub.folder / "train-2.parquet", texts(30, seed=1))
    hub.commit = "b" * 40
    HfFileSystem.clear_instance_cache()
    yield "new commit", build("a")


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    with serving(scratch / "files") as hub:
        os.environ.update(
            HF_ENDPOINT=hub.url, HF_HOME=str(scratch / "home"), HF_HUB_DISABLE_IMPLICIT_TOKEN="1", NO_PROXY="127.0.0.1"
        )
        sys.addaudithook(only_loopback)
        print(json.dumps(dict(scenes(hub, scratch))))
