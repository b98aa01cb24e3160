"""What is to be prepared. Every dataset is a split with one source or more, each under its own settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset, IterableDataset

from arrowfeed.engine.report import Report
from arrowfeed.planning.parts import MixedSource
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.route.kinds import Kind
from arrowfeed.settings.options import column_mapping, entry_settings
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.images.detection import holds_images


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """Loaded sources."""

    sources: tuple[MixedSource, ...]
    fractions: tuple[float, ...] | None = None
    """TRL's shares, which count rows, until they have been applied."""
    is_listed: bool = True
    """Whether the user has named the sources, and has not just given a dataset."""

    @property
    def is_streamed(self) -> bool:
        return any(isinstance(source.dataset, IterableDataset) for source in self.sources)


@dataclass(frozen=True, kw_only=True)
class DataSplit(Mixture):
    """The training set or an evaluation set."""

    name: str
    settings: Settings
    processing_class: Any = None
    """It is known only when the split is prepared, and an override may give each split another."""

    @property
    def is_plain(self) -> bool:
        """Whether this is just a dataset, as TRL itself could be given it."""
        return self.takes_one_source_whole and not self.is_listed

    @property
    def takes_one_source_whole(self) -> bool:
        return len(self.sources) == 1 and self.sources[0].is_as_given and not self.settings.change_rows

    def settings_of(self, source: MixedSource) -> Settings:
        """Return the source's settings. The config's `dataset_columns` is for the sources that have those columns."""
        own = entry_settings(source.settings, self.settings.config)
        if mapping := self.settings.columns:
            # Sources of any layout may have a weight.
            parts, weight = (
                {key: name for key, name in mapping.items() if (key == "weight") is flag} for flag in (False, True)
            )
            if (applied := self._fitting(parts, source) | self._fitting(weight, source)) != mapping:
                own.setdefault("dataset_columns", applied or None)
            layout = column_mapping(source.settings.get("dataset_columns"))
            if layout and weight and _may_have(source.dataset, set(weight.values())):
                own["dataset_columns"] = weight | layout
        return self.settings.changed(**own) if own else self.settings

    def _fitting(self, mapping: dict[str, str], source: MixedSource) -> dict[str, str]:
        """Return the mapping if the source has its columns. If no source has them, each is to say so."""
        fitting = [each for each in self.sources if mapping and _may_have(each.dataset, set(mapping.values()))]
        return mapping if not fitting or any(each is source for each in fitting) else {}

    def alone(self, source: MixedSource) -> Mixture:
        """Return one source with the settings under which it is read here."""
        settings = dict(source.settings)
        if (columns := self.settings_of(source).columns) != self.settings.columns:
            settings["dataset_columns"] = columns
        return Mixture(sources=(MixedSource(alias=source.alias, dataset=source.dataset, settings=settings),))

    def held_out(self, number: int, rows: Dataset) -> "DataSplit":
        """Return the evaluation set for rows that are held out of one source."""
        source = replace(self.alone(self.sources[number]).sources[0], dataset=rows, is_held_out=True)
        return replace(
            self, name=source.alias, sources=(source,), is_listed=True, settings=self.settings.without_mixing()
        )

    def with_sources(self, sources: list[MixedSource]) -> "DataSplit":
        return replace(self, sources=tuple(sources))

    def changed(self, **settings: Any) -> "DataSplit":
        return replace(self, settings=self.settings.changed(**settings))


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: Kind
    settings: Settings
    train: DataSplit | None
    evaluation: Mapping[str | None, DataSplit]
    """By the keys that the trainer gives its sets. A single set has the key None."""

    @property
    def splits(self) -> list[DataSplit]:
        return [split for split in (self.train, *self.evaluation.values()) if split is not None]

    def holds_images(self) -> bool:
        return any(
            holds_images(each.dataset, split.settings_of(each)) for split in self.splits for each in split.sources
        )

    def changed(self, **settings: Any) -> "Request":
        return replace(
            self,
            settings=self.settings.changed(**settings),
            train=self.train and self.train.changed(**settings),
            evaluation={key: split.changed(**settings) for key, split in self.evaluation.items()},
        )


@dataclass(frozen=True, kw_only=True)
class SplitResult:
    """One split, prepared."""

    name: str
    dataset: Any
    report: Report
    held_out: dict[str, DataSplit]
    """The raw rows that were held out of it, by the alias of their source."""
    labels: list[dict[str, Any]]
    """For a prepared folder, the settings with which each source was labelled."""
    completion_only: bool | None
    """Whether it has only completions trained, if that holds for the evaluation sets too."""
    locate: Callable[[int], str] | None = None
    """Under `max_batch_tokens`, it gives the file and line of a prompt."""
    plan: SplitPlan | None = None
    """The jobs and the choices that made the rows, if a driver has."""


def _may_have(dataset: Any, columns: set[str]) -> bool:
    """A stream may not know its columns."""
    return columns <= set(getattr(dataset, "column_names", None) or columns)
