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
    gemini.GEMINI,
    sharegpt.SHAREGPT,
    sharegpt.LLAMA_FACTORY,
    sharegpt.SWIFT,
    opentelemetry.OPENTELEMETRY,
    records.RECORDS,
    harmony.HARMONY,
)
