"""Stock TRL classes, for code that builds the trainer itself. Without `enable()`, TRL ignores the flag."""

import torch
import trl
from datasets import load_dataset

import arrowfeed

arrowfeed.enable()

gpu = torch.cuda.is_available()
args = trl.SFTConfig("outputs/enable", dataset_kwargs={"fast_prepare": True}, max_steps=2, bf16=gpu)
trainer = trl.SFTTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=args,
    train_dataset=load_dataset("json", data_files="examples/data/chat.jsonl", split="train"),
)
trainer.train()
print(f"The {trainer.prepare_reports['train'].path} path prepared the data")
