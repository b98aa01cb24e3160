"""What a user does, through public names alone, so that the same code runs on every release.

Paths are relative to a copy of a release's samples. A change to the data or the flags here needs new samples.
"""

import contextlib
import hashlib
import io
import json
import random
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AutoTokenizer, Trainer

import arrowfeed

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


def write_data():
    chats = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in zip(sentences(2, 24), sentences(3, 24), strict=True)
    ]
    files = {"chat": chats, "text": [{"text": text} for text in sentences(4, 40, 4)], "stream": stream_rows()}
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())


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
    names = ["input_ids", "labels", "position_ids", "document_ids"]
    return digest({name: batch[name].tolist() for name in names if name in batch})


@contextlib.contextmanager
def recording():
    """Each training step's batch and loss."""
    steps, training_step = [], Trainer.training_step

    def recorded(self, model, inputs, *args, **kwargs):
        step = {"batch": digest_of(inputs), "input_ids": inputs["input_ids"]}
        loss = training_step(self, model, inputs, *args, **kwargs)
        steps.append(step | {"loss": loss.item()})
        return loss

    with patch.object(Trainer, "training_step", recorded):
        yield steps


# The rate is high so that the loss after a checkpoint shows whether its weights were loaded.
TRAINING = {"use_cpu": True, "bf16": False, "report_to": "none", "learning_rate": 0.02, "disable_tqdm": True}
_STREAM = {"packing": True, "max_length": 64, "per_device_train_batch_size": 32}
_CHAT = "--model_name_or_path model --dataset_name chat.jsonl --max_length 96"
_MLM = "mlm --model_name_or_path encoder --dataset_name text.jsonl --max_length 32 --per_device_train_batch_size 4"


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def _by_command(line, **fixed):
    return lambda **settings: command(line, *_flags(TRAINING | fixed | settings))


def _from_datasets(resume_from_checkpoint=None, **settings):
    args = arrowfeed.SFTConfig(**TRAINING, **_STREAM, **settings)
    stream = Dataset.from_list(stream_rows()).to_iterable_dataset()
    arrowfeed.SFTTrainer("model", args=args, train_dataset=stream).train(resume_from_checkpoint)


_from_file = "sft --model_name_or_path model --dataset_name stream.jsonl --dataset_streaming"

# How to train, and the step of the checkpoint. That is inside the second epoch, or for SFT streams the second window.
RESUMED = {
    "sft-packed": (_by_command(f"sft {_CHAT} --packing --assistant_only_loss --per_device_train_batch_size 2"), 12),
    "sft-stream-of-datasets": (_from_datasets, 12),
    "sft-stream-of-file": (_by_command(_from_file, **_STREAM), 12),
    "sft-stream-shuffled": (_by_command(f"{_from_file} --shuffle_dataset", **_STREAM), 12),
    "mlm-cached": (_by_command(f"{_MLM} --dataset_type streaming_mlm --final_mlm_probability 0.4"), 13),
    "mlm-iterable": (_by_command(f"{_MLM} --dataset_type iterable_mlm --packing"), 7),
    "draft": (_by_command(f"draft {_CHAT} --ttt_length 2 --draft_vocab_size 256 --per_device_train_batch_size 2"), 12),
}
STEPS_AFTER = 5


def train(name, **settings):
    run, step = RESUMED[name]
    with recording() as steps:
        run(output_dir=f"outputs/{name}", max_steps=step + STEPS_AFTER, **settings)
    return steps


PREPARED = {"packed": "--packing", "unpacked": ""}


def prepare(name, *more):
    command(f"prepare {_CHAT} --assistant_only_loss {PREPARED[name]}", *more)


def train_on_prepared(name):
    """One epoch with the recipe that prepared the folder."""
    line = f"sft {_CHAT} --assistant_only_loss {PREPARED[name]} --dataset_name prepared/{name} --output_dir outputs/sft"
    with recording() as steps:
        _by_command(line)(num_train_epochs=1, per_device_train_batch_size=4, save_strategy="no")
    return [step["batch"] for step in steps]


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
