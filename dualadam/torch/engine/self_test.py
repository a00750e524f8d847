"""The self-test, which comes before a stock optimizer's first lazy step.

A tiny table takes a few steps under dualadam, and a copy takes them under the optimizer's own code.
It has the real table's row shape, dtype and device, so it runs on the very kernels that the real
one will. This is what makes a GPU or a release of torch that we have never tried safe.
"""

import math
from collections.abc import Hashable
from concurrent.futures import Future
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch
from dualadam.torch.core.comparing import SELF_TEST_THREAD, SelfTestError, require_close
from dualadam.torch.core.decide import NOT_WARMED_UP
from dualadam.torch.core.groups import Group
from dualadam.torch.engine import stock, stock_code
from dualadam.torch.engine.methods import ENGINE
from dualadam.torch.engine.takeover import Takeover
from dualadam.torch.engine.verdicts import Verdict
from dualadam.torch.gradients import sparse

_ROWS = 5
# Row 0 is caught up by a lookup, and rows 1 to 3 by the flush. Row 4 never has a gradient.
_BATCHES = [0, 1, 1], [2, 3, 2], [3, 3, 3], [0, 0, 0]
_RATE = 0.05  # The group's own rate may be zero, or too small to move a float32 weight.

_verdicts: dict[tuple[object, ...], Verdict] = {}


def verdict_for(optimizer: Optimizer, group: Group, table: Tensor) -> Verdict:
    """Test once for each class, kind of options, dtype, device and shape of a row."""
    stock_class = stock_code.class_with_step_of(type(optimizer))
    assert stock_class
    names = *stock.option_names(stock_class), "fused", "foreach"
    options = tuple(_kind_of(group.get(name)) for name in names)
    case = stock_class, options, table.dtype, table.device, table.shape[1:]
    if case not in _verdicts:
        if cuda.is_capturing():
            return Verdict(NOT_WARMED_UP, ())
        _verdicts[case] = _on_a_fresh_thread(optimizer, group, table)
    return _verdicts[case]


def _kind_of(option: object) -> Hashable:
    """A schedule changes a number at each step, but only a zero changes what code runs."""
    if isinstance(option, tuple | list):
        return tuple(map(_kind_of, option))
    if isinstance(option, Tensor):
        return Tensor
    return None if option is None else bool(option)


def _on_a_fresh_thread(optimizer: Optimizer, group: Group, table: Tensor) -> Verdict:
    """torch keeps its modes by thread, so autocast, a profiler and the like do not reach it."""
    blank = torch.empty((0, *table.shape[1:]), dtype=table.dtype, device=table.device)
    result: Future[Verdict] = Future()

    def run(result: Future[Verdict]) -> None:
        try:
            # The caller may be a hook on autograd's thread for that device, which then waits here.
            with torch.autograd.set_multithreading_enabled(False):
                result.set_result(_compare(optimizer, group, blank))
        except BaseException as error:
            result.set_exception(error)

    thread = Thread(target=run, args=(result,), name=SELF_TEST_THREAD)
    thread.start()
    thread.join()
    try:
        return result.result()
    finally:
        del result  # Otherwise an error would hold this frame, and the optimizer, in a cycle.


def _compare(optimizer: Optimizer, group: Group, blank: Tensor) -> Verdict:
    initial = _pattern(_ROWS, blank)
    expected = torch.nn.Parameter(initial.clone())
    actual = torch.nn.Parameter(initial.clone())
    theirs = _fresh_like(optimizer, group, expected)
    ours = _fresh_like(optimizer, group, actual)
    step = stock_code.bare_step(type(optimizer))
    engine = _OnTrial(ours)
    engine.start()
    try:
        for batch in _BATCHES:
            seen_by_them = _backward(expected, batch, engine.is_sparse_adam)
            seen_by_us = _backward(actual, batch, engine.is_sparse_adam)
            require_close("a lookup", seen_by_us, seen_by_them, initial[batch])
            if _writes_to_gradient(theirs, expected):
                return Verdict(_WRITES_TO_GRADIENT, ())
            arguments = engine.before_step((ours,), {}, is_compiled=False)
            assert arguments
            args, kwargs = arguments
            with torch.no_grad():
                step(*args, **kwargs)
            engine.after_step()
        engine.require_lazy_steps()
        require_close("the table", actual.detach().clone(), expected.detach(), initial)
    finally:
        engine.release()
    state = ours.state[actual]
    expected_state = theirs.state[expected]
    if state.keys() != expected_state.keys():
        raise SelfTestError(f"The self-test's state has {list(state)}, not {list(expected_state)}.")
    for name, slot in expected_state.items():
        if isinstance(slot, Tensor):
            require_close(f"`{name}`", state[name], slot, torch.zeros_like(slot))
        elif repr(state[name]) != repr(slot):  # SparseAdam counts in an `int`
            raise SelfTestError(f"In the self-test, `{name}` is {state[name]!r}, not {slot!r}.")
    return Verdict(None, tuple(expected_state))


_WRITES_TO_GRADIENT = (
    "with these options the stock step writes to `.grad`, as Nesterov momentum does under "
    "`foreach`. Pass fused=True or foreach=False"
)


def _pattern(rows: int, blank: Tensor) -> Tensor:
    """Values between 1 and 2 that draw no random number. So few of them cannot cancel by chance."""
    shape = rows, *blank.shape[1:]
    places = torch.arange(math.prod(shape), device=blank.device)
    return (1 + (places % 7).to(blank.dtype) / 7).view(shape)


def _fresh_like(optimizer: Optimizer, group: Group, table: Tensor) -> Optimizer:
    """An optimizer for `table` with the same step, and with the options of `group`.

    It has torch's own class, since a subclass's constructor may need anything or do anything.
    """
    kind: Any = stock_code.class_with_step_of(type(optimizer))
    fresh: Optimizer = object.__new__(kind)
    vars(fresh)[ENGINE] = True  # This makes `install()` pass it over.
    names = *stock.MATCHES[kind].from_defaults, "fused"
    kind.__init__(fresh, [table], **{x: optimizer.defaults[x] for x in names if x in group})
    fresh.param_groups[0].update(group, params=[table], lr=_RATE)
    fresh.param_groups[0].pop("param_names", None)
    return fresh


def _backward(table: Tensor, batch: list[int], is_sparse: bool) -> Tensor:
    """Give the table the gradient of one batch. Returns the rows that were looked up."""
    table.grad = None
    ids = torch.tensor(batch, device=table.device)
    rows = table[ids]
    vectors = _pattern(len(batch), rows).flip(0)
    if is_sparse:
        table.grad = sparse.from_ids(table, 1, ids, vectors)
    else:
        rows.backward(vectors)
    return rows.detach()


def _writes_to_gradient(optimizer: Optimizer, table: Tensor) -> bool:
    """Take the stock step. Ours leaves `.grad` alone, and a loop that keeps it would differ."""
    assert table.grad is not None
    before = table.grad.clone()
    with torch.no_grad():
        stock_code.bare_step(type(optimizer))(optimizer)
    return not table.grad.to_dense().equal(before.to_dense())


class _OnTrial(Takeover):
    """The engine of the tiny table. It is lazy whatever that costs, and hides no failure."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, type(optimizer), self_test=lambda *_: Verdict(None, ()))
        self._has_warned = True  # The real table's engine does any warning.
        self.shared.ignores_costs = True
        # Otherwise, taking up the tiny table could drop the program's compiled graphs.
        self.shared.may_be_compiled = False
        self.is_sparse_adam = self._matcher.is_sparse_adam

    def fail(self, error: Exception) -> None:
        raise error

    def require_lazy_steps(self) -> None:
        (table,) = self.tables.values()
        if table.tally.lazy_steps != len(_BATCHES):
            raise SelfTestError(f"The self-test's table was not lazy: {table.tally.cause}.")
        with dispatch.no_torch_function():
            if not (self.is_sparse_adam or dispatch.is_on_dispatcher(table.whole)):
                raise SelfTestError("The self-test's table has not fallen behind.")
