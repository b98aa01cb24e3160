"""The names that formats give to the four roles."""

USUAL_ROLES = ("system", "user", "assistant", "tool")
STAND_INS = {"developer": "system", "observation": "tool", "ipython": "tool"}
"""Roles that some templates know. For the others, the usual role that stands in."""
TOOL_ROLES = ("tool", "observation", "ipython")

_CALL_ROLES = ("function_call", "tool_call")
_ROLE_OF_NAME = {
    **{role: role for role in (*USUAL_ROLES, *STAND_INS)},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "tool_result"), "tool"),
}


KNOWN_NAMES = (*_ROLE_OF_NAME, *_CALL_ROLES)


def usual_role(role: str) -> str:
    """An unknown role is only trimmed."""
    return _ROLE_OF_NAME.get(_plain(role), role.strip())


def role_of_speaker(speaker: str) -> str:
    """For ShareGPT's `from`, where an observation is always a tool's result."""
    return "tool" if _plain(speaker) in TOOL_ROLES else usual_role(speaker)


def is_call_role(role: str) -> bool:
    """Whether the content of such a message is a tool call."""
    return _plain(role) in _CALL_ROLES


def _plain(role: str) -> str:
    return role.strip().lower().replace("-", "_")
