"""Messages as SDKs and agents log them are read as the replies that a model wrote."""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from datasets import Dataset

from arrowfeed import DataError, load_data
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects import FOREIGN
from arrowfeed.schema.dialects.opentelemetry import OPENTELEMETRY
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from tests.schema.forms import FORMS, assistant, table_in, user
from tests.schema.test_shapes import read
from tests.schema.test_turns import ASK, cause, outcome, tool


def call(name, arguments, call_id=None):
    function = {"name": name, "arguments": arguments}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": {"a": 1}}


def text(value):
    return {"type": "text", "text": value}


def messages_of(*messages):
    """Without the ids, which are handed on to the template."""
    found, notes = outcome(*messages)
    assert notes.faults == {}
    return [{key: value for key, value in message.items() if key != "id"} for message in found]


def row_of(row):
    _, (found,), notes = read(table_from_rows([row]))
    assert notes.faults == {}
    return found


ONE, TWO = call("f", {"a": 1}, "1"), call("f", {"a": 1}, "2")


@pytest.mark.parametrize("form", FORMS)
def test_pieces_without_ids_join_where_there_is_one_reading(form, tmp_path):
    pieces = [assistant("", reasoning_content="Hm."), assistant("Wait."), assistant("", tool_calls=[ONE])]
    rows = [{"messages": [ASK, *pieces, assistant("", tool_calls=[TWO])]}, {"messages": [ASK, assistant("Yo")]}]
    _, found, notes = read(table_in(form, rows, tmp_path))
    assert found[0]["messages"][1:] == [assistant("Wait.", reasoning_content="Hm.", tool_calls=[ONE, TWO])]
    assert (found[1]["messages"], notes.counts["repaired"][repairs.PIECES]) == (rows[1]["messages"], 1)


@pytest.mark.parametrize(
    "messages",
    [
        [assistant("One."), assistant("Two.")],
        [assistant("One.", id="a"), assistant("Two.", id="b")],
        [assistant("Wait.", name="ann"), assistant("", name="bob", tool_calls=[ONE])],
        [assistant("No.", finish_reason="stop"), assistant("", tool_calls=[ONE])],
        [
            user(
                "More",
            )
            | {"id": "chat"},
            assistant("One.", id="chat"),
            assistant("Two.", id="chat"),
        ],
        [assistant("", tool_calls=[ONE]), tool("Low."), assistant("", tool_calls=[TWO])],
    ],
)
def test_separate_replies_stay_apart(messages):
    assert outcome(*messages)[0] == messages


@pytest.mark.parametrize("pieces", [["It", " is", " low."], ["It", "It is", "It is low."], ["It is low."] * 2])
def test_a_streamed_reply_is_read_once(pieces):
    assert messages_of(*(assistant(each, id="a") for each in pieces)) == [assistant("It is low.")]


def test_parallel_calls_that_are_logged_around_their_results_are_one_turn():
    log = [assistant([use("1")], id="a"), tool("Low."), assistant([use("2")], id="a"), tool("High.")]
    assert messages_of(*log) == [assistant("", tool_calls=[ONE, TWO]), tool("Low."), tool("High.")]


def test_commentary_joins_the_final_answer():
    log = [{"type": "message", "phase": phase, **assistant(phase)} for phase in ("commentary", "final_answer")]
    assert messages_of(*log) == [assistant("commentary\n\nfinal_answer")]


def test_only_harmonys_own_channels_are_read():
    log = [assistant("Hm.", channel="analysis"), {"author": {"role": "assistant"}, "content": "Yo", "channel": "final"}]
    assert messages_of(*log) == [assistant("Yo", reasoning_content="Hm.")]
    assert messages_of(assistant("Yo", channel="email")) == [assistant("Yo", channel="email")]
    assert "built-in tool 'python'" in cause(assistant("1 + 1", channel="analysis", recipient="python"))


def test_harmonys_opening_messages_give_the_instructions():
    def opening(effort):
        system = {"role": "system", "content": [{"type": "system_content", "reasoning_effort": effort}]}
        return system, {"role": "developer", "content": [{"type": "developer_content", "instructions": "Be brief."}]}

    assert messages_of(*opening("Medium")) == [{"role": "developer", "content": "Be brief."}]
    assert "effort to 'high'" in cause(*opening("High"))


@pytest.mark.parametrize(
    ("pieces", "whole"),
    [
        (["Hel", "Hello", "Hello there"], "Hello there"),
        (["1", "10", " it is"], "110 it is"),
        (["1000", "1000", " miles"], "10001000 miles"),
        (["你", "你好", "你好吗"], "你好吗"),
        (["\n", "\n", "Low"], "\n\nLow"),
    ],
)
def test_a_later_piece_shows_whether_pieces_repeat(pieces, whole):
    assert messages_of(*(assistant(each, id="a") for each in pieces)) == [assistant(whole)]


@pytest.mark.parametrize("pieces", [["1000", "1000"], ["1000", "10000"], ["ha"] * 3, ["OK", "OK"]])
def test_pieces_with_two_readings_are_a_bad_row(pieces):
    assert repr("".join(pieces)) in cause(*(assistant(each, id="a") for each in pieces))
    assert "each repeats" in cause(*(assistant("", reasoning_content=each, id="a") for each in pieces))


@pytest.mark.parametrize(
    "answers",
    [
        [assistant(said, id="r", index=at, finish_reason="stop") for at, said in enumerate(["Low.", "High."])],
        [assistant("Low.", id="r", finish_reason="stop"), assistant("High.", id="r")],
        [assistant(said, finish_reason="stop") for said in ("Low.", "High.")],
        [
            {"index": at, "finish_reason": "tool_calls", "message": assistant(None, tool_calls=[each])}
            for at, each in enumerate([ONE, TWO])
        ],
        [assistant(said, id="r", index=at % 2) for at, said in enumerate(["Lo", "Hi", "w.", "gh."])],
    ],
)
def test_alternative_answers_are_a_bad_row(answers):
    assert "are alternatives" in cause(*answers)


def test_blocks_that_each_repeat_the_ending_are_one_reply():
    blocks = [{"type": "thinking", "thinking": "Hm."}, text("Wait."), use("1"), use("2")]
    whole = assistant("Wait.", reasoning_content="Hm.", tool_calls=[ONE, TWO], stop_reason="tool_use")
    assert messages_of(*(assistant([each], id="a", stop_reason="tool_use") for each in blocks)) == [whole]


@pytest.mark.parametrize(
    "message",
    [
        {"type": "ai", "weight": 0, "data": {"content": "Yo"}},
        {"type": "ai", "content": "Yo", "additional_kwargs": {"weight": 0}},
        {"lc": 1, "type": "constructor", "id": ["AIMessage"], "kwargs": {"content": "Yo"}, "train": False},
        {"step_id": 2, "source": "agent", "message": "Yo", "weight": 0},
    ],
)
def test_a_loss_flag_counts_in_any_format(message):
    assert messages_of(message) == [assistant("Yo", weight=0)]


def test_a_key_that_json_cannot_hold_does_not_refuse_the_row():
    more = {"timestamp": datetime.datetime(2023, 1, 1), "usage": {"cost": Decimal("0.5")}, "sound": {"bytes": b"RIFF"}}
    _, (row,), notes = read(pa.table({"messages": [[ASK | dict.fromkeys(more), assistant("Yo", **more)]]}))
    assert row["messages"] == [ASK, assistant("Yo", timestamp="2023-01-01 00:00:00", usage={"cost": "0.5"})]
    assert (notes.faults, notes.counts["unused"]) == ({}, {"messages.sound.bytes": 1})


@pytest.mark.parametrize(
    "log",
    [
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "It mused."}]}, assistant("Yo")],
        [
            assistant(
                "Yo", reasoning="It mused.", reasoning_details=[{"type": "reasoning.summary", "summary": "It mused."}]
            )
        ],
    ],
)
def test_a_summary_of_the_reasoning_is_left_out_and_counted(log):
    messages, notes = outcome(*log)
    assert (messages, notes.counts["repaired"][repairs.SUMMARY]) == ([assistant("Yo")], 1)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (user([{"type": "tool_result", "content": []}]), tool("")),
        (user([{"toolResult": {"content": []}}]), tool("")),
        ({"type": "function_call_output", "output": []}, tool("")),
        (tool([]), tool([])),
        ({"role": "model", "parts": [{"text": "Yo"}, {"thoughtSignature": "AA=="}]}, assistant("Yo")),
        (user([{"guardContent": {"text": {"text": "Yo", "qualifiers": ["query"]}}}]), user("Yo")),
        (assistant([{"citationsContent": {"content": [{"text": "Yo"}]}}]), assistant("Yo")),
        (assistant([{"type": "text", "content": "Yo"}]), assistant("Yo")),
        ({"role": "assistant", "text": "Yo"}, assistant("Yo")),
        ({"type": "chat", "role": "critic", "content": "Yo"}, {"role": "critic", "content": "Yo"}),
        (assistant(None, function_calls="f(a=1)"), assistant("", function_calls="f(a=1)")),
        (assistant("Yo", tool_calls=float("nan")), assistant("Yo")),
        (assistant("Yo", masked=True), assistant("Yo", weight=0)),
        (assistant("Yo", ignore=False), assistant("Yo")),
        (
            {"role": "system", "content": [text("Be "), text("brief."), text("Be kind.")]},
            {"role": "system", "content": "Be brief.\n\nBe kind."},
        ),
        (
            assistant("", tool_calls=[{"id": "1", "type": "custom", "custom": {"name": "sh", "input": "ls"}}]),
            assistant("", tool_calls=[call("sh", {"input": "ls"}, "1")]),
        ),
        (
            {"type": "custom_tool_call", "call_id": "1", "namespace": "os", "name": "sh", "input": "ls"},
            assistant("", tool_calls=[call("os.sh", {"input": "ls"}, "1")]),
        ),
    ],
)
def test_a_vendors_message_is_read_as_the_plain_one(given, plain):
    assert messages_of(given) == [plain]


def test_null_content_beside_nothing_but_an_id_is_a_bad_row():
    assert "null content" in cause(assistant(None, id="a"))


def test_a_call_that_langchain_could_not_parse_is_a_bad_row():
    assert "invalid_tool_calls" in cause({"type": "ai", "content": "", "invalid_tool_calls": [{"args": "{"}]})


def test_a_closing_exit_message_is_left_out_and_counted():
    messages, notes = outcome(assistant("Done."), {"role": "exit", "content": "diff", "extra": {"exit_status": "ok"}})
    assert (messages, notes.counts["repaired"][repairs.EXIT]) == ([assistant("Done.")], 1)


def test_the_blocks_of_a_system_column_are_separated():
    row = row_of({"system": [text("You are X."), text("Be brief.")], "messages": [ASK, assistant("Yo")]})
    assert row["messages"][0]["content"] == "You are X.\n\nBe brief."


def test_an_empty_cell_of_pandas_is_empty():
    row = row_of({"instruction": "Hi", "input": float("nan"), "system": float("nan"), "output": "Yo"})
    assert row == {"prompt": [ASK], "completion": [assistant("Yo")]}


def tools_of(*tools):
    return read(table_from_rows([{"messages": [ASK, assistant("Yo")], "tools": list(tools)}]))


def test_namespaces_and_custom_tools_become_functions():
    function = {"type": "function", "name": "find", "description": "Finds.", "parameters": {"type": "object"}}
    space = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [function]}
    found = tools_of(space, {"type": "custom", "custom": {"name": "sh"}})[1][0]["tools"]
    assert [each["function"] for each in (json.loads(found) if isinstance(found, str) else found)] == [
        {"name": "crm.find", "description": "Customers.\n\nFinds.", "parameters": {"type": "object"}},
        {
            "name": "sh",
            "parameters": {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]},
        },
    ]


@pytest.mark.parametrize(
    "entry", [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search"}, {"googleSearch": {}}]
)
def test_a_built_in_tool_is_a_bad_row(entry):
    assert "has no schema" in tools_of(entry)[2].faults[0].cause


def parts(role, *values):
    return {
        "role": role,
        "parts": [{"type": "text", "content": each} if type(each) is str else each for each in values],
    }


SPAN = {
    "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
    "gen_ai.input.messages": [parts("user", "Hi")],
    "gen_ai.output.messages": [parts("assistant", "Yo")],
}


@pytest.mark.parametrize("span", [SPAN, {key: json.dumps(value) for key, value in SPAN.items()}])
@pytest.mark.parametrize(
    "write",
    [
        dict,
        lambda span: {"name": "chat", "attributes": span},
        lambda span: {"name": "chat", "attributes": json.dumps(span)},
        lambda span: {f"attributes.{key}": value for key, value in span.items()},
    ],
)
def test_the_attributes_of_an_opentelemetry_span_need_no_mapping(span, write):
    plain = {"prompt": [{"role": "system", "content": "Be brief."}, ASK], "completion": [assistant("Yo")]}
    assert row_of(write(span)) == plain


def test_a_span_is_a_bad_row_with_two_outputs_or_none():
    two = SPAN | {"gen_ai.output.messages": [parts("assistant", "Yo"), parts("assistant", "Hey")]}
    spans = [SPAN | {"gen_ai.request.model": "m"}, two, {"gen_ai.operation.name": "execute_tool"}]
    notes = read(table_from_rows([{"attributes": span} for span in spans]))[2]
    assert [*notes.bad_rows()] == [1, 2]
    assert "are alternatives" in notes.faults[1].cause
    assert notes.counts["unused"] == {"attributes.gen_ai.request.model": 1, "attributes.gen_ai.operation.name": 1}


def test_opentelemetrys_parts_are_counted_under_its_own_name():
    thought, asks = {"type": "reasoning", "content": "Hm."}, {"type": "tool_call", "name": "f", "arguments": {"a": 1}}
    notes = outcome(parts("assistant", thought, "Wait.", asks))[1]
    assert set(notes.counts["repaired"]) & set(FOREIGN) == {OPENTELEMETRY.label}


def trajectory(*steps):
    steps = [{"step_id": at, **step} for at, step in enumerate([{"source": "user", "message": "Hi"}, *steps], 1)]
    return {"schema_version": "ATIF-v1.7", "agent": {"name": "demo", "version": "1"}, "steps": steps}


def test_a_trajectory_file_is_one_row_even_with_subagents(tmp_path):
    whole = trajectory({"source": "agent", "message": "Yo"})
    (tmp_path / "run.json").write_text(json.dumps(whole | {"subagent_trajectories": [trajectory()]}, indent=1))
    assert read(load_data(tmp_path / "run.json").data.table)[1] == [{"messages": [ASK, assistant("Yo")]}]


def test_a_trajectory_inside_a_column_gives_its_tools():
    whole = trajectory({"source": "agent", "message": "Yo"})
    whole["agent"]["tool_definitions"] = [{"type": "function", "function": {"name": "f"}}]
    assert row_of({"messages": json.dumps(whole)}) == row_of(whole)
    assert "tools" in row_of(whole)


def test_an_observation_without_a_call_is_the_users_and_copied_steps_are_not_trained():
    acting = {"source": "agent", "message": "ls", "observation": {"results": [{"content": "a.txt"}]}}
    row = row_of(trajectory(acting | {"is_copied_context": True}, {"source": "agent", "message": "One."}))
    assert row["messages"] == [ASK, assistant("ls", weight=0), user("a.txt"), assistant("One.")]


def test_a_steps_results_are_put_in_the_order_of_its_calls():
    calls = [{"tool_call_id": each, "function_name": "f", "arguments": {}} for each in "ab"]
    results = [{"source_call_id": each, "content": each} for each in "ba"]
    row = row_of(trajectory({"source": "agent", "tool_calls": calls, "observation": {"results": results}}))
    assert row["messages"][2:] == [tool(each, tool_call_id=each) for each in "ab"]


def test_a_trajectory_whose_context_was_replaced_is_a_bad_row():
    step = {"source": "system", "message": "", "extra": {"context_management": {"boundary": "replace"}}}
    assert "step 2 cuts the agent's context" in read(table_from_rows([trajectory(step)]))[2].faults[0].cause


def from_csv(rows, tmp_path):
    Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    return read(load_data(tmp_path / "rows.csv").data.table)


def test_a_csv_of_datasets_reads_as_its_dataset(tmp_path):
    tricky = "It's \"} {'a' 'b'\" array(1, dtype=x)\n\\ é"
    calls = [call("f", {"a": tricky, "list": ["x", "y"]}, "1"), call("g", {"b": True}, "2")]
    rows = [{"messages": [user(tricky), assistant("", tool_calls=calls), tool("Low."), assistant("Yo")]}]
    assert from_csv(rows, tmp_path)[1] == rows


@pytest.mark.parametrize(
    "messages",
    [[ASK, assistant("Yo")] * 501, [ASK, assistant("", tool_calls=[call("f", {"a": [0.123456789012]})])]],
)
def test_a_csv_in_which_numpy_lost_something_is_refused(messages, tmp_path):
    assert "to_csv" in from_csv([{"messages": messages}], tmp_path)[2].faults[0].cause


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{"type": "user", "parentUuid": None, "message": ASK, "content": "Hi there"}], "Claude Code.*teich convert"),
        ([{"type": "session_meta", "payload": {"id": "1"}}], "Codex"),
        ([{"type": "session", "cwd": "/home"}, {"type": "message", "message": ASK}], "pi or Droid"),
        ([{"speaker": who, "content": "Hi there"} for who in ("customer", "agent") * 2], "one message in each row"),
        ([{"source": "wikipedia", "reply": "The tide is low."}], "name them in"),
        ([{"model": "big one", "created": "2024-01-02 10:00:00"}], "name them in"),
        ([{"log": [assistant("Yo")]}], "name them in"),
        ([{"user": "ann_17", "content": "The tide is low."}], '{"text": "content"}'),
    ],
)
def test_an_error_suggests_nothing_that_would_train_nonsense(rows, said):
    with pytest.raises(DataError, match=said):
        detect_shape(table_from_rows(rows), ShapeSettings())
