"""Messages with more than a role and a text, in any dialect, to the canonical message.

The canonical message is OpenAI's: a role, a text, `reasoning_content`, `tool_calls`, and any other keys as they came.
One given message can be several canonical ones, as when a user's content holds results, or a fragment of one.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from arrowfeed.core import exact_json
from arrowfeed.core.exact_json import kind_of
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects import DIALECTS
from arrowfeed.schema.dialects.dialect import (
    FRAGMENT,
    Object,
    Parts,
    Piece,
    ReadPart,
    arguments_key,
    decoded_arguments,
    text,
    without_nulls,
)
from arrowfeed.schema.examples import TOOL_ROLES, USUAL_ROLES, usual_role
from arrowfeed.schema.media import NEEDS_PROCESSOR, ONLY_TEXT_AND_IMAGES, media_piece, name_of_part, without_its_data
from arrowfeed.schema.values import FILL_IT_IN, BadValue, checked_json, checked_text, decoded, read_flag

_CONTENT_KEYS = ("content", "value", "parts")
_MAIN_KEYS = ("role", "from", *_CONTENT_KEYS)
_USUAL_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"))
_FUNCTION_KEYS = frozenset(("name", "arguments"))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LOSS_KEYS = frozenset(
    ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "train", "training", "trainable")
)
_REMARKS = {"type", "annotations", "citations", "logprobs", "cache_control", "_meta", "detail", "partMetadata"}
"""The keys that the formats allow in a part beside its payload."""
_MEDIA = re.compile(r"(?:input_)?(?:(image|audio|video)|file|document|inline)(?:_url)?")

ENCRYPTED = "reasoning that is given only in encrypted form is left out"
FAILED = "a tool's result is marked as an error, and the mark is left out. Say in its content that the call failed"
TWO_TURNS = "a text and the call after it have different loss flags, so they are written as two turns"
UNWEIGHTED = {key: f"a message's {key} is neither 0 nor 1, and it is trained like any other" for key in _LOSS_KEYS}
NOTICES = frozenset((ENCRYPTED, FAILED, TWO_TURNS, *UNWEIGHTED.values()))
"""The labels that are not those of repairs."""

_REWRITES = [(dialect.label, dialect.message) for dialect in DIALECTS if dialect.message]
_TYPED = {name: (dialect.label, read) for dialect in DIALECTS for name, read in dialect.typed_parts.items()}
# In reverse, so that a plain "text" is tried after the keys that can stand beside it.
_KEYED = {name: (dialect.label, read) for dialect in DIALECTS[::-1] for name, read in dialect.keyed_parts.items()}


@dataclass
class Turn:
    """One entry of each of the columns of `Conversations`."""

    role: str
    content: str | None = None
    reasoning: str | None = None
    others: Object = field(default_factory=dict)
    """The other keys, and a content that is not text."""
    parts: bytes | None = None
    trained: bool = True
    is_fragment: bool = False
    image_part: str | None = None
    """The name of its first, if it has any."""

    @property
    def extras(self) -> bytes | None:
        return checked_json(self.others, "a message") if self.others else None


def read_turns(messages: list[Any], labels: set[str], *, takes_images: bool = False) -> list[Turn]:
    """Consecutive messages of one conversation. Adds what was repaired to `labels`, and raises BadValue."""
    turns: list[Turn] = []
    for message in messages:
        for plain in _in_chat_layout(_with_plain_keys(message, labels), labels):
            for turn in _read_message(plain, labels):
                if turn.image_part and not takes_images:
                    raise without_its_data(turn.image_part, NEEDS_PROCESSOR)
                if turns and _are_one_turn(turns[-1], turn, labels):
                    turns[-1] = _joined(turns[-1], turn)
                else:
                    turns.append(turn)
    return turns


def take_usual(message: Any) -> tuple[str, str | None, str | None] | None:
    """The role, content and reasoning of a message that is canonical as it is, which leaves its other keys in it.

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


def read_plain_text(content: Any) -> str:
    """A system prompt in any dialect: a text, parts, or a message."""
    is_whole = isinstance(content, dict) and bool({"parts", "content"} & content.keys())
    given = content if is_whole else {"content": [content] if isinstance(content, dict) else content}
    return "".join(turn.content or "" for turn in read_turns([given | {"role": "system"}], set()))


def are_text_parts(value: Any) -> bool:
    """Whether it is nothing but text parts, or a message of them."""
    if isinstance(value, dict):
        keys = value.keys() - {"role"}
        value = value[min(keys)] if keys in ({"parts"}, {"content"}) else [value]
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(_is_text(part) or (isinstance(part, dict) and "cachePoint" in part) for part in parts)


def _with_plain_keys(message: Any, labels: set[str]) -> Object:
    """A null content is the one null that templates expect to see."""
    if not isinstance(message, dict):
        raise BadValue(f"a message is {kind_of(message)}", 'write it as {"role": ..., "content": ...}')
    keys = {key.lower() if key.lower() in _MAIN_KEYS else key: value for key, value in message.items()}
    if keys.keys() != message.keys():
        labels.add(repairs.RENAMED)
    filled = [key for key in _CONTENT_KEYS if keys.get(key) and isinstance(keys[key], str | list | dict)]
    kept = without_nulls(keys | {key: None for key in _CONTENT_KEYS if filled and not keys.get(key)})
    if len(kept) + (keys.get("content", "") is None) < len(keys):
        labels.add(repairs.NULL_PADDING)
    if keys.get("content", "") is None and kept.get("tool_calls") and not filled and "value" not in kept:
        kept["content"] = None
    return kept


def _in_chat_layout(message: Object, labels: set[str]) -> list[Object]:
    for label, rewrite in _REWRITES:
        if (messages := rewrite(message)) is not None:
            labels.add(label)
            return [plain for each in messages for plain in _in_chat_layout(each, labels)]
    return [message]


def _read_message(rest: Object, labels: set[str]) -> list[Turn]:
    """Takes the keys that it knows out of `rest`."""
    if "role" not in rest and "type" in rest:
        fix = 'remove it, write it as a function call, or give it a "role"'
        raise BadValue(f"an item of type {rest['type']!r:.40} has no role, and is not known", fix)
    if "role" not in rest:
        raise BadValue(f"a message has no role, only the keys {list(rest)}", 'give it a "role" or "from" key')
    role = checked_text(rest.pop("role"), "a role")
    turn = Turn(usual_role(role), others=rest, is_fragment=rest.pop(FRAGMENT, False))
    if turn.role != role:
        labels.add(repairs.ROLE_NAME)
    _take_loss_flags(turn, labels)
    _take_reasoning(turn, labels)
    if turn.role in TOOL_ROLES and (rest.get("is_error") is True or rest.get("status") == "error"):
        labels.add(FAILED)
    if "tool_calls" in rest:
        _check_calls(rest, labels)
    has_content = "content" in rest
    content = rest.pop("content") if has_content else rest.pop("value", None)
    if isinstance(content, str) and isinstance(rest.get("images"), list):  # As Ollama writes them.
        content = [*({"type": "image", "image": each} for each in rest.pop("images")), content]
    if content is None:
        if not (rest.get("tool_calls") or turn.reasoning):
            raise BadValue(f"a message of role {turn.role!r:.40} has null content and no tool call", FILL_IT_IN)
        if not has_content:
            turn.content = ""
            labels.add(repairs.MISSING_CONTENT)
    elif turn.role in TOOL_ROLES and not isinstance(content, str) and not _are_parts(content):
        rest["content"] = content  # A result that is JSON data stays so for the template.
    elif isinstance(content, list) or _is_lone_part(content):
        return _with_parts(turn, content if isinstance(content, list) else [content], labels)
    else:
        turn.content = checked_text(content, "a message's content")
    return [turn]


def _take_loss_flags(turn: Turn, labels: set[str]) -> None:
    for key in sorted(_LOSS_KEYS.intersection(turn.others)):
        flag = read_flag(given := turn.others.pop(key))
        if turn.role != "assistant" or flag:
            continue
        if flag is None and key == "weight":
            raise BadValue(f"a message's weight is {given!r:.40}", "use 0 to leave it out of the loss, or 1")
        if flag is None:  # The other names are also those of statistics about a message.
            labels.add(UNWEIGHTED[key])
        else:
            turn.trained = False
            labels.add(repairs.WEIGHT)


def _take_reasoning(turn: Turn, labels: set[str]) -> None:
    """A second, different reasoning stays under its key."""
    given = {key: value for key in _REASONING_KEYS if isinstance(value := turn.others.get(key), str)}
    if not given:
        return
    turn.reasoning = checked_text(next(filter(None, given.values()), ""), "a message's reasoning")
    for key in (key for key, value in given.items() if value in ("", turn.reasoning)):
        del turn.others[key]
    if given.get("reasoning_content") != turn.reasoning:
        labels.add(repairs.REASONING_KEY)


def _check_calls(message: Object, labels: set[str]) -> None:
    calls = message["tool_calls"]
    if isinstance(calls, str):
        calls = decoded(calls, "tool_calls") if calls.strip() else None
        labels.add(repairs.JSON_STRING)
    if not calls:  # Some templates take the key alone for a call.
        del message["tool_calls"]
        labels.add(repairs.NULL_PADDING)
        return
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadValue("tool_calls is not a list of objects", "write each call as an object in a list")
    for call in calls:
        if isinstance(function := call.get("function", call), dict) and "name" in function:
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


def _reader_of(part: Any) -> tuple[str, ReadPart] | None:
    if not isinstance(part, dict):
        return None
    if part.get("type") is not None:
        return _TYPED.get(part["type"]) if isinstance(part["type"], str) else None
    return next((reader for key, reader in _KEYED.items() if part.get(key) is not None), None)


def _is_text(part: Any) -> bool:
    """Whether it is a text part and nothing more."""
    if not isinstance(part, dict) or part.get("type") not in (None, "text", "input_text", "output_text"):
        return False
    keys = without_nulls(part).keys() - _REMARKS
    return (keys == {"text"} or (keys == {"value"} and bool(part.get("type")))) and isinstance(part[min(keys)], str)


def _is_media(part: Any) -> bool:
    """Whether it embeds media, or is no more than a pointer to a picture or a sound."""
    if not isinstance(part, dict) or not (kind := _MEDIA.fullmatch(str(part.get("type")))):
        return False
    keys, source = without_nulls(part).keys() - _REMARKS, part.get("source")
    has_bytes = bool(keys & {"base64", "file_data"}) or ("data" in keys and bool(keys & {"mimeType", "mime_type"}))
    is_pointer = bool(kind[1]) and keys <= {kind[0], "image_url", "url", "path", "value", "source", "file_id"}
    return has_bytes or is_pointer or kind[0] == "input_file" or (isinstance(source, dict) and "type" in source)


def _are_parts(content: Any) -> bool:
    """Tells content parts from a tool's own records, which can have a `type` or a `text` too."""

    def is_part(part: Any) -> bool:
        keys = without_nulls(part).keys() if isinstance(part, dict) else set()
        if "type" not in keys:
            return keys in ({"toolResult"}, {"functionResponse"}, {"function_response"})
        is_result = part["type"] in ("tool_result", "function_call_output")
        is_emptied = keys == {"type"} and part["type"] == "text"
        return _is_text(part) or is_emptied or (is_result and bool(keys & {"content", "tool_use_id", "output"}))

    if not isinstance(content, list) or not content:
        return False
    return isinstance(content, Parts) or any(map(_is_media, content)) or all(map(is_part, content))


def _is_lone_part(content: Any) -> bool:
    """An object without a type that has several keys is rather data, and must not be cut down to its `text`."""
    keys = without_nulls(content) if isinstance(content, dict) else {}
    return _is_media(content) or (bool(_reader_of(content)) and ("type" in keys or len(keys) == 1))


def _apart(part: Any) -> list[Any]:
    """A part without a type can hold a call or an image beside its text. Each payload becomes a part of its own."""
    if not isinstance(part, dict) or part.get("type") is not None:
        return [part]
    rest = {key: item for key, item in part.items() if not (isinstance(item, dict) or _MEDIA.fullmatch(key))}
    objects = [{key: item} for key, item in part.items() if item and key not in (*rest, *_REMARKS)]
    return [rest] * bool(_reader_of(rest)) + objects if objects else [part]


def _read_part(part: Any, labels: set[str]) -> Piece:
    if not isinstance(part, dict):
        labels.add(repairs.TEXT_PARTS)
        return text(part)
    if media := media_piece(part):
        return media
    if reader := _reader_of(part):
        labels.add(reader[0])
        return reader[1](without_nulls(part))
    if _MEDIA.match(name := name_of_part(part)):
        raise without_its_data(name, f"remove it, {ONLY_TEXT_AND_IMAGES}")
    raise BadValue(
        f"a message has a content part of type {name!r:.40}, which is not known",
        "write it as a text part, or remove it",
    )


def _with_parts(turn: Turn, parts: list[Any], labels: set[str]) -> list[Turn]:
    """Results become tool messages. They come before a user's own text, and after an assistant's."""
    pieces = [_read_part(each, labels) for part in parts for each in _apart(part)]
    texts, thoughts, calls, results, encrypted = (
        [piece.value for piece in pieces if piece.kind == kind]
        for kind in ("text", "reasoning", "call", "result", "encrypted")
    )
    labels.update([ENCRYPTED] * bool(encrypted), [repairs.TEXT_PARTS] * (not parts))
    turn.content = "".join(texts)
    if images := [piece.value for piece in pieces if piece.kind == "image"]:
        shown = [
            {"image": value[1]} if kind == "image" else value for kind, value in pieces if kind in ("text", "image")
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
    answers = [each for result in results for each in _read_message(result, labels)]
    if results and not (turn.content or turn.image_part or turn.reasoning or turn.others.get("tool_calls")):
        return answers
    return [turn, *answers] if turn.role == "assistant" else [*answers, turn]


def _are_one_turn(first: Turn, second: Turn, labels: set[str]) -> bool:
    """Calls belong to the answer before them, and reasoning to the answer after it."""
    if not (first.role == second.role == "assistant") or first.image_part or second.image_part:
        return False
    if first.is_fragment and not first.content and "tool_calls" not in first.others:
        return True
    is_call = second.is_fragment and "tool_calls" in second.others and not second.reasoning
    if is_call and first.trained != second.trained:  # A turn is trained whole or not at all.
        labels.add(TWO_TURNS)
    return is_call and first.trained == second.trained


def _joined(first: Turn, second: Turn) -> Turn:
    calls = first.others.get("tool_calls", []) + second.others.get("tool_calls", [])
    return Turn(
        "assistant",
        content="\n\n".join(filter(None, (first.content, second.content))),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))) or None,
        others=first.others | second.others | ({"tool_calls": calls} if calls else {}),
        trained=first.trained and second.trained,
        is_fragment=second.is_fragment,
    )
