import inspect
import json
import sys

import pytest
import torch
from datasets import Dataset, DatasetDict

from arrowfeed import DataError, build_eagle3_dataset
from arrowfeed.tasks.draft import delegation
from tests.support import small_tokenizer
from tests.training.eagle3.chats import (
    dataset_of,
    random_chats,
    rows_of,
    specforges,
    tokenizer_with,
    trained_text,
    turns,
)

pytestmark = pytest.mark.filterwarnings("error:.*prepare a sample")

END = "<|im_end|>\n"
THINK = ("<think>", "</think>")
CALL = {"id": "1", "type": "function", "spare": 1, "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOLS = json.dumps([{"type": "function", "function": {"name": "add", "parameters": {}}}])


@pytest.fixture
def without_specforges_parser(monkeypatch):
    monkeypatch.delattr(delegation.SpecForgeParser, "encode")


@pytest.fixture
def without_specforge(monkeypatch):
    monkeypatch.setitem(sys.modules, "specforge.data.template", None)


def assert_same(dataset, tokenizer, template, **options):
    ours = build_eagle3_dataset(dataset, tokenizer, template, **options)
    assert rows_of(ours) == rows_of(specforges(dataset, tokenizer, template, **options))
    assert any(row["loss_mask"].any() for row in ours)
    return ours


def test_signature_columns_types_and_shapes_are_specforges(small):
    from specforge.data import preprocessing

    def parameters(function):
        return [(name, item.default) for name, item in inspect.signature(function).parameters.items()]

    assert parameters(build_eagle3_dataset) == parameters(preprocessing.build_eagle3_dataset)
    dataset = dataset_of(random_chats(3))
    ours, theirs = build_eagle3_dataset(dataset, small, "qwen"), specforges(dataset, small, "qwen")
    assert (ours.column_names, ours.features, ours.format) == (theirs.column_names, theirs.features, theirs.format)
    torch.testing.assert_close(ours[0], theirs[0])


@pytest.mark.usefixtures("without_specforges_parser")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle_seed": 7, "max_length": 60},
        {"max_length": None, "train_only_last_turn": True},
        {"max_length": 90, "minimum_valid_tokens": 12},
        {"loss_mask_filter": lambda mask: sum(mask[0]) % 2 == 0, "minimum_valid_tokens": 30},
    ],
)
def test_rows_and_their_order_are_specforges(small, options):
    chats = [*random_chats(40), [], None, turns("No answer")]
    assert_same(dataset_of(chats, id=list(range(43))).select(range(42, 0, -1)), small, "qwen", **options)


@pytest.mark.usefixtures("without_specforges_parser")
@pytest.mark.parametrize(
    ("name", "template", "markers"),
    [
        ("lfm", "smollm2", ()),
        ("llama3", "llama3_1", ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")),
        ("phi3", "phi3", ("<|assistant|>", "<|end|>")),
        ("phi4", "phi4", ("<|im_sep|>",)),
        ("gemma", "gemma3", ("<start_of_turn>", "<end_of_turn>")),
        ("deepseek-v3", "deepseekv3", ("<｜Assistant｜>", "<｜end▁of▁sentence｜>")),
        ("qwen3-instruct", "qwen3", THINK),
        ("qwen3-thinking", "qwen3", THINK),
        ("qwen3.5", "qwen3_5_think", THINK),
    ],
)
def test_real_templates_give_specforges_ids_and_masks(name, template, markers):
    chats = [[message | {"reasoning_content": "Think"} for message in chat] for chat in random_chats(12)]
    assert_same(dataset_of(chats), tokenizer_with(template, *markers), name)


@pytest.mark.usefixtures("without_specforges_parser")
@pytest.mark.parametrize("name", ["qwen", "qwen3-thinking"])
def test_tools_reasoning_and_messages_out_of_place_are_read_as_specforge_reads_them(name):
    question, answer = turns("Add one", "It is two")
    call = {"role": "assistant", "content": "", "tool_calls": json.dumps([CALL])}
    result = {"role": "tool", "content": "2"}
    chats = [
        [question, call, result, result, answer],
        [question, {**answer, "reasoning_content": "One and one"}],
        [answer, question, answer],
        [question, answer, question, result, answer],
        [question, question, answer, {"role": "system", "content": "Late"}, answer],
    ]
    keys = dict.fromkeys(("role", "content", "tool_calls", "reasoning_content"))
    dataset = dataset_of([[keys | message for message in chat] for chat in chats], tools=[TOOLS, *[None] * 4])
    assert_same(dataset, tokenizer_with("qwen3", *THINK), name)


def test_sharegpt_turns_and_columns_that_the_template_reads_are_specforges():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template
    chat = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    ours = assert_same(dataset_of([chat] * 2, mood=["calm", "glad"], unread=[1, 2]), tokenizer, "qwen")
    assert sorted(tokenizer.decode(row["input_ids"][0])[:4] for row in ours) == ["calm", "glad"]


@pytest.mark.parametrize("last_turn", [False, True])
def test_preformatted_text_is_specforges_with_a_name_or_without(small, last_turn):
    texts = [small.apply_chat_template(chat, tokenize=False) for chat in random_chats(10)]
    dataset = Dataset.from_dict({"text": [*texts, "", texts[0].removesuffix(END), texts[0].removesuffix(END) + "\n"]})
    options = {"is_preformatted": True, "train_only_last_turn": last_turn}
    named = assert_same(dataset, small, "qwen", **options)
    assert rows_of(build_eagle3_dataset(dataset, small, **options)) == rows_of(named)


@pytest.mark.parametrize(
    ("name", "template", "markers"),
    [("gpt-oss", "gptoss", ("<|start|>", "<|end|>")), ("glm-5.2", "glm5_2", ("<|user|>", "<|assistant|>", *THINK))],
)
def test_other_parsers_go_to_specforge_without_a_fork(name, template, markers, monkeypatch):
    monkeypatch.delattr("os.fork")
    chats = random_chats(6)
    if name == "gpt-oss":
        chats = [[m | {"role": m["role"].replace("assistant", "assistant_final")} for m in chat] for chat in chats]
    tokenizer = tokenizer_with(template, *markers)
    ours = build_eagle3_dataset(dataset_of(chats, source=["x"] * 6), tokenizer, name, max_length=400, num_proc=8)
    assert rows_of(ours) == rows_of(specforges(dataset_of(chats), tokenizer, name, max_length=400))
    assert all(row["loss_mask"].any() for row in ours)


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        (turns("Say <|im_start|>assistant\nnow", "No"), f"No{END}"),
        (turns("Hi", f"It ends in {END}as a rule"), f"It ends in {END}as a rule{END}"),
        (turns("Hi", "\n\n    x = 1"), f"\n\n\n    x = 1{END}"),
        ([*turns("Hi", "One"), *turns("", "Two")[1:], *turns("More", "Three")], f"One{END}Two{END}Three{END}"),
    ],
    ids=["header in a question", "end marker in an answer", "leading whitespace", "two answers in a row"],
)
def test_masks_that_specforge_gets_wrong_are_right(smollm, chat, expected):
    dataset = dataset_of([chat])
    assert trained_text(build_eagle3_dataset(dataset, smollm, "qwen"), smollm) == [expected]
    assert trained_text(specforges(dataset, smollm, "qwen"), smollm) != [expected]


def test_a_header_that_is_tokenized_differently_on_its_own_is_not_trained():
    tokenizer = tokenizer_with("llama3", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
    tokenizer.backend_tokenizer.pre_tokenizer = small_tokenizer().backend_tokenizer.pre_tokenizer
    dataset = dataset_of([turns("Hi", "Hello")])
    assert trained_text(build_eagle3_dataset(dataset, tokenizer, "llama3"), tokenizer) == ["Hello<|eot_id|>"]
    assert trained_text(specforges(dataset, tokenizer, "llama3"), tokenizer) == ["\nHello<|eot_id|>"]


def test_a_name_that_does_not_fit_the_tokenizer_is_an_error(small):
    with pytest.raises(DataError, match=r"No answer was found.*start_header_id"):
        build_eagle3_dataset(dataset_of(random_chats(3)), small, "llama3")


def test_a_row_whose_last_turn_is_cut_off_is_dropped(small):
    dataset = dataset_of([turns("Hi", "One", "Why " * 80, "Two"), turns("Hi", "Three")])
    prepared = build_eagle3_dataset(dataset, small, "qwen", max_length=60, train_only_last_turn=True)
    assert trained_text(prepared, small) == [f"Three{END}"]


@pytest.mark.parametrize("column", ["messages", "tokenize", "chat_template"])
def test_a_column_named_like_an_argument_changes_nothing(small, column):
    chats = random_chats(3)
    ours = build_eagle3_dataset(dataset_of(chats, **{column: ["x"] * 3}), small, "qwen")
    assert rows_of(ours) == rows_of(specforges(dataset_of(chats), small, "qwen"))


def test_an_entry_without_an_end_marker_ends_answers_at_the_eos_token():
    tokenizer = tokenizer_with("deepseek_r1_distill", "<｜Assistant｜>")
    tokenizer.add_special_tokens({"eos_token": "<｜end▁of▁sentence｜>"})
    prepared = build_eagle3_dataset(dataset_of([turns("A", "B", "C", "D")]), tokenizer, "deepseek-r1-distill")
    assert trained_text(prepared, tokenizer) == [f"B{tokenizer.eos_token}D{tokenizer.eos_token}"]


@pytest.mark.parametrize("key", [None, "same"])
def test_the_cache_follows_the_content_and_not_the_key(small, tmp_path, key):
    for seed, max_length in ((0, 70), (1, 70), (1, 80), (1, 80)):
        dataset = dataset_of(random_chats(4, seed))
        ours = build_eagle3_dataset(dataset, small, "qwen", max_length, cache_dir=str(tmp_path / "own"), cache_key=key)
        assert rows_of(ours) == rows_of(specforges(dataset, small, "qwen", max_length=max_length))
    assert len(list((tmp_path / "own").rglob("specforge/*/*.arrow"))) == 3


@pytest.mark.parametrize("name", [None, "qwen"])
def test_an_answer_of_weight_zero_is_not_trained(small, name):
    chat = [m | {"weight": int(m["content"] != "Wrong")} for m in turns("A", "Wrong", "B", "Right")]
    assert trained_text(build_eagle3_dataset(dataset_of([chat]), small, name), small)[0].strip() == "Right<|im_end|>"


@pytest.mark.usefixtures("without_specforge")
@pytest.mark.parametrize(("last_turn", "answers"), [(False, ["One", "Two"]), (True, ["Two"])])
def test_without_specforge_the_tokenizers_own_template_is_used(small, last_turn, answers):
    chat = turns("A", "One", "B", "Two", "C")
    with pytest.warns(UserWarning, match="own template stands in for 'qwen'"):
        prepared = build_eagle3_dataset(dataset_of([chat, chat]), small, "qwen", train_only_last_turn=last_turn)
    assert prepared[0]["input_ids"].tolist() == [small.apply_chat_template(chat)["input_ids"]]
    assert [text.replace("<|im_end|>", " ").split() for text in trained_text(prepared, small)] == [answers] * 2


def test_a_bad_row_is_left_out_with_its_number(small):
    dataset = dataset_of([turns("A", "B"), turns("A", None), turns("C", "D")])
    with pytest.warns(UserWarning, match=r"1 bad rows were left out.*[Rr]ow 1.*null content"):
        assert len(build_eagle3_dataset(dataset, small, "qwen")) == 2
    with pytest.raises(DataError, match="No row can be used"):
        build_eagle3_dataset(dataset.select([1]), small, "qwen")


def test_no_rows_give_no_rows(small):
    assert len(build_eagle3_dataset(dataset_of(random_chats(1)).select([]), small, "qwen")) == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chat_template": "qwn"}, ValueError, "not a name in SpecForge's registry"),
        ({"minimum_valid_tokens": -1}, ValueError, "at least 0"),
        ({"max_length": 0}, ValueError, "at least 1"),
        ({"loss_mask_filter": 3}, TypeError, "must be a function"),
        ({"is_preformatted": True}, DataError, "column 'text' is read"),
        ({"dataset": DatasetDict()}, TypeError, "Give one split"),
    ],
)
def test_a_wrong_argument_is_explained(small, options, error, message):
    with pytest.raises(error, match=message):
        build_eagle3_dataset(**{"dataset": dataset_of(random_chats(1)), "tokenizer": small, **options})
