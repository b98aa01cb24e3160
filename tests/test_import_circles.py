"""No module imports itself through others, even inside a function or only for its annotations."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT

SOURCE = ROOT / "plugin"
MODULES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (SOURCE / "arrowfeed").rglob("*.py")
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_the_package_has_no_import_circle():
    imports = {name: MODULES.keys() & set(imported_by(file)) for name, file in MODULES.items()}
    assert "arrowfeed.io.cards" in imports["arrowfeed.io.listing"], "Imports inside functions must count."
    TopologicalSorter(imports).prepare()  # It raises an error that lists the circle.
