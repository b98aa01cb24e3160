"""The routes, the files that they read, and what the references make of the same exchanges."""

import copy
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import trl
from datasets import Dataset, IterableDataset

from tests.matrix.data import BAD_ROW, CHATS, EVALUATION, TABLE, TEST_QUESTION, write_lines
from tests.matrix.kinds import KINDS, QUIET

HELD_OUT_SHARE = 0.25
TABLE_REPEATS = 2


@dataclass(frozen=True)
class Route:
    is_streamed: bool = False
    is_mixed: bool = False
    dedup: bool = False
    evaluates: bool = False
    """Whether it is given an evaluation set of its own."""


ROUTES = {
    "stored": Route(evaluates=True),
    "stream": Route(is_streamed=True),
    "mixture": Route(is_mixed=True, dedup=True, evaluates=True),
    "streamed mixture": Route(is_mixed=True, is_streamed=True),
    "stream with dedup": Route(is_streamed=True, dedup=True),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a user asks for, in a form that each way in can be given."""

    kind: object
    model: str
    data: str | list[dict]
    """A path, or the entries of a mixture."""
    evaluation: str | None = None
    is_streamed: bool = False
    settings: dict = field(default_factory=dict)
    """Those that arrowfeed adds to the kind's."""

    def python_data(self):
        """In Python, a stream is an object and not a flag."""
        if isinstance(self.data, str):
            return _stream_of(self.data) if self.is_streamed else self.data
        entries = copy.deepcopy(self.data)
        return [entry | {"path": _stream_of(entry["path"])} for entry in entries] if self.is_streamed else entries


def _readable_rows(path):
    yield from (json.loads(line) for line in Path(path).read_text().splitlines() if line.endswith("}"))


def _stream_of(path):
    return IterableDataset.from_generator(_readable_rows, gen_kwargs={"path": path})


def settings_of(config):
    """Return a config's settings, as text that a later change inside one of them does not reach."""
    return {name: repr(value) for name, value in vars(config).items() if not name.startswith(("_", "arrowfeed_"))}


def changed_settings(before, config):
    after = settings_of(config)
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


class Workspace:
    """A folder with a model and the data files of each kind."""

    def __init__(self, folder):
        self.folder = folder
        self.reference = functools.cache(self._reference)
        self.changed_by_trl = functools.cache(self._changed_by_trl)

    def write(self):
        write_lines(self.folder / "benchmark.jsonl", [{"question": TEST_QUESTION}])
        for name, kind in KINDS.items():
            if not (self.folder / kind.model).exists():
                kind.save_model(self.folder / kind.model)
            files = self.folder / name
            (files / "strict").mkdir(parents=True)
            chats = [kind.chat_row(exchange, self.folder) for exchange in CHATS]
            chats.insert(BAD_ROW, kind.spoiled(kind.chat_row(EVALUATION[0], self.folder)))
            write_lines(files / "chats.jsonl", chats, cut_off=True)
            write_lines(files / "strict/chats.jsonl", chats)  # A line that cannot be read would be the first error.
            write_lines(files / "table.jsonl", [kind.table_row(exchange, self.folder) for exchange in TABLE])
            write_lines(files / "questions.jsonl", [kind.chat_row(exchange, self.folder) for exchange in EVALUATION])
        return self

    def recipe(self, name, route, *, skips=True):
        kind, files = KINDS[name], self.folder / name
        data = str(files / ("chats.jsonl" if skips else "strict/chats.jsonl"))
        settings = dict(kind.own_settings) | ({"on_bad_row": "skip"} if skips else {})
        if route.is_mixed:
            table = {"path": str(files / "table.jsonl"), "alias": "table", "max_repeats": TABLE_REPEATS}
            data = [table | dict(kind.table_settings), {"path": data, "alias": "chats"}]
            settings |= {"test_split_size": HELD_OUT_SHARE, "decontaminate": [str(self.folder / "benchmark.jsonl")]}
        if route.dedup:
            settings["dedup"] = "exact"
        if route.is_streamed and name == "mlm":  # It would otherwise be prepared first, or be endless.
            settings |= {"dataset_type": "iterable_mlm", "dataset_kwargs": {"epochs": 1}}
        return Recipe(
            kind=kind,
            model=str(self.folder / kind.model),
            data=data,
            evaluation=str(files / "questions.jsonl") if route.evaluates else None,
            is_streamed=route.is_streamed,
            settings=settings,
        )

    def _reference(self, name, exchanges, is_streamed=False):
        """Return the examples of these exchanges as JSON texts, in the reference's order."""
        kind = KINDS[name]
        rows = [kind.clean_row(exchange, self.folder) for exchange in exchanges]

        def trainer(**settings):
            return self._stock_trainer(kind, rows, self._stock_config(kind, **settings), is_streamed)

        return [
            json.dumps(example, sort_keys=True)
            for example in kind.reference(rows, str(self.folder / kind.model), trainer)
        ]

    def _changed_by_trl(self, name, is_streamed):
        """Return the settings that stock TRL itself changes in the config that it is given."""
        kind = KINDS[name]
        if not kind.is_trls:
            return []
        config = self._stock_config(kind)
        before = settings_of(config)
        self._stock_trainer(kind, [kind.clean_row(each, self.folder) for each in EVALUATION], config, is_streamed)
        return changed_settings(before, config)

    def _stock_config(self, kind, **settings):
        return getattr(trl, f"{kind.prefix}Config")(str(self.folder / "stock"), **QUIET | kind.settings | settings)

    def _stock_trainer(self, kind, rows, config, is_streamed):
        dataset = Dataset.from_list(rows)
        return getattr(trl, f"{kind.prefix}Trainer")(
            **kind.arguments(str(self.folder / kind.model)),
            args=config,
            train_dataset=dataset.to_iterable_dataset() if is_streamed else dataset,
        )
