"""A batch is folded only where that pays on the device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

import arrowfeed
from arrowfeed.rows.folding import plan_fold
from arrowfeed.training.folding import varlen
from arrowfeed.training.folding.cost import DeviceSpeed, Estimate, LayerSizes
from arrowfeed.training.folding.decoder import Decoder
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import outcome, trainer_of

HEADS = {"num_key_value_heads": 8, "head_dim": 128}
SMALL = LayerSizes.of(Qwen3Config(hidden_size=1024, intermediate_size=3072, num_attention_heads=16, **HEADS))
LARGE = LayerSizes.of(Qwen3Config(hidden_size=4096, intermediate_size=12288, num_attention_heads=32, **HEADS))


@pytest.fixture
def h100(monkeypatch):
    chip = SimpleNamespace(multi_processor_count=132, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: chip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return torch.device("cuda")


def estimate(sizes, device, *, rows, prompt, answer, implementation="sdpa", dtype=torch.bfloat16):
    ids = np.hstack([np.zeros((rows, prompt)), np.arange(rows)[:, None] + np.ones(answer)]).astype(int)
    return Estimate(plan_fold(ids, np.ones_like(ids)), sizes, implementation, device, dtype)


def test_the_sizes_count_a_layers_weights():
    model = tiny("qwen3")
    matrices = sum(weight.numel() for weight in model.model.layers[0].parameters() if weight.ndim == 2)
    assert LayerSizes.of(model.config).weights == matrices


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2", "flex_attention", "eager"])
def test_a_pass_that_waits_for_its_launches_is_not_folded(h100, implementation):
    batch = {"rows": 8, "prompt": 150, "answer": 100, "implementation": implementation}
    assert not estimate(SMALL, h100, **batch).pays
    assert estimate(LARGE, h100, **batch).pays
    assert estimate(SMALL, h100, **batch | {"rows": 64}).pays
    assert estimate(SMALL, torch.device("cpu"), **batch).pays


def test_copies_can_cost_more_than_a_few_shared_tokens_save(h100, monkeypatch):
    batch = {"rows": 64, "prompt": 60, "answer": 440}
    assert estimate(SMALL, h100, **batch).pays
    monkeypatch.setattr(varlen, "has_torch_kernel", lambda *_: False)  # Attention then needs the padded batch.
    assert not estimate(SMALL, h100, **batch).pays
    assert estimate(LARGE, h100, **batch).pays


def test_a_gpu_loops_over_segments_only_for_eager_attention_on_long_ones(h100):
    long, short = {"rows": 4, "prompt": 6000, "answer": 2000}, {"rows": 64, "prompt": 100, "answer": 20}
    assert estimate(SMALL, h100, implementation="eager", **long).by_segment
    assert not estimate(SMALL, h100, implementation="eager", **short).by_segment
    assert not estimate(SMALL, h100, dtype=torch.float32, **long).by_segment


@pytest.mark.parametrize("setting", ["auto", True])
def test_the_report_says_when_folding_did_not_pay(small, tmp_path, monkeypatch, capsys, setting):
    monkeypatch.setattr(DeviceSpeed, "of", lambda *_: DeviceSpeed(copy=800, launch=1e9))
    trainer = trainer_of(arrowfeed, "Reward", small, tmp_path, max_steps=2, fold_batches=setting, print_report=True)
    shares = [entry["computed_token_share"] for entry in outcome(trainer)[0]]
    if setting is True:
        assert max(shares) < 0.9 and trainer.prepare_reports["train"].folding == "on"
    else:
        assert shares == [1, 1] and "2 of 2 passes ran as they were" in trainer.prepare_reports["train"].folding
        assert "2 of 2 passes" in "".join(capsys.readouterr())


def test_the_estimate_reads_no_weight_by_its_name():
    """ZeRO-3 would gather it, on the ranks that get so far."""

    class Gathering(dict):
        def __getitem__(self, name):
            raise AssertionError(name)

    embeddings = (model := tiny()).get_input_embeddings()
    embeddings._parameters = Gathering(embeddings._parameters)
    assert Decoder(model).estimate(plan_fold(np.ones((4, 9), int), np.ones((4, 9))), torch.device("cpu")).pays
