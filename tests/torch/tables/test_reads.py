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

from tests.support.runs import ALL, INITIAL, Run, assert_close, recurring
from tests.support.tensors import counts, error

pytestmark = pytest.mark.usefixtures("any_size")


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
    assert counts(ours.optimizer) == (6, 0, 0), ours.optimizer.report()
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


def test_flush_brings_the_memory_itself_up_to_date(way):
    ours, dense = Run(way), Run().train()
    with torch.no_grad():
        raw = (ctypes.c_double * INITIAL.numel()).from_address(ours.weight.data_ptr())
    memory = torch.frombuffer(raw, dtype=torch.float64).view(INITIAL.shape)
    ours.train()
    assert error(memory, dense.weight, INITIAL) > 1e-2
    ours.optimizer.flush()
    assert_close(memory, dense.weight)
    assert counts(ours.optimizer) == (6, 0, 1)


def test_metadata_and_lookups_flush_nothing(way):
    run = Run(way).train()
    weight = run.weight
    assert (type(weight.grad) is torch.Tensor and weight.grad.is_sparse) == (way == "sparse")
    _ = weight.shape, weight.data.device, weight.grad, len(weight), weight.numel(), weight.dtype
    _ = torch.ones(1).to(weight), torch.zeros_like(weight), weight.new_tensor([1]), evaluate(run)
    _ = run.state["exp_avg"].shape, weight.data[ALL], run.model.cpu()
    _ = weight.detach().index_select(0, ALL)
    weight.data[ALL[:2]] = 0
    assert counts(run.optimizer) == (6, 0, 0)
    weight.max()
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


def test_a_table_whose_tensor_is_swapped_stays_lazy(way):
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

    with pytest.warns(
        UserWarning, match=r"visits all .*`normalize` at .*test_reads.py:\d+"
    ) as seen:
        ours = run(way)
    assert len(seen) == 1
    assert_close(ours.weight, run("dense").weight)
    assert counts(ours.optimizer)[1] >= 17
    assert counts(ours.train(10).optimizer)[0] >= 10  # lazy again once the constraint stops
