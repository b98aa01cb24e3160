"""Tree rows by every route. Their branches are the plain rows, and whatever cannot have them says so first."""

import json
import random
from collections import Counter
from itertools import accumulate, islice, pairwise
from unittest import mock

import pytest
import trl
from datasets import Dataset, load_from_disk
from datasets.distributed import split_dataset_by_node
from transformers import HfArgumentParser

import arrowfeed
from arrowfeed import DataError
from arrowfeed.core.names import BRANCH_STARTS, TRACE, TREE_IDS
from arrowfeed.engine.window import Window
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.route.configs import with_defaults
from arrowfeed.route.kinds import KINDS
from arrowfeed.route.prepare import prepare_splits
from arrowfeed.route.resolve import resolve
from arrowfeed.rows.trees import TREE_COLUMNS, plain_rows
from arrowfeed.settings.resolved import Settings
from tests.chat.reference import shipped
from tests.images import image_chats, processor_of
from tests.support import sentence
from tests.trainers.trl.both import assistant, build, rows_of, user, with_template

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:.* are dropped", "ignore:max_length=.* cuts")

QUIET = {"print_report": False, "disable_tqdm": True}
SYSTEM = {"role": "system", "content": "You help the customers of an airline, and follow its rules. " * 4}


@pytest.fixture(scope="module")
def qwen():
    return with_template(shipped("qwen3"))


def chats(count=24, seed=0, most_turns=6):
    rng = random.Random(seed)

    def exchange():
        return user(sentence(rng, 4)), assistant(sentence(rng, 4), reasoning_content=sentence(rng, 4))

    return Dataset.from_list(
        [
            {
                "id": number,
                "messages": [SYSTEM, *(turn for _ in range(rng.randint(1, most_turns)) for turn in exchange())],
            }
            for number in range(count)
        ]
    )


def prepare(data, tokenizer, evaluation=None, obstacle=None, **settings):
    """Prepare as a trainer does whose model has this obstacle."""
    config = with_defaults(KINDS["sft"], QUIET | {"split_turns": True, "max_length": 4096} | settings)
    request = resolve(KINDS["sft"], data, evaluation, Settings.of(config, tree_obstacle=obstacle))
    return prepare_splits(request, tokenizer, {})


def examples_in(rows):
    """Count the examples of plain rows, packed rows or trees, without their first labels, which no loss reads."""

    def unpacked(row):
        bounds = pairwise(accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0))
        return ({name: row[name][start:stop] for name in ("input_ids", "labels")} for start, stop in bounds)

    examples = (example for row in rows for example in (plain_rows if TREE_IDS in row else unpacked)(row))
    return Counter((tuple(example["input_ids"]), tuple(example["labels"][1:])) for example in examples)


def assert_same_examples(trees, plain, max_length=4096):
    rows = list(trees.dataset)
    assert examples_in(rows) == examples_in(plain.dataset) != {}
    assert all("input_ids" not in row and len(row[TREE_IDS]) <= (max_length or 4096) for row in rows)
    assert trees.report.tree_tokens == sum(len(row[TREE_IDS]) for row in rows)
    for name in ("tokens_out", "tokens_trained", "tokens_cut", "dropped", "sources"):
        assert getattr(trees.report, name) == getattr(plain.report, name)


@pytest.mark.parametrize("tree_rows", ["auto", True])
@pytest.mark.parametrize(
    "lengths",
    [
        {"max_length": None},
        {"max_length": 200},
        {"max_length": 200, "truncation_mode": "keep_end"},
        {"max_length": 200, "on_too_long": "drop"},
        {"max_length": 400, "packing": True, "shuffle_dataset": True},
        {"max_length": 150, "packing": True, "packing_strategy": "bfd_split"},
    ],
    ids=str,
)
def test_the_branches_are_the_plain_rows(qwen, tree_rows, lengths):
    trees, plain = (prepare(chats(), qwen, tree_rows=setting, **lengths).train for setting in (tree_rows, False))
    assert_same_examples(trees, plain, lengths["max_length"])
    assert trees.report.tree_tokens < trees.report.tokens_out
    if not lengths.get("packing") or tree_rows == "auto":
        assert plain.report.tree_tokens == trees.report.tree_tokens


@pytest.mark.parametrize("shape", ["text", "text_pairs", "chat_pairs", "tokenized"])
@pytest.mark.parametrize("packing", [False, True])
def test_any_data_can_be_trees(small, shape, packing):
    data, settings = Dataset.from_list(rows_of(shape) * 2), {"split_turns": False, "packing": packing, "max_length": 90}
    trees, plain = (prepare(data, small, tree_rows=setting, **settings).train for setting in (True, False))
    assert_same_examples(trees, plain, 90)
    assert len(trees.dataset) <= len(plain.dataset)


def test_a_branch_that_is_too_long_is_refused_as_its_plain_row_is(qwen):
    with pytest.raises(DataError, match="and max_length is 200"):
        prepare(chats(), qwen, max_length=200, on_too_long="error")


def test_only_true_lets_packed_conversations_share(qwen):
    own, shared = (prepare(chats(), qwen, packing=True, tree_rows=setting).train for setting in ("auto", True))
    assert sum(row[BRANCH_STARTS].count(0) for row in own.dataset) == 24
    assert all(row[BRANCH_STARTS].count(0) == 1 for row in shared.dataset)
    saved = 1 - shared.report.tree_tokens / own.report.tree_tokens
    assert own.report.tokens_shareable / own.report.tree_tokens == pytest.approx(saved, abs=0.03)
    assert shared.report.fill == shared.report.tree_tokens / (4096 * len(shared.dataset))


def test_no_conversation_is_expanded_to_all_its_branches(qwen, monkeypatch):
    data, read, lists = chats(4, most_turns=60), [], Window.lists
    prepare(data, qwen, max_length=None, tree_rows=False)

    def counting(window, name, pieces=None):
        found = lists(window, name, pieces)
        read.append(len(found.values) * (name == "input_ids"))
        return found

    monkeypatch.setattr(Window, "lists", counting)
    monkeypatch.setattr("arrowfeed.hosts.sft.SFTHost.check", lambda host, part: None)  # TRL is shown plain rows.
    report = prepare(data, qwen, packing=True, max_length=8192, tree_rows=True).train.report
    assert report.tree_tokens <= sum(read) < 2 * report.tree_tokens < report.tokens_out / 4


def test_a_tree_keeps_the_users_columns_but_not_its_source(qwen):
    rows = prepare(chats(), qwen, max_length=260).train
    assert rows.dataset.column_names == ["id", *TREE_COLUMNS, TRACE]
    numbers = list(rows.dataset["id"])
    assert numbers == sorted(numbers) != sorted(set(numbers))
    assert [row[TRACE]["line"] for row in rows.dataset] == [[number] for number in numbers]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_split_stays_plain_unless_it_has_a_split_conversation(qwen, is_streamed):
    single, several = (
        data.to_iterable_dataset() if is_streamed else data for data in (chats(most_turns=1), chats(seed=1))
    )
    prepared = prepare(single, qwen, {"single": single, "several": several})
    assert [TREE_IDS in next(iter(split.dataset)) for split in prepared.splits] == [False, False, True]
    assert list(prepared.train.dataset) == list(prepare(single, qwen, tree_rows=False).train.dataset)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_mixture_with_one_split_source_draws_the_same_examples(qwen, is_streamed, packing):
    sources = {"text": Dataset.from_list(rows_of("text", 200)), "chats": chats(40)}
    entries = [
        {"path": data.to_iterable_dataset() if is_streamed else data, "alias": alias, "share": 0.5, "max_repeats": 2}
        for alias, data in sources.items()
    ]
    settings = {"packing": packing, "max_length": 600, "test_split_size": 0.2, "total_tokens": 12_000}
    trees, plain = (
        prepare(entries, qwen, tree_rows=setting, dedup="off" if is_streamed else "exact", **settings)
        for setting in ("auto", False)
    )
    assert_same_examples(trees.train, plain.train, 600)
    assert trees.train.report.tree_tokens == plain.train.report.tree_tokens < 0.9 * plain.train.report.tokens_out
    assert_same_examples(trees.evaluation["chats"], plain.evaluation["chats"], 600)
    assert "input_ids" in trees.evaluation["text"].dataset.column_names


def test_a_stream_of_trees_resumes_and_refuses_the_position_of_plain_rows(qwen):
    def stream(setting):
        return prepare(
            chats().to_iterable_dataset(), qwen, packing=True, max_length=500, tree_rows=setting
        ).train.dataset

    def position(rows):
        list(islice(reading := iter(rows), 3))
        state = rows.state_dict()
        reading.close()
        return state

    resumed = stream(True)
    resumed.load_state_dict(position(stream(True)))
    assert list(resumed) == list(stream(True))[3:] != []
    resumed.load_state_dict(position(stream(False)))
    with pytest.raises(ValueError, match="Resume with tree_rows=False"):
        list(resumed)


def test_the_plain_rows_of_a_stream_are_made_a_block_at_a_time(qwen, monkeypatch):
    whole = prepare(chats().to_iterable_dataset(), qwen, tree_rows=False).train
    expected = list(whole.dataset)
    monkeypatch.setattr("arrowfeed.planning.streams._MOST_TOKENS_HELD", 1000)
    monkeypatch.setattr("arrowfeed.rows.tree_packing._TOKENS_AT_ONCE", 1000)
    rows = prepare(chats().to_iterable_dataset(), qwen, tree_rows=False).train
    first = list(islice(iter(rows.dataset), 30))
    assert rows.report.rows_out == whole.report.rows_out
    rows.dataset.load_state_dict(rows.dataset.state_dict())
    assert [*first, *rows.dataset] == expected


@pytest.mark.parametrize("executor", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_many_windows_and_small_blocks_give_the_same_examples(qwen, monkeypatch, executor):
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", 20_000)
    monkeypatch.setattr("arrowfeed.engine.chain.PACKED_ROWS", 1)
    monkeypatch.setattr("arrowfeed.rows.tree_packing._TOKENS_AT_ONCE", 5000)
    data, settings = chats(2100, most_turns=2), {"packing": True, "max_length": 1024, "executor": executor}
    plain, own, shared = (prepare(data, qwen, tree_rows=setting, **settings).train for setting in (False, "auto", True))
    assert_same_examples(own, plain, 1024)
    assert_same_examples(shared, plain, 1024)
    assert shared.report.shards == shared.report.shards_built > 1
    assert len(shared.dataset) < len(own.dataset) < len(plain.dataset)
    assert own.report.shards == 1  # Its window has grown, since trees of these sizes fit together better then.


def test_a_stream_whose_splits_come_late_stays_plain_and_says_what_that_costs(qwen):
    data = Dataset.from_list([*chats(most_turns=1), *chats()]).to_iterable_dataset()
    rows = prepare(data, qwen).train
    assert all("input_ids" in row for row in rows.dataset)
    assert "stream's first rows. Set tree_rows=True" in rows.report.lines()["trees"][1]


@pytest.mark.parametrize("splits_first", [False, True])
def test_the_ranks_of_a_divided_stream_agree_on_its_form(qwen, splits_first):
    halves = [chats(), chats(most_turns=1)] if splits_first else [chats(most_turns=1), chats()]
    stream = Dataset.from_list([*halves[0], *halves[1]]).to_iterable_dataset(num_shards=2)
    for rank, half in enumerate(halves):
        rows = list(prepare(split_dataset_by_node(stream, rank, 2), qwen).train.dataset)
        assert {TREE_IDS in row for row in rows} == {splits_first}
        assert examples_in(rows) == examples_in(prepare(half, qwen).train.dataset)


OBSTACLES = {
    "no tree fits": {"obstacle": "no tree fits"},
    "wrapped packing": {"packing": True, "packing_strategy": "wrapped"},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_with_an_obstacle_the_report_has_the_reason_and_the_cost(qwen, reason):
    trees, plain = prepare(chats(), qwen).train.report, prepare(chats(), qwen, **OBSTACLES[reason]).train
    assert "input_ids" in plain.dataset.column_names
    cost, why = plain.report.lines()["trees"][:2]
    assert cost == trees.lines()["trees"][0]
    assert f"{trees.tokens_out:,} tokens as plain rows, {trees.tree_tokens:,} as trees" in cost
    assert reason in why


@pytest.mark.parametrize("reason", [*OBSTACLES, "fast_prepare=False", "already packed"])
def test_true_is_refused_before_anything_is_prepared(qwen, reason, cache_dir):
    packed = Dataset.from_list([{"input_ids": [5, 6, 7], "seq_lengths": [1, 2]}])
    settings = OBSTACLES.get(reason, {"fast_prepare": reason != "fast_prepare=False"})
    with pytest.raises(ValueError, match=f"tree_rows is True, but .*{reason}"):
        prepare(packed if reason == "already packed" else chats(), qwen, tree_rows=True, **settings)
    assert not list(cache_dir.rglob("tokens"))


def test_images_stay_plain_rows(tmp_path):
    data, processor = Dataset.from_list(image_chats(tmp_path, 12)), processor_of("llava")
    rows = prepare(data, processor, split_turns=False).train
    assert (rows.report.tree_obstacle, rows.report.tokens_shareable) == ("the data has images", 0)
    with pytest.raises(ValueError, match="cannot have trees: the data has images"):
        prepare(data, processor, split_turns=False, tree_rows=True)


@pytest.mark.filterwarnings("ignore:arrowfeed and this release")
def test_true_is_refused_if_a_mixture_has_to_be_left_to_trl(qwen, monkeypatch):
    monkeypatch.setattr("arrowfeed.hosts.sft.SFTHost.check", mock.Mock(side_effect=Mismatch("other ids")))
    with pytest.raises(ValueError, match="cannot have trees: TRL's own preparation is used"):
        prepare([{"path": chats(), "max_repeats": 2}], qwen, tree_rows=True)


@pytest.mark.parametrize(("given", "read"), [("true", True), ("False", False), ("auto", "auto")])
def test_the_setting_is_read_from_a_flag_and_from_dataset_kwargs(given, read, tmp_path):
    flags = ["--output_dir", str(tmp_path), "--use_cpu", "--bf16", "false", "--tree_rows", given]
    [parsed] = HfArgumentParser(arrowfeed.SFTConfig).parse_args_into_dataclasses(flags)
    stock = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, dataset_kwargs={"tree_rows": given})
    assert Settings.of(parsed).tree_rows == Settings.of(stock).tree_rows == read
    with pytest.raises(ValueError, match="`tree_rows` is 'yes'"):
        Settings.of(stock).changed(tree_rows="yes")


def test_the_report_recommends_sharing_only_where_it_saves_over_a_quarter(qwen):
    def lines(**settings):
        prepared = arrowfeed.prepare_dataset(chats(most_turns=1), qwen, split_turns=False, **QUIET, **settings)
        return prepared.report.lines().get("trees")

    [line] = lines(assistant_only_loss=True)
    assert line.startswith("tree_rows=True with packing would save")
    assert lines(assistant_only_loss=True) == [line]  # From the cache.
    assert lines() is None  # Each example trains the system prompt, so none can leave it to another.
    assert lines(assistant_only_loss=True, tree_rows=True, packing=True)[1:] == []


@pytest.fixture
def folder(qwen, tmp_path):
    arrowfeed.prepare_dataset(chats(), qwen, split_turns=True, tree_rows=True, **QUIET).save(tmp_path / "trees")
    return tmp_path / "trees"


def test_without_a_trainer_only_true_gives_trees_and_only_those_have_the_new_format(qwen, folder, tmp_path):
    plain = arrowfeed.prepare_dataset(chats(), qwen, split_turns=True, **QUIET)
    assert "only arrowfeed's SFT trainer takes trees" in str(plain.report)
    plain.save(tmp_path / "plain")
    records = [json.loads((tmp_path / name / "arrowfeed.json").read_text()) for name in ("plain", "trees")]
    assert [record["format"] for record in records] == [2, 3]
    assert records[0]["highest_id"] == records[1]["highest_id"]

    taken = prepare(str(folder), qwen, max_length=1024).train
    assert list(taken.dataset) == list(load_from_disk(folder)["train"])
    assert_same_examples(taken, plain)
    shared = prepare(str(tmp_path / "plain"), qwen, tree_rows=True, packing=True).train
    assert examples_in(shared.dataset) == examples_in(plain.dataset)
    assert shared.report.tree_tokens < taken.report.tree_tokens
    with pytest.raises(ValueError, match="only arrowfeed's SFTTrainer takes"):
        plain.collator([taken.dataset[0]])


def test_all_but_our_sft_trainer_fail_on_trees(qwen, folder):
    rows = load_from_disk(folder)["train"]
    for data in (str(folder), Dataset.from_list(list(rows)), rows.to_iterable_dataset()):
        for settings in ({"obstacle": "no tree fits"}, {"tree_rows": False}):
            with pytest.raises(DataError, match="holds tree rows, which cannot be used here"):
                prepare(data, qwen, **settings)
    with pytest.raises(DataError, match="cannot be mixed"):
        prepare([{"path": rows}, {"path": chats()}], qwen)
    for kind in ("dpo", "kto", "reward", "grpo", "mlm", "draft"):
        with pytest.raises(DataError, match=r"tree rows|tree_ids|prepared for sft"):
            arrowfeed.prepare_dataset(str(folder), qwen, kind, **QUIET)
    with pytest.raises(KeyError):
        build(trl, rows, qwen)
    with pytest.raises((KeyError, ValueError)):
        build(trl, rows, qwen, dataset_kwargs={"skip_prepare_dataset": True}).train()


def test_our_trainer_trains_a_folder_and_names_the_form_that_a_checkpoint_had(qwen, folder, tmp_path):
    run = {"output_dir": str(tmp_path / "run"), "per_device_train_batch_size": 1, "save_strategy": "steps"}
    assert build(arrowfeed, str(folder), qwen, max_steps=1).train().training_loss > 0
    build(arrowfeed, chats(4), qwen, split_turns=True, tree_rows=False, max_steps=1, **run).train()
    with pytest.warns(UserWarning, match="tree_rows was False and is now 'auto'"):
        build(arrowfeed, chats(4), qwen, split_turns=True, max_steps=2, **run).train(resume_from_checkpoint=True)
