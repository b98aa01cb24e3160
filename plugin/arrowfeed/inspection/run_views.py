"""The summary of a run or a step, as text for a terminal or as one self-contained web page without scripts."""

import math
from collections.abc import Iterator
from typing import Any

from arrowfeed.core.errors import printable
from arrowfeed.inspection.summary import Summary, shortened
from arrowfeed.inspection.views import filled_page

_NO_SOURCE = "(unknown)"


def _loss(value: float | str | None) -> str:
    return f"{value:.3f}" if isinstance(value, float) else value or "-"


def _place(example: dict[str, Any]) -> str:
    if example["line"] is None:
        return example["file"] or "an unknown place"
    return ", ".join(filter(None, [example["file"], f"{example['unit']} {example['line']}"]))


def _steps(period: dict[str, Any]) -> str:
    first, last = period["first_step"], period["last_step"]
    return str(first) if first == last else f"{first}-{last}"


def _headline(summary: Summary) -> str:
    if "step" in summary:
        shown, loss = len(summary["highest"]), _loss(summary["loss"])
        count = f"{summary['examples']:,} example{'s' * (summary['examples'] != 1)}"
        kind = "an unweighted loss" if summary["has_weights"] else "a loss"
        which = f" The list has the first {shown:,}." if shown < summary["examples"] else ""
        return f"Step {summary['step']} has {count}, and {kind} of {loss}.{which}"
    sentences = ["Steps {first_step} to {last_step} have {examples:,} examples."]
    if summary["steps_missing"]:
        sentences.append("{steps_missing:,} earlier steps are not recorded here.")
    if summary["losses_unknown"]:
        sentences.append("The loss of {losses_unknown:,} examples is not known.")
    if summary["losses_not_finite"]:
        sentences.append("The loss of {losses_not_finite:,} examples is not finite, and is left out of the means.")
    changed = (f"{file} has changed since the run, so its rows may have moved." for file in summary["files_changed"])
    return " ".join([" ".join(sentences).format(**summary), *changed])


def _tables(summary: Summary) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield each table of a run's summary with its title. Its first row has the headings."""
    periods = summary["periods"]
    sources = [["source", "examples", *map(_steps, periods)]]
    for at, source in enumerate(summary["sources"]):
        losses = (_loss(period["losses"][at]) for period in periods)
        sources.append([source["source"] or _NO_SOURCE, f"{source['examples']:,}", *losses])
    yield "Loss of each source, by steps", sources

    steps = [[str(step["step"]), _loss(step["loss"]), _loss(step["usual_loss"])] for step in summary["steps"]]
    if steps:
        count = summary["steps_standing_out"]
        which = f": the first {len(steps)} of {count:,}" if count > len(steps) else ""
        yield f"Steps that stand out{which}", [["step", "loss", "usual"], *steps]
    else:
        yield "No step stands out.", []

    examples = [["step", "loss", "usual", "trained tokens", "source", "place"]]
    for example in summary["highest"]:
        figures = [_loss(example["loss"]), _loss(example["usual_loss"]), f"{example['trained_tokens']:,}"]
        examples.append([str(example["step"]), *figures, example["source"] or _NO_SOURCE, _place(example)])
    if summary["highest"]:
        yield "Examples with the highest loss, for their source and time. --step N shows their text.", examples


def _heading(example: dict[str, Any]) -> str:
    figures = f"Loss {_loss(example['loss'])}, {example['trained_tokens']:,} trained tokens"
    if example["weight"] != 1:
        figures += f" of weight {example['weight']:.3g}"
    return f"{figures}, {example['source'] or _NO_SOURCE}: {_place(example)}"


def run_as_text(summary: Summary, piece_limit: int | None) -> str:
    sections = [[_headline(summary)]]
    if "step" in summary:
        sections += [list(_lines_of(example, piece_limit)) for example in summary["highest"]]
    else:
        sections += [[title, *_aligned(rows)] for title, rows in _tables(summary)]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, rows[0], strict=True)
        padded = (
            cell.ljust(width) if name in ("source", "place") else cell.rjust(width) for cell, width, name in cells
        )
        yield "  " + "  ".join(padded).rstrip()


def _lines_of(example: dict[str, Any], piece_limit: int | None) -> Iterator[str]:
    yield _heading(example)
    if example["note"]:
        yield f"  {example['note']}"
    for line in _text_of(example, piece_limit).split("\n") if example["text"] else ():
        yield f"  │ {line}"


def _text_of(example: dict[str, Any], piece_limit: int | None) -> str:
    """A long conversation of short messages is shortened too."""
    text = "\n".join(f"{field['name']}: {_short(field['text'], piece_limit)}" for field in example["text"] or ())
    return _short(text, piece_limit and 5 * piece_limit)


def _short(text: str, limit: int | None) -> str:
    start, left_out, end = shortened(text, limit)
    return f"{start} … {left_out:,} more characters … {end}" if left_out else start


def run_as_page(summary: Summary, *, title: str, piece_limit: int | None) -> str:
    is_step = "step" in summary
    examples = [(_heading(each), each["note"], _text_of(each, piece_limit)) for each in summary["highest"] if is_step]
    return filled_page(
        "run_page.jinja",
        piece_limit,
        title=title,
        headline=_headline(summary),
        chart=None if is_step else _chart(summary),
        tables=[] if is_step else list(_tables(summary)),
        examples=examples,
    )


def _chart(summary: Summary) -> dict[str, Any]:
    """Return the curves and the steps that stand out. Both coordinates are percentages, from the top left."""
    first, last = summary["first_step"], summary["last_step"]
    marked = [step["loss"] for step in summary["steps"] if isinstance(step["loss"], float)]
    losses = [0.0, *marked, *(loss for point in summary["curve"] for loss in point["losses"] if loss is not None)]
    low, high = min(losses), max(losses) or 1.0
    unit = 4 * 10 ** math.floor(math.log10(high / 4))  # The four intervals of the axis then end at round numbers.
    high = unit * math.ceil(high / unit)

    def at(step: float, loss: float) -> tuple[float, float]:
        return round(100 * (step - first) / max(1, last - first), 2), round(100 * (high - loss) / (high - low), 2)

    curves = []
    for number, source in enumerate(summary["sources"]):
        points = [
            at((point["first_step"] + point["last_step"]) / 2, point["losses"][number])
            for point in summary["curve"]
            if point["losses"][number] is not None
        ]
        # The golden angle keeps the hues of any number of sources apart.
        curves.append({"name": source["source"] or _NO_SOURCE, "hue": (215 + 137 * number) % 360, "points": points})
    marks = []
    for step in summary["steps"]:
        loss = step["loss"] if isinstance(step["loss"], float) else high  # One that is not finite is marked at the top.
        marks.append((step["step"], *at(step["step"], loss)))
    ticks = [(f"{high - (high - low) * share / 100:.3g}", share) for share in range(0, 101, 25)]
    return {"curves": curves, "marks": marks, "ticks": ticks, "first": first, "last": last}
