"""What a model needs beside the ids of a batch with images: their pixels, and which tokens are theirs."""

from collections.abc import Sequence
from typing import Any

from arrowfeed.core.errors import DataError
from arrowfeed.images.expansion import BLANK_SIZE, Expander, blank
from arrowfeed.images.files import load, name_of
from arrowfeed.schema.values import BadValue

BLANK = ""
"""The reference to an image that is there only so that the vision tower runs."""


def image_inputs(expander: Expander, references: Sequence[Sequence[str]], input_ids: Any, copies: int = 1) -> dict:
    """`references` has those of each row. The rows of `input_ids` hold that many `copies` of them, or all in one."""
    is_image, layout = input_ids == expander.token, expander.layout
    inputs = {key: is_image.long() for key in layout.type_keys}
    counts = [0] * len(references)
    if any(references):
        pictures = [list(map(_picture, own)) for own in references] * copies
        texts = ["a" + layout.mark * len(own) for own in pictures]
        output = expander.processor(
            text=texts, images=pictures, padding=True, add_special_tokens=False, return_tensors="pt"
        )
        counts = (output["input_ids"] == expander.token).sum(dim=1).tolist()
        inputs = {key: value for key, value in output.items() if key not in ("input_ids", "attention_mask")} | inputs
    places = is_image.sum(dim=1).tolist()
    if len(places) != len(counts):
        places, counts, references = [sum(places)], [sum(counts)], [[each for own in references for each in own]]
    for own, needed, held in zip([*references] * copies, counts, places, strict=False):
        if needed != held:
            raise DataError(
                f"A row has {held:,} image tokens, but {' and '.join(map(name_of, own)) or 'no image'} now "
                f"needs {needed:,}. An image or the processor has changed since the data was prepared. Start again, "
                "from the source data."
            )
    return inputs


def _picture(reference: str) -> Any:
    try:
        return blank(BLANK_SIZE) if reference == BLANK else load(reference)
    except BadValue as bad:
        raise DataError(f"While a batch was loaded, {bad.cause}. To go on, {bad.fix}, and resume.") from None
