"""`train_tokenizer`: BPE, BNE, Boundless BPE and SuperBPE as settings of one engine.

All four follow one rule. A text is a group of words, a word a group of units, and a unit a group of bytes. A group with
one member left is that member. A candidate is a run of adjacent tokens in one group, so a unit or a word must be one
token before it joins its neighbours. Each step merges the candidate with the highest (length - 1) * count, from left
to right. Overlapping runs all count, and a tie goes to the candidate that was met first.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral

import pyarrow as pa
from tqdm.auto import tqdm

from arrowfeed.core.errors import DataError, warn
from arrowfeed.vocab.corpus import WordCounts
from arrowfeed.vocab.engine import Merger
from arrowfeed.vocab.jit import require_numba
from arrowfeed.vocab.layout import lay_out
from arrowfeed.vocab.o200k import O200K
from arrowfeed.vocab.specials import Specials
from arrowfeed.vocab.splitting import SplitText, Splitting
from arrowfeed.vocab.texts import TextSource, byte_count, check_not_file_names, text_batches
from arrowfeed.vocab.tokenizer import TrainedTokenizer, same_rule
from arrowfeed.vocab.vocabulary import Vocabulary

ALGORITHMS = ("bpe", "bne", "boundless", "superbpe")
DEFAULT_N = 4

Start = TrainedTokenizer | str | os.PathLike[str] | Sequence[Sequence[bytes]] | None


def train_tokenizer(
    texts: TextSource,
    algorithm: str = "bpe",
    *,
    num_merges: int | None = None,
    vocab_size: int | None = None,
    n: int = DEFAULT_N,
    disconnected_merges: int | None = None,
    named_tokens: Mapping[str, str] | None = None,
    special_tokens: Sequence[str] | None = None,
    pre_tokenizer: str | SplitText | None = None,
    unit: str | SplitText | None = None,
    start_from: Start = None,
    text_field: str = "text",
    on_bad_row: str = "error",
    progress: bool | None = None,
) -> TrainedTokenizer:
    """Learn a byte-level tokenizer. The same texts in the same order always give the same merges.

    Args:
        texts: Strings, a Dataset, a data frame or a stream of rows, Arrow data, a path, or a list of `Path` objects.
        algorithm: "bpe" merges pairs within words, "bne" up to `n` tokens at once, "boundless" also pairs of whole
            words, and "superbpe" those too after its first `disconnected_merges` merges (by default, half).
        num_merges: How many merges to end with. Give this or `vocab_size`.
        vocab_size: How many ids to end with, counting the special tokens and the 256 bytes.
        named_tokens: Special tokens by role, such as `{"pad_token": "[PAD]"}`, in place of the default four.
        special_tokens: Further special tokens.
        pre_tokenizer: A pattern or a function that cuts a text into words. The default is the O200k pattern.
        unit: What must become one token before it joins its neighbours: "graphemes" (the default), "characters",
            "bytes", or the pieces that a function cuts a word into.
        start_from: A trained tokenizer, its folder or a list of merges, to continue from.
        text_field: The column that holds the text.
        on_bad_row: "error" stops at a row that holds no text, and "skip" leaves it out with a warning.
        progress: Whether to show progress bars. By default, only on a terminal.
    """
    require_numba()
    _check_settings(algorithm, num_merges, vocab_size, n, disconnected_merges)
    check_not_file_names(texts)
    start = _starting_point(start_from, pre_tokenizer, unit)
    vocabulary, splitting = Vocabulary(start.merges), start._splitting
    specials = Specials(
        start._specials.named if named_tokens is None else named_tokens,
        start._specials.extra if special_tokens is None else special_tokens,
    )
    specials.check_not_among(vocabulary.ids)
    missing = _countdown(vocabulary, specials, num_merges, vocab_size)
    longest_run = n if algorithm == "bne" else 2
    if disconnected_merges is None:
        disconnected_merges = (len(vocabulary.merges) + missing()) // 2
    connected_from = {"boundless": 0, "superbpe": disconnected_merges}.get(algorithm)
    if isinstance(start_from, (TrainedTokenizer, str, os.PathLike)):  # a bare list does not say how it was learned
        connected_from = _continued_connection(start, algorithm, connected_from)
    if (longest := vocabulary.longest_merge) > longest_run:
        raise ValueError(f'start_from has merges of {longest} tokens. Continue with "bne" and n={longest} or more.')

    hidden = None if progress is None else not progress
    batches = _stretches(text_batches(texts, text_field, on_bad_row), specials, hidden)
    corpus = WordCounts.from_batches(batches, splitting, keep_documents=connected_from is not None)
    if not len(corpus.words):
        raise DataError("There is no text to train on: there are no rows, or all are empty.")
    layout = lay_out(corpus, splitting)
    del corpus  # the engine needs its memory
    engine = Merger(layout, longest_run, connected_from)
    engine.replay(vocabulary.merge_ids(), vocabulary.results)
    _learn(engine, vocabulary, missing, hidden)
    if missing():
        _warn_stopped_early(len(vocabulary.merges), missing(), connected_from)
    return TrainedTokenizer(vocabulary, splitting, specials, connected_from)


def _check_settings(
    algorithm: str, num_merges: int | None, vocab_size: int | None, n: int, disconnected_merges: int | None
) -> None:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}.")
    if (num_merges is None) == (vocab_size is None):
        raise ValueError("Give either num_merges or vocab_size, and not both.")
    counts = {"num_merges": num_merges, "vocab_size": vocab_size, "n": n, "disconnected_merges": disconnected_merges}
    for name, value in counts.items():
        least = 2 if name == "n" else 0
        if (value is not None or name == "n") and not (isinstance(value, Integral) and value >= least):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if n != DEFAULT_N and algorithm != "bne":
        warn(f'n is ignored: it applies to "bne", not "{algorithm}".')
    if disconnected_merges is not None and algorithm != "superbpe":
        warn(f'disconnected_merges is ignored: it applies to "superbpe", not "{algorithm}".')


def _starting_point(
    start: Start, pre_tokenizer: str | SplitText | None, unit: str | SplitText | None
) -> TrainedTokenizer:
    if isinstance(start, (str, os.PathLike)):
        return TrainedTokenizer.from_pretrained(start, pre_tokenizer=pre_tokenizer, unit=unit)
    if isinstance(start, TrainedTokenizer):
        same_rule("pre_tokenizer", start._splitting.pre_tokenizer, pre_tokenizer)
        same_rule("unit", start._splitting.unit, unit)
        return start
    splitting = Splitting(O200K if pre_tokenizer is None else pre_tokenizer, "graphemes" if unit is None else unit)
    return TrainedTokenizer(Vocabulary(start or ()), splitting, Specials(), None)


def _continued_connection(start: TrainedTokenizer, algorithm: str, wanted: int | None) -> int | None:
    """The first step that may cross words, such that the existing merges go on applying as they did."""
    if start._connected_from is None:
        return None if wanted is None else max(wanted, len(start.merges))
    if wanted is None:
        raise ValueError(f'start_from merges across words, and "{algorithm}" cannot. Use "boundless" or "superbpe".')
    return start._connected_from


def _countdown(
    vocabulary: Vocabulary, specials: Specials, num_merges: int | None, vocab_size: int | None
) -> Callable[[], int]:
    """A function for how far the vocabulary is from the goal, as it grows."""
    name, goal = ("num_merges", num_merges) if vocab_size is None else ("vocab_size", vocab_size)
    growing, fixed = (vocabulary.merges, 0) if vocab_size is None else (vocabulary.tokens, len(specials.tokens))
    assert goal is not None
    if goal < fixed + len(growing):
        raise ValueError(
            f"{name} is {goal}, but counts the {fixed + len(growing)} that training starts with. Raise it."
        )
    return lambda: goal - fixed - len(growing)


def _stretches(
    batches: Iterable[pa.LargeStringArray], specials: Specials, hidden: bool | None
) -> Iterator[pa.LargeStringArray]:
    with tqdm(desc="Reading", unit="B", unit_scale=True, disable=hidden) as bar:
        for batch in batches:
            yield specials.cut(batch)[0]
            bar.update(byte_count(batch))


def _learn(engine: Merger, vocabulary: Vocabulary, missing: Callable[[], int], hidden: bool | None) -> None:
    with tqdm(desc="Merging", total=missing(), unit=" merges", disable=hidden) as bar:
        while (before := missing()) and engine.learn(vocabulary):
            bar.update(before - missing())


def _warn_stopped_early(merges: int, missing: int, connected_from: int | None) -> None:
    unconnected = connected_from is not None and merges < connected_from
    advice = f"Set disconnected_merges to {merges} or less to go on across words." if unconnected else "Give more text."
    warn(f"Nothing was left to merge after {merges} merges, {missing} short of the goal. {advice}")
