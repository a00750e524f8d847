"""One rank of the tests of `lazify` under stock DDP. It compares with the same run without it."""

import contextlib
import copy
import datetime
import gc
import pickle
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import dualadam
from dualadam.torch import lazify
from tests.support.tensors import assert_same, counts

STEPS, ROWS = 5, 110_000


class Net(nn.Module):
    def __init__(self, kind, rows=ROWS):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.kind, self.a = kind, nn.Embedding(rows, 8, padding_idx=0)
        self.b = nn.Parameter(torch.randn(rows, 8)) if kind == "raw" else nn.EmbeddingBag(rows, 8)
        self.head = nn.Identity() if kind == "tables only" else nn.Linear(8, 8)
        self.double()

    def forward(self, ids, uses_b=True):
        x = self.a(ids)
        if self.kind == "raw":
            x = x * self.b[ids // 2]
        elif uses_b:
            x = x + self.b(ids[:, None])
        if self.kind == "tied":
            x = x + (x @ self.a.weight.T).mean(1, keepdim=True)
        return (self.head(x) - 1).square().mean()


def train(convert, kind="plain", first="wrapper", prepare=lambda ddp: ddp, between=None, **options):
    net, rank = Net(kind), dist.get_rank()
    ddp = DistributedDataParallel(net, **options) if first == "wrapper" else None
    optimizer = convert(torch.optim.AdamW(net.parameters(), 0.1, eps=1e-2))
    forward = prepare(ddp := ddp or DistributedDataParallel(net, **options))
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=not options.get("gradient_as_bucket_view"))
        for part in range(1 if options.get("static_graph") else 2):
            seed = torch.Generator().manual_seed(100 * step + 10 * part + rank)
            is_last = part or options.get("static_graph")
            with contextlib.nullcontext() if is_last else ddp.no_sync():
                uses_b = kind not in ("unused", "zero sum") or step == 2 + rank
                loss = forward(torch.randint(30, (5,), generator=seed), uses_b)
                if kind == "zero sum":
                    loss = loss + 0 * sum(x.sum() for x in net.parameters())
                loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        if between:
            between(net, step)
    return net, optimizer


def check(lazy_steps, *args, **options):
    """`lazy_steps` has a number for each of the two tables."""
    (ours, optimizer), (expected, _) = (train(x, *args, **options) for x in (lazify, lambda x: x))
    lines = [x for x, param in enumerate(ours.parameters()) if len(param) == ROWS]
    assert [counts(optimizer, x)[0] for x in lines] == lazy_steps, (options, optimizer.report())
    compare(ours, expected)
    return optimizer.report()


def compare(ours, expected):
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-6)
    for param in ours.parameters():
        dist.broadcast(first := param.detach().clone(), 0)
        assert_same(param.detach(), first)


def options():
    every = [STEPS, STEPS]
    check(every), check(every, first="optimizer"), check(every, "tables only")
    check(every, static_graph=True), check(every, gradient_as_bucket_view=True)
    check([STEPS, 2], "unused", find_unused_parameters=True)
    check(every, "zero sum")
    check([STEPS - 1, STEPS], "raw"), check([STEPS - 1, STEPS], "raw", static_graph=True)
    assert "`.T` at" in check([0, STEPS], "tied")


def with_hook(hook):
    return lambda ddp: ddp.register_comm_hook(None, hook) or ddp


def hooks():
    check([STEPS, STEPS], prepare=with_hook(default_hooks.allreduce_hook))
    assert "rounding_hook" in check([0, 0], prepare=with_hook(rounding_hook))


def rounding_hook(state, bucket):
    rounded = bucket.buffer().bfloat16().double() / dist.get_world_size()
    return dist.all_reduce(rounded, async_op=True).get_future().then(lambda x: x.value()[0])


def one_rank_reads():
    def read(net, step):
        if dist.get_rank() == 0:
            with torch.no_grad():
                net(torch.arange(40)) if step != 2 else pickle.dumps(net.state_dict())

    check([STEPS, STEPS], between=read)


def recorded_steps():
    """With accumulation and clipping, while one rank alone evaluates and saves."""

    def run(convert, kind, has_habit):
        ddp = DistributedDataParallel(net := Net("plain"))
        optimizer = convert(kind(net.parameters(), 0.05, eps=1e-2))
        average = copy.deepcopy(net)
        for step in range(20):
            optimizer.zero_grad()
            with ddp.no_sync():
                ddp(torch.tensor([1 + step, 30 + dist.get_rank()])).backward()
            ddp(torch.tensor([2, 40 + step * dist.get_rank()])).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            for old, new in zip(average.parameters(), net.parameters(), strict=True):
                if has_habit:
                    old.data.lerp_(new.data, 0.1)
            if dist.get_rank() == 0 and step in (9, 13):
                with torch.no_grad():
                    net(torch.arange(60)) if step == 9 else pickle.dumps(net.state_dict())
        return nn.ModuleList([net, average]), optimizer

    with mock.patch.dict("os.environ", DUALADAM="always"):
        for case in (torch.optim.NAdam, False), (torch.optim.NAdam, True), (torch.optim.Adam, True):
            ours, optimizer = run(lazify, *case)
            assert counts(optimizer)[0] >= 14, optimizer.report()
            assert counts(optimizer)[2] <= 4, optimizer.report()
            compare(ours, run(lambda x: x, *case)[0])
        on_one_rank = torch.optim.Adam, dist.get_rank() == 0
        compare(run(lazify, *on_one_rank)[0][0], run(lambda x: x, *on_one_rank)[0][0])


def long_run(convert, steps, between):
    """Returns the model, its optimizer, and the steps in which we all-reduced a whole table."""
    ddp = DistributedDataParallel(net := Net("plain"))
    optimizer = convert(torch.optim.AdamW(net.parameters(), 0.01, eps=1e-2, fused=True))
    stock_all_reduce, whole = dist.all_reduce, []

    def all_reduce(tensor, *args, **kwargs):
        whole.extend([step] * (len(tensor) == ROWS))
        return stock_all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        for step in range(steps):
            optimizer.zero_grad()
            loss = ddp(torch.tensor([1 + step % 7, 9 + dist.get_rank()]))
            between(net, step, loss).backward()
            optimizer.step()
    return net, optimizer, whole


def the_ledger():
    def evaluate_alone(net, step, loss):
        with torch.no_grad():
            for ids in torch.arange(1500).split(1) if step == 5 and dist.get_rank() == 0 else ():
                net.a(ids)
        return loss

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dualadam")
        ours, optimizer, _ = long_run(lazify, 12, evaluate_alone)
    assert counts(optimizer)[:2] == (12, 0), optimizer.report()
    compare(ours, long_run(lambda x: x, 12, evaluate_alone)[0])

    def cover_at_first(net, step, loss):
        """On one rank alone, which must not make the ranks choose differently."""
        is_covered = 2 <= step < 40 and dist.get_rank() == 1
        return loss + 1e-3 * net.a(torch.arange(ROWS)).sum() if is_covered else loss

    ours, optimizer, whole = long_run(lazify, 75, cover_at_first)
    # Once it has left it is DDP's again, until its trial after 64 passes.
    assert 2 <= whole[0] <= whole[-1] < 32, whole
    assert counts(optimizer)[:2] == (2 + 11, 62), optimizer.report()
    compare(ours, long_run(lambda x: x, 75, cover_at_first)[0])


def compiled():
    def prepare(ddp):
        torch.compiler.reset()
        return torch.compile(ddp, backend="aot_eager")

    check([STEPS, STEPS], prepare=prepare)


def uneven_inputs_and_copies():
    def run(convert):
        ddp = DistributedDataParallel(net := Net("plain"))
        optimizer = convert(torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))

        def steps(ddp, count):
            for step in range(count):
                optimizer.zero_grad()
                ddp(torch.tensor([step + 1, 9 + dist.get_rank()])).backward()
                optimizer.step()

        steps(ddp, 2)
        assert b"dualadam" not in pickle.dumps(copy.copy(ddp))
        with Join([ddp]):
            steps(ddp, 2 * dist.get_rank())
        return net

    compare(run(lazify), run(lambda x: x))


def both_ways(program, lazy_steps, kind="plain", ranks_agree=True, **options):
    """`program(ddp, net, ids)` leaves the gradients of one step."""

    def run(convert):
        ddp = DistributedDataParallel(net := Net(kind), **options)
        optimizer = convert(torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))
        for step in range(STEPS):
            optimizer.zero_grad()
            program(ddp, net, torch.tensor([1 + step, 9 + dist.get_rank()]))
            optimizer.step()
        return net, optimizer

    expected, _ = run(lambda x: x)
    ours, optimizer = run(lazify)
    assert counts(optimizer, 0)[0] == lazy_steps, (program.__name__, optimizer.report())
    if ranks_agree:
        compare(ours, expected)
    else:
        torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


def is_last_step(ids):
    return int(ids[0]) == STEPS


def arming_by_hand():
    def within_forward(ddp, net, ids):
        """As Lightning does under manual optimization."""

        def forward(ids):
            del net.forward
            loss = net(ids)
            ddp.reducer._rebuild_buckets()
            ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])
            loss.backward()
            ddp.require_backward_grad_sync = False

        net.forward, ddp.require_backward_grad_sync = forward, True
        ddp(ids)

    def after_no_sync(ddp, net, ids):
        """As accelerate's `trigger_sync_in_backward` does."""
        with ddp.no_sync():
            loss = ddp(ids)
        ddp.reducer.prepare_for_backward([])
        loss.backward()

    def past_the_wrapper(ddp, net, ids):
        loss = net(ids)
        ddp.reducer.prepare_for_backward([])
        loss.backward()

    def left_armed(ddp, net, ids):
        ddp(ids)  # an evaluation without `no_grad`
        with ddp.no_sync():
            ddp(ids).backward()

    both_ways(within_forward, STEPS), both_ways(within_forward, STEPS, find_unused_parameters=True)
    both_ways(after_no_sync, STEPS), both_ways(left_armed, STEPS), both_ways(past_the_wrapper, 0)


def several_backward_passes():
    def parts(ddp, net, ids):
        ones = torch.ones(8, dtype=torch.float64) + dist.get_rank()
        net.forward = lambda: ((net.a(ids) * net.b(ids[:, None])).sum(), net.head(ones).sum())
        return ddp()

    def tables_first(*arguments):
        for loss in parts(*arguments):
            loss.backward(retain_graph=True)  # `find_unused_parameters` joins the two graphs

    def tables_last(*arguments):
        for loss in reversed(parts(*arguments)):
            loss.backward(retain_graph=True)

    def nested(ddp, net, ids):
        def block(x):
            return x * net.b(ids[:, None])

        net.forward = lambda: net.head(checkpoint(block, net.a(ids), use_reentrant=True)).sum()
        ddp().backward()

    def then_one_that_is_not_averaged(ddp, net, ids):
        ddp(ids).backward()
        net(torch.tensor([5])).backward()

    for program in (tables_first, tables_last, nested, then_one_that_is_not_averaged):
        both_ways(program, STEPS)
    for program in (tables_first, tables_last):

        def at_the_end(ddp, net, ids, program=program):
            """With this option, stock DDP fails in the step after one with two passes."""
            if is_last_step(ids):
                program(ddp, net, ids)
            else:
                sum(parts(ddp, net, ids)).backward()

        # Stock DDP is done after the first pass, so each rank keeps its own second gradient.
        both_ways(at_the_end, STEPS, ranks_agree=False, find_unused_parameters=True)


def unused_and_frozen():
    def unused_then_local(ddp, net, ids):
        ddp(ids, uses_b=False).backward()
        if dist.get_rank() == 0 and is_last_step(ids):  # DDP is done, so this must send nothing
            torch.autograd.backward(net.b(ids[:, None]).sum())
            net.b.weight.grad = None

    def frozen_head(ddp, net, ids):
        net.head.requires_grad_(False)
        ddp(ids).backward()

    def thawed_head(ddp, net, ids):
        is_first = int(ids[0]) == 1
        net.head.requires_grad_(not is_first)
        if not is_first and dist.get_rank():
            net.forward = lambda ids: net.head(torch.ones(8, dtype=torch.float64)).sum()
        ddp(ids).backward()

    for program in (unused_then_local, frozen_head, thawed_head):
        both_ways(program, STEPS, find_unused_parameters=True)


def sparse_layers():
    def run(convert):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(2 * ROWS, 8, sparse=True), nn.Linear(8, 1)).double()
        ddp, optimizer = (
            DistributedDataParallel(net),
            convert(torch.optim.Adagrad(net.parameters())),
        )
        for step in range(STEPS):
            optimizer.zero_grad()
            ddp(torch.tensor([step, 9 + dist.get_rank()])).square().sum().backward()
            optimizer.step()
        return net

    compare(run(lazify), run(lambda x: x))


def leaving():
    """The wrapper is dropped, or dualadam is uninstalled, and training goes on."""

    def run(convert, uninstalls):
        ddp = DistributedDataParallel(net := Net("plain"))
        optimizer = convert(torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))

        def steps(model, count):
            for step in range(count):
                optimizer.zero_grad()
                model(torch.tensor([step + 1, 9 + dist.get_rank()])).backward()
                optimizer.step()

        steps(ddp, 3)
        if uninstalls:
            optimizer.zero_grad()
            loss = ddp(torch.tensor([5 + dist.get_rank()]))
            dualadam.uninstall()
            loss.backward()
            optimizer.step()
            steps(ddp, 3)
        else:
            ddp(torch.tensor([1]))  # which leaves its reducer armed
            del ddp
            gc.collect()
            steps(net, dist.get_rank())
        return net.state_dict()

    for uninstalls in (False, True):
        outcomes = (run(convert, uninstalls) for convert in (lazify, lambda x: x))
        torch.testing.assert_close(*outcomes, rtol=1e-6, atol=1e-6)


def sharded_optimizer():
    """Each rank lazifies another table."""

    def zero(convert):
        return lambda stock: convert(
            ZeroRedundancyOptimizer(stock.param_groups[0]["params"], torch.optim.Adam, lr=0.1)
        )

    compare(*(train(zero(x))[0] for x in (lazify, lambda x: x)))


def traffic():
    """After the start, neither DDP nor the exchange sends anything of a table's size."""
    sent = []

    def spying(name):
        stock = getattr(dist, name)
        return mock.patch.object(
            dist,
            name,
            lambda *args, **kwargs: sent.append(args[0].nbytes) or stock(*args, **kwargs),
        )

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with spying("all_reduce"), spying(gather):
        train(lazify, prepare=with_hook(default_hooks.allreduce_hook))  # which calls the first
    assert 0 < max(sent) < 10_000


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "dualadam")
    warnings.filterwarnings("error", "dualadam has failed")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for name in sys.argv[1].split(","):
        globals()[name]()
    dist.destroy_process_group()
