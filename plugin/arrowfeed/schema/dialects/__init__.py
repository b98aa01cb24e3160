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
    langchain.LANGCHAIN_DIALECT,
    atif.ATIF_DIALECT,
    openai.CHAT_DIALECT,
    openai.LEGACY_DIALECT,
    openai.RESPONSES_DIALECT,
    anthropic.ANTHROPIC_DIALECT,
    bedrock.BEDROCK_DIALECT,
    opentelemetry.OPENTELEMETRY_DIALECT,
    gemini.GEMINI_DIALECT,
    sharegpt.SHAREGPT_DIALECT,
    sharegpt.LLAMA_FACTORY_DIALECT,
    sharegpt.SWIFT_DIALECT,
    records.RECORDS_DIALECT,
    harmony.HARMONY_DIALECT,
)
