import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dlrt
from helpers import assert_same, restore, save


@given(
    overflows=st.lists(st.sampled_from([None, None, 0, 1]), min_size=1, max_size=10),
    options=st.fixed_dictionaries(
        dict(
            init_scale=st.sampled_from([3.0, 2.0**16, 2.0**127]),
            growth_factor=st.sampled_from([2.0, 1.7]),
            backoff_factor=st.sampled_from([0.5, 0.3]),
            growth_interval=st.integers(1, 3),
            enabled=st.sampled_from([True, True, False]),
        )
    ),
    fused=st.booleans(),
    unscales=st.booleans(),
)
def test_it_equals_torchs_scaler_step_for_step(overflows, options, fused, unscales):
    start = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    def history(scaler):
        model = copy.deepcopy(start)
        optimizers = [torch.optim.AdamW(layer.parameters(), fused=fused) for layer in model]
        for step, overflow in enumerate(overflows):
            model.zero_grad()
            scaler.scale(model(torch.full((3,), step / 7)).square().mean()).backward()
            if overflow is not None:
                model[overflow].bias.grad[0] = math.inf
            for optimizer in optimizers:
                if unscales:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
            yield copy.deepcopy([x.state_dict() for x in (scaler, model, *optimizers)])

    ours, torchs = dlrt.GradScaler("cpu", **options), torch.amp.GradScaler("cpu", **options)
    assert_same(list(history(ours)), list(history(torchs)))


def overflow_once(scaler, weight, optimizer, factor=math.inf):
    optimizer.zero_grad()
    scaler.scale(weight.sum() * factor).backward()
    scaler.step(optimizer)
    scaler.update()


def test_the_scale_and_the_growth_counter_resume_and_torchs_scaler_reads_them(run):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight])
    scaler, resumed, torchs = dlrt.GradScaler(), dlrt.GradScaler(), torch.amp.GradScaler("cpu")
    for factor in [math.inf] * 8 + [1.0] * 3:
        overflow_once(scaler, weight, optimizer, factor)
    save(run, dict(scaler=scaler))
    restore(run, dict(scaler=resumed))
    restore(run, dict(scaler=torchs))
    assert (resumed.get_scale(), resumed.state_dict()["_growth_tracker"]) == (256, 3)
    assert resumed.state_dict() == torchs.state_dict() == scaler.state_dict()
    scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=4, growth_factor=3).state_dict())
    assert (scaler.get_scale(), scaler.get_growth_factor()) == (4, 3)


def test_torchs_other_calls_work():
    scaler = dlrt.GradScaler(init_scale=4)
    scaled = scaler.scale([torch.tensor(1.0), (torch.tensor(2.0),)])
    assert_same(scaled, [torch.tensor(4.0), (torch.tensor(8.0),)])
    scaler.update(32.0)
    scaler.set_growth_interval(7)
    scaler.set_backoff_factor(0.25)
    weight = nn.Parameter(torch.ones(1))
    overflow_once(scaler, weight, torch.optim.SGD([weight]))
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (8, 7)
    assert dlrt.GradScaler(enabled=False).step(torch.optim.SGD([weight]), lambda: 5) == 5


def test_calls_out_of_order_say_what_is_missing():
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight]), dlrt.GradScaler()
    with pytest.raises(RuntimeError, match=r"before scale\(\)"):
        scaler.step(optimizer)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match=r"without step\(\)"):
        scaler.update()
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"Call update\(\)"):
            again(optimizer)


def test_a_setter_refuses_what_the_constructor_does():
    scaler = dlrt.GradScaler()
    with pytest.raises(ValueError, match="growth_interval must be at least 1"):
        scaler.set_growth_interval(0)
    assert scaler.get_growth_interval() == 2000
