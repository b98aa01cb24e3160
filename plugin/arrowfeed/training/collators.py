"""TRL's collators, made safe for a training loop that only calls `model(**batch)`."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from arrowfeed.core.names import TREE_IDS

_NAMES = {
    "sft": "DataCollatorForLanguageModeling",
    "dpo": "DataCollatorForPreference",
    "kto": "DataCollatorForUnpairedPreference",
    "reward": "DataCollatorForPreference",
}


@dataclass(frozen=True)
class WithPositions:
    collate: Any

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if rows and TREE_IDS in rows[0]:
            raise ValueError(
                "These are tree rows, which only arrowfeed's SFTTrainer takes. For another loop, prepare the data "
                "with tree_rows=False."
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
