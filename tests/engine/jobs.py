"""A real SFT job over many small shards, without a trainer."""

import random

from datasets import Dataset

from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Run
from arrowfeed.engine.store import open_store
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.parts import MixedSource, SourceJob
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.planning.stored import run_stored
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.tasks.sft import Lengths, SFTJob
from arrowfeed.tasks.sft_labels import Labeller, Loss
from tests.support import sentence

SHARD_BYTES = 2**16


def texts(count=4000):
    rng = random.Random(0)
    return Dataset.from_dict({"text": [sentence(rng) for _ in range(count)]})


def plan_for(data, tokenizer, *, cache=None, threads=2, loss=None, rows=DatasetRows, columns=None, **lengths):
    job_rows = rows(data, columns) if columns else rows(data)
    shape = detect_shape(job_rows.read(0, 1), ShapeSettings())
    job = SFTJob(
        shape, Labeller(tokenizer, shape, loss or Loss()), Lengths(**lengths), formatted=rows is not DatasetRows
    )
    run = Run(executor=Executor(open_store(cache), threads))
    source = MixedSource(alias="train", dataset=data)
    part = SourceJob(source=source, job=job, run=run, inputs=job_rows, head=job_rows.read(0, 1))
    return SplitPlan(parts=[part], run=run)


def prepared(data, tokenizer, **settings):
    outcome = run_stored(plan_for(data, tokenizer, **settings))
    return outcome.dataset, outcome.report
