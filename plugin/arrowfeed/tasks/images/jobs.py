"""SFT and DPO on data with images. A row has ids and labels as for text, and says where its images lie."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.job import Selection
from arrowfeed.engine.report import Report, review_outcome
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.images.expansion import Expander
from arrowfeed.io.dataset_rows import Bounds
from arrowfeed.rows.images import pieces_between
from arrowfeed.rows.lists import after_prefix
from arrowfeed.rows.packing import Pieces
from arrowfeed.schema.examples import Chats, Examples, TextPairs
from arrowfeed.schema.images import count_images
from arrowfeed.schema.in_loss import has_any_weight
from arrowfeed.tasks.images import encoding
from arrowfeed.tasks.images.encoding import STARTS, STOPS, ImageTokenizing, KeptImages
from arrowfeed.tasks.images.finding import FOUND
from arrowfeed.tasks.preference import DPOJob
from arrowfeed.tasks.sft import Lengths, SFTJob, trees_of
from arrowfeed.tasks.sft_labels import Labels, Loss, with_mask
from arrowfeed.tasks.token_spans import Palette
from arrowfeed.tokens.buffers import joined

IMAGE_TOO_LONG = "an image does not fit max_length"
IMAGES_TRAINED = "the images' own tokens are trained, as in TRL. assistant_only_loss=True trains only the answers"

_CHUNK_ROWS = 1000


class _WithImages:
    """What both jobs do alike."""

    shape: Any
    defaults: Any = encoding.NO_IMAGES
    keeps_columns = False

    def examples(self, chunk: pa.Table, notes: Notes) -> Any:
        examples = encoding.read_examples(self.shape, chunk, notes)
        if isinstance(side := getattr(examples, "chosen", examples), Chats):
            own = [side.conversations.tools]
            if side.prompt_lengths is None:
                own.append(side.conversations.template_kwargs)
            for column in filter(None, own):
                notes.mark("repaired", encoding.TOOLS_WRITTEN, np.flatnonzero(column.is_valid()))
        return examples

    def image_keys(self, chunk: pa.Table) -> np.ndarray:
        return encoding.keys_of(chunk)

    def chunks(self, shard: pa.Table) -> list[Bounds]:
        """By rows, since their bytes say little about their tokens."""
        return [(start, min(start + _CHUNK_ROWS, len(shard))) for start in range(0, max(len(shard), 1), _CHUNK_ROWS)]


class ImageSFTJob(_WithImages, SFTJob):
    def __init__(self, job: SFTJob, expander: Expander) -> None:
        if job.packing == "wrapped":
            raise ValueError('Wrapped packing would cut inside images. Set packing_strategy="bfd" or "bfd_split".')
        vars(self).update(vars(job), keeps_columns=False, aliases={}, labeller=copy.copy(job.labeller))
        self.labeller.tokenizing = self.tokenizing = ImageTokenizing(job.labeller.tokenizing, expander)

    def training_every_token(self) -> SFTJob:
        return self

    def _set_lengths(self, lengths: Lengths) -> None:
        super()._set_lengths(lengths)
        self.keeps_columns = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs, FOUND)

    def _tokens(self, chunk: pa.Table, examples: Examples, owners: np.ndarray | None, notes: Notes) -> Tokens:
        pictures, labeller = encoding.pictures_of(chunk, self.tokenizing.expander, notes), copy.copy(self.labeller)
        if owners is not None and isinstance(examples, Chats):  # Each piece is the start of its conversation.
            pictures = [
                pictures[row][:count] for row, count in zip(owners, count_images(examples.conversations), strict=True)
            ]
        labeller.tokenizing = tokenizing = self.tokenizing.of(pictures)
        with nullcontext(notes) if owners is None else notes.of_pieces(owners) as own:
            if isinstance(examples, TextPairs | Chats) and self._encodes_apart(examples):
                ids, trained, spans = _labelled_apart(examples, tokenizing, labeller.loss, own)
            else:
                ids, trained, spans = labeller.label(examples, own)
            columns = tokenizing.image_columns(ids, own, were_given=self.shape.kind == "tokenized")
            is_image = ids.values == tokenizing.expander.token
            learned = ids.with_values(is_image if trained is None else is_image & trained).count_nonzero()
            own.mark("noticed", IMAGES_TRAINED, np.flatnonzero(learned))
        if self.already_packed:
            columns["seq_lengths"] = Ragged.from_arrow(chunk["seq_lengths"].cast(pa.list_(pa.int32())))
        return with_mask(ids, trained) | spans | columns

    def _encodes_apart(self, examples: TextPairs | Chats) -> bool:
        if isinstance(examples, TextPairs):
            return True
        has_spans = self.labeller.loss.assistant_only or bool(has_any_weight(examples.conversations).any())
        return examples.prompt_lengths is not None and not has_spans

    def select(self, window: Window, notes: Notes) -> Selection:
        pieces, trained = self._pieces(window, notes)
        kept = KeptImages.within(window, pieces.rows, pieces.starts, pieces.stops)
        notes.count("totals", "images_cut", window.numbers(STARTS)[np.unique(pieces.rows)].sum() - kept.counts.sum())

        def gather(at: np.ndarray) -> pa.Table:
            table = kept.added_to(self._table(window, pieces.take(at)), at)
            if self.already_packed:
                return table.append_column("seq_lengths", window.lists("seq_lengths").take(pieces.rows[at]).to_arrow())
            return table

        trees = trees_of(window, pieces)  # For the report, which says what plain rows cost.
        trace = window.trace(pieces, window.numbers("input_ids"))
        return Selection(window.rows[pieces.rows], pieces.lengths, trained, gather, kept.amounts(), trees, trace)

    def review(self, report: Report) -> None:
        if self.max_images is None or not report.images_cut:
            return super().review(report)
        limits = f"{self.lengths.max_length} with max_images={self.max_images}"
        review_outcome(report, limits, 'Raise them, or set on_too_long to "drop" or "error"')

    def _limited(self, window: Window, notes: Notes) -> Pieces:
        pieces, lengths, limits = super()._limited(window, notes), window.numbers("input_ids"), self.lengths
        starts, stops = window.lists(STARTS), window.lists(STOPS)
        too_many = starts.lengths > (limits.max_images or starts.lengths)
        too_many &= np.isin(np.arange(len(lengths)), pieces.rows)
        cause = f"it has {starts.lengths[too_many][:1].sum()} images, and max_images is {limits.max_images}"
        pieces = pieces.take(self._within_policy(too_many, "max_images", cause, window, notes)[pieces.rows])
        is_cut = too_many | (starts.lengths > 0) & (lengths > (limits.max_length or lengths))
        mode = {None: limits.truncation_mode, "bfd": "keep_start", "bfd_split": "split"}[limits.packing]
        found = []
        for row in np.unique(pieces.rows[is_cut[pieces.rows]]).tolist():
            images = list(zip(starts[row].tolist(), stops[row].tolist(), strict=True))
            own = pieces_between(int(lengths[row]), images, limits.max_length, limits.max_images, mode)
            notes.dropped(IMAGE_TOO_LONG, not own)
            found += [(row, *bounds) for bounds in own]
        others = pieces.take(~is_cut[pieces.rows])
        both = np.hstack([[others.rows, others.starts, others.stops], np.array(found, np.int64).reshape(-1, 3).T])
        return Pieces(*both[:, np.argsort(both[0], kind="stable")])


def _labelled_apart(examples: TextPairs | Chats, tokenizing: ImageTokenizing, loss: Loss, notes: Notes) -> Labels:
    prompts, [answers] = tokenizing.ids_apart([examples], notes)
    ids, untrained = joined(prompts, answers), prompts.lengths * loss.completion_only
    if isinstance(examples, TextPairs):
        return Labels(ids, after_prefix(ids, untrained), {})
    texts, segments = tokenizing.renderer.render_whole(examples.conversations, Notes())
    palette, spans = Palette.of(segments, trains_rest=True)
    return Labels(ids, *palette.labels(ids.with_values(tokenizing.mask_where_known(texts, ids, spans)), untrained))


@dataclass(frozen=True)
class ImageDPOJob(_WithImages, DPOJob):
    tokenizing: ImageTokenizing

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*super().inputs, FOUND)

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        examples: Any = self.read_to_encode(chunk, notes)
        tokenizing = self.tokenizing.of(encoding.pictures_of(chunk, self.tokenizing.expander, notes))
        prompts, answers = tokenizing.ids_apart([examples.chosen, examples.rejected], notes)
        chosen, rejected = (joined(prompts, own) for own in answers)
        for ids in (chosen, rejected, prompts):  # Each rejects the rows that have other image tokens.
            columns = tokenizing.image_columns(ids, notes)
        notes.count("totals", "tokens_in", ((chosen.lengths + rejected.lengths) * notes.usable(len(chunk))).sum())
        return np.arange(len(chunk)), {"chosen": chosen, "rejected": rejected, "prompt": prompts.lengths, **columns}

    def select(self, window: Window, notes: Notes) -> Selection:
        selection = super().select(window, notes)
        examples = np.searchsorted(window.rows, selection.rows)
        kept = KeptImages(window, examples, np.zeros_like(examples), window.numbers(STARTS)[examples])
        # Both sides hold the prompt's tokens.
        return replace(
            selection, gather=lambda at: kept.added_to(selection.gather(at), at), images=kept.amounts() * [1, 2]
        )

    def _fitting(self, window: Window, notes: Notes) -> np.ndarray:
        kept, starts = super()._fitting(window, notes), window.lists(STARTS)
        if self.limit.max_length is None or self.limit.truncation_mode != "keep_end":
            return kept
        cut = np.maximum(window.numbers("chosen"), window.numbers("rejected")) - self.limit.max_length
        reached = starts.with_values(starts.values < np.repeat(cut, starts.lengths)).count_nonzero() > 0
        notes.dropped(IMAGE_TOO_LONG, (kept & reached).sum())
        return kept & ~reached
