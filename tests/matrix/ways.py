"""The ways in. Each takes a recipe through public names alone, and gives what would be trained on."""

import contextlib
import copy
import io
import json
import warnings
from dataclasses import dataclass, field, replace
from unittest import mock

import torch.distributed
import trl
import yaml

import arrowfeed
from arrowfeed.cli.main import main
from tests.matrix.kinds import QUIET, digest
from tests.matrix.routes import changed_settings, settings_of


@dataclass(kw_only=True)
class Seen:
    """What one cell gave, as JSON values. An example is a JSON text, so that it can be counted."""

    error: str | None = None
    rows: int = 0
    train: list[str] = field(default_factory=list)
    kl_completions: list = field(default_factory=list)
    batch: dict[str, str] = field(default_factory=dict)
    """A hash of each tensor that the collator makes of the first two rows."""
    evaluation: dict[str, list[str]] = field(default_factory=dict)
    reports: dict[str, dict] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """The settings in the user's own config that now have another value."""
    stored: list[str] = field(default_factory=list)
    """The entries of the cache."""
    said: str = ""
    """The warnings."""


def _read(kind, train, evaluation, reports, collator):
    def examples(rows):
        return [json.dumps(example, sort_keys=True) for row in rows for example in kind.examples(row, collator)]

    rows = list(train)
    named = evaluation if isinstance(evaluation, dict) else {} if evaluation is None else {"eval": evaluation}
    batch = {} if kind.generates or "tree_ids" in rows[0] else collator(rows[:2])  # Only a trainer collates trees.
    return Seen(
        rows=len(rows),
        kl_completions=[row["KL_completion_ids"] for row in rows if "KL_completion_ids" in row],
        batch={name: digest(value) for name, value in batch.items() if torch.is_tensor(value)},
        train=examples(rows),
        evaluation={name: examples(dataset) for name, dataset in named.items()},
        reports={name: report.to_dict() for name, report in reports.items()},  # Last, since a stream's counts grow.
    )


def _read_trainer(kind, trainer):
    return _read(kind, trainer.train_dataset, trainer.eval_dataset, trainer.prepare_reports, trainer.data_collator)


def our_trainer(kind):
    return getattr(arrowfeed, f"{kind.prefix}Trainer")


def stock_trainer(kind):
    return getattr(trl, f"{kind.prefix}Trainer")


def our_config(recipe, folder):
    config_type = getattr(arrowfeed, f"{recipe.kind.prefix}Config")
    return config_type(str(folder / "run"), **QUIET, **recipe.kind.settings, **copy.deepcopy(recipe.settings))


def stock_config(recipe, folder, **more):
    """TRL's config takes our settings in `dataset_kwargs`, or as attributes where it has no such field."""
    config = getattr(trl, f"{recipe.kind.prefix}Config")(str(folder / "run"), **QUIET, **recipe.kind.settings)
    settings = copy.deepcopy(recipe.settings) | more
    vars(config).update({"dataset_kwargs": settings} if recipe.kind.name == "sft" else settings)
    return config


def construct(trainer_type, config, recipe, **more):
    before, data = settings_of(config), recipe.python_data()
    entries = repr(data) if isinstance(data, list) else None
    trainer = trainer_type(
        **recipe.kind.arguments(recipe.model), args=config, train_dataset=data, eval_dataset=recipe.evaluation, **more
    )
    seen = _read_trainer(recipe.kind, trainer)
    seen.changed = changed_settings(before, config) + ["the entries"] * (entries not in (None, repr(data)))
    return seen


def by_trainer(recipe, folder):
    return construct(our_trainer(recipe.kind), our_config(recipe, folder), recipe)


def by_subclass(recipe, folder):
    class Own(our_trainer(recipe.kind)):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return super()._prepare_dataset(dataset, *args, **kwargs)

    processing_class = recipe.kind.processing_class(recipe.model)
    return construct(Own, our_config(recipe, folder), recipe, processing_class=processing_class)


def by_mixin(recipe, folder):
    class Own(arrowfeed.FastPrepareMixin, stock_trainer(recipe.kind)):
        pass

    processing_class = recipe.kind.processing_class(recipe.model)
    return construct(Own, stock_config(recipe, folder), recipe, processing_class=processing_class)


@contextlib.contextmanager
def enabled():
    arrowfeed.enable()
    try:
        yield
    finally:
        arrowfeed.disable()


def by_enable(recipe, folder):
    with enabled():
        return construct(stock_trainer(recipe.kind), stock_config(recipe, folder, fast_prepare=True), recipe)


def by_function(recipe, folder):
    settings = copy.deepcopy(recipe.kind.settings | recipe.settings)
    prepared = arrowfeed.prepare_dataset(
        recipe.python_data(), recipe.model, recipe.kind.name, eval_dataset=recipe.evaluation, **settings
    )
    seen = _read(recipe.kind, prepared.dataset, prepared.eval_datasets, prepared.reports, prepared.collator)
    seen.changed = [name for name, value in (recipe.kind.settings | recipe.settings).items() if settings[name] != value]
    return seen


def _run_command(recipe, folder, *words):
    content = QUIET | recipe.kind.flags(recipe.model) | recipe.kind.settings | recipe.settings
    if isinstance(recipe.data, str):
        content |= {"dataset_name": recipe.data, "dataset_streaming": recipe.is_streamed}
    else:
        content |= {"datasets": recipe.data, "streaming": recipe.is_streamed}
    if recipe.evaluation:
        content |= {"eval_dataset_name": recipe.evaluation, "eval_strategy": "epoch"}
    file = folder / f"recipe-{_rank()}.yaml"
    file.write_text(yaml.safe_dump(content))
    main([*words, "--config", str(file)])


def _rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def by_command(recipe, folder):
    """The command runs as it is, but its trainer is read in the place of being trained."""
    seen = []

    def train(trainer, **_):
        seen.append(_read_trainer(recipe.kind, trainer))

    idle = {"save_model": mock.Mock(), "evaluate": mock.Mock(return_value={}), "save_metrics": mock.Mock()}
    with mock.patch.multiple(our_trainer(recipe.kind), train=train, log_metrics=mock.Mock(), **idle):
        _run_command(recipe, folder, recipe.kind.name, "--output_dir", str(folder / "run"))
    return seen[0]


def by_folder(recipe, folder):
    """The trainer has a cache of its own, so all that it knows comes from the folder."""
    prepared = str(folder / "prepared")
    _run_command(recipe, folder, "prepare", "--format", recipe.kind.name, "--output_dir", prepared)
    settings = {"prepare_cache_dir": str(folder / "elsewhere")}
    return by_trainer(replace(recipe, data=prepared, evaluation=None, settings=settings), folder)


WAYS = {
    "trainer": by_trainer,
    "subclass": by_subclass,
    "mixin": by_mixin,
    "enable": by_enable,
    "command": by_command,
    "function": by_function,
    "folder": by_folder,
}


def exists(way, kind):
    """The mixin and `enable()` are for TRL's trainers, and only some trainers have a method to override."""
    return {"mixin": kind.is_trls, "enable": kind.is_trls, "subclass": kind.has_prepare_method}.get(way, True)


def observe(way, recipe, folder):
    """Run a way in with an empty cache. An error for the user is a result too, and any other is raised."""
    printed = io.StringIO()
    with (
        mock.patch.dict("os.environ", ARROWFEED_CACHE=str(folder / "cache")),
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stderr(printed),
    ):
        warnings.simplefilter("always")
        try:
            seen = way(recipe, folder)
        except (ValueError, SystemExit) as error:
            name = "DataError" if isinstance(error, arrowfeed.DataError) else type(error).__name__
            seen = Seen(error=f"{name}: {error}")
    seen.stored = [f"{file.parts[-3]}/{file.parts[-2]}" for file in folder.glob("cache/v1/*/*/entry.json")]
    seen.said = "\n".join([*(str(warning.message) for warning in caught), printed.getvalue()])
    return seen
