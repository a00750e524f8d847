"""Imports run one way, and each backend stands without the other framework."""

import ast
import re

import pytest

from tests.conftest import ROOT, run_python

TORCH, TF = {"torch", "numba", "llvmlite", "triton"}, {"tensorflow", "keras"}
FORBIDDEN = {
    "dualadam/spec": {
        *TORCH,
        *TF,
        *(f"dualadam.{x}" for x in ("kernels", "torch", "tf", "parity")),
    },
    "kernels": {*TF, "dualadam.torch", "dualadam.tf", "dualadam.parity"},
    "dualadam/torch": {*TF, "dualadam.tf", "dualadam.parity"},
    "dualadam/tf": {*TORCH, "dualadam.torch", "dualadam.kernels", "dualadam.parity"},
}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    imported = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {f"{prefix}{alias.name}." for alias in node.names}
    assert imported
    assert [x for x in imported if x.startswith(tuple(f"{y}." for y in FORBIDDEN[folder]))] == []


def test_a_kernel_names_no_rule():
    source = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.py"))
    assert re.findall(r"(?i)\b(?:adam|amsgrad|adagrad|momentum|qhm|exp_avg)\w*", source) == []


def test_the_package_and_the_kit_import_no_framework():
    run_python("""
        import sys, dualadam, dualadam.parity, dualadam.reference
        assert not {"torch", "tensorflow", "keras", "numba", "triton"} & set(sys.modules)
    """)


@pytest.mark.parametrize(("package", "framework"), [("torch", "torch"), ("tf", "tensorflow")])
def test_a_missing_framework_names_the_extra(package, framework):
    code = f"import sys; sys.modules[{framework!r}] = None; import dualadam.{package}"
    assert f'pip install ".[{package}]"' in run_python(code, check=False).stderr


def test_keras_on_another_backend():
    result = run_python("import dualadam.tf", check=False, KERAS_BACKEND="torch")
    assert "Set KERAS_BACKEND=tensorflow" in result.stderr


def test_triton_loads_after_tensorflow():
    run_python("""
        import dualadam.tf, dualadam.torch, torch
        dualadam.torch.LazyAdam([torch.ones(1)])
        import dualadam.kernels.gpu
    """)
