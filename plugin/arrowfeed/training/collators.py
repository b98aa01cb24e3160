"""TRL's collators, made safe for a training loop that only calls `model(**batch)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from arrowfeed.core.names import TRACE, TREE_IDS

_NAMES = {
    "sft": "DataCollatorForLanguageModeling",
    "dpo": "DataCollatorForPreference",
    "kto": "DataCollatorForUnpairedPreference",
    "reward": "DataCollatorForPreference",
}


def has_weights(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether any of these prepared rows has a weight that its labels do not express."""
    return any(weight not in (0, 1) for row in rows if row.get(TRACE) for weight in row[TRACE]["span_weight"])


@dataclass(frozen=True)
class WithPositions:
    collate: Any

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if rows and TREE_IDS in rows[0]:
            raise ValueError(
                "These are tree rows, which only arrowfeed's SFTTrainer takes. For another loop, prepare the data "
                "with tree_rows=False."
            )
        if has_weights(rows):
            raise ValueError(
                "These rows have weights, which `model(**batch)` would ignore. Train them with one of arrowfeed's "
                "trainers, or prepare the data without weights."
            )
        batch = self.collate(rows)
        if "position_ids" in batch:
            # transformers finds the documents of a row in their positions only when it is given no cache.
            batch["use_cache"] = False
        elif "attention_mask" in batch:
            batch["position_ids"] = (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        return batch


def trl_collator(kind: str, tokenizer: Any, args: Any) -> WithPositions:
    collator_type = getattr(import_module(f"trl.trainer.{kind}_trainer"), _NAMES[kind])
    known = ("max_length", "truncation_mode") if kind in ("dpo", "kto") else ("padding_free",)
    options = {item.name: getattr(args, item.name) for item in fields(collator_type) if item.name in known}
    multiple = None if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of
    options |= {"pad_token_id": tokenizer.pad_token_id, "pad_to_multiple_of": multiple}
    return WithPositions(collator_type(**options))
