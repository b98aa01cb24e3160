"""Sizes from headers, and what a processor makes of them, against decoding and processing for real."""

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile
from transformers.image_utils import load_image

from arrowfeed.images.expansion import Expander, UnknownProcessor
from arrowfeed.images.files import header_of, load
from tests.images import FAMILIES, picture, processor_of
from tests.support import is_at_least


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_measured_and_loaded_upright(tmp_path, kind, orientation, monkeypatch):
    (exif := Image.Exif())[0x0112] = orientation
    picture(0, (30, 20)).save(path := str(tmp_path / f"a.{kind}"), exif=exif)
    expected = load_image(path)
    assert np.array_equal(load(path), expected)
    if kind != "tiff":
        monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert header_of(path)[:2] == expected.size == ((30, 20) if orientation < 5 else (20, 30))


def panning_gemma():
    processor = processor_of("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}

    class Panning(transformers.Gemma3Processor):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs, **options)

    return Panning(processor.image_processor, processor.tokenizer, image_seq_length=4)


@pytest.mark.parametrize("family", [*FAMILIES, "counts wrongly"])
def test_each_size_expands_as_it_does_in_the_processor(family, monkeypatch):
    processor = processor_of(family) if family in FAMILIES else panning_gemma()
    expander, asked, process = Expander(processor), [], Expander._process
    monkeypatch.setattr(Expander, "_process", lambda *args: asked.append(args) or process(*args))
    sizes = np.random.default_rng(0).integers(9, 120, (150, 2)).tolist()
    for size in map(tuple, sizes):
        text, real = expander.of(size).text, processor(text=[expander.layout.mark], images=[[picture(0, size)]])
        assert processor.tokenizer(text).input_ids == real["input_ids"][0], size
    if family not in FAMILIES:
        assert len(asked) > 140
    elif family != "smolvlm" or is_at_least("transformers", 5, 27):  # Its earlier counts are wrong.
        assert len(asked) < 40


def test_a_processor_that_does_more_than_replace_marks_is_not_guessed_at():
    class Numbering(transformers.LlavaProcessor):
        def __call__(self, text, images, **options):
            return super().__call__(text=[f"{len(images[0])} images: {text[0]}"], images=images, **options)

    own = processor_of("llava")
    with pytest.raises(UnknownProcessor, match="depends on more than"):
        Expander(Numbering(own.image_processor, own.tokenizer, patch_size=4)).of((20, 20))
