"""Where a cold supervised preparation spends its time, on one core so that the stages add up."""

import os
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from arrowfeed.chat.renderer import Renderer
from arrowfeed.engine import seen
from arrowfeed.engine.store import Store
from arrowfeed.hosts.sample_check import SampleCheck
from arrowfeed.rows import packing
from arrowfeed.rows.lists import Items
from arrowfeed.tasks.sft import SFTJob
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.native import Native
from benchmarks.harness import cold, print_table
from benchmarks.sft import WORKLOADS, ours

STAGES = {
    "load the engine": [(Encoder, "_engine"), (Encoder, "_snapshot")],
    "gigatoken": [(Native, "encode")],
    "guards and masks": [
        (Encoder, "encode"),
        (Encoder, "encode_with_spans"),
        (Encoder, "mask_where_known"),
        (Encoder, "shared_prefix"),
    ],
    "render": [(Renderer, "render"), (Renderer, "render_answers"), (Renderer, "render_whole")],
    "read and label": [(SFTJob, "tokenize")],
    "cut and pack": [
        (packing, "plan_best_fit"),
        (SFTJob, "select"),
        (SFTJob, "_table"),
        (packing.Pieces, "take"),
        (Items, "gather"),
    ],
    "hash and write": [(Store, "_commit"), (seen, "table_key")],
    "TRL on the sample": [(SampleCheck, "through_trl")],
}


def profile(name: str) -> list[float]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    spent: Counter[str] = Counter()
    running = ["other"]

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(stage)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds = time.perf_counter() - start
                spent[running.pop()] += seconds
                spent[running[-1]] -= seconds

        return call

    for stage, places in STAGES.items():
        for owner, attribute in places:
            setattr(owner, attribute, timed(stage, getattr(owner, attribute)))
    total = ours(WORKLOADS[name])["seconds"]
    return [*(float(spent[stage]) for stage in STAGES), total + spent["other"], total]


def main() -> None:
    names = ["text", "chat", "prompt-completion"]
    columns = [cold(profile, name) for name in names]
    rows = zip([*STAGES, "other", "total"], *columns, strict=True)
    print_table(["stage", *names], [[stage, *(f"{seconds:.2f}" for seconds in row)] for stage, *row in rows])


if __name__ == "__main__":
    main()
