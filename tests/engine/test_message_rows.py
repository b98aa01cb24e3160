"""A table with one message in each row trains as its chats do."""

import csv
import json
import random

import pytest
from datasets import Dataset

import arrowfeed
from arrowfeed import DataError, load_data
from arrowfeed.engine import message_rows
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.load import stream_data
from tests.chat.reference import shipped
from tests.schema.forms import assistant, user, write_jsonl
from tests.schema.test_shapes import read
from tests.tasks.checks import prepared
from tests.trainers.trl.both import examples, ours, with_template

CHATS = [[user(f"Question {at}?"), assistant(f"Answer {at}.")] * (1 + at) for at in range(6)]


def rows_of(chats=CHATS, id_column="conversation_id", **numbered):
    return [
        {id_column: at, **message, **{name: number(turn) for name, number in numbered.items()}}
        for at, chat in enumerate(chats)
        for turn, message in enumerate(chat)
    ]


def chats_of(dataset, mapping=None):
    return [row["messages"] for row in read(message_rows.as_chats(dataset, Executor(), mapping).data.table)[1]]


def ids_of(data, tokenizer, **settings):
    return list(arrowfeed.prepare_dataset(data, tokenizer, print_report=False, **settings).dataset["input_ids"])


@pytest.fixture
def tokenizer():
    return with_template(shipped("qwen2_5"))


def test_every_way_in_gives_the_chats(tokenizer, tmp_path):
    path, plain = write_jsonl(tmp_path / "log.jsonl", rows_of()), Dataset.from_dict({"messages": CHATS})
    wanted = ids_of(plain, tokenizer)
    for data in (path, Dataset.from_list(rows_of()), [{"path": str(path), "fraction": 1}]):
        assert sorted(ids_of(data, tokenizer)) == sorted(wanted)
    trainer = ours(load_data(path), tokenizer, given={"eval_dataset": Dataset.from_list(rows_of())})
    assert (
        examples(trainer.train_dataset)
        == examples(trainer.eval_dataset)
        == examples(ours(plain, tokenizer).train_dataset)
    )


def test_a_log_beside_a_file_of_chats_is_a_source_of_its_own(tokenizer, tmp_path):
    paths = [write_jsonl(tmp_path / "a.jsonl", [{"messages": CHATS[0]}]), write_jsonl(tmp_path / "b.jsonl", rows_of())]
    assert sorted(ids_of(paths, tokenizer)) == sorted(
        ids_of(Dataset.from_dict({"messages": [CHATS[0], *CHATS]}), tokenizer)
    )


def test_a_bad_chat_is_named_by_its_file_and_first_line(tokenizer, tmp_path):
    rows = rows_of()
    rows[3]["content"] = None
    with pytest.raises(DataError, match=r"log\.jsonl chat at line 3, column 'messages'"):
        ids_of(write_jsonl(tmp_path / "log.jsonl", rows), tokenizer)
    with pytest.raises(DataError, match=r"^chat at row 2, column 'messages'"):
        ids_of(Dataset.from_list(rows), tokenizer)


def test_a_stream_is_refused_with_the_reason(tokenizer, tmp_path):
    rows = [{"role": row["role"], "text": row["content"]} for row in rows_of()]
    with pytest.raises(DataError, match=r"one message in each row.*streaming off"):
        ids_of(stream_data(write_jsonl(tmp_path / "log.jsonl", rows), on_bad_row="error"), tokenizer)


@pytest.mark.parametrize("order", [{"turn": int}, {"created_at": lambda turn: f"2024-01-02T10:{turn:02}:00Z"}])
def test_shuffled_rows_of_a_csv_are_put_in_order(order, tmp_path, monkeypatch):
    monkeypatch.setattr(message_rows, "_SHARD_BYTES", 200)
    random.Random(0).shuffle(rows := rows_of(id_column="Session ID", **order))
    with (tmp_path / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    assert sorted(chats_of(load_data(tmp_path / "log.csv")), key=len) == CHATS


@pytest.mark.parametrize(
    "write",
    [
        lambda role, text: {"speaker": role, "text": text},
        lambda role, text: {"from": {"user": "human"}.get(role, "gpt"), "value": text},
        lambda role, text: {"type": {"user": "human"}.get(role, "ai"), "data": {"content": text}},
        lambda role, text: {"message": {"role": role, "content": text}},
        lambda role, text: {
            "message": json.dumps({"type": {"user": "human"}.get(role, "ai"), "data": {"content": text}})
        },
    ],
)
def test_rows_may_be_messages_of_any_format(write, tmp_path):
    rows = [{"thread_id": row["conversation_id"], **write(row["role"], row["content"])} for row in rows_of()]
    assert chats_of(load_data(write_jsonl(tmp_path / "log.jsonl", rows))) == CHATS


@pytest.mark.parametrize(
    "files",
    [
        CHATS,
        [rows_of(CHATS[:3]), rows_of(CHATS[3:])],
        [rows_of()[:3], rows_of()[3:]],
    ],
    ids=["a chat in each", "each numbers its own", "shards"],
)
def test_the_chats_of_several_files(files, tmp_path):
    assert chats_of(load_data([write_jsonl(tmp_path / f"{at}.jsonl", rows) for at, rows in enumerate(files)])) == CHATS


def test_a_system_column_belongs_to_the_chat(tmp_path):
    rows = rows_of(CHATS[:1], system=lambda turn: None if turn else "Be brief.")
    assert chats_of(Dataset.from_list(rows)) == [[{"role": "system", "content": "Be brief."}, *CHATS[0]]]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (rows_of(id_column="ticket"), "'ticket' may tell its chats apart"),
        (rows_of(id_column="idx"), "'idx' may tell its chats apart"),
        ([{"role": "system", "content": "Be brief."}, *CHATS[0]] * 2, "line 4: .* another chat seems to start"),
        ([row | {"conversation_id": 0} for row in rows_of(turn=int)], "line 3: .* 'turn' starts again"),
        (rows_of(parent_id=lambda turn: min(turn, 2)), "line 6: .* has branches"),
        ([row | {"user_id": who} for who in "ab" for row in rows_of(CHATS[:1])], "rename 'user_id' to session_id"),
        ([row | {"shop": shop} for shop in "ab" for row in rows_of()], "several values of 'shop'"),
        (rows_of(system=str), "line 2: .* 'system' changes"),
    ],
)
def test_chats_that_cannot_be_told_apart_are_refused(rows, said, tmp_path):
    with pytest.raises(DataError, match=said):
        chats_of(load_data(write_jsonl(tmp_path / "log.jsonl", rows)))


@pytest.mark.parametrize("order", [{"turn": lambda turn: str(turn or "NaN")}, {"time": lambda turn: 9.5 - turn}])
def test_a_column_that_gives_no_order_leaves_the_rows_as_they_are(order):
    with pytest.warns(UserWarning, match="in the order of the rows"):
        chats = chats_of(Dataset.from_list(rows_of(**order)))
    assert [[message["content"] for message in chat] for chat in chats] == [
        [message["content"] for message in chat] for chat in CHATS
    ]


def test_a_very_long_chat_without_an_id_gets_a_warning():
    with pytest.warns(UserWarning, match="202 rows .* read as one chat"):
        assert len(chats_of(Dataset.from_list(CHATS[0] * 101))) == 1


@pytest.mark.parametrize(
    ("rows", "mapping"),
    [
        (rows_of(), {"text": "content"}),
        ([{"role": "user", "text": "Hi"}], None),
        ([{"author": who, "text": "Hi"} for who in ("human", "ai")], None),
        ([{"author": "Ann", "content": "Hi"}], None),
    ],
)
def test_texts_stay_texts(rows, mapping):
    dataset = Dataset.from_list(rows)
    assert message_rows.as_chats(dataset, Executor(), mapping) is dataset


def log_of(order, **columns):
    """One chat from words such as Q1 and A1, with a sequence of values for each further column."""
    said = [(user if word[0] == "Q" else assistant)(word) for word in order.split()]
    return [{"chat_id": 1, **each, **{name: own[at] for name, own in columns.items()}} for at, each in enumerate(said)]


def outcome_of(data):
    """Return the words of each chat that can be trained, and the causes of the others."""
    dataset = Dataset.from_list(data) if isinstance(data, list) else data
    _, rows, notes = read(message_rows.as_chats(dataset, Executor(), None).data.table)
    words = [" ".join(each["content"] for each in row["messages"]) for row in rows if row["messages"]]
    return words, [fault.cause for fault in notes.bad_rows().values()]


EARLY, LATE = 1700000000, 1700000009


@pytest.mark.parametrize(
    "rows",
    [
        log_of("Q1 A2 Q2 A1", id="adcb", parent_id=[None, "c", "b", "a"]),
        log_of("Q1 A2 Q2 A1", id=[1, 4, 3, 2], parent_id=[0.0, 3.0, 2.0, 1.0], time=[EARLY] * 3 + [LATE]),
        log_of("Q1 A1 Q2 A2", message_id="abcd", parent_id=["", "a", "", "c"]),
        log_of("A2 Q2 A1 Q1", timestamp=[LATE, LATE, EARLY, EARLY]),
        log_of("Q2 A2 Q1 A1", timestamp=[LATE, LATE, EARLY, EARLY]),
        log_of("A1 Q2 A2 Q1", timestamp=[EARLY, LATE, LATE, EARLY]),
        log_of("A2 Q2 A1 Q1", turn=[2, 2, 1, 1]),
        log_of("Q1 A1 Q2 A2", turn=[1, 1, 2, 2], index=[0, 1, 2, 3]),
        log_of("Q1 A1 Q2 A2", timestamp=[EARLY, EARLY + 1, EARLY + 1, LATE]),
        log_of("Q1 A1 Q2 A2", timestamp=[EARLY] * 4),
        log_of("Q1 A1 Q2 A2", user_id=["ann", "bot", "ann", "bot"], request_id="aabb"),
    ],
)
def test_the_columns_give_the_order(rows):
    assert outcome_of(rows) == (["Q1 A1 Q2 A2"], [])


def test_a_shuffled_chain_of_any_length_is_put_in_order():
    for length in range(2, 20):
        order = " ".join(f"{'QA'[at % 2]}{at}" for at in range(length))
        random.Random(length).shuffle(rows := log_of(order, id=range(length), parent_id=range(-1, length)))
        assert outcome_of(rows) == ([order], [])


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (log_of("Q1 A1 Q2 A2", index=[0, 3, 2, 1], turn=[0, 1, 2, 3]), "give different orders"),
        (log_of("A1 Q1", index=[0, 1], timestamp=[LATE, EARLY]), "give different orders"),
        (log_of("A1 Q1 A2 Q2", turn=[1, 1, 2, 2]), "same 'turn', and their order is in doubt"),
        (log_of("A2 Q2 A1 Q1", timestamp=[EARLY] * 4), "in doubt"),
        (log_of("A1 Q2 A2 Q1", timestamp=[LATE, LATE, LATE, EARLY]), "in doubt"),
        (log_of("A2 A1 Q2 Q1", timestamp=[LATE, EARLY + 1, EARLY + 1, EARLY]), "in doubt"),
        (log_of("Q1 A1 A2", id="abd", parent_id=[None, "a", "c"]), "'parent_id' of a message is not in its chat"),
        (log_of("Q1 A2 Q2 A1", id="adcb", parent_id=[None, "c", None, "a"]), "does not follow its parent"),
        (log_of("Q1 A1", id="ab", parent_id="ba"), "does not follow its parent"),
    ],
)
def test_a_chat_whose_order_is_in_doubt_is_a_bad_row(rows, said):
    words, (cause,) = outcome_of(rows)
    assert words == []
    assert said in cause


@pytest.mark.parametrize("speakers", [("customer", "agent"), ("user", "Agent")])
def test_plain_speakers_are_read_as_their_roles(speakers):
    roles = dict(zip(("user", "assistant"), speakers, strict=True))
    rows = [
        {"chat": row["conversation_id"], "speaker": roles[row["role"]], "text": row["content"]} for row in rows_of()
    ]
    assert chats_of(Dataset.from_list(rows)) == CHATS


@pytest.mark.parametrize("speakers", [("Ann", "Bob"), ("user", "Bob"), (0, 1)])
def test_other_speakers_are_not_trained_as_loose_sentences(speakers):
    rows = [{"chat_id": chat, "speaker": who, "text": "It is low."} for chat in range(3) for who in speakers]
    with pytest.raises(DataError, match=r'one message in each row, from the speakers.*"assistant".*under "text"'):
        prepared(rows, "qwen2_5")
    assert len(prepared(rows, "qwen2_5", dataset_columns={"text": "text"}).rows) == 6


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        ("aQ aA ! aA bQ bA", ["bQ bA"]),
        ("aQ aA bQ bA ! cQ cA dQ dA", ["aQ aA", "dQ dA"]),
        ("aQ aA bQ bA !", ["aQ aA"]),
        ("aQ aA bQ cQ ! cA bA dQ dA", ["aQ aA", "dQ dA"]),
        ("aQ ! aA bQ cQ dA bA cA", ["bQ bA", "cQ cA"]),
        ("aQ aA -Q aA bQ bA", ["bQ bA"]),
        ("aQ aA -Q -A", ["aQ aA"]),
        ("aQ aA bQ bA -A", ["aQ aA"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Unreadable lines")
def test_a_chat_that_may_have_lost_a_message_is_a_bad_row(lines, kept, tmp_path):
    """A word is a chat's id and a role. "-" is a null id, and "!" a line that cannot be read."""

    def line(word):
        row = {"chat_id": word[0].strip("-") or None, **(user if word[-1] == "Q" else assistant)(word)}
        return '{"chat_id": ' if word == "!" else json.dumps(row)

    (tmp_path / "log.jsonl").write_text("\n".join(map(line, lines.split())))
    words, causes = outcome_of(load_data(tmp_path / "log.jsonl", on_bad_row="skip"))
    assert words == kept
    assert all("may belong to this chat" in cause or "has no 'chat_id'" in cause for cause in causes)


def test_a_message_without_an_id_can_be_skipped():
    rows = [*rows_of(), CHATS[0][0]]
    with pytest.raises(DataError, match=r"line 43.* has no 'conversation_id'.*skip"):
        prepared(rows, "qwen2_5")
    assert len(prepared(rows, "qwen2_5", on_bad_row="skip").rows) == len(CHATS)


def test_the_columns_that_made_the_chats_are_not_called_unused():
    rows = log_of("Q1 A1 Q2 A2", id="abcd", parent_id=[None, *"abc"], weight=[1, 0, 1, 1], mood="xxxx")
    outcome = prepared(rows, "qwen2_5", assistant_only_loss=True)
    assert outcome.report.unused == {"messages.mood": 1}
    assert ("A1" in outcome.trained(), "A2" in outcome.trained()) == (False, True)
