"""Preparing 10,000 photo-sized images against a `map` of the processor, and packed steps against TRL's padded ones.

python -m benchmarks.images [SmolVLM Qwen2.5-VL LLaVA steps]
"""

import argparse
import json
import tempfile
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import trl
from PIL import Image
from trl.data_utils import prepare_multimodal_messages

import arrowfeed
from benchmarks import workloads
from benchmarks.corpus import FOLDER
from benchmarks.harness import cold, print_table, stopwatch
from tests import images as stand_ins

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES, MAX_LENGTH = 10_000, 8192
# SmolVLM's processor makes up to 17 tiles of each image, so the `map` would take an hour.
MAPPED_ROWS = {"SmolVLM": 1000, "Qwen2.5-VL": IMAGES, "LLaVA": IMAGES}
STEP_EXAMPLES, STEP_BATCH, STEP_LENGTH = 16, 4, 1024


def photos() -> Path:
    """A question and an answer for each JPEG file. Half have a camera's proportions, and half are cropped."""
    if (file := FOLDER / "photos" / "rows.jsonl").exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    rng, pieces, rows = np.random.default_rng(0), workloads.Pieces(), []
    for number in range(IMAGES):
        long = int(rng.choice([640, 800, 1024, 1280, 1600]))
        short = int(long * (rng.choice([3 / 4, 2 / 3, 9 / 16]) if rng.random() < 0.5 else rng.uniform(0.5, 1)))
        width, height = (long, short) if rng.random() < 0.7 else (short, long)
        noise = Image.fromarray(rng.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8))
        noise.resize((width, height), Image.Resampling.BILINEAR).save(path := file.with_name(f"{number}.jpg"))
        turns = [("user", pieces.next(3.5, 0.6)), ("assistant", pieces.next(6.0, 0.9))]
        messages = [{"role": role, "content": text.replace("<image>", "")} for role, text in turns]
        rows.append({"messages": messages, "images": [str(path)]})
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def processor_of(name: str) -> Any:
    """Only SmolVLM's is published here. The others have their family's code and sizes, and SmolVLM's vocabulary."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    if name == "SmolVLM":
        return processor
    own, tokenizer = stand_ins.processor_of("llava" if name == "LLaVA" else "qwen2_5_vl"), processor.tokenizer
    tokenizer.add_tokens(own.tokenizer.all_special_tokens, special_tokens=True)
    tokenizer.image_token = own.image_token
    if name == "LLaVA":
        images = type(own.image_processor)(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
        options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return type(own)(images, tokenizer, chat_template=own.chat_template, **options)
    return type(own)(type(own.image_processor)(), tokenizer, None, chat_template=own.chat_template)


def encoded(row: dict[str, Any], processor: Any) -> dict[str, Any]:
    messages = prepare_multimodal_messages(row["messages"], images=row["images"])
    options = {"tokenize": True, "return_dict": True, "processor_kwargs": {"add_special_tokens": False}}
    return {"input_ids": processor.apply_chat_template(messages, **options)["input_ids"][0]}


def by_map(name: str) -> tuple[float, list[int]]:
    """On both cores. It keeps only the ids, since storing the pixels would take hundreds of gigabytes."""
    from benchmarks.images import encoded  # Under this name, `map` can send it to its processes.

    processor = processor_of(name)
    rows = arrowfeed.load_data(photos()).select(range(MAPPED_ROWS[name]))
    with stopwatch() as watch, arrowfeed.fork_safe(2):
        mapped = rows.map(encoded, fn_kwargs={"processor": processor}, num_proc=2, new_fingerprint="encoded")
    return watch.seconds * IMAGES / len(rows), [hash(tuple(ids)) for ids in mapped["input_ids"]]


def by_arrowfeed(name: str) -> tuple[float, float, list[int]]:
    """From the file, with packing and the sample check."""
    warnings.simplefilter("ignore")
    processor, quiet = processor_of(name), {"print_report": False, "disable_tqdm": True}
    trl.SFTTrainer, arrowfeed.prepare_dataset  # noqa: B018
    with stopwatch() as watch:
        report = arrowfeed.prepare_dataset(photos(), processor, packing=True, max_length=MAX_LENGTH, **quiet).report
    assert report.check.startswith("same ids, labels and pixels") and report.images == IMAGES, report
    whole = arrowfeed.prepare_dataset(photos(), processor, max_length=None, **quiet).dataset
    return watch.seconds, report.fill, [hash(tuple(ids)) for ids in whole["input_ids"]]


def epoch(is_ours: bool) -> tuple[float, int, int, int]:
    """Seconds, steps, the tokens that the model was given, and those of them that are not padding."""
    warnings.simplefilter("ignore")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    rows = arrowfeed.load_data(photos())
    fitting = (at for at, row in enumerate(rows) if len(processor.tokenizer(str(row)).input_ids) < STEP_LENGTH - 100)
    rows, given = rows.select(list(islice(fitting, STEP_EXAMPLES))), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: given.append(args[0].numel()))
    package, settings = (arrowfeed, {"packing": True, "print_report": False}) if is_ours else (trl, {})
    with tempfile.TemporaryDirectory() as folder:
        args = package.SFTConfig(
            folder,
            max_length=STEP_LENGTH,
            assistant_only_loss=True,
            per_device_train_batch_size=1 if is_ours else STEP_BATCH,
            pad_to_multiple_of=None,
            gradient_checkpointing=False,  # With it, the backward pass also runs through the frozen tower.
            num_train_epochs=1,
            **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"},
            **settings,
        )
        trainer = package.SFTTrainer(model, args, train_dataset=rows, processing_class=processor)
        given.clear()
        with stopwatch() as watch:
            trainer.train()
    return watch.seconds, trainer.state.global_step, sum(given), int(trainer.state.log_history[-1]["num_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*MAPPED_ROWS, "steps"])
    parts, table = parser.parse_args().parts, []
    sizes = {Image.open(path).size for path in photos().parent.glob("*.jpg")}
    print(f"{IMAGES:,} images in {len(sizes):,} sizes\n")
    for name in (name for name in MAPPED_ROWS if name in parts):
        (seconds, fill, ids), (warm, _, _) = cold(by_arrowfeed, name, again=True)
        mapped, expected = cold(by_map, name)
        assert ids[: len(expected)] == expected
        table.append([name, f"{mapped:.0f}", seconds, f"**{mapped / seconds:.0f}x**", warm, f"{fill:.2%}"])
    print_table(["Processor", "`map`", "arrowfeed", "Speed-up", "Warm", "Fill"], table)
    if "steps" in parts:
        results = {"TRL, padded": cold(epoch, False), "arrowfeed, packed": cold(epoch, True)}
        assert len({real for *_, real in results.values()}) == 1
        rows = [
            [name, steps, f"{given:,}", f"{1 - real / given:.1%}", seconds]
            for name, (seconds, steps, given, real) in results.items()
        ]
        print_table(["", "Steps", "Tokens", "Padding", "Epoch"], rows)


if __name__ == "__main__":
    main()
