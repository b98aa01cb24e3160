"""`arrowfeed compare`."""

import tempfile
import warnings
from dataclasses import replace
from itertools import chain
from typing import Any

from arrowfeed.cli.training import help_if_asked, usage
from arrowfeed.core.errors import DataError, printable

_ABOUT = """\
Prepare your training data with stock TRL and with arrowfeed, each from an empty cache, and print both times and every
difference. Loads no weights.
Rows that TRL cannot read, or misreads, are also given to it as arrowfeed has cleaned them.
Exits with 1 if there is a difference. Each source of a mixture is compared whole.

  --format KIND         sft (the default), dpo, kto or reward
  --dataset_num_proc N  the processes that stock TRL may use"""
_EXAMPLE = """\
arrowfeed compare --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
  --dataset_name examples/data/chat.jsonl --assistant_only_loss"""
_IMAGE_ROWS = 100
_AS_CLEANED = {"dataset_columns": None, "as_chat": False, "on_bad_row": "error", "keep_columns": None}


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("compare", _ABOUT, _EXAMPLE))

    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.cli.splits import first_rows_if_streamed
    from arrowfeed.route.kinds import KINDS

    recipe = read_recipe(argv, "compare", [name for name, kind in KINDS.items() if kind.is_trls])
    if recipe.kind.generates:
        raise ValueError(
            f"TRL prepares nothing for {recipe.kind.title}, so there is nothing to compare. "
            "`arrowfeed inspect` shows the prompts."
        )
    split, differs = recipe.training_split(first_rows_if_streamed(recipe.datasets()[0])), False
    for source in split.sources:
        if len(split.sources) > 1:
            print(f"\nThe source {source.alias}")
        alone = split.alone(source)
        differs |= _differs(
            recipe, replace(alone, sources=(replace(alone.sources[0], loss_weight=source.loss_weight),))
        )
    if len(split.sources) > 1:
        print("\nA source differs, as shown above." if differs else "\nNo source differs.")
    if differs:
        raise SystemExit(1)


def _differs(recipe: Any, train: Any) -> bool:
    from arrowfeed.core.names import IMAGE_REFS
    from arrowfeed.io.compat import without_dataset_caching
    from arrowfeed.settings.options import NO_MIXING

    packing = recipe.args.packing_strategy if getattr(recipe.args, "packing", False) else None
    # Wrapped rows are compared as one run of tokens, which shuffling them would break up.
    settings = {"print_report": False, **NO_MIXING} | ({"shuffle_dataset": False} if packing == "wrapped" else {})
    is_sft = recipe.kind.name == "sft"
    as_trained, plain = ({"tree_obstacle": recipe.tree_obstacle}, {"tree_rows": False}) if is_sft else ({}, {})
    with tempfile.TemporaryDirectory() as cache, without_dataset_caching():
        own = settings | {"fast_prepare": True, "prepare_cache_dir": cache}
        ours = recipe.prepare(train, **own, **as_trained)
        print(ours.report, end="\n\n")
        if IMAGE_REFS in ours.dataset.column_names:
            return _differs_from_the_collator(recipe, train, ours.processing_class)
        is_reshaped = is_sft and (ours.report.tree_rows or ours.report.rows_added)
        unsplit = _unsplit(recipe, train, own) if is_reshaped else ours
        stock = _by_stock_trl(recipe, train, settings | plain, "this data")
        if stock is not None and not _print_outcome(stock, ours, unsplit, packing):
            return False
        if (cleaned := _cleaned(recipe, train, ours.processing_class, was_read=stock is not None)) is None:
            return True
        print("\nStock TRL is now given the rows as arrowfeed has cleaned them. Its time leaves the cleaning out.")
        again = _by_stock_trl(recipe, cleaned, settings | plain | _AS_CLEANED, "the cleaned rows")
        return again is None or _print_outcome(again, ours, unsplit, packing) > 0 or stock is not None


def _by_stock_trl(recipe: Any, train: Any, settings: dict[str, Any], what: str) -> Any:
    """Return None if it fails, and print why."""
    try:
        return recipe.prepare(train, fast_prepare=False, **settings)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, DataError) and error.__cause__ else error  # TRL's own words.
        print(printable(f"Stock TRL cannot prepare {what}: {type(cause).__name__}: {cause}"))
        return None


def _cleaned(recipe: Any, train: Any, processing_class: Any, *, was_read: bool) -> Any:
    """Return the source with its good rows in TRL's plain shape, or None if that would show nothing new."""
    from datasets import Dataset, DatasetInfo

    from arrowfeed.core.notes import Notes
    from arrowfeed.core.tables import table_from_rows
    from arrowfeed.io.features import exact_features, features_of

    split = recipe.training_split(train).changed(fast_prepare=True)
    [source] = split.sources
    host = recipe.kind.host_of(source, split.settings_of(source).changed(split_turns=False), processing_class, "train")
    part, notes = host.part(), Notes()
    if (clean := host.clean(part.job)) is None:
        return None
    table = part.inputs.read(0, len(part.inputs))
    part.job.drop_unwanted(table, notes)
    part.job.tokenize(table, notes)  # Some rows are found to be bad only once they are rendered.
    examples = part.job.read(table.filter(notes.usable(len(table))), reading := Notes())
    if was_read and part.job.shape.native and not reading.counts["repaired"]:
        return None
    table = table_from_rows(clean(examples))
    dataset = Dataset(table, DatasetInfo(features=exact_features(features_of(table.schema, None))))
    settings = {name: value for name, value in source.settings.items() if name not in _AS_CLEANED}
    return replace(train, sources=(replace(source, dataset=dataset, settings=settings, loss_weight=1),))


def _unsplit(recipe: Any, train: Any, settings: dict[str, Any]) -> Any:
    """Prepare a plain row for each conversation, so that splitting does not hide the other differences."""
    [source] = train.sources
    source = replace(source, settings={name: value for name, value in source.settings.items() if name != "split_turns"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about rows that nobody trains on.
        return recipe.prepare(replace(train, sources=(source,)), split_turns=False, tree_rows=False, **settings)


def _differs_from_the_collator(recipe: Any, train: Any, processor: Any) -> bool:
    """TRL prepares images only while it trains, so there is no time to compare."""
    split = recipe.training_split(train).changed(fast_prepare=True)
    [source] = split.sources
    compared, lines = recipe.kind.host_of(source, split.settings_of(source), processor, "train").differences(
        _IMAGE_ROWS
    )
    print(*map(printable, lines), sep="\n", end="\n" * bool(lines))
    print(f"Differences from TRL's collator: {len(lines):,} in {compared:,} whole examples.")
    return bool(lines)


def _print_outcome(stock: Any, ours: Any, unsplit: Any, packing: str | None) -> int:
    from arrowfeed.chat.compat import tokenizer_of
    from arrowfeed.inspection.differences import changes_by_splitting, differences

    count, lines = 0, differences(stock.dataset, unsplit.dataset, tokenizer_of(ours.processing_class), packing)
    if unsplit is not ours:
        lines = chain(lines, changes_by_splitting(unsplit.dataset, ours.dataset, packing))
    if weighted := ours.report.weighted:
        lines = chain(lines, [f"{weighted:,} rows have a weight other than 0 and 1, which TRL does not apply"])
    for line in lines:
        print(printable(line))
        count += 1
    slow, fast = stock.report, ours.report
    print(f"Differences: {count:,}" if count else "No differences: the same ids and labels.")
    print(f"stock TRL  {slow.seconds:8.2f} s  {slow.rows_out:>10,} rows")
    print(f"arrowfeed  {fast.seconds:8.2f} s  {fast.rows_out:>10,} rows  {slow.seconds / fast.seconds:.1f}x")
    return count
