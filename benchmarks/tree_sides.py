"""Conversations as trees on our side, and as the same plain rows on stock TRL's."""

from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from transformers import AttentionInterface

import arrowfeed
from arrowfeed.core.names import TREE_IDS
from benchmarks.sides import Workload

BY_DOCUMENT = "by_document"


def _attend_by_document(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Do FlashAttention's work on a packed row. With SDPA, stock would compute the row's whole square under a mask."""
    [positions] = options.pop("position_ids").cpu()
    lengths = (positions == 0).nonzero()[:, 0].diff(append=torch.tensor([len(positions)])).tolist()
    documents = zip(*(states.split(lengths, dim=2) for states in (query, key, value)), strict=True)
    attend = AttentionInterface()["sdpa"]
    return torch.cat([attend(module, *states, None, **options)[0] for states in documents], dim=1), None


AttentionInterface.register(BY_DOCUMENT, _attend_by_document)


def prepared(chats: Any, tokenizer: Any, max_length: int, **settings: Any) -> Dataset:
    data = Dataset.from_list(chats) if isinstance(chats, list) else chats
    settings = {"split_turns": True, "assistant_only_loss": True, "print_report": False} | settings
    return arrowfeed.prepare_dataset(data, tokenizer, max_length=max_length, **settings).dataset


def as_trees(workload: Workload, max_length: int, *, packs: bool, stock_packs: bool) -> Workload:
    """Return a workload whose steps are whole epochs of these chats. The sides' batches differ, but no step does."""
    plain = prepared(workload.rows, workload.tokenizer, max_length, tree_rows=False)
    rows = plain.select_columns(["input_ids", "labels"]).to_list()
    settings = workload.settings | {"max_length": max_length, "gradient_accumulation_steps": len(rows)}
    ours = {"split_turns": True, "tree_rows": True, "packing": True} if packs else {"assistant_only_loss": True}
    for_stock: dict[str, Any] = {"rows": rows}
    if stock_packs:
        for_stock |= {"attention": BY_DOCUMENT, "settings": settings | {"packing": True}}
    return replace(workload, settings=settings, our_settings=workload.our_settings | ours, for_stock=for_stock)


def beside_a_plain_row(workload: Workload, max_length: int) -> Workload:
    """Return a workload in which stock takes the tokens and labels of our largest tree row for one plain row."""
    ours = {"split_turns": True, "tree_rows": True, "packing": True}
    trees = prepared(workload.rows, workload.tokenizer, max_length, **ours).to_list()
    largest = max(trees, key=lambda row: len(row[TREE_IDS]))
    settings = {"max_length": max_length, "per_device_train_batch_size": 1, "gradient_accumulation_steps": len(trees)}
    # A second pass finds the first one's gradients in memory, so stock makes one if we do.
    plain = [{"input_ids": largest[TREE_IDS], "labels": largest["labels"]}] * min(2, len(trees))
    return replace(workload, settings=workload.settings | settings, our_settings=ours, for_stock={"rows": plain})
