"""What users stored with an earlier release opens, and resumes with the batches that release gave."""

import json
import shutil
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import pytest
import tokenizers
from packaging.version import Version

import arrowfeed
from tests.released import runs

RELEASES = sorted(Path(__file__).with_name("samples").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """What the release gave. The test runs in a copy of its samples."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "samples"))
    runs.write_data()
    recorded = json.loads(Path("expected.json").read_bytes())
    # The position of an MLM stream is tied to the release of tokenizers, and only arrowfeed's is under test.
    monkeypatch.setattr(tokenizers, "__version__", recorded["versions"]["tokenizers"])
    return recorded


def skip_if_older(expected, package, applies):
    if applies and Version(version(package)) < Version(expected["versions"][package]):
        pytest.skip(f"under an earlier {package}, the release itself gives other batches than it recorded")


@pytest.mark.parametrize("name", runs.PREPARED)
def test_a_prepared_folder_trains_with_the_same_batches(expected, name):
    skip_if_older(expected, "trl", name == "packed")
    Path("chat.jsonl").unlink()
    assert runs.train_on_prepared(name) == expected["prepared"][name]


def test_a_prepared_folder_is_replaced_by_a_new_one(expected):
    runs.prepare("unpacked", "--output_dir", "prepared/packed")
    assert arrowfeed.load_data("prepared/packed").to_list() == arrowfeed.load_data("prepared/unpacked").to_list()


@pytest.mark.parametrize("name", runs.RESUMED)
def test_a_checkpoint_resumes_with_the_same_batches_and_weights(expected, name):
    skip_if_older(expected, "datasets", "sft-stream" in name)
    skip_if_older(expected, "transformers", name in ("sft-packed", "draft"))
    then = expected["resumed"][name]
    steps = runs.train(name, resume_from_checkpoint=f"checkpoints/{name}", save_strategy="no")
    assert then["after"][0] not in then["before"]
    assert [step["batch"] for step in steps] == then["after"]
    assert steps[0]["loss"] == pytest.approx(then["loss"], rel=1e-4)


def test_the_state_of_an_mlm_stream_goes_on_with_the_same_rows_and_masks(expected):
    fresh, resumed, then = runs.mlm_stream(), runs.mlm_stream(), expected["mlm_state"]
    resumed.load_state_dict(then["state"])
    first, following = ([runs.digest_of(row) for row in islice(rows, len(then["after"]))] for rows in (fresh, resumed))
    assert following == then["after"] != first


def test_a_trained_tokenizer_loads_and_encodes_the_same(expected):
    trained, then = arrowfeed.TrainedTokenizer.from_pretrained("tokenizer"), expected["tokenizer"]
    assert trained.digest == then["digest"]
    assert {text: list(trained.encode(text)) for text in then["ids"]} == then["ids"]
    assert [trained.decode(ids) for ids in then["ids"].values()] == list(then["ids"])


def test_a_saved_draft_loads_and_has_the_same_loss(expected):
    then = pytest.approx(expected["draft_loss"], rel=1e-4)
    assert runs.draft_loss(draft_path="draft") == then != runs.draft_loss(draft_vocab_size=256)


def test_a_cache_is_listed_and_pruned(expected):
    entries = [file.parent for file in Path("cache").glob("v1/*/*/entry.json")]
    size = sum(file.stat().st_size for entry in entries for file in entry.iterdir())
    assert len(entries) > 1
    assert f"in {len(entries)} entries" in runs.command("cache --cache_dir cache").splitlines()[-1]
    assert int(runs.command("cache size --cache_dir cache")) == size
    runs.command("cache prune --all --cache_dir cache")
    assert not any(entry.exists() for entry in entries)


def test_the_files_for_specforge_hold_the_same(expected):
    assert runs.specforge_files() == expected["specforge"]


def test_inspect_keeps_the_keys_of_its_json(expected):
    assert set(expected["inspect_keys"]) - set(runs.inspect_keys()) == set()
