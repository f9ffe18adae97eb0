"""Imports point down the layers, and no modules import one another in a cycle."""

import ast
import graphlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "validation", "core", "runtime", "data", "results", "inference", "models"),
    *("nonparametric", "discrete", "continuous", "conversion", "economics", "study", "report", "cli"),
]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxmarkov").rglob("*.py")
}


def list_imports(module):
    """Return the modules that `module` imports, inside functions and for type checking too."""
    imported = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            imported.update(name if name in PATHS else node.module for name in names)
    return imported


IMPORTS = {
    module: list_imports(module) for module in PATHS if module not in ("jaxmarkov", "jaxmarkov.__main__")
}


def get_rank(module):
    return LAYERS.index(module.split(".")[1])


def test_no_layer_imports_a_higher_one():
    upward = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports & IMPORTS.keys()
        if get_rank(imported) > get_rank(module)
    ]
    assert upward == []


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # raises CycleError
    assert set(IMPORTS) <= set(order)


def test_core_imports_only_jax_and_optax():
    allowed = {"jax", "optax", "jaxmarkov", *sys.stdlib_module_names}
    imported = {name for module in IMPORTS if module.startswith("jaxmarkov.core") for name in IMPORTS[module]}
    assert {name for name in imported if name.split(".")[0] not in allowed} == set()
    assert [name for name in imported if name in IMPORTS and not name.startswith("jaxmarkov.core")] == []
