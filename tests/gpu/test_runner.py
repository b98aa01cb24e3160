"""The runner carries on, whatever a case does to its worker. These workers import no torch."""

import os
import signal
import time
from functools import partial

from tests.gpu.runner import FAILED, NOT_RUN, PASSED, SKIPPED, Case, Skipped, run_cases


class FragileBench:
    is_poisoned = False

    def clean_up(self):
        if self.is_poisoned:
            raise RuntimeError("an illegal memory access was encountered")


def process_id(bench):
    return str(os.getpid())


def raising(error, bench):
    raise error


def poisoning(bench):
    bench.is_poisoned = True
    raise RuntimeError("device-side assert triggered")


def dying(bench):
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(bench):
    time.sleep(600)


def short_of_memory_once(mark, bench):
    if not mark.exists():
        mark.touch()
        raise RuntimeError("CUDA out of memory")
    return ""


def outcomes_of(functions, logs, *, lanes=1, seconds=120, patience=120):
    cases = [Case(name, function) for name, function in functions.items()]
    found = run_cases(cases, FragileBench, lanes=lanes, seconds=seconds, patience=patience, logs=logs)
    return {outcome.name: outcome for outcome in found}


def test_a_worker_is_replaced_only_if_it_dies_or_loses_its_device(tmp_path):
    functions = {"first": process_id, "fails": partial(raising, ValueError("wrong")), "second": process_id}
    functions |= {"poisons": poisoning, "third": process_id, "dies": dying, "fourth": process_id}
    found = outcomes_of(functions | {"skips": partial(raising, Skipped("no kernel"))}, tmp_path)
    assert [each.status for each in found.values()] == [PASSED, FAILED] * 3 + [PASSED, SKIPPED]
    first, second, third, fourth = (found[name].figures for name in ("first", "second", "third", "fourth"))
    assert first == second and len({second, third, fourth}) == 3
    assert found["fails"].figures == "ValueError: wrong" and "-9" in found["dies"].figures


def test_a_case_that_hangs_is_ended(tmp_path):
    [outcome] = outcomes_of({"hangs": hanging}, tmp_path, patience=0.5).values()
    assert outcome.status == FAILED and "did not end in time" in outcome.figures


def test_at_the_deadline_every_case_has_an_outcome(tmp_path):
    found = outcomes_of({"hangs": hanging, "waits": process_id}, tmp_path, seconds=0.5)
    assert {name: outcome.status for name, outcome in found.items()} == {"hangs": NOT_RUN, "waits": NOT_RUN}


def test_a_case_that_ran_out_of_memory_beside_others_is_tried_again_alone(tmp_path):
    functions = {"large": partial(short_of_memory_once, tmp_path / "tried"), "small": process_id}
    assert {each.status for each in outcomes_of(functions, tmp_path, lanes=2).values()} == {PASSED}


def span(bench):
    start = time.monotonic()
    time.sleep(0.1)
    return f"{start} {time.monotonic()}"


def test_a_timed_case_runs_alone(tmp_path):
    cases = [Case("before", span), Case("timed", span, alone=True), Case("after", span)]
    found = run_cases(cases, FragileBench, lanes=3, seconds=120, patience=120, logs=tmp_path)
    moments = [float(moment) for outcome in found for moment in outcome.figures.split()]
    assert len(moments) == 6 and moments == sorted(moments)
