"""In which form a template reads each part of a message, found by probing it.

Each question is asked once, when the data first raises it. The form that the data has is kept wherever the template
writes it rightly, so such data gets the text that stock TRL gives it.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import cached_property, lru_cache
from itertools import pairwise, product
from operator import add, ne
from os.path import commonprefix
from typing import Any, NamedTuple

from arrowfeed.chat.compiler.symbols import Text
from arrowfeed.chat.markers import Markers
from arrowfeed.chat.parts import PartMarkers
from arrowfeed.chat.probes import TOOLS, CallForm, call_of, exchange, label, say
from arrowfeed.chat.template import Message, Template
from arrowfeed.core import exact_json
from arrowfeed.schema.examples import USUAL_ROLES
from arrowfeed.schema.think_blocks import CLOSING, OPENING

SWITCHES = {"enable_thinking": (True, False), "thinking": (True, False), "reasoning_effort": ("high", "none")}
"""The variables with which templates turn thinking on and off, and the value for each."""

_THINKING = {name: on for name, (on, _) in SWITCHES.items() if isinstance(on, bool)}
_REASONING_FORMS = ("reasoning_content", "thinking", "reasoning", "a thinking part")
_MADE_UP_ROLE, _GAP = "zqrole", "\0"
_LONG_TEXT = "One, two: three? Four!\nFive.\n\n" * 4000


class Spelling(NamedTuple):
    """How a canonical message is handed to the template."""

    roles_in_parts: frozenset[str] = frozenset()
    """The roles whose content is a list of one text part."""
    reasoning: str = "reasoning_content"

    def of(self, message: Message) -> Message:
        message, parts = dict(message), []
        if self.reasoning != "reasoning_content" and "reasoning_content" in message:
            if self.reasoning == "a thinking part":
                parts = [{"type": "thinking", "thinking": message.pop("reasoning_content")}]
            else:
                message[self.reasoning] = message.pop("reasoning_content")
        role = message["role"] if message["role"] in USUAL_ROLES else "user"
        if parts and isinstance(message.get("content"), list):
            message["content"] = [*parts, *message["content"]]
        elif isinstance(message.get("content"), str | Text) and (parts or role in self.roles_in_parts):
            message["content"] = [*parts, *text_parts(message["content"])]
        return message


def text_parts(*texts: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text} for text in texts]


def result_shape(value: Any, depth: int = 0) -> str:
    """As JSON with a gap for each value. Templates look at the keys and the `type` of a result and of its items."""
    if not isinstance(value, dict | list):
        return f'"{_GAP}"'
    if isinstance(value, list) and depth < 2:
        first, *rest = (result_shape(item, depth + 1) for item in value or [{}])
        return f"[{','.join([first, *dict.fromkeys(rest)])}]"
    entries = (
        f"{json.dumps(key)}:{json.dumps(item) if key == 'type' else result_shape(item, depth + 1)}"
        for key, item in (value if value and isinstance(value, dict) and depth < 2 else {"q": 0}).items()
    )
    return f"{{{','.join(entries)}}}"


class ThinkBlocks(Enum):
    """What a template makes of an answer that starts with reasoning in `<think>` tags."""

    PARSED = "it writes that as it writes reasoning under its own key"
    APART = "it needs the reasoning under its own key"
    TEXT = "it has no other place for reasoning"
    FOREIGN = "it has no place for reasoning, although the model thinks, and between other markers"


class Habits:
    """A processor is given parts, as TRL gives them, and a tokenizer is given strings."""

    def __init__(
        self,
        template: Template,
        variables: dict[str, Any],
        *,
        has_tools: bool,
        prefers_parts: bool,
        added_tokens: Callable[[], Collection[str]],
    ) -> None:
        self._template, tools = template, TOOLS if has_tools else None
        self._variables = variables | {"tools": tools, "documents": None, "add_generation_prompt": False}
        self.prefers_parts, self._added_tokens = prefers_parts, added_tokens
        self.reads_key = lru_cache(maxsize=1024)(self._reads_key)
        self.knows_role = lru_cache(maxsize=1024)(self._knows_role)
        self.call_form = lru_cache(maxsize=None)(self._call_form)
        self.writes_result = lru_cache(maxsize=4096)(self._writes_result)
        self.separates_parts = lru_cache(maxsize=1024)(self._separates_parts)

    def text(self, messages: list[Message], variables: Mapping[str, Any] = {}, spelling: Spelling | None = None) -> str:
        """Render made-up messages. The text is empty if the template refuses them."""
        try:
            spelled = list(map((spelling or self.spelling).of, messages))
            return self._template.run(spelled, {**self._variables, **variables}).text
        except Exception:
            return ""

    @cached_property
    def spelling(self) -> Spelling:
        def choose(roles: tuple[str, ...], *probes: list[Message]) -> Spelling:
            options = [Spelling(chosen.roles_in_parts.union(roles)), Spelling(chosen.roles_in_parts.difference(roles))]
            options = options if in_parts else options[::-1]
            writing = (
                each for each in options for probe in probes if _is_plain(self.text(probe, spelling=each), label(0))
            )
            return next(writing, options[0])

        chosen, in_parts = Spelling(), self.prefers_parts
        chosen = choose(("user", "assistant"), [say("user", 0), say("assistant", 1)])
        in_parts = "user" in chosen.roles_in_parts
        chosen = choose(("system",), [say("system", 0), say("user", 1), say("assistant", 2)])
        chosen = choose(("tool",), *(exchange(CallForm("", is_text, True), label(0)) for is_text in (False, True)))
        reasoned = [say("user", 1), say("assistant", 2) | {"reasoning_content": label(0)}]
        options = (chosen._replace(reasoning=form) for form in _REASONING_FORMS)
        return next((each for each in options if _is_plain(self.text(reasoned, spelling=each), label(0))), chosen)

    @cached_property
    def markers(self) -> Markers:
        chat = [say(role, number) for number, role in enumerate(("user", "assistant") * 2, 1)]
        asked, prompted = (self.text(chat[:1], {"add_generation_prompt": prompt}) for prompt in (False, True))
        return Markers.of(
            chat=self.text(chat),
            system=self.text([say("system", 0), *chat[:2]]),
            exchange=self.text(self._exchange),
            cue=prompted[len(commonprefix([asked, prompted])) :],  # noqa: RUF071
            added=self._added_tokens(),
            ends=[self._variables.get(name) for name in ("bos_token", "eos_token")],
            searched=self._template.markers,
        )

    @cached_property
    def part_markers(self) -> PartMarkers:
        return PartMarkers.of(lambda messages: self.text(messages, _THINKING), self.usual_call)

    @cached_property
    def think_blocks(self) -> ThinkBlocks:
        question, answer = say("user", 1), say("assistant", 2)
        apart, inside = (
            self.text([question, answer | own], _THINKING)
            for own in ({"reasoning_content": label(0)}, {"content": f"{OPENING}\n{label(0)}\n{CLOSING}\n\n{label(2)}"})
        )
        if label(0) in apart:
            return ThinkBlocks.PARSED if "".join(apart.split()) == "".join(inside.split()) else ThinkBlocks.APART
        is_foreign = self._template.mentions("enable_thinking") and not self.has_think_tags
        return ThinkBlocks.FOREIGN if is_foreign else ThinkBlocks.TEXT

    @property
    def has_think_tags(self) -> bool:
        return CLOSING in self._template.markers

    def _reads_key(self, role: str, key: str, value: str) -> bool:
        """Whether the text changes with this key of a message. `value` is JSON."""
        chats = [self._chat_with(role), self._exchange] if role == "assistant" else [self._chat_with(role)]
        for messages in chats:
            own = [each | {key: exact_json.loads(value)} if each["role"] == role else each for each in messages]
            without = [{name: item for name, item in each.items() if name != key} for each in messages]
            if self.text(own) != self.text(without):
                return True
        return False

    def _knows_role(self, role: str) -> bool:
        """Whether it treats the role as it would not treat any other word, or the role has a token of its own."""
        call = self._exchange[:2]
        for before, after in (([], [say("user", 1)]), (call, []), ([say("user", 1), say("assistant", 2)], [])):
            own, other = (self.text([*before, say(name, 0), *after]).lower() for name in (role, _MADE_UP_ROLE))
            if label(0) in own and (own != other.replace(_MADE_UP_ROLE, role.lower()) or self._has_token(role, own)):
                return True
        return False

    @cached_property
    def refused_roles(self) -> tuple[str, ...]:
        """Those of the usual roles that it has no place for, and says so."""
        accepted = [role for role in USUAL_ROLES if self.text(self._chat_with(role))]
        return tuple(role for role in USUAL_ROLES if "user" in accepted and role not in accepted)

    def _has_token(self, role: str, text: str) -> bool:
        return any(token.strip("<|>[]") == role and token.lower() in text for token in self._added_tokens())

    def _call_form(self, given: CallForm) -> CallForm:
        """The nearest form whose call is written, or else the nearest that the template accepts."""
        contents = [given.content] if given.content else [given.content, "" if given.content is None else None]
        choices = product(contents, *([flag, not flag] for flag in given[1:]))
        forms = sorted(map(CallForm._make, choices), key=lambda form: (sum(map(ne, form, given)), not form.is_wrapped))
        accepted = (form for form in forms if "None" not in (text := self._call_text(form)) and text)
        return next(filter(self._writes_call, forms), None) or next(accepted, given)

    @cached_property
    def usual_call(self) -> CallForm:
        return self.call_form(CallForm("", False, True))

    @cached_property
    def _exchange(self) -> list[Message]:
        """A question, a call in the template's usual form, its result and an answer."""
        return exchange(self.usual_call, label(0))

    def _chat_with(self, role: str) -> list[Message]:
        """Return the shortest conversation that has a message of this role."""
        chat = [say("user", 1), say("assistant", 2)]
        return {"system": [say(role, 0), *chat], "tool": self._exchange}.get(role, chat)

    def _call_text(self, form: CallForm, arguments: Any = None) -> str:
        return self.text(exchange(form, label(0), arguments)[:2])

    def _writes_call(self, form: CallForm) -> bool:
        text = self._call_text(form)
        if not (_is_plain(text, label(3)) and label(4) in text) or '\\"q' in text:
            return False
        if form.content is None and text.count("None") > self._call_text(form._replace(content="")).count("None"):
            return False
        # Some templates have a syntax of their own for an object, and paste text where it does not belong.
        as_object = form._replace(arguments_are_text=False)
        if form.arguments_are_text and self._writes_call(as_object):
            return "".join(text.split()) == "".join(self._call_text(as_object).split())
        return True

    @cached_property
    def writes_arguments_alike(self) -> bool:
        """Whether it writes all the arguments of a call, or none."""
        arguments = {"a": label(5), "b": label(6), "c": int(label(7)), "d": [label(8)], "e": {"f": label(9)}}
        text = self._call_text(self.usual_call, arguments | {label(10): None, label(11): False, label(12): 0})
        return all(label(number) in text for number in range(5, 13)) or label(3) not in self._call_text(self.usual_call)

    def _writes_result(self, shape: str) -> bool:
        """Whether it writes all the values of a result of this `result_shape`, apart and not as Python prints them."""
        first, *rest = shape.split(_GAP)
        labels = [label(20 + index) for index in range(len(rest))]
        result = exact_json.loads(first + "".join(map(add, labels, rest)))
        text, plain = (self.text(exchange(self.usual_call, each)) for each in (result, label(0)))
        if isinstance(result, str) or text.count("'") > plain.count("'") + shape.count("'"):
            return False
        # A template may take a record's `type` for that of a part, and write only a marker for it.
        wanted = [*labels, *re.findall(r'"type":"(\w+)"', shape)]
        return all(each in text for each in wanted) and not any(a + b in text for a, b in pairwise(labels))

    def _separates_parts(self, role: str) -> bool:
        """Whether it writes several text parts otherwise than their texts joined, such as with a blank line."""
        messages = self._chat_with(role)
        texts = (label(20) + " ", label(21))
        apart, joined = (
            self.text([each | {"content": content} if each["role"] == role else each for each in messages])
            for content in (text_parts(*texts), "".join(texts))
        )
        return apart != joined and all(_is_plain(apart, text.strip()) for text in texts)

    @cached_property
    def reasons_or_speaks(self) -> bool:
        """Whether it takes reasoning beside a call, but refuses it together with a text."""
        question, answer, *_ = self._exchange
        alone, both = (answer | {"reasoning_content": label(0), "content": text} for text in ("", label(2)))
        return label(0) in self.text([question, alone]) and not self.text([question, both])

    @cached_property
    def links_results(self) -> bool:
        """Whether the text shows which call a result answers by more than their order."""
        return self._two_calls("call0000") != self._two_calls("call0000", answered=(2, 1))

    @cached_property
    def needs_ids(self) -> bool:
        """Whether calls and results without ids are refused, or get text that is not theirs, such as a wrong name."""
        full, bare = iter(text := self._two_calls("call0000")), self._two_calls(None)
        return bool(text) and not (bare and all(character in full for character in bare))

    @cached_property
    def needs_type(self) -> bool:
        """Whether a wrapped call needs its `type`."""
        question, answer, *_ = self._exchange
        untyped = {key: value for key, value in answer["tool_calls"][0].items() if key != "type"}
        return self.text([question, answer | {"tool_calls": [untyped]}]) != self.text([question, answer])

    @cached_property
    def needs_short_ids(self) -> bool:
        return bool(self._two_calls("call0000")) and not self._two_calls("toolu_0123456789-")

    def _two_calls(self, id_prefix: str | None, answered: tuple[int, int] = (1, 2)) -> str:
        question, answer, _, end = self._exchange
        calls, results = [], []
        for number, own in enumerate(answered, 1):
            calls.append(call_of(self.usual_call, label(10 + number), None, id_prefix and f"{id_prefix}{number}"))
            link = {"tool_call_id": f"{id_prefix}{own}", "name": label(10 + own)} if id_prefix else {}
            results.append(say("tool", 20 + number) | link)
        return self.text([question, answer | {"tool_calls": calls}, *results, end])

    @cached_property
    def wraps_tools(self) -> bool | None:
        """None if it writes schemas with and without the wrapper, or writes neither."""
        schema = {**TOOLS[0]["function"], "name": label(0)}
        wrapped, bare = (
            label(0) in self.text([say("user", 1), say("assistant", 2)], {"tools": [tool]})
            for tool in ({"type": "function", "function": schema}, schema)
        )
        return None if wrapped == bare else wrapped

    @cached_property
    def shortened_roles(self) -> frozenset[str]:
        """The roles of which it writes short texts, but not the whole of a long one."""
        roles = set()
        chat = [say(role, number) for number, role in enumerate(("system", *("user", "assistant") * 2))]
        for messages in (chat, chat[1:], self._exchange):
            short = self.text(messages)
            written = [index for index, message in enumerate(messages) if (message["content"] or "\0") in short]
            texts = {index: f"{label(20 + index)} {_LONG_TEXT}{label(30 + index)}" for index in written}
            long = self.text([each | {"content": texts.get(at, each["content"])} for at, each in enumerate(messages)])
            for index in written if long else ():
                if label(20 + index) not in long or label(30 + index) not in long:
                    roles.add(messages[index]["role"])
        return frozenset(roles)


def _is_plain(text: str, written: str) -> bool:
    """Whether the text holds this label, and not inside a Python dict or a part that was dumped as JSON."""
    return written in text and not re.search(
        rf"""'(text|thinking|arguments|q)': |"(text|thinking)": ?"{written}""", text
    )
