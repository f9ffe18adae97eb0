"""The top-level package loads lazily, and type checkers see the same names as Python does."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmarkov as jm


def run_script(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_import_loads_no_heavy_dependency_and_registers_fork_guard():
    run_script(
        "import sys, jaxmarkov\n"
        "assert not {'jax', 'numpy', 'pandas'} & sys.modules.keys()\n"
        "assert 'jaxmarkov.runtime.parallel' in sys.modules"
    )


def test_study_is_the_function_after_importing_the_subpackage_first():
    run_script(
        "from jaxmarkov.study import Estimator\n"
        "import jaxmarkov.study.api\n"
        "from jaxmarkov.study.api import study\n"
        "assert jaxmarkov.study is study"
    )


def test_type_checking_imports_match_lazy_exports():
    tree = ast.parse(Path(jm.__file__).read_text(encoding="utf-8"))
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    modules = {alias.name: node.module for node in block.body for alias in node.names}
    assert {name: modules[name] for name in modules.keys() - jm._LAZY_MODULES} == jm._LAZY_EXPORTS
    assert {*modules, "InputError"} == set(jm.__all__) == set(dir(jm))
    assert all(hasattr(jm, name) for name in jm.__all__)
    assert Path(jm.__file__).with_name("py.typed").is_file()


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'fitt'"):
        _ = jm.fitt
