import json
from pathlib import Path

import datasets
import pytest

from arrowfeed import DataError, StreamingMLMDataset, load_data
from arrowfeed.cli.splits import DataArguments, load_splits
from arrowfeed.io.listing import is_read_here, splits_of
from arrowfeed.settings.options import PrepareOptions
from tests.io.downloads import downloaded, rows_in, write_card
from tests.training.mlm.tiny import wordpiece


@pytest.mark.parametrize(("config", "split"), [(None, "train_sft"), (None, "train_gen"), ("other", "train_sft")])
def test_the_card_gives_the_files_and_no_value_is_changed(tmp_path, config, split):
    folder = downloaded(tmp_path / "set")
    flags = DataArguments(dataset_name=str(folder), dataset_config=config, dataset_train_split=split)
    expected = rows_in(f"{config or 'main'}/{split}")
    assert json.dumps(list(load_splits(flags, "sft", PrepareOptions())[0])) == json.dumps(expected)
    masked = StreamingMLMDataset(wordpiece(), dataset=str(folder), dataset_config=config, split=split)
    assert len(masked) == len(expected)


def test_splits_and_configs_are_never_merged(tmp_path):
    with pytest.raises(DataError, match=r"several splits: train_sft .* train_gen"):
        load_data(downloaded(tmp_path / "set"))
    with pytest.raises(DataError, match=r"configs \['main', 'other'\], and none is the default"):
        load_data(downloaded(tmp_path / "undecided", default=False))
    with pytest.raises(DataError, match="and not 'mian'"):
        splits_of(tmp_path / "set", "mian")


def test_a_card_with_only_dataset_info_gives_the_splits_of_the_file_names(tmp_path):
    folder = downloaded(tmp_path / "set")
    (folder / "main").rename(folder / "data")
    write_card(folder, dataset_info={"splits": [{"name": "train_sft"}, {"name": "train_gen"}]})
    assert {split: len(load_data(files)) for split, files in splits_of(folder).items()} == {
        "train_sft": 2,
        "train_gen": 3,
    }


def test_a_snapshot_of_links_is_read_by_its_names(tmp_path):
    folder = downloaded(tmp_path / "set")
    for number, file in enumerate(list(folder.glob("*/*.jsonl"))):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert list(load_data(splits_of(folder)["train_gen"])) == rows_in("main/train_gen")


def test_a_card_that_lists_no_files_leaves_it_to_the_names(tmp_path):
    folder = downloaded(tmp_path / "set")
    for metadata in ({"license": "mit"}, {"configs": ["main", "other"]}):
        write_card(folder, **metadata)
        assert len(load_data(folder)) == 9


def test_a_download_of_one_split_or_config_is_read(tmp_path):
    folder = downloaded(tmp_path / "set")
    next(folder.glob("main/train_gen*")).unlink()
    assert list(load_data(folder)) == rows_in("main/train_sft")
    next(folder.glob("main/train_sft*")).unlink()
    assert list(load_data(splits_of(folder, "other")["train_sft"])) == rows_in("other/train_sft")
    with pytest.raises(DataError, match="lists main/train_sft"):
        load_data(folder)


def test_the_files_are_those_that_datasets_would_read(tmp_path):
    folder = downloaded(tmp_path / "set")
    (folder / "main" / "train.md5").touch()
    configs = {
        "folder": {"data_dir": "other"},
        "all": {"data_files": "*/*"},
        "list": {"data_files": ["other/*", "main/*"]},
    }
    write_card(folder, configs=[{"config_name": name, **settings} for name, settings in configs.items()])
    for name in configs:
        theirs = datasets.load_dataset_builder(str(folder), name, cache_dir=str(tmp_path / "hub")).config.data_files
        assert splits_of(folder, name) == {split: list(map(Path, files)) for split, files in theirs.items()}


def test_what_cannot_be_followed_is_said(tmp_path):
    with pytest.warns(UserWarning, match="sets field for the reader"):
        splits_of(downloaded(tmp_path / "options", field="data"))
    write_card(downloaded(tmp_path / "partial"), configs=[{"config_name": "all", "data_files": ["main/*", "b.jsonl"]}])
    with pytest.raises(DataError, match=r"lists b\.jsonl, which is not in the folder"):
        load_data(tmp_path / "partial")
    (tmp_path / "partial" / "README.md").write_text("---\nconfigs: [\n---\n")
    with pytest.raises(DataError, match=r"README.md does not say which files to read [^\n]*$"):
        load_data(tmp_path / "partial")


def test_a_folder_of_images_is_left_to_datasets(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "cat.png").touch()
    write_card(tmp_path / "set", configs=[{"config_name": "pets", "data_files": "*.png"}])
    assert not is_read_here(str(tmp_path / "set"), "pets")
    assert is_read_here(str(downloaded(tmp_path / "texts")), "other")
