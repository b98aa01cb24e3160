"""Precomputed reference log-probabilities are reused only for the same reference."""

import datasets
import pytest
import torch
from trl.trainer.dpo_trainer import DataCollatorForPreference

import arrowfeed
from tests.schema.forms import write_jsonl
from tests.support import tiny_llama
from tests.trainers.trl.both import ours, stock
from tests.trainers.trl.test_preferences import pairs

COLUMNS = {"DPO": ["ref_chosen_logps", "ref_rejected_logps"], "KTO": ["ref_logps", "ref_KL_logps"]}


def precomputed(tokenizer, kind="DPO", reference=None, side=ours, collator=None, data=None, **settings):
    """The values, and whether the reference ran."""
    reference, calls = reference or tiny_llama(tokenizer, seed=1), []
    reference.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    given = {"ref_model": reference, "data_collator": collator}
    settings |= {"given": given, "precompute_ref_log_probs": True, "per_device_train_batch_size": 3}
    unfolded = {"fold_batches": False} if side is ours else {}  # Folding rounds otherwise, and these compare bits.
    dataset = side(data or pairs("plain", 5), tokenizer, kind=kind, **unfolded | settings).train_dataset
    return [list(dataset[name]) for name in COLUMNS[kind]], bool(calls)


def emptied(model, with_parts):
    """As under ZeRO-3, the weights have their values only during a forward pass."""
    values = {weight: weight.data for weight in model.parameters()}

    def gather(*_):
        for weight, value in values.items():
            weight.data = value

    for weight, value in values.items():
        weight.data = torch.empty(0)
        weight.ds_tensor = value.flatten() if with_parts else torch.tensor(1.0)  # The latter is offloading to NVMe.
        weight.ds_tensor.ds_numel = value.numel()
    model.register_forward_pre_hook(gather)
    return model


@pytest.mark.parametrize("with_parts", [True, False])
def test_an_emptied_reference_never_gets_the_values_of_another(small, with_parts):
    first, other, again = (
        precomputed(small, reference=emptied(tiny_llama(small, seed), with_parts)) for seed in (1, 2, 1)
    )
    assert other == precomputed(small, reference=tiny_llama(small, 2), side=stock)
    assert again == (first[0], not with_parts)


def test_the_same_weights_under_another_config_are_another_reference(small):
    first, second = (precomputed(small, reference=tiny_llama(small, rms_norm_eps=eps)) for eps in (1e-6, 0.1))
    assert first[0] != second[0]
    assert datasets.is_caching_enabled()


def test_what_a_subclass_computes_is_not_reused(small):
    class Scaled(arrowfeed.DPOTrainer):
        def compute_ref_log_probs(self, *args):
            return [values * 2 for values in super().compute_ref_log_probs(*args)]

    plain, _ = precomputed(small)
    doubled = [[2 * value for value in column] for column in plain]
    assert [precomputed(small, trainer=Scaled) for _ in range(2)] == [(doubled, True)] * 2


def test_the_same_adapter_weights_under_another_config_or_choice_are_another_reference(small):
    peft = pytest.importorskip("peft")

    def adapted(alpha, active):
        config = peft.LoraConfig(lora_alpha=alpha, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = tiny_llama(small, seed=1)
        torch.manual_seed(0)
        for name in ("default", "other"):
            model.add_adapter(config, name)
        model.set_adapter(active)
        return precomputed(small, reference=model)

    runs = [adapted(*choice) for choice in ((8, "default"), (64, "default"), (8, "other"), (8, "default"))]
    assert [ran for _, ran in runs] == [True, True, True, False]
    assert runs[1][0] != runs[0][0] != runs[2][0]


def test_values_are_reused_only_under_trls_collator_with_the_same_fields(small):
    class Own(DataCollatorForPreference):
        pass

    kinds = [DataCollatorForPreference] * 3 + [Own] * 2
    collators = [kind(small.pad_token_id, max_length=n) for kind, n in zip(kinds, (50, 6, 6, 6, 6), strict=True)]
    assert [precomputed(small, collator=each)[1] for each in collators] == [True, True, False, True, True]


@pytest.mark.parametrize("kind", COLUMNS)
def test_values_outlast_a_move_of_the_file_and_another_weight_but_not_other_rows(kind, small, tmp_path):
    def run(name, rows, **entry):
        (tmp_path / name).mkdir()
        write_jsonl(path := tmp_path / name / "pairs.jsonl", rows)
        return precomputed(small, kind, data=({"path": str(path), **entry},))

    rows = list(pairs("plain", 5))
    values, _ = run("first", rows)
    assert run("moved", rows, loss_weight=2) == (values, False)
    assert run("reversed", rows[::-1])[1]
