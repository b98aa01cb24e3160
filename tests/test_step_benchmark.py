"""The benchmarks of steps and of trees, with tiny models and the example data."""

from dataclasses import replace

import pytest
import trl.trainer.utils

from benchmarks import trees
from benchmarks.made_up import EXAMPLES
from benchmarks.sides import CHECKED_STEPS, run
from benchmarks.step_cases import CASES, Files, Maker, slowest_ranks
from benchmarks.steps import check_same_training, row_of, two_processes
from tests.support import skip_before

MAKER = Maker(Files(), steps=1, is_tiny=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(every=5)
def test_both_sides_train_alike(name):
    if name == "hybrid":
        skip_before("transformers", 5, 17, because="there may be no Qwen3.5")
    case = CASES[name](MAKER)
    stock, ours = (run(case.workload, ours=side) for side in (False, True))
    check_same_training(case, stock, ours)
    assert (ours.tokens(CHECKED_STEPS) < stock.tokens(CHECKED_STEPS)) == (name != "nothing")
    assert row_of(case, stock, ours)[0] == case.name


def test_other_training_is_refused():
    case = CASES["dpo"](MAKER)
    other = replace(case.workload, our_settings={"beta": 0.11})
    with pytest.raises(RuntimeError, match="Not the same training in DPO"):
        check_same_training(case, run(other, ours=False), run(other, ours=True))


def test_stocks_head_scores_only_the_labelled_positions(monkeypatch):
    skip_before("trl", 1, 21, because="the head may be another")
    workload, scored = CASES["sft"](MAKER).workload, []
    head = trl.trainer.utils._ChunkedLogProbFunction
    score = head.apply
    monkeypatch.setattr(head, "apply", lambda states, *args: scored.append(len(states)) or score(states, *args))
    run(workload, ours=False)
    assert sum(scored) == sum(label != -100 for row in workload.rows for label in row["labels"])


def test_balancing_evens_out_the_ranks():
    rows = list(slowest_ranks(Files()))
    assert len(rows) == 4 and all(1 <= float(balanced) < float(drawn) for *_, drawn, balanced in rows)


def test_an_epoch_of_trees_is_stocks_on_packed_rows_that_attend_by_document():
    def run_both(case):
        return run(case.workload, ours=False), run(case.workload, ours=True)

    chats = trees.first_chats(str(EXAMPLES / "chat.jsonl"), 6, trees.MODEL.tiny())
    assert trees.epoch_row(chats, run_both)[0] == 6  # It raises unless the loss and the gradient's norm agree.


def test_trees_have_fewer_tokens_than_plain_rows(small):
    for *_, plain, as_trees, _ in trees.token_rows([str(EXAMPLES / "chat.jsonl")], small):
        assert int(as_trees.replace(",", "")) < int(plain.replace(",", ""))


@pytest.mark.slow
def test_the_sides_take_turns_and_a_failure_ends_both():
    case = CASES["dpo"](MAKER)
    with two_processes() as run_both:
        check_same_training(case, *run_both(case))
        with pytest.raises(TypeError, match="no_such_setting"):
            run_both(replace(case, workload=replace(case.workload, our_settings={"no_such_setting": 1})))
