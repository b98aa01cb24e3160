"""The layout of a sample's tree, with one line for each run, which the terminal and the page both show.

Of the runs that follow a fork, the one with the most branches goes on straight down, and the others step aside. A
conversation of any length is thus one trunk with its turns beside it, and no tree is deeper than log2 of its branches.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

_EXCERPT_CHARACTERS = 56


@dataclass(frozen=True)
class DrawnRun:
    run: dict[str, Any]
    pieces: list[dict[str, Any]]
    lines: str
    """What joins it to its parent, and its own mark."""
    branch: int | None
    """The branch that ends with it, counted from 1 in the order of the drawing."""

    @property
    def name(self) -> str:
        if self.branch is None:
            return f"shared by {self.run['branches']}"
        others = self.run["branches"] - 1
        return f"branch {self.branch} and {others} more" if others else f"branch {self.branch}"

    @property
    def excerpt(self) -> str:
        """Return the start of a branch's answer, or of the last message of a shared run, which is its question."""
        passages = [piece for piece in self.pieces if len(piece["text"].split(maxsplit=1)) > 1] or self.pieces
        answers = [piece for piece in passages if piece["trained"]] or passages
        chosen = answers[0] if self.run["branches"] == 1 else passages[-1]
        text = " ".join(chosen["text"].split())
        return text if len(text) <= _EXCERPT_CHARACTERS else text[: _EXCERPT_CHARACTERS - 1] + "…"


def drawn_runs(sample: dict[str, Any]) -> list[DrawnRun]:
    runs, children, branches = sample["tree"]["runs"], defaultdict(list), count(1)
    for number, run in enumerate(runs):
        children[run["parent"]].append(number)

    def draw(number: int, joint: str, margin: str) -> Iterator[DrawnRun]:
        while True:
            run, lines = runs[number], joint + ("●" if children[number] else "○")
            branch = None if run["ends_branch"] is None else next(branches)
            yield DrawnRun(run, sample["pieces"][slice(*run["pieces"])], lines, branch)
            if not children[number]:
                return
            trunk = max(reversed(children[number]), key=lambda child: runs[child]["branches"])
            for child in children[number]:
                if child != trunk:
                    yield from draw(child, margin + "├─", margin + "│ ")
            number, joint = trunk, margin if children[trunk] else margin + "└─"

    return list(draw(0, "", ""))


def tree_headline(sample: dict[str, Any]) -> str:
    tree = sample["tree"]
    saving = tree["tokens_as_plain_rows"] / sample["tokens"]
    return (
        f"A tree of {tree['branches']:,} branches, with {tree['trained']:,} trained tokens. "
        f"As plain rows it would be {tree['tokens_as_plain_rows']:,} tokens, {saving:.1f} times as many."
    )
