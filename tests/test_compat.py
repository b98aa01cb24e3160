"""Other libraries' private names stay in the compat modules, and each of them still exists."""

import ast
import inspect
import re
from importlib import import_module

import datasets
import pytest
import torch
import transformers

from arrowfeed.chat import compat as transformers_compat
from arrowfeed.io import compat as datasets_compat
from tests.support import ROOT, is_at_least

PACKAGE = ROOT / "plugin" / "arrowfeed"
TREES = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}
TRAINERS = [f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "kto", "reward")]
HOMES = {
    "core/compat.py": [
        "torch.distributed.distributed_c10d",
        "torch.nn.parallel.distributed",
        "numba.core.cpu",
        "torch._tensor",
        "torch.nn.modules.module",
        "torch.autograd.graph",
        "torch._dynamo.eval_frame",
    ],
    "io/compat.py": [
        "datasets.arrow_dataset",
        "datasets.iterable_dataset",
        "datasets.packaged_modules",
        "datasets.features.features",
    ],
    "planning/compat.py": [
        "datasets.iterable_dataset",
        "torch.utils.data.dataloader",
        "torch.utils.data._utils.worker",
    ],
    "chat/compat.py": [
        f"transformers.{name}"
        for name in ("utils.chat_template_utils", "tokenization_utils_base", "modeling_utils", "training_args")
    ]
    + ["transformers.models.llava.processing_llava", "jinja2.compiler", "jinja2.runtime"],
    "trainers/compat.py": ["transformers.trainer", "transformers.training_args", "trl.trainer.grpo_trainer"],
    "hosts/compat.py": [*TRAINERS, "trl.trainer.grpo_trainer"],
}
# Names that only some of the supported releases have, and whether the installed one must.
EXPECTED = {
    "_run_exitfuncs": False,  # It has no Python source. tests/core/test_ending.py fails without it.
    "_update_attention_mask": False,
    "_sleep_on_threads_shutdown": is_at_least("datasets", 5, 2),
    "_defer_fsdp_gradient_reduction": is_at_least("transformers", 5, 27),
    "_is_stateful": not is_at_least("transformers", 5, 1),
    "_normalize_chat_messages": is_at_least("transformers", 5, 27),
    "_alias_reasoning_fields": is_at_least("transformers", 5, 27),
}
NOT_PRIVATE = {"_replace", "_make", "_asdict", "_fields", "_exit"}  # Of a named tuple, and of `os`.
# Endings of column and metric names, and keys of a saved Dataset's state.json and of MCP's content.
NOT_NAMES = {"_ids", "_token", "_loss", "_masked_accuracy", "_data_files", "_meta"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in NOT_PRIVATE | NOT_NAMES


def defined(tree):
    """Functions, classes, variables, and attributes that are set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) in ("self", "trainer"))


def mentioned(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg


HOOKS = {"_kept_columns", "_in_checkpoint", "_write_model", "_sampler_for"}
OURS = HOOKS | {name for file, tree in TREES.items() if file not in HOMES for name in defined(tree)}


def test_only_compat_modules_use_a_name_that_arrowfeed_does_not_define():
    others = {
        file: set(filter(is_private, mentioned(tree))) - OURS for file, tree in TREES.items() if file not in HOMES
    }
    assert {file: names for file, names in others.items() if names} == {}


def test_only_compat_modules_override_or_set_a_private_name_of_a_trainer():
    theirs = set(re.findall(r"(?:def |self\.)(_[a-z]\w*)", inspect.getsource(transformers.Trainer)))
    trees = [tree for file, tree in TREES.items() if file.startswith("trainers/") and file not in HOMES]
    assert {name for tree in trees for name in defined(tree)} & theirs == set()


@pytest.mark.parametrize("module", HOMES)
def test_every_private_name_of_a_compat_module_is_still_there(module):
    source = "".join(inspect.getsource(import_module(name)) for name in HOMES[module])
    methods = {
        item.name
        for node in TREES[module].body
        if isinstance(node, ast.ClassDef)
        for item in node.body
        if hasattr(item, "name")
    }
    names = set(filter(is_private, {*mentioned(TREES[module]), *methods})) - HOOKS
    assert names
    assert {name for name in names if EXPECTED.get(name, True) and not re.search(rf"\b{name}\b", source)} == set()


@pytest.mark.parametrize("module", TRAINERS)
def test_trl_has_what_the_sample_check_replaces(module):
    source = inspect.getsource(import_module(module))
    assert "logger = " in source and "with global_then_local_main_first()" in source


def test_the_steps_of_a_stream_have_the_names_that_are_looked_for():
    assert vars(datasets.iterable_dataset).keys() >= datasets_compat._SEEKABLE
    stream = datasets.Dataset.from_dict({"row": [0, 1]}).to_iterable_dataset(2).map(dict).filter(bool)
    assert datasets_compat.can_split(stream) and datasets_compat.can_seek(stream)
    assert not (datasets_compat.can_split(stream.shuffle()) or datasets_compat.can_seek(stream.shuffle()))


@pytest.mark.parametrize("family", ["rwkv", "mamba", "xlstm", "llama"])
def test_a_model_without_attention_is_known_to_be_recurrent(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    assert transformers_compat.has_only_attention(model) == (family == "llama")


def test_the_product_uses_no_test_tools():
    assert [file for file, tree in TREES.items() if "unittest" in set(mentioned(tree))] == []
