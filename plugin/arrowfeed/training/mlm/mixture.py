"""The dataset of a config's `dataset_type`, from texts that may be a mixture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Selection
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.engine.streams import head_of
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.hosts.prepared import check_prepared, taken_as_prepared
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.files import are_paths, is_path, is_url, listed
from arrowfeed.io.origins import first_file
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.prepare import Mixing
from arrowfeed.planning.sources import MixedSource, Mixture, unwrapped
from arrowfeed.schema.examples import Texts
from arrowfeed.schema.values import Reading, read_texts
from arrowfeed.settings.options import executor_for, loader_for, run_for
from arrowfeed.tasks.mlm.corpus import TableCorpus
from arrowfeed.tasks.mlm.rows import MLMJob, RowFormat
from arrowfeed.tasks.mlm.shards import Builder
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer, read_vocabulary
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.training.mlm.config import builder_of, dataset_settings
from arrowfeed.training.mlm.dataset import BuiltRows, StreamingMLMDataset

_TEXTS_AT_ONCE = 2000


def build_dataset(data: Any, tokenizer: Any, args: Any, name: str) -> Any:
    data, args = unwrapped(data, args, name)
    build, training = builder_of(args.dataset_type), name == "train"
    if (prepared := _prepared_rows(data, tokenizer, args, name)) is not None:
        return builder_of("streaming_mlm")(prepared, tokenizer, args, training)
    is_remote = args.dataset_type == "streaming_mlm" and run_for(args, name).executor.is_remote
    if is_remote and are_paths(data) and all(is_path(path) for path in listed(data)):
        data = loader_for(args)(data)
    if not (isinstance(data, Mixture) or (is_remote and isinstance(data, StoredDataset))):
        return build(data, tokenizer, args, training)
    settings, opened = dataset_settings(args, training), open_tokenizer(tokenizer)
    layout = RowFormat.choose(
        read_vocabulary(opened),
        settings["max_length"],
        settings["join_temp_data_context_window"],
        min_remainder=settings["join_temp_data_min_remainder_tokens"],
        packing=settings["packing"],
        split_long_texts=settings["split_long_texts"],
    )
    if not isinstance(data, Mixture):
        return build(_built_on_ray(data, Encoder(opened), layout, args, name), tokenizer, args, training)
    # Any other dataset takes texts, and tokenizes them itself.
    gives_rows = args.dataset_type == "streaming_mlm" and not data.is_streamed
    job = (_RowsJob if gives_rows else _TextsJob)(Encoder(opened), layout, _TEXTS_AT_ONCE)

    def open_part(source: MixedSource, args: Any) -> SourceJob:
        head, column, rows = head_of(source.dataset, name), args.dataset_text_field, source.dataset
        if column not in head.column_names:
            raise DataError(f"There is no column {column!r}, only {head.column_names}. Name one in dataset_text_field.")
        rows = DatasetRows(rows, [column]) if isinstance(rows, Dataset) else rows
        own = replace(
            job,
            shape=column,
            output=settings["dataset_text_field"],
            threads=(run := run_for(args, name)).executor.threads,
        )
        return SourceJob(source=source, job=own, run=run, inputs=rows, head=head)

    mixing = Mixing(data, open_part, args, name)
    if gives_rows:
        outcome = mixing.outcome()
        entries, report = list(outcome.entries), outcome.report
        report.row_capacity = layout.capacity
        return build(BuiltRows(_opened(entries, args), report, "a mixture", entries), tokenizer, args, training)
    texts, report = mixing.prepare()
    dataset = build(texts, tokenizer, args, training)
    if own_report := getattr(dataset, "report", None):
        vars(own_report).update(
            sources=report.sources, share_of=report.share_of, removed=report.removed, mixing=report.mixing
        )
    return dataset


def _prepared_rows(data: Any, tokenizer: Any, args: Any, name: str) -> BuiltRows | None:
    if not (record := record_of(data)) or (record.get("kind") != "mlm" and args.dataset_text_field in data.features):
        return None
    check_prepared(data, open_tokenizer(tokenizer), args, "mlm")
    for setting in ("max_length", "join_temp_data_context_window"):  # Rows are padded to the config's.
        if (saved := record.get("settings", {}).get(setting, getattr(args, setting))) != getattr(args, setting):
            raise ValueError(f"The {name} dataset was prepared with {setting}={saved}. Set that, or prepare it again.")
    rows, report = taken_as_prepared(data, args, "train")
    return BuiltRows(rows, report, "a prepared folder")


def _built_on_ray(texts: StoredDataset, encoder: Encoder, layout: RowFormat, args: Any, name: str) -> BuiltRows:
    """With the blocks of `StreamingMLMDataset`, so that the rows are the same."""
    settings, defaults = dataset_settings(args, name == "train"), signature(StreamingMLMDataset).parameters
    block = settings.get("batch_size", defaults["batch_size"].default)
    job = MLMJob(encoder, layout, settings.get("max_batch_in_memory") or min(block, _TEXTS_AT_ONCE))
    corpus = TableCorpus(texts, settings["dataset_text_field"], settings["on_bad_row"])
    most = settings.get("max_samples", args.max_samples) if name == "train" else None
    _, entries, report = Builder(corpus, job, run_for(args, name), shard_texts=block).build(most)
    return BuiltRows(_opened(entries, args), report, first_file(texts) or "Dataset", entries)


def _opened(entries: list[Entry], args: Any) -> Dataset | None:
    """None for shards that are on this machine."""
    return open_dataset(entries, executor=executor_for(args)) if is_url(entries[0].folder) else None


@dataclass
class _RowsJob(MLMJob):
    shape: str = "text"
    """The source's column."""
    output: str = "text"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.shape,)

    def token_settings(self) -> dict[str, Any]:
        return super().token_settings() | {"shape": self.shape}

    def examples(self, chunk: pa.Table, notes: Notes) -> Texts:
        return Texts(read_texts(Reading(chunk, notes), self.shape, required=False))

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        return super().tokenize(pa.table({"text": self.examples(chunk, notes).texts}), notes)

    def arrange(self, selection: Selection, notes: Notes) -> Iterator[pa.Table]:
        """Windows are built in any order, so joined rows end with each."""
        return MLMJob.arrange(replace(self, leftover=None, is_last=True), selection, notes)


@dataclass
class _TextsJob(_RowsJob):
    keeps_columns = True

    def select(self, window: Window, notes: Notes) -> Selection:
        selection = super().select(window, notes)

        def texts(at: np.ndarray) -> pa.Table:
            return pa.table({self.output: self.examples(window.source, Notes()).texts.take(selection.rows[at])})

        return replace(selection, gather=texts)

    def arrange(self, selection: Selection, notes: Notes) -> Iterator[pa.Table]:
        yield selection.gather(np.arange(len(selection.rows)))
