"""What arrowfeed's guard finds during a case."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from arrowfeed.training.folding import folding
from arrowfeed.training.folding.side_by_side import FINAL_STATES, GRADIENTS, SideBySide


@dataclass
class GuardFindings:
    problems: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __str__(self) -> str:
        if not self.errors:
            return ""
        in_a_layer = max(error for name, error in self.errors.items() if name not in (GRADIENTS, FINAL_STATES))
        gradients, at_the_end = (self.errors.get(name, 0) for name in (GRADIENTS, FINAL_STATES))
        return f"; layer {in_a_layer:.1%}, gradient {gradients:.1%}, end {at_the_end:.1%}"


@contextmanager
def overruled_guard() -> Iterator[GuardFindings]:
    """Keep the guard's verdicts, and fold all the same. One false alarm would otherwise hide every other result."""
    findings = GuardFindings()
    problem_with: Callable[..., str | None] = folding.problem_with
    compare = SideBySide.run

    def no_problem(*args: Any, **kwargs: Any) -> None:
        if problem := problem_with(*args, **kwargs):
            findings.problems.append(problem)

    def compare_and_keep(compared: SideBySide, *args: Any) -> None:
        compare(compared, *args)
        for name, error in compared.errors.items():
            findings.errors[name] = max(findings.errors[name], error)

    with (
        patch.object(folding, "problem_with", no_problem),
        patch.object(SideBySide, "run", compare_and_keep),
        failing_if_folding_stops(),
    ):
        yield findings


@contextmanager
def failing_if_folding_stops() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Batches are not folded")
        yield
