"""The collator of rows with images. It runs in the loader's workers, and is the first to decode them."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_MAPPING, masking_utils

from arrowfeed.core.compat import keep_while_alive, replaced, wrapped
from arrowfeed.core.names import IGNORED, IMAGE_REFS
from arrowfeed.images.expansion import Expander
from arrowfeed.images.pixels import BLANK, image_inputs

ModelInputs = dict[str, Any]

_REMAP = "remap_positions_for_packed_sequence"
# Early releases lack the function, and so its fault. If a later one lacks it, the patch must fail and not be skipped.
_REMAPS_POSITIONS = hasattr(masking_utils, _REMAP) or Version(transformers.__version__).release >= (5, 27)


@dataclass
class ImageCollator:
    collate: Callable[[list[Any]], ModelInputs]
    """TRL's collator for text."""
    expander: Expander
    config: Any
    """The model's, if it is known."""
    always_has_image: bool = False
    """A batch without one then gets a blank that is not trained, so that every rank runs the vision tower."""

    def __post_init__(self) -> None:
        self._model_type = MODEL_MAPPING.get(type(self.config), None)
        model_file = inspect.getmodule(self._model_type)
        # The patch lasts as long as the collator, because a user's own loop can run the model on its batches.
        if _REMAPS_POSITIONS and hasattr(model_file, "blockwise_overlay"):
            keep_while_alive(self, wrapped(model_file, "create_causal_mask", _mask_for_packed_images))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_positioner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __call__(self, rows: list[Any]) -> ModelInputs:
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
        """Return the method by which a model with M-RoPE places tokens, from a copy without weights."""
        if not hasattr(self._model_type, "get_rope_index"):
            return None
        with torch.device("meta"), torch.random.fork_rng([]):
            return self._model_type(copy.deepcopy(self.config)).get_rope_index

    def _packed_positions(self, batch: ModelInputs) -> torch.Tensor:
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


def _mask_for_packed_images(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Correct the mask of a model that attends both ways within an image, such as Gemma 3.

    In a packed row, transformers 5.27 looks up a sliding layer's images by a token's position in its document, and so
    finds those of the row's first document. A sliding window needs no such positions, so here it gets the row's.
    """
    if options.get("or_mask_function") is None or options.get("attention_mask") is not None:
        return create(*args, **options)
    with replaced(masking_utils, _REMAP, lambda mask_function, position_ids: mask_function):
        return create(*args, **options)


def _with(row: dict[str, Any], ids: list[int]) -> dict[str, Any]:
    """Append untrained tokens to a row. They change nothing, because no token sees those that follow it."""
    own = list(row["input_ids"])
    longer = {"input_ids": own + ids, "labels": [*row.get("labels", own), *[IGNORED] * len(ids)]}
    return row | longer | ({"seq_lengths": [*row["seq_lengths"], len(ids)]} if "seq_lengths" in row else {})


def _pairs_with(batch: ModelInputs, ids: list[int]) -> ModelInputs:
    """Append untrained tokens to both answers of the first pair, after the collator has cut them."""
    batch |= {name: pad(batch[name], (0, len(ids))) for name in ("input_ids", "attention_mask", "completion_mask")}
    for row in (0, len(batch["input_ids"]) // 2):
        places = int(batch["attention_mask"][row].sum()) + torch.arange(len(ids))
        batch["input_ids"][row, places], batch["attention_mask"][row, places] = torch.tensor(ids), 1
    return batch
