"""Other libraries are patched through one helper, every target exists, and every patch is undone."""

import ast
import copy
import gc
import inspect
import pkgutil
from contextlib import ExitStack
from importlib import import_module
from itertools import permutations
from types import SimpleNamespace

import accelerate.data_loader
import pytest
import torch
import transformers
import trl

import arrowfeed
from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.hosts.compat import LOG_PROBABILITIES, PRECOMPUTE, PREPARE
from arrowfeed.trainers import specforge
from arrowfeed.trainers.trl.trainers import METHOD_HOOKS
from arrowfeed.training.folding.masks import MASK_MAKERS
from arrowfeed.training.images import ImageCollator
from tests.support import is_at_least, skip_before
from tests.test_compat import TREES
from tests.training.folding.test_same_training import outcome, trainer_of

# The targets whose owner or name is worked out while the program runs. The others are read from the source.
FOUND_AT_RUN_TIME = {
    "trl.trainer.sft_trainer": [
        "is_conversational",
        "is_conversational_from_value",
        "get_training_chat_template",
        "is_chat_template_stop_token_trained",
    ],
    "transformers.models.llama.modeling_llama": ["eager_attention_forward", "create_causal_mask"],
    "transformers.masking_utils": MASK_MAKERS,
}


def imported_from_libraries(tree):
    """Return the full name of each thing that the file imports from another package."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return {name: full for name, full in names.items() if not full.startswith("arrowfeed")}


def full_name(node, imported):
    first, dot, rest = ast.unparse(node).partition(".")
    return imported[first] + dot + rest if first in imported and "[" not in rest else None


def calls_of(functions, tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in functions]


def test_every_target_that_the_source_names_exists():
    targets = set()
    for tree in TREES.values():
        imported = imported_from_libraries(tree)
        for call in calls_of(("replaced", "wrapped"), tree):
            if (owner := full_name(call.args[0], imported)) and isinstance(call.args[1], ast.Constant):
                targets.add((owner, call.args[1].value))
    assert ("accelerate.data_loader", "send_to_device") in targets
    assert {(owner, name) for owner, name in targets if not hasattr(pkgutil.resolve_name(owner), name)} == set()


@pytest.mark.parametrize("module", FOUND_AT_RUN_TIME)
def test_every_other_target_exists_and_its_library_still_uses_it(module):
    source = inspect.getsource(import_module(module))
    for name in FOUND_AT_RUN_TIME[module]:
        assert hasattr(import_module(module), name)
        assert source.count(name) > 1 or name in MASK_MAKERS


def test_every_hook_has_a_method_to_stand_in_for():
    def lacking(trainer):
        hooks = METHOD_HOOKS.keys() - (set() if is_at_least("transformers", 5, 27) else {"get_resumed_dataloader"})
        return {name for name in hooks if not hasattr(trainer, name)}

    assert lacking(trl.GRPOTrainer) == lacking(trl.RLOOTrainer) == {PREPARE, PRECOMPUTE}
    assert lacking(trl.DistillationTrainer) == {PREPARE, PRECOMPUTE, LOG_PROBABILITIES}
    assert lacking(trl.SFTTrainer) == lacking(trl.RewardTrainer) == {PRECOMPUTE, LOG_PROBABILITIES}
    assert lacking(trl.DPOTrainer) == lacking(trl.KTOTrainer) == {LOG_PROBABILITIES}


def test_specforge_has_the_functions_that_enable_replaces():
    module = import_module(specforge.MODULE)
    assert [hasattr(owner, name) for owner, name, _ in specforge.changes(module)] == [True] * 3


def test_nothing_else_assigns_to_a_librarys_names():
    assigned = set()
    for tree in TREES.values():
        imported = imported_from_libraries(tree)
        stores = [node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store)]
        assigned |= {full_name(node, imported) for node in stores if isinstance(node, ast.Attribute)}
        assigned |= {full_name(node.value, imported) for node in stores if isinstance(node, ast.Subscript)}
        assigned |= {full_name(call.args[0], imported) for call in calls_of(("setattr",), tree)}
    # Python offers these for it.
    assert assigned <= {None, "os.environ", "sys.meta_path", "sys.modules", "warnings.showwarning"}


def test_a_target_that_is_gone_is_an_error(monkeypatch, small, tmp_path):
    trainer = trainer_of(arrowfeed, "Reward", small, tmp_path)
    monkeypatch.delattr(accelerate.data_loader, "send_to_device")
    with pytest.raises(RuntimeError, match=r"`send_to_device` of accelerate\.data_loader, which the installed release"):
        trainer.train()
    assert not hasattr(accelerate.data_loader, "send_to_device")


def test_an_inherited_method_is_shadowed_on_a_class_or_an_object_and_then_inherited_again():
    class Child(dict):
        pass

    child = Child()
    with replaced(Child, "get", lambda self: "class"), replaced(child, "keys", lambda: "object"):
        assert (child.get(), child.keys()) == ("class", "object")
    assert "get" not in vars(Child) and vars(child) == {}


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_patches_may_end_in_any_order_and_the_latest_that_is_left_holds(order):
    owner, patches = SimpleNamespace(value="original"), {number: ExitStack() for number in range(3)}
    for number, patch in patches.items():
        patch.enter_context(replaced(owner, "value", number))
    for number in order:
        patches.pop(number).close()
        assert owner.value == max(patches, default="original")


def test_a_function_is_not_wrapped_twice():
    def doubled(function):
        return 2 * function()

    owner = SimpleNamespace(function=lambda: 1)
    with wrapped(owner, "function", doubled), wrapped(owner, "function", doubled):
        assert owner.function() == 2
    assert owner.function() == 1


def names_of_the_libraries():
    owners = [import_module(module) for module in FOUND_AT_RUN_TIME]
    owners += [accelerate.data_loader, transformers.AttentionInterface]
    back_ends = dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)
    return [back_ends, *({name: value for name, value in vars(owner).items() if callable(value)} for owner in owners)]


@pytest.mark.parametrize(("attention", "reentrant"), [("sdpa", False), ("eager", True)])
def test_the_libraries_are_as_before_once_training_ends(small, tmp_path, attention, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    settings |= {"model": {"attn_implementation": attention}, "gradient_accumulation_steps": 2, "num_generations": 4}
    trainer, before = trainer_of(arrowfeed, "GRPO", small, tmp_path, **settings), names_of_the_libraries()
    assert outcome(trainer)[0][0]["computed_token_share"] < 0.9
    assert names_of_the_libraries() == before
    assert "__getitem__" not in vars(transformers.AttentionInterface)


def test_attention_stays_wrapped_until_the_backward_pass_of_a_loss(small, tmp_path):
    trainer, before = trainer_of(arrowfeed, "Reward", small, tmp_path), names_of_the_libraries()
    trainer.model.train().gradient_checkpointing_enable()
    batch = trainer.data_collator(trainer.train_dataset.to_list())
    losses = [trainer.compute_loss(trainer.model, dict(batch)) for _ in range(2)]
    losses.pop(0).backward()
    assert names_of_the_libraries() != before
    losses.pop(0).backward()
    assert names_of_the_libraries() == before


def test_gemmas_mask_is_corrected_for_as_long_as_a_collator_exists():
    skip_before("transformers", 5, 27, because="the mask needs no correction")
    gemma, masks = transformers.models.gemma3.modeling_gemma3, transformers.masking_utils
    assert hasattr(masks, "remap_positions_for_packed_sequence")
    gc.unfreeze()
    gc.collect()  # Trainers of earlier tests may have such a collator.
    before = gemma.create_causal_mask
    collator = ImageCollator(torch.stack, None, transformers.Gemma3Config())
    duplicate = copy.deepcopy(collator)
    del collator
    assert gemma.create_causal_mask is not masks.create_causal_mask
    del duplicate
    assert gemma.create_causal_mask is before
