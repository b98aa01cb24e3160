"""Random conversations in the canonical form, and writers that spell one in each dialect.

The writers follow each format's own definition, and share nothing with the readers.
"""

import json
from functools import partial

WORDS = ["tide", "north pier", "7", "café", "日本語", "it's", 'say "hi"', "a\nb", "x=1;", "🙂"]
FIRST_PART = 2
"""A dialect that has parts writes this many characters of a text in the first, and the rest in a second."""


def words(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))


def schema(name):
    properties = {
        "place": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "Days"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["place"]}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}


def conversation(rng, *, reasons=True, parallel=True, speaks_beside_calls=True, object_results=False):
    """A row with `messages` and `tools`. Calls have ids, and results name their calls."""
    messages = [{"role": "system", "content": words(rng)}] * (rng.random() < 0.5)
    names, count = [], 0

    def answer(content):
        thought = {"reasoning_content": words(rng)} if reasons and rng.random() < 0.5 else {}
        return {"role": "assistant", "content": content, **thought}

    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": words(rng)})
        for _ in range(rng.choice([0, 1, 1, 2])):
            calls = []
            for name in rng.sample(["tide", "wind", "ferry"], 1 + (parallel and rng.random() < 0.3)):
                count += 1
                arguments = {"place": words(rng)} | ({"days": rng.randint(0, 3)} if rng.random() < 0.5 else {})
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"call{count:05}", "type": "function", "function": function})
                names.append(name)
            messages.append(answer(words(rng) * (speaks_beside_calls and rng.random() < 0.3)) | {"tool_calls": calls})
            for call in calls:
                content = {"found": words(rng)} if object_results else words(rng)
                link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                messages.append({"role": "tool", "content": content, **link})
        messages.append(answer(words(rng)))
    return {"messages": messages, "tools": [schema(name) for name in dict.fromkeys(names)] or None}


def without(row, *keys):
    """The row without these keys of its messages and calls, for a dialect that has no place for them."""

    def trimmed(value):
        return {key: item for key, item in value.items() if key not in keys}

    def message(each):
        return trimmed(each) | ({"tool_calls": list(map(trimmed, each["tool_calls"]))} if "tool_calls" in each else {})

    return row | {"messages": list(map(message, row["messages"]))}


def _functions(row):
    return [tool["function"] for tool in row["tools"] or []]


def _calls(message):
    return [
        (call["id"], call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


def _split_system(row):
    first, *rest = row["messages"]
    return (first["content"], rest) if first["role"] == "system" else (None, row["messages"])


def _in_blocks(messages, text, thought, call, result):
    """(role, blocks) for each message. Results share one user's message."""
    turns, previous = [], None
    for message in messages:
        if message["role"] == "tool" and previous == "tool":
            turns[-1][1].append(result(message))
        elif message["role"] == "tool":
            turns.append(("user", [result(message)]))
        else:
            blocks = [thought(message["reasoning_content"])] if "reasoning_content" in message else []
            blocks += [
                text(half) for half in (message["content"][:FIRST_PART], message["content"][FIRST_PART:]) if half
            ]
            turns.append((message["role"], blocks + [call(*each) for each in _calls(message)]))
        previous = message["role"]
    return turns


def openai_chat(row):
    def message(each):
        written = {("reasoning" if key == "reasoning_content" else key): value for key, value in each.items()}
        if each["role"] == "user":
            written["content"] = [{"type": "text", "text": each["content"]}]
        if "tool_calls" in each:
            written["tool_calls"] = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
                }
                for id, name, arguments in _calls(each)
            ]
        return written | ({"role": "developer"} if each["role"] == "system" else {})

    return row | {"messages": list(map(message, row["messages"])), "parallel_tool_calls": True}


def legacy_functions(row):
    def message(each):
        if each["role"] == "tool":
            return {"role": "function", "name": each["name"], "content": each["content"]}
        for _, name, arguments in _calls(each):
            function = {"name": name, "arguments": json.dumps(arguments)}
            return {"role": "assistant", "content": each["content"] or None, "function_call": function}
        return each

    return {"messages": list(map(message, row["messages"])), "functions": _functions(row)}


def responses(row):
    system, messages = _split_system(row)
    items = []
    for each in messages:
        if each["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": each["tool_call_id"], "output": each["content"]})
            continue
        if "reasoning_content" in each:
            content = [{"type": "reasoning_text", "text": each["reasoning_content"]}]
            summary = [{"type": "summary_text", "text": "It thought."}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "content": content})
        if each["content"]:
            part = {"type": "input_text" if each["role"] == "user" else "output_text", "text": each["content"]}
            items.append({"type": "message", "role": each["role"], "status": "completed", "content": [part]})
        for id, name, arguments in _calls(each):
            items.append(
                {"type": "function_call", "id": "fc_1", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
            )
    return {"instructions": system, "input": items, "tools": [{"type": "function", **each} for each in _functions(row)]}


def anthropic(row):
    system, messages = _split_system(row)
    turns = _in_blocks(
        messages,
        lambda text: {"type": "text", "text": text},
        lambda text: {"type": "thinking", "thinking": text, "signature": "c2ln"},
        lambda id, name, arguments: {"type": "tool_use", "id": id, "name": name, "input": arguments},
        lambda each: {
            "type": "tool_result",
            "tool_use_id": each["tool_call_id"],
            "content": [{"type": "text", "text": each["content"]}],
        },
    )
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in _functions(row)
    ]
    return {"system": system, "messages": [{"role": role, "content": blocks} for role, blocks in turns], "tools": tools}


def bedrock(row):
    system, messages = _split_system(row)
    turns = _in_blocks(
        messages,
        lambda text: {"text": text},
        lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        lambda id, name, arguments: {"toolUse": {"toolUseId": id, "name": name, "input": arguments}},
        lambda each: {"toolResult": {"toolUseId": each["tool_call_id"], "content": [{"json": each["content"]}]}},
    )
    specs = [
        {"name": f["name"], "description": f["description"], "inputSchema": {"json": f["parameters"]}}
        for f in _functions(row)
    ]
    return {
        "schemaVersion": "bedrock-conversation-2024",
        "system": system and [{"text": system}],
        "messages": [{"role": role, "content": blocks} for role, blocks in turns],
        "toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]} if specs else None,
    }


def gemini(row):
    system, messages = _split_system(row)
    turns = _in_blocks(
        messages,
        lambda text: {"text": text},
        lambda text: {"text": text, "thought": True},
        lambda id, name, arguments: {"functionCall": {"name": name, "args": arguments}},
        lambda each: {"functionResponse": {"name": each["name"], "response": each["content"]}},
    )
    declared = json.dumps(_functions(row))
    for name in ("object", "string", "integer"):
        declared = declared.replace(f'"{name}"', f'"{name.upper()}"')
    return {
        "systemInstruction": system and {"role": "system", "parts": [{"text": system}]},
        "contents": [{"role": {"assistant": "model"}.get(role, role), "parts": parts} for role, parts in turns],
        "tools": [{"functionDeclarations": json.loads(declared)}] if row["tools"] else None,
    }


def _as_json(message):
    return [json.dumps({"name": name, "arguments": arguments}) for _, name, arguments in _calls(message)]


def sharegpt(row):
    def turn(each):
        if calls := _as_json(each):
            thought = f"<think>\n{each['reasoning_content']}\n</think>\n\n" if "reasoning_content" in each else ""
            return {
                "from": "function_call",
                "value": thought + (calls[0] if len(calls) == 1 else f"[{','.join(calls)}]"),
            }
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}[each["role"]]
        return {"from": speaker, "value": each["content"]} | {
            key: each[key] for key in each.keys() & {"reasoning_content"}
        }

    system, messages = _split_system(row)
    return {"conversations": list(map(turn, messages)), "system": system or "", "tools": json.dumps(_functions(row))}


def llama_factory(row):
    def message(each):
        parts = [("reasoning", each.get("reasoning_content")), ("text", each["content"])]
        parts += [("tool_call", call) for call in _as_json(each)]
        content = [{"type": type, "value": value} for type, value in parts if value]
        return {"role": each["role"], "content": content, "loss_weight": float(each["role"] == "assistant")}

    return {"messages": list(map(message, row["messages"])), "tools": json.dumps(_functions(row))}


def swift(row):
    messages = []
    for each in row["messages"]:
        if each["content"]:
            messages.append(
                {"role": {"tool": "tool_response"}.get(each["role"], each["role"]), "content": each["content"]}
            )
        messages += [{"role": "tool_call", "content": call} for call in _as_json(each)]
    return {"messages": messages, "tools": json.dumps(row["tools"] or [])}


def langchain(row, form):
    def message(each):
        kind = {"user": "human", "assistant": "ai"}.get(each["role"], each["role"])
        extra = {key: each[key] for key in each.keys() & {"reasoning_content"}}
        fields = {"content": each["content"], "additional_kwargs": extra, "type": kind, "name": each.get("name")}
        if kind == "ai":
            calls = [{"name": name, "args": args, "id": id, "type": "tool_call"} for id, name, args in _calls(each)]
            fields |= {"tool_calls": calls, "invalid_tool_calls": [], "usage_metadata": None}
        if kind == "tool":
            fields |= {"tool_call_id": each["tool_call_id"], "artifact": None, "status": "success"}
        name = {"ai": "AI"}.get(kind, kind.title()) + "Message"
        return {
            "model_dump": fields,
            "messages_to_dict": {"type": kind, "data": fields},
            "dumpd": {
                "lc": 1,
                "type": "constructor",
                "id": ["langchain", "schema", "messages", name],
                "kwargs": fields,
            },
        }[form]

    return row | {"messages": list(map(message, row["messages"]))}


def opentelemetry(row):
    system, messages = _split_system(row)
    turns = _in_blocks(
        messages,
        lambda text: {"type": "text", "content": text},
        lambda text: {"type": "reasoning", "content": text},
        lambda id, name, arguments: {"type": "tool_call", "id": id, "name": name, "arguments": arguments},
        lambda each: {"type": "tool_call_response", "id": each["tool_call_id"], "response": each["content"]},
    )
    return {
        "system": system and [{"type": "text", "content": system}],
        "messages": [
            {"role": "tool" if parts[0]["type"] == "tool_call_response" else role, "parts": parts}
            for role, parts in turns
        ],
        "tools": [{"type": "function", **each} for each in _functions(row)],
    }


def in_pieces(row):
    """Anthropic's blocks, each as a message with the id of its reply."""
    whole = anthropic(row)
    pieces = []
    for number, each in enumerate(whole["messages"]):
        if each["role"] == "assistant":
            # A text that starts with the one before it could be a repeat, and as a piece of its own is refused.
            texts = [block["text"] for block in each["content"] if block["type"] == "text"]
            is_doubtful = len(texts) == 2 and texts[1].startswith(texts[0])
            contents = [each["content"]] if is_doubtful else [[block] for block in each["content"]]
            pieces += [each | {"type": "message", "id": f"msg_{number}", "content": own} for own in contents]
        else:
            pieces.append(each)
    return whole | {"messages": pieces}


def harmony(row):
    messages = []
    for each in row["messages"]:
        if each["role"] == "tool":
            link = {"name": f"functions.{each['name']}", "channel": "commentary", "recipient": "assistant"}
            messages.append({"role": "tool", "content": each["content"], **link})
            continue
        if each["role"] != "assistant":
            messages.append(each)
            continue
        written = [({"channel": "analysis"}, each.get("reasoning_content"))]
        written += [({"channel": "commentary" if "tool_calls" in each else "final"}, each["content"])]
        for _, name, arguments in _calls(each):
            written += [({"channel": "commentary", "recipient": f"functions.{name}"}, json.dumps(arguments))]
        messages += [
            {"role": "assistant", "content": [{"type": "text", "text": text}], **keys} for keys, text in written if text
        ]
    return row | {"messages": messages}


def atif(row):
    steps = []
    for each in row["messages"]:
        if each["role"] == "tool":
            results = steps[-1].setdefault("observation", {"results": []})["results"]
            results.append({"source_call_id": each["tool_call_id"], "content": each["content"]})
            continue
        source = {"assistant": "agent"}.get(each["role"], each["role"])
        step = {"step_id": len(steps) + 1, "source": source, "message": each["content"]}
        step |= {key: each[key] for key in each.keys() & {"reasoning_content"}}
        calls = [{"tool_call_id": id, "function_name": name, "arguments": args} for id, name, args in _calls(each)]
        steps.append(step | ({"tool_calls": calls} if calls else {}))
    agent = {"name": "demo", "version": "1"} | ({"tool_definitions": row["tools"]} if row["tools"] else {})
    return {"schema_version": "ATIF-v1.6", "agent": agent, "steps": steps}


_LINKS = ("id", "tool_call_id")
# Name: the writer, what the conversations may hold, and the keys that the dialect has no place for.
DIALECTS = {
    "openai chat": (openai_chat, {}, ()),
    "legacy functions": (legacy_functions, {"reasons": False, "parallel": False}, _LINKS),
    "responses": (responses, {}, ("name",)),
    "anthropic": (anthropic, {}, ("name",)),
    "bedrock": (bedrock, {"object_results": True}, ("name",)),
    "gemini": (gemini, {"object_results": True}, _LINKS),
    "sharegpt": (sharegpt, {"speaks_beside_calls": False}, (*_LINKS, "name")),
    "llama-factory": (llama_factory, {}, (*_LINKS, "name")),
    "ms-swift": (swift, {"reasons": False}, (*_LINKS, "name")),
    **{
        f"langchain {form}": (partial(langchain, form=form), {}, ())
        for form in ("model_dump", "messages_to_dict", "dumpd")
    },
    "opentelemetry": (opentelemetry, {}, ("name",)),
    "in pieces": (in_pieces, {}, ("name",)),
    "harmony": (harmony, {}, _LINKS),
    "atif": (atif, {}, ("name",)),
}
