"""Imports go one way, and the layers that only handle data stay clear of torch and TRL."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "plugin" / "arrowfeed"
WITHOUT_TORCH = ["base", "store", "sources", "chat", "tokens", "rows", "prepare", "inspection", "vocab"]
LAYERS = [*WITHOUT_TORCH, "mlm", "draft", "trainers", "cli"]


def imports_of(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :]
    forbidden = (
        [f"arrowfeed.{name}" for name in later] + ["torch"] * (layer in WITHOUT_TORCH) + ["trl"] * ("trainers" in later)
    )
    assert [name for name in imports_of(layer) if any(f"{name}.".startswith(f"{each}.") for each in forbidden)] == []
