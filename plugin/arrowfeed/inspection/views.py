"""A summary as text for a terminal, or as one self-contained web page without scripts."""

import math
from collections.abc import Iterator
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import Environment, StrictUndefined

from arrowfeed.core.errors import printable
from arrowfeed.engine.report import Report
from arrowfeed.inspection.drawing import DrawnRun, drawn_runs, tree_headline
from arrowfeed.inspection.summary import Summary, shortened

_BAR_WIDTH = 40
# Without --full, a tree shows this many of its first and last runs, the text of fewer, and this many lines of each.
_FIRST_RUNS, _LAST_RUNS, _RUNS_WITH_TEXT, _LINES_OF_A_RUN = 14, 6, 4, 24
_TRAINED, _CONTEXT, _BOLD, _RESET = "\x1b[32m", "\x1b[2m", "\x1b[1m", "\x1b[0m"


def as_text(summary: Summary, *, colour: bool, piece_limit: int | None) -> str:
    sections = [
        _shares(summary),
        _removed(summary),
        _histogram(summary),
        _tree_sizes(summary),
        _limits(summary),
        _folding(summary),
        _samples(summary, colour, piece_limit),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _shares(summary: Summary) -> Iterator[str]:
    if len(sources := summary["report"]["sources"]) > 1:
        yield f"Share of {summary['report']['share_of'].replace('_', ' ')}"
        for alias, source in sources.items():
            bar = "█" * math.ceil(source["share_got"] * _BAR_WIDTH)
            yield f"  {alias:<{max(map(len, sources))}} {source['share_got']:>7.1%} {bar}"


def _removed(summary: Summary) -> Iterator[str]:
    yield from ["The first removed rows. --removed FILE lists all."] * bool(summary["removed"])
    for row in summary["removed"]:
        yield printable("  {row}: {reason}, see {matched}".format(**row))


def _histogram(summary: Summary) -> Iterator[str]:
    lengths = summary["lengths"]
    figures = "median {median:,}, 95th percentile {p95:,}, longest {longest:,}".format(**lengths)
    yield f"Tokens per {'branch' if summary['trees'] else 'example'}: {figures}"
    most = max(bin["examples"] for bin in lengths["histogram"])
    for bin in lengths["histogram"]:
        bar = "█" * -(-bin["examples"] * _BAR_WIDTH // most)
        yield f"  {bin['from']:>7,} to {bin['to']:<7,} {bin['examples']:>9,} {bar}"


def _tree_sizes(summary: Summary) -> Iterator[str]:
    if trees := summary["trees"]:
        yield "Tokens per tree: median {median:,}, 95th percentile {p95:,}, largest {largest:,}".format(**trees)
    if trees and summary["limits"]:
        yield "max_length cuts a longer branch. A larger tree becomes several rows, which repeat its start."


def _limits(summary: Summary) -> Iterator[str]:
    if not summary["limits"]:
        return
    unit = "branches" if summary["trees"] else "examples"
    of_trees = "  tokens as trees" if "tree_tokens" in summary["limits"][0] else ""
    of_trained = "  trained tokens lost" if "share_trained_lost" in summary["limits"][0] else ""
    yield f"max_length  {unit} cut   tokens cut   share  {unit} dropped{of_trained}{of_trees}"
    for limit in summary["limits"]:
        line = "{max_length:>10,}  {examples_cut:>12,}  {tokens_lost:>11,}  {share_lost:>6.1%}".format(**limit)
        line += f"  {limit['examples_dropped']:>16,}"
        line += f"  {limit['share_trained_lost']:>19.1%}" if of_trained else ""
        line += f"  {limit['tree_tokens']:>15,}" if of_trees else ""
        yield line + ("  (your setting)" if limit["max_length"] == summary["max_length"] else "")


def _folding(summary: Summary) -> Iterator[str]:
    if folding := summary["folding"]:
        size, share, budget = folding["batch_size"], folding["computed_token_share"], folding.get("max_batch_tokens")
        passes = f" and passes of up to {budget:,} tokens" if budget else ""
        yield f"In batches of {size}{passes}, folding computes {share:.0%} of the padded tokens."


def _samples(summary: Summary, colour: bool, piece_limit: int | None) -> Iterator[str]:
    yield "Lines marked `train` are learned; the others are context. ⟨ ⟩ holds a special token, and ↵ is a newline."
    if summary["report"]["weighted"]:
        yield "A mark such as `x0.5` stands for `train` with that weight."
    for sample in summary["samples"]:
        yield ""
        source = f" of {sample['source']}" if "source" in sample else ""
        yield ", ".join(filter(None, [f"Row {sample['row']}{source}", sample["title"], f"{sample['tokens']:,} tokens"]))
        if "tree" in sample:
            runs = drawn_runs(sample)
            yield tree_headline(sample)
            yield from _outline(runs, colour, is_whole=piece_limit is None)
            yield from _texts_of_runs(runs, colour, piece_limit)
        else:
            yield from _lines_of_text(sample["pieces"], colour, piece_limit)


def _outline(runs: list[DrawnRun], colour: bool, *, is_whole: bool) -> Iterator[str]:
    hidden = [] if is_whole or len(runs) <= 1.5 * (_FIRST_RUNS + _LAST_RUNS) else runs[_FIRST_RUNS:-_LAST_RUNS]
    width = max(len(drawn.lines) + len(drawn.name) for drawn in runs)

    def line(drawn: DrawnRun) -> str:
        tokens, trained, excerpt = drawn.run["tokens"], drawn.run["trained"], printable(drawn.excerpt)
        if colour:
            excerpt = f"{_TRAINED if trained else _CONTEXT}{excerpt}{_RESET}"
        return f"  {tokens:>7,}  {trained:>7,}  {drawn.lines} {drawn.name:<{width - len(drawn.lines)}}  {excerpt}"

    yield "   tokens  trained"
    if not hidden:
        yield from map(line, runs)
        return
    tokens, trained = (sum(drawn.run[name] for drawn in hidden) for name in ("tokens", "trained"))
    branches = sum(drawn.branch is not None for drawn in hidden)
    yield from map(line, runs[:_FIRST_RUNS])
    yield f"  {tokens:>7,}  {trained:>7,}  ┆ {branches:,} more branches, and what they share"
    yield from map(line, runs[-_LAST_RUNS:])


def _texts_of_runs(runs: list[DrawnRun], colour: bool, piece_limit: int | None) -> Iterator[str]:
    shown = runs if piece_limit is None or len(runs) <= _RUNS_WITH_TEXT + 1 else runs[:_RUNS_WITH_TEXT]
    yield ""
    for drawn in shown:
        yield f"        {drawn.lines[-1]} {drawn.name}, from position {drawn.run['position']:,}"
        lines = list(_lines_of_text(drawn.pieces, colour, piece_limit))
        if piece_limit is not None and len(lines) > 1.25 * _LINES_OF_A_RUN:
            kept = _LINES_OF_A_RUN // 2
            lines[kept:-kept] = [f"        ┆ {len(lines) - 2 * kept:,} more lines"]
        yield from lines
    if len(shown) < len(runs):
        yield "        ┆ --full and --html show the rest of this tree."


def _lines_of_text(pieces: list[dict[str, Any]], colour: bool, piece_limit: int | None) -> Iterator[str]:
    for (trained, weight), alike in groupby(pieces, lambda piece: (piece["trained"], piece.get("weight"))):
        mark = f"x{weight:.3g}" if weight else "train" * trained
        style = (_TRAINED if trained else _CONTEXT) if colour else ""
        text = "".join(_piece(piece, style, piece_limit) for piece in alike)
        for line in text.removesuffix("\n").split("\n"):
            yield f"  {mark:>5} │ {style}{line}{_RESET if colour else ''}"


def _piece(piece: dict[str, Any], style: str, limit: int | None) -> str:
    if image := piece.get("image"):
        return f"⟨{image['tokens']:,} image tokens: {printable(image['name'])}⟩"
    if piece["special"]:
        token = f"⟨{printable(piece['text'].strip(' '))}⟩"
        return f"{_BOLD}{token}{_RESET}{style}" if style else token
    start, left_out, end = shortened(piece["text"], limit)
    gap = f"\n… {left_out:,} more characters …\n" if left_out else ""
    return gap.join(printable(part, keep="\n").replace("\n", "↵\n") for part in (start, end))


def as_page(summary: Summary, report: Report, *, title: str, piece_limit: int | None) -> str:
    lines = {label: values for label, values in report.lines().items() if label != "sources"}
    own = {"title": title, "report_lines": lines, "sources": report.sources}
    return filled_page("page.jinja", piece_limit, **summary | own)


def filled_page(template_name: str, piece_limit: int | None, /, **values: Any) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number="{:,}".format,
        percent="{:.1%}".format,
        visible=lambda text: printable(text, keep="\n\t").replace("\n", "↵\n"),
        shortened=lambda text: shortened(text, piece_limit),
        drawn_runs=drawn_runs,
        tree_headline=tree_headline,
    )
    folder = files("arrowfeed.inspection")
    template = environment.from_string(folder.joinpath(template_name).read_text(encoding="utf-8"))
    return template.render(values, style=folder.joinpath("page.css").read_text(encoding="utf-8"))
