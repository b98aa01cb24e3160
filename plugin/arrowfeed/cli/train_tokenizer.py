"""`arrowfeed train-tokenizer`."""

import argparse
import os
from pathlib import Path
from typing import Any

from arrowfeed.core.errors import printable, warn

_DEFAULT_VOCAB_SIZE = 32_000
_ROLES = ("pad", "bos", "eos", "mask", "cls", "sep", "unk")
_PASSED_ON = ("n", "disconnected_merges", "special_tokens", "pre_tokenizer", "unit", "start_from", "progress")


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    from arrowfeed.io.files import local_path
    from arrowfeed.vocab.sampling import HoldOut, first_rows
    from arrowfeed.vocab.texts import text_batches
    from arrowfeed.vocab.train import train_tokenizer

    # What can fail after training is tried before it.
    args.output_dir = local_path(args.output_dir, "--output_dir")
    _check_writable(args.output_dir)
    reading = args.dataset_text_field, args.on_bad_row
    evaluation = list(text_batches(args.eval_dataset_name, *reading)) if args.eval_dataset_name else []
    split = HoldOut(0 if args.eval_dataset_name else args.hold_out_every)
    batches = first_rows(text_batches(_source(args), *reading), args.max_rows)
    tokenizer = train_tokenizer(split.training_batches(batches), args.algorithm, **_settings(args))
    tokenizer.save_pretrained(args.output_dir)
    lines = {
        "trained on": f"{split.trained_rows:,} rows, {split.trained_bytes:,} bytes",
        "vocabulary": f"{tokenizer.vocab_size:,} ids, {len(tokenizer.merges):,} merges ({args.algorithm})",
        "digest": tokenizer.digest,
        **_measurements(tokenizer, args.output_dir, evaluation or split.held_out),
        "saved to": args.output_dir,
    }
    print("\n".join(f"{name:<16} {printable(str(value))}" for name, value in lines.items()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arrowfeed train-tokenizer",
        usage="%(prog)s --dataset_name DATA --output_dir FOLDER [flags]",
        description="Train a byte-level tokenizer, and save it as a folder that AutoTokenizer loads.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("--dataset_name", nargs="+", required=True, metavar="DATA", help="files, globs, folders or one Hub dataset")
    add("--dataset_config", metavar="NAME", help="the Hub dataset's configuration")
    add("--dataset_train_split", metavar="NAME", help="the Hub dataset's split (default: train)")
    add("--dataset_text_field", metavar="NAME", default="text", help="the column with the text (default: text)")
    add("--max_rows", type=_count, metavar="N", help="read only the first rows")
    add("--on_bad_row", choices=["error", "skip"], default="error", help="what to do with a row that holds no text")

    add = parser.add_argument_group("result").add_argument
    add("--output_dir", required=True, metavar="FOLDER")
    add("--eval_dataset_name", metavar="DATA", help="a file, glob or folder to measure bytes per token on")
    add("--hold_out_every", type=_count, default=100, metavar="N", help="or else every Nth row (default: 100; 0: none)")
    add("--progress", action=argparse.BooleanOptionalAction, help="show progress bars (default: on a terminal)")

    merges = parser.add_argument_group("merges")
    add = merges.add_mutually_exclusive_group().add_argument
    add("--vocab_size", type=_count, metavar="N", help=f"ids in all (default: {_DEFAULT_VOCAB_SIZE})")
    add("--num_merges", type=_count, metavar="N", help="merges in all")
    add = merges.add_argument
    add("--algorithm", choices=["bpe", "bne", "boundless", "superbpe"], default="bpe", help="(default: bpe)")
    add("--n", type=_count, help="bne: the most tokens in one merge (default: 4)")
    add("--disconnected_merges", type=_count, metavar="N", help="superbpe: merges before words join (default: half)")
    add("--pre_tokenizer", metavar="PATTERN", help="a regular expression for a word (default: O200k)")
    add("--unit", choices=["graphemes", "characters", "bytes"], help="what joins up first (default: graphemes)")
    add("--start_from", type=Path, metavar="FOLDER", help="a saved tokenizer to continue from")

    about = "By default <|pad|>, <|bos|>, <|eos|> and <|mask|>. Naming any role replaces all four."
    add = parser.add_argument_group("special tokens", about).add_argument
    for role in _ROLES:
        add(f"--{role}_token", metavar="TOKEN")
    add("--special_tokens", nargs="+", metavar="TOKEN", help="further ones, without a role")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"Cannot save to {folder}: {nearest} is not a folder that you can write to.")


def _source(args: argparse.Namespace) -> Any:
    from arrowfeed.io.files import is_path, listed

    name, *others = args.dataset_name
    if others or (is_path(name) and args.dataset_config is None):
        if args.dataset_config or args.dataset_train_split:
            warn("--dataset_config and --dataset_train_split are ignored: files are read whole.")
        return listed(args.dataset_name)
    from datasets import load_dataset

    return load_dataset(name, args.dataset_config, split=args.dataset_train_split or "train", streaming=True)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """Only those given, so that the rest are the function's defaults, or those of `start_from`."""

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    goal = given("vocab_size", "num_merges") or {"vocab_size": _DEFAULT_VOCAB_SIZE}
    return {**goal, **given(*_PASSED_ON), "named_tokens": given(*(f"{role}_token" for role in _ROLES)) or None}


def _measurements(tokenizer: Any, folder: Path, batches: list[Any]) -> dict[str, str]:
    from arrowfeed.vocab.export import encoded_length
    from arrowfeed.vocab.texts import byte_count

    size = sum(map(byte_count, batches))
    if not size:
        return {"held out": "no text. To measure bytes per token, set --eval_dataset_name or a lower --hold_out_every"}
    exact, exported = tokenizer.bytes_per_token(batches), size / encoded_length(folder / "tokenizer.json", batches)
    return {
        "held out": f"{sum(map(len, batches)):,} rows, {size:,} bytes",
        "bytes per token": f"{exact:.3f} by the merges, {exported:.3f} by tokenizer.json",
    }
