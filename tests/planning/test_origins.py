"""A prepared example leads back to the row that it was made from, by every way in."""

import re

import datasets
import pytest
from datasets import Dataset, concatenate_datasets

import arrowfeed
from arrowfeed import load_data
from arrowfeed.core.names import TRACE
from arrowfeed.engine.load import stream_data
from arrowfeed.io.provenance import has_changed, origins_in, read_rows
from tests.planning.sources import prepare, rows, written
from tests.support import tiny_llama

PACKED = {"packing": True, "max_length": 256, "shuffle_dataset": True}


def examples(dataset, tokenizer):
    """Return the tag, origin and line of each example."""
    origins, found = origins_in(dataset), []
    for row in dataset:
        trace, tags = row[TRACE], re.findall(r"<[a-z]+-\d+>", tokenizer.decode(row["input_ids"]))
        found += zip(tags, map(origins.get, trace["origin"]), trace["line"], strict=True)
    return found


def check_places(dataset, tokenizer, count):
    """Every example's place must hold its tag. Return the origins."""
    found = examples(dataset, tokenizer)
    origins = {origin for _, origin, _ in found}
    for origin in origins:
        tags, lines = zip(*((tag, line) for tag, own, line in found if own == origin), strict=True)
        assert [re.search(r"<[a-z]+-\d+>", str(row))[0] for row in read_rows(origin, lines)] == list(tags)
    assert len(found) == count
    return origins


@pytest.fixture
def files(tmp_path):
    return {shape: written(tmp_path / "data" / f"{shape}.jsonl", rows(shape, 30)) for shape in ("text", "chat")}


def test_files_of_several_shapes_and_their_held_out_rows(files, small, tmp_path):
    prepared = prepare(str(tmp_path / "data" / "*.jsonl"), small, test_split_size=10, **PACKED)
    held = {alias: source.held_out for alias, source in prepared.report.sources.items()}
    origins = check_places(prepared.dataset, small, 60 - sum(held.values()))
    assert {(origin.source, origin.file) for origin in origins} == set(files.items())
    for alias, dataset in prepared.eval_datasets.items():
        assert check_places(dataset, small, held[alias]) <= origins


def test_held_out_rows_from_no_file_do_not_pass_for_the_training_rows(small):
    prepared = prepare(Dataset.from_list(rows("text", 30)), small, test_split_size=5)
    assert all(tag == f"<text-{line}>" for tag, _, line in examples(prepared.dataset, small))
    assert {origin.unit for _, origin, _ in examples(prepared.eval_datasets["eval"], small)} == {"held-out row"}


def test_formatted_rows_and_chats_of_one_message_a_row(files, small, tmp_path):
    check_places(prepare(files["text"], small, formatting_func=lambda row: row["text"] + "!").dataset, small, 30)
    messages = [{"conversation_id": at} | each for at, row in enumerate(rows("chat", 9)) for each in row["messages"]]
    [origin] = check_places(prepare(written(tmp_path / "log.jsonl", messages), small).dataset, small, 9)
    assert (origin.unit, has_changed(origin)) == ("chat at line", False)


def shout(row):
    return {"text": row["text"] + "!"}


OVERRIDES = {
    "row by row": lambda data: data.shuffle(seed=0).map(shout).filter(lambda row: row["n"] > 0).map(shout),
    "flattened": lambda data: data.select(range(29, 0, -1)).flatten_indices(),
    "in batches": lambda data: data.skip(1).map(lambda batch: {"text": [t + "!" for t in batch["text"]]}, batched=True),
    "reordered": lambda data: data.skip(1).map(lambda batch: {k: v[::-1] for k, v in batch.items()}, batched=True),
}


@pytest.mark.parametrize("change", OVERRIDES)
def test_an_override_keeps_the_places_of_rows_that_stay_one_to_one(change, small, tmp_path):
    class Trainer(arrowfeed.SFTTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return super()._prepare_dataset(OVERRIDES[change](dataset), *args, **kwargs)

    file = written(tmp_path / "a.jsonl", [row | {"n": n, "same": 1} for n, row in enumerate(rows("text", 30))])
    config, stock = arrowfeed.SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, print_report=False), Dataset.map
    dataset = Trainer(tiny_llama(small), config, train_dataset=file, processing_class=small).train_dataset
    assert Dataset.map is stock
    if change == "reordered":
        assert {(origin.file, origin.unit) for _, origin, _ in examples(dataset, small)} == {("", "row")}
    else:
        assert {origin.file for origin in check_places(dataset, small, 29)} == {file}


def streamed_by_datasets(folder):
    return datasets.load_dataset(folder, split="train", streaming=True)


READERS = {
    "by name": lambda folder: folder,
    "from disk": lambda folder: datasets.load_from_disk(folder)["train"].shuffle(seed=0),
    "as a stream": lambda folder: stream_data(f"{folder}/train", on_bad_row="error"),
    "streamed by datasets": streamed_by_datasets,
    "made a stream": lambda folder: load_data(folder).to_iterable_dataset(),
}


@pytest.mark.parametrize("way", READERS)
def test_a_prepared_folder_keeps_its_origins(way, files, small, tmp_path):
    prepare([{"path": file} for file in files.values()], small).save(folder := str(tmp_path / "prepared"))
    origins = check_places(prepare(READERS[way](folder), small, **PACKED).dataset, small, 60)
    assert {(origin.source, origin.file, has_changed(origin)) for origin in origins} == {
        (*item, False) for item in files.items()
    }


def test_the_card_names_the_sources_and_no_path(files, small, tmp_path):
    prepare([{"path": file} for file in files.values()], small).save(folder := tmp_path / "prepared")
    assert str(tmp_path) not in (folder / "README.md").read_text()
    copy = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "copies"))
    assert all(tag.startswith(f"<{origin.source}-") for tag, origin, _ in examples(copy, small)) and len(copy) == 60


def test_joined_folders_of_two_versions_of_a_file_say_that_it_has_changed(files, small, tmp_path):
    folders = [f"memory://{tmp_path.name}/{name}" for name in ("old", "new")]
    prepare(files["text"], small).save(folders[0])
    written(tmp_path / "data" / "text.jsonl", rows("text", 31))
    prepare(files["text"], small).save(folders[1])
    assert [has_changed(origin) for origin in check_places(load_data(folders[1]), small, 31)] == [False]
    for joined in (load_data(folders), concatenate_datasets([load_data(own).downloaded for own in folders])):
        assert [has_changed(origin) for origin in check_places(joined, small, 61)] == [True]
