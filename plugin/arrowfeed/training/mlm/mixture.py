"""The dataset of a config's `dataset_type`, from texts that may be a mixture."""

from dataclasses import replace
from typing import Any

from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.prepared import check_prepared, taken_as_prepared
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.files import are_paths, is_path, listed
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.prepare import Mixing
from arrowfeed.planning.sources import MixedSource, Mixture, unwrapped
from arrowfeed.settings.options import loader_for, run_for
from arrowfeed.tasks.mlm.mixing import MixedTextJob
from arrowfeed.tasks.mlm.rows import RowFormat
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer, read_vocabulary
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.training.mlm.config import builder_of, dataset_settings
from arrowfeed.training.mlm.dataset import BuiltRows

_TEXTS_AT_ONCE = 2000


def build_dataset(data: Any, tokenizer: Any, args: Any, name: str) -> Any:
    data, args = unwrapped(data, args, name)
    build, training = builder_of(args.dataset_type), name == "train"
    if (prepared := _prepared_rows(data, tokenizer, args, name)) is not None:
        return builder_of("streaming_mlm")(prepared, tokenizer, args, training)
    is_remote = args.dataset_type == "streaming_mlm" and run_for(args, name).executor.is_remote
    if is_remote and are_paths(data) and all(is_path(path) for path in listed(data)):
        data = loader_for(args)(data)
    if not isinstance(data, Mixture):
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
    # Any other dataset takes texts, and tokenizes them itself.
    gives_rows = args.dataset_type == "streaming_mlm" and not data.is_streamed
    output = None if gives_rows else settings["dataset_text_field"]
    job = MixedTextJob(Encoder(opened), layout, _TEXTS_AT_ONCE, output=output)

    def open_part(source: MixedSource, args: Any) -> SourceJob:
        head, column, rows = head_of(source.dataset, name), args.dataset_text_field, source.dataset
        if column not in head.column_names:
            raise DataError(f"There is no column {column!r}, only {head.column_names}. Name one in dataset_text_field.")
        rows = DatasetRows(rows, [column]) if isinstance(rows, Dataset) else rows
        run = run_for(args, name)
        own = replace(job, shape=column, threads=run.executor.threads)
        return SourceJob(source=source, job=own, run=run, inputs=rows, head=head)

    mixing = Mixing(data, open_part, args, name)
    if gives_rows:
        outcome = mixing.outcome()
        outcome.report.row_capacity = layout.capacity
        built = BuiltRows(outcome.dataset, outcome.report, "a mixture", outcome.entries)
        return build(built, tokenizer, args, training)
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
