"""Two rows are duplicates only if training on them would be the same, or nearly so apart from what many rows share."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from arrowfeed import DataError
from arrowfeed.core.ragged import Ragged
from arrowfeed.rows import shared_text
from benchmarks.mixture import jaccard
from tests.planning.sources import SUMS, prepare, prose, rows, source, tags, written
from tests.planning.test_training import trainer_of
from tests.support import small_tokenizer
from tests.trainers.trl.both import assistant, user

RNG = random.Random(1)
TASK, LONG, ANSWER = (prose(RNG, count) for count in (250, 300, 30))
MODES = pytest.mark.parametrize("mode", ["exact", "near"])


@pytest.fixture(scope="module")
def tokenizer():
    """Its template writes documents, a switch, calls and a key that no reader knows."""
    (tokenizer := small_tokenizer()).chat_template = (
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}{{ 'think' if enable_thinking }}{{ reasoning_effort }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ m.memo }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    return tokenizer


@pytest.fixture
def removed(tokenizer, tmp_path):
    def find(rows, kind="sft", **settings):
        """Return each removed row with the row that it matched, both counted from 0."""
        report = prepare(written(tmp_path / "rows.jsonl", rows), tokenizer, kind, **settings | limit(kind)).report
        return {int(each.row.split()[-1]) - 1: int(each.matched.split()[-1]) - 1 for each in report.removed}

    return find


def limit(kind):
    return {} if kind == "grpo" else {"max_length": None}


def chat(*texts, **columns):
    messages = [text if isinstance(text, dict) else (user, assistant)[at % 2](text) for at, text in enumerate(texts)]
    return {"messages": messages, **columns}


def call(arguments, id="call_1"):
    function = {"name": "look", "arguments": arguments}
    return assistant("") | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def edited(text, at=100):
    words = text.split()
    return " ".join([*words[:at], "changed", *words[at + 1 :]])


SHARING = {
    "before the user's text": ("sft", lambda own: chat(f"{TASK} {own}", ANSWER)),
    "around the user's text": ("sft", lambda own: chat(f"{TASK} {own} {LONG}", ANSWER)),
    "in an earlier turn": ("sft", lambda own: chat(TASK, LONG, own, ANSWER)),
    "in the answer": ("sft", lambda own: chat("Go.", f"{TASK} {own}")),
    "in a tool call": ("sft", lambda own: chat("Go.", call({"plan": TASK, "query": own}))),
    "in a document": ("sft", lambda own: {"text": f"{TASK} {own}"}),
    "in a pair": ("dpo", lambda own: {"prompt": f"{TASK} {own}", "chosen": ANSWER, "rejected": LONG}),
    "in a task": ("grpo", lambda own: {"prompt": [user(f"{TASK} {own}")]}),
}


@pytest.mark.parametrize("own_words", [1, 8, 20])
@pytest.mark.parametrize("place", SHARING)
def test_text_that_many_rows_share_makes_them_alike_only_if_they_add_nothing_to_it(removed, place, own_words):
    kind, make = SHARING[place]
    found = removed([make(" ".join([f"word{at}"] * own_words)) for at in range(40)], kind, dedup="near")
    are_copies = own_words == 1 and place in ("in a document", "in the answer", "in a tool call")
    assert found == (dict.fromkeys(range(1, 40), 0) if are_copies else {})


VARIANTS = {
    "a counter": lambda at: f"{LONG} visited {at}",
    "a date and a counter": lambda at: f"{TASK} 2024-{at % 12}-{at % 28} {at % 24}:{at % 60} {LONG} visited {at}",
    "an edit": lambda at: edited(LONG, at * 37 % 300),
}


@pytest.mark.parametrize("count", [15, 16, 300])
@pytest.mark.parametrize("case", VARIANTS)
def test_a_page_with_any_number_of_variants_leaves_one(removed, case, count):
    data = [{"text": VARIANTS[case](at)} for at in range(count)]
    assert removed(data, dedup="near") == dict.fromkeys(range(1, count), 0)


def test_many_variants_of_an_evaluation_row_are_removed(removed):
    data = [{"text": VARIANTS["a counter"](at)} for at in range(100)] + [{"text": TASK}]
    assert list(removed(data, dedup="near", eval_dataset=Dataset.from_list([{"text": LONG}]))) == list(range(100))


WRITTEN_OUT = {
    "a question and its answer": lambda text, rng: f"{text}\nQ: {prose(rng, 10)}\nA: {prose(rng, 4)}",
    "without labels": lambda text, rng: f"{text} {prose(rng, 8)}",
    "the question first": lambda text, rng: f"{prose(rng, 8)} {text} Yes.",
    "a long answer and a fixed end": lambda text, rng: f"{text} {prose(rng, 14)} {ANSWER}",
    "a short question": lambda text, rng: f"{text} Who is {prose(rng, 1)}? Nobody.",
    "a sum": lambda text, rng: f"{text} {rng.randrange(10**6)} + 1 = more",
    "a short review": lambda text, rng: f"{text} Review: {prose(rng, 2)}\nSentiment: good",
}


@pytest.mark.parametrize("questions", [2, 10, 20])
@pytest.mark.parametrize("case", WRITTEN_OUT)
def test_different_questions_on_a_document_stay_in_plain_text(removed, case, questions):
    rng = random.Random(0)
    texts = [WRITTEN_OUT[case](text, rng) for text in (TASK, LONG) for _ in range(questions)]
    assert removed([{"text": text} for text in texts], dedup="near") == {}
    assert jaccard(*texts[:2]) == 0


def test_a_document_with_a_rewritten_sentence_or_an_added_footer_is_a_duplicate(removed):
    texts = [f"{TASK} {prose(random.Random(at), 12)} {LONG}" for at in range(2)]
    assert removed([{"text": text} for text in (*texts, f"{texts[0]} {ANSWER}")], dedup="near") == {1: 0, 2: 0}


@pytest.mark.parametrize("place", SHARING)
def test_a_near_copy_is_found_behind_text_that_many_rows_share(removed, place):
    (kind, make), rng = SHARING[place], random.Random(place)
    texts = [prose(rng, 120) for _ in range(40)]
    data = list(map(make, [*texts, *(edited(text, 60) for text in texts[:10])]))
    assert removed(data, kind, dedup="near") == {40 + at: at for at in range(10)}


def test_rows_of_shared_pieces_are_not_alike_for_the_few_words_that_only_they_have(removed):
    rng = random.Random(2)
    questions, texts = [prose(rng, 6) for _ in range(2)], [prose(rng, 12) for _ in range(20)]
    assert removed([{"text": f"{text} {TASK} {each}"} for text in texts for each in questions], dedup="near") == {}


@pytest.mark.parametrize("place", ["before the user's text", "around the user's text", "in a pair", "in a task"])
def test_even_two_prompts_differ_by_a_passage(removed, place):
    (kind, make), rng = SHARING[place], random.Random(place)
    assert removed([make(prose(rng, 8)) for _ in range(2)], kind, dedup="near") == {}


def test_operators_count_after_a_long_instruction(removed):
    assert (
        removed([{"prompt": f"{TASK} 7 {sign} {at}"} for at in range(9) for sign in "+-×"], "grpo", dedup="near") == {}
    )


def test_a_text_that_is_often_copied_is_not_taken_for_an_instruction(removed):
    found = removed([{"text": LONG}] * 30 + [{"text": edited(LONG)}] * 2, dedup="near")
    assert found == dict.fromkeys(range(1, 32), 0)


@pytest.mark.parametrize("length", [17, 24, 25, 100])
def test_every_letter_of_a_long_word_counts(removed, length):
    strands = ["A" * at + "C" + "A" * (length - at - 1) for at in range(length)]
    data = [{"prompt": f"Does it bind? {strand}", "completion": " yes"} for strand in [*strands, strands[9].lower()]]
    assert removed(data, dedup="near") == {length: 9}


@pytest.mark.parametrize("edits", [4, 5, 8])
def test_a_row_is_removed_only_for_a_similar_row_that_is_kept(removed, edits):
    """Each text is the one before it with a few more edits."""
    rng, texts = random.Random(3), []
    words = prose(rng, 280).split()
    for at in range(100 * edits):
        words[at * 37 % 280] = prose(rng, 1)
        if at % edits == 0:
            texts.append(" ".join(words))
    found = removed([{"text": text} for text in texts * 2], dedup="near", dedup_threshold=0.7)
    assert found.keys().isdisjoint(found.values())
    assert all(jaccard(texts[row % len(texts)], texts[original]) >= 0.7 for row, original in found.items())
    assert len(texts) * 1.4 < len(found) < len(texts) * 1.7


def test_a_few_variants_of_one_text_leave_one(removed):
    assert removed([{"text": edited(LONG, 20 * at)} for at in range(12)], dedup="near") == dict.fromkeys(
        range(1, 12), 0
    )


def test_shared_runs_are_counted_by_rows_in_any_number_of_passes(monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.integers(2**32, size=300, dtype=np.uint32)
    batches = [Ragged.from_lengths(rng.choice(values, 1000), np.full(10, 100)) for _ in range(5)]
    counted = Counter(value for batch in batches for row in range(10) for value in set(batch[row].tolist()))
    expected = sorted(value for value, rows in counted.items() if rows >= shared_text.MANY_ROWS)
    for at_once in (2**20, 200):
        monkeypatch.setattr(shared_text, "RUNS_AT_ONCE", at_once)
        assert shared_text.shared_runs(map(shared_text.distinct_runs, batches), 5000).tolist() == expected
    assert 50 < len(expected) < 250


@pytest.mark.parametrize("count", [0, 3, 200_000])
def test_shared_text_has_exactly_its_runs(count):
    rng, ends = np.random.default_rng(count), np.array([0, 1, 2**32 - 1], np.uint32)
    runs = np.unique(np.r_[ends, rng.integers(2**32, size=count, dtype=np.uint32)][:count])
    asked = np.r_[ends, runs, runs + np.uint32(1), rng.integers(2**32, size=1000, dtype=np.uint32)]
    assert np.array_equal(shared_text.SharedText(runs).has(asked), np.isin(asked, runs))


def weighted(*weights):
    return chat(TASK, assistant(ANSWER) | {"weight": weights[0]}, "More.", assistant(LONG) | {"weight": weights[1]})


def with_parts(*weights):
    parts = [{"type": "text", "text": text, "weight": own} for text, own in zip((ANSWER, LONG), weights, strict=True)]
    return chat(TASK, assistant(parts))


def with_variables(**variables):
    return chat("May I cancel?", "Yes.", chat_template_kwargs=variables)


TURNS = chat(TASK, ANSWER, "More.", LONG)["messages"]
PAIR = {"prompt": TASK, "chosen": ANSWER, "rejected": LONG}
TRAINED_DIFFERENTLY = {
    "documents": ("sft", *(with_variables(documents=[{"text": text}]) for text in (TASK, LONG))),
    "enable_thinking": ("sft", *(chat(TASK, LONG, chat_template_kwargs={"enable_thinking": x}) for x in (True, False))),
    "effort": ("sft", *(chat(TASK, LONG, chat_template_kwargs={"reasoning_effort": x}) for x in ("low", "high"))),
    "weights of turns": ("sft", weighted(0, 1), weighted(1, 0)),
    "a turn of weight 0": ("sft", weighted(0, 1), weighted(1, 1)),
    "weights of parts": ("sft", with_parts(0, 1), with_parts(1, 0)),
    "where the completion starts": ("sft", *({"prompt": TURNS[:at], "completion": TURNS[at:]} for at in (1, 3))),
    "where the prompt ends": ("sft", {"prompt": "a b ", "completion": "c"}, {"prompt": "a ", "completion": "b c"}),
    "a key that the template writes": ("sft", *(chat(user("Go.") | {"memo": text}, "Yes.") for text in (TASK, LONG))),
    "an argument called id": ("sft", chat("Go.", call({"id": 1})), chat("Go.", call({"id": 2}))),
    "margin": ("reward", PAIR | {"margin": 0.5}, PAIR | {"margin": 2.0}),
    "a seed for the reward": ("grpo", {"prompt": TASK, "env_seed": 2**60}, {"prompt": TASK, "env_seed": 2**60 + 1}),
    "tests for the reward": ("grpo", *({"prompt": TASK, "answer": "4", "tests": [{"in": x}]} for x in (1, 2))),
}


@MODES
@pytest.mark.parametrize("case", TRAINED_DIFFERENTLY)
def test_rows_that_train_differently_stay_and_their_copies_go(removed, case, mode):
    kind, *pair = TRAINED_DIFFERENTLY[case]
    assert removed(pair * 2, kind, dedup=mode) == {2: 0, 3: 1}


def test_exact_minds_where_messages_end_and_near_does_not_mind_a_calls_id(removed):
    apart = [chat("a\nb", "Yes.", "c", "No."), chat("a", "Yes.", "b\nc", "No.")]
    assert removed(apart, dedup="exact") == {}
    calls = [
        chat("Go.", call({"a": 1, "b": "é"}, "call_1")),
        chat("Go.", call(json.dumps({"b": "é", "a": 1}), "call_2")),
    ]
    assert removed(calls, dedup="near") == {1: 0}


@MODES
def test_rows_with_equal_tokens_are_duplicates_whatever_else_their_messages_hold(removed, mode):
    data = [
        chat(user("Go.") | {"id": at}, call({"a": 1}, f"call_{at}") | {"timestamp": at, "model": f"model {at}"})
        for at in range(3)
    ]
    assert removed(data, dedup=mode) == {1: 0, 2: 0}
    prompts = [{"prompt": row["messages"][:1]} for row in data]
    assert removed(prompts, "grpo", dedup=mode) == {1: 0, 2: 0}


@MODES
@pytest.mark.parametrize(("completion_only", "kept"), [(True, 2), (False, 1)])
def test_a_prompt_with_its_completion_repeats_a_chat_only_if_their_labels_agree(small, mode, completion_only, kept):
    pair = Dataset.from_list([{"prompt": [user("Hi.")], "completion": [assistant("Hello.")]}])
    entries = [Dataset.from_list([chat("Hi.", "Hello.")]), {"path": pair, "completion_only_loss": completion_only}]
    assert len(prepare(entries, small, dedup=mode).dataset) == kept


@MODES
def test_a_row_that_is_not_trained_takes_no_copy_with_it(tokenizer, tmp_path, mode):
    entries = [source("text", 20, alias="unused", share=0), source("text", 20, share=1)]
    assert len(prepare(entries, tokenizer, dedup=mode).dataset) == 20
    file = written(tmp_path / "rows.jsonl", [chat(TASK, ANSWER, weight=weight) for weight in (0, 1)])
    assert prepare(file, tokenizer, dedup=mode, max_length=None).dataset[-1]["weight"] == 1


@MODES
@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({"last_turn_only": True}, {"assistant_only_loss": True}, 2),
        ({"assistant_only_loss": True}, {}, 2),
        ({"assistant_only_loss": True}, {"assistant_only_loss": True}, 1),
    ],
    ids=str,
)
def test_one_chat_under_other_loss_settings_stays(small, first, second, kept, mode):
    data = Dataset.from_list([chat("A bird?", "Wren.", "A fish?", "Pike.")])
    assert len(prepare([{"path": data, **first}, {"path": data, **second}], small, dedup=mode).dataset) == kept


@MODES
def test_a_chat_is_no_duplicate_of_its_words_as_plain_text(small, mode):
    plain, chats = [{"prompt": "Hi.", "completion": "Hello."}], [chat("Hi.", "Hello.")]
    assert len(prepare([Dataset.from_list(plain), Dataset.from_list(chats)], small, dedup=mode).dataset) == 2


def test_an_id_counts_for_grpo_if_a_reward_function_takes_it(model_folder, tmp_path):
    data = Dataset.from_list([{"prompt": "Solve it.", "id": at} for at in range(4)])
    rewards = {4: lambda completions, id, **_: [0.0] * len(id), 1: lambda completions, **_: [0.0] * len(completions)}
    for kept, reward in rewards.items():
        trainer = trainer_of("GRPO", model_folder, data, tmp_path, {"reward_funcs": reward}, dedup="exact")
        assert len(trainer.train_dataset) == kept


def as_chats(sums):
    return [chat(row["question"], row["answer"], id=at) for at, row in enumerate(sums)]


EVALUATION = {
    "a dataset": lambda sums, folder: Dataset.from_list(sums),
    "a file in another format": lambda sums, folder: written(folder / "test.jsonl", as_chats(sums)),
    "a stream": lambda sums, folder: Dataset.from_list(sums).to_iterable_dataset(),
    "several": lambda sums, folder: {"a": Dataset.from_list(sums[:3]), "b": Dataset.from_list(as_chats(sums[3:]))},
    "a mixture": lambda sums, folder: [Dataset.from_list(sums[:3]), Dataset.from_list(as_chats(sums[3:]))],
}


@MODES
@pytest.mark.parametrize("form", EVALUATION)
def test_training_rows_that_an_evaluation_set_has_are_removed(small, tmp_path, form, mode):
    sums = rows("sums", 35)
    evaluation = EVALUATION[form]([*sums[25:], sums[25]], tmp_path)
    prepared = prepare(Dataset.from_list(sums[:30] + sums[:2]), small, eval_dataset=evaluation, dedup=mode, **SUMS)
    assert tags(prepared.dataset, small) == [("sums", number) for number in range(25)]
    assert prepared.report.dropped == {"duplicate": 2, "duplicate of an evaluation row": 5}
    assert sum(len(list(each)) for each in prepared.eval_datasets.values()) == 11


def test_a_near_copy_of_an_evaluation_row_is_removed_however_it_is_trained(tokenizer, tmp_path):
    train = [weighted(0, 1), chat(TASK, ANSWER, "More.", edited(LONG)), chat("Hi.", "Hello.")]
    files = [
        written(tmp_path / name, own) for name, own in (("a.jsonl", train), ("b.jsonl", [{"messages": TURNS}] * 2))
    ]
    report = prepare(files[0], tokenizer, eval_dataset=files[1], dedup="near", max_length=None).report
    assert [(each.row, each.reason, each.matched) for each in report.removed] == [
        (f"{files[0]} line {line}", "duplicate of an evaluation row", f"{files[1]} line 1") for line in (1, 2)
    ]


@MODES
def test_grpo_compares_with_the_tasks_of_an_evaluation_set_on_the_columns_that_both_have(small, mode):
    def kept(train, test):
        data, evaluation = Dataset.from_list(train), Dataset.from_list(test)
        return list(prepare(data, small, "grpo", eval_dataset=evaluation, dedup=mode).dataset["game"])

    tasks = [{"prompt": f"Task {at}.", "game": at} for at in range(3)]
    assert kept(tasks, [{"prompt": "Task 1.", "origin": "test"}]) == [0, 2]
    guesses = [{"prompt": "Guess.", "answer": str(at), "game": at} for at in range(3)]
    assert kept(guesses, [{"prompt": "Guess.", "answer": "1", "solution": "It is 1."}]) == [0, 2]
    assert kept([{"prompt": "Play.", "game": at} for at in range(3)], [{"prompt": "Play.", "game": 2}]) == [0, 1]


@pytest.mark.usefixtures("in_a_checkout")
def test_inspect_lists_the_rows_that_the_evaluation_set_takes(model_folder, tmp_path):
    from arrowfeed.cli.main import main

    train, test = written(tmp_path / "a.jsonl", rows("chat", 9)), written(tmp_path / "b.jsonl", rows("chat", 1))
    flags = ["--model_name_or_path", model_folder, "--dataset_name", train, "--eval_dataset_name", test]
    main(["inspect", *flags, "--eval_strategy", "epoch", "--dedup", "exact", "--removed", "removed.jsonl"])
    assert json.loads((tmp_path / "removed.jsonl").read_text())["matched"] == f"{test} line 1"


def test_an_evaluation_set_that_cannot_be_compared_or_that_takes_all_rows_is_named(small, tmp_path):
    data = source("text", 9)["path"]
    with pytest.warns(UserWarning, match="cannot compare .* 'eval', because that is tokenized"):
        prepare(data, small, eval_dataset=Dataset.from_dict({"input_ids": [[5, 6, 7]]}), dedup="exact")
    prepare(data, small).save(tmp_path / "ready")
    with pytest.warns(UserWarning, match="because that is a prepared folder"):
        prepare(data, small, eval_dataset=tmp_path / "ready", dedup="exact")
    with pytest.raises(DataError, match="no rows left, since `dedup` removes those that the evaluation set has too"):
        prepare(data, small, eval_dataset=data, dedup="exact")


QUESTIONS = {
    "Chinese": "一个水池有两个进水管，单开甲管六小时注满，单开乙管八小时注满，同时打开需要多久？",
    "lines": 'Ann has "three" <red> apples\nand\ttwo pears & 𝑥 plums.\nHow many fruits?',
    "LaTeX": "Find $a \\times b \\neq \\theta$ for\nthese numbers.",
}


def as_entities(text):
    return "".join(each if each.isascii() and each.isalnum() else f"&#{ord(each)};" for each in text)


def as_address(text):
    return "https://example.com/?q=" + "".join(f"%{byte:02X}" for byte in text.encode())


HIDING = {
    "a document": lambda text: with_variables(documents=[{"title": "a", "text": text}]),
    "arguments": lambda text: chat("Go.", call({"q": text})),
    "escaped arguments": lambda text: chat("Go.", call(json.dumps({"q": text}))),
    "JSON in arguments": lambda text: chat("Go.", call(json.dumps({"body": json.dumps({"q": text})}))),
    "a tool's result": lambda text: chat("Go.", call({}), {"role": "tool", "content": json.dumps([text])}, "Yes."),
    "a tool's description": lambda text: chat("Go.", "Yes.", tools=[{"name": "f", "description": text}]),
    "an unknown key": lambda text: chat(user("Go.") | {"memo": text}, "Yes."),
    "reasoning": lambda text: chat("Go.", assistant("Yes.") | {"reasoning_content": text}),
    "a Python literal": lambda text: chat("Go.", f"q = {text!a}"),
    "a web page": lambda text: chat(f"<p>{as_entities(text)}</p>", "Yes."),
    "an address": lambda text: chat("Go.", call({"url": as_address(text)})),
}


@pytest.mark.parametrize("place", HIDING)
def test_a_test_question_is_found_wherever_and_however_it_is_quoted(removed, tmp_path, place):
    benchmark = written(tmp_path / "test.jsonl", [{"question": text} for text in QUESTIONS.values()])
    data = list(map(HIDING[place], [*QUESTIONS.values(), *(text[:12] for text in QUESTIONS.values())]))
    assert removed(data, decontaminate=benchmark) == {0: 0, 1: 1, 2: 2}
