"""Under catch-up, every way of reading or writing a table or its state is the dense optimizer's."""

import copy
import gc
import io
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

# The GPU check collects this folder with few packages.
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dualadam.torch import LazyAdamW, lazify
from tests.conftest import run_python
from tests.torch_backend.helpers import counts, error, table

pytestmark = pytest.mark.usefixtures("any_size")
ROWS, ALL = 50, torch.arange(50)
INITIAL = table(ROWS, 4, dtype=torch.float64).detach()
recurring = pytest.mark.filterwarnings("ignore:dualadam visits all")


@pytest.fixture(params=["lazify", "sparse"])
def way(request):
    """The two ways to catch-up: one line on a stock model, or the option and `sparse=True`."""
    return request.param


class Run:
    def __init__(self, way="dense"):
        self.model = torch.nn.Embedding.from_pretrained(
            INITIAL.clone(), False, sparse=way == "sparse"
        )
        if way == "sparse":
            self.optimizer = LazyAdamW([self.weight], 0.02, eps_mode="torch", catch_up=True)
        else:
            self.optimizer = torch.optim.AdamW([self.weight], 0.02)
        if way == "lazify":
            self.optimizer = lazify(self.optimizer)
        self.steps = 0

    @property
    def weight(self):
        return self.model.weight

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    def train(self, steps=6, look_up=None):
        for _ in range(steps):
            self.steps += 1
            ids = torch.randint(ROWS, (4,), generator=torch.Generator().manual_seed(self.steps))
            self.optimizer.zero_grad()
            ((self.model if look_up is None else look_up)(ids) - 1).square().sum().backward()
            self.optimizer.step()
        return self


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, check_dtype=False)


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    assert b"dualadam" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def evaluate(run):
    with torch.inference_mode():
        return run.model(input=ALL.int()).clone()


def share_data(run):
    other = torch.nn.Parameter(INITIAL.clone())
    other.data = run.weight.data
    return other.clone()


READS = {
    "lookup": evaluate,
    "weight": lambda run: run.weight * 1,
    "product": lambda run: INITIAL @ run.weight.T,
    "keyword": lambda run: functional.linear(input=INITIAL, weight=run.weight),
    "in a list": lambda run: torch.cat([INITIAL, run.weight]),
    "data": lambda run: run.weight.data.clone(),
    "data rows": lambda run: run.weight.data[[1, -2]],
    "detach": lambda run: run.weight.detach().clone(),
    "numpy": lambda run: torch.tensor(run.weight.detach().numpy()),
    "tolist": lambda run: torch.tensor(run.weight.tolist(), dtype=torch.float64),
    "one row": lambda run: run.weight[7].clone(),
    "slice": lambda run: run.weight[3:30].clone(),
    "mask": lambda run: run.weight[ALL % 2 == 0],
    "rows": lambda run: run.weight[ALL.view(5, 10) - 20, :],
    "index_select": lambda run: run.weight.index_select(0, ALL),
    "columns": lambda run: run.weight.index_select(1, ALL[:2]),
    "bags": lambda run: functional.embedding_bag(ALL.view(5, 10), run.weight),
    "iteration": lambda run: torch.stack(list(run.weight)),
    "copied into": lambda run: torch.empty_like(INITIAL).copy_(run.weight),
    "tensor of data": lambda run: torch.as_tensor(run.weight.data, dtype=torch.float32),
    "data of another": share_data,
    "new parameter": lambda run: torch.nn.Parameter(run.weight).clone(),
    "parameter of data": lambda run: torch.nn.Parameter(run.weight.data).clone(),
    "vmap": lambda run: torch.vmap(run.model)(ALL),
    "vmap of rows": lambda run: torch.vmap(torch.sum)(run.weight),
    "func.grad": lambda run: torch.func.grad(lambda x: x["w"].square().sum())({"w": run.weight})[
        "w"
    ],
    "within func.grad": lambda run: torch.func.grad(lambda x: (run.model(ALL) * x).sum())(INITIAL),
    "new_tensor": lambda run: run.weight.new(run.weight).clone(),
    "as_subclass": lambda run: run.weight.as_subclass(torch.Tensor).clone(),
    "state_dict": lambda run: run.model.state_dict()["weight"].clone(),
    "deepcopy": lambda run: copy.deepcopy(run.model).weight,
    "pickle": lambda run: through_torch_save(run.model).weight,
    "safetensors": lambda run: safetensors.load(safetensors.save({"w": run.weight}))["w"],
    "flush": lambda run: (getattr(run.optimizer, "flush", list)(), run.weight * 1)[1],
    "slot": lambda run: run.state["exp_avg"] * 1,
    "slot rows": lambda run: run.state["exp_avg_sq"][ALL],
    "saved slot": lambda run: through_torch_save(run.state)["exp_avg"],
    "optimizer state_dict": lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"].clone(),
    "optimizer copy": lambda run: next(iter(copy.deepcopy(run.optimizer).state)),
}
WRITES = {
    "in place": lambda run: run.weight.mul_(0.5),
    "through data": lambda run: run.weight.data.add_(0.1),
    "assigned data": lambda run: setattr(run.weight, "data", functional.normalize(run.weight.data)),
    "some rows": lambda run: run.weight.__setitem__(ALL[::3], 0.25),
    "rows of data": lambda run: run.weight.data.__setitem__(
        ALL[::4], run.weight.data[ALL[::4]] * 2
    ),
    "a row": lambda run: run.weight[5].zero_(),
    "init": lambda run: torch.nn.init.constant_(run.weight, 0.3),
    "out": lambda run: torch.neg(INITIAL, out=run.weight),
    "foreach": lambda run: torch._foreach_mul_([run.weight], 2.0),
    "max_norm": lambda run: functional.embedding(ALL[::2], run.weight, max_norm=0.05),
    "load_state_dict": lambda run: run.model.load_state_dict({"weight": INITIAL}),
    "cast and back": lambda run: run.model.float().double(),
    "slot": lambda run: run.state["exp_avg"].zero_(),
    "new slot": lambda run: run.state.update(exp_avg=INITIAL.clone()),
    "step": lambda run: run.state.update(step=run.state["step"] + 100),
    "set_": lambda run: run.weight.set_(run.weight * 2),
    "no state": lambda run: run.optimizer.state.clear(),
    "reload": lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict())),
    "betas": lambda run: run.optimizer.param_groups[0].update(betas=(0.8, 0.99)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_sees_current_rows(read, way):
    ours, dense = Run(way).train(), Run().train()
    assert counts(ours.optimizer) == (6, 0, 0)
    result = read(ours)
    assert type(result) in (torch.Tensor, torch.nn.Parameter)
    assert_close(result, read(dense))
    del result
    assert_close(ours.train().weight, dense.train().weight)
    assert counts(ours.optimizer)[:2] == (12, 0)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_lands_on_current_rows(write, way):
    ours, dense = Run(way).train(), Run().train()
    with torch.no_grad():
        write(ours), write(dense)
    assert_close(ours.train().weight, dense.train().weight)
    assert counts(ours.optimizer)[:2] == (12, 0)


@recurring
def test_any_mix_of_steps_reads_and_writes(way):
    names = st.sampled_from([*(("read", x) for x in READS), *(("write", x) for x in WRITES)])

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.integers(1, 4) | names, max_size=16))
    def holds(actions):
        runs = Run(way).train(1), Run().train(1)
        for action in actions:
            if isinstance(action, int):
                for run in runs:
                    run.train(action)
            elif action[0] == "read":
                assert_close(*map(READS[action[1]], runs))
            else:
                for run in runs:
                    with torch.no_grad():
                        WRITES[action[1]](run)
                    run.train(action[1] == "no state")
        assert_close(runs[0].weight, runs[1].weight)

    holds()


def test_metadata_and_lookups_flush_nothing(way):
    run = Run(way).train()
    weight = run.weight
    assert (type(weight.grad) is torch.Tensor and weight.grad.is_sparse) == (way == "sparse")
    _ = weight.shape, weight.data.device, weight.grad, len(weight), weight.numel(), weight.dtype
    _ = torch.ones(1).to(weight), torch.zeros_like(weight), weight.new_tensor([1]), evaluate(run)
    _ = run.state["exp_avg"].shape, weight.data[ALL]
    assert counts(run.optimizer) == (6, 0, 0)
    weight.sum()
    assert counts(run.optimizer) == (6, 0, 1)


@pytest.mark.filterwarnings("ignore")
def test_every_method_and_property_of_a_tensor_sees_current_rows():
    """torch calls no hook for some of them, and may add more of those."""
    current, checked = Run().train(2).weight.detach(), 0
    for name in sorted(set(dir(torch.Tensor)) - {"backward", "share_memory_", "dim_order"}):
        if name.startswith("_") or (name.endswith("_") and name != "neg_"):
            continue

        def use(tensor, name=name):
            torch.manual_seed(0)
            value = getattr(tensor, name)
            return value() if callable(value) else value

        try:
            expected = use(current.clone())
        except Exception:
            continue  # it needs arguments, or another kind of tensor
        if torch.is_tensor(expected) and expected.is_floating_point():
            run = Run("sparse").train(2)
            with torch.no_grad():
                actual = use(run.weight)
            torch.testing.assert_close(
                actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True, msg=name
            )
            checked += 1
    assert checked > 100


def test_a_parametrization_that_is_added_later(way):
    runs = Run(way).train(), Run().train()
    for run in runs:
        torch.nn.utils.parametrize.register_parametrization(
            run.model, "weight", torch.nn.Identity()
        )
    assert_close(runs[0].train().weight, runs[1].train().weight)


def test_a_hook_that_sometimes_makes_the_gradient_dense():
    runs = Run("lazify"), Run()
    for run in runs:
        run.weight.register_hook(lambda grad, run=run: grad if run.steps % 4 else grad + 0.1)
    assert_close(runs[0].train(12).weight, runs[1].train(12).weight)


def test_backward_for_some_inputs_stays_lazy(way):
    runs = Run(way).train(), Run().train()
    for run in runs:
        run.optimizer.zero_grad()
        run.model(ALL[:4]).sum().backward(inputs=[run.weight])
        run.optimizer.step()
    assert counts(runs[0].optimizer) == (7, 0, 0)
    assert_close(runs[0].weight, runs[1].weight)


def test_a_table_whose_tensor_is_swapped_stays_watched(way):
    runs = Run(way).train(), Run().train()
    for run in runs:
        run.optimizer.zero_grad()
        torch.utils.swap_tensors(run.weight, torch.nn.Parameter(run.weight * 2))
    assert_close(runs[0].train().weight, runs[1].train().weight)
    assert counts(runs[0].optimizer)[0] >= 11


def test_a_layer_call_beside_a_functional_lookup(way):
    def run(way):
        made = Run(way)
        tied = lambda ids: functional.embedding(ids // 2, made.weight, sparse=way == "sparse")  # noqa: E731
        return made.train(20, lambda ids: made.model(ids) * tied(ids))

    assert error(run(way).weight, run("dense").weight, INITIAL) <= 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_looks_rows_up_again(reentrant, way):
    def run(way):
        made, one = Run(way), torch.ones((), requires_grad=True)
        part = lambda ids, one: made.model(ids).sin() * one  # noqa: E731
        made.train(8, lambda ids: checkpoint(part, ids, one, use_reentrant=reentrant))
        loss = checkpoint(part, ALL, one, use_reentrant=False).sum()
        return torch.autograd.grad(loss, made.weight)[0].to_dense()

    assert_close(run(way), run("dense"))


def test_a_backward_pass_that_follows_another_step(way):
    runs = Run(way).train(), Run().train()
    for run in runs:
        for loss in [run.model(ids).sum() for ids in ALL[:8].split(4)]:
            run.optimizer.zero_grad()
            loss.backward()
            run.optimizer.step()
    assert_close(runs[0].weight, runs[1].weight)


def test_a_constraint_at_every_step_warns_once_with_its_line(way):
    def run(way):
        made = Run(way)
        for _ in range(20):
            made.train(1)
            made.weight.data = functional.normalize(made.weight.data)
        return made

    with pytest.warns(UserWarning, match=r"visits all .*`.data` at .*test_reads.py:\d+") as seen:
        ours = run(way)
    assert len(seen) == 1
    assert_close(ours.weight, run("dense").weight)
    assert counts(ours.optimizer)[1] >= 17
    assert counts(ours.train(10).optimizer)[0] >= 10  # lazy again once the constraint stops


# What cannot be watched.


@pytest.mark.parametrize(
    "alias",
    [
        lambda run: run.weight.detach(),
        lambda run: run.weight.data,
        lambda run: run.model.state_dict()["weight"],
        lambda run: run.weight.detach().numpy(),
        lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"],
    ],
    ids=["detach", "data", "state_dict", "numpy", "optimizer state_dict"],
)
def test_a_table_stays_current_while_an_alias_lives(alias, way):
    ours, dense = Run(way).train(), Run().train()
    kept = alias(ours), alias(dense)
    with pytest.warns(UserWarning, match="another tensor shares its memory"):
        ours.train(), dense.train()
    assert_close(*map(torch.as_tensor, kept))
    del kept
    assert counts(ours.train().optimizer)[:2] == (12, 6)


def test_after_attach_aliases_are_trusted_but_a_write_through_one_is_refused():
    run, dense = Run("sparse"), Run().train()
    alias = run.weight.detach()
    run.optimizer.attach(run.model)
    assert counts(run.train().optimizer) == (6, 0, 0)
    assert error(alias, dense.weight, INITIAL) > 1e-2
    run.optimizer.flush()
    assert_close(alias, dense.weight)
    run.train()
    alias.mul_(2)
    with pytest.raises(RuntimeError, match="earlier alias"):
        run.train()
    # From there on, catch-up follows a dense run again.
    dense.model.load_state_dict(run.model.state_dict())
    dense.optimizer.load_state_dict(
        copy.deepcopy(run.optimizer.state_dict())
        | {"param_groups": dense.optimizer.state_dict()["param_groups"]}
    )
    dense.steps = run.steps
    assert_close(run.train().weight, dense.train().weight)


@recurring
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda x: torch.jit.trace(x, ALL)])
def test_a_torchscript_module_sees_current_rows(convert, way):
    ours, dense = Run(way).train(), Run().train()
    scripted = convert(ours.model)
    assert_close(scripted(ALL), dense.weight)
    ours.train(), dense.train()
    assert_close(scripted(ALL), dense.weight)
    assert_close(ours.train(6, scripted).weight, dense.train().weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_training_on_rows_that_were_read_unseen_is_refused(sparse, way):
    run, expected = Run(way).train(), Run().train().weight

    def unseen(ids):
        seen = run.model(ids)
        with torch._C.DisableTorchFunctionSubclass():  # as C++ code would
            return seen * functional.embedding(ALL[-4:], run.weight, sparse=sparse)

    with pytest.raises(ValueError, match="rows that were out of date"):
        run.train(1, unseen)
    assert_close(run.weight, expected)


@recurring
@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_evaluator_sees_current_rows_and_changes_nothing(shared, way):
    ours, dense = Run(way).train(), Run().train()
    if shared:
        ours.optimizer.zero_grad()  # torch cannot share a sparse gradient
        ours.model.share_memory()
    ours.train(), dense.train()
    if not (child := os.fork()):
        os._exit(int((evaluate(ours) - dense.weight).abs().max() > 1e-6))
    assert os.waitpid(child, 0)[1] == 0
    assert_close(ours.train().weight, dense.train().weight)


@pytest.mark.parametrize("read", ["lookup", "state_dict", "optimizer state_dict"])
def test_a_reader_on_another_thread_changes_no_bit(read, way):
    ours, alone, dense = Run(way).train(), Run(way).train(), Run().train()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(READS[read], ours).result(), READS[read](dense))
        done = threading.Event()

        def keep_reading():
            while not done.wait(1e-4):
                READS[read](ours)

        reader = pool.submit(keep_reading)
        try:
            ours.train(100)
        finally:
            done.set()
        reader.result()
    assert ours.weight.equal(alone.train(100).weight)


@recurring
def test_a_thread_that_uses_the_table_whole_changes_only_the_rounding(way):
    ours, done = Run(way), threading.Event()

    def keep_reading():
        while not done.wait(1e-3):
            ours.weight.sum()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            ours.train(100)
        finally:
            done.set()
        reader.result()
    assert error(ours.weight, Run().train(100).weight, INITIAL) <= 1e-5


# Leaving.


@pytest.mark.parametrize("dropped", [False, True], ids=["detached", "dropped"])
def test_the_model_is_left_plain_and_current(dropped, way):
    run, dense = Run(way).train(), Run().train()
    slot = weakref.ref(run.state["exp_avg"])
    gc.disable()  # so that a reference cycle would show
    try:
        if dropped:
            del run.optimizer
            assert slot() is None
        else:
            run.optimizer.detach()
            assert type(slot()) is torch.Tensor
    finally:
        gc.enable()
    assert type(run.weight) is torch.nn.Parameter
    assert pickle.dumps(vars(run.weight)) == pickle.dumps({})
    assert not run.weight._backward_hooks
    assert not run.weight._post_accumulate_grad_hooks
    assert_close(run.weight, dense.weight)
    if not dropped:
        assert_close(run.train().weight, dense.train().weight)


def test_a_stock_optimizer_can_take_over_a_watched_table():
    runs = Run("lazify").train(), Run().train()
    kept = [run.optimizer for run in runs]
    for run in runs:
        run.optimizer = torch.optim.RMSprop([run.weight])
        run.train()
    for run, optimizer in zip(runs, kept, strict=True):
        run.optimizer = optimizer
    assert_close(runs[0].train().weight, runs[1].train().weight)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_current_and_loads_without_us(strict, way, tmp_path):
    program = torch.export.export(Run(way).train().model, (ALL,), strict=strict)
    assert_close(program.module()(ALL), Run().train().weight)
    run = Run(way).train()
    program = torch.export.export(run.model, (ALL,), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    assert b"dualadam.torch" not in (tmp_path / "model.pt2").read_bytes()
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert type(loaded.state_dict["weight"]) is torch.nn.Parameter
    assert_close(loaded.module()(ALL), Run().train().weight)


def test_constructing_an_optimizer_leaves_forked_children_able_to_train():
    run_python("""
        import os, torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        _setup_privateuseone_for_python_backend()  # autograd now counts a device, as with a card
        from dualadam.torch import LazyAdam
        model = torch.nn.Embedding(10, 4, sparse=True)
        optimizer = LazyAdam(model.parameters(), kernel="eager")
        if not os.fork():
            model(torch.tensor([1])).sum().backward()
            os._exit(0)
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
