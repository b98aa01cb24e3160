import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import pytest
import torch

from arrowfeed import prepare_dataset
from arrowfeed.cli.main import main
from tests.chat_server import Unfinished, echo, serving
from tests.support import free_port, skip_before
from tests.training.eagle3.chats import tokenizer_with, turns
from tests.training.eagle3.tiny import tiny_model

TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


def call(city, **others):
    return {**others, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


@pytest.fixture
def server():
    with serving() as server:
        yield server


def flags(port, file, *others):
    address = f"--base_url=http://127.0.0.1:{port}/v1"
    return ["regenerate", address, f"--dataset_name={file}", "--output_file=out.jsonl", *map(str, others)]


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


@pytest.fixture
def regenerate(server, run, jsonl):
    def regenerate(rows, *others):
        regenerate.printed = run(*flags(server.server_port, jsonl(rows), *others))
        return written()

    return regenerate


@pytest.mark.parametrize("streaming", [False, True])
def test_each_answer_follows_the_new_ones_before_it(regenerate, streaming):
    rows = [{"id": 7, "messages": turns("A", "old", "B", "older")}, {"id": 8, "messages": turns("C")}]
    assert regenerate(rows, "--dataset_streaming", streaming) == [
        {"id": 7, "messages": turns("A", "re A", "B", "re A|re A|B")},
        {"id": 8, "messages": turns("C", "re C")},
    ]
    assert not Path("out.jsonl.problems").exists()


@pytest.mark.parametrize(
    ("row", "others"),
    [
        ({"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "old"}]}, []),
        ({"instruction": "A", "output": "old"}, []),
        ({"prompt": "A", "completion": "old"}, []),
        ({"q": "A", "a": "old"}, ["--dataset_columns", "prompt=q,completion=a"]),
        ({"prompt": "A"}, []),
        ({"prompt": turns("A")}, []),
        ({"q": "A"}, ["--dataset_columns", "prompt=q"]),
        ({"instruction": "A"}, []),
    ],
)
def test_every_conversational_shape_and_prompts_alone_become_messages(regenerate, row, others):
    assert regenerate([row], *others) == [{"messages": turns("A", "re A")}]


def test_answers_that_are_not_trained_stay_as_context(regenerate, server):
    context = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "kept", "weight": 0}]
    expected = [{"messages": context + turns("B", "re A|kept|B")}]
    assert regenerate([{"messages": context + turns("B", "old")}]) == expected
    assert regenerate([{"prompt": turns("A", "kept", "B"), "completion": turns("", "old")[1:]}]) == expected
    assert regenerate([{"prompt": turns("A", "kept", "B")}]) == expected
    assert all(request["messages"] == turns("A", "kept", "B") for request in server.requests)


@pytest.mark.parametrize("example", [{"prompt": "A"}, {"prompt": turns("A")}, {"messages": turns("A", "old")}])
def test_the_target_gets_the_inputs_that_training_will_give_its_template(regenerate, server, example):
    given = {"tools": [TOOL], "chat_template_kwargs": {"a": 1}, "enable_thinking": False, "image": None}
    inputs = {
        "tools": [{"type": "function", "function": TOOL}],
        "chat_template_kwargs": {"enable_thinking": False, "a": 1},
    }
    assert regenerate([example | given]) == [{"messages": turns("A", "re A")} | inputs]
    assert inputs.items() <= server.requests[0].items()


def test_verdicts_on_the_old_answer_go_and_a_column_that_is_not_sent_is_named(capsys, server, jsonl):
    row = {"prompt": "A", "completion": "old", "label": False, "context": "far"}
    main([*flags(server.server_port, jsonl([row])), "--model_name_or_path=target"])
    assert written() == [{"context": "far", "messages": turns("A", "re A")}]
    assert "'context' is filled but not read" in capsys.readouterr().err


def test_a_speaker_of_an_unknown_role_is_named_and_answered_but_a_greeting_stays(capsys, server, jsonl):
    greeting, question = {"role": "assistant", "content": "Hi"}, {"role": "customer", "content": "A"}
    file = jsonl([{"messages": [greeting, question, {"role": "assistant", "content": "old"}]}])
    main(flags(server.server_port, file, "--model_name_or_path=m"))
    answer = {"role": "assistant", "content": "re Hi|A"}
    assert written() == [{"messages": [greeting | {"weight": 0}, question, answer]}]
    assert "The role 'customer' is sent as it is" in capsys.readouterr().err


def test_a_result_does_not_follow_a_new_answer_if_the_old_call_was_only_text(regenerate):
    rest = [{"role": "tool", "content": "-3"}, {"role": "assistant", "content": "Cold."}]
    rows = regenerate([{"messages": turns("A", "call()") + rest}])
    contents = [[message["content"] for message in row["messages"]] for row in rows]
    assert contents == [["A", "re A"], ["A", "call()", "-3", "re A|call()|-3"]]


def test_a_server_that_fails_every_request_stops_the_run_and_the_last_output_stays(regenerate, server, monkeypatch):
    monkeypatch.setattr("arrowfeed.regenerate.server.MOST_OUTAGES", 3)
    rows = [{"prompt": name} for name in "ABCDE"]
    before = regenerate(rows)
    server.reply = lambda request: echo(request) if request["messages"] == turns("A") else 503
    with pytest.raises(SystemExit, match="keeps saying"):
        regenerate(rows, "--temperature", 1, "--max_retries", 0, "--concurrency", 1)
    assert written() == before


def completion(message):
    return json.dumps({"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}).encode()


BROKEN_REPLIES = {
    "cut JSON": completion({"content": "whole"})[:30],
    "a cut connection": Unfinished(completion({"content": "whole"})[:30]),
    "no body": b"",
    "not UTF-8": b"\xff\xfe{",
    "a list": b"[]",
    "no choices": b'{"choices": []}',
    "a null choice": b'{"choices": [null]}',
    "a null message": completion(None),
    "a text as the message": completion("hello"),
    "a number as the content": completion({"content": 5}),
    "half of a character": completion({"content": "\ud83d"}),
    "a null call": completion({"tool_calls": [None]}),
    "a call without a function": completion({"tool_calls": [{"id": "a"}]}),
    "a call without a name": completion({"tool_calls": [{"function": {"arguments": "{}"}}]}),
}


@pytest.mark.parametrize("broken", BROKEN_REPLIES)
def test_a_broken_reply_fails_its_own_row_and_no_other(regenerate, server, broken):
    server.reply = lambda request: BROKEN_REPLIES[broken] if request["messages"] == turns("B") else echo(request)
    rows = [{"messages": turns(name, "old", "more")} for name in "ABC"]
    assert [row["messages"][1]["content"] for row in regenerate(rows, "--max_retries", 0)] == ["re A", "re C"]
    [listed] = Path("out.jsonl.problems").read_text().splitlines()
    assert listed.startswith("failed: ") and "data.jsonl line 2," in listed


@pytest.mark.parametrize("failing", ["BCDE", "E", "more"])
def test_a_second_run_that_loses_answers_leaves_the_output_and_fails(regenerate, server, failing):
    rows = [{"messages": turns(name, "old", "more")} for name in "ABCDE"]
    before = regenerate(rows)
    server.reply = lambda request: 400 if request["messages"][-1]["content"] in failing else {"content": "new"}
    with pytest.raises(SystemExit, match=r"out.jsonl stays as it was, because it has 10 answers.*of the 5 rows failed"):
        regenerate(rows, "--temperature", 1)
    assert written() == before
    assert '"new"' in Path("out.jsonl.partial").read_text()
    server.reply = lambda _: {"content": "new"}
    assert regenerate(rows, "--temperature", 1) == [{"messages": turns(name, "new", "more", "new")} for name in "ABCDE"]


def test_a_run_in_which_most_rows_fail_exits_with_an_error_and_a_better_one_replaces_its_output(regenerate, server):
    rows, failing = [{"prompt": name} for name in "ABCDE"], ["B", "C", "D", "E"]
    server.reply = lambda request: 400 if request["messages"][-1]["content"] in failing else echo(request)
    for failed in (4, 3):
        with pytest.raises(SystemExit, match=f"{failed} of the 5 rows failed"):
            regenerate(rows)
        assert len(written()) == 5 - failed
        failing.pop()
    assert len(regenerate(rows)) == 3


@pytest.mark.parametrize(("count", "others"), [(5, ["--max_rows", 2]), (2, [])])
def test_a_run_on_fewer_rows_leaves_a_finished_output(regenerate, count, others):
    rows = [{"prompt": name} for name in "ABCDE"]
    before = regenerate(rows)
    with pytest.raises(SystemExit, match="it has 5 answers and this run has only 2"):
        regenerate(rows[:count], *others)
    assert written() == before


def test_scattered_refusals_that_arrive_before_any_answer_stop_neither_a_run_nor_its_repeat(regenerate, server):
    all_asked = threading.Barrier(12, timeout=30)

    def reply(request):
        is_refused = request["messages"] == turns("long")
        if len(server.requests) <= 12:
            all_asked.wait()
            time.sleep(0 if is_refused else 0.3)
        return 400 if is_refused else echo(request)

    server.reply, rows = reply, [{"prompt": prompt} for prompt in ("long", "A", "B") * 4]
    for _ in range(2):
        assert len(regenerate(rows, "--max_failures", 2, "--concurrency", 12)) == 8


@pytest.mark.parametrize("reply", [400, 503, b"<html>", {"content": ""}])
def test_a_run_stops_after_a_hundred_failures_in_a_row_of_any_kind(regenerate, server, reply):
    server.reply = lambda _: reply
    with pytest.raises(SystemExit, match=r"100 requests in a row have failed.*--max_failures"):
        regenerate([{"prompt": str(number)} for number in range(300)], "--max_retries", 0, "--concurrency", 1)
    assert 100 <= len(server.requests) < 105


def test_each_try_at_a_hung_server_counts_towards_the_stop(regenerate, server):
    released = threading.Event()
    server.reply = lambda _: released.wait(60) and 503
    rows, limits = [{"prompt": str(number)} for number in range(50)], ["--timeout", 0.05, "--max_retries", 1]
    try:
        with pytest.raises(SystemExit, match=r"4 requests in a row.*no answer within the timeout of 0.05 s"):
            regenerate(rows, *limits, "--concurrency", 2, "--max_failures", 4)
    finally:
        released.set()
    assert len(server.requests) <= 8


def test_failures_between_answers_do_not_stop_a_run_or_its_repeat(regenerate, server):
    server.reply = lambda request: 400 if request["messages"][0]["content"] == "long" else echo(request)
    rows = [{"prompt": prompt} for prompt in ("A", "long", "B", "long", "C", "long", "D")]
    for _ in range(2):
        assert len(regenerate(rows, "--max_failures", 2, "--concurrency", 1)) == 4


def test_a_server_that_takes_no_connection_stops_the_run_without_waiting_for_the_timeout(run, jsonl, monkeypatch):
    monkeypatch.setattr(openai.DEFAULT_TIMEOUT, "connect", 0.2)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, contextlib.ExitStack() as waiting:
        for _ in range(3):  # Once its queue is full, the system leaves further connections unanswered.
            connection = waiting.enter_context(socket.socket())
            connection.setblocking(False)
            connection.connect_ex(listener.getsockname())
        with pytest.raises(SystemExit, match="does not answer"):
            run(*flags(listener.getsockname()[1], jsonl([{"prompt": "A"}]), "--max_retries", 0, "--timeout", 30))


@pytest.mark.parametrize(
    ("row", "extra", "top_level", "variable"),
    [
        ({"reasoning_effort": "high"}, {}, "high", "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, {}, "low", "low"),
        ({}, {"chat_template_kwargs": {"reasoning_effort": "low"}}, "low", "low"),
        ({}, {"reasoning_effort": "minimal"}, "minimal", "minimal"),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "low"}, "high", "high"),
        ({"reasoning_effort": "its own word"}, {"reasoning_effort": "low"}, None, "its own word"),
    ],
)
def test_the_effort_of_reasoning_is_sent_in_both_places_and_kept(regenerate, server, row, extra, top_level, variable):
    [kept] = regenerate([{"prompt": "A"} | row], "--extra_body", json.dumps(extra))
    [request] = server.requests
    assert request.get("reasoning_effort") == top_level
    assert request["chat_template_kwargs"] == kept["chat_template_kwargs"] == {"reasoning_effort": variable}


def test_what_extra_body_gives_the_template_is_kept_in_the_rows(regenerate, server):
    inputs = {"tools": [{"type": "function", "function": TOOL}], "chat_template_kwargs": {"enable_thinking": False}}
    rows = [{"prompt": "A"}, {"prompt": "B", "chat_template_kwargs": {"enable_thinking": True, "a": 1}}]
    assert regenerate(rows, "--extra_body", json.dumps(inputs | {"top_k": 2})) == [
        {"messages": turns("A", "re A")} | inputs,
        {"messages": turns("B", "re B")} | inputs | {"chat_template_kwargs": {"enable_thinking": True, "a": 1}},
    ]


@pytest.mark.parametrize("city", ["Oslo", "Rome"])
def test_results_follow_only_the_calls_that_they_answer(regenerate, server, city):
    first = {"content": None, "reasoning": "hm", "tool_calls": [call(city, id="new")]}
    server.reply = lambda request: dict(first) if len(request["messages"]) == 1 else {"content": "Cold."}
    old_call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    said = {"human": "A", "function_call": old_call, "observation": "-3", "gpt": "old"}
    row = {"conversations": [{"from": who, "value": text} for who, text in said.items()], "tools": json.dumps([TOOL])}
    rows = regenerate([row])

    question, answer = turns("A", "Cold.")
    result = {"role": "tool", "content": "-3", "tool_call_id": "c00010000"}
    new = {"role": "assistant", "content": "", "reasoning_content": "hm"}
    if city == "Oslo":
        expected = [[question, new | {"tool_calls": [call(city, id="c00010000")]}, result, answer]]
        assert server.requests[1]["messages"][1]["reasoning"] == "hm"
    else:
        old = {"role": "assistant", "content": "", "tool_calls": [call("Oslo", id="c00010000")], "weight": 0}
        expected = [[question, new | {"tool_calls": [call(city, id="new")]}], [question, old, result, answer]]
        assert "1 chats became several rows" in regenerate.printed
    tools = [{"type": "function", "function": TOOL}]
    assert rows == [{"messages": messages, "tools": tools} for messages in expected]
    assert [request["tools"] for request in server.requests] == [tools] * 2


def test_failed_and_cut_rows_are_listed_and_a_second_run_asks_only_for_the_failed(regenerate, server):
    replies = {
        "refused": 400,
        "down": 503,
        "empty": {"content": ""},
        "long": {"content": "x", "finish_reason": "length"},
    }
    server.reply = lambda request: replies.get(request["messages"][-1]["content"]) or echo(request)
    chats = [turns("A", "a", "refused", "b"), turns("down", "a"), turns("empty", "a"), turns("long", "a", "B", "b"), 5]
    rows, others = [{"messages": chat} for chat in chats], ["--max_retries", 2, "--on_bad_row", "skip"]
    rows += [{"messages": turns("C")}] * 2
    assert [[message["content"] for message in row["messages"]] for row in regenerate(rows, *others)[:3]] == [
        ["A", "re A"],
        ["long", "x"],
        ["long", "a", "B", "re long|a|B"],
    ]
    listed = Path("out.jsonl.problems").read_text().splitlines()
    kinds = ["failed", "failed", "failed", "hit the length limit", "skipped"]
    for number, (line, kind) in enumerate(zip(listed, kinds, strict=True), start=1):
        assert line.startswith(f"{kind}: ") and f"data.jsonl line {number}," in line
    assert '400, {"detail": "the reason' in listed[0]
    assert "3 failed, 1 hit the length limit, 1 skipped" in regenerate.printed and "\u202e" not in regenerate.printed
    assert sum(request["messages"][0]["content"] == "down" for request in server.requests) == 3

    server.reply, server.requests = echo, []
    assert len(regenerate(rows, *others)) == 7
    assert sorted(request["messages"][-1]["content"] for request in server.requests) == ["down", "empty", "refused"]


def test_requests_overlap_up_to_the_limit_and_rows_keep_their_order(regenerate, server):
    together, open_now, most = threading.Barrier(4, timeout=30), [], []

    def reply(request):
        open_now.append(request)
        together.wait()
        most.append(len(open_now))
        together.wait()
        open_now.remove(request)
        return echo(request)

    server.reply = reply
    rows = regenerate([{"prompt": str(number)} for number in range(12)], "--concurrency", 4)
    assert [row["messages"][1]["content"] for row in rows] == [f"re {number}" for number in range(12)]
    assert max(most) == 4


def test_stored_answers_follow_their_rows_and_settings(regenerate, server):
    server.reply = lambda _: {"content": str(len(server.requests))}
    rows, one_by_one = (
        [{"prompt": "A", "chat_template_kwargs": {"a": 1}, "completion": "old"}] * 2,
        ["--concurrency", 1],
    )

    def answers(rows, *others):
        return [row["messages"][1]["content"] for row in regenerate(rows, *one_by_one, *others)]

    assert answers(rows) == ["1", "2"]
    assert answers([rows[0] | {"prompt": "B"}, *rows]) == ["3", "1", "2"]
    Path("out.jsonl").unlink()
    extra = '{"top_k": 2, "chat_template_kwargs": {"a": 0, "b": 2}}'
    assert answers(rows, "--temperature", 0, "--extra_body", extra, "--max_rows", 1) == ["4"]
    sent = {"temperature": 0, "top_k": 2, "chat_template_kwargs": {"a": 1, "b": 2}}
    assert sent.items() <= server.requests[-1].items()


def test_a_killed_run_goes_on_and_keeps_a_second_one_out(regenerate, server, jsonl, model_folder):
    reached, released = threading.Event(), threading.Event()

    def reply(request):
        if len(server.requests) == 4:
            reached.set()
            released.wait(60)
        return echo(request)

    server.reply, rows = reply, [{"messages": turns(name, "a", "B", "b")} for name in "XYZ"]
    command = flags(server.server_port, jsonl(rows), "--concurrency=1", f"--model_name_or_path={model_folder}")
    with subprocess.Popen([sys.executable, "-m", "arrowfeed", *command]) as process:
        try:
            assert reached.wait(120)
            with pytest.raises(SystemExit, match="another run"):
                regenerate(rows)
        finally:
            process.kill()
            released.set()
    assert not Path("out.jsonl").exists()
    expected = [{"messages": turns(name, f"re {name}", "B", f"re {name}|re {name}|B")} for name in "XYZ"]
    assert regenerate(rows) == expected
    assert len(server.requests) == 7 and "3 answers are new, and 3 are from an earlier run" in regenerate.printed


@pytest.mark.parametrize(
    ("reply", "row", "others", "message"),
    [
        (401, {"prompt": "A"}, [], "OPENAI_API_KEY"),
        (404, {"prompt": "A"}, [], "usually ends in /v1"),
        (400, {"prompt": "A"}, [], "None of the 1 rows got an answer"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, {"prompt": "A"}, [], "None of the 1 rows"),
        ({"content": "half", "finish_reason": "abort"}, {"prompt": "A"}, [], "None of the 1 rows"),
        (None, {"prompt": "A", "images": ["a.png"]}, [], "column 'images': only text"),
        (None, {"text": "A"}, [], "holds no conversations"),
        (None, {"messages": turns("A", None)}, [], "data.jsonl line 1.*on_bad_row"),
        (None, {"prompt": "A"}, ["--base_url", "localhost:8000"], "must be an address"),
        (None, {"prompt": "A"}, ["--extra_body", "[1]"], "must be JSON"),
        (None, {"prompt": "A"}, ["--extra_body", '{"chat_template_kwargs": 1}'], "must be an object"),
        (None, {"prompt": "A"}, ["--output_file", "data.jsonl"], "Choose another name"),
    ],
)
def test_what_stops_a_run_is_explained(regenerate, server, reply, row, others, message):
    server.reply = lambda _: reply
    with pytest.raises(SystemExit, match=message):
        regenerate([row], *others)
    assert not Path("out.jsonl").exists()


def test_the_name_of_the_output_is_escaped_where_it_is_printed(run, server, jsonl):
    server.reply = lambda request: 400 if request["messages"] == turns("B") else echo(request)
    printed = run(*flags(server.server_port, jsonl([{"prompt": "A"}, {"prompt": "B"}]), "--output_file=\x1b[2J.jsonl"))
    assert "\x1b" not in printed and printed.count(r"\x1b[2J.jsonl") == 2


def test_a_server_that_is_gone_stops_the_run(run, jsonl):
    with pytest.raises(SystemExit, match=r"does not answer.*goes on from them"):
        run(*flags(free_port(), jsonl([{"prompt": "A"}]), "--max_retries", 0))


def test_transformers_serve_gives_reasoning_and_calls_that_are_then_trained_as_it_wrote_them(jsonl, tmp_path):
    skip_before("transformers", 5, 27, because="`serve` takes no model")
    tokenizer = tokenizer_with("qwen3", "<think>", "</think>", "<tool_call>", "</tool_call>")
    text = '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    tools = [{"type": "function", "function": TOOL}]
    prompt = tokenizer.apply_chat_template(turns("A"), tools=tools, add_generation_prompt=True).input_ids
    answer = tokenizer(text + tokenizer.eos_token).input_ids
    model = tiny_model("qwen3", vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(50):  # It learns that one answer by heart.
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    for part in (model, tokenizer):
        part.save_pretrained(folder := str(tmp_path / "target"))

    port, file = free_port(), jsonl([{"messages": turns("A", "old"), "tools": tools}])
    command = [*flags(port, file), f"--model_name_or_path={folder}", "--temperature=0"]
    serve = ["-m", "transformers.cli.transformers", "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen([sys.executable, *serve, "--device=cpu"]) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            for _ in range(600):
                assert process.poll() is None
                with contextlib.suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            main([*command, "--max_tokens=3"])
            assert Path("out.jsonl.problems").read_text().startswith("hit the length limit")
            main(command)
        finally:
            process.kill()
    [row] = prepare_dataset("out.jsonl", tokenizer, "draft").dataset
    assert row["input_ids"][: len(prompt + answer)] == prompt + answer
    assert row["loss_mask"][: len(prompt + answer)] == [0] * len(prompt) + [1] * len(answer)
    assert written()[0]["messages"][1].keys() == {"role", "content", "reasoning_content", "tool_calls"}


def test_a_new_answer_has_the_weight_of_the_old_one(regenerate, server):
    def weighted(messages):
        return [message | {"weight": weight} for message, weight in zip(messages, (0, 0.1, 0.5, 2), strict=True)]

    expected = [{"messages": weighted(turns("A", "re A", "B", "re A|re A|B"))}]
    assert regenerate([{"messages": weighted(turns("A", "old", "B", "older"))}]) == expected
    assert server.requests[-1]["messages"] == turns("A", "re A", "B")
