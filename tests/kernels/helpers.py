import torch

from dualadam.kernels.contract.executor import Lag, Operand
from dualadam.kernels.contract.history import History
from dualadam.kernels.contract.layout import describe
from dualadam.kernels.eager import EagerExecutor
from dualadam.torch.state.slots import new_state


def table_of(rule, weight, sparse=True, state=None):
    """What the optimizer would hand to an executor. Under catch-up, it is one step behind."""
    plan = rule.plan(str(weight.dtype).removeprefix("torch."), weight.dim())
    buffers = [weight, *(state or new_state(rule, plan, weight).values())]
    table = Operand(buffers, plan, *describe(plan, buffers, 1 if sparse else None, weight.dtype))
    if rule.catch_up:
        host = EagerExecutor(plan, table.layout)
        aged = host.advance(host.blank_history(rule.idle_steps()), rule.coefficients(plan, 0.1, 1))
        history = History(aged.idle_steps, aged.scalars.to(weight.device), 1)
        table.lag = Lag(
            torch.zeros(table.rows, dtype=torch.int32, device=weight.device), 1, history
        )
    return table
