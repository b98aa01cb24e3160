"""`arrowfeed prepare`."""

from pathlib import Path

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
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.store.export import check_destination, export
    from arrowfeed.store.peers import Peers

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
    prepared = recipe.prepare(*recipe.datasets())
    peers = Peers.of_process_group()
    with peers.together():
        if output is not None and peers.rank == 0:
            names = {"train": recipe.data.dataset_train_split, "eval": recipe.data.dataset_test_split}
            reports = {names[name]: report.to_dict() for name, report in prepared.reports.items()}
            splits = {names[name]: dataset for name, dataset in prepared.datasets.items()}
            export(splits, Path(output), {"tokenizer": recipe.model.model_name_or_path, "reports": reports})
            print(f"Wrote {output}")
    recipe.args.distributed_state.destroy_process_group()
