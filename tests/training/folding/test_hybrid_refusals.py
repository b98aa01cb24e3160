"""A model with recurrent or convolution layers that cannot be folded is named before training."""

import pytest
import torch

import arrowfeed
from arrowfeed.training.folding.decoder import Decoder
from tests.training.folding.hybrids import CONVOLUTIONS, DELTA, tiny_hybrid
from tests.training.folding.test_same_training import assert_same_training, trainer_of

INKLING = {"swa_head_dim": 8, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "moe_intermediate_size": 8}
RECURRENT_GEMMA = {"num_hidden_layers": 3, "lru_width": 32, "attn_implementation": "eager"}
REFUSED = {
    "recurrent_gemma": (RECURRENT_GEMMA, "do not take transformers' mask"),
    "qwen4_text": (DELTA | {"layer_types": ["linear_attention"] * 2 + ["indexed_attention"]}, "'indexed_attention'"),
    "inkling_text": (INKLING | {"n_routed_experts": 8}, "biases its attention by distances"),
}


@pytest.mark.parametrize("family", REFUSED)
def test_what_cannot_be_folded_is_known_ahead(family):
    settings, reason = REFUSED[family]
    assert reason in Decoder(tiny_hybrid(family, **settings)).obstacle()


def test_a_convolution_outside_all_mixers_is_known_ahead():
    model = tiny_hybrid("lfm2")
    model.model.layers[0].feed_forward.smoothing = torch.nn.Conv1d(32, 32, 3)
    assert "do not take transformers' mask" in Decoder(model).obstacle()


@pytest.mark.filterwarnings("error:Batches are not folded")
def test_a_model_that_makes_its_mixers_mask_by_itself_is_trained_as_in_stock(small, tmp_path, monkeypatch):
    """All hybrid models do so in early releases of transformers."""
    monkeypatch.setattr("arrowfeed.training.folding.decoder.MIXER_MASK_MAKER", "a_function_of_a_later_release")
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path, "lfm2", model=CONVOLUTIONS)
    assert trainer.prepare_reports["train"].folding.startswith("off, because the model has recurrent or convolution")
    with pytest.raises(ValueError, match="fold_batches is True, but the model has recurrent or convolution"):
        trainer_of(arrowfeed, "SFT", small, tmp_path, "lfm2", model=CONVOLUTIONS, fold_batches=True)
    assert_same_training("SFT", small, tmp_path, "lfm2", model=CONVOLUTIONS, folded=False)
