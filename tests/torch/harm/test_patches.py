"""torch is changed only where a feature needs it, and `uninstall()` leaves it as it was."""

import pytest
import torch

import dualadam
from dualadam import patching
from dualadam.patches import for_torch
from dualadam.torch import LazyAdam
from tests.conftest import run_python
from tests.support.harness import Run, both_ways
from tests.support.setups import WITH_A_HEAD
from tests.support.tensors import assert_same

# This finds changes by looking at all of torch, and so does not rely on our list of them.
SCAN = """
import copy, sys, torch, torch._dynamo, torch.distributed as dist
from torch import nn

def scan():
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.split(".")[0] == "torch" else ():
            if type(value) is type(scan) or type(value) is type(len):
                found[name, key] = value
            elif issubclass(type(value), type):
                found.update(((value, x), y) for x, y in vars(value).items() if callable(y))
    found["attributes of Tensor"] = set(vars(torch.Tensor))
    found["foreach"] = list(torch.utils._foreach_utils._foreach_supported_types)
    found["hooks"] = len(nn.modules.module._global_parameter_registration_hooks)
    for operator in ("_has_compatible_shallow_copy_type", "linalg_vector_norm"):
        found[operator] = torch._C._dispatch_dump(f"aten::{operator}").count("registered at")
    return found

def changes(before):
    now = scan()
    added = [x for x in now.keys() - before.keys() if x[0] in (torch.optim.Optimizer, nn.Module)]
    return added + [x for x, y in before.items() if now.get(x) != y]

def train(convert=lambda x: x, rows=100_000):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(nn.Embedding(rows, 16)))
    optimizer = convert(torch.optim.Adam(model.parameters()))
    for step in range(2):
        optimizer.zero_grad()
        model(torch.tensor([step])).sum().backward()
        optimizer.step()
    return model, optimizer

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
expected = train()[0].module.weight
before = scan()
"""


def in_a_fresh_process(code, **env):
    return run_python(SCAN + "if True:" + code, **env)


@pytest.mark.slow
def test_importing_patches_nothing_and_uninstall_undoes_all():
    in_a_fresh_process("""
        import dualadam, dualadam.torch
        for name in dualadam.torch.__all__:
            getattr(dualadam.torch, name)
        assert changes(before) == ["hooks"], changes(before)  # those are public
        for _ in range(2):
            dualadam.install()
            dualadam.torch.enable_sparse_clipping()
            model, optimizer = train()
            assert optimizer.kernel_used(model.module.weight) == "numba"
            assert len(changes(before)) > 15
            dualadam.uninstall()
            assert changes(before) == [], changes(before)
            assert type(model.module.weight) is nn.Parameter
            torch.testing.assert_close(model.module.weight, expected)
            assert train()[0].module.weight.equal(expected)
    """)


@pytest.mark.slow
def test_a_script_with_no_table_gets_no_patch_that_tables_need():
    in_a_fresh_process("""
        import dualadam
        dualadam.install()
        train(rows=9)
        patched = {x[0] for x in changes(before) if type(x) is tuple}
        wrapper = nn.parallel.DistributedDataParallel
        classes = {torch.optim.Optimizer, nn.Module, wrapper, dist.Reducer}
        assert patched == {*classes, "torch.autograd"}, patched
        assert (nn.Module, "state_dict") not in changes(before)
    """)


@pytest.mark.slow
def test_off_replaces_nothing_and_programs_that_ask_for_a_report_go_on():
    result = in_a_fresh_process(
        """
        import dualadam
        from dualadam.torch import lazify
        model, optimizer = train(lazify)
        assert changes(before) == []
        assert model.module.weight.equal(expected)
        assert "DUALADAM=off" in optimizer.report()
        dualadam.install()
        model, optimizer = train()
        added = {name for _, name in changes(before)}
        assert added == {"report", "flush", "detach", "resize", "kernel_used"}
        assert "DUALADAM=off" in optimizer.report()
        optimizer.resize(model.module, keep=[0, 1])
        assert model.module.weight.equal(expected[:2])
        """,
        DUALADAM="off",
    )
    assert "dualadam" not in result.stderr


@pytest.mark.slow
def test_under_run_a_warning_of_ours_stops_no_script():
    code = """if True:
        import torch, torch._dynamo, warnings
        warnings.simplefilter("error")
        model = torch.nn.Embedding(100_000, 16, dtype=torch.bfloat16)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.tensor([1])).sum().backward()
        optimizer.step()
    """
    assert "dualadam leaves the parameter" in run_python("-m", "dualadam", "run", "-c", code).stderr


@pytest.mark.slow
def test_a_table_can_be_saved_at_exit_where_openmp_is_out_of_reach():
    """A pool of Python threads takes its place there, as on macOS and Windows."""
    result = run_python("""
        import atexit, torch
        from dualadam.kernels.cpu import threads
        from dualadam.torch import lazify
        threads._TORCH_LIBRARY = threads._TORCH_LIBRARY.with_suffix(".absent")
        torch.set_num_threads(2)
        model = torch.nn.Embedding.from_pretrained(torch.ones(100_000, 32), freeze=False)
        optimizer = lazify(torch.optim.AdamW(model.parameters(), 0.5, weight_decay=1))
        for step in range(2):
            optimizer.zero_grad()
            model(torch.tensor([0])).sum().backward()
            optimizer.step()
        atexit.register(lambda: print(model.weight[1:].unique().tolist()))
    """)
    assert result.stdout == "[0.25]\n"


def declared():
    values = list(vars(for_torch).values())
    values += [patch for patches in for_torch.GRAPHS.values() for patch in patches.values()]
    return [value for value in values if isinstance(value, patching.Patch)]


@pytest.mark.parametrize("patch", declared(), ids=lambda patch: patch.target)
def test_each_patch_fits_this_torch(patch):
    if "accelerator" in patch.target and not hasattr(torch.accelerator, "Graph"):
        pytest.skip("this release lacks the class")
    assert patch.probe() is None
    assert patch.reason.endswith(".")


def test_a_probe_refuses_a_function_with_other_parameters(monkeypatch):
    dualadam.uninstall()
    monkeypatch.setattr(torch.jit._recursive, "create_script_module_impl", lambda module: None)
    with pytest.raises(patching.MismatchError, match="takes no `nn_module`"):
        for_torch.SCRIPT_MODULE.apply(lambda stock: stock)
    assert not for_torch.SCRIPT_MODULE.is_applied


def test_undoing_keeps_a_patch_that_came_after_ours(always, monkeypatch):
    dualadam.uninstall()
    monkeypatch.setattr(torch.nn.Module, "state_dict", torch.nn.Module.state_dict)
    run = Run(WITH_A_HEAD, "lazify").train()
    ours = torch.nn.Module.state_dict
    torch.nn.Module.state_dict = lambda *args, **kwargs: ours(*args, **kwargs) | {"mine": 1}
    dualadam.uninstall()
    assert run.model.state_dict()["mine"] == 1


@pytest.mark.parametrize("when", ["between steps", "before the step"])
def test_training_goes_on_after_uninstall_and_can_be_lazified_again(when, always):
    def program(run):
        run.train()
        if when == "before the step":
            run.backward()
        dualadam.uninstall()
        run.optimizer.step()
        assert type(run.train().table) is torch.nn.Parameter
        run.lazify()
        return run.train(2)

    both_ways(WITH_A_HEAD, program, counts=(2, 0))


@pytest.mark.parametrize("catch_up", [False, True])
def test_our_own_class_takes_the_same_steps_after_uninstall(catch_up):
    def make(params):
        return LazyAdam(params, 0.05, auto_sparse=True, catch_up=catch_up)

    setup = WITH_A_HEAD.but(our_class=make)
    run = Run(setup, "our class").train()
    dualadam.uninstall()
    assert_same(run.train().table, Run(setup, "our class").train(6).table)


@pytest.mark.slow
def test_under_run_an_optimizer_can_be_made_within_compiled_code():
    code = """if True:
        import torch
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.compile(lambda x: torch.optim.Adagrad([x], 0.5), backend="eager")(weight)
        weight.sum().backward()
        optimizer.step()
        print(weight.tolist())
    """
    assert run_python("-m", "dualadam", "run", "-c", code).stdout == "[0.5, 0.5, 0.5]\n"


def test_uninstall_after_a_step_that_raised_leaves_no_table_out(always):
    def program(run):
        run.train().backward()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "lerp_", None)
            with pytest.raises(TypeError):
                run.optimizer.step()
        dualadam.uninstall()
        run.optimizer.state.clear()  # the stock step has counted a step that it did not take
        return run.train()

    both_ways(WITH_A_HEAD, program, counts=(3,))


@pytest.mark.parametrize("when", ["pre", "post"])
def test_uninstall_can_be_called_from_a_step_hook(when, always):
    def program(run):
        register = getattr(run.train().optimizer, f"register_step_{when}_hook")
        register(lambda *_: dualadam.uninstall())
        register(lambda *_: None)
        return run.train()

    both_ways(WITH_A_HEAD, program, counts=(3,) if when == "pre" else (4,))
