"""TRL's trainer under another import."""

import torch

from arrowfeed import SFTConfig, SFTTrainer

gpu = torch.cuda.is_available()
trainer = SFTTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=SFTConfig("outputs/import", assistant_only_loss=True, max_steps=2, bf16=gpu),
    train_dataset="examples/data/chat.jsonl",
)
trainer.train()
print(f"{trainer.prepare_reports['train'].share_trained:.0%} of the tokens were trained on")
