"""Imports run one way, and each backend stands without the other framework."""

import ast
import functools
import graphlib
import re

import pytest

from tests.conftest import ROOT, run_python

TORCH, TF = {"torch", "numba", "llvmlite", "triton"}, {"tensorflow", "keras"}
FORBIDDEN = {
    "dualadam.spec": {
        *TORCH,
        *TF,
        *(f"dualadam.{x}" for x in ("kernels", "torch", "tf", "parity")),
    },
    "dualadam.kernels": {*TF, "dualadam.torch", "dualadam.tf", "dualadam.parity"},
    "dualadam.torch": {*TF, "dualadam.tf", "dualadam.parity"},
    "dualadam.tf.core": {"keras", "tf_keras"},
    "dualadam.tf.legacy": {"keras"},
    "dualadam.tf": {*TORCH, "dualadam.torch", "dualadam.kernels", "dualadam.parity"},
}


@functools.cache
def source_files():
    files = [*(ROOT / "dualadam").rglob("*.py"), *(ROOT / "dualadam/kernels").rglob("*.py")]
    names = {".".join(x.relative_to(ROOT).with_suffix("").parts): x for x in files}
    return {name.removesuffix(".__init__"): file for name, file in names.items()}


@functools.cache
def imports():
    """For each of our modules, all that it imports, within functions and for types too."""
    modules = source_files()
    graph = {name: set() for name in modules}
    for name, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parts = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {part if part in modules else node.module for part in parts}
            elif isinstance(node, ast.Constant) and node.value in modules and "." in node.value:
                graph[name].add(node.value)  # for `importlib`
    return graph


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way(package):
    imported = {y for x, ys in imports().items() if within(x, [package]) for y in ys}
    assert imported
    assert [name for name in imported if within(name, FORBIDDEN[package])] == []


TORCH_FOLDERS = (
    "_private",
    "gradients",
    "state",
    "core",
    "features",
    "bags",
    "distributed",
    "engine",
)
LAYERS = [
    [f"dualadam.torch.{name}" for name in TORCH_FOLDERS],
    [f"dualadam.kernels.{name}" for name in ("contract", "eager", "cpu", "gpu")],
    [f"dualadam.tf.{name}" for name in ("_private", "core")],
]


@pytest.mark.parametrize("folders", LAYERS, ids=["torch", "kernels", "tf"])
def test_a_folder_imports_only_from_those_before_it(folders):
    package = folders[0].rpartition(".")[0]
    for number, folder in enumerate(folders):
        imported = {y for x, ys in imports().items() if within(x, [folder]) for y in ys}
        assert imported
        ours = [name for name in imported if within(name, [package])]
        assert [name for name in ours if not within(name, folders[: number + 1])] == []


def test_no_result_can_depend_on_the_caller_or_the_heap():
    """Three modules look at frames. All that two of them give is a string for a message.

    `other_threads` leaves out the caller's own thread, and can only make a lazy step a dense one.
    """
    modules = {"dis", "opcode", "traceback"}
    names = r"_getframe|currentframe|inspect\.stack|\bf_(back|code|lasti|locals)\b|\btb_frame"
    names += r"|\bgc\.(?!collect\()|from gc"
    ours = list(imports())
    assert [name for name in ours if imports()[name] & modules] == ["dualadam.spec.tracing"]
    sources = {name: source_files()[name].read_text() for name in ours}
    # Dynamo's translator is no frame: this is the function that it has been asked to compile.
    dynamo = "dualadam.torch._private.dynamo"
    sources[dynamo] = sources[dynamo].replace("root_tx.f_code", "", 1)
    # These say when garbage is collected, and show nothing of the heap.
    timing = r"gc\.(isenabled|enable|disable|freeze|unfreeze|get_freeze_count)\("
    sources["dualadam.collector"] = re.sub(timing, "", sources["dualadam.collector"])
    looking = [name for name in ours if re.search(names, sources[name])]
    assert sorted(looking) == [
        "dualadam.spec.tracing",
        "dualadam.torch._private.call_site",
        "dualadam.torch._private.other_threads",
    ]


def test_the_diagram_of_the_architecture_matches_the_code():
    page = (ROOT / "docs/architecture.md").read_text()
    drawn = {
        x: set(ys.split(", ")) for x, ys in re.findall(r"(?m)^.{15}(\w+) +──► ([\w, ]+)$", page)
    }
    parts, actual = {*drawn, "spec"}, {}
    for name, imported in imports().items():
        if (part := name.removeprefix("dualadam.").partition(".")[0]) in parts:
            others = {x.split(".")[1] for x in imported if x.startswith("dualadam.")} & parts
            actual.setdefault(part, set()).update(others - {part})
    assert actual == drawn | {"spec": set()}


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 80


def test_the_package_and_the_kit_import_no_framework():
    run_python("""
        import sys, dualadam, dualadam.parity, dualadam.reference
        assert not {"torch", "tensorflow", "keras", "numba", "triton"} & set(sys.modules)
    """)


@pytest.mark.parametrize(("package", "framework"), [("torch", "torch"), ("tf", "tensorflow")])
def test_a_missing_framework_names_the_extra(package, framework):
    code = f"import sys; sys.modules[{framework!r}] = None; import dualadam.{package}"
    assert f'pip install ".[{package}]"' in run_python(code, check=False).stderr


@pytest.mark.slow
def test_keras_on_another_backend():
    result = run_python("from dualadam.tf import LazyAdam", check=False, KERAS_BACKEND="torch")
    assert "Set KERAS_BACKEND=tensorflow" in result.stderr


@pytest.mark.parametrize("first", ["dualadam.tf", "tensorflow"])
def test_the_releases_of_tensorflow_that_triton_would_crash(first, tmp_path):
    """With stand-ins for both, which only say which releases they are."""
    for name, release in (("tensorflow", "2.21.0"), ("triton", "3.7.0")):
        (tmp_path / f"{name}.py").write_text(f"print({name!r})")
        (info := tmp_path / f"{name}-{release}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}")
    code = f"import sys; sys.modules['keras'] = sys.modules['torch'] = None; import {first}"
    result = run_python(f"{code}, dualadam.torch", check=False, PYTHONPATH=f"{tmp_path}:{ROOT}")
    refused = "Put `import triton` before" in result.stderr
    expected = (
        (["tensorflow"], True) if first == "tensorflow" else (["triton", "tensorflow"], False)
    )
    assert (result.stdout.split(), refused) == expected


@pytest.mark.slow
def test_triton_loads_after_tensorflow():
    run_python("""
        import dualadam.tf, dualadam.torch, torch
        dualadam.torch.LazyAdam([torch.ones(1)])
        import dualadam.kernels.gpu
    """)


def test_only_a_table_writes_its_own_attributes():
    """The backend calls a `Table` "table" or "owner". Its `tally` is the report, and no state."""
    written = set()
    for name, file in source_files().items():
        if not within(name, ["dualadam.torch"]):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                holder = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
                if holder in ("table", "owner"):
                    written.add(node.attr)
    assert written == {"grad"}  # the exchange between ranks calls a parameter "table"
