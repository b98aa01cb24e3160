"""Imports go one way, and the layers that only handle data stay clear of torch and TRL."""

import ast
from collections import defaultdict

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "plugin" / "arrowfeed"
WITHOUT_TORCH = ["core", "io", "schema", "chat", "tokens", "images", "rows", "engine", "settings", "tasks"]
WITHOUT_TORCH += ["planning", "hosts", "plain", "regenerate", "vocab", "inspection"]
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


def names_defined_in(nodes):
    """Yield what these statements of a module define, also under an `if`, a `try` or a `with`."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.comprehension | ast.Lambda):
            yield from names_defined_in(ast.iter_child_nodes(node))


def test_no_public_name_is_defined_in_two_modules():
    homes = defaultdict(list)
    for file in sorted(PACKAGE.rglob("*.py")):
        for name in set(names_defined_in(ast.parse(file.read_bytes()).body)):
            homes[name].append(str(file.relative_to(PACKAGE)))
    del homes["main"]  # Each command has one.
    assert {name: files for name, files in homes.items() if len(files) > 1 and not name.startswith("_")} == {}
