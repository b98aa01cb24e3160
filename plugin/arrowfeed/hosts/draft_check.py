"""The sample check for drafts.

Under the name of one of its templates, the reference is SpecForge's parser. Otherwise it is the tokenizer itself. Rows
go to either in their repaired form, and masks are compared wherever they do not differ on purpose.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.fitting import IN_PARTS, TEXT_ARGUMENTS
from arrowfeed.chat.markers import KEPT_AS_TEXT
from arrowfeed.chat.renderer import Renderer, has_marks
from arrowfeed.core.errors import DataError, printable
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import Row
from arrowfeed.engine.chain import prepare_sample
from arrowfeed.hosts.compat import RULES
from arrowfeed.hosts.sample_check import Mismatch, NothingToCompare, require_equal, sample_of, with_single_ends
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.parts import SourceJob
from arrowfeed.schema import repairs
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Texts
from arrowfeed.schema.in_loss import left_out_in_part
from arrowfeed.tasks.draft.delegation import SpecForgeParser
from arrowfeed.tasks.draft.specforge_rules import ANSWER_KEPT

_BEYOND_SPECFORGE = {KEPT_AS_TEXT, ANSWER_KEPT, IN_PARTS, TEXT_ARGUMENTS, repairs.REASONING_KEY}


def check_draft(part: SourceJob) -> str:
    """Return the report's line. Raise `Mismatch` if SpecForge's parser is to take over."""
    job: Any = part.job
    if job.shape.kind == "tokenized":
        return "skipped, because the rows are already tokenized"
    if job.is_named and job.template.delegated:
        return "skipped, because SpecForge's parser prepares every row"
    try:
        return _compare(*_comparable(part), job)
    except NothingToCompare as reason:
        return f"skipped, because {reason}"
    except Mismatch as mismatch:
        if job.is_named:
            raise
        raise DataError(
            f"arrowfeed and the tokenizer prepare a sample of the {part.run.name} dataset differently ({mismatch}), so "
            "nothing is trained. Upgrade arrowfeed, or set chat_template to a name of SpecForge's, whose parser can "
            "then prepare the chats."
        ) from None


def _comparable(part: SourceJob) -> tuple[pa.Table, list[Row]]:
    """Return a sample of rows for which the reference can give our ids, and our result for each."""
    job: Any = part.job
    is_empty = isinstance(part.inputs, DatasetRows) and len(part.inputs) == 0
    sample = part.head if is_empty else sample_of(part)

    def prepared(rows: pa.Table) -> list[Row] | None:
        ours, report, _ = prepare_sample(rows, job.uncut(), part.run)
        beyond = _BEYOND_SPECFORGE if job.is_named else {KEPT_AS_TEXT}
        return ours if len(ours) == len(rows) and beyond.isdisjoint(report.repaired) else None

    if len(sample) and (ours := prepared(sample)):
        return sample, ours
    alone = [prepared(sample.slice(row, 1)) for row in range(len(sample))]
    if not any(alone):
        raise NothingToCompare("every sampled row is bad, or differs on purpose")
    return sample.filter(list(map(bool, alone))), [rows[0] for rows in alone if rows]


def _compare(sample: pa.Table, ours: list[Row], job: Any) -> str:
    examples, tokenizer = job.fitted(sample, Notes()), job.tokenizer
    library = "SpecForge" if job.is_named else "the tokenizer"
    try:
        with _left_as_it_is(tokenizer):
            theirs = _by_specforge(examples, job) if job.is_named else _by_the_tokenizer(examples, job)
    except Exception as error:  # A chat template may raise anything.
        raise NothingToCompare(f"{library} fails on the sample: {printable(str(error)[:200])}") from error
    if job.shape.kind in ("text", "text_pairs") and not job.settings.is_preformatted:
        ours, theirs = with_single_ends(ours, tokenizer), with_single_ends(theirs, tokenizer)
    require_equal(ours, theirs, ["input_ids"])
    # Neither reference knows of answers that stay out of the loss.
    if "loss_mask" not in theirs[0] or (isinstance(examples, Chats) and left_out_in_part(examples.conversations).any()):
        return f"same ids as {library} on a sample of {len(ours)}"
    for own, other in zip(ours, theirs, strict=True):
        differs = np.array(own["loss_mask"], bool) != np.array(other["loss_mask"], bool)
        if job.is_named:
            differs &= ~_doubtful_in_specforge(other, tokenizer)
        if differs.any():
            raise Mismatch("the loss masks differ")
    return f"same ids and masks as {library} on a sample of {len(ours)}"


def _by_specforge(examples: Chats | Texts, job: Any) -> list[Row]:
    parser = SpecForgeParser(job.tokenizer, job.template, job.settings.train_only_last_turn)
    count = len(examples.texts if isinstance(examples, Texts) else examples.conversations)
    parsed = (parser.parse(examples, row) for row in range(count))
    return [{"input_ids": ids.tolist(), "loss_mask": mask} for ids, mask in parsed]


def _by_the_tokenizer(examples: Chats | Texts | TextPairs, job: Any) -> list[Row]:
    if isinstance(examples, Chats):
        renderer, conversations = Renderer(job.tokenizer), examples.conversations
        return [_chat(conversations, row, renderer, job) for row in range(len(conversations))]
    if isinstance(examples, Texts):
        texts = examples.texts.to_pylist()
    else:
        texts = list(map(str.__add__, examples.prompts.to_pylist(), examples.completions.to_pylist()))
    is_plain, eos = not job.settings.is_preformatted, job.tokenizer.eos_token
    texts = [text + eos if is_plain and not text.endswith(eos) else text for text in texts]
    return [{"input_ids": ids} for ids in job.tokenizer(texts, add_special_tokens=is_plain, verbose=False)["input_ids"]]


def _chat(conversations: Conversations, row: int, renderer: Renderer, job: Any) -> Row:
    options = {"tools": conversations.tools_of(row)} | conversations.template_kwargs_of(row)
    template = job.tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
    has_mask = has_marks(template) and not (job.settings.train_only_last_turn or RULES.masks_by_end_characters)
    encoded = job.tokenizer.apply_chat_template(
        renderer.spelled(conversations)[row], **options, return_dict=True, return_assistant_tokens_mask=has_mask
    )
    return {"input_ids": encoded["input_ids"]} | ({"loss_mask": encoded["assistant_masks"]} if has_mask else {})


def _doubtful_in_specforge(row: Row, tokenizer: Any) -> np.ndarray:
    """Return which tokens of SpecForge's row lie so near an edge of an answer that its mask may be wrong there.

    It counts the tokens of the text before an edge, which may be tokenized otherwise when it stands alone.
    """
    steps = np.diff(row["loss_mask"].astype(np.int8), prepend=0, append=0)
    places, starts, stops = np.arange(len(row["loss_mask"])), np.flatnonzero(steps > 0), np.flatnonzero(steps < 0)
    is_ordinary = ~np.isin(row["input_ids"], list(tokenizer.added_tokens_decoder))
    return np.isin(places, starts[:, None] + [-2, -1, 0, 1]) | (np.isin(places, stops[:, None] + [-1, 0]) & is_ordinary)


@contextmanager
def _left_as_it_is(tokenizer: Any) -> Iterator[None]:
    """Put back what a call sets on the tokenizer, since a copy of it would cost more than the whole check."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    pad_token, truncation, padding = tokenizer.pad_token, backend and backend.truncation, backend and backend.padding
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if pad_token is None:
            tokenizer.pad_token = None
        if truncation:
            backend.enable_truncation(**truncation)
        elif backend:
            backend.no_truncation()
        if padding:
            backend.enable_padding(**padding)
