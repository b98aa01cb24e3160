"""`arrowfeed inspect`."""

import json
import os
import sys
import warnings
from typing import Any

from arrowfeed.cli.inspect_run import inspect_run
from arrowfeed.cli.training import help_if_asked, take_flag, usage
from arrowfeed.core.errors import printable, warn

_ABOUT = """\
Show what a training recipe will learn: the report, the lengths, and sample rows with the trained tokens marked.
A conversation that is trained as a tree is drawn. It takes the recipe's own flags and YAML, and loads no weights.

  --format KIND  sft (the default), dpo, kto, reward, grpo, rloo, distill or draft
  --samples N    how many rows to show (default 3), or of each source of a mixture (default 1)
  --full         show long passages and large trees whole
  --json         print JSON instead, for scripts
  --html FILE    also write one self-contained page
  --removed FILE also write, as JSON Lines, each row that dedup or decontaminate removed and what it matched

With --run DIR and no recipe, it shows what a run has trained on: the loss of each source over time, the steps that
stand out, and the examples with the highest loss. DIR is the run's output_dir.

  --step N       list the examples of that step by loss, with file, line and text
  --samples N    how many examples to list (default 10, or all of a step). --full, --json and --html work too"""
_EXAMPLE = "arrowfeed inspect --config recipes/sft/lora.yaml --html inspect.html"
_PIECE_CHARACTERS = 400


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("inspect", _ABOUT, _EXAMPLE))
    page_file, argv = take_flag(argv, "--html")
    samples, argv = take_flag(argv, "--samples")
    if samples is not None and not samples.isdecimal():
        raise ValueError(f"--samples is {samples!r}, but must be a whole number.")
    limit = None if "--full" in argv else _PIECE_CHARACTERS
    run, argv = take_flag(argv, "--run")
    if run is not None:
        inspect_run(run, argv, None if samples is None else int(samples), page_file, limit)
        return
    if take_flag(argv, "--step")[0] is not None:
        raise ValueError("--step needs --run, with the output_dir of the run.")
    removed_file, argv = take_flag(argv, "--removed")
    from arrowfeed.chat.compat import image_token_of, tokenizer_of
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.cli.splits import first_rows_if_streamed
    from arrowfeed.inspection.summary import summarize
    from arrowfeed.inspection.views import as_page, as_text
    from arrowfeed.io.files import local_path
    from arrowfeed.route.kinds import KINDS
    from arrowfeed.settings.options import NO_MIXING

    page = None if page_file is None else local_path(page_file, "--html")
    removed = None if removed_file is None else local_path(removed_file, "--removed")
    flags = [flag for flag in argv if flag not in ("--json", "--full")]
    recipe = read_recipe(flags, "inspect", [name for name in KINDS if name != "mlm"])
    train, test = recipe.datasets()
    train = first_rows_if_streamed(train)
    test = test if recipe.args.dedup != "off" else None  # It then decides which training rows are left.
    quiet = {"print_report": False} | ({"total_tokens": None} if recipe.data.is_streamed else {})
    prepared = _as_trained(recipe, train, test, quiet)
    unpacked = quiet | {"packing": False, "shuffle_dataset": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The first preparation gave them.
        # Uncut plain rows of long conversations can be far larger than the data. Trees give the same lengths.
        is_split = recipe.kind.name == "sft" and (prepared.report.tree_rows or prepared.report.rows_added)
        compact = {"tree_rows": "auto", "tree_obstacle": None} if is_split else {}
        whole = recipe.prepare(train, test, max_length=None, max_images=None, **unpacked | compact)
        if is_split:
            unpacked["tree_obstacle"] = prepared.report.tree_obstacle
        split, alone = recipe.training_split(train), {}
        for source in split.sources if len(split.sources) > 1 else ():
            alone[source.alias] = recipe.prepare(split.alone(source), **unpacked | NO_MIXING).dataset
    report = prepared.report
    summary = summarize(
        prepared.dataset,
        whole.dataset,
        report,
        tokenizer_of(prepared.processing_class),
        max_length=getattr(prepared.args, "max_length", None),
        cutting=_cutting(recipe, train, prepared),
        samples=int(samples or (1 if alone else 3)),
        sources=alone,
        image_token=image_token_of(prepared.processing_class) if report.images else None,
    )
    summary["folding"] = recipe.predict_folding(prepared)
    if "--json" in argv:
        print(json.dumps(summary, indent=2))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(report, as_text(summary, colour=colour, piece_limit=limit), sep="\n\n")
    if page is not None:
        title = f"{recipe.data.dataset_name or 'a mixture'}, tokenized for {recipe.model.model_name_or_path}"
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(as_page(summary, report, title=title, piece_limit=limit), encoding="utf-8")
        print(f"Wrote {printable(str(page_file))}", file=sys.stderr)
    if removed is not None:
        removed.parent.mkdir(parents=True, exist_ok=True)
        with removed.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row._asdict()) + "\n" for row in report.removed)
        print(f"Wrote {printable(str(removed_file))}", file=sys.stderr)


def _as_trained(recipe: Any, train: Any, test: Any, settings: dict[str, Any]) -> Any:
    """Prepare as the trainer would. The model's code is slow to import, so it is asked only if there are trees."""
    from arrowfeed.io.prepared import prepared_splits
    from arrowfeed.settings.options import read_setting

    if recipe.kind.name != "sft":
        return recipe.prepare(train, test, **settings)
    prepared = recipe.prepare(train, test, tree_obstacle=None, **settings)
    if not prepared.report.tree_rows or recipe.tree_obstacle is None:
        return prepared
    if prepared_splits(train) or read_setting(recipe.args, "tree_rows", "auto") is True:
        warn(f"The trainer would refuse these trees: {recipe.tree_obstacle}. Prepare the data with tree_rows=False.")
        return prepared
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The first preparation gave them.
        return recipe.prepare(train, test, tree_obstacle=recipe.tree_obstacle, **settings)


def _cutting(recipe: Any, train: Any, prepared: Any) -> Any:
    """Return what becomes of a long example, or None if no other `max_length` would lose more or less."""
    from arrowfeed.inspection.limits import Cutting
    from arrowfeed.io.prepared import prepared_splits
    from arrowfeed.settings.options import read_setting

    args = prepared.args
    # Prompts are not cut, and the examples of a prepared folder have been cut already.
    if recipe.kind.generates or prepared_splits(train):
        return None
    if recipe.kind.name == "draft":
        return Cutting(keeps_end=prepared.processing_class.truncation_side == "left")
    packs = getattr(args, "packing", False)
    # What conversations share with each other depends on which of them meet in a row.
    divides = prepared.report.tree_rows and not (packs and read_setting(args, "tree_rows", "auto") is True)
    if recipe.kind.name == "reward" or read_setting(args, "on_too_long", "truncate") != "truncate":
        return Cutting(drops=True, divides_trees=divides)
    if packs:  # Only "bfd" cuts, and it keeps the start.
        return Cutting(divides_trees=divides) if args.packing_strategy == "bfd" else None
    if getattr(args, "truncation_mode", None) == "keep_end":
        return Cutting(keeps_end=True)
    return Cutting(divides_trees=divides)
