"""One small reader for each conversation format. `sources.turns` builds the canonical message from what they give."""

from arrowfeed.schema.dialects import anthropic, bedrock, gemini, openai, sharegpt, swift

DIALECTS = (
    openai.CHAT,
    openai.LEGACY,
    openai.RESPONSES,
    anthropic.ANTHROPIC,
    bedrock.BEDROCK,
    gemini.GEMINI,
    sharegpt.SHAREGPT,
    sharegpt.LLAMA_FACTORY,
    swift.SWIFT,
)
