"""Whatever takes a table's memory for keeps gets a current, ordinary table."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing import reductions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack
from torch.utils.flop_counter import FlopCounterMode

from dualadam.kernels import sums
from tests.support import torchscript
from tests.support.harness import AtLeast, Run, both_ways, trained_pair
from tests.support.setups import WITH_A_HEAD, falls_back
from tests.support.threads import repeating

ALL = torch.arange(60)
pytestmark = [
    pytest.mark.usefixtures("always"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript-based)"),
]


class Unused(nn.Module):
    """A trace of this never looks the table up, and saves it all the same."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return ids + 1


SCRIPTERS = {
    "trace": lambda model: torchscript.trace(model, ALL),
    "script": torchscript.script,
    "trace that passes it by": lambda model: torchscript.trace(Unused(model), ALL),
    "trace_module": lambda model: torchscript.trace_module(model, {"forward": ALL}),
}


def saved_and_loaded(module):
    torchscript.save(module, file := io.BytesIO())
    return list(torchscript.load(io.BytesIO(file.getvalue())).state_dict().values())


@falls_back
@pytest.mark.parametrize("script", SCRIPTERS.values(), ids=SCRIPTERS)
def test_a_torchscript_file_holds_the_table_as_it_is_when_saved(script):
    def program(run):
        module = script(run.train().model)
        first = saved_and_loaded(module)
        run.train()
        return first, saved_and_loaded(module)

    both_ways(WITH_A_HEAD, program, counts=(3, 3))


def test_a_frozen_module_is_current_and_later_steps_are_dense():
    def program(run):
        frozen = torchscript.freeze(torchscript.script(run.train().model.eval()))
        result = frozen(ALL)
        del frozen
        return result, run.train(4).steps

    # torch keeps a frozen module's constants, and with them the table's memory, for good.
    both_ways(WITH_A_HEAD, program, counts=(3, 4))


def test_the_onnx_exporter_serializes_current_weights():
    def program(run):
        """This is the part of `export(dynamo=False)` that needs no other package."""
        utils = getattr(torch.onnx._internal, "torchscript_exporter", torch.onnx).utils
        with utils.exporter_context(run.train().model, torch.onnx.TrainingMode.EVAL, False):
            _, weights, _ = utils._model_to_graph(run.model, (ALL,))
        return [x.detach().clone() for x in weights.values()]

    both_ways(WITH_A_HEAD, program, counts=(3, 0))


@falls_back
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=["plain", "pre_dispatch"])
def test_a_graph_from_make_fx_follows_later_training(options):
    def program(run):
        graph = make_fx(run.train().model, **options)(ALL)
        run.train()
        return graph(ALL).detach(), len(graph.graph.nodes)

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(3),))


class Keeping(TorchDispatchMode):
    """A mode of the user's own, which keeps the first argument of the first lookup."""

    kept = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.embedding.default and self.kept is None:
            self.kept = args[0]
        return func(*args, **kwargs or {})


@falls_back
def test_a_tensor_that_a_dispatch_mode_keeps_stays_current():
    def program(run):
        run.train()
        with Keeping() as mode:
            run.train(1)
        run.train()
        return mode.kept.detach().clone()

    both_ways(WITH_A_HEAD, program, counts=(6, 1))


@falls_back
def test_flops_are_counted_as_without_us():
    def program(run):
        run.train()
        with FlopCounterMode(display=False) as counter:
            run.train(1)
        return counter.get_total_flops()

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(3),))


@falls_back
@pytest.mark.parametrize("take", [to_dlpack, None], ids=["imported by name", "attribute"])
def test_dlpack_shares_the_table(take):
    def program(run):
        run.train()
        # The name in this module is looked up now, as it is in a function of a script.
        capsule = to_dlpack(run.table) if take else torch.to_dlpack(run.table)
        kept = torch.from_dlpack(capsule)
        first = kept.clone()
        run.train()
        return first, kept

    both_ways(WITH_A_HEAD, program, counts=(3, 3))


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="Python cannot ask for it")
def test_cpp_code_never_gets_a_null_address_to_read_from():
    run = Run(WITH_A_HEAD, "lazify").train()
    with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError, match="data pointer"):
        run.table.const_data_ptr()


def exact_tensors(state):
    return [x.clone() for x in state.values() if type(x) is torch.Tensor]


def test_state_dicts_hold_ordinary_tensors_and_keeping_them_costs_no_dense_step():
    def program(run):
        kept = run.train().model.state_dict(), run.optimizer.state_dict()["state"][0]
        first = list(map(exact_tensors, kept))
        run.train()
        nested = exact_tensors(nn.ModuleDict({"inner": run.model}).state_dict())
        prefixed = run.train().model.state_dict(destination={}, prefix="mine.")
        return first, nested, exact_tensors(prefixed), [list(state.values()) for state in kept]

    both_ways(WITH_A_HEAD, program, counts=(9, 0))


@falls_back
@pytest.mark.parametrize("part", ["parameter", "alias", "slot"])
def test_multiprocessing_sends_a_tensor_and_never_a_bare_storage(part, monkeypatch):
    """torch refuses a bare storage on CUDA. This stands in for that, and sends a copy."""
    sent = []

    def refuse(storage):
        raise RuntimeError("Cannot pickle CUDA storage")

    def send(tensor):
        sent.append((type(tensor), tensor.detach().clone()))
        return torch.empty, (0,)

    for kind, reducer in list(ForkingPickler._extra_reducers.items()):
        if reducer in (reductions.reduce_storage, reductions.reduce_tensor):
            replacement = send if reducer is reductions.reduce_tensor else refuse
            monkeypatch.setitem(ForkingPickler._extra_reducers, kind, replacement)
    monkeypatch.setattr(reductions, "reduce_tensor", send)
    for run in trained_pair(WITH_A_HEAD):
        table, state = run.table, run.optimizer.state[run.table]
        parts = {"parameter": table, "alias": table.detach(), "slot": state["exp_avg"]}
        ForkingPickler.dumps(parts[part])
    (kind, values), (expected_kind, expected) = sent
    assert kind is expected_kind
    torch.testing.assert_close(values, expected)


COPIES = {
    "model": lambda run: copy.deepcopy(run.model),
    "state dict": lambda run: [x.clone() for x in run.model.state_dict().values()],
    "saved model": lambda run: torch.save(run.model, io.BytesIO()),
    "optimizer": lambda run: copy.deepcopy(run.optimizer.state_dict()),
}


@falls_back
@pytest.mark.parametrize("take_copy", COPIES.values(), ids=COPIES)
def test_a_thread_that_keeps_copying_disturbs_nothing(take_copy):
    run = Run(WITH_A_HEAD, "lazify").train(1)
    with repeating(lambda: take_copy(run), pause=1e-4):
        run.train(60)
    torch.testing.assert_close(
        run.table, Run(WITH_A_HEAD, "stock").train(61).table, rtol=0, atol=1e-5
    )


def test_training_waits_for_a_thread_that_is_copying_a_state_dict(monkeypatch):
    run, entered, trained = Run(WITH_A_HEAD, "lazify").train(), threading.Event(), threading.Event()
    state, copy_storage = run.model.state_dict(), torch.UntypedStorage.__deepcopy__

    def held_up(storage, memo):
        entered.set()
        trained.wait(0.5)
        return copy_storage(storage, memo)

    expected = state["0.weight"].clone()
    monkeypatch.setattr(torch.UntypedStorage, "__deepcopy__", held_up)
    with ThreadPoolExecutor(1) as pool:
        copied = pool.submit(copy.deepcopy, state["0.weight"])
        assert entered.wait(30)
        run.train(1)
        trained.set()
        assert copied.result().equal(expected)


def test_copying_a_table_never_reads_its_gradient(monkeypatch):
    """Autograd replaces a gradient without the GIL, so a reader on another thread corrupts it."""
    run, heard = Run(WITH_A_HEAD, "lazify").train().backward(), []

    def spy(table):
        heard.append("grad")

    for kind in type(run.table).__mro__[:2]:
        monkeypatch.setattr(kind, "grad", property(spy), raising=False)
    copied = copy.deepcopy(run.model)
    torch.save(run.model, io.BytesIO())
    monkeypatch.undo()
    assert heard == []
    assert copied[0].weight.grad is None


@pytest.mark.parametrize(
    "read", [torch.norm, lambda grad: grad.cumsum(0)], ids=["sums", "fills in"]
)
def test_a_thread_that_reads_the_gradient_cannot_undo_its_clearing(read, monkeypatch):
    """The reader is held up midway, until the gradient is cleared or half a second is over."""
    run = Run(WITH_A_HEAD, "lazify").train(1).backward()
    entered, cleared = threading.Event(), threading.Event()

    def held_up(function):
        def wrapper(*args):
            result = function(*args)
            entered.set()
            cleared.wait(0.5)
            return result

        return wrapper

    for name in ("summed", "add_to"):
        monkeypatch.setattr(sums, name, held_up(getattr(sums, name)))
    reader = threading.Thread(target=read, args=(run.table.grad,))
    reader.start()
    assert entered.wait(30)
    run.optimizer.zero_grad(set_to_none=False)
    cleared.set()
    reader.join()
    assert not run.table.grad.to_dense().any()
