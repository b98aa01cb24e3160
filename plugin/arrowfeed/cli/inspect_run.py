"""`arrowfeed inspect --run`."""

import json
import sys

from arrowfeed.cli.training import take_flag
from arrowfeed.core.errors import printable

_EXAMPLES_OF_A_RUN = 10


def inspect_run(run: str, argv: list[str], samples: int | None, page_file: str | None, piece_limit: int | None) -> None:
    step, argv = take_flag(argv, "--step")
    if step is not None and not step.isdecimal():
        raise ValueError(f"--step is {step!r}, but must be a whole number.")
    if others := [flag for flag in argv if flag not in ("--json", "--full")]:
        raise ValueError(f"--run takes only --step, --samples, --full, --json and --html, and not {others[0]}.")
    from arrowfeed.inspection.run_files import read_run
    from arrowfeed.inspection.run_outliers import RunLosses
    from arrowfeed.inspection.run_summary import summarize_run, summarize_step
    from arrowfeed.inspection.run_views import run_as_page, run_as_text
    from arrowfeed.io.files import as_path, local_path

    page = None if page_file is None else local_path(page_file, "--html")
    losses = RunLosses(read_run(as_path(run)))
    if step is None:
        summary = summarize_run(losses, _EXAMPLES_OF_A_RUN if samples is None else samples)
    else:
        summary = summarize_step(losses, int(step), samples)
    print(json.dumps(summary, indent=2) if "--json" in argv else run_as_text(summary, piece_limit))
    if page is not None:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(run_as_page(summary, title=run, piece_limit=piece_limit), encoding="utf-8")
        print(f"Wrote {printable(str(page_file))}", file=sys.stderr)
