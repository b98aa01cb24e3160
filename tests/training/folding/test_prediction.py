"""`inspect` predicts the share of tokens that folding computes."""

import json

import pytest

import arrowfeed
from arrowfeed.cli.main import main
from tests.schema.forms import write_jsonl
from tests.training.folding.test_same_training import outcome, rows_for, trainer_of


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {}),
        ("DPO", {}),
        ("DPO", {"max_length": 60, "truncation_mode": "keep_end"}),
        ("KTO", {"pad_to_multiple_of": 7}),
        ("Reward", {}),
    ],
)
def test_inspect_predicts_the_share_that_training_logs(small, model_folder, tmp_path, capsys, kind, settings):
    settings = settings | {"per_device_train_batch_size": 8}  # One batch holds all rows, so their order has no part.
    file, page = write_jsonl(tmp_path / "a.jsonl", rows_for(kind)), tmp_path / "page.html"
    flags = settings | {"format": kind.lower(), "dataset_name": file, "model_name_or_path": model_folder, "html": page}
    main(["inspect", "--json", *(text for name, value in flags.items() for text in (f"--{name}", str(value)))])
    predicted = json.loads(capsys.readouterr().out)["folding"]["computed_token_share"]
    [log], _ = outcome(trainer_of(arrowfeed, kind, small, tmp_path, **settings))
    assert log["computed_token_share"] == pytest.approx(predicted) and predicted < 0.9
    assert f"folding computes {predicted:.1%}" in page.read_text()
