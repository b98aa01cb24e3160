"""From files in a bucket, through a Ray cluster, to a run that is killed on two ranks and resumed on one."""

import json
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import yaml

import arrowfeed
from arrowfeed.training.shard_order import ShardOrder
from tests.cluster.servers import SECRET, end
from tests.support import ROOT, free_port, run_python
from tests.trainers.trl.both import rows_of

SCRIPT = Path(__file__).with_name("train_script.py")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def global_batches(folder):
    steps = defaultdict(list)
    for line in (line for file in folder.glob("rows-*.jsonl") for line in file.read_text().splitlines()):
        steps[json.loads(line)[0]] += json.loads(line)[1]
    return [sorted(steps[step]) for step in sorted(steps)]


@pytest.mark.filterwarnings("ignore:max_length=")
def test_prepare_on_ray_then_train_from_the_bucket(
    bucket, s3, proxy, cluster, model_folder, small, tmp_path, cache_dir
):
    chats = rows_of("chat", 1500)
    s3.pipe({f"{bucket}/chat.jsonl": lines(chats + chats[:50]), f"{bucket}/notes.jsonl": lines(rows_of("text", 800))})
    sources = [{"path": f"{bucket}/chat.jsonl", "share": 0.7}, {"path": f"{bucket}/notes.jsonl", "share": 0.3}]
    settings = {"packing": True, "max_length": 256, "dedup": "exact"}
    training = {
        "max_steps": 6,
        "save_steps": 3,
        "report_to": "none",
        "dataloader_num_workers": 1,
        "pad_to_multiple_of": 8,
    }
    recipe = {"model_name_or_path": model_folder, "datasets": sources, **settings, **training}
    (config := tmp_path / "mix.yaml").write_text(yaml.safe_dump(recipe))
    places = ["--prepare_cache_dir", f"{bucket}/cache", "--output_dir", f"{bucket}/ready"]
    said = run_python("-m", "arrowfeed", "prepare", "--config", config, "--executor", "ray", *places)
    stored = s3.cat(s3.find(bucket))
    assert not [name for name, data in {**stored, "log": str(said).encode()}.items() if SECRET.encode() in data]
    # Of what the workers read and wrote, the driver has fetched only the sizes of the rows.
    kinds = {name.rpartition("/")[2].removesuffix(".arrow"): name.split("/")[-3] for name in stored if ".arrow" in name}
    assert {kinds[copy.name] for copy in cache_dir.glob("v1/downloads/*/")} <= {"bytes", "sizes", "screening"}
    assert {"loaded", "tokens", "sft"} <= {kinds[copy.name] for copy in cluster.folder.glob("cache*/v1/downloads/*/")}

    proxy.requests.clear()
    flags = ["sft", "--config", config, "--dataset_name", f"{bucket}/ready", "--output_dir", output := tmp_path / "run"]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, *launch, "-m", "tests.as_rank", SCRIPT, *flags, "--per_device_train_batch_size", "2"]
    two = subprocess.Popen(command, env=os.environ | {"STALL": "3", "GLOO_SOCKET_IFNAME": "lo"}, cwd=ROOT)
    try:
        expected = arrowfeed.prepare_dataset(sources, small, prepare_cache_dir=tmp_path / "threads", **settings).dataset
        deadline = time.monotonic() + 200
        while not all((output / name).exists() for name in ("stalled", "checkpoint-3/trainer_state.json")):
            assert two.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        end(two)
    fetched = Counter(proxy.shards("GET", "/ready/"))
    assert set(fetched.values()) == {1}
    assert len(fetched) < len(s3.glob(f"{bucket}/ready/train/*.arrow"))
    alone = [
        "--per_device_train_batch_size",
        "2",
        "--gradient_accumulation_steps",
        "2",
        "--dataloader_num_workers",
        "0",
    ]
    run_python(SCRIPT, *flags, *alone, "--resume_from_checkpoint", "true")

    ready = arrowfeed.load_data(f"{bucket}/ready")
    assert list(ready) == expected.to_list()
    args = arrowfeed.SFTConfig(str(tmp_path), per_device_train_batch_size=4, use_cpu=True, bf16=False)
    collate = arrowfeed.prepare_dataset(expected.select([0]), small, **settings | {"dedup": "off"}).collator
    order = list(ShardOrder(ready, args, lambda: 0))
    batches = (collate([ready[row]])["labels"][0].tolist() for row in order[:24])
    rows = [[label for label in row if label >= 0] for row in batches]
    flat = [sorted(label for row in step for label in row) for step in global_batches(output)]
    assert flat == [sorted(label for row in rows[start : start + 4] for label in row) for start in range(0, 24, 4)]
