"""A recorded run, or one of its steps, as JSON values."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from arrowfeed.core.errors import DataError
from arrowfeed.inspection.run_outliers import RunLosses
from arrowfeed.io.provenance import Origin, has_changed, read_rows

_VERSION = 1
_STEPS_SHOWN, _PERIODS, _POINTS = 10, 6, 120
_SPEAKERS = (("role", "content"), ("from", "value"))
_NOTES = {
    False: None,
    True: "The file has changed since the run, so this may not be the text that was trained on.",
    None: "Whether the file has changed since the run is not known.",
}


def summarize_run(losses: RunLosses, examples: int) -> dict[str, Any]:
    steps, outstanding = losses.steps, losses.outstanding_steps()
    step_losses, usual = losses.by_step(losses.losses), losses.by_step(losses.usual)
    broken = np.bincount(losses.step_of, losses.is_broken)
    highest = list(islice(losses.highest_examples(), examples))
    shown = dict.fromkeys(losses.run.origins[number] for number in losses.examples["origin"][highest].tolist())
    return {
        "version": _VERSION,
        "kind": losses.run.kind,
        "first_step": int(steps[0]),
        "last_step": int(steps[-1]),
        "steps_missing": int(steps[-1] - len(steps)),
        "examples": len(losses.examples),
        "losses_unknown": int(np.count_nonzero(~losses.examples["has_loss"])),
        "losses_not_finite": int(broken.sum()),
        "sources": [
            {"source": alias, "examples": int(count)}
            for alias, count in zip(losses.aliases, np.bincount(losses.sources), strict=True)
        ],
        "periods": _over_time(losses, _PERIODS),
        "curve": _over_time(losses, _POINTS),
        "steps_standing_out": len(outstanding),
        "steps": [
            {
                "step": int(steps[at]),
                "loss": "nan" if broken[at] else _mean(step_losses[at]),
                "usual_loss": _mean(usual[at]),
            }
            for at in outstanding[:_STEPS_SHOWN]
        ],
        "highest": [_example(losses, at) for at in highest],
        "files_changed": sorted({origin.file for origin in shown if origin and origin.file and has_changed(origin)}),
    }


def _over_time(losses: RunLosses, most: int) -> list[dict[str, Any]]:
    """Divide the steps into periods, and give each the mean loss of every source, in the order of `aliases`."""
    count, sources = min(most, len(losses.steps)), len(losses.aliases)
    period_of_steps = np.arange(len(losses.steps)) * count // len(losses.steps)
    means = losses.means(losses.losses, period_of_steps[losses.step_of] * sources + losses.sources, count * sources)
    periods = np.split(losses.steps, np.flatnonzero(np.diff(period_of_steps)) + 1)
    return [
        {"first_step": int(steps[0]), "last_step": int(steps[-1]), "losses": [_mean(mean) for mean in own]}
        for steps, own in zip(periods, means.reshape(count, sources), strict=True)
    ]


def _mean(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _example(losses: RunLosses, at: int) -> dict[str, Any]:
    """JSON has no number for a loss that is not finite, so that is given as text."""
    step, number, line, trained_tokens, loss, has_loss, weight = losses.examples[at].tolist()
    origin = losses.run.origins[number]
    if not math.isfinite(loss):
        loss = str(loss)
    return {
        "step": step,
        "source": losses.aliases[losses.sources[at]],
        "file": (origin and origin.file) or None,
        "unit": (origin and origin.unit) or None,
        "line": line if origin and origin.unit else None,
        "trained_tokens": trained_tokens,
        "loss": loss if has_loss else None,
        "usual_loss": _mean(losses.usual[at]),
        "weight": weight,
    }


def summarize_step(losses: RunLosses, step: int, examples: int | None) -> dict[str, Any]:
    """List the step's examples by loss, with the text that their files hold now."""
    rows = np.flatnonzero(losses.examples["step"] == step)
    if not len(rows):
        first, last = losses.steps[[0, -1]]
        raise DataError(
            f"Step {step} is not recorded. The record has {len(losses.steps)} steps, from {first} to {last}."
        )
    ranked = rows[np.lexsort((-losses.losses[rows], ~losses.is_finite[rows], ~losses.is_broken[rows]))]
    listed, by_origin = [], defaultdict(list)
    for at in ranked[:examples]:
        listed.append(_example(losses, at) | {"text": None, "note": None})
        by_origin[losses.run.origins[losses.examples["origin"][at]]].append(listed[-1])
    for origin, own in by_origin.items():
        if origin is not None and origin.file and origin.unit:
            _add_texts(origin, own)
    loss = losses.by_step(losses.losses)[losses.step_of[rows[0]]]
    return {
        "version": _VERSION,
        "kind": losses.run.kind,
        "step": step,
        "loss": "nan" if losses.is_broken[rows].any() else _mean(loss),
        "has_weights": bool((losses.examples["weight"][rows] != 1).any()),
        "examples": len(rows),
        "highest": listed,
    }


def _add_texts(origin: Origin, examples: list[dict[str, Any]]) -> None:
    rows: list[Any]
    try:
        note = _NOTES[has_changed(origin)]
        rows = read_rows(origin, [example["line"] for example in examples])
    except Exception as error:  # Each kind of URL fails with errors of its own.
        note, rows = f"The file is gone, or cannot be read: {error}", [None] * len(examples)
    for example, row in zip(examples, rows, strict=True):
        example.update(note=note, text=None if row is None else list(_fields_of(row, "")))


def _fields_of(value: Any, name: str) -> Iterator[dict[str, str]]:
    """Yield the filled values of a raw row. A message is named after its role."""
    if isinstance(value, dict):
        for role, content in _SPEAKERS:
            if isinstance(value.get(role), str):
                speaker = value[role] if name in ("messages", "conversations") else f"{name}.{value[role]}"
                yield from _fields_of(value.get(content), speaker)
                name, value = speaker, {key: item for key, item in value.items() if key not in (role, content)}
                break
        for key, item in value.items():
            yield from _fields_of(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from _fields_of(item, name)
    elif isinstance(value, bytes):
        yield {"name": name, "text": f"{len(value):,} bytes"}
    elif value not in (None, "", []):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        yield {"name": name, "text": text}
