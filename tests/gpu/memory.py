"""A budget that the device cannot hold shows before the first step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.sides import trainer_for
from tests.gpu.bench import Bench, Training

_GPU_BYTES, _TINY_TOKENS = 6 * 2**30, 400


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
