"""The labels under which reading counts its repairs. The report and the docs print them as they are."""

SHAREGPT = "ShareGPT turns"
ROLE_NAME = "role renamed"
CONVERSATIONS = "conversations column"
ALPACA = "Alpaca columns"
RENAMED = "columns mapped"
SPARE_COLUMN = "spare column ignored"
SYSTEM_COLUMN = "system column"
AS_MESSAGE = "value read as one message"
JSON_STRING = "JSON string decoded"
STRING_ARGUMENTS = "string arguments decoded"
TEXT_PARTS = "text parts joined"
MISSING_CONTENT = "missing content read as empty"
WEIGHT = "weight 0 not trained"
NULL_PADDING = "null padding removed"
NULL_KWARGS = "null chat_template_kwargs"
SUPPLIED_MASK = "supplied mask honoured"
TOKEN_PADDING = "padding tokens removed"
PROMPT_COLUMN = "prompt read from another column"
COMMON_PREFIX = "true common prefix as prompt"
LAST_MESSAGE = "last message as completion"
TEXT_LABEL = "label read from text"
LEGACY_CALL = "legacy function calls"
RESPONSES = "typed items and parts"
ANTHROPIC = "Anthropic blocks"
BEDROCK = "Bedrock blocks"
GEMINI = "Gemini parts"
SWIFT = "ms-swift turns"
CALL_IN_CONTENT = "LLaMA-Factory parts"
LANGCHAIN = "LangChain messages"
OPENTELEMETRY = "OpenTelemetry parts"
HARMONY = "Harmony channels"
ATIF = "ATIF steps"
RECORDS = "message read from a record"
PIECES = "pieces of one reply joined"
SUMMARY = "reasoning summary left out"
EXIT = "closing exit message left out"
SYSTEM_BLOCKS = "system blocks separated"
REASONING_KEY = "reasoning key renamed"
CALL_FORM = "tool call reshaped"
TOOL_SCHEMAS = "tool schemas reshaped"
WRAPPER = "messages inside an object"
HISTORY_COLUMN = "history column"
REJECTED_ANSWER = "rejected answer after the shared prompt"
IMAGE_MARKS = "image marks read as images"

FOREIGN = (
    SHAREGPT,
    CONVERSATIONS,
    LEGACY_CALL,
    RESPONSES,
    ANTHROPIC,
    BEDROCK,
    GEMINI,
    SWIFT,
    CALL_IN_CONTENT,
    LANGCHAIN,
    OPENTELEMETRY,
    HARMONY,
    ATIF,
)
"""Of the rows that are in another dialect than TRL's."""
