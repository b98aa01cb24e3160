"""Ray against threads and against Ray Data on 1 GB, and what each shard costs Ray's driver.

python -m benchmarks.cluster [speed driver]
"""

import argparse
import json
import os
import random
import resource
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.compute as pc
from transformers import AutoTokenizer

import arrowfeed
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.stage import Stage, Task
from benchmarks import workloads
from benchmarks.corpus import FOLDER
from benchmarks.harness import cold, print_table, stopwatch
from tests.cluster.servers import offline_ray

FILES, FILE_BYTES, TRIVIAL_SHARDS = 16, 62_500_000, 100_000


def corpus() -> list[Path]:
    """The usual documents over and over, each time in another order. The first file is small, to warm up with."""
    files = [FOLDER / "gigabyte" / f"{number:02}.jsonl" for number in range(FILES + 1)]
    if not files[-1].exists():
        files[0].parent.mkdir(parents=True, exist_ok=True)
        lines = [json.dumps({"text": text}).encode() + b"\n" for text in workloads.text()["text"]]
        for number, file in enumerate(files):
            shuffled = b"".join(random.Random(number).sample(lines * 2, 2 * len(lines)))
            file.write_bytes(shuffled[: shuffled.rindex(b"\n", 0, FILE_BYTES if number else 30_000_000) + 1])
    return files


@contextmanager
def local_ray() -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        os.environ.update(offline_ray(home))
        import ray  # It reads some of those settings when it is imported.

        ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
        try:
            yield ray
        finally:
            ray.shutdown()


def by_arrowfeed(executor: str) -> tuple[float, int]:
    """From the files to packed rows in the cache."""
    warnings.simplefilter("ignore")
    tokenizer, (small, *files) = AutoTokenizer.from_pretrained(workloads.TOKENIZER), corpus()
    settings = {"packing": True, "max_length": 2048, "executor": executor, "print_report": False, "disable_tqdm": True}
    with local_ray() if executor == "ray" else tempfile.TemporaryDirectory():
        arrowfeed.prepare_dataset([small], tokenizer, **settings)
        with stopwatch() as watch:
            report = arrowfeed.prepare_dataset(files, tokenizer, **settings).report
    return watch.seconds, report.tokens_in


def tokenized(batch: pa.Table) -> pa.Table:
    if not _tokenizers:
        _tokenizers.append(AutoTokenizer.from_pretrained(workloads.TOKENIZER))
    [tokenizer], texts = _tokenizers, batch["text"].to_pylist()
    ids = tokenizer([text + tokenizer.eos_token for text in texts], return_attention_mask=False)["input_ids"]
    return pa.table({"input_ids": pa.array(ids, pa.list_(pa.int32()))})


_tokenizers: list[Any] = []


def by_ray_data() -> tuple[float, int]:
    """It only tokenizes and counts: nothing is packed or written."""
    from benchmarks.cluster import tokenized  # Under this name, each worker keeps its tokenizer.

    def run(files: list[Path]) -> int:
        rows = ray.data.read_json(list(map(str, files))).map_batches(tokenized, batch_size=1000, batch_format="pyarrow")
        batches = rows.iter_batches(batch_size=None, batch_format="pyarrow")
        return sum(pc.sum(pc.list_value_length(batch["input_ids"])).as_py() for batch in batches)

    small, *files = corpus()
    with local_ray() as ray:
        run([small])
        with stopwatch() as watch:
            tokens = run(files)
    return watch.seconds, tokens


def trivial(index: int) -> Task:
    return Task(lambda: index, lambda facts, advance: [pa.table({"row": [index]})])


def driver() -> tuple[float, float, float]:
    """For each shard: milliseconds on the clock, milliseconds of the driver's CPU, and bytes of its memory."""
    from benchmarks.cluster import trivial

    with local_ray():
        (executor := Executor(kind="ray")).run(Stage("warm", {}), [1] * 500, trivial)
        before, cpu = psutil.Process().memory_info().rss, time.process_time()
        with stopwatch() as watch:
            entries = executor.run(Stage("trivial", {}), [1] * TRIVIAL_SHARDS, trivial)
        cpu, grown = time.process_time() - cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    assert entries[-1].read()["row"].to_pylist() == [TRIVIAL_SHARDS - 1]
    return 1000 * watch.seconds / len(entries), 1000 * cpu / len(entries), grown / len(entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "driver"])
    if "speed" in (parts := parser.parse_args().parts):
        corpus()
        results = {f"arrowfeed, {name}": cold(by_arrowfeed, name) for name in ("threads", "ray")}
        results["Ray Data"] = cold(by_ray_data)
        assert len({tokens for _, tokens in results.values()}) == 1, results
        on_ray = results["arrowfeed, ray"][0]
        print_table(["", "Seconds", "Against Ray"], [[name, own, own / on_ray] for name, (own, _) in results.items()])
    if "driver" in parts:
        clock, cpu, memory = cold(driver)
        print_table(
            ["Shards", "Clock, ms", "Driver's CPU, ms", "Driver's bytes"], [[TRIVIAL_SHARDS, clock, cpu, round(memory)]]
        )


if __name__ == "__main__":
    main()
