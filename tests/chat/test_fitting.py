"""A message reaches each template in the form that the template reads."""

import copy
import json

import pytest

from arrowfeed.chat import fitting
from arrowfeed.chat.renderer import Renderer
from arrowfeed.schema import repairs
from tests.chat.reference import chat, expected_text, fitted_text, in_parts, shipped
from tests.schema.dialects import schema
from tests.support import skip_before

ASK, END = chat("user: Tide?", "assistant: Low.")
TIGHT = '{"place":"café"}'
EACH = "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}BODY{% endfor %}"


def call(arguments, name="tide", **more):
    return {**more, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(content, **more):
    return {"role": "tool", "content": content, **more}


def assert_fitted(tokenizer, template, given, wanted, labels, tools=(None, None)):
    text, notes = fitted_text(Renderer(tokenizer, template), {"messages": given, "tools": tools[0]})
    assert not notes.faults
    assert text == tokenizer.apply_chat_template(wanted, tools=tools[1], chat_template=template, tokenize=False)
    assert set(notes.counts["repaired"]) == set(labels)


@pytest.mark.parametrize(
    ("name", "given", "wanted", "labels"),
    [
        ("qwen3", TIGHT, TIGHT, []),
        ("mistral_medium_3_5", TIGHT, TIGHT, []),
        ("deepseekv3", TIGHT, TIGHT, []),
        ("deepseekv3", json.loads(TIGHT), '{"place": "café"}', [fitting.TEXT_ARGUMENTS]),
        *((name, TIGHT, json.loads(TIGHT), [repairs.STRING_ARGUMENTS]) for name in ("qwen2_5", "gemma4", "glm4moe")),
        ("qwen3", json.dumps(TIGHT), json.loads(TIGHT), [repairs.STRING_ARGUMENTS]),
        ("qwen3", "{'place': 'café'}", json.loads(TIGHT), [repairs.STRING_ARGUMENTS]),
        ("qwen3", "", {}, [repairs.STRING_ARGUMENTS]),
    ],
)
def test_arguments_are_text_or_an_object_as_the_template_needs(smollm, name, given, wanted, labels):
    assert_fitted(smollm, shipped(name), [ASK, calling(call(given))], [ASK, calling(call(wanted))], labels)


@pytest.mark.parametrize(("name", "labels"), [("qwen2_5", []), ("llama3_1", [repairs.CALL_FORM])])
def test_a_call_without_its_wrapper_gets_one_where_it_is_needed(smollm, name, labels):
    wrapped = call({"a": 1})
    assert_fitted(smollm, shipped(name), [ASK, calling(wrapped["function"])], [ASK, calling(wrapped)], labels)


def test_content_beside_a_call_is_null_or_empty_as_the_template_needs(smollm):
    only_null = EACH.replace("BODY", "{% if m.get('content') is none %}{{ m.tool_calls | tojson }}{% endif %}")
    assert_fitted(
        smollm, only_null, [ASK, calling(call({}))], [ASK, calling(call({}), content=None)], [repairs.CALL_FORM]
    )
    skip_before("transformers", 5, 27, because="a null content reaches the template")
    given, wanted = ([ASK, calling(call(TIGHT), content=content)] for content in (None, ""))
    assert_fitted(smollm, shipped("deepseekv3"), given, wanted, [repairs.CALL_FORM])


@pytest.mark.parametrize(("name", "is_wrapped"), [("gptoss", True), ("gemma4", True), ("qwen3", False)])
def test_bare_schemas_are_wrapped_only_for_a_template_that_cannot_write_them(smollm, name, is_wrapped):
    bare = schema("tide")["function"]
    tools = [bare], [schema("tide") if is_wrapped else bare]
    assert_fitted(smollm, shipped(name), [ASK, END], [ASK, END], [repairs.TOOL_SCHEMAS] * is_wrapped, tools)


def test_schemas_are_unwrapped_for_a_template_that_reads_them_bare(smollm):
    template = "{% for tool in tools %}{{ tool.name }}: {{ tool.description }}{% endfor %}" + EACH
    tools = [schema("tide")], [schema("tide")["function"]]
    assert_fitted(smollm, template, [ASK, END], [ASK, END], [repairs.TOOL_SCHEMAS], tools)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gptoss", "gemma4"])
def test_the_developer_is_the_system_where_the_template_has_no_such_role(smollm, name):
    knows = name in ("gptoss", "gemma4")
    wanted = [*chat("developer: Be brief." if knows else "system: Be brief."), ASK, END]
    given = [*chat("developer: Be brief."), ASK, END]
    assert_fitted(smollm, shipped(name), given, wanted, [repairs.ROLE_NAME] * (not knows))


def test_an_observation_stays_one_only_if_the_model_has_a_token_for_it(small):
    template, given = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}", chat("observation: 3")
    assert_fitted(small, template, given, chat("tool: 3"), [repairs.ROLE_NAME])
    tokenizer = copy.deepcopy(small)
    tokenizer.add_tokens(["<|observation|>"])
    assert_fitted(tokenizer, template, given, given, [])


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "llava_next"])
def test_a_template_that_reads_only_parts_gets_parts(smollm, name):
    assert_fitted(smollm, shipped(name), [ASK, END], in_parts([ASK, END]), [fitting.IN_PARTS])


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("{{ m.content }}[{{ m.reasoning }}]", "Tide?[]Low.[Hm.]"),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}"
            "{% for part in m.content %}({{ part.thinking or part.text }}){% endfor %}{% endif %}",
            "Tide?(Hm.)(Low.)",
        ),
    ],
)
def test_reasoning_goes_where_the_template_looks_for_it(smollm, body, written):
    renderer = Renderer(smollm, "{% for m in messages %}" + body + "{% endfor %}")
    text, notes = fitted_text(renderer, {"messages": [ASK, END | {"reasoning_content": "Hm."}]})
    assert (text, notes.counts["noticed"], notes.counts["repaired"]) == (written, {}, {repairs.REASONING_KEY: 1})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "llama3_1", "gemma4_v10"])
@pytest.mark.parametrize("data", [{"low": True}, [{"type": "bay", "text": "east"}], 3], ids=type)
def test_a_result_that_is_data_is_never_empty_or_printed_as_python(smollm, name, data):
    messages = [ASK, calling(call({})), result(data), END]
    text, notes = fitted_text(Renderer(smollm, shipped(name)), {"messages": messages})
    assert not notes.faults
    assert json.dumps(data) in text or json.dumps(json.dumps(data)) in text


def test_results_without_ids_go_under_the_names_of_their_own_calls(smollm):
    given = [ASK, calling(call({}), call({}, "wind")), result("calm", name="wind"), result("low"), END]
    text, notes = fitted_text(Renderer(smollm, shipped("gemma4_v10")), {"messages": given})
    assert 'response:wind{value:<|"|>calm' in text
    assert 'response:tide{value:<|"|>low' in text
    assert notes.counts["repaired"] == {fitting.CALL_IDS: 1}


def test_ids_that_the_template_refuses_are_replaced_on_both_sides(smollm):
    ids = "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}"
    template = EACH.replace("BODY", ids + "{{ raise_exception('9!') if id | length != 9 else id }}{% endfor %}")
    given, wanted = ([ASK, calling(call({}, id=id)), result("3", tool_call_id=id)] for id in ("toolu_01", "call00001"))
    assert expected_text(smollm, template, given) is None
    assert_fitted(smollm, template, given, wanted, [fitting.CALL_IDS])


@pytest.mark.parametrize("data", [["r1", "r2"], [{"output": "r1"}, {"output": "r2"}]], ids=json.dumps)
def test_a_list_of_results_that_the_template_writes_is_left_to_it(smollm, data):
    given = [ASK, calling(call({})), result(data), END]
    assert_fitted(smollm, shipped("glm4moe"), given, given, [])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("glm4moe", [{"output": "r1", "url": "a.org"}]),
        ("glm4moe", [{"output": {"low": True}}]),
        ("glm4moe", []),
        ("glm5_1", ["r1", "r2"]),
        ("qwen3_5_think", [{"type": "text", "text": "Low.", "url": "a.org"}]),
    ],
    ids=str,
)
def test_a_result_that_the_template_would_cut_glue_or_misprint_is_json_text(smollm, name, data):
    given, wanted = ([ASK, calling(call({})), result(each), END] for each in (data, json.dumps(data)))
    assert_fitted(smollm, shipped(name), given, wanted, [fitting.TEXT_RESULT])


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "inkling", "mistral_v2", "gemma3", "qwen3_5_think"])
def test_several_text_parts_are_joined_as_the_template_joins_them(smollm, name):
    parts = [{"type": "text", "text": text} for text in ("One. ", "Two.")]
    given = [ASK | {"content": parts}, END | {"content": parts}]
    assert_fitted(smollm, shipped(name), given, given, [repairs.TEXT_PARTS])


def test_a_text_joins_the_reasoning_where_a_call_may_have_only_one_of_them(smollm):
    skip_before("transformers", 5, 27, because="the reasoning's key has to be renamed as well")
    given = [ASK, calling(call({}), content="Wait.") | {"reasoning_content": "Hm."}]
    wanted = [ASK, calling(call({})) | {"thinking": "Hm.\n\nWait."}]
    assert_fitted(smollm, shipped("gptoss"), given, wanted, [fitting.TEXT_AS_REASONING])
    assert_fitted(smollm, shipped("qwen3"), given, given, [])
