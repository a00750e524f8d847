"""A release of torch that has renamed any one private name of ours still gives the stock result.

Deleting a name would break torch itself, which a real release does not do. So the name is changed
in *our* source as that is imported, which comes to the same. Each case runs in a forked child.
"""

import ast
import importlib.machinery
import io
import os
import re
import sys
import warnings

import pytest

from tests.conftest import ROOT, run_python

BACKEND = ROOT / "dualadam/torch"
FILES = [*BACKEND.rglob("*.py"), ROOT / "dualadam/patches/for_torch.py"]
FILES.append(ROOT / "dualadam/torch_layers.py")
PRIVATE = re.compile(r"(?<!\w)_[A-Za-z]\w*")


def private_names():
    """Those that the backend reaches by a dot, an import or a string, and does not define."""
    used, defined = set(), {"_replace", "_fields", "_getframe"}  # these three are Python's
    for file in FILES:
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(
                    name, ast.Store()
                ):
                    defined.add(name)
                case ast.FunctionDef(name) | ast.ClassDef(name) if "shallow_copy" not in name:
                    defined.add(name)
                case ast.Attribute(_, name):
                    used.add(name)
                case ast.ImportFrom(module, names) if module.startswith("torch"):
                    used.update(PRIVATE.findall(" ".join([module, *(x.name for x in names)])))
                case ast.Constant(str(text)) if " " not in text:
                    used.update(PRIVATE.findall(text))
    ours = ("_dualadam", "_placeholder", "_plain_tables", "_WithoutTables")
    return sorted(x for x in used - defined if PRIVATE.fullmatch(x) and not x.startswith(ours))


def rename_in_our_source(name):
    compile_file = importlib.machinery.SourceFileLoader.get_code
    paths = set(map(str, FILES))

    def get_code(loader, module):
        if loader.path in paths and name in (source := loader.get_source(module)):
            return compile(re.sub(rf"(?<!\w){name}\b", f"{name}_gone", source), loader.path, "exec")
        return compile_file(loader, module)

    importlib.machinery.SourceFileLoader.get_code = get_code


def program(convert):
    """Ordinary training that also crosses each border: DDP, compiling, saving and TorchScript."""
    import torch
    from torch import nn

    from tests.support import torchscript

    torch.manual_seed(0)
    layers = nn.Embedding(50_000, 32), nn.Linear(32, 1)
    model = nn.Sequential(*layers).double()
    wrapper = nn.parallel.DistributedDataParallel(model)
    optimizer = convert(torch.optim.Adam(model.parameters(), 0.05))
    compiled = torch.compile(layers[0], backend="eager", fullgraph=True)
    for step in range(4):
        optimizer.zero_grad()
        ids = torch.tensor([step, 7, 7])
        loss = layers[1](compiled(ids)) if step == 2 else wrapper(ids)
        (loss - 1).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    is_lazy = type(layers[0].weight) is not nn.Parameter
    torchscript.save(torchscript.trace(model, ids), file := io.BytesIO())
    saved = torchscript.load(io.BytesIO(file.getvalue())).state_dict()["0.weight"][:9]
    return is_lazy, (saved, optimizer.state_dict()["state"][0]["exp_avg"][:9])


def check(name, expected, through_install):
    import torch

    import dualadam

    if name:
        rename_in_our_source(name)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if through_install:
            dualadam.install()
            is_lazy, result = program(lambda optimizer: optimizer)
        else:
            is_lazy, result = program(importlib.import_module("dualadam.torch").lazify)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-6)
    assert sum("dualadam has failed" in str(x.message) for x in seen) <= 1
    return is_lazy


def main(names):
    import torch
    import torch.distributed as dist

    from dualadam.kernels.cpu.job import worker

    torch.set_num_threads(1)  # a forked child would hang in OpenMP

    def in_a_group(action):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        result = action()
        dist.destroy_process_group()
        return result

    # The children start with the compiler's imports done, and with the kernels compiled.
    _, expected = in_a_group(lambda: program(lambda optimizer: optimizer))
    assert in_a_group(lambda: check(None, expected, through_install=False))
    sys.modules["dualadam"].uninstall()
    torch.compiler.reset()
    sys.modules["dualadam.torch.features.lookup_operator"]._library._destroy()
    for module in list(sys.modules):
        if module.startswith(("dualadam.torch", "dualadam.patches")):
            del sys.modules[module]
            vars(sys.modules["dualadam"]).pop(module.split(".")[1], None)
    assert worker.cache_info().currsize

    for number, name in enumerate(["_nothing", *names]):
        if not (child := os.fork()):
            try:
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                print(name, "lazy" if check(name, expected, number % 2) else "stock", flush=True)
            except BaseException as error:
                print(name, "FAILED", repr(error)[:300].replace("\n", " "), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(name, "FAILED with status", status, flush=True)


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
def test_each_private_name_can_go(half):
    names = private_names()[half::2]
    assert len(names) > 45
    printed = run_python("-m", __name__, *names, timeout=900).stdout
    outcomes = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert list(outcomes) == ["_nothing", *names]
    assert {name: x for name, x in outcomes.items() if x not in ("lazy", "stock")} == {}
    assert outcomes["_nothing"] == "lazy"
    assert list(outcomes.values()).count("stock") > 25


if __name__ == "__main__":
    main(sys.argv[1:])
