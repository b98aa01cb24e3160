"""Logs `data_wait`: the share of the time since the last log in which the training loop waited for batches.

Only the host's clock is read, so nothing waits for the device between logs. The longest wait of any rank is logged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import accelerate.data_loader
import torch

from arrowfeed.core.compat import wrapped
from arrowfeed.trainers.compat import AFTER_A_STEP

WAIT_METRIC = "data_wait"


class _Clock:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._waited = trainer, 0.0
        self._since: float | None = None

    def get_batch_samples(self, method: Callable[..., Any], epoch_iterator: Iterator, *args: Any, **kwargs: Any) -> Any:
        """The method also counts the tokens of all ranks, which is no wait for data."""
        self._since = self._since or perf_counter()
        return method(self._timed(epoch_iterator), *args, **kwargs)

    def after_a_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The ranks exchange their shares only where Trainer has them exchange their losses."""
        if not self._trainer.control.should_log or self._since is None:
            return method(*args, **kwargs)

        def log(write: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            if "loss" in logs:
                logs[WAIT_METRIC] = share
            return write(logs, *args, **kwargs)

        now = perf_counter()
        own = torch.tensor([self._waited / (now - self._since)], device=self._trainer.args.device)
        share = self._trainer.accelerator.gather(own).max().item()
        self._waited, self._since = 0.0, now
        with wrapped(self._trainer, "log", log):
            return method(*args, **kwargs)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with wrapped(accelerate.data_loader, "send_to_device", self._send):
                started = perf_counter()
                try:
                    batch = next(batches)
                except StopIteration:
                    return
                finally:
                    self._waited += perf_counter() - started
            yield batch

    def _send(self, send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """accelerate's loader copies each batch to the device, and that waits for the step before."""
        started = perf_counter()
        try:
            return send(*args, **kwargs)
        finally:
            self._waited -= perf_counter() - started


@contextmanager
def logging_data_wait(trainer: Any) -> Iterator[None]:
    """Run `train` inside this block."""
    clock = _Clock(trainer)
    with (
        wrapped(trainer, "get_batch_samples", clock.get_batch_samples),
        wrapped(trainer, AFTER_A_STEP, clock.after_a_step),
    ):
        yield
