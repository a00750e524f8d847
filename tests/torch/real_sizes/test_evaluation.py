"""A long evaluation makes a table plain, and a short one does not."""

import threading
from functools import partial

import pytest
import torch

from dualadam.torch import LazyAdamW
from tests.support.harness import Run, both_ways
from tests.support.ledgers import FUSED, MIDDLING, evaluate, is_plain
from tests.support.recorded import cause
from tests.support.setups import LARGE
from tests.support.tensors import assert_same


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_long_evaluation_makes_the_table_plain_until_training_goes_on(set_to_none):
    def program(run):
        for _ in range(2):
            for _ in range(20):
                run.optimizer.zero_grad(set_to_none)
                run.loss(run.batch()).backward()
                run.optimizer.step()
            run.seen.append(evaluate(run))
            assert is_plain(run.table)
        run.train(3)

    ours = both_ways(LARGE.but(rtol=1e-5, atol=1e-5), program, counts=(41, 2, 2))
    assert "plain until the next step" in cause(ours)


def test_an_evaluation_that_records_its_graphs_makes_the_table_plain_too():
    def program(run):
        run.train(20)
        for ids in torch.arange(1500).split(1):
            score = run.model(ids).sum()
        assert is_plain(run.table)
        run.train(3)
        return score.detach()

    both_ways(LARGE, program, counts=(22, 1, 1))


@pytest.mark.parametrize("accumulates", [False, True])
def test_many_small_lookups_that_train_are_no_evaluation(accumulates):
    def step(run):
        run.optimizer.zero_grad()
        losses = (run.loss(ids) for ids in torch.arange(1500).split(1))
        for loss in losses if accumulates else [sum(losses)]:
            loss.backward()
        run.optimizer.step()

    assert Run(LARGE.but(step=step), "lazify").train(3).counts == (3, 0, 0)


def test_an_evaluation_at_the_very_start_costs_one_step():
    def program(run):
        evaluate(run.train(1))
        run.train(20)

    both_ways(MIDDLING.but(optimizer=FUSED), program, counts=(20, 1))


def test_a_short_evaluation_costs_no_flush():
    def program(run):
        for _ in range(30):
            evaluate(run.train(1), users=40)

    both_ways(LARGE, program, counts=(30, 0, 0))


def test_a_state_dict_that_is_kept_from_an_evaluation_costs_no_later_step():
    def program(run):
        evaluate(run.train())
        kept = run.model.state_dict(), run.optimizer.state_dict()
        run.train()
        return kept[0]["weight"].clone(), kept[1]["state"][0]["exp_avg"].clone()

    both_ways(LARGE.but(rtol=1e-6, atol=1e-6), program, counts=(11, 1))


def test_reads_on_another_thread_decide_nothing():
    run = Run(LARGE, "lazify").train()
    thread = threading.Thread(target=evaluate, args=(run,))
    thread.start()
    thread.join()
    assert_same(run.train().table, Run(LARGE, "lazify").train(12).table)
    assert run.counts[:2] == (12, 0)


def test_one_of_our_classes_never_needs_a_dense_gradient_after_an_evaluation():
    setup = LARGE.but(our_class=partial(LazyAdamW, catch_up=True, auto_sparse=True))
    run = Run(setup, "our class").train()
    evaluate(run)
    assert run.train().counts[:2] == (12, 0)


def reads_until_plain(run):
    reads = 0
    while not is_plain(run.table):
        evaluate(run, users=1)
        reads += 1
    return reads


def test_a_table_rests_sooner_once_its_flush_is_paid_for():
    flushed = Run(LARGE, "lazify").train()
    flushed.optimizer.flush()
    assert reads_until_plain(flushed) < 0.8 * reads_until_plain(Run(LARGE, "lazify").train())


def test_a_table_rests_sooner_in_its_second_evaluation():
    run = Run(LARGE, "lazify")
    first = reads_until_plain(run.train(20))
    assert reads_until_plain(run.train(20)) < first / 4


def test_short_runs_of_reads_that_begin_after_an_evaluation_soon_cost_no_more_rests():
    run = Run(LARGE, "lazify")
    short = reads_until_plain(run.train(20)) // 3
    rests = []
    for _ in range(16):
        evaluate(run.train(20), users=short)
        rests.append(is_plain(run.table))
    assert rests == [True] * 7 + [False] * 9
