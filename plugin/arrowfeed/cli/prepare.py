"""`arrowfeed prepare`."""

import os
import re
from pathlib import Path
from typing import Any

from arrowfeed.cli.training import help_if_asked, take_flag, usage

_ABOUT = """\
Prepare the data of a training recipe ahead of time, with the tokenizer alone. Training with the same recipe and the
same cache folder then starts at once. Processes that share the cache folder share the work.

  --format KIND        sft (the default), dpo, kto, reward, or specforge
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
    from arrowfeed.engine.export import check_destination, export
    from arrowfeed.engine.peers import Peers

    output, argv = take_flag(argv, "--output_dir")
    recipe = read_recipe(argv, "prepare")
    if recipe.data.dataset_streaming or recipe.mixture.streaming:
        raise ValueError("A stream is prepared while it is trained on. Turn streaming off to prepare it ahead of time.")
    if output is not None and recipe.kind in ("dpo", "kto"):
        raise ValueError(
            f"TRL's {recipe.kind} trainer takes no token ids. Leave out --output_dir, and share the cache."
        )
    if output is not None:
        check_destination(Path(output))
    train, test = recipe.datasets()
    names = {} if output is None else _split_names(recipe.data, test)
    prepared = recipe.prepare(train, test)
    peers = Peers.of_process_group()
    with peers.together():
        if output is not None and peers.rank == 0:
            reports = {names[name]: report.to_dict() for name, report in prepared.reports.items()}
            splits = {names[name]: dataset for name, dataset in prepared.datasets.items()}
            export(splits, Path(output), {"tokenizer": recipe.model.model_name_or_path, "reports": reports})
            print(f"Wrote {output}")
    recipe.args.distributed_state.destroy_process_group()


def _split_names(data: Any, test: Any) -> dict[str, str]:
    """What the output calls each prepared dataset."""
    if not isinstance(test, dict):
        return {"train": data.dataset_train_split, "eval": data.dataset_test_split}
    taken = sorted({"train", "all", data.dataset_train_split})  # `datasets` keeps "all" for the union of splits.
    for name in test:
        if name in taken or not re.fullmatch(r"\w+", name):
            raise ValueError(
                f"The evaluation set {name!r} cannot be a split of --output_dir. In eval_dataset_name, give it a name "
                f"of letters, digits and underscores, other than {' or '.join(taken)}."
            )
    return {"train": data.dataset_train_split} | {name: name for name in test}
