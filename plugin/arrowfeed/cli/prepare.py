"""`arrowfeed prepare`."""

import os
import sys
from collections.abc import Callable
from typing import Any

from arrowfeed.cli.training import help_if_asked, take_flag, usage
from arrowfeed.core.errors import printable

_ABOUT = """\
Prepare the data of a training recipe ahead of time, with the tokenizer alone. Training with the same recipe and the
same cache folder then starts at once. Processes that share the cache folder share the work.

  --format KIND        sft (the default), dpo, kto, reward, grpo, rloo, distill, mlm or draft
  --output_dir FOLDER  also write the rows to this folder or URL, to train on. A YAML file's output_dir is the
                       model's, and is not used
  --executor ray       prepare on the Ray cluster at RAY_ADDRESS, or on a new local one

`--format messages` writes the rows untokenized, for other tools. It, `--format specforge` and `--format speculators`
each have a --help of their own."""
_EXAMPLE = "arrowfeed prepare --config recipes/sft/lora.yaml --output_dir outputs/prepared"
_MESSAGES = """\
Write the rows that a recipe trains on, chosen, cleaned and mixed but not tokenized, as a JSON Lines file for each
split. The model's tokenizer counts the tokens, and its chat template decides the layout of tool calls.

  --output_dir FOLDER  a folder or a URL
  --kind KIND          sft, dpo, kto, reward, grpo, rloo or distill. By default sft, or dpo or kto for their columns
  --dialect NAME       trl (the default) for TRL's plain shapes, or openai for messages with weights and call ids"""
_MESSAGES_EXAMPLE = "arrowfeed prepare --format messages --config recipes/sft/lora.yaml --output_dir outputs/messages"


def main(argv: list[str]) -> None:
    kind, others = take_flag(argv, "--format")
    if kind in ("specforge", "speculators"):
        from arrowfeed.cli import draft_files

        return draft_files.main(kind, others)
    # Read when torch is imported. It would put a C++ stack before the line that says that a rank was lost.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if kind == "messages":
        return _write_messages(others)
    help_if_asked(argv, usage("prepare", _ABOUT, _EXAMPLE))
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.engine.export import check_destination
    from arrowfeed.io.files import as_path
    from arrowfeed.route.saving import save

    output, argv = take_flag(argv, "--output_dir")
    recipe = read_recipe(argv, "prepare")
    _refuse_streams(recipe)
    if kind == "mlm" and recipe.args.dataset_type != "streaming_mlm":
        raise ValueError("Only dataset_type streaming_mlm, without streaming, is prepared ahead of time.")
    if output is None:
        recipe.prepare(*recipe.datasets())
        return
    check_destination(as_path(output))
    _prepare_and_write(recipe, *recipe.datasets(), output, lambda prepared, names: save(prepared, output, names))


def _write_messages(argv: list[str]) -> None:
    help_if_asked(argv, usage("prepare --format messages", _MESSAGES, _MESSAGES_EXAMPLE))
    output, argv = take_flag(argv, "--output_dir")
    kind, argv = take_flag(argv, "--kind")
    dialect, argv = take_flag(argv, "--dialect")
    if output is None:
        raise ValueError("Say where the files go with --output_dir: a folder or a URL.")
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.cli.splits import kind_of_data, load_splits
    from arrowfeed.io.files import as_path
    from arrowfeed.plain.folder import check_plain_destination
    from arrowfeed.plain.writing import check_dialect, write_messages
    from arrowfeed.route.kinds import KINDS
    from arrowfeed.route.saving import sets_of_splits

    if kind not in (None, *(kinds := [name for name, own in KINDS.items() if own.is_trls])):
        raise ValueError(f"--kind is {kind!r}, but must be one of {', '.join(kinds)}.")
    check_dialect(dialect := dialect or "trl")
    command = "prepare --format messages"
    recipe = read_recipe([*argv, "--format", kind or "sft"], command)
    _refuse_streams(recipe)
    check_plain_destination(as_path(output))
    train, test = load_splits(recipe.data, recipe.kind.name, recipe.args)
    if kind is None and (found := kind_of_data(train, recipe.args)) != "sft":
        print(f"The columns are those of {found}, so that is the --kind.", file=sys.stderr)
        recipe = read_recipe([*argv, "--format", found], command)

    def write(prepared: Any, names: dict[str, str]) -> None:
        for line in write_messages(prepared, sets_of_splits(prepared, names), as_path(output), dialect):
            print(printable(line))

    _prepare_and_write(recipe, train, test, output, write)


def _refuse_streams(recipe: Any) -> None:
    if recipe.data.is_streamed:
        raise ValueError("A stream is prepared while it is trained on. Turn streaming off to prepare it ahead of time.")


def _prepare_and_write(recipe: Any, train: Any, test: Any, output: str, write: Callable[[Any, Any], None]) -> None:
    """All ranks prepare, and the first writes."""
    from arrowfeed.engine.export import check_split_names
    from arrowfeed.engine.peers import Peers

    names = recipe.data.split_names(test)
    if isinstance(test, dict):
        check_split_names([names["train"], *test])
    prepared = recipe.prepare(train, test)
    peers = Peers.of_process_group()
    with peers.together():
        if peers.rank == 0:
            write(prepared, names)
            print(f"Wrote {printable(output)}")
