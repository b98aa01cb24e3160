"""A single dataset is a plan with one source, and gets the same rules as a mixture."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from datasets import Dataset

import arrowfeed
from arrowfeed.engine.report import UNREADABLE
from arrowfeed.planning.choosing import choose
from arrowfeed.planning.stored import run_stored
from arrowfeed.settings.options import MixOptions
from tests.engine.jobs import plan_for, texts


def test_a_whole_source_stores_nothing_for_choosing(small, cache_dir):
    plan = plan_for(texts(50), small)
    choice = choose(plan)
    assert (choice.owners.tolist(), choice.rows.tolist(), choice.held_out) == ([0] * 50, list(range(50)), {})
    assert run_stored(plan).report.sources == {}
    assert {folder.name for folder in cache_dir.glob("v1/*")} - {"seen"} == {"tokens", "sft"}


@pytest.mark.filterwarnings("ignore:max_length=")
@pytest.mark.parametrize("packing", [None, "bfd"])
@pytest.mark.parametrize("shuffle_seed", [None, 3])
def test_a_choice_of_all_rows_gives_what_the_whole_source_does(small, packing, shuffle_seed):
    data = Dataset.from_dict({"text": list(dict.fromkeys(texts(1500)["text"]))})
    data = data.add_column("number", np.arange(len(data)))
    plan = replace(plan_for(data, small, columns=["text"], max_length=24, packing=packing), shuffle_seed=shuffle_seed)
    whole, chosen = run_stored(plan), run_stored(replace(plan, options=MixOptions(dedup="exact")))
    assert chosen.report.sources["train"].rows == len(data)
    assert chosen.dataset.to_list() == whole.dataset.to_list()
    for name in ("rows_in", "rows_out", "tokens_in", "tokens_out", "tokens_trained", "tokens_cut", "rows_cut"):
        assert getattr(chosen.report, name) == getattr(whole.report, name) > 0


def test_a_row_that_is_marked_as_held_out_is_noticed_in_a_mixture_too(small):
    marked = texts(4).add_column("split", ["train", "train", "train", "test"])
    with pytest.warns(UserWarning, match="For 1 rows .* 'split' marks the row as held out"):
        arrowfeed.prepare_dataset([marked, texts(3)], small)


def test_held_out_rows_do_not_repeat_the_unreadable_lines_of_their_source(small, tmp_path):
    (file := tmp_path / "texts.jsonl").write_text('{"text": "one"}\n{"text"\n{"text": "two"}\n')
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan = plan_for(arrowfeed.load_data(file, on_bad_row="skip"), small)
        assert run_stored(plan).report.dropped == {UNREADABLE: 1}
    [part] = plan.parts
    report = run_stored(replace(plan, parts=[replace(part, source=replace(part.source, is_held_out=True))])).report
    assert (report.dropped, report.skipped) == ({}, [])
