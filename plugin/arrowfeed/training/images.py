"""The collator of rows with images. It runs in the loader's workers, and is the first to decode them."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_MAPPING

from arrowfeed.chat.compat import mend_packed_image_masks
from arrowfeed.core.names import IGNORED, IMAGE_REFS
from arrowfeed.images.expansion import Expander
from arrowfeed.images.pixels import BLANK, image_inputs

Batch = dict[str, Any]


@dataclass
class ImageCollator:
    collate: Callable[[list[Any]], Batch]
    """TRL's collator for text."""
    expander: Expander
    config: Any
    """The model's, if it is known."""
    always_has_image: bool = False
    """A batch without one then gets a blank that is not trained, so that every rank runs the vision tower."""

    def __post_init__(self) -> None:
        self._model_type = MODEL_MAPPING.get(type(self.config), None)
        mend_packed_image_masks(inspect.getmodule(self._model_type))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_positioner"}

    def __call__(self, rows: list[Any]) -> Batch:
        references = [list(row.get(IMAGE_REFS) or ()) for row in rows]
        if IMAGE_REFS not in rows[0] and any(self.expander.token in row.get("input_ids", ()) for row in rows):
            raise ValueError(f"The rows have image tokens, but no {IMAGE_REFS!r}. Set remove_unused_columns=False.")
        is_pair = "chosen_ids" in rows[0]
        if self.always_has_image and not any(references):
            references[0], ids = [BLANK], self.expander.blank_ids
            batch = _pairs_with(self.collate(rows), ids) if is_pair else self.collate([_with(rows[0], ids), *rows[1:]])
        else:
            batch = self.collate(rows)
        batch |= image_inputs(self.expander, references, batch["input_ids"], copies=1 + is_pair)
        if "attention_mask" not in batch:
            batch["position_ids"] = self._packed_positions(batch)
        elif "image_grid_thw" in batch:  # The model then finds them itself.
            batch.pop("position_ids", None)
        return batch

    @cached_property
    def _positioner(self) -> Any:
        """For M-RoPE, the model's own method that places tokens, on a copy without weights."""
        if not hasattr(self._model_type, "get_rope_index"):
            return None
        with torch.device("meta"), torch.random.fork_rng([]):
            return self._model_type(copy.deepcopy(self.config)).get_rope_index

    def _packed_positions(self, batch: Batch) -> torch.Tensor:
        """M-RoPE takes four rows: the one that parts the documents, and the three axes that each has alone."""
        positions = batch["position_ids"]
        if self.config is None and ("image_grid_thw" in batch or "mm_token_type_ids" in batch):
            raise ValueError(
                "The positions of packed images depend on the model's config, which was not found beside the "
                "processor. Load the processor from the model's name or folder, or turn packing off."
            )
        if self.config is None or self._positioner is None:
            return positions
        starts = (positions.flatten() == 0).nonzero().flatten()[1:].tolist()

        def by_document(values: torch.Tensor) -> torch.Tensor:
            return pad_sequence(values.flatten().tensor_split(starts), batch_first=True)

        given = {name: by_document(batch[name]) for name in ("input_ids", *self.expander.layout.type_keys)}
        given |= {
            "attention_mask": by_document(torch.ones_like(positions)),
            "image_grid_thw": batch.get("image_grid_thw"),
        }
        known = inspect.signature(self._positioner).parameters
        axes, _ = self._positioner(**{name: value for name, value in given.items() if name in known})
        return torch.cat([positions[None], axes[:, given["attention_mask"].bool()].view(-1, *positions.shape)])


def _with(row: dict[str, Any], ids: list[int]) -> dict[str, Any]:
    """No token sees those that follow it."""
    own = list(row["input_ids"])
    longer = {"input_ids": own + ids, "labels": [*row.get("labels", own), *[IGNORED] * len(ids)]}
    return row | longer | ({"seq_lengths": [*row["seq_lengths"], len(ids)]} if "seq_lengths" in row else {})


def _pairs_with(batch: Batch, ids: list[int]) -> Batch:
    """After both answers of the first pair, and after the collator's cut."""
    batch |= {name: pad(batch[name], (0, len(ids))) for name in ("input_ids", "attention_mask", "completion_mask")}
    for row in (0, len(batch["input_ids"]) // 2):
        places = int(batch["attention_mask"][row].sum()) + torch.arange(len(ids))
        batch["input_ids"][row, places], batch["attention_mask"][row, places] = torch.tensor(ids), 1
    return batch
