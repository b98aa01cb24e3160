"""What a user does, through public names alone, so that the same code runs on every release.

Paths are relative to a copy of a release's samples. A change to the data or the flags here needs new samples.
"""

import base64
import contextlib
import hashlib
import io
import json
import random
import runpy
import sys
import uuid
from pathlib import Path
from unittest.mock import patch

import fsspec
import torch
from datasets import Dataset, load_from_disk
from PIL import Image
from transformers import AutoTokenizer, Trainer

import arrowfeed
from tests.images import model_of, processor_of

WORDS = ["the", "a", "model", "learns", "from", "tokens", "rice", "water", "1024", "café", "日本語", "it's", "x=1;"]
PACKING_WINDOW_ROWS = 4000
LATE = "Z"
"""Starts each row of the stream after the first packing window."""


def sentences(seed, count, fewest=3, most=12):
    # Of Python's generator, only `random()` is promised to stay the same in every version.
    draw = random.Random(seed).random
    lengths = [fewest + int(draw() * (most - fewest + 1)) for _ in range(count)]
    return [" ".join(WORDS[int(draw() * len(WORDS))] for _ in range(length)) for length in lengths]


def stream_rows():
    texts = sentences(1, PACKING_WINDOW_ROWS + 2000, 1, 2)
    return [{"text": LATE * (row >= PACKING_WINDOW_ROWS) + text} for row, text in enumerate(texts)]


def _chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _picture(number):
    """It is embedded, because a prepared folder would name a file by its absolute path."""
    colour = tuple(255 * (number >> bit & 1) for bit in range(3))
    Image.new("RGB", (16, 16), colour).save(data := io.BytesIO(), "BMP")
    return "data:image/bmp;base64," + base64.b64encode(data.getvalue()).decode()


def write_data():
    chats = list(map(_chat, sentences(2, 24), sentences(3, 24)))
    triples = list(zip(sentences(6, 16), sentences(7, 16), sentences(8, 16), strict=True))
    files = {
        "chat": chats,
        "text": [{"text": text} for text in sentences(4, 40, 4)],
        "stream": stream_rows(),
        "pairs": [{"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in triples],
        "verdicts": [
            {"prompt": prompt, "completion": f" {answer}", "label": row % 2 == 0}
            for row, (prompt, answer, _) in enumerate(triples)
        ],
        "pictures": [chat | {"images": [_picture(row)]} for row, chat in enumerate(chats[:6])],
        "weighted": [chat | {"quality": 0.5 + row % 3} for row, chat in enumerate(chats)],
        "many": [{"text": text} for text in sentences(9, 260, 8)],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())
    sources = [{"path": "chat.jsonl", "share": 0.6, "assistant_only_loss": True}, {"path": "text.jsonl", "share": 0.4}]
    Path("mixture.yaml").write_text(json.dumps({"datasets": sources}))


def command(line, *more):
    """Run `arrowfeed` in this process, and return what it printed."""
    with (
        patch.object(sys, "argv", ["arrowfeed", *line.split(), *more]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_module("arrowfeed", run_name="__main__")
    return out.getvalue()


def digest(values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def digest_of(batch):
    if isinstance(batch, list):  # GRPO's rows are not collated.
        return digest([[row["prompt"], row["answer"]] for row in batch])
    names = ["input_ids", "labels", "position_ids", "document_ids", "completion_mask", "KL_input_ids", "label"]
    values = {name: batch[name].tolist() for name in names if name in batch}
    if "pixel_values" in batch:
        values["colours"] = batch["pixel_values"].mean((-1, -2)).round().int().tolist()
    return digest(values)


@contextlib.contextmanager
def recording():
    """Each training step's batch and loss."""
    steps, training_step = [], Trainer.training_step

    def recorded(self, model, inputs, *args, **kwargs):
        step = {"batch": digest_of(inputs), "inputs": inputs}
        loss = training_step(self, model, inputs, *args, **kwargs)
        steps.append(step | {"loss": loss.item()})
        return loss

    with patch.object(Trainer, "training_step", recorded):
        yield steps


# The rate is high so that the loss after a checkpoint shows whether its weights were loaded.
TRAINING = {"use_cpu": True, "bf16": False, "report_to": "none", "learning_rate": 0.02, "disable_tqdm": True}
_STREAM = {"packing": True, "max_length": 64, "per_device_train_batch_size": 32}
_CHAT = "--model_name_or_path model --dataset_name chat.jsonl --max_length 96"
_PAIRS = "--model_name_or_path model --dataset_name pairs.jsonl --max_length 96"
_MIXTURE = "--model_name_or_path model --config mixture.yaml --max_length 96"
_DRAFT = f"{_CHAT} --ttt_length 2 --draft_vocab_size 256"
_MLM = "mlm --model_name_or_path encoder --dataset_name text.jsonl --max_length 32 --per_device_train_batch_size 4"


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def _by_command(line, **fixed):
    return lambda **settings: command(line, *_flags(TRAINING | fixed | settings))


def _from_datasets(resume_from_checkpoint=None, **settings):
    args = arrowfeed.SFTConfig(**TRAINING, **_STREAM, **settings)
    stream = Dataset.from_list(stream_rows()).to_iterable_dataset()
    arrowfeed.SFTTrainer("model", args=args, train_dataset=stream).train(resume_from_checkpoint)


@contextlib.contextmanager
def in_a_bucket(folder):
    """Yield the URL of a copy of the folder."""
    memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    memory.put(str(folder), url, recursive=True)
    try:
        yield url
    finally:
        memory.rm(url, recursive=True)


def _from_a_bucket(**settings):
    with in_a_bucket("prepared/shards") as url:
        line = f"sft --model_name_or_path model --max_length 96 --dataset_name {url} --per_device_train_batch_size 32"
        _by_command(line)(**settings)


def _grpo(data, resume_from_checkpoint=None, **settings):
    def longer(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    sizes = {"num_generations": 2, "per_device_train_batch_size": 8, "max_completion_length": 2}
    args = arrowfeed.GRPOConfig(**TRAINING | sizes | settings)
    arrowfeed.GRPOTrainer("model", longer, args, train_dataset=data).train(resume_from_checkpoint)


_from_file = "sft --model_name_or_path model --dataset_name stream.jsonl --dataset_streaming"

# How to train, and the step of the checkpoint. That is inside the second epoch, or for SFT streams the second window.
RESUMED = {
    "sft-packed": (_by_command(f"sft {_CHAT} --packing --assistant_only_loss --per_device_train_batch_size 2"), 12),
    "sft-stream-of-datasets": (_from_datasets, 12),
    "sft-stream-of-file": (_by_command(_from_file, **_STREAM), 12),
    "sft-stream-shuffled": (_by_command(f"{_from_file} --shuffle_dataset", **_STREAM), 12),
    "mlm-cached": (_by_command(f"{_MLM} --dataset_type streaming_mlm --final_mlm_probability 0.4"), 13),
    "mlm-iterable": (_by_command(f"{_MLM} --dataset_type iterable_mlm --packing"), 7),
    "draft": (_by_command(f"draft {_DRAFT} --per_device_train_batch_size 2"), 12),
    "sft-stream-looped": (_by_command(f"sft {_CHAT} --dataset_streaming --shuffle_dataset"), 4),
    "sft-from-a-bucket": (_from_a_bucket, 11),
    "mixture": (_by_command(f"sft {_MIXTURE} --packing --per_device_train_batch_size 4"), 8),
    "mixture-held-out": (_by_command(f"sft {_MIXTURE} --test_split_size 0.2"), 7),
    "mixture-stream": (_by_command(f"sft {_MIXTURE} --dataset_streaming --packing", per_device_train_batch_size=2), 3),
    "dpo": (_by_command(f"dpo {_PAIRS} --per_device_train_batch_size 4"), 5),
    "grpo": (lambda **settings: _grpo("chat.jsonl", **settings), 7),
}
STEPS_AFTER = 5


def train(name, steps_after=STEPS_AFTER, **settings):
    run, step = RESUMED[name]
    with recording() as steps:
        run(output_dir=f"outputs/{name}", max_steps=step + steps_after, **settings)
    return steps


# The kind of each prepared folder, and its recipe.
PREPARED = {
    "packed": ("sft", f"{_CHAT} --assistant_only_loss --packing"),
    "unpacked": ("sft", f"{_CHAT} --assistant_only_loss"),
    "shards": ("sft", "--model_name_or_path model --dataset_name many.jsonl --max_length 96"),
    "mixture": ("sft", f"{_MIXTURE} --test_split_size 0.2"),
    "images": ("sft", "--model_name_or_path outputs/image-model --dataset_name pictures.jsonl --max_length 256"),
    "dpo": ("dpo", _PAIRS),
    "kto": ("kto", "--model_name_or_path model --dataset_name verdicts.jsonl --max_length 96"),
    "reward": ("reward", _PAIRS),
    "grpo": ("grpo", "--model_name_or_path model --dataset_name chat.jsonl"),
    "mlm": ("mlm", "--model_name_or_path encoder --dataset_name text.jsonl --max_length 32"),
    "draft": ("draft", _DRAFT),
    "trees": ("sft", f"{_CHAT} --assistant_only_loss --packing --tree_rows true"),
    "weighted": ("sft", "--model_name_or_path model --dataset_name weighted.jsonl --dataset_columns weight=quality"),
}


def _recipe(name):
    if name == "images":  # Its tokenizer alone is larger than all the prepared folders.
        processor = processor_of("smolvlm")
        model_of("smolvlm", processor).save_pretrained("outputs/image-model")
        processor.save_pretrained("outputs/image-model")
    return PREPARED[name]


def prepare(name, *more):
    kind, recipe = _recipe(name)
    command(f"prepare --format {kind} {recipe}", *more)


def train_on_prepared(name, **more):
    """One epoch with the recipe that prepared the folder."""
    kind, recipe = _recipe(name)
    folder, recipe = f"prepared/{name}", recipe.replace("--config mixture.yaml", "")
    settings = {"output_dir": f"outputs/on-{name}", "num_train_epochs": 1, "save_strategy": "no"} | more
    with recording() as steps:
        if kind == "grpo":
            _grpo(folder, **settings)
        else:
            batch_size = 64 if name == "shards" else 4
            _by_command(f"{kind} {recipe}")(dataset_name=folder, per_device_train_batch_size=batch_size, **settings)
    return [step["batch"] for step in steps]


def splits_of(name, read):
    """Return a digest of each split of a prepared folder, whose rows `read` takes from the split's path."""
    names = json.loads(Path(f"prepared/{name}/dataset_dict.json").read_bytes())["splits"]
    return {split: digest(read(f"prepared/{name}/{split}").to_list()) for split in names}


def mlm_stream():
    tokenizer = AutoTokenizer.from_pretrained("encoder")
    return arrowfeed.IterableMLMDataset(tokenizer, 32, dataset="text.jsonl", shuffle_buffer=16, seed=3)


def draft_loss(**settings):
    args = arrowfeed.DraftConfig("outputs/eval", max_length=96, ttt_length=2, eval_prompts=0, **TRAINING, **settings)
    return arrowfeed.DraftTrainer("model", args, "chat.jsonl", "chat.jsonl").evaluate()["eval_loss"]


def specforge_files():
    command(f"prepare --format specforge {_CHAT} --draft_vocab_size 256 --output_dir outputs/specforge")
    prompts = [json.loads(line) for line in Path("outputs/specforge/prompts.jsonl").read_text().splitlines()]
    mapping = torch.load("outputs/specforge/vocab_mapping.pt", weights_only=True)
    return {"prompts": digest(prompts)} | {name: digest(tensor.tolist()) for name, tensor in mapping.items()}


def speculators_files(folder):
    """The counts are a pickle, so only their digest is kept."""
    command(f"prepare --format speculators {_CHAT} --draft_vocab_size 256 --output_dir {folder}")
    counts = torch.load(f"{folder}/token_freq.pt", weights_only=True)
    return {"rows": digest(load_from_disk(folder).to_list()), "token_freq": digest(sorted(counts.items()))}


def regenerate_line(port):
    """Write the data, and return the command that rewrites it. Each row has another part of a stored answer's key."""
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
    rows = [
        {"messages": _chat("A", "old")["messages"] + _chat("B", "older")["messages"]},
        _chat("C", "old") | {"reasoning_effort": "low"},
        _chat("D", "old") | {"tools": [tool]},
        _chat("E", "old"),
        _chat("E", "old"),
        _chat("F", "old"),
        _chat("G", "old"),
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return (
        f"regenerate --base_url http://127.0.0.1:{port}/v1 --model_name_or_path model --dataset_name questions.jsonl "
        "--output_file regenerate/new.jsonl --concurrency 1 --temperature 0.5 "
        '--extra_body {"top_k":2,"chat_template_kwargs":{"enable_thinking":true}}'
    )


def inspect_keys():
    return sorted(set(_keys(json.loads(command(f"inspect {_CHAT} --packing --json")))))


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from _keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from _keys(child, f"{path}[]")
