"""From plain text to an encoder: a new tokenizer, then a small BERT trained with it from scratch."""

import torch
from transformers import AutoTokenizer, BertConfig

from arrowfeed import MLMConfig, MLMTrainer, StreamingMLMDataset, load_data, train_tokenizer

texts = load_data("examples/data/text.jsonl").train_test_split(test_size=4, seed=0)

trained = train_tokenizer(texts["train"], "superbpe", vocab_size=600)
trained.save_pretrained("outputs/tokenizer")
print(f"{trained.bytes_per_token(texts['test']):.2f} bytes per token on held-out text")

tokenizer = AutoTokenizer.from_pretrained("outputs/tokenizer")
trainer = MLMTrainer(
    model=BertConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2),
    args=MLMConfig("outputs/encoder", max_steps=40, learning_rate=3e-3, use_cpu=not torch.cuda.is_available()),
    train_dataset=StreamingMLMDataset(tokenizer, max_length=128, dataset=texts["train"]),
    eval_dataset=StreamingMLMDataset(tokenizer, max_length=128, dataset=texts["test"]),
    processing_class=tokenizer,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"Held-out loss went from {before:.2f} to {trainer.evaluate()['eval_loss']:.2f}")
trainer.save_model()
