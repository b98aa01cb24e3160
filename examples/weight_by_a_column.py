"""A loss that uses a column of the data, also where several examples are packed into one row."""

import torch
from datasets import Dataset

import arrowfeed


class EasyFirstTrainer(arrowfeed.SFTTrainer):
    """The hard examples count for little at first, and fully at the end."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, fused_lm_head=True)
        progress = (1 + self.state.global_step) / self.state.max_steps
        by_example = progress ** inputs["difficulty"]
        # The first token is not predicted. Padding has the index -1, and its log-probability is 0.
        by_token = by_example[inputs["example_index"][:, 1:]]
        # `num_items_in_batch` counts the tokens of all ranks, whose gradients are then averaged.
        tokens = num_items_in_batch / self.accelerator.num_processes if num_items_in_batch else outputs.label_mask.sum()
        loss = -(by_token * outputs.log_probs).sum() / tokens
        return (loss, outputs) if return_outputs else loss


sums = [
    {"prompt": f"{left} + {right} =", "completion": f" {left + right}", "difficulty": len(str(left + right)) - 1}
    for left in (2, 35, 417)
    for right in (4, 58, 906)
]
trainer = EasyFirstTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=arrowfeed.SFTConfig(
        "outputs/easy_first",
        keep_columns=["difficulty"],
        packing=True,
        max_length=64,
        max_steps=2,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(sums),
)
trainer.train()
