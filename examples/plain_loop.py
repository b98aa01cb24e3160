"""Fine-tune in a plain PyTorch loop, on packed rows that arrowfeed prepares without a trainer."""

from itertools import islice

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import arrowfeed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
prepared = arrowfeed.prepare_dataset(
    "examples/data/chat.jsonl", tokenizer, packing=True, max_length=512, assistant_only_loss=True
)
# Each batch has `position_ids` and `use_cache=False`, by which the model keeps the documents of a row apart.
loader = DataLoader(prepared.dataset, batch_size=2, shuffle=True, collate_fn=prepared.collator)

model = AutoModelForCausalLM.from_pretrained(MODEL).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
for step, batch in enumerate(islice(loader, 3), start=1):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
