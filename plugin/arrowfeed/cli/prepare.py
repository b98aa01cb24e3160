"""`arrowfeed prepare`."""

import os

from arrowfeed.cli.training import help_if_asked, take_flag, usage
from arrowfeed.core.errors import printable

_ABOUT = """\
Prepare the data of a training recipe ahead of time, with the tokenizer alone. Training with the same recipe and the
same cache folder then starts at once. Processes that share the cache folder share the work.

  --format KIND        sft (the default), dpo, kto, reward, grpo, rloo, distill, mlm, draft, specforge or speculators
  --output_dir FOLDER  also write the rows to this folder or URL, to train on. A YAML file's output_dir is the
                       model's, and is not used
  --executor ray       prepare on the Ray cluster at RAY_ADDRESS, or on a new local one

`arrowfeed prepare --format specforge --help` and `--format speculators --help` have the flags for those trainers."""
_EXAMPLE = "arrowfeed prepare --config recipes/sft/lora.yaml --output_dir outputs/prepared"


def main(argv: list[str]) -> None:
    kind, others = take_flag(argv, "--format")
    if kind in ("specforge", "speculators"):
        from arrowfeed.cli import draft_files

        return draft_files.main(kind, others)
    help_if_asked(argv, usage("prepare", _ABOUT, _EXAMPLE))
    # Read when torch is imported. It would put a C++ stack before the line that says that a rank was lost.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.engine.export import check_destination, check_split_names
    from arrowfeed.engine.peers import Peers
    from arrowfeed.io.files import as_path
    from arrowfeed.route.saving import save

    output, argv = take_flag(argv, "--output_dir")
    recipe = read_recipe(argv, "prepare")
    if recipe.data.is_streamed:
        raise ValueError("A stream is prepared while it is trained on. Turn streaming off to prepare it ahead of time.")
    if kind == "mlm" and recipe.args.dataset_type != "streaming_mlm":
        raise ValueError("Only dataset_type streaming_mlm, without streaming, is prepared ahead of time.")
    if output is not None:
        check_destination(as_path(output))
    train, test = recipe.datasets()
    names = recipe.data.split_names(test)
    if output is not None and isinstance(test, dict):
        check_split_names([names["train"], *test])
    prepared = recipe.prepare(train, test)
    peers = Peers.of_process_group()
    with peers.together():
        if output is not None and peers.rank == 0:
            save(prepared, output, names)
            print(f"Wrote {printable(output)}")
