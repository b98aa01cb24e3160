"""Duplicates and test questions: what is removed, what must stay, and how it is listed."""

import random

import pytest
from datasets import Dataset

from arrowfeed import DataError
from benchmarks.mixture import jaccard, restyled
from tests.planning.sources import SUMS, VOCABULARY, prepare, prose, rows, source, tags, written
from tests.trainers.trl.both import assistant, user

RNG = random.Random(0)
LONG, OTHER, QUESTION, ANSWER = (prose(RNG, count) for count in (400, 400, 20, 20))


def removed(rows, tokenizer, kind="sft", **settings):
    report = prepare(Dataset.from_list(rows), tokenizer, kind, max_length=None, **settings).report
    return {int(each.row.split()[-1]): int(each.matched.split()[-1]) for each in report.removed}


def chat(question, answer, system="Be brief."):
    return {"messages": [{"role": "system", "content": system}, user(question), assistant(answer)]}


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.9])
def test_near_duplicates_are_those_of_the_exact_similarity(small, threshold):
    rng = random.Random(threshold)
    originals = [prose(rng, 20, 150) for _ in range(400)]
    edited = [
        " ".join(word if rng.random() > rate else "new" for word in text.split())
        for text in originals
        for rate in [rng.uniform(0, 0.06)]
    ]
    found = removed(
        [{"text": text} for text in originals + [restyled(text, rng) for text in edited]],
        small,
        dedup="near",
        dedup_threshold=threshold,
    )
    expected = {400 + at: at for at in range(400) if jaccard(originals[at], edited[at]) >= threshold}
    assert found.items() <= expected.items()
    assert 50 < 0.98 * len(expected) <= len(found) < 400


PAIRS = {
    "equal": (chat(QUESTION, ANSWER), chat(QUESTION, ANSWER), "exact"),
    "case and punctuation": (chat(QUESTION, ANSWER), chat(QUESTION.upper() + "?", ANSWER.replace(" ", ",  ")), "near"),
    "one word": (chat(LONG, ANSWER), chat(LONG + " please", ANSWER), "near"),
    "no spaces": (chat("问", text := "".join(map(chr, range(0x4E00, 0x4E80)))), chat("问", text + "了"), "near"),
    "a shared system prompt": (chat(QUESTION, ANSWER, LONG), chat(ANSWER, QUESTION, LONG), None),
    "another task in the system prompt": (chat("Go.", "Done.", LONG), chat("Go.", "Done.", OTHER), None),
    "another answer": (chat(LONG, "Yes."), chat(LONG, "No."), None),
    "another sign": (chat(LONG, "-1.5"), chat(LONG, "15"), None),
    "another operator": (chat("Simplify a - b for b = 0.", "a"), chat("Simplify a + b for b = 0.", "a"), None),
    "a sign among words": (chat(LONG, "x = -5"), chat(LONG, "x = 5"), None),
    "spaces in a sum": (chat("What is 2+2?", "4"), chat("what is 2 + 2", "4"), "near"),
    "a shared instruction and a label": (chat(f"{LONG} {QUESTION}", "Spam."), chat(f"{LONG} {ANSWER}", "Spam."), None),
    "another earlier answer": (
        *(
            {"messages": [user(LONG), assistant(text), user("Thanks."), assistant(OTHER)]}
            for text in (QUESTION, ANSWER)
        ),
        None,
    ),
    "another short question": (chat("Who are you?", ANSWER), chat("What is your name?", ANSWER), None),
    "another question": (chat(QUESTION, "Yes."), chat(ANSWER, "Yes."), None),
}


@pytest.mark.parametrize("case", PAIRS)
def test_what_makes_two_rows_the_same(small, case):
    *pair, from_mode = PAIRS[case]
    found = {mode: removed(pair, small, dedup=mode) for mode in ("exact", "near")}
    assert found == {"exact": {1: 0} if from_mode == "exact" else {}, "near": {1: 0} if from_mode else {}}


def test_a_shared_tool_list_makes_no_duplicate(small):
    tools = [{"type": "function", "function": {"name": "look", "description": LONG, "parameters": {"type": "object"}}}]
    assert removed([row | {"tools": tools} for row in rows("chat", 50)], small, dedup="near") == {}


def test_preferences_differ_by_their_rejected_answer_and_their_label(small):
    pair = {"prompt": LONG, "chosen": ANSWER, "rejected": QUESTION}
    assert removed([pair, pair | {"rejected": "No."}, pair], small, "dpo", dedup="near") == {2: 0}
    labelled = [{"prompt": LONG, "completion": ANSWER, "label": label} for label in (True, False, True)]
    assert removed(labelled, small, "kto", dedup="near") == {2: 0}


@pytest.mark.parametrize("mode", ["exact", "near"])
def test_prompts_differ_by_their_answer_and_ids_by_their_labels(small, mode):
    prompts = [{"prompt": LONG, "answer": answer, "id": at} for at, answer in enumerate([4, 5, 4])]
    data = Dataset.from_list(prompts)
    assert list(prepare(data, small, "grpo", dedup=mode).dataset["id"]) == [0, 1]
    ids = list(range(10, 90))
    labels = [[-100] * 40 + ids[40:], ids[:40] + [-100] * 40]
    assert removed([{"input_ids": ids, "labels": own} for own in labels * 2], small, dedup=mode) == {2: 0, 3: 1}


def test_losing_most_of_a_source_is_warned_of(small):
    with pytest.warns(UserWarning, match="9 of the 10 rows of 'data' are removed"):
        removed([{"text": LONG}] * 10, small, dedup="exact")


def test_duplicates_across_formats_are_listed_by_file_and_line_and_never_held_out(small, tmp_path):
    sums = rows("sums", 30)
    shared = [
        {"conversations": [{"from": "human", "value": row["question"]}, {"from": "gpt", "value": row["answer"]}]}
        for row in sums[10:] + rows("sums", 40)[30:]
    ]
    first, second = written(tmp_path / "sums.jsonl", sums), written(tmp_path / "shared.jsonl", shared)
    for _ in ("cold", "from the cache"):
        prepared = prepare(
            [{"path": first, **SUMS, "completion_only_loss": False}, {"path": second}],
            small,
            dedup="exact",
            test_split_size=0.5,
        )
        assert list(prepared.report.removed) == [
            ("shared", f"{second} line {at + 1}", "duplicate", f"{first} line {at + 11}", 1.0) for at in range(20)
        ]
        assert [each.duplicates for each in prepared.report.sources.values()] == [0, 20]
        seen = [tag for dataset in (prepared.dataset, *prepared.eval_datasets.values()) for tag in tags(dataset, small)]
        assert sorted(seen) == [("sums", number) for number in range(40)]


def test_a_row_that_is_dropped_anyway_takes_no_duplicate_with_it(small):
    entries = [source("text", 50, alias="strict", on_too_long="drop"), source("text", 50)]
    assert sorted(tags(prepare(entries, small, dedup="exact", max_length=60).dataset, small)) == [
        ("text", at) for at in range(50)
    ]


OPENING = "Answer the following multiple choice question, and explain each step of your reasoning: "
QUESTIONS = [prose(RNG, 8, 40) for _ in range(30)]
BENCHMARKS = {
    "question": lambda text: {"id": "x", "question": text, "answer": "4"},
    "with boilerplate": lambda text: {"problem": f"{OPENING}{text} Put your final answer in a box."},
    "messages": lambda text: chat(text, "4"),
    "a prompt of messages": lambda text: {"prompt": [user(text)]},
    "alpaca": lambda text: {"instruction": text, "output": "4"},
    "turns": lambda text: {"turns": [text, "Why?"], "category": "a", "id": "b"},
    "nested": lambda text: {"question": {"stem": text, "choices": [{"text": "4"}]}, "id": "x"},
    "with options": lambda text: {"prompt": f"{text}\nA. {text[::-1]}\nB. none of these\nAnswer:", "id": "x"},
    "one text column": lambda text: {"riddle": text, "level": 3},
}


@pytest.mark.parametrize("shape", BENCHMARKS)
def test_a_question_is_found_through_any_wrapping_and_boilerplate_is_not(small, tmp_path, shape):
    rng = random.Random(shape)
    file = written(tmp_path / "test.jsonl", list(map(BENCHMARKS[shape], QUESTIONS)))
    planted = [chat(f"Hi! {restyled(text.replace(' ', ', '), rng)} Thanks.", ANSWER) for text in QUESTIONS[:20]]
    planted += [chat("Ask me one.", f"{LONG} {text}") for text in QUESTIONS[20:]]
    clean = [chat(f"{OPENING}{prose(rng)} Put your final answer in a box.", "4") for _ in range(20)]
    clean += [chat(text[: len(text) // 2], "4") for text in QUESTIONS]
    assert removed(planted + clean, small, decontaminate=file) == {row: row + 1 for row in range(30)}


def test_a_short_question_matches_only_a_whole_prompt(small):
    benchmark = Dataset.from_dict({"question": ["What is 2+2?"]})
    assert removed([chat("what is 2 + 2", "4"), chat("What is 2+2+3?", "7")], small, decontaminate=benchmark) == {0: 0}


def test_generic_and_templated_questions_take_no_other_rows(small):
    generic, sums = "Which of the following statements is true?", [f"{OPENING * 3}{at} + 17" for at in range(10, 20)]
    benchmark = Dataset.from_dict({"question": [generic] * 3 + sums + QUESTIONS})
    data = [
        chat(f"{generic} {QUESTION}", "A"),
        chat(f"{OPENING * 3}55 + 17", "72"),
        chat(generic, "A"),
        chat(sums[0], "27"),
    ]
    assert removed(data, small, decontaminate=benchmark) == {2: 0, 3: 3}


def test_questions_are_read_from_each_file_and_each_named_column(small, tmp_path):
    digits = " + ".join(map(str, range(100, 110)))
    written(tmp_path / "tests" / "a.jsonl", [{"question": QUESTIONS[0]}, {"question": digits}])
    written(tmp_path / "tests" / "b.jsonl", [{"problem": QUESTIONS[1], "level": "easy"}])
    both = {"path": Dataset.from_list([{"one": QUESTIONS[2], "two": QUESTIONS[3]}]), "columns": ["one", "two"]}
    data = [chat(text, "4") for text in (QUESTIONS[0], digits, *QUESTIONS[1:5])]
    assert removed(data, small, decontaminate=[tmp_path / "tests", both]) == {0: 1, 1: 2, 2: 1, 3: 0, 4: 0}


def test_a_stream_is_decontaminated(small):
    data, benchmark = (
        rows("text", 1500),
        {"path": Dataset.from_list([{"a": VOCABULARY[0], "b": QUESTION}]), "columns": ["b"]},
    )
    data[1200]["text"] += QUESTION
    prepared = prepare(Dataset.from_list(data).to_iterable_dataset(), small, decontaminate=[benchmark])
    assert [number for _, number in tags(prepared.dataset, small)] == [*range(1200), *range(1201, 1500)]
    assert [each.row for each in prepared.report.removed] == ["row 1200 of the stream"]


def test_a_benchmark_without_questions_is_an_error(small, tmp_path):
    with pytest.raises(DataError, match=r"No test questions were found in .*odd.jsonl.*columns: \[COLUMN\]"):
        prepare([source("text")], small, decontaminate=written(tmp_path / "odd.jsonl", [{"a": "x", "b": "y"}]))


@pytest.mark.parametrize("others", [{}, {"question": None}])
def test_a_column_that_is_only_guessed_to_hold_the_questions_is_named(small, others):
    benchmark = Dataset.from_list([{"answer": ANSWER, **others}])
    with pytest.warns(UserWarning, match=r"its only text, 'answer', is taken .* `columns: \[answer\]`"):
        assert removed([chat(QUESTION, "4"), chat(QUESTION, ANSWER)], small, decontaminate=[benchmark]) == {1: 0}
