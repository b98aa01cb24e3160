"""One small reader for each conversation format. `schema.turns` builds the canonical message from what they give."""

from arrowfeed.schema.dialects import anthropic, bedrock, gemini, openai, sharegpt

DIALECTS = (
    openai.CHAT,
    openai.LEGACY,
    openai.RESPONSES,
    anthropic.ANTHROPIC,
    bedrock.BEDROCK,
    gemini.GEMINI,
    sharegpt.SHAREGPT,
    sharegpt.LLAMA_FACTORY,
    sharegpt.SWIFT,
)
