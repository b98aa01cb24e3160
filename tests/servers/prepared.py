"""`arrowfeed prepare --format speculators`, read by speculators. Only `make test-servers` collects this file."""

import torch

from arrowfeed import build_eagle3_dataset
from arrowfeed.cli.main import main
from arrowfeed.training.eagle3.vocabulary import read_draft_vocabulary
from tests.servers.environments import run_in
from tests.training.eagle3.chats import dataset_of, random_chats


def test_speculators_reads_the_rows_and_would_count_the_same_tokens(small, model_folder, tmp_path):
    (chats := dataset_of(random_chats(30))).to_json(file := tmp_path / "chats.jsonl")
    flags = {"model_name_or_path": model_folder, "dataset_name": file, "output_dir": (folder := tmp_path / "out")}
    main(["prepare", "--format=speculators", *(f"--{name}={value}" for name, value in flags.items())])
    run_in("speculators", "read_with_speculators.py", folder, tmp_path / "result.pt")
    theirs = torch.load(tmp_path / "result.pt")

    rows = [{name: row[name][0] for name in ("input_ids", "loss_mask")} for row in build_eagle3_dataset(chats, small)]
    torch.testing.assert_close(theirs["rows"], rows)
    assert theirs["lengths"] == [len(row["input_ids"]) for row in rows]
    assert theirs["counts"] == torch.load(folder / "token_freq.pt")
    tokens = read_draft_vocabulary(str(folder / "token_freq.pt"), 20, 2048)
    assert (theirs["d2t"] + torch.arange(20)).tolist() == tokens.tolist()
