"""Optimizers whose step is a seeded sequence of random operators. Some cannot be recorded."""

import random

import torch
from torch.nn import functional

# Each takes two tensors of a parameter's shape and a number between 0 and 1. All are continuous,
# and keep their results about as large as their arguments, so rounding errors stay small.
ROW_BY_ROW = [
    lambda x, y, c: c * x + (1 - c) * y,
    lambda x, y, c: torch.lerp(x, y, c),
    lambda x, y, c: torch.sub(x, y, alpha=c) / 2,
    lambda x, y, c: x / (y.abs() + 1),
    lambda x, y, c: x * torch.rsqrt(y**2 + 1),
    lambda x, y, c: torch.addcdiv(x, y, (x * x + 1).sqrt(), value=-c) * 0.5,
    lambda x, y, c: torch.addcmul(x, x.clamp(-1, 1), y, value=c) * 0.5,
    lambda x, y, c: torch.maximum(x, y).clamp(max=c),
    lambda x, y, c: torch.where(x > y, y, x),
    lambda x, y, c: x.sign() * torch.minimum(x.abs(), y.abs()),
    lambda x, y, c: x.masked_fill(x < -c, -c),
    lambda x, y, c: c - (1 + x.square()).reciprocal(),
    lambda x, y, c: torch.relu(x) * torch.tensor(c) + torch.full_like(y, c) / 9,
    lambda x, y, c: x - y.mean(-1, keepdim=True) * c,
    lambda x, y, c: x / (1 + y.norm(dim=-1, keepdim=True)),
    lambda x, y, c: x / (1 + y.abs().sum(-1).unsqueeze(-1)).expand_as(x),
    lambda x, y, c: functional.normalize(x + 3, dim=-1),
    lambda x, y, c: torch._foreach_lerp([x, y], [y, x], c)[1],
    lambda x, y, c: x.clone().mul_(c).add_(y, alpha=1 - c),
]
ACROSS_ROWS = [
    lambda x, y, c: x / (1 + y.norm()),
    lambda x, y, c: x - y.mean(0) * c,
    lambda x, y, c: x.tanh(),
    lambda x, y, c: x * min(1, 1 / (float(y.abs().max()) + 0.1)),
    lambda x, y, c: x.flip(0),
]
STATE = "first", "second"


def _in_place(state, name, value):
    state[name].copy_(value)


def _as_an_average(state, name, value):
    torch._foreach_lerp_([state[name]], [value], 0.3)


def _as_a_new_tensor(state, name, value):
    state[name] = value.clone()


def _into_its_data(state, name, value):
    state[name].data = value + 0


def _as_an_output(state, name, value):
    torch.mul(value, 0.9, out=state[name])


WRITES = _in_place, _as_an_average, _as_a_new_tensor, _into_its_data, _as_an_output


class RandomOptimizer(torch.optim.Optimizer):
    """A group's `recipe` seeds the operators of its step."""

    def __init__(self, params, lr=0.01, recipe=0):
        super().__init__(params, {"lr": lr, "recipe": recipe})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step(param, group["lr"], random.Random(group["recipe"]))
        return loss

    def _step(self, param, lr, choose):
        state = self.state[param]
        if not state:
            state.update({name: torch.zeros_like(param) for name in STATE})
        if choose.random() < 0.3:
            param.grad.add_(param, alpha=0.01)
        values = [param, param.grad, param.grad, *(state[name] for name in STATE)]
        for _ in range(choose.randint(2, 6)):
            operator = choose.choice(ACROSS_ROWS if choose.random() < 0.06 else ROW_BY_ROW)
            values.append(operator(choose.choice(values), choose.choice(values), choose.random()))
        for name in STATE:
            choose.choice(WRITES)(state, name, choose.choice(values[5:]))
        param.sub_(values[-1] + state["first"] + param.grad, alpha=lr)
