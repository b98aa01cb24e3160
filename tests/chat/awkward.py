"""Seeded conversations full of what trips templates up."""

FRAGMENTS = [
    *("Hello", "a", "0", "café", "日本語", "🙂", "ß", "İ", "ǆ", '"quoted"', "back\\slash", "<b>&", "{{ x }}", "\0"),
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\x1c", "\x85", "\xa0", "\u2003", "\u3000", "\u200b", "\ufeff"),
    *("<think>", "</think>", "<think>\n", "\n</think>\n\n", "<tool_response>", "</tool_response>", "/nothink"),
    *("<|im_end|>", "<|im_start|>assistant\n", "<|channel>", "<channel|>", "[/INST]", "<|channel|>final<|message|>"),
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Météo <now>",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]
KWARGS = [None, None, None, {"enable_thinking": False}, {"enable_thinking": True}, {"reasoning_effort": "low"}]
SHAPES = [
    "user assistant",
    "system user assistant",
    "user assistant user assistant",
    "user reasoner user reasoner",
    "user caller tool assistant",
    "system user caller tool tool reasoner user assistant",
    "user user assistant assistant",
    "user assistant system user",
    "assistant user assistant",
]


def text(rng):
    kind = rng.random()
    if kind < 0.08:
        return ""
    if kind < 0.25:
        return f"<think>\n{text(rng)}\n</think>\n\n{text(rng)}"
    if kind < 0.3:
        return f"<tool_response>{text(rng)}</tool_response>"
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 4)))


def message(rng, kind, text=text):
    if kind == "reasoner":
        return {"role": "assistant", "content": text(rng), "reasoning_content": text(rng)}
    if kind == "caller":
        arguments = {"city": text(rng), "days": rng.randint(0, 2), "more": [rng.choice([0.7, 1.5e-12]), True, None]}
        call = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return {"role": "assistant", "content": rng.choice([None, "", "", text(rng)]), "tool_calls": [call]}
    if kind == "tool":
        return {"role": "tool", "content": text(rng), "tool_call_id": rng.choice(["call12345"] * 3 + ["call54321"])}
    return {"role": kind, "content": text(rng)}


def rows(rng, per_shape):
    """Messages, tools and kwargs. Rows of one shape share the last two, so that they can share a plan."""
    for shape in SHAPES:
        tools, kwargs = TOOLS if "caller" in shape or rng.random() < 0.2 else None, rng.choice(KWARGS)
        for _ in range(per_shape):
            yield [message(rng, kind) for kind in shape.split()], tools, kwargs
