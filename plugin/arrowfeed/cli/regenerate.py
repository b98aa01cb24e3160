"""`arrowfeed regenerate`."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from arrowfeed.cli.training import help_if_asked, parse, usage
from arrowfeed.core.errors import printable

_ABOUT = """\
Write a dataset's answers again with the target, through an OpenAI-compatible server such as vLLM, SGLang or
`transformers serve`. A run that was stopped goes on where it was, and a second run tries the failed rows again.

  --base_url URL              the server. If it wants a key, put that in OPENAI_API_KEY
  --model_name_or_path NAME   the target, as the server knows it
  --dataset_name DATA         a file, a glob, a folder, or a dataset on the Hub
  --output_file FILE.jsonl    where the new conversations go
  --max_rows N                only the first rows
  --concurrency N             requests that are open at once (64)
  --max_tokens N, --temperature T, --top_p P   by default the server's"""
_EXAMPLE = """\
arrowfeed regenerate --base_url http://localhost:8000/v1 --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
  --dataset_name examples/data/chat.jsonl --output_file outputs/regenerated.jsonl"""
_SHOWN = 5


@dataclass
class ChatArguments:
    max_rows: int | None = field(default=None, metadata={"help": "Only this many first rows."})
    dataset_columns: str | None = field(
        default=None, metadata={"help": "Your column for each part of an example, as in prompt=question."}
    )
    on_bad_row: str = field(
        default="error",
        metadata={"help": "Stop at a row that cannot be read, or skip and list it.", "choices": ("error", "skip")},
    )


@dataclass
class _Output:
    output_file: str = field(metadata={"help": "The JSON Lines file for the new conversations."})


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("regenerate", _ABOUT, _EXAMPLE))
    from arrowfeed.cli.splits import DataArguments
    from arrowfeed.engine.disk import explaining_no_room
    from arrowfeed.regenerate.server import ServerOptions

    data, options, args, files = parse(argv, "regenerate", DataArguments, ServerOptions, ChatArguments, _Output)
    output = _checked_output(files.output_file)
    chats, total = load_chats(data, args)
    output.parent.mkdir(parents=True, exist_ok=True)
    with explaining_no_room(str(output.parent), "move its files elsewhere, then run again"):
        asyncio.run(_write(chats, total, options, output))


def load_chats(data: Any, args: ChatArguments) -> tuple[Iterator[Any], int | None]:
    """What `read_chats` gives for the first rows, and their number if it is known."""
    from arrowfeed.cli.splits import load_splits
    from arrowfeed.io.origins import skipped_lines
    from arrowfeed.regenerate.chats import read_chats
    from arrowfeed.route.examine import examined
    from arrowfeed.route.kinds import KINDS
    from arrowfeed.route.resolve import split_of_data
    from arrowfeed.settings.options import check_at_least, column_mapping
    from arrowfeed.settings.resolved import Settings

    if data.datasets or data.eval_dataset_name:
        raise ValueError(
            "This command reads one dataset. Give it as dataset_name, without `datasets` or an evaluation set."
        )
    if args.max_rows is not None:
        check_at_least(args, max_rows=1)
    dataset, _ = load_splits(data, "draft", args)
    split = examined(split_of_data(dataset, KINDS["draft"], Settings.of(args), "train"), KINDS["draft"])
    parts = [source.dataset for source in split.sources]
    chats = chain(*(read_chats(part, column_mapping(args.dataset_columns), args.on_bad_row) for part in parts))
    if data.is_streamed:
        return islice(chats, args.max_rows), args.max_rows
    unreadable, rows = skipped_lines(parts[0]), min(sum(map(len, parts)), args.max_rows or 2**62)
    return chain(islice(chats, rows), unreadable), rows + len(unreadable)


def _checked_output(name: str) -> Path:
    from arrowfeed.io.files import local_path

    output = local_path(name, "--output_file")
    if output.suffix != ".jsonl":
        raise ValueError(f"--output_file is {name!r}, but must end in .jsonl.")
    if output.exists() and not Path(f"{output}.answers").exists():
        raise FileExistsError(f"{output} exists, and has no {output.name}.answers to go on from. Choose another name.")
    return output


def _check_that_nothing_is_lost(output: Path, new: Path, failures: str) -> None:
    from arrowfeed.regenerate.rewrite import answers_in

    before, now = answers_in(output), answers_in(new)
    if now < before:
        raise ValueError(
            f"{output} stays as it was, because it has {before:,} answers and this run has only {now:,}. {failures}"
            f"To keep this run's instead, rename {new}."
        )


async def _write(chats: Iterable[Any], total: int | None, options: Any, output: Path) -> None:
    from tqdm.auto import tqdm

    from arrowfeed.regenerate.rewrite import FAILED, SKIPPED, as_line, rewrite_all
    from arrowfeed.regenerate.server import connected

    counts, problems = Counter[str](), Counter[str]()
    answers, listing, scratch = (Path(f"{output}.{suffix}") for suffix in ("answers", "problems", "partial"))
    async with (
        connected(options, answers) as server,
        aclosing(rewrite_all(chats, server, options.concurrency)) as results,
    ):
        with scratch.open("wb") as rows, listing.open("w", encoding="utf-8") as listed, tqdm(total=total) as progress:
            async for result in results:
                rows.writelines(map(as_line, result.rows))
                counts.update(read=1, written=len(result.rows), divided=int(len(result.rows) > 1))
                for kind, what in result.problems.items():
                    problems[kind] += 1
                    print(line := printable(f"{kind}: {what}"), file=listed)
                    if problems[kind] <= _SHOWN:
                        progress.write(line)
                progress.update()
        if not counts["written"]:
            scratch.unlink()
            raise ValueError(f"None of the {counts['read']:,} rows got an answer. {listing} says why.")
        failed, asked = problems[FAILED], counts["read"] - problems[SKIPPED]
        failures = f"{failed:,} of the {asked:,} rows failed. {listing} says why, and a second run tries them again."
        if output.exists():
            _check_that_nothing_is_lost(output, scratch, f"{failures} " if failed else "")
        scratch.replace(output)
    print(f"Wrote {counts['written']:,} rows to {printable(str(output))}, from {counts['read']:,}.")
    print(f"  {server.asked:,} answers are new, and {server.reused:,} are from an earlier run")
    if counts["divided"]:
        print(f"  {counts['divided']:,} chats became several rows, after an answer that was cut or made other calls")
    if problems:
        print(f"  {', '.join(f'{rows:,} {kind}' for kind, rows in problems.items())}: see {printable(str(listing))}")
    else:
        listing.unlink()
    if 2 * failed > asked:
        raise ValueError(failures)
