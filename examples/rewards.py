"""A reward function for recipes/grpo/lora.yaml. `answer` holds the answers that were taken off the conversations."""


def shared_words(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    """Of the words in either a completion or its reference, the share that is in both."""
    pairs = zip(completions, answer, strict=True)
    words = [(set(own[-1]["content"].lower().split()), set(reference.lower().split())) for own, reference in pairs]
    return [len(own & reference) / max(1, len(own | reference)) for own, reference in words]
