"""A tree needs about the memory of a plain row, and too large a budget shows before the first step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from benchmarks.sides import run, trainer_for
from benchmarks.tree_sides import beside_a_plain_row
from tests.gpu.bench import Bench, Training
from tests.gpu.comparisons import FROZEN
from tests.gpu.watching import overruled_guard

_TIMES_A_PLAIN_ROW = 1.3
_GPU_BYTES, _TINY_TOKENS = 6 * 2**30, 400


def tree_against_plain_row(training: Training, bench: Bench) -> str:
    """Neither the weights nor an optimizer's state count, since they would hide the difference."""
    chats = bench.chats(replace(training, settings=training.settings | FROZEN), steps=1)
    workload = beside_a_plain_row(chats, bench.max_length(training.trees))
    plain = run(workload, ours=False)
    with overruled_guard():
        tree = run(workload, ours=True)
    size = len(workload.for_stock["rows"][0]["input_ids"])
    figures = f"{plain.added_gib:.1f} / {tree.added_gib:.1f} GiB for a plain row / a tree of {size:,} tokens"
    assert tree.steps[0].attention_paths, "the rows were no trees"
    assert bench.is_tiny or tree.added_gib <= _TIMES_A_PLAIN_ROW * plain.added_gib, figures  # A tiny step adds nothing.
    return figures


def too_large_a_budget(training: Training, bench: Bench) -> str:
    with trainer_for(bench.workload(training, batches=1, steps=1), ours=True) as trainer:
        try:
            with _little_memory(trainer.model, bench):
                trainer.train()
        except torch.OutOfMemoryError as error:
            assert "Lower max_batch_tokens" in str(error), "the error does not say what to do"
            assert trainer.state.global_step == 0
            return "refused before the first step"
    raise AssertionError("the pass fitted")


@contextmanager
def _little_memory(model: Any, bench: Bench) -> Iterator[None]:
    """The limit holds for this process alone, so the cases beside it keep their memory. A CPU has no such limit."""

    def refuse_a_large_pass(embedding: Any, inputs: tuple[torch.Tensor]) -> None:
        if inputs[0].numel() > _TINY_TOKENS:
            raise torch.OutOfMemoryError("a stand-in for the allocator's error")

    if bench.is_tiny:
        with model.get_input_embeddings().register_forward_pre_hook(refuse_a_large_pass):
            yield
        return
    torch.cuda.set_per_process_memory_fraction(min(1.0, _GPU_BYTES / torch.cuda.get_device_properties(0).total_memory))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
