"""Every case of the GPU suite, with tiny sizes on the CPU."""

import gc
import logging

import pytest
from transformers import PreTrainedModel

from tests.gpu.bench import Bench
from tests.gpu.cases import CASES
from tests.gpu.runner import Skipped
from tests.support import skip_before


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench("cpu", tmp_path_factory.mktemp("bench"))


def models_alive():
    gc.collect()
    return sum(issubclass(type(each), PreTrainedModel) for each in gc.get_objects())


def as_a_test(case):
    is_slow = case.name.startswith("launch")  # It imports torch twice more.
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("case", list(map(as_a_test, CASES)))
def test_a_case_passes_and_frees_its_models(bench, case, caplog):
    caplog.set_level(logging.CRITICAL)  # pytest keeps each record, and through a logged error the caller's models.
    if "Qwen3.5" in case.name:
        skip_before("transformers", 5, 17, because="there may be no Qwen3.5")
    before = models_alive()
    try:
        case.run(bench)
    except Skipped as reason:
        pytest.skip(str(reason))
    assert models_alive() <= before  # On a GPU they would count in the next case's peak.
