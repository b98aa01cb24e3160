"""The check of the output: whatever format a row came from, a wrong one is repaired or is a bad row."""

import itertools
import json

import pytest
from datasets import Dataset

from arrowfeed import DataError, prepare_dataset
from arrowfeed.chat import answers, markers, reasoning
from arrowfeed.tasks.sft import CUT_BEFORE_ANSWER
from tests.chat.reference import SHIPPED
from tests.support import small_tokenizer
from tests.tasks.checks import call, prepared, say, tokenizer_for

ASK, END = say("user", "Is it low tide?"), say("assistant", "It is.")
REASONED = END | {"reasoning_content": "The moon is up."}
BLOCK = "<think>\nThe moon is up.\n</think>\n\n"
CALLING = say("assistant", "", tool_calls=[call(hour="12")])


def plain_ids(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, return_dict=False, **variables)


@pytest.mark.parametrize("settings", [{}, {"assistant_only_loss": True}, {"split_turns": True}], ids=str)
@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("qwen2_5", [ASK], "no assistant turn"),
        ("qwen2_5", [say("system", "Be brief."), ASK], "no assistant turn"),
        ("qwen2_5", [ASK, say("assistant", "")], "message 2 is an empty answer"),
        ("qwen2_5", [ASK, say("assistant", " \n"), ASK, END], "message 2 is an empty answer"),
        ("qwen2_5", [ASK, say("assistant", "<|im_end|>")], "empty answer"),
        ("qwen2_5", [ASK, say("assistant", None, action="look")], "empty answer"),
        ("qwen2_5", [ASK, say("assistant", BLOCK)], "reasoning but no answer"),
        ("qwen3", [ASK, REASONED | {"content": ""}], "reasoning but no answer"),
        ("qwen3", [ASK, say("assistant", "<think>\nThe moon")], "never ends"),
        ("qwen3", [ASK, say("assistant", "The moon is up.\n</think>\n\n")], "reasoning but no answer"),
        ("smollm3", [say("system", "/no_think"), ASK, say("assistant", BLOCK + "It is.")], "closes the reasoning"),
        ("qwen2_5", [say("user", "What is this? <image>"), END], "placeholder <image>"),
        ("qwen2_5", [say("user", "<image> what is this?"), END], "placeholder <image>"),
        ("qwen2_5", [say("user", "Picture 1: <img>pier.jpg</img>\nWhat is this?"), END], "placeholder <img>"),
        ("qwen3", [ASK, say("assistant", "<think>\nA.\n</think>\nOne.\n<think>\nB.\n</think>\nTwo.")], "cuts the text"),
        ("qwen3", [ASK, REASONED | {"content": "<think>\nOther.\n</think>\n\nIt is."}], "another reasoning"),
        ("qwen3", [ASK, CALLING, END], "in a row"),
        ("smollm2", [ASK, CALLING], "leaves out a tool call"),
        ("gptoss", [ASK, CALLING | {"tool_calls": [call(), call("wind")]}], "leaves out a tool call"),
        ("qwen2_5", [say("user", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"), END], "written twice"),
        ("qwen2_5", [say("user", "<image>\nWhat is this?"), END], "placeholder <image>"),
        ("qwen2_5", [say("user", "What happens?\n<video>"), END], "placeholder <video>"),
        ("qwen2_5", [say("user", "<|image_1|>What is this?"), END], "placeholder"),
        ("qwen2_5", [ASK, say("assistant", "<bbox>")], "placeholder <bbox>"),
    ],
)
def test_a_chat_that_would_train_the_wrong_thing_is_a_bad_row(template, messages, cause, settings):
    rows, tokenizer = [{"messages": [ASK, END]}, {"messages": messages}], tokenizer_for(template)
    with pytest.raises(DataError, match=f"rows.jsonl line 2.*{cause}"):
        prepared(rows, tokenizer, **settings)
    skipped = prepared(rows, tokenizer, on_bad_row="skip", **settings)
    assert (len(skipped.rows), skipped.report.dropped) == (1, {"bad row": 1})


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("sft", {"prompt": "Now?", "completion": " "}),
        ("sft", {"instruction": "Now?", "output": ""}),
        ("sft", {"prompt": [ASK], "completion": [say("assistant", "")]}),
        ("dpo", {"prompt": "Now?", "chosen": "", "rejected": " No."}),
        ("dpo", {"prompt": [ASK], "chosen": [say("assistant", "")], "rejected": [END]}),
        ("reward", {"chosen": [ASK, say("assistant", "")], "rejected": [ASK, END]}),
        ("kto", {"prompt": [ASK], "completion": [say("assistant", "")], "label": True}),
    ],
)
def test_an_empty_answer_is_a_bad_row_in_every_shape(kind, row):
    with pytest.raises(DataError, match="empty"):
        prepared([row], "qwen2_5", kind)


@pytest.mark.parametrize(
    ("kind", "row", "settings"),
    [
        ("sft", {"messages": [ASK, say("assistant", "", weight=0), ASK, END]}, {}),
        ("sft", {"messages": [ASK, say("assistant", ""), ASK, END]}, {"last_turn_only": True}),
        ("sft", {"prompt": [ASK, say("assistant", ""), ASK], "completion": [END]}, {}),
        ("sft", {"messages": [say("user", "<image> is an SVG tag, or is it <image>x</image>?"), END]}, {}),
        ("sft", {"text": "<video>\nA page about HTML."}, {}),
        ("sft", {"messages": [ASK, say("assistant", "<video>")]}, {}),
        ("sft", {"messages": [ASK, say("assistant", "<think> is a tag that opens reasoning.")]}, {}),
        ("sft", {"text": "Once upon a", "finish_reason": "length"}, {}),
        ("reward", {"chosen": [ASK, say("assistant", ""), ASK, END], "rejected": [ASK, say("assistant", "No.")]}, {}),
        ("dpo", {"prompt": [ASK], "chosen": [END], "rejected": [say("assistant", "")]}, {}),
        ("kto", {"prompt": [ASK], "completion": [say("assistant", "")], "label": False}, {}),
    ],
)
def test_what_only_looks_like_a_fault_is_kept_without_a_notice(kind, row, settings):
    outcome = prepared([row] * 2, "qwen2_5", kind, **settings)
    assert (len(outcome.rows), outcome.report.noticed) == (2, {})


def test_two_texts_in_a_row_may_be_intended_and_get_a_warning():
    outcome = prepared([{"messages": [ASK, END, say("assistant", "Go now.")]}], "qwen2_5")
    assert outcome.report.noticed == {answers.IN_A_ROW: 1}


def test_a_mark_inside_a_sentence_is_a_placeholder_if_a_column_would_fill_it():
    row = {"messages": [say("user", "Where is <ref-object> now?"), say("assistant", "At <bbox>.")]}
    assert "<bbox>" in prepared([row], "qwen2_5").trained()
    with pytest.raises(DataError, match=r"placeholder <ref-object>.*`objects`"):
        prepared([row | {"objects": {"ref": ["the boat"], "bbox": [[1, 2, 3, 4]]}}], "qwen2_5")


@pytest.mark.parametrize("column", ["response", "output"])
def test_a_reply_beside_messages_that_end_with_the_question_is_their_answer(column):
    outcome = prepared([{"messages": [ASK], column: "It is."}], "qwen2_5")
    assert (outcome.trained(), outcome.warnings) == ("It is.<|im_end|>\n", [])


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4_v10", "laguna_v3", "mistral_medium_3_5"])
def test_reasoning_turns_thinking_on_where_it_is_off_by_default(template):
    tokenizer = tokenizer_for(template)
    outcome = prepared([{"messages": [ASK, REASONED]}, {"messages": [ASK, END]}], tokenizer, assistant_only_loss=True)
    on = {"reasoning_effort": "high"} if "mistral" in template else {"enable_thinking": True}
    for row, variables in enumerate((on, {})):
        prompt = tokenizer.apply_chat_template([ASK], tokenize=False, add_generation_prompt=True, **variables)
        assert outcome.text(row).startswith(prompt)
    assert "The moon is up." in outcome.trained()
    assert outcome.report.repaired[reasoning.THINKING_ON] == 1


def test_both_answers_of_a_pair_follow_the_prompt_that_turns_thinking_on():
    outcome = prepared([{"prompt": [ASK], "chosen": [REASONED], "rejected": [END]}], "gemma4_v10", "dpo")
    assert "<|think|>" in outcome.text(0, "prompt_ids")
    assert ASK["content"] in outcome.text(0, "prompt_ids")


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": "false"}])
def test_reasoning_under_a_prompt_that_the_row_turns_off_is_a_bad_row(off):
    with pytest.raises(DataError, match="`enable_thinking` turns thinking off"):
        prepared([{"messages": [ASK, REASONED]} | off], "qwen3")


def test_reasoning_that_a_templates_own_marks_leave_out_is_warned_of():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    rows = [{"messages": [ASK, REASONED]}, {"messages": [ASK, END]}]
    assert prepared(rows, tokenizer, assistant_only_loss=True).report.noticed == {answers.UNLABELLED_REASONING: 1}
    assert prepared(rows, tokenizer).report.noticed == {}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "gptoss", "glm4moe", "deepseekv4_1_flash"])
@pytest.mark.parametrize(
    "answer",
    [
        say("assistant", BLOCK + "It is."),
        say("assistant", BLOCK + "It is.", reasoning_content=""),
        say("assistant", BLOCK + "It is.", reasoning_content="The moon is up."),
        say("assistant", "The moon is up.\n</think>\n\nIt is."),
        REASONED | {"content": "<think>\n\n</think>\n\nIt is."},
        REASONED | {"reasoning_content": "<think>The moon is up.</think>"},
        REASONED | {"reasoning_content": "<think>\nThe moon is up."},
        say("assistant", "The moon is up.</think>It is."),
    ],
    ids=range(8),
)
def test_reasoning_is_written_once_and_in_the_templates_own_way(template, answer):
    tokenizer = tokenizer_for(template)
    wanted = prepared([{"messages": [ASK, REASONED]}], tokenizer)
    assert "The moon is up." in wanted.text()
    assert prepared([{"messages": [ASK, answer]}], tokenizer).text() == wanted.text()


def test_a_block_that_a_call_ends_is_the_reasoning_of_that_call():
    answers = [
        CALLING | {"content": "<think>\nThe moon is up.\n\n"},
        CALLING | {"reasoning_content": "The moon is up."},
    ]
    outcome = prepared([{"messages": [ASK, answer]} for answer in answers], "qwen3")
    assert outcome.text(0) == outcome.text(1)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "glm4moe"])
@pytest.mark.parametrize("opening", ["", BLOCK])
@pytest.mark.parametrize(
    "text",
    [
        'Use reply.split("</think>")[-1] for that.',
        "Drop all up to </think> and go on.",
        "Like this:\n```\n</think>\n```\nDone.",
        "Write <think>...</think> first.",
    ],
)
def test_an_answer_that_mentions_the_closing_tag_stays_whole(template, opening, text):
    outcome = prepared([{"messages": [ASK, say("assistant", opening + text)]}], template, assistant_only_loss=True)
    assert text in outcome.trained()
    assert (outcome.count("</think>"), outcome.warnings) == (1, [])


@pytest.mark.parametrize(
    ("template", "given", "clean"),
    [
        ("qwen2_5", say("assistant", "It is.<|im_end|>"), END),
        ("qwen2_5", say("assistant", "<|im_start|>assistant\nIt is. <|im_end|>\n<|im_end|>"), END),
        ("llama3_1", say("assistant", "It is.<|eot_id|>"), END),
        ("qwen2_5", say("tool", "<tool_response>\nlow\n</tool_response>"), say("tool", "low")),
    ],
)
def test_a_marker_that_the_template_writes_in_the_same_place_is_written_once(template, given, clean):
    def chat(message):
        return [ASK, message] if message["role"] == "assistant" else [ASK, CALLING, message, END]

    tokenizer = tokenizer_for(template)
    outcome = prepared([{"messages": chat(given)}], tokenizer)
    assert outcome.rows[0]["input_ids"] == plain_ids(tokenizer, chat(clean))
    assert outcome.report.repaired == {markers.WRITTEN_ONCE: 1}


SPELLED = "Close it with <|im_end|> and open <|im_start|>assistant again."


@pytest.mark.parametrize("settings", [{}, {"assistant_only_loss": True}, {"split_turns": True}], ids=str)
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [say("user", SPELLED), END]},
        {"messages": [say("system", SPELLED), ASK, END]},
        {"messages": [ASK, say("assistant", SPELLED)]},
        {"messages": [ASK, REASONED | {"reasoning_content": SPELLED}]},
        {"messages": [ASK, CALLING | {"tool_calls": [call(text=SPELLED)]}]},
        {"messages": [ASK, CALLING, say("tool", SPELLED), END]},
        {"messages": [ASK, END], "tools": [{"type": "function", "function": {"name": "f", "description": SPELLED}}]},
        {"prompt": [say("user", SPELLED)], "completion": [say("assistant", SPELLED)]},
    ],
    ids=range(8),
)
def test_a_turn_marker_inside_a_message_stays_text(row, settings):
    tokenizer = tokenizer_for("qwen3")
    harmless = json.loads(json.dumps(row).replace("<|", "<."))
    outcome = prepared([harmless, row], tokenizer, **settings)
    half = len(outcome.rows) // 2
    for piece, column in itertools.product(range(half), ("input_ids", "labels")):
        assert outcome.text(half + piece, column) == outcome.text(piece, column).replace("<.", "<|")
        for marker in ("<|im_start|>", "<|im_end|>"):
            assert outcome.count(marker, half + piece, column) == outcome.count(marker, piece, column)
    assert outcome.report.repaired[markers.KEPT_AS_TEXT] == 1
    assert outcome.report.check.startswith("same ids")


def test_such_text_gets_the_ids_that_the_tokenizer_gives_it_as_plain_text():
    tokenizer = tokenizer_for("qwen2_5")
    outcome = prepared([{"messages": [ASK, say("assistant", SPELLED)]}], tokenizer, assistant_only_loss=True)
    wanted = tokenizer(SPELLED, split_special_tokens=True).input_ids + tokenizer("<|im_end|>\n").input_ids
    assert outcome.rows[0]["input_ids"][-len(wanted) :] == wanted


@pytest.mark.parametrize(
    ("kind", "row", "column"),
    [
        ("dpo", {"prompt": [ASK], "chosen": [END], "rejected": [say("assistant", SPELLED)]}, "rejected_ids"),
        ("kto", {"prompt": [ASK], "completion": [say("assistant", SPELLED)], "label": True}, "completion_ids"),
    ],
)
def test_a_turn_marker_stays_text_in_preference_data(kind, row, column):
    outcome = prepared([row] * 2, "qwen2_5", kind)
    assert (outcome.text(0, column), outcome.count("<|im_end|>", 0, column)) == (SPELLED + "<|im_end|>\n", 1)


def test_other_special_tokens_and_rendered_rows_stay_as_they_are():
    tokenizer = tokenizer_for("qwen2_5")
    chat = [say("user", "<repo_name>a<file_sep>"), say("assistant", '<tool_call>\n{"name": "f"}\n</tool_call>')]
    assert prepared([{"messages": chat}], tokenizer).rows[0]["input_ids"] == plain_ids(tokenizer, chat)
    assert prepared([{"text": SPELLED}], tokenizer).count("<|im_start|>") == 1


@pytest.mark.slow(every=12)
@pytest.mark.parametrize("name", [name for name in SHIPPED if not name.endswith("_training")])
def test_no_shipped_template_lets_a_message_add_a_token_of_its_turns(name):
    tokenizer = tokenizer_for(name)
    clean = prepared([{"messages": [ASK, END, ASK, END]}], tokenizer)
    ids, added = clean.rows[0]["input_ids"], tokenizer.added_tokens_decoder
    second_question = ids[len(tokenizer(clean.text().partition(END["content"])[0]).input_ids) :]
    spelled = [added[token].content for token in second_question if token in added]
    spelled = [text for text in spelled if "think" not in text]
    text = f"What are {' and '.join(spelled)} for?"
    outcome = prepared([{"messages": [ASK, END, say("user", text), END]}], tokenizer)
    assert text in outcome.text()
    assert [token for token in outcome.rows[0]["input_ids"] if token in added] == [t for t in ids if t in added]


def parts(*pairs):
    return [{"type": "text", "text": text, "train": trained} for text, trained in pairs]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
@pytest.mark.parametrize("settings", [{}, {"assistant_only_loss": True}, {"split_turns": True}], ids=str)
def test_a_part_of_weight_0_is_context(template, settings):
    answer = say("assistant", parts(("It is high.", False), (" No, it is low.", True), (" It is high.", False)))
    chat, tokenizer = [say("user", "It is high. Or not?"), answer], tokenizer_for(template)
    outcome = prepared([{"messages": chat}], tokenizer, **settings)
    whole = prepared(
        [{"messages": [chat[0], say("assistant", "It is high. No, it is low. It is high.")]}], tokenizer, **settings
    )
    assert outcome.text() == whole.text()
    assert outcome.trained() == whole.trained().replace("It is high. No, it is low. It is high.", " No, it is low.")


def test_preference_training_refuses_a_part_of_weight_0():
    answer = say("assistant", parts(("It is high.", False), (" No.", True)))
    with pytest.raises(DataError, match="weight 0"):
        prepared([{"prompt": [ASK], "chosen": [answer], "rejected": [END]}], "qwen2_5", "dpo")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("sft", {"messages": [ASK, END]}),
        ("sft", {"text": "It is."}),
        ("dpo", {"prompt": "Now?", "chosen": " Yes.", "rejected": " No."}),
        ("reward", {"chosen": "Yes.", "rejected": "No."}),
    ],
)
def test_a_row_of_weight_0_is_left_out_and_counted(kind, row, streamed):
    data = Dataset.from_list([row | {"weight": weight} for weight in (1, 0, None, 0.0, 1)])
    outcome = prepared(data.to_iterable_dataset() if streamed else data, "qwen2_5", kind)
    assert (len(outcome.rows), outcome.report.dropped, outcome.report.skipped) == (3, {"the row's weight is 0": 2}, [])
    assert outcome.report.check.startswith("same ids")


def test_another_weight_of_a_row_is_warned_of():
    assert prepared([{"text": "It is.", "weight": 0.5}], "qwen2_5").warned("'weight' is neither 0 nor 1")


def test_an_answer_that_a_column_says_was_cut_off_is_a_bad_row():
    rows = [{"prompt": "Now?", "completion": " It", "finish_reason": reason} for reason in ("stop", "length")]
    with pytest.raises(DataError, match=r"line 2, column 'finish_reason'.*cut off"):
        prepared(rows, "qwen2_5")


def test_the_last_turn_alone_follows_the_prompt_that_it_has_when_served():
    tokenizer, chat = tokenizer_for("qwen3"), [ASK, REASONED, ASK, END | {"reasoning_content": "Still."}]
    outcome = prepared([{"messages": chat}], tokenizer, last_turn_only=True)
    prompt = tokenizer.apply_chat_template(chat[:-1], tokenize=False, add_generation_prompt=True)
    assert outcome.text() == prompt + outcome.trained()
    assert outcome.trained() == "<think>\nStill.\n</think>\n\nIt is.<|im_end|>\n"
    assert (outcome.report.training_template, outcome.warnings) == (False, [])


def test_a_column_of_reasoning_can_be_mapped():
    row, mapping = {"q": ASK["content"], "why": "The moon is up.", "a": "It is."}, {"prompt": "q", "completion": "a"}
    outcome = prepared([row], "qwen3", dataset_columns=mapping | {"reasoning": "why"})
    assert (outcome.trained(), outcome.warnings) == (BLOCK + "It is.<|im_end|>\n", [])


@pytest.mark.parametrize(
    ("template", "column"), [("smollm3", {"enable_thinking": False}), ("gptoss", {"reasoning_effort": "low"})]
)
def test_a_column_sets_the_template_variable_of_its_name(template, column):
    tokenizer = tokenizer_for(template)
    outcome = prepared([{"messages": [ASK, END]} | column, {"messages": [ASK, END]}], tokenizer)
    assert [row["input_ids"] for row in outcome.rows] == [
        plain_ids(tokenizer, [ASK, END], **own) for own in (column, {})
    ]
    assert outcome.report.unused == {}


def test_an_evaluation_set_of_plain_text_is_scored_whole_beside_chats():
    tokenizer, texts = tokenizer_for("qwen2_5"), Dataset.from_list([{"text": "It is."}])
    chats = Dataset.from_list([{"messages": [ASK, END]}])
    made = prepare_dataset(chats, tokenizer, eval_dataset=texts, assistant_only_loss=True)
    assert made.eval_datasets["eval"][0]["labels"] == tokenizer("It is.<|im_end|>").input_ids
    assert made.reports["eval"].check.startswith("same ids and labels")


@pytest.mark.parametrize("thought", ["So it is **4**", "so it is 4 ", 'He said "four."'])
def test_a_block_without_its_opening_ends_however_its_last_sentence_does(thought):
    outcome = prepared([{"messages": [ASK, say("assistant", f"{thought}</think> It is.")]}], "gptoss")
    wanted = prepared([{"messages": [ASK, END | {"reasoning_content": thought.strip()}]}], "gptoss")
    assert outcome.text() == wanted.text()


def test_an_end_marker_that_closes_an_element_of_html_stays_text():
    tokenizer = tokenizer_for("mistral")
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    outcome = prepared([{"messages": [ASK, say("assistant", "Was <s>$5</s>")]}], tokenizer, assistant_only_loss=True)
    assert (outcome.trained().strip(), outcome.count("</s>")) == ("Was <s>$5</s></s>", 1)


@pytest.mark.parametrize(
    ("template", "marker", "row"),
    [
        ("smollm3", "<|im_end|>", {"messages": [ASK, END], "chat_template_kwargs": {"custom_instructions": "a@b"}}),
        ("glm4moe", "<|observation|>", {"messages": [ASK, CALLING | {"tool_calls": [call(text="a@b")]}]}),
    ],
)
def test_a_marker_stays_text_in_a_variable_and_in_the_arguments_of_a_call(template, marker, row):
    outcome = prepared([row, json.loads(json.dumps(row).replace("@", marker))], template)
    assert (outcome.count(marker, 1), f"a{marker}b" in outcome.text(1)) == (outcome.count(marker, 0), True)


def test_a_cut_that_leaves_only_the_prompt_is_warned_of():
    rows = [
        {"messages": [say("system", "Be brief. " * 100), ASK, END]},
        {"messages": [ASK, END | {"content": "It is. " * 100}]},
    ]
    assert prepared(rows, "qwen3", max_length=64).report.noticed == {CUT_BEFORE_ANSWER: 1}
