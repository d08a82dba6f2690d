import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import dlrt
from helpers import restore, save

SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.01),
    "multi_step": lambda o: lr_scheduler.MultiStepLR(o, [2, 9]),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 2.0, 30),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [4]
    ),
}


def sgd(rate=1.0):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    return torch.optim.SGD([dict(params=weights[:1]), dict(params=weights[1:], lr=0.5)], rate)


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen += [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@given(st.sampled_from(list(SCHEDULES)), st.integers(0, 25))
def test_a_warm_up_multiplies_any_schedule(name, steps):
    full = rates(SCHEDULES[name](sgd()), 20)
    expected = [rate * min((i // 2 + 1) / max(steps, 1), 1) for i, rate in enumerate(full)]
    assert rates(dlrt.Warmup(SCHEDULES[name](sgd()), steps), 20) == expected


@pytest.mark.parametrize("rate", [lambda: 0.3, lambda: torch.tensor(0.3)])
@pytest.mark.parametrize("name", [*SCHEDULES, None])
@pytest.mark.parametrize("at", [3, 6, 9])
def test_a_warm_up_resumes_to_the_same_rates(run, name, at, rate):
    def make():
        warmup = dlrt.Warmup(SCHEDULES.get(name, lambda o: o)(sgd(rate())), 7)
        return dict(warmup=warmup, optimizer=warmup.optimizer)

    first, second = make(), make()
    before = rates(first["warmup"], at)
    save(run, first)
    restore(run, second)
    assert before + rates(second["warmup"], 12 - at) == rates(make()["warmup"], 12)


def test_a_scheduler_of_another_pace_steps_while_the_warm_up_is_lifted():
    optimizer = sgd()
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    warmup = dlrt.Warmup(optimizer, 4)
    assert rates(warmup, 1) == [0.25, 0.125]
    with warmup.lifted():
        plateau.step(1)
        plateau.step(2)
    assert rates(warmup, 4)[::2] == [0.25, 0.375, 0.5, 0.5]


def test_a_rate_that_is_changed_behind_a_warm_up_is_not_lost_in_silence():
    warmup = dlrt.Warmup(sgd(), 4)
    warmup.optimizer.param_groups[0]["lr"] = 0.01
    with pytest.raises(RuntimeError, match="Pass the scheduler to Warmup"):
        warmup.step()


def test_scale_lr_follows_its_rule():
    assert dlrt.scale_lr(0.1, 256, 1024) == 0.4
    assert dlrt.scale_lr(0.1, 256, 1024, "sqrt") == 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dlrt.scale_lr(0.1, 0, 8), "base_batch_size must be at least 1"),
        (lambda: dlrt.scale_lr(0.1, 8, 8, "cubic"), '"linear" or "sqrt"'),
        (lambda: dlrt.Warmup(sgd(), -1), "0 or more"),
        (lambda: dlrt.Warmup(sgd(), 0.1), "whole number"),
        (lambda: dlrt.Warmup(lr_scheduler.ReduceLROnPlateau(sgd()), 5), "lifted"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
