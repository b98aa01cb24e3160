"""Whole training steps against stock TRL's, and a simulation of balanced ranks.

    python -m benchmarks.steps --preferences FILE --labelled FILE --chats FILE [CASE ...]

Each file may have any shape that arrowfeed reads. docs/benchmarks.md describes the method.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from threading import BrokenBarrierError
from typing import Any

import numpy as np

from benchmarks.harness import print_table, use_caches_in
from benchmarks.sides import CHECKED_STEPS, Run, run
from benchmarks.step_cases import CASES, Files, Maker, StepCase, slowest_ranks

_HEADER = ["Case", "Conditions", "Tokens", "Seconds a step", "Whole step", "Range of steps", "Peak GiB"]
_barrier: Any = None


def _start_worker(barrier: Any, scratch: str) -> None:
    global _barrier
    _barrier = barrier
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Batches are not folded")
    use_caches_in(scratch)


def _in_turns(case: StepCase, ours: bool) -> Run:
    """Run one side. After each step it waits while the other makes its own, so both meet the same noisy machine."""

    def let_the_other_step() -> None:
        _barrier.wait()
        _barrier.wait()

    if ours:
        _barrier.wait()
    result = run(case.workload, ours=ours, between_steps=let_the_other_step)
    if not ours:
        _barrier.wait()
    return result


@contextmanager
def two_processes() -> Iterator[Callable[[StepCase], tuple[Run, Run]]]:
    """Yield a function that trains a case on both sides, and returns stock's run and ours."""
    context = get_context("spawn")
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        barrier = context.Barrier(2)
        new_pool = partial(ProcessPoolExecutor, 1, context, _start_worker, (barrier, scratch))
        for_stock, for_ours = stack.enter_context(new_pool()), stack.enter_context(new_pool())

        def run_both(case: StepCase) -> tuple[Run, Run]:
            stock, ours = for_stock.submit(_in_turns, case, False), for_ours.submit(_in_turns, case, True)
            for side in (stock, ours):  # If one fails, the other must not wait for it.
                side.add_done_callback(lambda done: done.exception() and barrier.abort())
            if isinstance(stock.exception(), BrokenBarrierError):
                ours.result()
            return stock.result(), ours.result()

        yield run_both


def check_same_training(case: StepCase, stock: Run, ours: Run) -> None:
    """Raise unless every step has the same loss and the same norm of its gradient, and attention ran as on a GPU."""
    # Each side draws its own dropout. A new adapter is zero, so that reaches the gradient but hardly the loss.
    has_dropout = case.workload.lora is not None
    for figure, relative, absolute in (("loss", 1e-3, 1e-4), ("gradient_norm", 0.1 if has_dropout else 5e-3, 0)):
        found, expected = ([getattr(step, figure) for step in side.steps] for side in (ours, stock))
        if not np.allclose(found, expected, rtol=relative, atol=absolute):
            raise RuntimeError(f"Not the same training in {case.name}: the {figure} is {found}, not {expected}.")
    if paths := set().union(*(step.attention_paths for step in ours.steps)) - {"segments"}:
        raise RuntimeError(f"In {case.name}, attention did not run on a GPU's segments, but by {sorted(paths)}.")


def row_of(case: StepCase, stock: Run, ours: Run) -> list[str]:
    first = CHECKED_STEPS
    tokens = f"{stock.tokens(first):,} / {ours.tokens(first):,} = {stock.tokens(first) / ours.tokens(first):.2f}x"
    row = [case.name, case.conditions, tokens]
    if not case.is_timed:
        return row + [""] * 4
    slow, fast = stock.seconds(first), ours.seconds(first)
    ratios = [one.seconds / other.seconds for one, other in zip(stock.steps[first:], ours.steps[first:], strict=True)]
    spread, memory = f"{min(ratios):.2f}x to {max(ratios):.2f}x", f"{stock.peak_gib:.1f} / {ours.peak_gib:.1f}"
    return [*row, f"{slow:.2f} / {fast:.2f}", f"**{slow / fast:.2f}x**", spread, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*CASES, "ranks"], help=f"of {', '.join(CASES)} and ranks")
    parser.add_argument("--preferences", default=Files.preferences, help="pairs, for reward training and DPO")
    parser.add_argument("--labelled", default=Files.labelled, help="examples with a label, for KTO")
    parser.add_argument("--chats", default=Files.chats, help="conversations with a shared system prompt, for SFT")
    parser.add_argument("--steps", type=int, help="to measure in every case, in place of its own number")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    args = parser.parse_args()
    if unknown := set(args.names) - {*CASES, "ranks"}:
        parser.error(f"there is no case {min(unknown)!r}. --help lists them")
    warnings.simplefilter("ignore")
    files = Files(preferences=args.preferences, labelled=args.labelled, chats=args.chats)
    with TemporaryDirectory() as scratch:
        use_caches_in(scratch)
        if names := [name for name in args.names if name in CASES]:
            print_table(_HEADER, _rows(names, Maker(files, args.steps, args.tiny)))
        if "ranks" in args.names:
            print_table(["Data", "Ranks", "As drawn", "Balanced"], slowest_ranks(files))


def _rows(names: list[str], maker: Maker) -> Iterator[list[str]]:
    for name in names:
        case = CASES[name](maker)
        with two_processes() as run_both:  # New ones, because what a process has allocated before changes its speed.
            stock, ours = run_both(case)
        check_same_training(case, stock, ours)
        yield row_of(case, stock, ours)


if __name__ == "__main__":
    main()
