"""Whether a split's rows are trees. All of its rows have one form, which follows from its data and its settings."""

from collections.abc import Callable
from dataclasses import replace

from arrowfeed.engine.report import Report
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.tasks.sft import SFTJob


def in_final_form(plan: SplitPlan, report: Report, has_splits: Callable[[], bool]) -> SplitPlan:
    """Return the plan with jobs that make trees, if it is to have them. Otherwise the report gets the reason."""
    if not isinstance(plan.parts[0].job, SFTJob):
        return plan
    report.tree_obstacle = plan.tree_obstacle
    if plan.tree_obstacle is not None or plan.tree_rows is False:
        return plan
    if plan.tree_rows == "auto" and not has_splits():
        return plan
    report.tree_rows, parts = True, []
    for part in plan.parts:
        assert isinstance(part.job, SFTJob)
        lengths = replace(part.job.lengths, tree_rows=plan.tree_rows)
        parts.append(replace(part, job=part.job.with_lengths(lengths)))
    return replace(plan, parts=parts)
