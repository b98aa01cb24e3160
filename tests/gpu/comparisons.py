"""arrowfeed against stock TRL: the gradients, and then the time and memory of a step.

In bf16 two right ways to sum differ by percents, and by far more where a router's choice flips. So no fixed tolerance
is used. Stock TRL gives the gradient in float32, and we may be at most twice as far from that as stock is in bf16.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from packaging.version import Version

from arrowfeed.training.folding import varlen
from benchmarks.sides import CHECKED_STEPS, Run, Step, Workload, models_in, run, train, trainer_for
from tests.gpu.bench import Bench, Training
from tests.gpu.watching import overruled_guard

_TIMES_STOCKS_DISTANCE = 2
_ROUNDING_IN_FLOAT32 = 1e-4
# Past this, the bound would let a wrong gradient through.
_MOST_NOISE = 0.3
# The weights stay as they are, so every side's steps have the same gradient, and there is no optimizer's state.
FROZEN = {"learning_rate": 0.0, "optim": "sgd", "max_grad_norm": 0}

Gradient = dict[str, torch.Tensor]


class WrongGradient(AssertionError):
    pass


class SummedGradient(transformers.TrainerCallback):
    """The sum over all steps. It covers those in which the guard runs, and one after them."""

    def __init__(self) -> None:
        self.total: Gradient = {}

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                self.total[name] = self.total.get(name, 0) + weight.grad.float()


def distance(found: Gradient, expected: Gradient) -> float:
    """Return the norm of the difference, as a share of the expected gradient's."""
    names = found.keys() | expected.keys()
    squares = sum((found.get(name, 0) - expected.get(name, 0)).square().sum() for name in names)
    return math.sqrt(squares / sum(part.square().sum() for part in expected.values()))


def gradients(training: Training, bench: Bench, *, folds: bool = True) -> str:
    """Without `folds`, the batches are packed or have nothing to share, and only their preparation must be fast."""
    workload = _to_check(training, bench, folds=folds)
    with _kernels_for(training):
        return compare_gradients(workload, _expected_path(training, bench) if folds else None)


def weights_and_record(training: Training, bench: Bench) -> str:
    """Weights of 0.5 and 1.5 equal one copy of a row and three of another, if both train as many tokens."""
    workload = _to_check(replace(training, batch=4), bench)
    light, heavy = workload.rows[:2]
    workload = replace(
        workload,
        rows=[light | {"worth": 0.5}, heavy | {"worth": 1.5}] * 2,
        our_settings=workload.our_settings | {"dataset_columns": {"weight": "worth"}},
        for_stock={"rows": [light, heavy, heavy, heavy]},
    )
    with trainer_for(replace(workload, steps=1), ours=True) as trainer:
        [step] = train(trainer).steps
        examples = pd.read_parquet(Path(trainer.args.output_dir, "examples")).sort_values("line")
    del trainer
    loss = (examples["loss"] * [0.5, 1.5, 0.5, 1.5]).mean()
    assert math.isclose(loss, step.loss, rel_tol=0.01), f"the examples give the loss {loss}, and the log {step.loss}"
    return compare_gradients(workload, None)


def _to_check(training: Training, bench: Bench, *, folds: bool = True) -> Workload:
    # Both sides pack in their own way, so a packed step has to hold all rows.
    batches = 1 if training.settings.get("packing") else CHECKED_STEPS + 1
    workload = bench.workload(training, batches=batches, steps=CHECKED_STEPS + 1)
    ours = workload.our_settings | {"fold_batches": True if folds else "auto"}
    return replace(workload, our_settings=ours, settings=workload.settings | FROZEN)


def _expected_path(training: Training, bench: Bench) -> str:
    if bench.is_tiny:
        return "segments"
    if training.attention != "sdpa":
        return training.attention.removesuffix("_attention")
    is_bf16 = training.dtype == torch.bfloat16 or training.settings.get("bf16")
    is_recent = Version(torch.__version__).release >= (2, 11) and torch.cuda.get_device_capability() >= (8, 0)
    if training.has_varlen and is_bf16 and is_recent:
        return "varlen"
    return "segments" if training.trees else "padded"


def _kernels_for(training: Training) -> AbstractContextManager[Any]:
    return nullcontext() if training.has_varlen else patch.object(varlen, "has_torch_kernel", lambda *_: False)


def compare_gradients(workload: Workload, path: str | None, plant: Callable[[Any], None] | None = None) -> str:
    """`path` is how attention must run in the last step, or None if that need not be folded."""
    if workload.lora is not None:  # A new adapter adds nothing, and half of its weights get no gradient.
        workload = replace(workload, lora=workload.lora | {"init_lora_weights": False})
    exact, _ = _gradient(_in_float32(workload), ours=False)
    with _restoring_tf32():
        gradient, stock_run = _gradient(workload, ours=False)
        stock = distance(gradient, exact)
        del gradient
        with overruled_guard() as guard:
            gradient, our_run = _gradient(workload, ours=True, plant=plant)
    ours, last_step = distance(gradient, exact), our_run.steps[-1]
    token_ratio = stock_run.tokens(-1) / max(1, last_step.tokens)
    figures = f"{ours:.2%} / {stock:.2%}; {token_ratio:.2f}x fewer tokens{_paths_of(last_step)}{guard}"
    assert stock < _MOST_NOISE, f"stock itself is too far off to compare with: {figures}"
    if not ours <= _TIMES_STOCKS_DISTANCE * stock + _ROUNDING_IN_FLOAT32:
        raise WrongGradient(figures)
    assert not guard.problems, f"a false alarm: {guard.problems[0]}; {figures}"
    if path is not None:
        assert token_ratio > 1.05 and last_step.attention_paths == {path}, f"not folded by {path}: {figures}"
    return figures


def _paths_of(step: Step) -> str:
    return "".join(f", {path}" for path in sorted(step.attention_paths))


def _in_float32(workload: Workload) -> Workload:
    settings = {name: value for name, value in workload.settings.items() if name not in ("bf16", "tf32")}
    return replace(workload, dtype=torch.float32, drawn_in=workload.dtype, attention="sdpa", settings=settings)


def _gradient(workload: Workload, *, ours: bool, plant: Callable[[Any], None] | None = None) -> tuple[Gradient, Run]:
    summed = SummedGradient()
    with trainer_for(workload, ours=ours) as trainer:
        _fix_dropout(trainer.model)
        if plant:
            plant(trainer)
        trainer.add_callback(summed)
        result = train(trainer)
    if ours:
        report = trainer.prepare_reports["train"]
        assert report.path == "fast", f"the data was left to TRL, because {report.reason}"
        wants_trees = workload.for_stock and not report.weighted  # Otherwise both sides have the same rows.
        assert report.tree_rows or not wants_trees, f"the rows are no trees, because {report.tree_obstacle}"
    # The trainer refers to itself, and would keep the gradient until it is collected.
    total, summed.total = summed.total, {}
    return total, result


def _fix_dropout(model: Any) -> None:
    """Make each dropout drop the same channels of every token. arrowfeed still sees it, and all sides can agree."""

    def drop_channels(dropout: torch.nn.Dropout, states: torch.Tensor) -> torch.Tensor:
        if dropout.p == 0:  # The guard has silenced it.
            return states
        channels = torch.arange(states.shape[-1], device=states.device)
        return states * (channels % round(1 / dropout.p) > 0)

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and module.p > 0:
            module.forward = partial(drop_channels, module)


@contextmanager
def _restoring_tf32() -> Iterator[None]:
    """transformers turns it on for the whole process."""
    before = getattr(torch.backends, "fp32_precision", None)
    try:
        yield
    finally:
        if before is None:
            torch.backends.cuda.matmul.allow_tf32 = False
        elif torch.backends.fp32_precision != before:
            torch.backends.fp32_precision = before


def planted_fault(training: Training, bench: Bench) -> str:
    """Count positions along the folded row. The guard must see that, and so must our bound once the guard is done."""
    workload = _to_check(training, bench)
    with trainer_for(replace(workload, steps=1), ours=True) as trainer, overruled_guard() as guard:
        _plant_wrong_positions(trainer, first_step=0)
        train(trainer)
    del trainer
    assert guard.problems, f"the guard let wrong positions through{guard}"
    try:
        figures = compare_gradients(workload, None, partial(_plant_wrong_positions, first_step=CHECKED_STEPS))
    except WrongGradient as found:
        return f"the guard sees it, and so does the bound: {str(found).partition(';')[0]}"
    raise AssertionError(f"the bound let wrong positions through: {figures}")


def no_false_alarm(training: Training, bench: Bench) -> str:
    """For a model in which bf16 is too noisy to compare gradients."""
    with overruled_guard() as guard:
        ours = run(_to_check(training, bench), ours=True)
    figures = f"folded{_paths_of(ours.steps[-1])}{guard}"
    assert guard.errors and not guard.problems, f"{guard.problems[:1]}; {figures}"
    return figures


def _plant_wrong_positions(trainer: Any, first_step: int) -> None:
    """A padded batch has these positions anyway, so only folded passes go wrong."""

    def along_the_row(forward: Callable[..., Any], states: torch.Tensor, position_ids: torch.Tensor) -> Any:
        if trainer.state.global_step >= first_step:
            position_ids = torch.arange(position_ids.shape[1], device=states.device).expand_as(position_ids)
        return forward(states, position_ids)

    for model in models_in(trainer):
        rotary = model.model.rotary_emb
        rotary.forward = partial(along_the_row, rotary.forward)


def step_times(training: Training, bench: Bench, *, folds: bool = True) -> str:
    """Train the same batches twice, and time the second round, so that neither side pays for compiling a kernel."""
    batches = CHECKED_STEPS if bench.is_tiny or training.trees else 4
    workload = bench.workload(training, batches=batches, steps=batches + (1 if bench.is_tiny else batches))
    stock = run(workload, ours=False)
    with _kernels_for(training), overruled_guard() as guard:
        ours = run(workload, ours=True)
        slow, fast = stock.seconds(batches), ours.seconds(batches)
        figures = [
            f"{slow * 1000:.0f} / {fast * 1000:.0f} ms = {slow / fast:.2f}x{' SLOWER' if fast > 1.03 * slow else ''}",
            f"{stock.peak_gib:.1f} / {ours.peak_gib:.1f} GiB",
            f"{stock.tokens(batches) / ours.tokens(batches):.2f}x fewer tokens{_paths_of(ours.steps[-1])}",
            f"first {stock.seconds(0, CHECKED_STEPS):.1f} / {ours.seconds(0, CHECKED_STEPS):.1f} s",
        ]
        # This shows whether the estimate of what pays was right.
        if folds and not all(step.attention_paths for step in ours.steps[batches:]):
            forced = run(replace(workload, our_settings=workload.our_settings | {"fold_batches": True}), ours=True)
            figures.append(f"with fold_batches=True {slow / forced.seconds(batches):.2f}x")
    assert all(math.isfinite(step.gradient_norm) for step in ours.steps), f"not finite: {ours.steps}"
    assert not guard.problems, f"{'; '.join(figures)}; but {guard.problems[0]}"
    return "; ".join(figures)
