"""The host of masked language modelling. It gives the dataset of the config's `dataset_type`."""

from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch.utils.data import Subset

from arrowfeed.core.errors import DataError
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.report import UNREADABLE, Report
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.prepared import check_prepared, taken_as_prepared
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.files import are_paths, is_path, listed
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.tasks.mlm.mixing import MixedTextJob
from arrowfeed.tasks.mlm.rows import RowFormat
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer, read_vocabulary
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.training.mlm.config import builder_of, dataset_settings
from arrowfeed.training.mlm.dataset import BuiltRows, StreamingMLMDataset
from arrowfeed.training.mlm.stream import IterableMLMDataset

_TEXTS_AT_ONCE = 2000


class MLMHost(Host):
    kind = "mlm"

    def check_folder(self, *, is_mixed: bool) -> None:
        """A folder of another kind may have kept its texts, which are then read. `ready` checks one of rows."""

    def ready(self) -> Outcome:
        """The dataset reads a single source itself, and only as far as it needs."""
        data = self.dataset
        if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, IterableDataset):
            report = Report(name=self.name, path="host", reason="a torch dataset is used as it is")
            return self._outcome(data, report)
        if self.processing_class is None:
            raise ValueError("Texts need a tokenizer. Pass one as processing_class.")
        record = record_of(data)
        if record and (record.get("kind") == "mlm" or self.settings.dataset_text_field not in data.features):
            return self._built(self._prepared_rows(record), "streaming_mlm")
        is_remote = self.settings.executor == "ray" and self.settings.config.dataset_type == "streaming_mlm"
        if is_remote and are_paths(data) and all(is_path(path) for path in listed(data)):
            data = self.settings.loader()(data)
        return self._built(data)

    def _prepared_rows(self, record: dict[str, Any]) -> BuiltRows:
        config = self.settings.config
        check_prepared(self.dataset, open_tokenizer(self.processing_class), config, "mlm")
        for setting in ("max_length", "join_temp_data_context_window"):  # Rows are padded to the config's.
            own = getattr(config, setting)
            if (saved := record.get("settings", {}).get(setting, own)) != own:
                raise ValueError(
                    f"The {self.name} dataset was prepared with {setting}={saved}. Set that, or prepare it again."
                )
        rows, report = taken_as_prepared(self.dataset, config, "train")
        return BuiltRows(rows, report, "a prepared folder")

    def part(self) -> SourceJob:
        column, names = self.settings.dataset_text_field, self.head.column_names
        if column not in names:
            raise DataError(f"There is no column {column!r}, only {names}. Name one in dataset_text_field.")
        settings, opened = dataset_settings(self.settings.config, self._trains), open_tokenizer(self.processing_class)
        layout = RowFormat.choose(
            read_vocabulary(opened),
            settings["max_length"],
            settings["join_temp_data_context_window"],
            min_remainder=settings["join_temp_data_min_remainder_tokens"],
            packing=settings["packing"],
            split_long_texts=settings["split_long_texts"],
        )
        # Any other dataset takes texts, and tokenizes them itself.
        gives_rows = self.settings.config.dataset_type == "streaming_mlm" and isinstance(self.dataset, Dataset)
        run, output = self.settings.run(self.name), None if gives_rows else "text"
        job = MixedTextJob(
            Encoder(opened), layout, _TEXTS_AT_ONCE, shape=column, output=output, threads=run.executor.threads
        )
        inputs = DatasetRows(self.dataset, [column]) if isinstance(self.dataset, Dataset) else self.dataset
        return SourceJob(source=self.source, job=job, run=run, inputs=inputs, head=self.head)

    def finish(self, outcome: Outcome, plan: SplitPlan) -> Outcome:
        job: Any = plan.parts[0].job
        mixed = outcome.report
        if job.output is None:
            mixed.row_capacity = job.layout.capacity
            built = self._built(BuiltRows(outcome.dataset, mixed, "a mixture", outcome.entries))
        else:
            built = self._built(outcome.dataset, column=job.output)
            own = built.report
            own.sources, own.share_of, own.removed, own.mixing = (
                mixed.sources,
                mixed.share_of,
                mixed.removed,
                mixed.mixing,
            )
        return replace(built, held_out=outcome.held_out)

    def _built(self, data: Any, dataset_type: str | None = None, column: str | None = None) -> Outcome:
        config = (self.settings if column is None else self.settings.changed(dataset_text_field=column)).config
        dataset = builder_of(dataset_type or config.dataset_type)(data, self.processing_class, config, self._trains)
        return self._outcome(dataset, Report(name=self.name))

    def _outcome(self, dataset: Any, otherwise: Report) -> Outcome:
        """A dataset of the user's may have no report."""
        if not self._trains and isinstance(dataset, IterableMLMDataset):
            raise ValueError("Evaluation needs fixed rows. Pass the texts, or a StreamingMLMDataset with max_samples.")
        report = getattr(dataset, "report", None) or otherwise
        if self.source.is_held_out:  # The lines that its source lost have been counted for the training set.
            report.skipped.clear()
            report.dropped.pop(UNREADABLE, None)
        return Outcome(dataset=dataset if self._trains else _with_fixed_masks(dataset), report=report)

    @property
    def _trains(self) -> bool:
        return self.name == "train"


def _with_fixed_masks(data: Any) -> Any:
    if isinstance(data, Subset):
        return Subset(_with_fixed_masks(data.dataset), data.indices)
    return data.with_fixed_masks() if isinstance(data, StreamingMLMDataset) else data
