"""What a template name means: an entry of SpecForge's registry, or else the tokenizer's own template."""

from dataclasses import dataclass
from typing import Any

from jinja2 import meta

from arrowfeed.chat.compat import template_environment
from arrowfeed.core.errors import warn

# What `apply_chat_template` supplies itself. A column of one of these names is data, not a template variable.
_SUPPLIED = frozenset({"messages", "tools", "documents", "add_generation_prompt"})


@dataclass(frozen=True, kw_only=True)
class NamedTemplate:
    """An entry of SpecForge's registry. It says how to find the answers; the tokenizer's template still renders."""

    name: str
    header: str
    end: str
    system_prompt: str
    ignored: tuple[str, ...]
    """Strings that stay out of the loss."""
    keeps_reasoning: bool
    enables_thinking: bool
    delegated: str | None
    """Why only SpecForge's own parser can apply this entry, if so."""
    entry: dict[str, Any]


def resolve_template(name: str | None, tokenizer: Any) -> NamedTemplate | None:
    """None stands for the tokenizer's own template."""
    if name is None:
        return None
    try:
        from specforge.data.template import TEMPLATE_REGISTRY
    except ImportError:
        warn(f"SpecForge is not installed, so the tokenizer's own template stands in for {name!r}.")
        return None
    if name not in (names := TEMPLATE_REGISTRY.get_all_template_names()):
        raise ValueError(
            f"chat_template is {name!r:.60}, which is not a name in SpecForge's registry. "
            f"Leave it out to use the tokenizer's own template, or use one of {', '.join(sorted(names))}."
        )
    entry = TEMPLATE_REGISTRY.get(name)
    return NamedTemplate(
        name=name,
        header=entry.assistant_header or "",
        # Some entries, such as deepseek-r1-distill, have no end marker.
        end=entry.end_of_turn_token or tokenizer.eos_token,
        system_prompt=entry.system_prompt or "",
        ignored=tuple(entry.ignore_token or ()),
        keeps_reasoning=entry.parser_type == "thinking",
        enables_thinking=entry.parser_type == "thinking" and entry.enable_thinking,
        delegated=_reason_to_delegate(entry, tokenizer),
        entry=entry.model_dump(),
    )


def template_variables(tokenizer: Any) -> set[str]:
    """The names that the tokenizer's template reads, and that a dataset's columns may therefore set."""
    templates = tokenizer.chat_template or {}
    sources = templates.values() if isinstance(templates, dict) else [templates]
    trees = (template_environment().parse(source) for source in sources)
    return {name for tree in trees for name in meta.find_undeclared_variables(tree)} - _SUPPLIED


def _reason_to_delegate(entry: Any, tokenizer: Any) -> str | None:
    if entry.parser_type not in ("general", "thinking"):
        return f"parser {entry.parser_type}"
    if entry.assistant_pattern_type != "general":
        return f"pattern {entry.assistant_pattern_type}"
    return None if tokenizer.chat_template else "the tokenizer has no template"
