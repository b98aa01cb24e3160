"""What a column holds, judged by its first rows, since one column of JSON or of text may hold anything."""

import re
from functools import lru_cache
from typing import Any

import pyarrow as pa

from arrowfeed.core.names import is_message, is_step, langchain_role, step_role
from arrowfeed.core.tables import is_list, plain, values_of
from arrowfeed.schema.examples import KNOWN_NAMES, is_call_role, role_of_speaker
from arrowfeed.schema.values import BadValue, decoded

ROWS_LOOKED_AT = 16
_ROLE = rf"""['"](role|from)['"]\s*:\s*['"]\s*({"|".join(KNOWN_NAMES)})\s*['"]"""
_BODY = r"""['"](content|value|parts|tool_calls)['"]\s*:"""
QUOTED_MESSAGES = rf"""(?is)^\s*(\{{\s*['"]messages['"]\s*:\s*)?\[?\s*\{{\s*({_ROLE}.*{_BODY}|{_BODY}.*{_ROLE})"""
"""Messages that were written as JSON or as Python prints them. `{"from": "Paris"}` is plain text."""
SPAN_INPUTS = {
    "prompt": ("gen_ai.input.messages",),
    "completion": ("gen_ai.output.messages",),
    "system": ("gen_ai.system_instructions",),
    "tools": ("gen_ai.tool.definitions",),
}
"""For each part, its key among the attributes of an OpenTelemetry span."""


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Return a column's name, the same for `System Prompt`, `systemPrompt` and `system_prompt`."""
    return re.sub(r"(?<=[^\W_])[ _-](?=[^\W_])", "", name.strip()).casefold()


def first_values(table: pa.Table, name: str) -> list[Any]:
    return values_of(plain(table[name][:ROWS_LOOKED_AT])) if name in table.column_names else []


def holds_messages(table: pa.Table, name: str) -> bool:
    if first_messages(table, name):
        return True
    return is_list(table[name].type) and pa.types.is_struct(table[name].type.value_type)


def first_messages(table: pa.Table, name: str, *, quoted: bool = False) -> list[Any]:
    """Return the messages of the first row that has any. With `quoted`, a row may have them as text."""
    for value in first_values(table, name):
        value = unquoted(value) if quoted else value
        if is_span(value):
            value = unquoted(value[SPAN_INPUTS["prompt"][0]])
        elif is_wrapper(value):
            value = value.get("messages", value.get("steps"))
        messages = value if isinstance(value, list) else [value]
        if any(map(is_message, messages)) and isinstance(messages[0], dict):
            return messages
    return []


def quotes_messages(table: pa.Table, name: str) -> bool:
    """Return whether the cells spell messages. Broken text counts too, so that its row is named and not trained."""
    texts = [value for value in first_values(table, name) if isinstance(value, str) and value.strip()]
    quoted = [text for text in texts if re.match(QUOTED_MESSAGES, text)]
    return 2 * len(quoted) > len(texts) or bool(texts and any(map(_has_turn, first_messages(table, name, quoted=True))))


def _has_turn(message: Any) -> bool:
    """Other data has the keys `role`, `from` and `parts` too, but not a speaker together with a content."""
    if not is_message(message) or not message.keys() & {"role", "from", "parts"}:
        return is_message(message)
    return all(re.search(key, repr(message), re.IGNORECASE) for key in (_ROLE, _BODY))


def wraps_messages(table: pa.Table, name: str) -> bool:
    """Return whether the cells are objects such as {"messages": ..., "tools": ...}."""
    return any(is_wrapper(unquoted(value)) for value in first_values(table, name))


def first_roles(table: pa.Table, name: str) -> list[str]:
    return list(map(role_of, first_messages(table, name, quoted=True)))


def role_of(message: Any) -> str:
    """Return the role of a message in any dialect, without reading it."""
    fields = {key.lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    if is_step(fields):
        return str(step_role(fields))
    speaker = fields.get("role") or fields.get("from") or langchain_role(fields)
    speaker = str(speaker or ("assistant" if "type" in fields else "user"))
    return "assistant" if is_call_role(speaker) else role_of_speaker(speaker)


def unquoted(value: Any) -> Any:
    """Return the list or the object that a text spells, or else the value itself."""
    try:
        return decoded(value, "") if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except BadValue:
        return value


def is_wrapper(value: Any) -> bool:
    """Return whether it is an object with a whole conversation inside, such as a request or an ATIF trajectory."""
    if not isinstance(value, dict):
        return False
    has_steps = isinstance(value.get("steps"), list) and any(map(is_message, value["steps"][:1]))
    return "messages" in value or has_steps or is_span(value)


def is_span(value: Any) -> bool:
    """Return whether it holds the attributes of OpenTelemetry's span for a call of a model."""
    return isinstance(value, dict) and SPAN_INPUTS["prompt"][0] in value
