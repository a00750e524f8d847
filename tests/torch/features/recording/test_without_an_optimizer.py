"""Tables that no optimizer of `torch.optim` holds."""

import re

import pytest

from tests.conftest import run_python


def test_a_model_without_an_optimizer_is_freed_and_makes_way_for_one():
    run_python("""
        import gc, weakref, torch, dualadam
        dualadam.install()

        def descended():
            layer = torch.nn.Embedding(400_000, 16)
            for ids in torch.arange(40).split(2):
                layer.zero_grad()
                layer(ids).sum().backward()
                layer.weight.data.mul_(0.99).sub_(layer.weight.grad)
            assert type(layer.weight) is not torch.nn.Parameter
            return layer

        freed = weakref.ref(descended().weight)
        gc.collect()
        assert freed() is None

        layer = descended()
        optimizer = torch.optim.NAdam(layer.parameters())
        for _ in range(8):
            optimizer.zero_grad()
            layer(torch.arange(3)).sum().backward()
            optimizer.step()
        assert optimizer.report().split("))")[1].split()[:3] == ["6", "2", "0"], optimizer.report()
    """)


@pytest.mark.slow
def test_tables_without_an_optimizer_are_found_among_several_passes_and_leave_if_never_stepped():
    result = run_python("""
        import torch, dualadam
        dualadam.install()
        model = torch.nn.ModuleDict({x: torch.nn.Embedding(600_000, 16) for x in ("on", "off")})
        other = torch.ones(1, requires_grad=True)
        for ids in torch.randint(1000, (200, 8)):
            other.sum().backward()
            model["on"].zero_grad()
            (model["on"](ids) + model["off"](ids)).sum().backward()
            model["on"].weight.data.sub_(model["on"].weight.grad, alpha=0.1)
        print(type(model["off"].weight).__name__)
    """)
    assert result.stdout.split() == ["Parameter"]
    assert "it gets gradients, but nothing steps it" in result.stderr
    assert "1 of 2 tables" in result.stderr


@pytest.mark.slow
def test_each_model_counts_its_own_passes_from_the_first():
    result = run_python("""
        import torch, dualadam
        dualadam.install()
        layers = []
        for rows in (600_000, 600_001):
            layer = torch.nn.Embedding(rows, 16)
            layers.append(layer)
            for ids in torch.randint(1000, (40, 8)):
                layer.zero_grad()
                layer(ids).sum().backward()
                layer.weight.data.sub_(layer.weight.grad, alpha=0.1)
        other = torch.ones(1, requires_grad=True)
        for _ in range(300):
            other.sum().backward()
    """)
    counts = re.findall(r"16\)\) +(\d+) +(\d+) +(\d+)", result.stderr)
    assert [sum(map(int, steps)) for steps in counts] == [40, 40]
    assert "nothing steps it" not in result.stderr


@pytest.mark.slow
def test_small_tables_without_an_optimizer_load_no_compiler():
    result = run_python("""
        import sys, torch, dualadam
        dualadam.install()
        layer = torch.nn.Embedding(1000, 50)
        layer(torch.arange(8)).sum().backward()
        print("torch._dynamo" in sys.modules)
    """)
    assert result.stdout.split() == ["False"]
    assert "too small to gain" in result.stderr


@pytest.mark.slow
def test_the_passes_of_the_self_test_are_not_those_of_a_table_without_an_optimizer():
    result = run_python("""
        import faulthandler, torch, dualadam
        faulthandler.dump_traceback_later(60, exit=True)
        dualadam.install()
        model = torch.nn.ModuleDict({x: torch.nn.Embedding(600_000, 16) for x in ("adam", "hand")})
        optimizer = torch.optim.Adam(model["adam"].parameters())
        for ids in torch.randint(1000, (20, 8)):
            model.zero_grad()
            (model["adam"](ids) + model["hand"](ids)).sum().backward()
            optimizer.step()
            model["hand"].weight.data.sub_(model["hand"].weight.grad, alpha=0.1)
    """)
    counts = re.findall(r"16\)\) +(\d+) +(\d+) +(\d+)", result.stderr)
    assert [sum(map(int, steps)) for steps in counts] == [20, 20]


BY_HAND = """
    import sys, torch, dualadam
    dualadam.install()
    layer = torch.nn.Embedding(600_000, 16)
    expected = layer.weight.detach().clone()

    def train(look_up):
        for ids in torch.randperm(600_000)[:64].split(8):
            layer.zero_grad()
            look_up(ids).sum().backward()
            layer.weight.data.mul_(0.5).sub_(layer.weight.grad)
            expected.mul_(0.5)[ids] -= 1

    train(layer)
    assert type(layer.weight) is not torch.nn.Parameter
    assert "torch._dynamo" not in sys.modules
    {meanwhile}
    train(torch.compile(layer, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(layer.weight.detach(), expected)
"""


@pytest.mark.slow
def test_a_large_table_loads_no_compiler_and_is_ready_for_one():
    result = run_python(BY_HAND.format(meanwhile=""))
    lazy_steps = re.search(r"16\)\) +(\d+)", result.stderr)[1]
    assert int(lazy_steps) >= 13


@pytest.mark.slow
def test_a_compiler_that_comes_later_and_does_not_fit_gets_plain_tables():
    meanwhile = "sys.modules['dualadam.torch._private.dynamo'] = None"
    result = run_python(BY_HAND.format(meanwhile=meanwhile))
    assert result.stderr.count("dualadam has failed, and leaves") == 1


def test_backward_is_torchs_own_while_no_such_table_could_turn_up():
    run_python("""
        import gc, torch, dualadam
        stock = torch.autograd._engine_run_backward
        dualadam.install()

        def is_found_when_stepped_by_hand(layer):
            for ids in torch.arange(40).split(2):
                layer.zero_grad()
                layer(ids).sum().backward()
                layer.weight.data.mul_(0.99).sub_(layer.weight.grad)
            return type(layer.weight) is not torch.nn.Parameter

        small = torch.nn.Embedding(10, 4)
        held = torch.nn.Embedding(400_000, 16)
        optimizer = torch.optim.Adam([{"params": x.parameters()} for x in (small, held)])

        def is_stock_after_training():
            for ids in torch.arange(40).split(1):
                optimizer.zero_grad()
                (held(ids).sum() + small(ids % 10).sum()).backward()
                optimizer.step()
            return torch.autograd._engine_run_backward is stock

        assert is_stock_after_training()
        assert is_found_when_stepped_by_hand(torch.nn.Embedding(400_000, 16))
        gc.collect()
        assert is_stock_after_training()
        group = optimizer.param_groups.pop()
        optimizer.step()
        assert is_found_when_stepped_by_hand(held)
        optimizer.add_param_group(group)
        assert is_stock_after_training()
        del optimizer
        gc.collect()
        assert is_found_when_stepped_by_hand(held)

        dualadam.uninstall()
        torch.nn.Embedding(400_000, 16)
        assert torch.autograd._engine_run_backward is stock
    """)


def test_a_layer_that_has_no_shape_yet_is_found_once_it_has():
    run_python("""
        import warnings, torch, dualadam
        warnings.filterwarnings("error", "dualadam")
        dualadam.install()
        layer = torch.nn.Embedding(1, 16)
        layer.weight = torch.nn.UninitializedParameter()
        for _ in range(20):
            torch.ones(1, requires_grad=True).sum().backward()
        layer.weight.materialize((400_000, 16))
        torch.nn.init.ones_(layer.weight)
        for ids in torch.arange(40).split(2):
            layer.zero_grad()
            layer(ids).sum().backward()
            layer.weight.data.mul_(0.99).sub_(layer.weight.grad)
        assert type(layer.weight) is not torch.nn.Parameter
    """)
