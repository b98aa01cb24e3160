"""One small reader for each conversation format. `schema.turns` builds the canonical message from what they give."""

from arrowfeed.schema.dialects import (
    anthropic,
    atif,
    bedrock,
    gemini,
    harmony,
    langchain,
    openai,
    opentelemetry,
    records,
    sharegpt,
)

DIALECTS = (
    langchain.LANGCHAIN,
    atif.ATIF,
    openai.CHAT,
    openai.LEGACY,
    openai.RESPONSES,
    anthropic.ANTHROPIC,
    bedrock.BEDROCK,
    opentelemetry.OPENTELEMETRY,
    gemini.GEMINI,
    sharegpt.SHAREGPT,
    sharegpt.LLAMA_FACTORY,
    sharegpt.SWIFT,
    records.RECORDS,
    harmony.HARMONY,
)
FOREIGN = tuple(dialect.label for dialect in DIALECTS if dialect not in (openai.CHAT, records.RECORDS))
"""The labels of rows that are in another dialect than TRL's."""
