"""The first look at a split's rows, and what it shows about the sources themselves."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.load import sent_to_the_cluster
from arrowfeed.engine.message_rows import as_chats
from arrowfeed.engine.streams import HEAD_ROWS
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import rows_by_file
from arrowfeed.planning.entries import unused_alias
from arrowfeed.planning.plan import naming_source
from arrowfeed.route.kinds import Kind
from arrowfeed.route.request import DataSplit
from arrowfeed.schema.columns.layouts import CHAT_EXTRAS
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.settings.options import IMPLY_ASSISTANT_ONLY, is_on
from arrowfeed.settings.resolved import Settings

_TURN_LOSSES = ("assistant_only_loss", *IMPLY_ASSISTANT_ONLY)


def examined(split: DataSplit, kind: Kind) -> DataSplit:
    """Return the split with one shape in each source, one chat in each row, and the rows where they are prepared."""
    settings = split.settings
    if not split.is_listed and record_of(split.sources[0].dataset):
        return split
    is_ours = settings.fast_prepare and not settings.unprepared
    if is_ours and settings.executor == "ray":
        executor = settings.open_executor()
        split = split.with_sources(
            [replace(own, dataset=sent_to_the_cluster(own.dataset, executor)) for own in split.sources]
        )
    has_shapes = is_ours and not kind.reads_files
    if split.fractions:  # They count chats, not messages.
        split = _in_fractions(_with_chats(split) if has_shapes else split, split.fractions)
    return _with_chats(_by_shape(split)) if has_shapes else split


def with_a_source_for_each_shape(split: DataSplit) -> DataSplit:
    """For an override, after which the rows may not know their files. No file is skipped, since it may mend them."""
    if split.fractions or not split.settings.fast_prepare or split.settings.unprepared:
        return split
    return split.with_sources(list(_by_shape(split.changed(on_bad_row="error")).sources))


def with_turn_losses_for_chats(split: DataSplit, kind: Kind) -> DataSplit:
    """Turn off the config's `assistant_only_loss`, and what implies it, for the sources of plain text.

    Without any chat the setting stays, and is refused as a mistake.
    """
    if len(split.sources) == 1 or not split.settings.assistant_only_loss or _TURN_LOSSES[0] not in kind.source_settings:
        return split
    sources, texts = list(split.sources), 0
    for at, source in enumerate(split.sources):
        without = dict.fromkeys(_TURN_LOSSES, False)
        host = kind.host_of(source, split.settings_of(source).changed(**without), split.processing_class, split.name)
        with naming_source(source.alias, len(sources)):
            is_text = not (host.obstacle() or host.holds_trees) and host.part().job.shape.kind.startswith("text")
        texts += is_text
        if is_text and not any(is_on(source.settings.get(name)) for name in _TURN_LOSSES):
            sources[at] = replace(source, settings={**source.settings, **without})
    return split if texts == len(sources) else split.with_sources(sources)


def _with_chats(split: DataSplit) -> DataSplit:
    """A source with one message in each row becomes one with a chat in each row."""
    sources = []
    for source in split.sources:
        own = split.settings_of(source)
        if own.formatting_func is None:
            with naming_source(source.alias, len(split.sources)):
                chats = as_chats(
                    source.dataset, own.open_executor(), own.columns, own.dataset_text_field, own.keep_columns or ()
                )
            source = replace(source, dataset=chats)
        sources.append(source)
    return split.with_sources(sources)


def _in_fractions(split: DataSplit, fractions: Sequence[float]) -> DataSplit:
    """Apply TRL's rule, which takes as many of each source's first rows as keep the fractions."""
    if split.is_streamed:
        raise ValueError("`fraction` counts rows, which a stream cannot. Use `share` instead.")
    pairs = list(zip(split.sources, fractions, strict=True))
    total = min(len(source.dataset) / fraction for source, fraction in pairs if fraction)
    counted = [(source, round(fraction * total)) for source, fraction in pairs]
    sources = [replace(source, dataset=source.dataset.select(range(rows))) for source, rows in counted if rows]
    return replace(split.with_sources(sources), fractions=None)


def _by_shape(split: DataSplit) -> DataSplit:
    """A source whose files have several shapes becomes a source for each."""
    taken, sources = {source.alias for source in split.sources}, []
    for source in split.sources:
        groups = _files_by_shape(source.dataset, split.settings_of(source))
        if not groups:
            sources.append(source)
            continue
        if source.share is not None:
            raise DataError(
                f"The source {source.alias!r} has files of different shapes, such as "
                f"{' and '.join(list(groups)[:2])}. Give each shape an entry and a share of its own."
            )
        taken.remove(source.alias)
        sources += [replace(source, alias=unused_alias(file, taken), dataset=rows) for file, rows in groups.items()]
    return split.with_sources(sources)


def _files_by_shape(dataset: Any, settings: Settings) -> dict[str, Dataset]:
    """Return the rows of each shape under the first file that has it, or nothing if all files have one shape."""
    files = rows_by_file(dataset) if isinstance(dataset, Dataset) else []
    if len(files) < 2 or settings.formatting_func:
        return {}
    reading = ShapeSettings(
        text_field=settings.dataset_text_field, columns=settings.columns, is_evaluation=True, suggests=False
    )
    rows = DatasetRows(dataset)

    def look_at(own: range) -> tuple[Any, list[str]]:
        table = rows.read(own.start, own.stop)
        filled = [name for name in table.column_names if table[name].null_count < len(table)]
        return _shape_of(table.select(filled)[:HEAD_ROWS], reading), filled

    groups: dict[Any, list[tuple[str, range, list[str]]]] = {}
    for (file, own), (shape, filled) in zip(files, rows.each(look_at, [own for _, own in files]), strict=True):
        groups.setdefault(shape, []).append((file, own, filled))
    shapeless = [shape for shape in groups if isinstance(shape, frozenset)]
    if settings.on_bad_row == "skip" and len(shapeless) < len(groups):
        for stray in (groups.pop(shape) for shape in shapeless):
            warn(
                f"No examples were found in {stray[0][0]}, so its rows are skipped. To train on them, make it a source "
                "of a mixture, with its own dataset_columns."
            )
            next(iter(groups.values())).extend((file, own, []) for file, own, _ in stray)
    return {
        group[0][0]: dataset.select(
            np.concatenate([np.arange(own.start, own.stop) for _, own, _ in group]), keep_in_memory=True
        ).select_columns(list(dict.fromkeys(name for _, _, filled in group for name in filled)))
        for group in groups.values()
        if len(groups) > 1
    }


def _shape_of(head: pa.Table, settings: ShapeSettings) -> Any:
    """Return a value that is equal for files that can be read in the same way."""
    for detect in (partial(detect_preferences, method="kto"), detect_shape):
        with suppress(DataError):
            shape: Any = detect(head, settings)
            names = frozenset(item for item in shape.names.items() if item[0] not in (*CHAT_EXTRAS, "input"))
            return names, getattr(shape, "sides", [shape])[0].kind
    return frozenset(head.column_names).intersection(PART_COLUMNS)
