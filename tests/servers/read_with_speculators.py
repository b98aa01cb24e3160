"""Read a prepared folder as speculators' trainer does: `read_with_speculators.py FOLDER RESULT.pt`."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.train.data import ArrowDataset
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution, save_token_frequency_distribution


def main(folder, result_file):
    dataset = ArrowDataset(2048, folder, on_missing="raise")
    (folder / "hidden_states").mkdir()
    for number, row in enumerate(dataset.data):  # What vLLM would add.
        states = {"token_ids": row["input_ids"], "hidden_states": torch.ones(len(row["input_ids"]), 4, 2)}
        save_file(states, folder / f"hidden_states/hs_{number}.safetensors")
    rows = [{name: dataset[row][name] for name in ("input_ids", "loss_mask")} for row in range(len(dataset))]

    save_token_frequency_distribution(dataset.data, recounted := result_file.with_name("recounted.pt"))
    d2t, _ = build_vocab_mappings_from_distribution(torch.load(folder / "token_freq.pt", weights_only=True), 20, 2048)
    result = {"rows": rows, "lengths": dataset.approx_lengths, "counts": torch.load(recounted), "d2t": d2t}
    torch.save(result, result_file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
