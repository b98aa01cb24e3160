"""An override of `_prepare_dataset` gets the raw rows first, and what it returns is what is prepared."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest

import arrowfeed
from tests.matrix import ways
from tests.matrix.data import CHATS, EVALUATION, SCRUBBED, SECRET, TABLE
from tests.matrix.kinds import KINDS
from tests.matrix.routes import ROUTES

OVERRIDDEN = [name for name, kind in KINDS.items() if kind.has_prepare_method]
BASES = {
    "subclass": lambda kind: (ways.our_trainer(kind),),
    "mixin": lambda kind: (arrowfeed.FastPrepareMixin, ways.stock_trainer(kind)),
    "enable": lambda kind: (ways.stock_trainer(kind),),
}
CHOICES = {
    "test_split_size": lambda folder: 0.25,
    "dedup": lambda folder: "exact",
    "decontaminate": lambda folder: [str(folder / "benchmark.jsonl")],
    "total_tokens": lambda folder: 1000,
}


def _scrubbed(row):
    return json.loads(json.dumps(dict(row)).replace(SECRET, SCRUBBED))


def _is_wanted(row):
    return "Is 13 " not in json.dumps(dict(row))


def observe_scrubbing(way, recipe, folder):
    """Return what would be trained on, and the rows of each dataset that the override was given."""
    given = []

    class Scrubbing(*BASES[way](recipe.kind)):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            given.append(list(dataset))
            return super()._prepare_dataset(dataset.filter(_is_wanted).map(_scrubbed), *args, **kwargs)

    def by_override(recipe, folder):
        if way == "subclass":
            return ways.construct(Scrubbing, ways.our_config(recipe, folder), recipe)
        with ways.enabled() if way == "enable" else nullcontext():
            return ways.construct(Scrubbing, ways.stock_config(recipe, folder, fast_prepare=True), recipe)

    return ways.observe(by_override, recipe, folder), given


def _plain(rows):
    """Arrow gives each row the keys of all, with nulls."""
    return json.dumps([{key: value for key, value in row.items() if value is not None} for row in rows], sort_keys=True)


def check_scrubbed(workspace, seen, given, recipe, name):
    assert seen.error is None
    is_mixed = isinstance(recipe.data, list)
    files = [entry["path"] for entry in recipe.data] if is_mixed else [recipe.data]
    files += [recipe.evaluation] if recipe.evaluation else []
    raw = [arrowfeed.load_data(file, on_bad_row="skip") for file in files]
    assert Counter(map(_plain, given)) == Counter(map(_plain, raw))

    wanted = tuple(each.scrubbed() for each in (*CHATS, *TABLE, *EVALUATION) if each.number != 13)
    allowed, with_secret = set(workspace.reference(name, wanted)), set(workspace.reference(name, wanted))
    with_secret -= set(workspace.reference(name, (*CHATS, *TABLE, *EVALUATION)))
    held_out = {example for examples in seen.evaluation.values() for example in examples}
    assert {*seen.train, *held_out} <= allowed
    assert with_secret & set(seen.train)
    if "test_split_size" in recipe.settings:
        assert with_secret & held_out
        assert not held_out & set(seen.train)
    assert {report["path"] for report in seen.reports.values()} == {"fast"}


pytestmark = pytest.mark.filterwarnings("ignore:.*could not be read")
CELLS = [
    (way, route, name)
    for name, route, way in product(OVERRIDDEN, ["stored", "stream", "mixture", "streamed mixture"], BASES)
    if ways.exists(way, KINDS[name])
]


@pytest.mark.parametrize(("way", "route", "kind"), CELLS)
def test_an_override_scrubs_every_source_on_every_route(workspace, tmp_path, way, route, kind):
    recipe = workspace.recipe(kind, ROUTES[route])
    seen, given = observe_scrubbing(way, recipe, tmp_path)
    check_scrubbed(workspace, seen, given, recipe, kind)
    if not ROUTES[route].is_mixed:
        wanted = tuple(each.scrubbed() for each in CHATS if each.number != 13)
        assert Counter(seen.train) == Counter(workspace.reference(kind, wanted))


@pytest.mark.parametrize("setting", CHOICES)
@pytest.mark.parametrize("kind", OVERRIDDEN)
def test_an_override_comes_before_a_setting_that_chooses_rows(workspace, tmp_path, kind, setting):
    recipe = workspace.recipe(kind, ROUTES["stored"])
    recipe = replace(recipe, evaluation=None, settings=recipe.settings | {setting: CHOICES[setting](workspace.folder)})
    seen, given = observe_scrubbing("subclass", recipe, tmp_path)
    check_scrubbed(workspace, seen, given, recipe, kind)
    wanted = tuple(each.scrubbed() for each in CHATS if each.number != 13)
    assert len(seen.train) < len(workspace.reference(kind, wanted))
