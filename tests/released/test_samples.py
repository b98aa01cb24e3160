"""What users stored with an earlier release opens, and resumes with the batches that release gave."""

import json
import re
import shutil
import zipfile
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import pytest
from datasets import load_from_disk
from packaging.version import Version

import arrowfeed
from arrowfeed.engine.store import open_store
from tests.chat_server import serving
from tests.released import runs
from tests.support import without_trace

RELEASES = sorted(Path(__file__).with_name("samples").iterdir())
RECORDED = {release: json.loads((release / "expected.json").read_bytes()) for release in RELEASES}
OTHER_DATA = "This checkpoint was trained on other data"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """What the release gave. The test runs in a copy of its samples."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "samples"))
    runs.write_data()
    recorded = RECORDED[request.param]
    return recorded


def for_each(part, but=()):
    """Run the test for each name that a release recorded under `part`."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in RECORDED[release].get(part, ())
        if name not in but
    ]
    return pytest.mark.parametrize(("expected", "name"), cases, indirect=["expected"])


def since(first):
    """Run the test for the release that first stored something, and for all later ones."""
    releases = [release for release in RELEASES if Version(release.name) >= Version(first)]
    return pytest.mark.parametrize("expected", releases, indirect=True, ids=lambda folder: folder.name)


def skip_if_older(expected, package, applies):
    if applies and Version(version(package)) < Version(expected["versions"][package]):
        pytest.skip(f"under an earlier {package}, the release itself gives other batches than it recorded")


def resumed(name, capsys, recwarn, **settings):
    """Return the steps after the checkpoint, and the warnings. A command prints its own."""
    steps = runs.train(name, resume_from_checkpoint=f"checkpoints/{name}", save_strategy="no", **settings)
    return steps, " ".join([capsys.readouterr().err, *(str(warning.message) for warning in recwarn)])


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_samples_hold_no_pickle_and_no_absolute_path(release):
    for file in filter(Path.is_file, release.rglob("*")):
        assert not zipfile.is_zipfile(file) and file.suffix not in (".pt", ".pth", ".bin", ".pkl"), file
        assert not re.search(rb"/(tmp|home|root|var|Users)/", file.read_bytes()), file


@for_each("prepared")
def test_a_prepared_folder_trains_with_the_same_batches(expected, name):
    skip_if_older(expected, "trl", name in ("packed", "kto"))
    for source in Path().glob("*.jsonl"):
        source.unlink()
    assert runs.train_on_prepared(name) == expected["prepared"][name]


@for_each("splits")
def test_every_split_of_a_prepared_folder_has_its_rows_on_a_disk_and_in_a_bucket(expected, name):
    skip_if_older(expected, "datasets", name == "grpo")
    assert runs.splits_of(name, arrowfeed.load_data) == expected["splits"][name]
    with runs.in_a_bucket(Path("prepared")) as url:
        in_bucket = runs.splits_of(name, lambda split: arrowfeed.load_data(split.replace("prepared", url, 1)))
    assert in_bucket == expected["splits"][name]


@since("0.2.0")
def test_a_prepared_mixture_is_evaluated_on_each_sources_held_out_rows(expected):
    runs.train_on_prepared("mixture", eval_strategy="epoch", save_strategy="epoch")
    [state] = Path("outputs/on-mixture").glob("checkpoint-*/trainer_state.json")
    logged = {name for entry in json.loads(state.read_bytes())["log_history"] for name in entry}
    assert {"eval_chat_loss", "eval_text_loss", "eval_loss"} <= logged


def test_a_prepared_folder_is_replaced_by_a_new_one(expected):
    runs.prepare("unpacked", "--output_dir", "prepared/packed")
    new, earlier = (without_trace(arrowfeed.load_data(f"prepared/{name}")) for name in ("packed", "unpacked"))
    assert new == earlier


@for_each("resumed", but=["mixture-held-out"])
def test_a_checkpoint_resumes_with_the_same_batches_and_weights(expected, name, capsys, recwarn):
    skip_if_older(expected, "datasets", "stream" in name)
    skip_if_older(
        expected, "transformers", name in ("sft-packed", "draft", "mixture", "dpo", "grpo", "sft-from-a-bucket")
    )
    then = expected["resumed"][name]
    steps, said = resumed(name, capsys, recwarn)
    assert then["after"][0] not in then["before"]
    assert [step["batch"] for step in steps] == then["after"]
    if name != "grpo":  # Its loss depends on the state of the random generator, which is a pickle.
        assert steps[0]["loss"] == pytest.approx(then["loss"], rel=1e-4)
    if all(version(package) == release for package, release in expected["versions"].items()):
        assert "This checkpoint" not in said


@since("0.2.0")
def test_a_run_with_held_out_rows_resumes_with_the_same_batches_or_says_that_they_differ(expected, capsys, recwarn):
    skip_if_older(expected, "transformers", True)
    steps, said = resumed("mixture-held-out", capsys, recwarn)
    assert len(steps) == runs.STEPS_AFTER
    is_same = [step["batch"] for step in steps] == expected["resumed"]["mixture-held-out"]["after"]
    assert (OTHER_DATA in said) != is_same
    assert ("Other rows are held out" in said) != is_same


@since("0.2.0")
@pytest.mark.parametrize(
    ("name", "changed", "named"),
    [
        ("sft-packed", {"max_length": 80}, "max_length was 96 and is now 80"),
        ("sft-stream-looped", {"max_length": 80}, "max_length was 96 and is now 80"),
        ("dpo", {"gradient_accumulation_steps": 2}, "had 4 rows on all ranks, and now has 8"),
    ],
)
def test_the_record_in_a_checkpoint_still_tells_what_has_changed(expected, name, changed, named, capsys, recwarn):
    assert named in resumed(name, capsys, recwarn, steps_after=1, **changed)[1]


@pytest.mark.parametrize("upgraded", [False, True])
def test_the_state_of_an_mlm_stream_goes_on_with_the_same_rows_and_masks(expected, monkeypatch, upgraded):
    if upgraded:
        monkeypatch.setattr("tokenizers.__version__", "1.0.0")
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


@since("0.2.0")
def test_a_cache_at_a_url_is_listed_read_and_pruned(expected):
    entries = [file.parent for file in Path("url-cache").glob("v1/*/*/entry.json")]
    size = sum(file.stat().st_size for entry in entries for file in entry.iterdir())
    assert len(entries) > 1
    with runs.in_a_bucket("url-cache") as url:
        assert f"in {len(entries)} entries" in runs.command(f"cache --cache_dir {url}").splitlines()[-1]
        assert int(runs.command(f"cache size --cache_dir {url}")) == size
        # An upgrade changes the keys, so no command would look these entries up.
        for entry in entries:
            assert open_store(url).find(f"{entry.parent.name}/{entry.name}").tables()
        runs.prepare("packed", "--prepare_cache_dir", url, "--output_dir", "outputs/again")
        assert int(runs.command(f"cache size --cache_dir {url}")) >= size
        runs.command(f"cache prune --all --cache_dir {url}")
        assert int(runs.command(f"cache size --cache_dir {url}")) == 0


@since("0.2.0")
def test_a_killed_regeneration_asks_only_for_the_answers_that_it_lacks(expected):
    with serving(lambda _: {"content": "new"}) as server:
        runs.command(runs.regenerate_line(server.server_port))
    assert [request["messages"][-1]["content"] for request in server.requests] == ["F", "G"]
    rows = map(json.loads, Path("regenerate/new.jsonl").read_text().splitlines())
    answers = [message["content"] for row in rows for message in row["messages"] if message["role"] == "assistant"]
    assert answers == [*expected["regenerate"], "new", "new"]


@since("0.2.0")
def test_the_files_for_speculators_hold_the_same(expected):
    assert runs.speculators_files("outputs/speculators") == expected["speculators"]
    then, now = load_from_disk("speculators"), load_from_disk("outputs/speculators")
    assert (then.features, then.format, then.to_list()) == (now.features, now.format, now.to_list())


def test_the_files_for_specforge_hold_the_same(expected):
    assert runs.specforge_files() == expected["specforge"]


def test_inspect_keeps_the_keys_of_its_json(expected):
    assert set(expected["inspect_keys"]) - set(runs.inspect_keys()) == set()
