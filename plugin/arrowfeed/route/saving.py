"""What `prepare_dataset` returns, and how that is written as a prepared folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from datasets import Dataset

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.engine.export import check_split_names, export
from arrowfeed.engine.report import Report
from arrowfeed.hosts.prepared import recorded_settings, shuffle_seed
from arrowfeed.hosts.prepared_labels import has_chats
from arrowfeed.hosts.prepared_tokens import describe_template, describe_tokenizer
from arrowfeed.images.files import portable
from arrowfeed.io.files import as_path
from arrowfeed.plain.writing import write_messages
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.route.kinds import KINDS
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer
from arrowfeed.training.eagle3.vocabulary import counts_in
from arrowfeed.training.mlm.dataset import StreamingMLMDataset, unmasked


@dataclass(frozen=True, kw_only=True)
class Prepared:
    kind: str
    dataset: Any
    eval_datasets: dict[str, Any]
    """By name. A single one is "eval"."""
    reports: dict[str, Report]
    """Under "train", and the name of each evaluation set."""
    collator: Callable[[list[Any]], dict[str, Any]]
    """Makes the batch that the trainer would get. A batch of prompts stays a list."""
    processing_class: Any
    args: Any = field(repr=False)
    """The settings, with their defaults."""
    labels: dict[str, list[dict[str, Any]]] = field(repr=False)
    """Under the names of `reports`, the settings with which each source was labelled."""
    plans: dict[str, SplitPlan | None] = field(repr=False)
    """Under the same names, the jobs and the choices that made the rows."""

    @property
    def report(self) -> Report:
        return self.reports["train"]

    @property
    def datasets(self) -> dict[str, Any]:
        return {"train": self.dataset, **self.eval_datasets}

    def save(self, path_or_url: Any) -> None:
        """Write a folder for arrowfeed's trainers, and for `datasets`. The set "eval" is its split "test"."""
        save(self, path_or_url, {"eval": "test"})

    def save_messages(self, path_or_url: Any, dialect: str = "trl") -> None:
        """Write the chosen and cleaned rows, untokenized, as JSON Lines for other tools."""
        if not KINDS[self.kind].is_trls:
            raise ValueError(f"Only the data of TRL's trainers can be written as messages, not that for {self.kind}.")
        write_messages(self, sets_of_splits(self, {"eval": "test"}), as_path(path_or_url), dialect)


def sets_of_splits(prepared: Prepared, split_names: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the sets that make up each split of a folder. The held-out rows of a mixture are also joined as "test"."""
    splits: dict[str, list[str]] = {}
    for name, data in prepared.datasets.items():
        if not isinstance(_stored(data), Dataset):
            raise ValueError(f"The {name} dataset is a stream, which is prepared only while it is read. Load it whole.")
        check_split_names([*splits, split := split_names.get(name, name)])
        splits[split] = [name]
    held_out = [alias for alias, source in prepared.report.sources.items() if source.held_out and alias in splits]
    if held_out and "test" not in splits:
        splits["test"] = [name for alias in held_out for name in splits[alias]]
    return splits


def _stored(data: Any) -> Any:
    """Return the rows to save. Those of MLM are saved unmasked, because each epoch draws new masks."""
    return unmasked(data) if isinstance(data, StreamingMLMDataset) else data


def _with_portable_images(table: pa.Table) -> pa.Table:
    """An image that is embedded in the source's files is copied, since those are not saved."""
    if IMAGE_REFS not in table.column_names:
        return table
    references = pa.array([list(map(portable, own)) for own in table[IMAGE_REFS].to_pylist()], table[IMAGE_REFS].type)
    return table.set_column(table.column_names.index(IMAGE_REFS), IMAGE_REFS, references)


def _with_shared_columns(sets: list[Dataset]) -> list[Dataset]:
    features = sets[0].features
    shared = [name for name in features if all(own.features.get(name) == features[name] for own in sets)]
    return [own.select_columns(shared) for own in sets] if sets[1:] else sets


def save(prepared: Prepared, destination: Any, split_names: Mapping[str, str]) -> None:
    splits: dict[str, list[Dataset]] = {}
    reports, labels = {}, {}
    saved: set[str] = set()
    for split, names in sets_of_splits(prepared, split_names).items():
        splits[split] = _with_shared_columns([_stored(prepared.datasets[name]) for name in names])
        labels[split] = [source for name in names for source in prepared.labels[name]]
        if saved.isdisjoint(names):  # The split that joins others has no report.
            reports[split] = prepared.reports[names[0]].to_dict()
        saved.update(names)
    tokenizer, executor = (
        open_tokenizer(tokenizer_of(prepared.processing_class)),
        Settings.of(prepared.args).open_executor(),
    )
    facts = {
        "kind": prepared.kind,
        **describe_tokenizer(tokenizer),
        **_rendering_of(prepared),
        "mixing": prepared.report.mixing,
        "settings": recorded_settings(prepared.args),
        "labels": labels,
        "shuffle_seed": shuffle_seed(prepared.args),
        "reports": reports,
    }
    if prepared.kind == "draft":  # So that its trainer need not read all rows before the first step.
        facts["token_counts"] = counts_in(prepared.dataset, len(tokenizer), executor)
    export(splits, as_path(destination), facts, executor, _with_portable_images)


def _rendering_of(prepared: Prepared) -> dict[str, Any]:
    """Return what the rows owe to the tokenizer besides its vocabulary."""
    if prepared.kind == "mlm":
        return {}
    facts = {"eos_token": tokenizer_of(prepared.processing_class).eos_token}
    renders_nothing = all(report.tokenizer and not report.template for report in prepared.reports.values())
    if renders_nothing and not any(map(has_chats, prepared.labels.values())):  # Chats may have been prepared before.
        return facts
    source = getattr(prepared.args, "chat_template_path", None)
    return facts | {"template": describe_template(prepared.processing_class), "chat_template_path": source}
