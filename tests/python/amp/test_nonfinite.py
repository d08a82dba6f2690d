import math

import pytest
import torch
from torch import nn

import dlrt
from helpers import assert_same, restore, save, small_state, snapshot

UNSCALED = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:an optimizer update was skipped")


def plain_sgd(model, **options):
    return dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 1.0), **options)


@UNSCALED
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_batch_changes_no_weight_moment_rate_or_statistic(dtype, fused, bad):
    state = small_state(fused=fused)
    model, optimizer = state.values()
    state["scheduler"] = scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    amp = dlrt.MixedPrecision(model, optimizer, dtype=dtype, scheduler=scheduler, clip_norm=1.0)

    def step(factor):
        with amp.autocast():
            assert amp.backward(model(torch.randn(6, 4) * factor).float().square().mean())

    step(1)
    before = snapshot(state)
    before["model"]["1.num_batches_tracked"] += 2
    with pytest.warns(UserWarning, match="an optimizer update was skipped") as caught:
        step(bad)
        step(bad)
    assert_same(snapshot(state), before)
    assert (len(caught), amp.skipped_steps) == (1, 2)


def test_statistics_are_mended_in_a_first_step_with_no_autocast():
    model = small_state()["model"]
    plain_sgd(model).backward(model(torch.full((6, 4), math.nan)).mean())
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("size", [3, 70_000])
@pytest.mark.parametrize("kind", [torch.float, torch.double, torch.bfloat16, torch.cfloat], ids=str)
def test_one_bad_element_is_found_and_a_huge_one_is_not_taken_for_it(kind, size):
    model = nn.ParameterList([torch.zeros(size, dtype=kind), torch.zeros(0)])
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 0))
    for last, skipped in ((1, 0), (math.nan, 1), (-math.inf, 2)):
        factors = torch.full((size,), torch.finfo(kind).max / 2, dtype=kind)
        factors[-1] = last
        amp.backward((model[0] * factors).sum().real + model[1].sum())
        assert amp.skipped_steps == skipped


def test_a_sparse_gradient_is_checked():
    model = nn.Embedding(5, 2, sparse=True)
    amp, before = plain_sgd(model), model.weight.clone()
    amp.backward(model(torch.tensor([1, 1])).sum() * math.nan)
    assert model.weight.equal(before)


@UNSCALED
def test_endless_skipping_ends_in_an_error_that_names_the_layer(dtype):
    model = nn.Sequential(nn.Linear(2, 2), nn.Threshold(math.inf, math.nan), nn.Linear(2, 1))
    amp = plain_sgd(model, dtype=dtype)
    with pytest.raises(RuntimeError, match=r"50 updates in a row .* 2\.weight .* 1 \(Threshold\)"):
        for _ in range(50):
            amp.backward(model(torch.ones(2)).square().sum())


def test_the_count_in_a_row_survives_a_restart(run):
    model = nn.Linear(1, 1)
    first, second = plain_sgd(model), plain_sgd(model)
    for _ in range(49):
        first.backward(model.bias.sum() * math.nan)
    save(run, dict(amp=first))
    restore(run, dict(amp=second))
    with pytest.raises(RuntimeError, match="50 updates in a row"):
        second.backward(model.bias.sum() * math.nan)
