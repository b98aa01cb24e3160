"""Reads a Hub on loopback in several ways, and prints what happened. The Hub's address is fixed on first import."""

import json
import os
import sys
import time
import warnings
from itertools import islice
from pathlib import Path

from tests.training.mlm.hub import NAME, serving


def only_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise RuntimeError(f"The test tried to reach {args[0]}.")


def scenes(hub, scratch):
    import datasets
    from huggingface_hub import HfFileSystem

    from arrowfeed import IterableMLMDataset, StreamingMLMDataset
    from arrowfeed.cli.main import main
    from tests.training.mlm.tiny import SIZES, original, rows_of, texts, wordpiece, write_parquet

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
            except (ConnectionError, PermissionError) as error:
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

    def stream(dataset=NAME, state=None, **settings):
        opened = IterableMLMDataset(tokenizer, 32, dataset=dataset, epochs=1, shuffle_buffer=8, **settings)
        if state is not None:
            opened.load_state_dict(json.loads(json.dumps(state)))
        return opened

    def rest_of(**settings):
        try:
            return rows_of(stream(**settings))
        except (ValueError, PermissionError) as error:
            return str(error)

    def trained(output, *flags):
        model = ["--model_config", json.dumps({"model_type": "bert", **SIZES}), "--tokenizer_name_or_path", scratch]
        data = ["--dataset_name", NAME, "--dataset_streaming", "--max_length", 32, "--dataloader_num_workers", 1]
        steps = ["--per_device_train_batch_size", 20, "--max_steps", 3, "--save_steps", 1, "--logging_steps", 1]
        main(list(map(str, ["mlm", *model, *data, *steps, "--output_dir", scratch / output, *flags])))
        state = json.loads((scratch / output / "checkpoint-3" / "trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"] if "loss" in entry]

    tokenizer.save_pretrained(scratch)
    losses, first, broken_off = trained("whole"), hub.commit, stream()
    items = iter(broken_off)
    list(islice(items, 10))
    state, rest = broken_off.state_dict(), list(map(original, items))
    early_state = {name: state[name] for name in ("version", "key", "reader", "position")}

    hub.add_commit("b" * 40)
    write_parquet(hub.folder / "train-2.parquet", texts(30, seed=1))
    HfFileSystem.clear_instance_cache()
    yield "new commit", build("a")
    yield "pinned", build("a", dataset_revision=first)
    yield "unbroken", rest
    yield "resumed", rest_of(state=state)
    yield "resumed early state", rest_of(state=early_state, dataset_revision=first)
    yield "resumed with another seed", rest_of(state=state, seed=1)
    subset = datasets.load_dataset(NAME, data_files="train-0.parquet", split="train", streaming=True)
    yield "resumed on some files", rest_of(dataset=subset, state=state)
    yield "losses", [losses, trained("resumed", "--resume_from_checkpoint", scratch / "whole" / "checkpoint-1")]

    opened = datasets.load_dataset(NAME, split="train", streaming=True)
    for hub.refusal in (401, 403):
        yield f"refused {hub.refusal}", build("e")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Trying again")
        yield "refused later", rest_of(dataset=opened)


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    with serving(scratch / "files") as hub:
        os.environ.update(
            HF_ENDPOINT=hub.url, HF_HOME=str(scratch / "home"), HF_HUB_DISABLE_IMPLICIT_TOKEN="1", NO_PROXY="127.0.0.1"
        )
        sys.addaudithook(only_loopback)
        print(json.dumps(dict(scenes(hub, scratch))))
