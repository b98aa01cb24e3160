"""The sources of a mixture, each with its own settings, from the ways in which users give them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset, concatenate_datasets

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.engine.folders import open_prepared, record_of
from arrowfeed.engine.load import sent_to_the_cluster
from arrowfeed.engine.message_rows import as_chats
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.files import are_paths, listed
from arrowfeed.io.origins import first_file, rows_by_file
from arrowfeed.planning import entries
from arrowfeed.planning.host_split import HostOpenings, split_for_host
from arrowfeed.planning.parts import MixedSource
from arrowfeed.schema.columns.layouts import CHAT_EXTRAS
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.settings.options import (
    IMPLY_ASSISTANT_ONLY,
    MixOptions,
    column_mapping,
    executor_for,
    options_of,
    read_setting,
    with_settings,
)

_FIRST_ROWS = 16
_TURN_LOSSES = ("assistant_only_loss", *IMPLY_ASSISTANT_ONLY)
_NO_TURN_LOSS = dict.fromkeys(_TURN_LOSSES, False)


@dataclass
class Mixture:
    sources: list[MixedSource]
    held_out: dict[str, Any] = field(default_factory=dict)
    """By alias. Its preparation fills this in."""
    evaluation: Any = None
    """The evaluation set that it is trained beside, or a dict of them. `dedup` removes the rows that they have."""

    @classmethod
    def of(cls, given: Any, kind: str, args: Any, *, streaming: bool = False, where: str = "the mixture") -> "Mixture":
        """Loads a list of entries."""
        if not (isinstance(given, list | tuple) and given):
            raise ValueError(f"{where} must be a list, with a line such as `- path: data.jsonl` for each source.")
        known = (*entries.LOADING, *entries.MIXING, *entries.SETTINGS[kind])
        named = [entries.checked(each, known, f"entry {number} of {where}") for number, each in enumerate(given, 1)]
        shares, fractions = (entries.weights_of(named, key) for key in ("share", "fraction"))
        if shares and fractions:
            raise ValueError("A mixture takes either `share` or TRL's `fraction`, which counts rows. Keep one of them.")
        if (
            shares
            and abs(sum(each["share"] for each in named) - 1) > 0.011
            and max(each["share"] for each in named) < 1
        ):
            warn(f"The shares do not add up to 1, so they count as {[round(x, 3) for x in shares]}.")
        sources = []
        for number, (entry, alias) in enumerate(zip(named, list(entries.aliases_of(named)), strict=True)):
            settings = {name: entry[name] for name in entries.SETTINGS[kind] if entry.get(name) is not None}
            settings |= {"dataset_columns": entry["dataset_columns"]} if "dataset_columns" in entry else {}
            policy = settings.get("on_bad_row", read_setting(args, "on_bad_row", "error"))
            source = MixedSource(
                alias=alias,
                dataset=sent_to_the_cluster(
                    entries.load_entry(entry, policy, args, streaming=streaming), executor_for(args)
                ),
                share=shares and shares[number],  # type: ignore[arg-type]
                max_repeats=entry.get("max_repeats") or 1,
                settings=settings,
            )
            sources.append(source)
        if fractions:  # They count chats, not messages.
            sources = _in_fractions(sources if kind == "mlm" else cls(sources).with_chats(args).sources, fractions)
        return cls(sources) if kind == "mlm" else cls(sources).by_shape(args)

    @property
    def is_streamed(self) -> bool:
        return any(isinstance(source.dataset, IterableDataset) for source in self.sources)

    def by_shape(self, args: Any) -> "Mixture":
        """A source whose files have several shapes becomes a source for each."""
        taken, sources = {source.alias for source in self.sources}, []
        for source in self.sources:
            groups = _files_by_shape(source.dataset, self.args_of(source, args))
            if len(groups) > 1 and source.share is not None:
                raise DataError(
                    f"The source {source.alias!r} has files of different shapes, such as "
                    f"{' and '.join(list(groups)[:2])}. Give each shape an entry and a share of its own."
                )
            taken -= {source.alias} if len(groups) > 1 else set()
            own = [
                replace(source, alias=entries.unused_alias(file, taken), dataset=rows) for file, rows in groups.items()
            ]
            sources += own or [source]
        return Mixture(sources).with_chats(args)

    def with_chats(self, args: Any) -> "Mixture":
        """A source with one message in each row becomes one with a chat in each row."""
        sources = []
        for source in self.sources:
            own = self.args_of(source, args)
            mapping = column_mapping(read_setting(own, "dataset_columns", None))
            with self.naming(source):
                chats = as_chats(
                    source.dataset, executor_for(args), mapping, getattr(own, "dataset_text_field", "text")
                )
            sources.append(replace(source, dataset=chats))
        return Mixture(sources)

    def args_of(self, source: MixedSource, args: Any) -> Any:
        """The config with the source's settings. Its own `dataset_columns` is for the sources that have them."""
        settings = dict(source.settings)
        mapped = set((column_mapping(read_setting(args, "dataset_columns", None)) or {}).values())
        fitting = [each for each in self.sources if mapped <= set(each.dataset.column_names or mapped)]
        if fitting and not any(each is source for each in fitting):
            settings.setdefault("dataset_columns", None)
        if settings.get("assistant_only_loss") is False:
            settings = dict.fromkeys(IMPLY_ASSISTANT_ONLY, False) | settings
        return with_settings(args, settings)

    def alone(self, source: MixedSource, args: Any, dataset: Any = None) -> "Mixture":
        """One source, or some of its rows, to be read as it is here."""
        mapping = read_setting(self.args_of(source, args), "dataset_columns", None)
        settings = {**source.settings, "dataset_columns": mapping}
        own = source.dataset if dataset is None else dataset
        return Mixture([MixedSource(alias=source.alias, dataset=own, settings=settings)])

    @contextmanager
    def naming(self, source: MixedSource) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if len(self.sources) == 1:
                raise
            raise DataError(f"In the source {source.alias!r}: {error}") from None

    def needs(self, options: MixOptions) -> list[str]:
        """The settings for which it is not enough to join the sources, as TRL does."""
        own = {name: getattr(options, name) for name in ("total_tokens", "decontaminate")}
        own["dedup"] = options.dedup != "off"
        for source in self.sources:
            own |= dict.fromkeys([*source.settings, *["share"] * (source.share is not None)], True)
            own |= {"max_repeats": True} if source.max_repeats != 1 else {}
        return [name for name, is_set in own.items() if is_set]

    def joined(self, kind: str, args: Any, name: str, reason: str, formatting_func: Any = None) -> Any:
        """One dataset, as TRL would make it. `reason` says why arrowfeed does not prepare the sources."""
        options = mix_options(args, name)
        if needed := self.needs(options):
            raise ValueError(
                f"Only arrowfeed's own preparation applies {', '.join(needed)}, and it is not used here ({reason}). "
                "Leave such settings out."
            )
        datasets = [source.dataset for source in self.sources]
        dataset = concatenate_datasets(datasets) if datasets[1:] else datasets[0]
        if options.test_split_size is None:
            return dataset
        text_field = getattr(args, "dataset_text_field", "text")
        openings = HostOpenings(kind=kind, text_field=text_field, formatting_func=formatting_func)
        train, test = split_for_host(dataset, name, openings, options.test_split_size, seed_of(args))
        self.held_out = {"held_out": test}
        return train

    def keep_turn_losses_to_chats(self, args: Any, shape_kind: Callable[[MixedSource, Any], str]) -> None:
        """Turn off the config's `assistant_only_loss`, and what implies it, for the sources of plain text.

        `shape_kind` gives a source's under a config. Without any chat the setting stays, and is refused as a mistake.
        """
        if not self.sources[1:] or not any(read_setting(args, name, False) is True for name in _TURN_LOSSES):
            return
        without = [replace(each, settings={**each.settings, **_NO_TURN_LOSS}) for each in self.sources]
        kinds = []
        for source in without:
            with self.naming(source):
                kinds.append(shape_kind(source, Mixture(without).args_of(source, args)))
        if all(kind.startswith("text") for kind in kinds):
            return
        for at, source in enumerate(self.sources):
            if kinds[at].startswith("text") and not any(source.settings.get(name) for name in _TURN_LOSSES):
                self.sources[at] = without[at]


def as_mixture(data: Any, kind: str, args: Any, name: str, *, formats: bool = False) -> Any:
    """A Mixture if `data` has several sources or the config asks for what only one does, and otherwise `data`.

    `formats` says that a function of the user's reads the rows, which need have no shape then.
    """
    if data is None or isinstance(data, Mixture):
        return data
    options = mix_options(args, name)
    streams = getattr(args, "dataset_type", None) == "iterable_mlm" and name == "train" and not options.need_all_rows
    if kind == "mlm" and are_paths(data) and len(paths := listed(data)) == 1:  # Other kinds have loaded theirs.
        data = data if (prepared := open_prepared(paths[0], executor_for(args))) is None else prepared
    if (is_listed := is_entry_list(data, args)) or (options.change_rows and are_paths(data)):
        return Mixture.of(data if is_listed else [data], kind, args, streaming=streams)
    if options.change_rows and not isinstance(data, Dataset | IterableDataset):
        raise TypeError(
            f"The train dataset is a {type(data).__name__}, from which no rows can be held out or removed. Give a "
            "Dataset or a path, or leave out test_split_size, total_tokens, dedup and decontaminate."
        )
    if record := record_of(data):
        applied = record.get("mixing", {})
        if ignored := [name for name, value in options.asked().items() if applied.get(name) != value]:
            warn(
                f"The train dataset is a prepared folder, whose rows were not chosen with this {', '.join(ignored)}, "
                "and it is used as it is. Prepare the source data again."
            )
    if record or not isinstance(data, Dataset | IterableDataset):
        return data
    file = first_file(data) if isinstance(data, Dataset) else None
    if read_setting(args, "executor", None) == "ray" and read_setting(args, "fast_prepare", True):
        data = sent_to_the_cluster(data, executor_for(args))
    mixture = Mixture([MixedSource(alias=entries.unused_alias(file or "", set()), dataset=data)])
    if kind != "mlm" and not formats and read_setting(args, "fast_prepare", True):
        mixture = mixture.by_shape(args)
    return mixture if mixture.sources[1:] or options.change_rows else mixture.sources[0].dataset


def unwrapped(data: Any, args: Any, name: str) -> tuple[Any, Any]:
    """A mixture that only takes all of one source is that source's dataset, with its settings in the config."""
    if not isinstance(data, Mixture) or data.sources[1:] or mix_options(args, name).change_rows:
        return data, args
    [source] = data.sources
    return (source.dataset, data.args_of(source, args)) if source.max_repeats == 1 else (data, args)


def evaluated_beside(train: Any, evaluation: Any) -> Any:
    """Return the training data. Call it before that is prepared, so that `dedup` knows the evaluation sets."""
    if isinstance(train, Mixture) and evaluation is not None:
        train.evaluation = evaluation
    return train


def with_held_out(train: Any, given: Any) -> Any:
    """What a trainer evaluates on: the sets that it was given, if any, and the rows that were held out of `train`."""
    if not (held_out := train.held_out if isinstance(train, Mixture) else {}):
        return given
    if given is None:
        return dict(held_out) if len(held_out) > 1 else next(iter(held_out.values()))
    named = given if isinstance(given, Mapping) else {"test": given}
    if both := named.keys() & held_out.keys():
        raise ValueError(f"{min(both)!r} names both a source and an evaluation set. Rename one of them.")
    return {**held_out, **named}


def is_entry_list(data: Any, args: Any) -> bool:
    """Trainers also take lists of rows."""
    if not isinstance(data, list | tuple) or read_setting(args, "skip_prepare_dataset", False):
        return False
    first = next((item for item in data if not isinstance(item, str)), None)
    if isinstance(first, dict):
        is_row = not first.keys().isdisjoint((*PART_COLUMNS, getattr(args, "dataset_text_field", "text")))
        return not is_row and not first.keys().isdisjoint(("path", *entries.MIXING))
    return isinstance(first, Dataset | IterableDataset)


def mix_options(args: Any, name: str) -> MixOptions:
    """They are for the training set."""
    return options_of(args, MixOptions) if name == "train" else MixOptions()


def seed_of(args: Any) -> int:
    return getattr(args, "seed", 42) if getattr(args, "data_seed", None) is None else args.data_seed


def _in_fractions(sources: Sequence[MixedSource], fractions: Sequence[float]) -> list[MixedSource]:
    """TRL's rule: the first rows of each, as many as keep the fractions."""
    if not all(isinstance(source.dataset, Dataset) for source in sources):
        raise ValueError("`fraction` counts rows, which a stream cannot. Use `share` instead.")
    pairs = list(zip(sources, fractions, strict=True))
    total = min(len(source.dataset) / fraction for source, fraction in pairs if fraction)
    counted = [(source, round(fraction * total)) for source, fraction in pairs]
    return [replace(source, dataset=source.dataset.select(range(rows))) for source, rows in counted if rows]


def _files_by_shape(dataset: Any, args: Any) -> dict[str, Dataset]:
    """The rows of each shape, under the first file that has it. Empty unless there are several."""
    files = rows_by_file(dataset) if isinstance(dataset, Dataset) else []
    if len(files) < 2 or read_setting(args, "formatting_func", None):
        return {}
    settings = ShapeSettings(
        text_field=getattr(args, "dataset_text_field", "text"),
        columns=column_mapping(read_setting(args, "dataset_columns", None)),
        is_evaluation=True,
    )
    rows = DatasetRows(dataset)

    def look_at(own: range) -> tuple[Any, list[str]]:
        table = rows.read(own.start, own.stop)
        filled = [name for name in table.column_names if table[name].null_count < len(table)]
        return _shape_of(table.select(filled)[:_FIRST_ROWS], settings), filled

    groups: dict[Any, list[tuple[str, range, list[str]]]] = {}
    for (file, own), (shape, filled) in zip(files, rows.each(look_at, [own for _, own in files]), strict=True):
        groups.setdefault(shape, []).append((file, own, filled))
    shapeless = [shape for shape in groups if isinstance(shape, frozenset)]
    if read_setting(args, "on_bad_row", "error") == "skip" and len(shapeless) < len(groups):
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
    """Equal for files that one reading suits."""
    for detect in (partial(detect_preferences, method="kto"), detect_shape):
        with suppress(DataError):
            shape: Any = detect(head, settings)
            names = frozenset(item for item in shape.names.items() if item[0] not in (*CHAT_EXTRAS, "input"))
            return names, getattr(shape, "sides", [shape])[0].kind
    return frozenset(head.column_names).intersection(PART_COLUMNS)
