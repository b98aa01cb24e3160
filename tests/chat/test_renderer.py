import copy
import datetime
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from arrowfeed.chat import renderer as renderer_module
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from tests.chat import awkward
from tests.chat.reference import SHIPPED, chat, conversations_of, expected_text, rendered, shipped
from tests.support import run_python

HELLO = chat("user: Hi", "assistant: Yo")
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def render(renderer, chats, **columns):
    notes = Notes()
    return renderer.render(conversations_of(chats, **columns), notes).to_pylist(), notes


def changed(tokenizer, **attributes):
    tokenizer = copy.copy(tokenizer)
    vars(tokenizer).update(attributes)
    return tokenizer


def set_today(monkeypatch, day):
    monkeypatch.setattr(renderer_module, "date", type("Date", (), {"today": lambda: datetime.date(2030, 1, day)}))


@pytest.mark.parametrize("chats", [[], [[]], [[], HELLO, []]])
def test_a_row_without_messages_is_empty(smollm, chats):
    texts, spans, notes = rendered(Renderer(smollm), chats)
    assert texts == [expected_text(smollm, None, messages) if messages else "" for messages in chats]
    assert [len(own) for own in spans] == [len(messages) // 2 for messages in chats]
    assert not notes.faults


def test_a_row_that_the_template_refuses_is_rejected_with_its_words(smollm):
    texts, notes = render(Renderer(smollm, SHIPPED["gemma"]), [HELLO, chat("system: S", *HELLO)])
    assert texts == [expected_text(smollm, SHIPPED["gemma"], HELLO), ""]
    assert list(notes.faults) == [1]
    assert "System role not supported" in notes.faults[1].cause


@pytest.mark.parametrize(
    ("name", "messages", "said"),
    [
        ("qwen3", chat("human: Hi", "assistant: Yo"), "message 1, whose role is 'human'"),
        ("phi3", chat("user: Hi", "tool: 3", "assistant: Yo"), "message 2, whose role is 'tool'"),
        ("gemma4", chat("user: Hi", "tool: 3", "assistant: Yo"), "message 2, whose role is 'tool'"),
        ("gptoss", chat(*HELLO, "system: S", *HELLO), "message 3, whose role is 'system'"),
        ("deepseek_r1_distill", chat("system: S", "system: T", *HELLO), "message 1, whose role is 'system'"),
        ("gemma3", chat("user: Hi", "assistant: So", "tool: 3", "assistant: Yo"), "does not know the role 'tool'"),
        ("qwen3_5_think", chat("user: Hi", "critic: Hm", "assistant: Yo"), "does not know the role 'critic'"),
    ],
)
def test_a_message_that_the_template_leaves_out_is_rejected_by_its_role(smollm, name, messages, said):
    texts, notes = render(Renderer(smollm, shipped(name)), [messages])
    assert texts == [""]
    assert said in notes.faults[0].cause


def test_an_unusual_role_passes_if_it_is_written_or_has_no_text(smollm):
    for template, messages in ((None, chat("critic: Hm", *HELLO)), (SHIPPED["qwen3"], chat("critic:  ", *HELLO))):
        assert render(Renderer(smollm, template), [messages])[0] == [expected_text(smollm, template, messages)]


def test_named_templates_are_chosen_as_the_tokenizer_chooses(smollm):
    tokenizer = changed(smollm, chat_template={name: name + CONTENTS for name in ("default", "tool_use", "rag")})
    assert render(Renderer(tokenizer), [HELLO] * 2, tools=[None, awkward.TOOLS])[0] == ["defaultHiYo", "tool_useHiYo"]
    assert render(Renderer(tokenizer, "rag"), [HELLO])[0] == ["ragHiYo"]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"eos_token": "END"},
        {"documents": [{"title": "T"}]},
        {"tools": [{"name": "f"}]},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"chat_template": "other" + CONTENTS},
    ],
)
def test_kwargs_act_as_they_do_in_apply_chat_template(smollm, kwargs):
    template = "{{ documents }}{{ tools }}{{ add_generation_prompt }}" + CONTENTS + "{{ eos_token }}"
    texts, _ = render(Renderer(smollm, template), [HELLO] * 2, kwargs=[None, kwargs])
    assert texts[1] == smollm.apply_chat_template(HELLO, **{"chat_template": template, "tokenize": False, **kwargs})
    assert texts[0] != texts[1]


def test_kwargs_that_would_change_the_tokens_are_rejected(smollm):
    _, notes = render(Renderer(smollm), [HELLO], kwargs=[{"truncation": True}])
    assert notes.faults[0].column == "chat_template_kwargs"


def test_a_tokenizers_own_apply_chat_template_is_used(smollm):
    class Shouting(type(smollm)):
        def apply_chat_template(self, *arguments, **options):
            return super().apply_chat_template(*arguments, **options).upper()

    tokenizer = copy.copy(smollm)
    tokenizer.__class__ = Shouting
    assert render(Renderer(tokenizer, CONTENTS), [HELLO])[0] == ["HIYO"]
    assert "changes what it writes" in rendered(Renderer(tokenizer, CONTENTS), [HELLO])[2].faults[0].cause


def test_a_broken_template_is_an_error_on_first_use(smollm):
    renderer = Renderer(smollm, "\n{% for %}")
    assert renderer.identity
    with pytest.raises(DataError, match="Line 2 of the chat template"):
        render(renderer, [HELLO])


def test_the_identity_covers_all_that_changes_the_text(smollm):
    specials = {**smollm._special_tokens_map, "bos_token": "<other>"}
    renderers = [
        Renderer(smollm),
        Renderer(smollm, CONTENTS),
        Renderer(changed(smollm, _special_tokens_map=specials)),
        Renderer(changed(smollm, chat_template={"default": "a", "tool_use": "b"})),
        Renderer(changed(smollm, chat_template={"default": "a", "tool_use": "c"})),
        Renderer(changed(smollm, chat_template={"default": "a", "tool_use": "c"}), "tool_use"),
    ]
    assert len({renderer.identity for renderer in renderers}) == len(renderers)


def test_the_date_is_fixed_at_the_start_and_matters_only_to_templates_that_ask_for_it(smollm, monkeypatch):
    template = "{{ strftime_now('%d %H:%M ') }}" + CONTENTS
    set_today(monkeypatch, 1)
    dated, undated = Renderer(smollm, template), Renderer(smollm)
    set_today(monkeypatch, 2)
    assert Renderer(smollm).identity == undated.identity
    assert Renderer(smollm, template).identity != dated.identity
    for renderer in (dated, pickle.loads(pickle.dumps(dated))):
        assert render(renderer, [HELLO])[0] == ["01 00:00 HiYo"]


def test_a_used_renderer_can_be_pickled(smollm):
    renderer = Renderer(smollm, SHIPPED["qwen3"])
    before = rendered(renderer, [HELLO])[:2]
    copied = pickle.loads(pickle.dumps(renderer))
    assert (copied.identity, rendered(copied, [HELLO])[:2]) == (renderer.identity, before)


def test_threads_that_share_a_renderer_get_what_one_thread_gets(smollm):
    batches = [[messages for messages, _, _ in awkward.rows(random.Random(seed), per_shape=8)] for seed in range(8)]
    shared, alone = Renderer(smollm, SHIPPED["qwen3"]), Renderer(smollm, SHIPPED["qwen3"])
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda chats: rendered(shared, chats)[:2], batches))
    assert together == [rendered(alone, chats)[:2] for chats in batches]


def test_importing_the_renderer_does_not_import_torch():
    run_python("-c", "import sys, arrowfeed.chat.renderer; sys.exit('torch' in sys.modules)")
