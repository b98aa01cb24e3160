"""An unmodified SpecForge on arrowfeed's data: through `enable()`, and through the files of `arrowfeed prepare`."""

import json
import sys
from collections import Counter
from importlib import import_module

import pytest
import torch
from datasets import load_from_disk

import arrowfeed
from arrowfeed.cli.main import main
from tests.training.eagle3.chats import dataset_of, random_chats, specforges

MODULE = "specforge.data.preprocessing"


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


@pytest.fixture
def chats_file(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"conversations": chat}) + "\n" for chat in random_chats(30)))
    return path


@pytest.fixture
def specforge_not_loaded(monkeypatch):
    import_module(MODULE)
    for name in [name for name in sys.modules if name.partition(".")[0] == "specforge"]:
        monkeypatch.delitem(sys.modules, name)


def prompts_of(path, tokenizer):
    from specforge.data.prompt_builder import prepare_prompt_tasks

    unset = dict.fromkeys(("is_preformatted", "train_only_last_turn", "cache_dir", "cache_key", "num_proc"))
    return list(prepare_prompt_tasks(path, tokenizer, chat_template="qwen", max_length=80, **unset))


def test_enable_gives_specforges_prompt_builder_the_same_prompts_and_disable_undoes_it(small, chats_file, cache_dir):
    expected, before = prompts_of(chats_file, small), dict(vars(import_module(MODULE)))
    assert not cache_dir.exists()
    arrowfeed.enable()
    arrowfeed.enable()
    assert prompts_of(chats_file, small) == expected != []
    assert list(cache_dir.rglob("*.arrow"))
    arrowfeed.disable()
    assert vars(import_module(MODULE)) == before


@pytest.mark.usefixtures("specforge_not_loaded")
def test_enable_does_not_import_specforge_but_rebinds_it_when_it_is_imported():
    finders = list(sys.meta_path)
    arrowfeed.enable()
    assert "specforge" not in sys.modules
    from specforge.data.preprocessing import build_eagle3_dataset

    assert build_eagle3_dataset is arrowfeed.build_eagle3_dataset
    arrowfeed.disable()
    assert import_module(MODULE).build_eagle3_dataset.__module__ == MODULE
    assert sys.meta_path == finders


@pytest.mark.usefixtures("specforge_not_loaded")
def test_a_specforge_that_cannot_be_imported_troubles_only_those_who_import_it(tmp_path, monkeypatch):
    (tmp_path / "specforge/data").mkdir(parents=True)
    (tmp_path / "specforge/__init__.py").touch()
    (tmp_path / "specforge/data/preprocessing.py").write_text("raise OSError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    arrowfeed.enable()
    with pytest.raises(OSError, match="no driver"):
        import_module(MODULE)


def test_prepare_writes_the_prompts_and_the_map_that_specforge_would_build(small, model_folder, chats_file, tmp_path):
    from specforge.data.preprocessing import generate_vocab_mapping_file

    flags = {"model_name_or_path": model_folder, "dataset_name": chats_file, "output_dir": tmp_path / "out"}
    flags |= {"format": "specforge", "chat_template": "qwen", "max_length": 80, "draft_vocab_size": 20}
    main(["prepare", *(f"--{name}={value}" for name, value in flags.items())])

    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["prompts.jsonl", "vocab_mapping.pt"]
    assert prompts_of(tmp_path / "out/prompts.jsonl", None) == prompts_of(chats_file, small) != []
    theirs = specforges(dataset_of(random_chats(30)), small, "qwen", max_length=80)
    expected = torch.load(generate_vocab_mapping_file(theirs, len(small), 20, str(tmp_path)), weights_only=True)
    torch.testing.assert_close(torch.load(tmp_path / "out/vocab_mapping.pt", weights_only=True), expected)


def test_prepare_cannot_be_asked_to_pack(model_folder, chats_file, tmp_path):
    flags = [f"--model_name_or_path={model_folder}", f"--dataset_name={chats_file}", f"--output_dir={tmp_path}"]
    with pytest.raises(SystemExit, match="Unknown setting --packing"):
        main(["prepare", "--format", "specforge", *flags, "--packing", "true"])


def test_prepare_writes_a_folder_for_speculators(small, model_folder, chats_file, tmp_path):
    """`make test-servers` gives such a folder to speculators' own loader."""
    flags = {"model_name_or_path": model_folder, "dataset_name": chats_file, "output_dir": tmp_path / "out"}
    command = ["prepare", "--format=speculators", *(f"--{name}={value}" for name, value in flags.items())]
    main(command)

    built, counts = arrowfeed.build_eagle3_dataset(dataset_of(random_chats(30)), small), Counter()
    for row, expected in zip(load_from_disk(str(tmp_path / "out")), built, strict=True):
        ids, mask = expected["input_ids"][0], expected["loss_mask"][0]
        torch.testing.assert_close(row, {"input_ids": ids, "loss_mask": mask, "seq_len": torch.tensor(len(ids))})
        counts.update(ids[mask.bool()].tolist())
    assert torch.load(tmp_path / "out/token_freq.pt", weights_only=True) == dict(counts)
    with pytest.raises(SystemExit, match="is not empty"):
        main(command)
