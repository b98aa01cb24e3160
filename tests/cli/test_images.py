"""The commands on the vision recipe, with a tiny model in the place of SmolVLM."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from arrowfeed.cli.main import main
from tests.schema.forms import write_jsonl
from tests.support import SMOLVLM
from tests.trainers.trl.both import assistant, user

pytestmark = pytest.mark.usefixtures("in_a_checkout")
RECIPE = ["--config", "recipes/sft/vision.yaml"]


def test_inspect_shows_each_documents_own_image(capsys):
    main(["inspect", *RECIPE, "--json", "--html", "page.html", "--samples", "2"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["report"]["images"], summary["report"]["image_tokens"], summary["folding"]) == (36, 36 * 4, None)
    assert len(summary["samples"]) > 2
    for sample in summary["samples"]:
        [image] = [piece["image"] for piece in sample["pieces"] if "image" in piece]
        answer = "".join(piece["text"] for piece in sample["pieces"] if piece["trained"])
        assert image["thumbnail"] in Path("page.html").read_text()
        shown = Image.open(io.BytesIO(base64.b64decode(image["thumbnail"].partition(",")[2])))
        colour = Image.new("RGB", (1, 1), re.search(r"Colour: (\w+)", answer)[1]).getpixel((0, 0))
        assert shown.getpixel((shown.width // 2, shown.height // 2)) == pytest.approx(colour, abs=20)


def test_a_name_with_markup_stays_text(capsys):
    Image.new("RGB", (20, 20)).save(name := '"><script>\x1b[2J.png')
    write_jsonl(
        Path("rows.jsonl"),
        [{"prompt": [user("?")], "chosen": [assistant("A")], "rejected": [assistant("B")], "image": name}],
    )
    main(
        [
            "inspect",
            "--format",
            "dpo",
            "--model_name_or_path",
            SMOLVLM,
            "--dataset_name",
            "rows.jsonl",
            "--html",
            "a.html",
        ]
    )
    assert (printed := capsys.readouterr().out).count("40 image tokens: ") == 2
    assert "\x1b" not in printed
    assert "<script>" not in Path("a.html").read_text()


@pytest.mark.parametrize("packing", ["true", "false"])
def test_a_prepared_folder_trains_as_its_source_does_and_the_result_answers(packing):
    main(["prepare", *RECIPE, "--packing", packing, "--output_dir", "ready"])
    for name, data in (("source", []), ("folder", ["--dataset_name", "ready"])):
        set_seed(0)
        main(["sft", *RECIPE, "--packing", packing, "--max_steps", "2", "--output_dir", name, *data])
    weights = [load_file(f"{name}/adapter_model.safetensors") for name in ("source", "folder")]
    assert all(value.equal(weights[1][name]) for name, value in weights[0].items())
    processor, model = AutoProcessor.from_pretrained("folder"), AutoModelForImageTextToText.from_pretrained("folder")
    inputs = processor(
        text="<image>What is this?",
        images=Image.open("examples/data/shapes/00.png").convert("RGB"),
        return_tensors="pt",
    )
    assert inputs["pixel_values"].shape[1] == 1
    assert model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_compare_finds_a_row_that_the_sample_misses(capsys, monkeypatch):
    flags = ["compare", *RECIPE, "--assistant_only_loss", "false"]
    main(flags)
    assert "0 in 36 whole examples" in capsys.readouterr().out
    real = DataCollatorForVisionLanguageModeling.torch_call

    def other_on_one_row(self, examples):
        is_odd = "Describe" in str(examples) and "square. Colour: red" in str(examples)
        return (batch := real(self, examples)) | {"labels": batch["labels"] + is_odd}

    monkeypatch.setattr(DataCollatorForVisionLanguageModeling, "torch_call", other_on_one_row)
    with pytest.raises(SystemExit):
        main(flags)
    assert "shapes.jsonl line 17: the labels differ" in capsys.readouterr().out


def test_a_misspelt_setting_of_the_processor_is_refused():
    with pytest.raises(SystemExit, match="Did you mean do_image_splitting"):
        main(["inspect", *RECIPE, "--processor_kwargs", '{"do_image_spliting": false}'])
