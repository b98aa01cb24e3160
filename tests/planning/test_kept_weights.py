"""A weight is applied once or refused, whatever is done with the rows between two preparations."""

from fractions import Fraction
from unittest import mock

import pytest
from datasets import Dataset, IterableDataset, load_from_disk

import arrowfeed
from arrowfeed import DataError, load_data, pack_dataset, prepare_dataset, truncate_dataset
from arrowfeed.core.names import TRACE
from arrowfeed.engine.load import stream_data
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.planning.entries import aliases_of
from tests.chat.reference import shipped
from tests.planning.test_trace import QUIET, WEIGHTED, by_token, numbered, write
from tests.planning.test_trees import chats
from tests.trainers.trl.both import build, with_template

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:.* are dropped", "ignore:arrowfeed and this")

TEXTS = Dataset.from_dict({"text": ["one", "two", "three"], "w": [1, 2, 3]})


def weights_of(dataset):
    return [(row[TRACE]["span_weight"] or [1])[0] for row in dataset]


@pytest.fixture
def weighted(small):
    return prepare_dataset(TEXTS, small, **WEIGHTED, **QUIET)


@pytest.fixture
def mismatching(monkeypatch):
    monkeypatch.setattr("arrowfeed.hosts.sft.SFTHost.check", mock.Mock(side_effect=Mismatch("other ids")))


@pytest.mark.parametrize("given", ["rows", "folder in a mixture"])
def test_rows_that_are_prepared_again_are_still_closed_to_other_trainers(given, weighted, small, tmp_path):
    weighted.save(tmp_path / "first")
    data = weighted.dataset if given == "rows" else [{"path": tmp_path / "first"}, TEXTS.select_columns("text")]
    again = prepare_dataset(data, small, **QUIET)
    assert again.report.weighted == 2
    again.save(tmp_path / "second")
    with pytest.raises(FileNotFoundError, match="these rows have weights"):
        load_from_disk(str(tmp_path / "second"))


def test_a_stream_of_prepared_rows_counts_their_weights(weighted, small):
    again = prepare_dataset(weighted.dataset.to_iterable_dataset(), small, **QUIET)
    assert (weights_of(again.dataset), again.report.weighted) == ([1, 2, 3], 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fast_prepare": False, "packing": True}, "would lose the weights in the data"),
        ({"kind": "draft"}, "cannot apply"),
    ],
)
def test_prepared_weights_are_refused_where_they_would_be_lost(settings, message, weighted, small):
    with pytest.raises(DataError, match=message):
        prepare_dataset(weighted.dataset, small, **settings, **QUIET)


def test_a_folders_weights_are_not_lost_with_their_column(weighted, small, tmp_path):
    weighted.save(tmp_path / "folder")
    with pytest.raises(DataError, match="have lost their column"):
        prepare_dataset(load_data(tmp_path / "folder").select_columns(["input_ids", "labels"]), small, **QUIET)


def test_a_weight_that_packed_rows_were_not_given_is_not_passed_over(small, tmp_path):
    packed = prepare_dataset(TEXTS, small, packing=True, **QUIET)
    with pytest.warns(UserWarning, match="have neither that column nor any weight"):
        prepare_dataset(packed.dataset, small, **WEIGHTED, **QUIET)
    packed.save(tmp_path / "folder")
    with pytest.raises(DataError, match="was prepared without the weights in 'w'"):
        prepare_dataset(stream_data(tmp_path / "folder/train", on_bad_row="error"), small, **WEIGHTED, **QUIET)


def test_tree_rows_cannot_be_weighted_afterwards():
    tokenizer, settings = with_template(shipped("qwen3")), {"tree_rows": True, "split_turns": True, **QUIET}
    trees = prepare_dataset(Dataset.from_list([row | {"w": 2} for row in chats(2)]), tokenizer, **settings).dataset
    with pytest.raises(DataError, match="cannot be given weights afterwards"):
        prepare_dataset(trees, tokenizer, **WEIGHTED, **settings)


def test_an_entrys_own_layout_keeps_the_configs_weight(small):
    rows = TEXTS.rename_column("text", "q")
    entries = [
        {"path": rows, "dataset_columns": {"text": "q"}},
        {"path": rows.select_columns("q"), "dataset_columns": {"text": "q"}},
        {"path": TEXTS, "dataset_columns": None},
    ]
    assert weights_of(prepare_dataset(entries, small, **WEIGHTED, **QUIET).dataset) == [1, 2, 3] + [1] * 6


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_rows_of_different_weights_are_no_duplicates(dedup, small):
    entries = [
        Dataset.from_dict({"text": ["one"] * 3, "w": [None, 3, 3]}),
        Dataset.from_dict({"text": ["one"] * 3, "w": ["3.0", "1", "2"]}),
        Dataset.from_dict({"text": ["one"]}),
    ]
    with pytest.warns(UserWarning, match="removed as duplicates"):
        assert weights_of(prepare_dataset(entries, small, dedup=dedup, **WEIGHTED, **QUIET).dataset) == [1, 3, 2]


def test_a_python_object_in_a_stream_is_no_weight(small):
    stream = IterableDataset.from_generator(lambda: iter([{"text": "one", "w": Fraction(1, 2)}] * 2))
    with pytest.raises(DataError, match="column 'w' holds Python objects"):
        list(prepare_dataset(stream, small, **WEIGHTED, **QUIET).dataset)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_messages_weight_is_not_left_to_trl(weight, streamed, mismatching, small):
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two", "weight": weight}]
    rows = Dataset.from_dict({"messages": [chat]})
    with pytest.raises(DataError, match="would lose the weights in the data"):
        prepare_dataset(rows.to_iterable_dataset() if streamed else rows, small, **QUIET)


def test_rows_that_are_rewritten_for_trl_have_their_kept_columns(mismatching, small):
    rows = Dataset.from_dict({"instruction": ["one", "two"], "output": ["a", "b"], "n": [4, 5]})
    assert list(prepare_dataset(rows, small, keep_columns="n", **QUIET).dataset["n"]) == [4, 5]


def test_a_chat_with_a_message_in_each_row_has_its_kept_columns(small):
    rows = [{"chat_id": n, "role": role, "content": "one", "n": n} for n in (4, 5) for role in ("user", "assistant")]
    [row] = prepare_dataset(Dataset.from_list(rows), small, keep_columns="n", packing=True, **QUIET).dataset
    assert sorted(row[TRACE]["columns"]["n"]) == [4, 5]


STEPS = {
    **{name: lambda rows, name=name: pack_dataset(rows, 9, name) for name in ("bfd", "bfd_split", "wrapped")},
    **{mode: lambda rows, mode=mode: truncate_dataset(rows, 5, mode=mode) for mode in ("keep_start", "keep_end")},
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_packing_and_truncating_prepared_rows_keeps_their_trace(step, streamed, small, tmp_path):
    path = write(tmp_path / "a.jsonl", numbered(100))
    rows = prepare_dataset(path, small, keep_columns="n", **WEIGHTED, **QUIET).dataset.remove_columns("n")
    changed = STEPS[step](rows.to_iterable_dataset() if streamed else rows)
    found = {(token, file, line, weight, kept["n"]) for token, _, file, line, weight, kept in by_token(changed)}
    assert found == {(n, path, 2 * (n - 100) + 1, n % 4 / 2, n) for n in range(100, 130) if n % 4}


def test_changed_rows_are_packed_as_unknown_unless_they_have_weights(weighted, small):
    def packed(rows):
        rows = rows.select_columns(["input_ids", TRACE])
        return pack_dataset(rows.map(lambda row: {"input_ids": [7, *row["input_ids"]]}, keep_in_memory=True), 64)

    assert packed(prepare_dataset(TEXTS, small, keep_columns="w", **QUIET).dataset)[0][TRACE]["origin"] == [0] * 3
    with pytest.raises(DataError, match="their tokens were changed"):
        packed(weighted.dataset)


def test_an_alias_has_no_signature_of_a_url():
    entry = {"path": "json", "data_files": "https://host.invalid/rows.jsonl?X-Amz-Signature=abc"}
    assert list(aliases_of([entry])) == ["rows"]


def test_a_plain_copy_of_prepared_rows_gives_its_own_places(weighted, small, tmp_path):
    weighted.dataset.to_json(path := str(tmp_path / "copy.jsonl"))
    again = prepare_dataset([{"path": path}, TEXTS], small, packing=True, **QUIET).dataset
    found = {(file, line, weight) for _, source, file, line, weight, _ in by_token(again) if source == "copy"}
    assert found == {(path, n, n) for n in (1, 2, 3)}


def test_a_folder_that_is_not_prepared_again_cannot_lose_its_weights_either(weighted, small, tmp_path):
    weighted.save(tmp_path / "folder")
    rows = load_data(tmp_path / "folder").remove_columns(TRACE)
    with pytest.raises(DataError, match="have lost their column"):
        build(arrowfeed, rows, small, dataset_kwargs={"skip_prepare_dataset": True}, max_steps=1).train()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_column_of_flags_does_not_vouch_for_the_order_of_a_batch(streamed, small, tmp_path):
    class Swapping(arrowfeed.SFTTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            swapped = dataset.map(lambda batch: {k: v[2:] + v[:2] for k, v in batch.items()}, batched=True)
            return super()._prepare_dataset(swapped, *args, **kwargs)

    path = write(tmp_path / "a.jsonl", [{"text": f"row {n}", "flag": n % 2} for n in range(8)])
    data = stream_data(path, on_bad_row="error") if streamed else path
    rows = build(arrowfeed, data, small, trainer=Swapping, max_steps=1).train_dataset
    assert {file for _, _, file, *_ in by_token(rows)} == {""}
