"""Messages with more than a role and a text, in any dialect, to the canonical message.

The canonical message is OpenAI's: a role, a text, `reasoning_content`, `tool_calls`, and any other keys as they came.
One given message can be several canonical ones, as when a user's content holds results, or a fragment of one.
"""

from collections import defaultdict
from typing import Any

from arrowfeed.core import exact_json
from arrowfeed.core.exact_json import kind_of
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects import DIALECTS
from arrowfeed.schema.dialects.dialect import (
    CONTENT_KEYS,
    ENDING_KEYS,
    FRAGMENT,
    PREAMBLE,
    REPLY,
    Object,
    Piece,
    arguments_key,
    decoded_arguments,
    without_null_keys,
)
from arrowfeed.schema.dialects.openai import custom_call
from arrowfeed.schema.examples import TOOL_ROLES, USUAL_ROLES, usual_role
from arrowfeed.schema.fields import Findings, Untaken
from arrowfeed.schema.media import NEEDS_PROCESSOR, without_its_data
from arrowfeed.schema.parts import are_parts, are_text_parts, is_lone_part, read_parts
from arrowfeed.schema.turn import TWO_TURNS, Turn, append_turn, refuse_two_readings
from arrowfeed.schema.values import FILL_IT_IN, BadValue, checked_text, decoded, is_filled, is_missing
from arrowfeed.schema.weights import (
    FLAG_KEYS,
    LOSS_KEYS,
    OPPOSITE_KEYS,
    RANGE_KEYS,
    UNWEIGHTED,
    Stretch,
    asks_for_loss,
    take_weight,
    weighed_ranges,
)

FAULT = "__arrowfeed_fault__"
"""The key of a message that holds the cause and the fix, a line each, of what was found wrong with its chat."""
_MAIN_KEYS = ("role", "from", *CONTENT_KEYS)
_USUAL_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"))
_PLAINEST_KEYS = frozenset(("role", "content"))
_FUNCTION_KEYS = frozenset(("name", "arguments"))
REPLY_KEYS = ("id", "message_id", "response_id")
_ABOUT_TRAINING = (*sorted(LOSS_KEYS), *RANGE_KEYS, *(key for key in ENDING_KEYS if key != "status"))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

ENCRYPTED = "reasoning that is given only in encrypted form is left out"
FAILED_RESULT = (
    "a tool's result is marked as an error, and the mark is left out. Say in its content that the call failed"
)
NOTICES = frozenset((ENCRYPTED, FAILED_RESULT, TWO_TURNS, *UNWEIGHTED.values()))
"""The labels that are not those of repairs."""

_REWRITES = [(dialect.label, dialect.message) for dialect in DIALECTS if dialect.message]


def read_turns(messages: list[Any], found: Findings, *, takes_images: bool = False) -> list[Turn]:
    """Read consecutive messages of one conversation. Raises BadValue."""
    turns: list[Turn] = []
    other_id = None
    for message in messages:
        found.start(message)
        for plain in _in_chat_layout(_with_plain_keys(message, found.labels), found):
            for turn in _read_message(plain, found):
                if turn.image_part and not takes_images:
                    raise without_its_data(turn.image_part, NEEDS_PROCESSOR)
                if turn.role != "assistant":
                    other_id = turn.reply_id
                elif turn.reply_id == other_id:  # Then it is the id of the whole chat.
                    turn.reply_id = None
                append_turn(turns, turn, found)
    for turn in turns:
        refuse_two_readings(turn)
    return turns


def take_usual(message: Any) -> tuple[str, str | None, str | None] | None:
    """Take the role, content and reasoning out of a message that is already canonical, and return them.

    Any other message stays whole, for `read_turns`. Agent data has so many of these that they skip its many steps.
    """
    if type(message) is not dict or not message.keys() <= _USUAL_KEYS or message.get("role") not in USUAL_ROLES:
        return None
    for key, value in message.items():
        if key == "tool_calls":
            is_usual = type(value) is list and bool(value) and all(map(_is_usual_call, value))
        else:
            is_usual = type(value) is str or (value is None and key == "content" and "tool_calls" in message)
        if not is_usual:
            return None
    if "content" not in message:
        return None
    return message.pop("role"), message.pop("content"), message.pop("reasoning_content", None)


def _is_usual_call(call: Any) -> bool:
    if (
        type(call) is not dict
        or type(function := call.get("function")) is not dict
        or function.keys() != _FUNCTION_KEYS
    ):
        return False
    arguments = function["arguments"]
    return type(arguments) is dict or (type(arguments) is str and exact_json.is_container(arguments))


def read_plain_text(content: Any, found: Findings | None = None) -> str:
    """Read a system prompt in any dialect: a text, parts, or a message."""
    found = found or Findings()
    is_whole = isinstance(content, dict) and bool({"parts", "content"} & content.keys())
    given = content if is_whole else {"content": [content] if isinstance(content, dict) else content}
    turns = read_turns([given | {"role": "system"}], found)
    if not is_whole:  # The data has no such key.
        found.left_out = [(path.removeprefix(".content"), value) for path, value in found.left_out]
    for turn in turns:
        found.leave_out(Untaken(turn.others, reasoning_content=turn.reasoning))
    return "".join(turn.content or "" for turn in turns)


def _with_plain_keys(message: Any, labels: set[str]) -> Object:
    """A null content is the one null that templates expect to see."""
    if not isinstance(message, dict):
        raise BadValue(f"a message is {kind_of(message)}", 'write it as {"role": ..., "content": ...}')
    if isinstance(message.get(FAULT), str):
        cause, _, fix = message[FAULT].rpartition("\n")
        raise BadValue(cause, fix)
    keys = {key.lower() if key.lower() in _MAIN_KEYS else key: value for key, value in message.items()}
    if float in map(type, keys.values()):
        keys = {key: None if is_missing(value) else value for key, value in keys.items()}
    if keys.keys() != message.keys():
        labels.add(repairs.RENAMED)
    filled = [key for key in CONTENT_KEYS if keys.get(key) and isinstance(keys[key], str | list | dict)]
    kept = without_null_keys(keys | {key: None for key in CONTENT_KEYS if filled and not keys.get(key)})
    if len(kept) + (keys.get("content", "") is None) < len(keys):
        labels.add(repairs.NULL_PADDING)
    if keys.get("content", "") is None and kept.get("tool_calls") and not filled and "value" not in kept:
        kept["content"] = None
    return kept


def _in_chat_layout(message: Object, found: Findings) -> list[Object]:
    if message.keys() == _PLAINEST_KEYS and message["role"] in ("user", "assistant"):  # No dialect claims these.
        return [message]
    fields = Untaken(message)
    for label, rewrite in _REWRITES:
        if (messages := rewrite(fields)) is not None:
            found.labels.add(label)
            for first in messages[:1]:  # These keys count in any format, and also on a record around the message.
                first |= {key: fields.take(key) for key in _ABOUT_TRAINING if key in fields and key not in first}
            found.leave_out(fields)
            return [plain for each in messages for plain in _in_chat_layout(each, found)]
    return [message]


def _read_message(rest: Object, found: Findings) -> list[Turn]:
    """Read a message in OpenAI's layout. The keys that are used are taken out of `rest`."""
    labels = found.labels
    if "role" not in rest and "type" in rest:
        fix = 'remove it, write it as a function call, or give it a "role"'
        raise BadValue(f"an item of type {rest['type']!r:.40} has no role, and is not known", fix)
    if "role" not in rest:
        raise BadValue(f"a message has no role, only the keys {list(rest)}", 'give it a "role" or "from" key')
    role = checked_text(rest.pop("role"), "a role")
    turn = Turn(usual_role(role), others=rest, is_fragment=rest.pop(FRAGMENT, False))
    if turn.role != role:
        labels.add(repairs.ROLE_NAME)
    _make_json(rest, found)
    _take_marks(turn)
    _take_weight(turn, found)
    _take_reasoning(turn, labels)
    if turn.role in TOOL_ROLES and (rest.get("is_error") is True or rest.get("status") == "error"):
        labels.add(FAILED_RESULT)
    if "tool_calls" in rest:
        _check_calls(rest, found)
    has_content = "content" in rest
    content = rest.pop("content") if has_content else rest.pop("value", None)
    if isinstance(content, str) and isinstance(rest.get("images"), list):  # As Ollama writes them.
        content = [*({"type": "image", "image": each} for each in rest.pop("images")), content]
    if isinstance(rest.get("reasoning_content"), list) and _are_weighed_texts(rest["reasoning_content"]):
        thoughts = [part | {"type": "reasoning"} for part in rest.pop("reasoning_content")]  # As axolotl takes them.
        content = [*thoughts, *(content if isinstance(content, list) else [content or ""])]
    if content is None:
        if not (rest.get("tool_calls") or turn.reasoning or _may_say_more(turn)):
            raise BadValue(f"a message of role {turn.role!r:.40} has null content and no tool call", FILL_IT_IN)
        if not has_content:
            turn.content = ""
            labels.add(repairs.MISSING_CONTENT)
    elif turn.role in TOOL_ROLES and not isinstance(content, str) and not are_parts(content):
        rest["content"] = content  # A result that is JSON data stays so for the template.
    elif isinstance(content, list) or is_lone_part(content):
        return _with_parts(turn, content if isinstance(content, list) else [content], found)
    else:
        turn.content = checked_text(content, "a message's content")
        _take_ranges(turn)
    return [turn]


def _make_json(message: Object, found: Findings) -> None:
    """A table can hold times and bytes. A time becomes the text that a template would write, and bytes are left out."""
    for key in [key for key in message if key not in _USUAL_KEYS and key not in CONTENT_KEYS]:
        try:
            message[key] = _as_json(message[key])
        except TypeError:
            found.leave_out(Untaken({key: message.pop(key)}))


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        raise TypeError("JSON cannot hold bytes")
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _may_say_more(turn: Turn) -> bool:
    """A template may write an answer from a key of its own, as OLMo 3's does from `function_calls`."""
    keys = turn.others.keys() - {*_USUAL_KEYS, *REPLY_KEYS, *ENDING_KEYS}
    return turn.role == "assistant" and any(is_filled(turn.others[key]) for key in keys)


def _take_marks(turn: Turn) -> None:
    """Note what tells whether the message is a whole reply."""
    rest = turn.others
    if not rest:
        return
    turn.is_preamble = rest.pop(PREAMBLE, False) or rest.get("phase") == "commentary"
    turn.reply_id = rest.pop(REPLY, None) or next(filter(None, map(rest.get, REPLY_KEYS)), None)
    for key in ENDING_KEYS if turn.role == "assistant" else ():
        if isinstance(rest.get(key), str) and rest[key] and not turn.is_cut_off:
            turn.ending = key, rest[key]


def _take_weight(turn: Turn, found: Findings) -> None:
    rest = turn.others
    if LOSS_KEYS.isdisjoint(rest):
        return
    if turn.role != "assistant":
        # No flag has such a message trained where the settings do not. torchtune writes `masked: false` everywhere.
        asking = [key for key in FLAG_KEYS if key in rest and asks_for_loss(key, rest[key]) is not False]
        flags = {key: rest.pop(key) for key in asking}
        found.leave_out(Untaken({key: flag for key, flag in flags.items() if key not in OPPOSITE_KEYS}))
    turn.weight = take_weight(rest, "a message", found.labels)


def _are_weighed_texts(parts: list[Any]) -> bool:
    bare = [{key: part[key] for key in part.keys() - LOSS_KEYS} for part in parts if isinstance(part, dict)]
    return len(bare) == len(parts) and are_text_parts(bare)


def _take_ranges(turn: Turn, *, has_weighed_parts: bool = False) -> None:
    for key in RANGE_KEYS:
        if turn.role == "assistant" and turn.others.get(key):
            if has_weighed_parts:
                raise BadValue(f"a message has both {key} and text parts with weights", "keep one of them")
            ranges = weighed_ranges(turn.content or "", turn.others.pop(key), key)
            texts = [Stretch("text", text, weight * turn.weight) for text, weight in ranges]
            turn.weigh([*turn.stretches("reasoning"), *texts, *turn.stretches("call")])


def _take_reasoning(turn: Turn, labels: set[str]) -> None:
    """A second, different reasoning stays under its key."""
    given = {key: value for key in _REASONING_KEYS if isinstance(value := turn.others.get(key), str)}
    if not given:
        return
    turn.reasoning = checked_text(next(filter(None, given.values()), ""), "a message's reasoning")
    for key in (key for key, value in given.items() if value in ("", turn.reasoning)):
        del turn.others[key]
    if _has_only_a_summary(turn.others.get("reasoning_details")):
        del turn.others["reasoning_details"]
        turn.reasoning = None
        labels.add(repairs.SUMMARY)
    elif given.get("reasoning_content") != turn.reasoning:
        labels.add(repairs.REASONING_KEY)


def _has_only_a_summary(details: Any) -> bool:
    """OpenRouter gives a summary as the reasoning, and says so only in the details."""
    kinds = [each.get("type") for each in details if isinstance(each, dict)] if isinstance(details, list) else []
    return "reasoning.summary" in kinds and "reasoning.text" not in kinds


def _check_calls(message: Object, found: Findings) -> None:
    calls, labels = message["tool_calls"], found.labels
    if isinstance(calls, str):
        calls = decoded(calls, "tool_calls") if calls.strip() else None
        labels.add(repairs.JSON_STRING)
    if not calls:  # Some templates take the key alone for a call.
        del message["tool_calls"]
        labels.add(repairs.NULL_PADDING)
        return
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadValue("tool_calls is not a list of objects", "write each call as an object in a list")
    for at, call in enumerate(calls):
        if isinstance(call.get("custom"), dict) and not call.get("function"):
            fields = Untaken(without_null_keys(call))
            fields.take("type")
            calls[at] = custom_call(fields.open("custom"), fields.take("id")).value
            found.leave_out(fields, call)
            labels.add(repairs.CALL_FORM)
        elif isinstance(function := call.get("function", call), dict) and "name" in function:
            _check_arguments(function, labels)
    message["tool_calls"] = calls


def _check_arguments(function: Object, labels: set[str]) -> None:
    """JSON text stays as it is spelled, because some templates write it unchanged."""
    if (key := arguments_key(function)) != "arguments" or function.get(key) is None:
        function["arguments"] = function.pop(key, None) or {}
        labels.add(repairs.CALL_FORM)
    if isinstance(given := function["arguments"], str) and not exact_json.is_container(given):
        function["arguments"] = decoded_arguments(given)
        labels.add(repairs.STRING_ARGUMENTS)


def _with_parts(turn: Turn, parts: list[Any], found: Findings) -> list[Turn]:
    """Results become tool messages. They come before a user's own text, and after an assistant's."""
    pieces = read_parts(parts, found, is_answer=turn.role == "assistant")
    values = defaultdict(list)
    for piece in pieces:
        values[piece.kind].append(piece.value)
    texts, thoughts, calls, results = values["text"], values["reasoning"], values["call"], values["result"]
    if not parts:
        found.labels.add(repairs.TEXT_PARTS)
    if values["encrypted"]:
        found.labels.add(ENCRYPTED)
    if values["summary"]:
        found.labels.add(repairs.SUMMARY)
    turn.content = _as_paragraphs(texts, found.labels) if turn.role in ("system", "developer") else "".join(texts)
    if images := values["image"]:
        shown = [
            {"image": value[1]} if kind == "image" else value for kind, value, _ in pieces if kind in ("text", "image")
        ]
        turn.parts, turn.image_part = exact_json.dumps(shown), images[0][0]
    elif len(texts) == len(pieces) > 1 and "tool_calls" not in turn.others:
        turn.parts = exact_json.dumps(texts)
    if thoughts and turn.reasoning != "".join(thoughts):
        turn.reasoning = "".join([turn.reasoning or "", *thoughts])
    if calls:
        given = turn.others.get("tool_calls", [])
        known = {call["id"] for call in given if isinstance(call.get("id"), str)}  # LangChain writes each call twice.
        turn.others["tool_calls"] = given + [call for call in calls if str(call.get("id")) not in known]
    _weigh_parts(turn, pieces)
    _take_ranges(turn, has_weighed_parts=any(piece.weight != 1 and piece.kind == "text" for piece in pieces))
    answers = [each for result in results for each in _read_message(result, found)]
    if results and not (turn.content or turn.image_part or turn.reasoning or turn.others.get("tool_calls")):
        return answers
    return [turn, *answers] if turn.role == "assistant" else [*answers, turn]


def _as_paragraphs(blocks: list[str], labels: set[str]) -> str:
    """The blocks of a system prompt are separate instructions, unless their own spacing joins them."""
    text = ""
    for block in blocks:
        if text[-1:].strip() and block[:1].strip():
            text += "\n\n"
            labels.add(repairs.SYSTEM_BLOCKS)
        text += block
    return text


def _weigh_parts(turn: Turn, pieces: list[Piece]) -> None:
    if all(piece.weight == 1 for piece in pieces):
        return
    stretches = []
    for kind in ("reasoning", "text", "call"):
        given = [piece for piece in pieces if piece.kind == kind and piece.value]
        own = [Stretch(kind, "" if kind == "call" else piece.value, piece.weight * turn.weight) for piece in given]
        stretches += own or turn.stretches(kind)
    turn.weigh(stretches)
