"""`arrowfeed prepare`."""

import os

from arrowfeed.cli.training import help_if_asked, take_flag, usage
from arrowfeed.tasks.trl import without_torch

_ABOUT = """\
Prepare the data of a training recipe ahead of time, with the tokenizer alone. Training with the same recipe and the
same cache folder then starts at once. Processes that share the cache folder share the work.

  --format KIND        sft (the default), dpo, kto, reward, grpo or specforge
  --output_dir FOLDER  also write the rows there, for `datasets` and stock TRL. A YAML file's output_dir is the
                       model's, and is not used

`arrowfeed prepare --format specforge --help` has the flags for SpecForge."""
_EXAMPLE = "arrowfeed prepare --config recipes/sft/lora.yaml --output_dir outputs/prepared"


def main(argv: list[str]) -> None:
    kind, others = take_flag(argv, "--format")
    if kind == "specforge":
        from arrowfeed.cli import specforge

        return specforge.main(others)
    help_if_asked(argv, usage("prepare", _ABOUT, _EXAMPLE))
    # Read when torch is imported. It would put a C++ stack before the line that says that a rank was lost.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.engine.export import check_destination, check_split_names
    from arrowfeed.engine.peers import Peers
    from arrowfeed.io.files import as_path
    from arrowfeed.training.prepare import save

    output, argv = take_flag(argv, "--output_dir")
    recipe = read_recipe(argv, "prepare")
    if recipe.data.is_streamed:
        raise ValueError("A stream is prepared while it is trained on. Turn streaming off to prepare it ahead of time.")
    if output is not None and recipe.kind in ("dpo", "kto"):
        raise ValueError(
            f"TRL's {recipe.kind} trainer takes no token ids. Leave out --output_dir, and share the cache."
        )
    if output is not None:
        check_destination(as_path(output))
    train, test = recipe.datasets()
    names = {"train": recipe.data.dataset_train_split} | (
        {} if isinstance(test, dict) else {"eval": recipe.data.dataset_test_split}
    )
    if output is not None and isinstance(test, dict):
        check_split_names([names["train"], *test])
    prepared = recipe.prepare(train, test)
    peers = Peers.of_process_group()
    with peers.together():
        if output is not None and peers.rank == 0:
            save(prepared, output, names)
            print(f"Wrote {output}")
    if not without_torch.is_active():
        recipe.args.distributed_state.destroy_process_group()
