"""Deduplication and decontamination: what they find, and their time and memory. Needs Linux.

    python -m benchmarks.mixture [--questions FILE] [quality speed scale]

Duplicates and test questions are planted in the workload's documents. What is alike is decided here in plain Python,
without arrowfeed's code.
"""

import argparse
import random
import re
import statistics
import tempfile
import threading
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

import arrowfeed
from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch
from benchmarks.scale import anonymous_bytes
from benchmarks.trainers import tokenizer_with

THRESHOLD, MANY_ROWS, PLANTED, QUESTIONS = 0.8, 16, 2000, 1000
ANSWER_MARK = re.compile(
    rb"(?i)\?| = | -> |\[/inst\]|\bassistant\b"
    rb"|\b(a|answer|response|output|result|solution|completion|label|class|category|sentiment|translation) ?:"
)
OPENING = "Read the following statement with care, think it through step by step, and say whether it is true: "


def words(text: str) -> list[str]:
    """Chinese and Japanese write no spaces, so there each character is a word."""
    return re.findall(r"[^\W_]+", re.sub(r"[\u3040-\u9fff]", r" \g<0> ", text.casefold()))


def shingles(text: str) -> list[str]:
    found = words(text)
    return [" ".join(found[at : at + 5]) for at in range(max(1, len(found) - 4))]


def has_passage(flags: list[bool], anywhere: bool) -> bool:
    """Whether all the shingles that touch eight words in a row are flagged, anywhere or within 50 words of an end."""
    for run in re.finditer("1+", "".join("01"[flag] for flag in flags)):
        before, after = run.start(), len(flags) - run.end()
        if len(run[0]) + 4 - 4 * bool(before) - 4 * bool(after) >= 8 and (anywhere or min(before, after) < 50):
            return True
    return False


def jaccard(first: str, second: str, shared: Collection[int] = ()) -> float:
    """Return the similarity of two documents, or 0 if they say different things.

    `shared` has the hashes of the shingles that many rows have. Two rows are not more alike for having one, unless
    neither has a passage of its own.
    """
    if words(first) == words(second):
        return 1.0
    sides = [shingles(first), shingles(second)]
    one, other = map(set, sides)
    are_copies = not any(has_passage([hash(each) not in shared for each in side], True) for side in sides)
    both = one & other
    if all(has_passage([each not in both for each in side], are_copies) for side in sides):
        return 0.0
    has_answer = any(
        ANSWER_MARK.search(unicodedata.normalize("NFKC", text).encode()[-200:]) for text in (first, second)
    )
    if has_answer and sides[0][-16:] != sides[1][-16:]:
        return 0.0
    ignored = 0 if are_copies else sum(hash(shingle) in shared for shingle in both)
    return (len(both) - ignored) / (len(one | other) - ignored) if one != other else 1.0


def shared_shingles(texts: list[str]) -> set[int]:
    distinct = {" ".join(words(text)) for text in texts}
    rows = Counter(hash(shingle) for text in distinct for shingle in set(shingles(text)))
    return {shingle for shingle, count in rows.items() if count >= MANY_ROWS}


def restyled(text: str, rng: random.Random) -> str:
    return rng.choice([str, str.upper, str.lower])(re.sub(r"[,.?]", lambda _: rng.choice([" ", " ;", "... "]), text))


def with_copies(texts: list[str], rng: random.Random) -> tuple[list[str], list[str]]:
    """With further rows, each an earlier one with up to 6% of its words replaced. Also returns those earlier ones."""
    originals, copies = rng.sample(texts, PLANTED), []
    for text in originals:
        rate = rng.uniform(0, 0.06)
        copies.append(restyled(" ".join("changed" if rng.random() < rate else word for word in text.split()), rng))
    return texts + copies, originals


def split_questions(texts: list[str], file: str | None, rng: random.Random) -> tuple[list[str], list[str]]:
    """The documents and the questions, which by default are sentences of the last documents."""
    if file is not None:
        return texts, list(arrowfeed.load_data(file)["question"])
    sentences = re.findall(r"(?<=\. )[A-Z][A-Za-z0-9 ,'-]{80,300}\.", " ".join(" ".join(texts[-3000:]).split()))
    return texts[:-3000], rng.sample(sorted(set(sentences)), QUESTIONS)


def prepared(data: Any, tokenizer: Any, **settings: Any) -> Any:
    warnings.simplefilter("ignore")
    return arrowfeed.prepare_dataset(data, tokenizer, max_length=2048, packing=True, print_report=False, **settings)


def removed(texts: list[str], **settings: Any) -> dict[int, int]:
    """Each removed row, with the row that it matched."""
    report = prepared(Dataset.from_dict({"text": texts}), tokenizer_with(), **settings).report
    return {int(each.row.split()[-1]): int(each.matched.split()[-1]) for each in report.removed}


def quality(file: str | None) -> list[list[Any]]:
    rng, documents = random.Random(0), list(workloads.text()["text"])
    texts, originals = with_copies(documents, rng)
    shared = shared_shingles(texts)
    alike = [jaccard(*pair, shared) for pair in zip(originals, texts[len(documents) :], strict=True)]
    found = removed(texts, dedup="near")
    wanted = [len(documents) + at for at, similarity in enumerate(alike) if similarity >= THRESHOLD]
    wrong = sum(jaccard(texts[row], texts[original], shared) < THRESHOLD for row, original in found.items())
    rows = [["duplicates", len(wanted), np.isin(wanted, list(found)).mean(), len(found), wrong]]

    texts, questions = split_questions(documents, file, rng)
    hosts = rng.sample(range(len(texts)), 2 * len(questions))
    for row, question in zip(hosts, questions, strict=False):
        middle = rng.randrange(len(texts[row]))
        texts[row] = f"{texts[row][:middle]} Question: {restyled(question, rng)} {texts[row][middle:]}"
    for row in hosts[len(questions) :]:  # These share only the benchmark's instruction.
        texts[row] = OPENING + texts[row]
    found = removed(texts, decontaminate=[Dataset.from_dict({"question": [OPENING + each for each in questions]})])
    wrong = sum("".join(words(questions[at])) not in "".join(words(texts[row])) for row, at in found.items())
    rows.append(
        ["test questions", len(questions), np.isin(hosts[: len(questions)], list(found)).mean(), len(found), wrong]
    )
    return [[name, count, f"{recall:.2%}", total, f"{wrong / total:.2%}"] for name, count, recall, total, wrong in rows]


def datasketch_seconds() -> tuple[float, int]:
    """Its usual recipe, which does not verify candidates."""
    from datasketch import MinHash, MinHashLSH

    texts, count = with_copies(list(workloads.text()["text"]), random.Random(0))[0], 0
    with stopwatch() as watch:
        index = MinHashLSH(THRESHOLD, num_perm=128)
        sets = ([shingle.encode() for shingle in set(shingles(text))] for text in texts)
        for row, hashes in enumerate(MinHash.generator(sets, num_perm=128)):
            if index.query(hashes):
                count += 1
            else:
                index.insert(row, hashes)
    return watch.seconds, count


def dedup_seconds() -> tuple[float, int]:
    """With the tokens cached. It still includes packing and writing the rows that are left."""
    data = Dataset.from_dict({"text": with_copies(list(workloads.text()["text"]), random.Random(0))[0]})
    prepared(data, tokenizer := tokenizer_with())
    with stopwatch() as watch:
        report = prepared(data, tokenizer, dedup="near").report
    return watch.seconds, report.dropped["duplicate"]


def whole_seconds(name: str, is_mixed: bool, file: str | None) -> float:
    data, tokenizer, settings = getattr(workloads, name)(), tokenizer_with(), {}
    if is_mixed:
        questions = split_questions(list(workloads.text()["text"]), file, random.Random(0))[1]
        settings = {"dedup": "near", "decontaminate": [Dataset.from_dict({"question": questions})]}
        halves = (data.shard(2, index, contiguous=True) for index in range(2))
        data = [{"path": half, "share": 0.5, "max_repeats": 1} for half in halves]
    arrowfeed.SFTTrainer  # noqa: B018
    with stopwatch() as watch:
        prepared(data, tokenizer, **settings)
    return watch.seconds


def write_rows(count: int, file: Path) -> None:
    """Each is eight lines of the documents, drawn at random. One row in ten is a near copy of another."""
    rng = np.random.default_rng(0)
    lines = pa.array(
        sorted({line for text in workloads.text()["text"] for line in text.splitlines() if len(line) > 60})
    )
    chosen = rng.integers(len(lines), size=(count, 8))
    chosen[9::10] = chosen[rng.integers(count, size=count // 10)]
    with pa.ipc.new_stream(str(file), pa.schema({"text": pa.string()})) as writer:
        for start in range(0, count, 10_000):
            columns = [lines.take(column) for column in chosen[start : start + 10_000].T]
            ends = pa.array(["Thanks." * (row % 10 == 9) for row in range(10_000)])
            writer.write_table(pa.table({"text": pa.compute.binary_join_element_wise(*columns, ends, "\n")}))


def scaled(file: Path, questions_file: str | None) -> list[Any]:
    questions = split_questions(list(workloads.text()["text"]), questions_file, random.Random(0))[1]
    data, tokenizer = Dataset.from_file(str(file)), tokenizer_with()
    arrowfeed.SFTTrainer  # noqa: B018
    levels, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            levels.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    entries = [{"path": data.shard(2, index, contiguous=True), "share": 0.5} for index in range(2)]
    with stopwatch() as clock:
        report = prepared(
            entries, tokenizer, dedup="near", decontaminate=[Dataset.from_dict({"question": questions})]
        ).report
    done.set()
    figures = [clock.seconds, 1e6 * clock.seconds / len(data), f"{(max(levels) - levels[0]) / 1e6:,.0f} MB"]
    return [f"{len(data):,}", f"{data.data.nbytes / 1e6:,.0f} MB", f"{report.dropped['duplicate']:,}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["quality", "speed", "scale"])
    parser.add_argument("--questions", help="a benchmark with the column `question`")
    args = parser.parse_args()
    if "quality" in args.names:
        print_table(["planted", "rows", "recall", "removed", "of those, wrongly"], cold(quality, args.questions))
    if "speed" in args.names:
        runs = [[cold(function) for function in (datasketch_seconds, dedup_seconds)] for _ in range(3)]
        (theirs, their_rows), (ours, our_rows) = map(statistics.median_low, zip(*runs, strict=True))
        print_table(
            ["datasketch", "removed", "arrowfeed", "removed", "speed-up"],
            [[theirs, their_rows, ours, our_rows, theirs / ours]],
        )
        rows = []
        for name in ("text", "chat"):
            runs = [
                [cold(whole_seconds, name, is_mixed, args.questions) for is_mixed in (False, True)] for _ in range(3)
            ]
            plain, mixed = map(statistics.median, zip(*runs, strict=True))
            rows.append([name, plain, mixed, mixed / plain])
        print_table(["workload", "plain", "mixed, deduplicated and decontaminated", "ratio"], rows)
    if "scale" in args.names:
        rows = []
        for count in (100_000, 300_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                write_rows(count, file := Path(folder, "text.arrow"))
                rows.append(cold(scaled, file, args.questions))
        print_table(["rows", "text", "duplicates", "seconds", "microseconds a row", "memory"], rows)


if __name__ == "__main__":
    main()
