"""A trainer of your own keeps its code, and gains arrowfeed's preparation."""

import torch
import trl

import arrowfeed


class CountingTrainer(arrowfeed.FastPrepareMixin, trl.SFTTrainer):
    targets_seen = 0

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.targets_seen += int((inputs["labels"] != -100).sum())
        return super().compute_loss(model, inputs, *args, **kwargs)


gpu = torch.cuda.is_available()
trainer = CountingTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=trl.SFTConfig("outputs/mixin", max_steps=2, bf16=gpu),
    train_dataset=arrowfeed.load_data("examples/data/text.jsonl"),
)
trainer.train()
print(f"{trainer.targets_seen} tokens were trained on")
