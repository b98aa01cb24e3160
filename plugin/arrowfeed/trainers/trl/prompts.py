"""Prepared prompts as the trainers that generate take them, which hand every column on to the reward functions."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from datasets import Dataset

from arrowfeed.engine.report import FAST
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.prompts import check_reward_arguments
from arrowfeed.route.prepare import PreparedRequest
from arrowfeed.route.request import DataSplit, Request, SplitResult

_MOST_STREAM_ROWS = 10_000


def as_trl_takes_them(prepared: PreparedRequest, request: Request, rewards: Any) -> PreparedRequest:
    train = prepared.train
    columns: list[str] = []
    if train is not None and request.train is not None and train.report.path == FAST:
        train = _without_ids(train, request.train)
        if isinstance(train.dataset, Dataset):
            check_reward_arguments(rewards, train.dataset.column_names)
            columns = train.dataset.column_names if len(train.report.sources) > 1 else []
    evaluation = dict(prepared.evaluation)
    for key, rows in prepared.evaluation.items():
        if rows.report.path != FAST:
            continue
        split = request.evaluation.get(key)
        rows = _with_columns(_without_ids(rows, split or request.train), columns)
        # As in TRL, an evaluation set that needs no change stays the user's own object.
        is_as_given = split is not None and split.is_plain and not split.settings.columns
        if split is not None and is_as_given and _has_same_prompts(split.sources[0].dataset, rows.dataset):
            rows = replace(rows, dataset=split.sources[0].dataset)
        evaluation[key] = rows
    return replace(prepared, train=train, evaluation=evaluation)


def _without_ids(rows: SplitResult, given: DataSplit | None) -> SplitResult:
    """The ids served only the report, unless they are the user's own column."""
    sources = given.sources if given else ()
    if any("prompt_ids" in head_of(source.dataset, rows.name).column_names for source in sources):
        return rows
    return replace(rows, dataset=rows.dataset.remove_columns(["prompt_ids"]))


def _with_columns(rows: SplitResult, columns: list[str]) -> SplitResult:
    """Reward functions get each column of a mixture, also for the held-out rows of a source that lacks it."""
    dataset = rows.dataset
    for column in columns:
        if isinstance(dataset, Dataset) and column not in dataset.features:
            dataset = dataset.add_column(column, [None] * len(dataset))
    return replace(rows, dataset=dataset)


def _has_same_prompts(given: Any, prepared: Any) -> bool:
    """Return whether preparing has changed no row. A stream is read to find out, and a long one counts as changed."""
    is_stream = not isinstance(given, Dataset)
    if not is_stream:
        if len(given) != len(prepared) or set(given.column_names) != set(prepared.column_names):
            return False
        given, prepared = given.select_columns("prompt"), prepared.select_columns("prompt")
    for number, (row, ours) in enumerate(zip_longest(given.with_format(None), prepared.with_format(None))):
        if row is None or ours is None or row.keys() != ours.keys() or row["prompt"] != ours["prompt"]:
            return False
        if is_stream and number >= _MOST_STREAM_ROWS:
            return False
    return True
