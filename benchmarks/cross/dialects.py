"""An agent's session, as each conversation format writes it."""

import json
from collections.abc import Callable

from benchmarks.cross.rows import Row, turn

Messages = list[Row]


def _messages(
    session: Row, question: Callable[[str], Row], call: Callable[[Row], Messages], answer: Callable[[Row], Messages]
) -> Messages:
    messages = []
    for task in session["tasks"]:
        messages.append(question(task["question"]))
        for each in task["calls"]:
            messages += call(each)
        messages += answer(task)
    return messages


def _user(text: str) -> Row:
    return turn("user", text)


def _answer(task: Row) -> Messages:
    return [turn("assistant", task["answer"], reasoning_content=task["thought"])]


def _function(call: Row) -> Row:
    return {"name": call["name"], "arguments": call["arguments"]}


def _function_with_text(call: Row) -> Row:
    return {"name": call["name"], "arguments": json.dumps(call["arguments"])}


def _tools(session: Row) -> list[Row]:
    return [{"type": "function", "function": tool} for tool in session["tools"]]


def _chat(session: Row, messages: Messages) -> Row:
    return {"messages": [turn("system", session["system"]), *messages], "tools": _tools(session)}


def _typed(text: str, kind: str = "text") -> list[Row]:
    return [{"type": kind, "text": text}]


def trl(session: Row) -> Row:
    def call(each: Row) -> Messages:
        calls = [{"type": "function", "function": _function(each)}]
        return [
            turn("assistant", "", reasoning_content=each["thought"], tool_calls=calls),
            turn("tool", each["result"]),
        ]

    return _chat(session, _messages(session, _user, call, _answer))


def openai(session: Row) -> Row:
    def call(each: Row) -> Messages:
        calls = [{"id": each["id"], "type": "function", "function": _function_with_text(each)}]
        asked = turn("assistant", None, reasoning_content=each["thought"], tool_calls=calls)
        return [asked, turn("tool", each["result"], tool_call_id=each["id"])]

    return _chat(session, _messages(session, lambda text: turn("user", _typed(text)), call, _answer))


def openai_functions(session: Row) -> Row:
    def call(each: Row) -> Messages:
        asked = turn("assistant", None, reasoning_content=each["thought"], function_call=_function_with_text(each))
        return [asked, turn("function", each["result"], name=each["name"])]

    messages = _messages(session, _user, call, _answer)
    return {"messages": [turn("system", session["system"]), *messages], "functions": session["tools"]}


def openai_responses(session: Row) -> Row:
    def thought(holder: Row) -> Row:
        return {"type": "reasoning", "summary": [], "content": _typed(holder["thought"], "reasoning_text")}

    def question(text: str) -> Row:
        return turn("user", _typed(text, "input_text"), type="message")

    def call(each: Row) -> Messages:
        asked = {"type": "function_call", "call_id": each["id"], **_function_with_text(each)}
        return [thought(each), asked, {"type": "function_call_output", "call_id": each["id"], "output": each["result"]}]

    def answer(task: Row) -> Messages:
        return [thought(task), turn("assistant", _typed(task["answer"], "output_text"), type="message")]

    tools = [{"type": "function", **tool} for tool in session["tools"]]
    return {"instructions": session["system"], "input": _messages(session, question, call, answer), "tools": tools}


def anthropic(session: Row) -> Row:
    def thought(holder: Row) -> Row:
        return {"type": "thinking", "thinking": holder["thought"]}

    def call(each: Row) -> Messages:
        use = {"type": "tool_use", "id": each["id"], "name": each["name"], "input": each["arguments"]}
        result = {"type": "tool_result", "tool_use_id": each["id"], "content": each["result"]}
        return [turn("assistant", [thought(each), use]), turn("user", [result])]

    def answer(task: Row) -> Messages:
        return [turn("assistant", [thought(task), *_typed(task["answer"])])]

    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in session["tools"]
    ]
    return {"system": session["system"], "messages": _messages(session, _user, call, answer), "tools": tools}


def bedrock(session: Row) -> Row:
    def thought(holder: Row) -> Row:
        return {"reasoningContent": {"reasoningText": {"text": holder["thought"]}}}

    def call(each: Row) -> Messages:
        use = {"toolUse": {"toolUseId": each["id"], "name": each["name"], "input": each["arguments"]}}
        result = {"toolResult": {"toolUseId": each["id"], "content": [{"text": each["result"]}]}}
        return [turn("assistant", [thought(each), use]), turn("user", [result])]

    def answer(task: Row) -> Messages:
        return [turn("assistant", [thought(task), {"text": task["answer"]}])]

    specs = [
        {"name": tool["name"], "description": tool["description"], "inputSchema": {"json": tool["parameters"]}}
        for tool in session["tools"]
    ]
    return {
        "system": [{"text": session["system"]}],
        "messages": _messages(session, lambda text: turn("user", [{"text": text}]), call, answer),
        "toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]},
    }


def _with_parts(role: str, *parts: Row) -> Row:
    return {"role": role, "parts": list(parts)}


def gemini(session: Row) -> Row:
    def call(each: Row) -> Messages:
        asked = {"functionCall": {"name": each["name"], "args": each["arguments"]}}
        result = {"functionResponse": {"name": each["name"], "response": {"output": each["result"]}}}
        return [_with_parts("model", {"text": each["thought"], "thought": True}, asked), _with_parts("user", result)]

    def answer(task: Row) -> Messages:
        return [_with_parts("model", {"text": task["thought"], "thought": True}, {"text": task["answer"]})]

    return {
        "systemInstruction": {"parts": [{"text": session["system"]}]},
        "contents": _messages(session, lambda text: _with_parts("user", {"text": text}), call, answer),
        "tools": [{"functionDeclarations": session["tools"]}],
    }


def opentelemetry(session: Row) -> Row:
    def part(kind: str, content: str) -> Row:
        return {"type": kind, "content": content}

    def call(each: Row) -> Messages:
        asked = {"type": "tool_call", "id": each["id"], **_function(each)}
        result = {"type": "tool_call_response", "id": each["id"], "response": each["result"]}
        return [_with_parts("assistant", part("reasoning", each["thought"]), asked), _with_parts("tool", result)]

    def answer(task: Row) -> Messages:
        return [_with_parts("assistant", part("reasoning", task["thought"]), part("text", task["answer"]))]

    return _chat(session, _messages(session, lambda text: _with_parts("user", part("text", text)), call, answer))


def langchain(session: Row) -> Row:
    def message(kind: str, content: str, **others: object) -> Row:
        return {"type": kind, "content": content, "additional_kwargs": {}, "response_metadata": {}, **others}

    def reply(holder: Row, content: str, calls: list[Row]) -> Row:
        return message("ai", content, additional_kwargs={"reasoning_content": holder["thought"]}, tool_calls=calls)

    def call(each: Row) -> Messages:
        asked = {"name": each["name"], "args": each["arguments"], "id": each["id"], "type": "tool_call"}
        return [reply(each, "", [asked]), message("tool", each["result"], tool_call_id=each["id"], status="success")]

    messages = _messages(session, lambda text: message("human", text), call, lambda t: [reply(t, t["answer"], [])])
    return {"messages": [message("system", session["system"]), *messages], "tools": _tools(session)}


def atif(session: Row) -> Row:
    def step(holder: Row, message: str) -> Row:
        return {"source": "agent", "message": message, "reasoning_content": holder["thought"]}

    def call(each: Row) -> Messages:
        asked = {"tool_call_id": each["id"], "function_name": each["name"], "arguments": each["arguments"]}
        results = [{"source_call_id": each["id"], "content": each["result"]}]
        return [step(each, "") | {"tool_calls": [asked], "observation": {"results": results}}]

    steps = _messages(session, lambda text: {"source": "user", "message": text}, call, lambda t: [step(t, t["answer"])])
    steps.insert(0, {"source": "system", "message": session["system"]})
    return {
        "schema_version": "ATIF-v1.5",
        "agent": {"name": "agent", "version": "1", "tool_definitions": _tools(session)},
        "steps": [{"step_id": number, **each} for number, each in enumerate(steps, 1)],
    }


def harmony(session: Row) -> Row:
    def thought(holder: Row) -> Row:
        return turn("assistant", holder["thought"], channel="analysis")

    def call(each: Row) -> Messages:
        name = f"functions.{each['name']}"
        asked = turn("assistant", json.dumps(each["arguments"]), channel="commentary", recipient=name)
        return [thought(each), asked, turn("tool", each["result"], channel="commentary", name=name)]

    def answer(task: Row) -> Messages:
        return [thought(task), turn("assistant", task["answer"], channel="final")]

    return _chat(session, _messages(session, _user, call, answer))


def _after_thinking(holder: Row, text: str) -> str:
    return f"<think>\n{holder['thought']}\n</think>\n\n{text}"


def sharegpt(session: Row) -> Row:
    def said(speaker: str, value: str) -> Row:
        return {"from": speaker, "value": value}

    def call(each: Row) -> Messages:
        asked = _after_thinking(each, json.dumps(_function(each)))
        return [said("function_call", asked), said("observation", each["result"])]

    def answer(task: Row) -> Messages:
        return [said("gpt", _after_thinking(task, task["answer"]))]

    messages = _messages(session, lambda text: said("human", text), call, answer)
    return {"conversations": messages, "system": session["system"], "tools": json.dumps(session["tools"])}


def llama_factory(session: Row) -> Row:
    def said(role: str, **parts: str) -> Row:
        return turn(role, [{"type": kind, "value": value} for kind, value in parts.items()])

    def call(each: Row) -> Messages:
        asked = said("assistant", reasoning=each["thought"], tool_call=json.dumps(_function(each)))
        return [asked, said("tool", text=each["result"])]

    def answer(task: Row) -> Messages:
        return [said("assistant", reasoning=task["thought"], text=task["answer"])]

    return _chat(session, _messages(session, lambda text: said("user", text=text), call, answer))


def swift(session: Row) -> Row:
    def call(each: Row) -> Messages:
        asked = turn("tool_call", json.dumps(_function(each)))
        return [turn("assistant", _after_thinking(each, "")), asked, turn("tool_response", each["result"])]

    messages = _messages(session, _user, call, lambda task: [turn("assistant", _after_thinking(task, task["answer"]))])
    return _chat(session, messages) | {"tools": json.dumps(_tools(session))}


def records(session: Row) -> Row:
    row = trl(session)
    return row | {"messages": [{"id": f"m{at}", "message": each} for at, each in enumerate(row["messages"])]}


FOREIGN = (
    openai,
    openai_functions,
    openai_responses,
    anthropic,
    bedrock,
    gemini,
    opentelemetry,
    langchain,
    atif,
    harmony,
    sharegpt,
    llama_factory,
    swift,
    records,
)
