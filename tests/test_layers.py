"""Imports go one way, and the layers that only handle data stay clear of torch and TRL."""

import ast
from collections import Counter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "plugin" / "arrowfeed"
WITHOUT_TORCH = ["core", "io", "schema", "chat", "tokens", "images", "rows", "engine", "settings", "tasks"]
WITHOUT_TORCH += ["planning", "hosts", "regenerate", "vocab", "inspection"]
LAYERS = [*WITHOUT_TORCH, "training", "route", "trainers", "cli"]


def imports_in(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offending(layer, forbidden, nodes_of):
    return [
        f"{file.relative_to(PACKAGE)}: {name}"
        for file in (PACKAGE / layer).rglob("*.py")
        for name in imports_in(nodes_of(ast.parse(file.read_bytes())))
        if any(f"{name}.".startswith(f"{each}.") for each in forbidden)
    ]


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    later = [f"arrowfeed.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert offending(layer, later, ast.walk) == []


@pytest.mark.parametrize("layer", WITHOUT_TORCH)
def test_the_data_layers_load_without_torch_and_trl(layer):
    assert offending(layer, ["torch", "trl", "accelerate"], lambda module: module.body) == []


def test_no_two_public_classes_share_a_name():
    trees = (ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
