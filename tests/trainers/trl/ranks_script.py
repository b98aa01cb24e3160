"""Run by test_ranks.py on two processes. Each writes what it saw to FOLDER/RANK.json."""

import gc
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as distributed
from datasets import Dataset

from arrowfeed import DataError
from arrowfeed.engine import chain
from arrowfeed.tasks.sft import SFTJob
from tests.engine.jobs import SHARD_BYTES, texts
from tests.support import is_at_least, small_tokenizer
from tests.trainers.trl.both import ours
from tests.trainers.trl.test_stream_resume import batches_seen, stream

TIMEOUT_SECONDS = 4

if not is_at_least("transformers", 5, 27):
    # Earlier releases can ask torch to load a checkpoint onto "cpu:0", which it refuses.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"

folder, tokenizer, convert, assemble = Path(sys.argv[1]), small_tokenizer(), SFTJob.tokenize, SFTJob.select
chain.SHARD_BYTES, chain.PACKED_ROWS = SHARD_BYTES, 1
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
distributed.init_process_group("gloo")
rank = distributed.get_rank()


def prepare(cache, data=None, on_shard=lambda: time.sleep(0.2)):
    tokenized = []

    def slowed(job, chunk, notes):
        if len(chunk) > 100:
            on_shard()
            tokenized.append(len(chunk))
        return convert(job, chunk, notes)

    def slowly_assembled(job, window, notes):
        time.sleep(0.2)
        return assemble(job, window, notes)

    SFTJob.tokenize, SFTJob.select = slowed, slowly_assembled
    distributed.barrier()
    try:
        trainer = ours(data or texts(), tokenizer, packing=True, max_length=128, prepare_cache_dir=str(folder / cache))
    except DataError as error:  # A rank that hears of it from the other has a subclass.
        return f"DataError: {error}"
    except (RuntimeError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"
    finally:
        SFTJob.tokenize, SFTJob.select = convert, assemble
    return {
        "tokenized": sum(tokenized),
        "rows": trainer.train_dataset.to_list(),
        **trainer.prepare_reports["train"].to_dict(),
    }


def outlasting_the_timeout():
    pauses = iter([1.5 * TIMEOUT_SECONDS * rank])
    group = distributed.group.WORLD

    def on_shard():
        time.sleep(next(pauses, 0))

    distributed.barrier()
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS), group)
    distributed.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=TIMEOUT_SECONDS))
    seen = prepare(f"slow{rank}", on_shard=on_shard)
    distributed.barrier()  # Times out, unless the quick rank has waited for the slow one.
    distributed.distributed_c10d._set_pg_timeout(timedelta(minutes=5), group)
    distributed.distributed_c10d._get_default_store().set_timeout(timedelta(minutes=5))
    return seen


def resumed(shards):
    output = folder / f"stream{shards}"
    whole = batches_seen(stream(shards), tokenizer, output, steps=12, save_steps=9)
    return {"whole": whole, "resumed": batches_seen(stream(shards), tokenizer, output, steps=12, resume_at=9)}


seen = {
    "shared": prepare("shared"),
    "separate": prepare(f"node{rank}"),
    "bad row": prepare("bad", Dataset.from_dict({"text": [*texts()["text"][:3500], None, *texts()["text"][3500:]]})),
    "crash": prepare(f"crash{rank}", on_shard=lambda: 1 / (1 - rank)),
    "slow": outlasting_the_timeout(),
    "streams": [resumed(shards) for shards in (1, 2)],
}
(folder / f"{rank}.json").write_text(json.dumps(seen))
