"""A packed document gets the logits that it gets alone."""

import pytest
import torch
from torch.utils.data import default_collate

from arrowfeed import StreamingMLMDataset
from arrowfeed.training.mlm.isolation import Isolation
from arrowfeed.training.mlm.model import open_encoder
from tests.training.mlm.tiny import SIZES, table, texts

# Large weights, so that a leak or a wrong position is far above rounding.
SETTINGS = SIZES | {"initializer_range": 0.5}
FAMILIES = {"bert": {}, "roberta": {}, "xlm-roberta": {}, "modernbert": {"local_attention": 8}}
FAMILIES |= {"electra": {"embedding_size": 16}, "camembert": {}}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_logits_equal_unpacked(tokenizer, family, attention):
    model = open_encoder(
        {"model_type": family, **SETTINGS, **FAMILIES[family]}, tokenizer, 0, attn_implementation=attention
    )
    batch = default_collate(list(StreamingMLMDataset(tokenizer, 64, dataset=table(texts(9, 25)), packing=True)))
    ids, documents = batch["input_ids"], batch["document_ids"]
    assert documents.max() > 2 and (documents == 0).any()
    isolation = Isolation.for_model(model, 64)
    packed = model.eval()(ids, **isolation.inputs(documents, model.dtype)).logits
    leaking = model(ids, attention_mask=batch["attention_mask"]).logits
    assert packed.isfinite().all() and (packed - leaking)[documents > 0].abs().max() > 0.1
    for row, numbers in enumerate(documents):
        for number in range(1, numbers.max() + 1):
            own = numbers == number
            torch.testing.assert_close(packed[row, own], model(ids[row, own][None]).logits[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"model_type": "convbert", **SETTINGS}, {"model_type": "fnet", "hidden_size": 16}]
)
def test_an_architecture_that_mixes_tokens_outside_attention_is_refused(tokenizer, settings):
    with pytest.raises(ValueError, match=f"cannot be isolated in '{settings['model_type']}'"):
        Isolation.for_model(open_encoder(settings, tokenizer, 0), 32)


def test_attention_that_takes_no_mask_is_refused(tokenizer):
    model = open_encoder({"model_type": "bert", **SIZES}, tokenizer, 0)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="'sdpa' or 'eager'"):
        Isolation.for_model(model, 32)
