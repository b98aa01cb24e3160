"""A folder as `hf download` leaves it."""

import json

import yaml

COUNTS = {"main/train_sft": 2, "main/train_gen": 3, "other/train_sft": 4}


def rows_in(name):
    # The reader of `datasets` turns these into 2.0 and a timestamp.
    return [{"text": f"{name} {row}", "score": [2, 0.5][row % 2], "day": "2020-01-01"} for row in range(COUNTS[name])]


def write_card(folder, **metadata):
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(metadata)}---\n\nAbout the data.\n")


def downloaded(folder, default=True, **options):
    configs = {}
    for name in COUNTS:
        config, split = name.split("/")
        (folder / config).mkdir(parents=True, exist_ok=True)
        (folder / f"{name}-00000-of-00001.jsonl").write_text("\n".join(map(json.dumps, rows_in(name))))
        entry = configs.setdefault(config, {"config_name": config, "data_files": [], **options})
        entry["data_files"].append({"split": split, "path": f"{name}-*"})
    configs["main"]["default"] = default
    write_card(folder, configs=list(configs.values()))
    return folder
