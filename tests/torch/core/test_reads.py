"""Under catch-up, every way of reading or writing a table or its state is the dense optimizer's."""

import copy
import ctypes
import io

import pytest
import torch

# The GPU check collects this folder with few packages.
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.harness import AtLeast, Run, both_ways, trained_pair
from tests.support.setups import SMALL, SMALL_WEIGHTS, recurring
from tests.support.tensors import error

ALL = torch.arange(len(SMALL_WEIGHTS))
pytestmark = pytest.mark.usefixtures("any_size")


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    assert b"dualadam" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def evaluate(run):
    with torch.inference_mode():
        return run.model(input=ALL.int()).clone()


def share_data(run):
    other = torch.nn.Parameter(SMALL_WEIGHTS.clone())
    other.data = run.table.data
    return other.clone()


READS = {
    "lookup": evaluate,
    "weight": lambda run: run.table * 1,
    "product": lambda run: SMALL_WEIGHTS @ run.table.T,
    "keyword": lambda run: functional.linear(input=SMALL_WEIGHTS, weight=run.table),
    "in a list": lambda run: torch.cat([SMALL_WEIGHTS, run.table]),
    "data": lambda run: run.table.data.clone(),
    "data rows": lambda run: run.table.data[[1, -2]],
    "detach": lambda run: run.table.detach().clone(),
    "numpy": lambda run: torch.tensor(run.table.detach().numpy()),
    "tolist": lambda run: torch.tensor(run.table.tolist(), dtype=torch.float64),
    "one row": lambda run: run.table[7].clone(),
    "slice": lambda run: run.table[3:30].clone(),
    "mask": lambda run: run.table[ALL % 2 == 0],
    "rows": lambda run: run.table[ALL.view(5, 10) - 20, :],
    "index_select": lambda run: run.table.index_select(0, ALL),
    "columns": lambda run: run.table.index_select(1, ALL[:2]),
    "bags": lambda run: functional.embedding_bag(ALL.view(5, 10), run.table),
    "iteration": lambda run: torch.stack(list(run.table)),
    "copied into": lambda run: torch.empty_like(SMALL_WEIGHTS).copy_(run.table),
    "tensor of data": lambda run: torch.as_tensor(run.table.data, dtype=torch.float32),
    "data of another": share_data,
    "new parameter": lambda run: torch.nn.Parameter(run.table).clone(),
    "parameter of data": lambda run: torch.nn.Parameter(run.table.data).clone(),
    "vmap": lambda run: torch.vmap(run.model)(ALL),
    "vmap of rows": lambda run: torch.vmap(torch.sum)(run.table),
    "func.grad": lambda run: torch.func.grad(lambda x: x["w"].square().sum())({"w": run.table})[
        "w"
    ],
    "within func.grad": lambda run: torch.func.grad(lambda x: (run.model(ALL) * x).sum())(
        SMALL_WEIGHTS
    ),
    "new_tensor": lambda run: run.table.new(run.table).clone(),
    "as_subclass": lambda run: run.table.as_subclass(torch.Tensor).clone(),
    "state_dict": lambda run: run.model.state_dict()["weight"].clone(),
    "deepcopy": lambda run: copy.deepcopy(run.model).weight,
    "pickle": lambda run: through_torch_save(run.model).weight,
    "safetensors": lambda run: safetensors.load(safetensors.save({"w": run.table}))["w"],
    "slot": lambda run: run.state["exp_avg"] * 1,
    "slot rows": lambda run: run.state["exp_avg_sq"][ALL],
    "saved slot": lambda run: through_torch_save(run.state)["exp_avg"],
    "optimizer state_dict": lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"].clone(),
    "optimizer copy": lambda run: next(iter(copy.deepcopy(run.optimizer).state)),
}
WRITES = {
    "in place": lambda run: run.table.mul_(0.5),
    "through data": lambda run: run.table.data.add_(0.1),
    "assigned data": lambda run: setattr(run.table, "data", functional.normalize(run.table.data)),
    "some rows": lambda run: run.table.__setitem__(ALL[::3], 0.25),
    "rows of data": lambda run: run.table.data.__setitem__(ALL[::4], run.table.data[ALL[::4]] * 2),
    "a row": lambda run: run.table[5].zero_(),
    "init": lambda run: torch.nn.init.constant_(run.table, 0.3),
    "out": lambda run: torch.neg(SMALL_WEIGHTS, out=run.table),
    "foreach": lambda run: torch._foreach_mul_([run.table], 2.0),
    "max_norm": lambda run: functional.embedding(ALL[::2], run.table, max_norm=0.05),
    "load_state_dict": lambda run: run.model.load_state_dict({"weight": SMALL_WEIGHTS}),
    "cast and back": lambda run: run.model.float().double(),
    "slot": lambda run: run.state["exp_avg"].zero_(),
    "new slot": lambda run: run.state.update(exp_avg=SMALL_WEIGHTS.clone()),
    "step": lambda run: run.state.update(step=run.state["step"] + 100),
    "set_": lambda run: run.table.set_(run.table * 2),
    "no state": lambda run: run.optimizer.state.clear(),
    "reload": lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict())),
    "betas": lambda run: run.optimizer.param_groups[0].update(betas=(0.8, 0.99)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_sees_current_rows(read, way):
    ours, dense = trained_pair(SMALL, way)
    assert ours.counts == (6, 0, 0), ours.optimizer.report()
    result = read(ours)
    assert type(result) in (torch.Tensor, torch.nn.Parameter)
    SMALL.assert_close(result, read(dense))
    del result
    SMALL.assert_close(ours.train().table, dense.train().table)
    assert ours.counts[:2] == (12, 0)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_lands_on_current_rows(write, way):
    def program(run):
        run.train()
        with torch.no_grad():
            write(run)
        run.train()

    both_ways(SMALL, program, counts=(12, 0), way=way)


@recurring
def test_any_mix_of_steps_reads_and_writes(way):
    names = st.sampled_from([*(("read", x) for x in READS), *(("write", x) for x in WRITES)])

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.integers(1, 4) | names, max_size=16))
    def holds(actions):
        runs = Run(SMALL, way).train(1), Run(SMALL, "stock").train(1)
        for action in actions:
            if isinstance(action, int):
                for run in runs:
                    run.train(action)
            elif action[0] == "read":
                SMALL.assert_close(*map(READS[action[1]], runs))
            else:
                for run in runs:
                    with torch.no_grad():
                        WRITES[action[1]](run)
                    run.train(action[1] == "no state")
        SMALL.assert_close(runs[0].table, runs[1].table)

    holds()


def test_flush_brings_the_memory_itself_up_to_date(way):
    ours, dense = Run(SMALL, way), Run(SMALL, "stock").train()
    with torch.no_grad():
        raw = (ctypes.c_double * SMALL_WEIGHTS.numel()).from_address(ours.table.data_ptr())
    memory = torch.frombuffer(raw, dtype=torch.float64).view(SMALL_WEIGHTS.shape)
    ours.train()
    assert error(memory, dense.table, SMALL_WEIGHTS) > 1e-2
    ours.optimizer.flush()
    SMALL.assert_close(memory, dense.table)
    assert ours.counts == (6, 0, 1)


def test_metadata_and_lookups_flush_nothing(way):
    run = Run(SMALL, way).train()
    weight = run.table
    assert (type(weight.grad) is torch.Tensor and weight.grad.is_sparse) == (way == "sparse")
    _ = weight.shape, weight.data.device, weight.grad, len(weight), weight.numel(), weight.dtype
    _ = torch.ones(1).to(weight), torch.zeros_like(weight), weight.new_tensor([1]), evaluate(run)
    _ = run.state["exp_avg"].shape, weight.data[ALL], run.model.cpu()
    _ = weight.detach().index_select(0, ALL)
    weight.data[ALL[:2]] = 0
    assert run.counts == (6, 0, 0)
    weight.max()
    assert run.counts == (6, 0, 1)


@pytest.mark.filterwarnings("ignore")
def test_every_method_and_property_of_a_tensor_sees_current_rows():
    """torch calls no hook for some of them, and may add more of those."""
    current, checked = Run(SMALL, "stock").train(2).table.detach(), 0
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
            run = Run(SMALL, "sparse").train(2)
            with torch.no_grad():
                actual = use(run.table)
            torch.testing.assert_close(
                actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True, msg=name
            )
            checked += 1
    assert checked > 100


def test_a_parametrization_that_is_added_later(way):
    def program(run):
        run.train()
        torch.nn.utils.parametrize.register_parametrization(
            run.model, "weight", torch.nn.Identity()
        )
        return run.train().table

    both_ways(SMALL, program, counts=(12, 0), way=way)


def test_a_hook_that_sometimes_makes_the_gradient_dense():
    def program(run):
        run.table.register_hook(lambda grad: grad if run.steps % 4 else grad + 0.1)
        run.train(12)

    both_ways(SMALL, program, counts=(9, 3))


def test_backward_for_some_inputs_stays_lazy(way):
    def program(run):
        run.train()
        run.train(1, lambda _: run.model(ALL[:4]).sum().backward(inputs=[run.table]))

    both_ways(SMALL, program, counts=(7, 0, 0), way=way)


def test_a_table_whose_tensor_is_swapped_stays_lazy(way):
    def program(run):
        run.train()
        run.optimizer.zero_grad()
        torch.utils.swap_tensors(run.table, torch.nn.Parameter(run.table * 2))
        run.train()

    both_ways(SMALL, program, counts=(AtLeast(11),), way=way)


def test_a_layer_call_beside_a_functional_lookup(way):
    def loss(model, ids):
        rows = model(ids) * functional.embedding(ids // 2, model.weight, sparse=model.sparse)
        return (rows - 1).square().sum()

    both_ways(SMALL.but(loss=loss, steps=20, max_error=1e-5), counts=(20, 0), way=way)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_looks_rows_up_again(reentrant, way):
    def program(run):
        def part(ids, one):
            return run.model(ids).sin() * one

        one = torch.ones((), requires_grad=True)
        run.forward = lambda ids: checkpoint(part, ids, one, use_reentrant=reentrant)
        run.train(8)
        loss = checkpoint(part, ALL, one, use_reentrant=False).sum()
        return torch.autograd.grad(loss, run.table)[0].to_dense()

    both_ways(SMALL, program, counts=(8, 0), way=way)


def test_a_backward_pass_that_follows_another_step(way):
    def program(run):
        run.train()
        for loss in [run.model(ids).sum() for ids in ALL[:8].split(4)]:
            run.optimizer.zero_grad()
            loss.backward()
            run.optimizer.step()

    both_ways(SMALL, program, counts=(8, 0), way=way)


def test_a_constraint_that_cannot_be_recorded_warns_once_with_its_line(way):
    def program(run):
        for _ in range(20):
            run.train(1)
            run.table.data = run.table.data.tanh()

    with pytest.warns(UserWarning, match=r"visits all .*`tanh` at .*test_reads.py:\d+") as seen:
        ours = both_ways(SMALL, program, counts=(20, 0, 20), way=way)
    assert len(seen) == 1
    assert ours.train(10).counts == (30, 0, 20)
