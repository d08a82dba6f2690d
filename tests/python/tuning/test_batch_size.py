import random
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrt
from dlrt import _C
from helpers import assert_same, seed_everything, small_state, snapshot, train
from launching import on_ranks

pytestmark = pytest.mark.slow


@given(
    st.integers(1, 5000), st.integers(1, 5000), st.none() | st.integers(1, 3000), st.integers(1, 4)
)
def test_the_search_finds_the_largest_size_in_few_tries(room, limit, share, ranks):
    request, tried = _C.BatchRequest(limit, share and share * ranks, ranks), []
    most = min(room, limit, share or room)
    assert request.largest(lambda size: tried.append(size) or size <= room) == most
    assert len(set(tried)) == len(tried) <= 2 * most.bit_length() + 1
    assert most == 1 or 1 not in tried
    size = max(n for n in range(1, most + 1) if (share or n) % n == 0)
    assert request.plan(most) == (size, (share or size) // size)


def whole_trainer():
    seed_everything(0)
    state = small_state()
    state["scheduler"] = torch.optim.lr_scheduler.OneCycleLR(state["optimizer"], 0.1, 12)
    state["amp"] = dlrt.MixedPrecision(
        state["model"],
        state["optimizer"],
        scheduler=state["scheduler"],
        dtype=torch.half,
        accumulate=2,
    )
    state["loader"] = dlrt.DataLoader(dlrt.data.Tensors(torch.randn(99, 4)), 3, shuffle=True)

    def step(size):
        (x,) = next(iter(state["loader"]))
        with state["amp"].autocast():
            loss = state["model"](x + np.random.rand() + random.random()).mean() / 100
        if size > 37:
            state["model"].eval()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        state["amp"].backward(loss)

    return state, step


@pytest.mark.parametrize("steps_before", [0, 3])
def test_training_goes_on_as_if_there_had_been_no_search(steps_before):
    def outcome(searches):
        state, step = whole_trainer()
        for _ in range(steps_before):
            step(2)
        state["loader"].set_epoch(5)
        if searches:
            assert dlrt.find_batch_size(step, global_batch_size=256) == (32, 8)
        for _ in range(5):
            step(2)
        return snapshot(state)

    assert_same(outcome(True), outcome(False))


def test_another_error_is_raised_with_the_state_put_back():
    state = small_state()
    train(state)
    before, gradient = snapshot(state), state["model"][0].weight.grad.clone()

    def step(size):
        train(state)
        raise RuntimeError("shapes differ")

    with pytest.raises(RuntimeError, match="shapes differ"):
        dlrt.find_batch_size(step)
    assert_same(snapshot(state), before)
    assert_same(state["model"][0].weight.grad, gradient)


def search_with_little_memory():
    room = (400, 900)[torch.distributed.get_rank()] << 20

    def step(size):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
        try:
            torch.empty(size, 64 << 20, dtype=torch.uint8)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

    return tuple(dlrt.find_batch_size(step))


def test_ranks_that_really_run_out_of_memory_agree_on_the_smaller_size():
    assert on_ranks(2, search_with_little_memory) == [(6, 1), (6, 1)]


def never_fits(size):
    raise MemoryError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "even a batch of one"),
        (dict(limit=0), "limit must be"),
        (dict(global_batch_size=0), "must be a positive multiple"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        dlrt.find_batch_size(never_fits, **options)
