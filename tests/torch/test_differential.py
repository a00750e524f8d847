"""Random programs of ordinary operations end where they do without `lazify`."""

import copy
import io
import random

import pytest
import torch
from torch import nn, optim

from dualadam.torch import lazify
from tests.support.random_optimizers import RandomOptimizer
from tests.support.tensors import counts

pytestmark = pytest.mark.filterwarnings("ignore:dualadam (visits all|leaves the)")
# The options of each class that a program may set, at the start or in mid-run.
COMMON = {"lr": [0.0, 0.003, 0.02], "maximize": [False, False, True], "foreach": [None, True]}
ADAM = {"betas": [(0.9, 0.999), (0.5, 0.9), (0.0, 0.99), (0.95, 0.6)], "eps": [1e-8, 1e-3]}
L2 = {"weight_decay": [0, 0, 0, 0.1]}
WITH_A_RULE = {
    optim.Adam: ADAM | L2,
    optim.AdamW: ADAM | {"weight_decay": [0, 0.01, 2.0]},
    optim.Adamax: ADAM | L2,
    optim.Adagrad: L2 | {"lr_decay": [0, 0, 0, 0.1], "eps": [1e-10, 1e-3]},
    optim.RMSprop: L2 | {"alpha": [0.99, 0.5], "eps": [1e-8, 1e-3]},
    optim.SGD: L2 | {"momentum": [0, 0.5, 0.9], "dampening": [0, 0, 0, 0.3]},
}
RECORDED = {
    optim.RAdam: ADAM | L2,
    optim.NAdam: ADAM | L2,
    optim.Adadelta: L2 | {"rho": [0.9, 0.5]},
    optim.ASGD: L2 | {"t0": [5, 1e6]},
    RandomOptimizer: {"recipe": range(10**6)},
}
OPTIONS = WITH_A_RULE | RECORDED
AT_THE_START = {
    optim.Adam: {"amsgrad": [False, True]},
    optim.AdamW: {"amsgrad": [False, True]},
    optim.RMSprop: {"momentum": [0, 0.5], "centered": [False, True]},
    optim.Adagrad: {"initial_accumulator_value": [0, 0.1]},
}
PENALTIES = lambda x: x.square().sum(), torch.norm, lambda x: (x**2).mean()
IN_USE = 24  # the rows that are looked up


class Program:
    """Each `do_` method is one operation. Two programs with one seed make the same choices."""

    def __init__(self, kind, convert, seed, rows):
        torch.manual_seed(seed)
        self.kind, self.convert, self.random = kind, convert, random.Random(seed)
        layers = nn.Embedding(rows, 8, padding_idx=1), nn.EmbeddingBag(rows, 8), nn.Linear(8, 1)
        self.model, self.seen, self.kept = nn.ModuleList(layers).double(), [], []
        self.penalties, self.powers = PENALTIES[:2] if seed % 3 == 2 else (), []
        self.options = self.choose(COMMON | AT_THE_START.get(kind, {}))
        if seed % 2:  # the others start at the defaults, which are lazy
            self.options |= self.choose(OPTIONS[kind])
        if kind is RandomOptimizer:
            self.options = {"recipe": seed}
        self.average = copy.deepcopy(self.model) if seed % 5 == 3 else None
        self.is_constrained = seed % 5 == 4
        self.optimizer, self.lazy_steps = self.new_optimizer(), 0

    def choose(self, options):
        return {name: self.random.choice(values) for name, values in options.items()}

    def new_optimizer(self):
        groups = [{"params": layer.parameters()} for layer in self.model]
        return self.convert(self.kind(groups, **self.options))

    def ids(self):
        return torch.tensor([self.random.choices(range(IN_USE), k=2) for _ in range(2)])

    def table(self):
        return self.model[self.random.randrange(2)].weight

    def see(self, value):
        self.seen.append(value.detach().clone())

    def loss(self):
        single, bags, head = self.model
        penalty = 1e-3 * sum(each(single.weight) for each in self.penalties)
        features = single(self.ids()).sum(1) + (self.random.random() < 0.8 and bags(self.ids()))
        return (head(features.tanh()) - 1).square().mean() + penalty

    def run(self, length):
        operations = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(length):
            self.backward()
            while self.random.random() < 0.4:
                self.random.choice(operations)()
            self.step()
            while self.random.random() < 0.3:
                self.random.choice(operations)()
        for param in self.average.parameters() if self.average else ():
            self.see(param)
        for param in self.model.parameters():
            self.see(param)
            for _, value in sorted(self.optimizer.state.get(param, {}).items()):
                self.see(value)
        return self

    def backward(self):
        self.loss().backward()

    def step(self):
        before = self.count_lazy_steps()
        self.optimizer.step()
        self.keep_habits()
        self.lazy_steps += self.count_lazy_steps() - before
        self.optimizer.zero_grad(set_to_none=self.random.random() < 0.9)

    def keep_habits(self):
        if self.average:
            for old, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
                old.data.lerp_(new.data, 0.1)
        if self.is_constrained:
            self.model[0].weight.data = nn.functional.normalize(self.model[0].weight)

    def count_lazy_steps(self):
        return sum(counts(self.optimizer, x)[0] for x in range(4)) if self.convert is lazify else 0

    do_accumulate, do_step_again = backward, step

    def do_step_with_a_closure(self):
        self.optimizer.zero_grad()
        self.see(self.optimizer.step(lambda: (loss := self.loss(), loss.backward())[0]))

    def do_edit_a_group(self):
        name, value = self.random.choice(list(self.choose(COMMON | OPTIONS[self.kind]).items()))
        self.random.choice(self.optimizer.param_groups)[name] = value

    def do_move_a_table_to_another_group(self):
        source, target = self.random.sample(self.optimizer.param_groups, 2)
        if len(source["params"]) > 1 or (source["params"] and len(target["params"]) == 1):
            target["params"], source["params"] = source["params"], target["params"]
            self.step()
            target["params"], source["params"] = source["params"], target["params"]

    def do_freeze_or_thaw(self):
        (table := self.table()).requires_grad_(
            not table.requires_grad or self.random.random() < 0.5
        )

    def do_penalize(self):
        if (table := self.table()).requires_grad:
            (0.01 * self.random.choice(PENALTIES)(table)).backward()

    def do_keep_or_use_a_power(self):
        if self.powers:
            self.see(self.powers.pop()[:IN_USE])
        else:
            self.powers.append(self.table().square())

    def do_evaluate(self):
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            loss = self.loss()
        self.see(loss)

    def do_read_a_table(self):
        reads = torch.norm, lambda x: x[3], lambda x: x.data[:5].T, lambda x: x.detach()[[2, 7]]
        self.see(self.random.choice(reads)(self.table()))

    def do_edit_rows(self):
        table, row, way = self.table(), self.random.randrange(IN_USE), self.random.randrange(5)
        with torch.no_grad():
            if way == 0:
                table[row] = 0.5
            elif way == 1:
                table.data[self.ids()[0]] *= 0.5
            elif way == 2:
                table.data = table.data.clamp(-1, 1)
            elif way == 3:
                table.detach().numpy()[row] = 0.25
            else:
                self.model.state_dict()["0.weight"][row].zero_()

    def do_keep_or_use_an_alias(self):
        if self.kept:
            self.see(self.kept.pop().mul_(0.9)[:IN_USE])
        else:
            self.kept.append(
                self.table().detach() if self.random.random() < 0.7 else self.table().data[2:]
            )

    def do_edit_a_gradient(self):
        table, way = self.table(), self.random.randrange(6)
        if (grad := table.grad) is None:
            return
        if way == 0:
            grad.mul_(0.5)
        elif way == 1:
            grad[2] = 0.1
        elif way == 2:
            table.grad = grad.clone() / 2
        elif way == 3:
            grad.data.clamp_(-0.01, 0.01)
        elif way == 4:
            table.grad = None
        else:
            self.see(grad.abs().sum())

    def do_clip(self):
        self.see(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))

    def do_edit_the_state(self):
        state = self.optimizer.state.get(self.table(), {})
        for name in sorted({"exp_avg", "momentum_buffer", "sum"} & state.keys()):
            if self.random.random() < 0.5:
                state[name][2].zero_()
            else:
                state[name] = state[name] * 0.5

    def do_save_and_resume(self):
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        if self.random.random() < 0.5:
            self.optimizer = self.new_optimizer()
        else:
            self.backward(), self.step()  # which the load then undoes
        self.model.load_state_dict(weights), self.optimizer.load_state_dict(state)

    def do_go_on_with_a_copy(self):
        self.model, optimizer = copy.deepcopy((self.model, self.optimizer))
        self.optimizer = self.convert(optimizer)

    def do_cast(self):
        self.see(self.model.float()[0].weight[:IN_USE])
        self.model.double()


def compare(kind, seed, rows, length):
    stock, ours = (Program(kind, x, seed, rows).run(length) for x in (lambda x: x, lazify))
    message = lambda text: f"seed {seed}: {text}"  # noqa: E731
    torch.testing.assert_close(ours.seen, stock.seen, rtol=1e-5, atol=1e-6, msg=message)
    return ours.lazy_steps


@pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)
class TestRandomPrograms:
    @pytest.mark.usefixtures("any_size")
    def test_on_small_tables(self, kind):
        assert sum(compare(kind, seed, 60, 25) for seed in range(10)) > 100

    @pytest.mark.slow
    def test_at_a_size_that_users_have(self, kind):
        # A recorded step is dense whenever its operators change, as they often do here.
        if kind in WITH_A_RULE:
            assert compare(kind, 100, 110_000, 25) > 5
        else:  # It takes a larger table for recording to pay.
            assert compare(kind, 100, 280_000, 25) > 0
