import errno
import fcntl
import os
import resource
import signal

import pytest
import yaml
from datasets import Dataset, load_from_disk

from arrowfeed import DataError, load_data
from arrowfeed.engine import export as exporting
from arrowfeed.engine.executor import Executor
from arrowfeed.io.files import as_path
from arrowfeed.io.manifest import read_record, shard_names
from tests.support import run_python

KILLED = """
import os, signal, sys
from pathlib import Path
from tests.engine.test_export import export, exporting, splits

write = exporting._write_splits
exporting._write_splits = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
export(splits(1), Path(sys.argv[1]), {})
"""


def export(splits, folder, facts):
    exporting.export({name: [rows] for name, rows in splits.items()}, folder, facts, Executor(), lambda table: table)


def splits(rows=3):
    return {"train": Dataset.from_dict({"row": list(range(rows))})}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_export_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    assert run_python("-c", KILLED, tmp_path / "out", check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".out-*/new"))) == 1
    for name in (".out-mybackup/notes", ".other-abcdefgh/new"):
        (tmp_path / name).mkdir(parents=True)
    export(splits(), tmp_path / "out", {})
    assert names_in(tmp_path) == [".other-abcdefgh", ".out-mybackup", "out"]


def test_an_export_in_progress_is_spared(tmp_path, monkeypatch):
    def overtaken(*args):
        record = save(*args)
        monkeypatch.setattr(exporting, "_write_splits", save)
        export(splits(5), tmp_path / "out", {})
        return record

    save = exporting._write_splits
    monkeypatch.setattr(exporting, "_write_splits", overtaken)
    export(splits(3), tmp_path / "out", {})
    assert (len(load_from_disk(tmp_path / "out")["train"]), names_in(tmp_path)) == (3, ["out"])


def test_without_locks_only_age_shows_that_an_export_is_dead(tmp_path, monkeypatch):
    def refuse(*args):
        raise NotImplementedError

    monkeypatch.setattr(fcntl, "flock", refuse)
    for name in (".out-oldoldol", ".out-newnewne"):
        (tmp_path / name / "new").mkdir(parents=True)
    os.utime(tmp_path / ".out-oldoldol/new", (0, 0))
    export(splits(), tmp_path / "out", {})
    assert names_in(tmp_path) == [".out-newnewne", "out"]


def test_a_limit_on_file_size_is_explained_and_the_earlier_export_kept(tmp_path):
    export(splits(), tmp_path / "out", {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))  # Writes now really fail.
    try:
        with pytest.raises(OSError, match=rf"{tmp_path}/out .* file's size.*ulimit -f.*--output_dir") as raised:
            export(splits(10_000), tmp_path / "out", {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (len(load_from_disk(tmp_path / "out")["train"]), names_in(tmp_path)) == (3, ["out"])


@pytest.mark.parametrize("has_links", [True, False])
def test_saving_again_removes_only_arrowfeeds_files(tmp_path, monkeypatch, has_links):
    def refuse(*args):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    export(splits() | dict.fromkeys(("math", "test"), splits()["train"]), out := tmp_path / "out", {})
    own = ["notes.txt", "train/notes.txt", "train/plots/loss.arrow", "math/README.md"]
    for name in own:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    for rows in (4, 5):
        export(splits(rows), out, {})
    assert [(out / name).read_text() for name in own] == own
    assert (len(list(out.glob("*/*.arrow"))), names_in(out / "math")) == (1, ["README.md"])
    assert (len(load_data(out)), (out / "test").exists()) == (5, False)


@pytest.mark.parametrize(
    "text", ["[]", "{}", "null", "{", '{"format": "2"}', '{"format": 2, "splits": ["train"], "shards": {"train": [1]}}']
)
def test_a_damaged_manifest_is_named(tmp_path, text):
    export(splits(), out := tmp_path / "out", {})
    (out / "arrowfeed.json").write_text(text)
    for action in (lambda: load_data(out), lambda: load_data(out / "train"), lambda: export(splits(), out, {})):
        with pytest.raises(DataError, match=r"arrowfeed\.json is damaged"):
            action()


@pytest.fixture(params=["local", "url"])
def out(request, tmp_path):
    return tmp_path / "out" if request.param == "local" else as_path(f"memory://{tmp_path.name}/out")


def test_saving_again_keeps_what_the_user_wrote_in_the_card(out):
    export(splits() | {"math": Dataset.from_dict({"other": [1]})}, out, {})
    header = "---\n# Mine.\nlicense: mit\nconfigs:\n- {config_name: raw, data_files: raw.jsonl}\n"
    edited = (out / "README.md").read_bytes().replace(b"---\nconfigs:\n", header.encode()) + b"\nMy caf\xe9 notes.\n"
    (out / "README.md").write_bytes(edited)
    for rows in (4, 5):
        export(splits(rows), out, {})
    _, header, body = (out / "README.md").read_bytes().split(b"---\n")
    assert body == edited.split(b"---\n")[2] and header.count(b"# Mine.\n") == 1
    card, [shard] = yaml.safe_load(header), shard_names(read_record(out), "train")
    assert card["license"] == "mit"
    assert [config["data_files"] for config in card["configs"]] == [
        [{"split": "train", "path": [f"train/{shard}"]}],
        "raw.jsonl",
    ]


@pytest.mark.parametrize(("before", "after"), [([], ["test"]), (["test"], ["test"]), (["test"], [])])
def test_a_users_dataset_in_the_place_of_a_split_is_named_and_stays(out, before, after):
    rows = splits()["train"]
    export(dict.fromkeys(["train", *before], rows), out, {})
    Dataset.from_dict({"mine": [1]}).save_to_disk(str(out / "test"))
    with pytest.raises(FileExistsError, match=r"test is in the place of the split 'test'.*Move it"):
        export(dict.fromkeys(["train", *after], rows), out, {})
    assert load_from_disk(str(out / "test")).to_list() == [{"mine": 1}]
