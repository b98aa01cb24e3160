"""Agent traces as trees: the tokens computed, an epoch against stock TRL, peak memory, and the preparation.

    python -m benchmarks.trees --traces FILE [FILE ...] [--only tokens epoch memory preparation]

The epoch and the memory use the first file. docs/benchmarks.md describes the method.
"""

import argparse
import json
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset
from transformers import AutoTokenizer

import arrowfeed
from arrowfeed.core.names import TREE_IDS
from benchmarks import workloads
from benchmarks.harness import cold_module, print_table, use_caches_in
from benchmarks.made_up import EXAMPLES
from benchmarks.random_models import QWEN3_06B, Architecture, shipped_template
from benchmarks.sides import Run, Workload
from benchmarks.step_cases import StepCase, tokenizer_for
from benchmarks.steps import check_same_training, two_processes
from benchmarks.tree_sides import as_trees, beside_a_plain_row, prepared

MAX_LENGTH = 32_768
_SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
MODEL = QWEN3_06B.resized(**_SIZES, head_dim=64, num_hidden_layers=1, vocab_size=8192)
_PARTS = ["tokens", "epoch", "memory", "preparation"]

RunBoth = Callable[[StepCase], tuple[Run, Run]]


def tokens_in(rows: Dataset) -> int:
    column = TREE_IDS if TREE_IDS in rows.column_names else "input_ids"
    return sum(pc.sum(pc.list_value_length(batch[column])).as_py() for batch in rows.with_format("arrow").iter(100))


def token_rows(files: list[str], tokenizer: Any) -> Iterator[list[str]]:
    for file in files:
        for split_turns in (True, False):
            rows = partial(prepared, file, tokenizer, MAX_LENGTH, split_turns=split_turns)
            plain, trees = tokens_in(rows(tree_rows=False)), tokens_in(rows(tree_rows=True, packing=True))
            yield [f"`{Path(file).name}`", f"`{split_turns}`", f"{plain:,}", f"{trees:,}", f"**{plain / trees:.1f}x**"]


def first_chats(file: str, count: int, model: Architecture) -> Workload:
    tokenizer = tokenizer_for(file, model)
    tokenizer.chat_template = shipped_template("qwen3")
    chats = arrowfeed.load_data(file)
    rows = chats.select(range(min(count, len(chats))))
    return Workload(
        kind="SFT", model=model, tokenizer=tokenizer, rows=rows, steps=1, settings={"per_device_train_batch_size": 1}
    )


def epoch_row(chats: Workload, run_both: RunBoth) -> list[Any]:
    case = StepCase("the epoch", "", as_trees(chats, MAX_LENGTH, packs=True, stock_packs=True))
    stock, ours = run_both(case)
    check_same_training(case, stock, ours)
    slow, fast = stock.seconds(0), ours.seconds(0)
    tokens = f"{stock.tokens(0):,} / {ours.tokens(0):,} = {stock.tokens(0) / ours.tokens(0):.1f}x"
    return [len(chats.rows), tokens, f"{slow:.1f} / {fast:.1f}", f"**{slow / fast:.1f}x**"]


def memory_row(chats: Workload, run_both: RunBoth) -> list[str]:
    workload = beside_a_plain_row(chats, MAX_LENGTH)
    plain, tree = run_both(StepCase("memory", "", workload))
    added = f"{plain.added_gib:.2f} / {tree.added_gib:.2f}"
    return [
        f"{len(workload.for_stock['rows'][0]['input_ids']):,}",
        added,
        f"**{tree.added_gib / plain.added_gib:.2f}x**",
    ]


def write_long_chats(file: Path, chats: int, turns: int) -> None:
    """Each turn is a question, reasoning and an answer, cut from text that does not repeat."""
    pieces = workloads.Pieces()

    def texts() -> Iterator[str]:
        while text := " ".join(pieces.next(9, 0).split()):
            yield from (text[start : start + 160].strip() for start in range(0, len(text) - 160, 160))

    def turn() -> list[dict[str, str]]:
        answer = {"role": "assistant", "reasoning_content": next(source), "content": next(source)}
        return [{"role": "user", "content": next(source)}, answer]

    source = texts()
    rows = ({"messages": [message for _ in range(turns) for message in turn()]} for _ in range(chats))
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def preparation_rows(tokenizer: Any, folder: Path, chats: int = 100, turns: int = 200) -> Iterator[list[Any]]:
    file = folder / "long_chats.jsonl"
    write_long_chats(file, chats, turns)
    tokenizer.save_pretrained(folder / "tokenizer")
    usual, baseline = {"assistant_only_loss": True, "max_length": MAX_LENGTH}, None
    for settings in ({"split_turns": False}, {"split_turns": True, "tree_rows": True}):
        job = {"file": str(file), "tokenizer_folder": str(folder / "tokenizer"), "settings": usual | settings}
        runs = [cold_module("benchmarks.long_chats", **job) for _ in range(3)]
        seconds, before, peak = (statistics.median(run[name] for run in runs) for name in ("seconds", "before", "peak"))
        baseline = baseline or seconds
        name = ", ".join(f"`{key}={value}`" for key, value in settings.items())
        times = [seconds, f"{seconds / baseline:.1f}x"]
        yield [name, file.stat().st_size / 1e6, runs[0]["rows"], *times, f"{peak:,.0f}", f"{peak - before:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", nargs="+", default=[str(EXAMPLES / "chat.jsonl")], help="files of conversations")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--chats", type=int, default=6, help="how many of the first file's chats the epoch has")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the benchmark itself")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    tokenizer = AutoTokenizer.from_pretrained(workloads.TOKENIZER, chat_template=shipped_template("qwen3"))
    with tempfile.TemporaryDirectory() as scratch:
        use_caches_in(scratch)
        if "tokens" in args.only:
            header = ["File", "`split_turns`", "Plain rows", "Packed trees", "Fewer tokens"]
            print_table(header, token_rows(args.traces, tokenizer))
        if "preparation" in args.only:
            header = ["Settings", "File, MB", "Rows", "Seconds", "Against the first", "Peak MB", "Of those, added"]
            print_table(header, preparation_rows(tokenizer, Path(scratch)))
        chats = first_chats(args.traces[0], args.chats, MODEL.tiny() if args.tiny else MODEL)
        with two_processes() as run_both:
            if "memory" in args.only:
                print_table(["Tokens in the row", "Added GiB, plain / tree", "Ratio"], [memory_row(chats, run_both)])
            if "epoch" in args.only:
                print_table(["Chats", "Tokens", "Seconds", "Epoch"], [epoch_row(chats, run_both)])


if __name__ == "__main__":
    main()
