import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dlrt
from helpers import assert_same, restore, save, small_model, small_state, snapshot


def scheduled_state(fused):
    state = small_state(fused=fused)
    return state | dict(scheduler=torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.9))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_equals_the_textbook_loop(dtype, accumulate, fused):
    def history(textbook):
        torch.manual_seed(1)
        state = scheduled_state(fused)
        model, optimizer, scheduler = state.values()
        scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
        amp = dlrt.MixedPrecision(
            model, optimizer, dtype=dtype, scheduler=scheduler, accumulate=accumulate, clip_norm=0.7
        )
        for batch in range(1, 31):
            own = (
                torch.autocast("cpu", dtype) if dtype is not torch.float32 else torch.enable_grad()
            )
            with own if textbook else amp.autocast():
                loss = 20 * F.mse_loss(model(torch.randn(6, 4)), torch.ones(6, 2))
            if not textbook:
                assert amp.backward(loss) == (batch % accumulate == 0)
                continue
            scaler.scale(loss / accumulate).backward()
            if batch % accumulate == 0:
                scale = scaler.get_scale()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.7)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if scaler.get_scale() >= scale:
                    scheduler.step()
        assert scheduler.last_epoch > 0
        return snapshot(state | dict(scaler=scaler if textbook else amp.scaler))

    assert_same(history(textbook=False), history(textbook=True))


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_changes_nothing_but_the_scale(fused):
    state = scheduled_state(fused)
    model, optimizer, scheduler = state.values()
    amp = dlrt.MixedPrecision(model.eval(), optimizer, dtype=torch.float16, scheduler=scheduler)

    def step(factor):
        with amp.autocast():
            assert amp.backward(model(torch.randn(6, 4)).float().mean() * factor)

    step(1e-3)
    before = snapshot(state)
    assert before["scheduler"]["last_epoch"] == 1
    step(1e9)
    assert_same(snapshot(state), before)
    assert amp.scaler.get_scale() == 32768


def test_a_loss_that_is_always_nan_ends_in_an_error_that_names_a_parameter():
    model = nn.ModuleDict(dict(fine=nn.Linear(2, 1), broken=nn.Linear(2, 1)))
    optimizer = torch.optim.SGD(model.parameters())
    amp = dlrt.MixedPrecision(model, optimizer, dtype=torch.float16, clip_norm=1.0)
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"50 updates in a row .* broken\.weight"):
        for _ in range(100):
            amp.backward(model.fine(x) + model.broken(x) * math.nan)


@pytest.mark.parametrize("bad_batch", [0, 3])
def test_an_overflow_in_the_forward_pass_leaves_batchnorm_finite(bad_batch):
    model, optimizer = small_state().values()
    amp = dlrt.MixedPrecision(model, optimizer, dtype=torch.float16, accumulate=2)
    for batch in range(6):
        before = model[1].running_var.clone()
        with amp.autocast():
            loss = model(torch.randn(6, 4) * (1e6 if batch == bad_batch else 1)).float().mean()
        assert model[1].running_var.isfinite().all() == (batch != bad_batch)
        amp.backward(loss)
        assert torch.equal(model[1].running_var, before) == (batch == bad_batch)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gan_gets_the_weights_of_the_textbook_loop(accumulate):
    def weights(textbook):
        torch.manual_seed(1)
        maker, critic = nets = nn.Linear(2, 4), small_model()
        optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in nets]
        amps = [
            dlrt.MixedPrecision(net, optimizer, accumulate=accumulate)
            for net, optimizer in zip(nets, optimizers, strict=True)
        ]

        def learn(which, loss, batch):
            if not textbook:
                amps[which].backward(loss)
                return
            (loss / accumulate).backward(inputs=list(nets[which].parameters()))
            if batch % accumulate == 0:
                optimizers[which].step()
                optimizers[which].zero_grad()

        for batch in range(1, 9):
            fake = maker(torch.randn(5, 2))
            learn(
                1,
                critic(fake.detach()).exp().mean() - critic(torch.randn(5, 4)).tanh().mean(),
                batch,
            )
            learn(0, -critic(fake).tanh().mean(), batch)
        return [net.state_dict() for net in nets]

    assert_same(weights(textbook=False), weights(textbook=True))


@pytest.mark.parametrize("weight", [int, torch.tensor, None])
def test_a_short_or_weighted_window_gives_the_gradient_of_one_batch(weight):
    model, x = nn.Linear(4, 1), torch.randn(10, 4)
    (expected,) = torch.autograd.grad(model(x).square().mean(), model.weight)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters()), accumulate=4)
    for part in x.split([1, 9] if weight else 5):
        assert not amp.backward(model(part).square().mean(), weight=weight and weight(len(part)))
    assert (amp.flush(), amp.flush()) == (True, False)
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize("dtypes", [("half", "half"), ("bfloat16", "half"), ("half", "float")])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_open_window_resumes_even_in_another_precision(run, sparse, dtypes):
    def build(dtype):
        model = nn.Embedding(5, 2, sparse=sparse)
        optimizer = torch.optim.SGD(model.parameters())
        amp = dlrt.MixedPrecision(model, optimizer, dtype=getattr(torch, dtype), accumulate=2)
        return dict(model=model, amp=amp)

    saved, loaded = map(build, dtypes)
    saved["amp"].backward(saved["model"](torch.tensor([1, 1, 3])).sum())
    save(run, saved)
    restore(run, loaded)
    assert loaded["amp"].flush()
    assert loaded["model"].weight.grad.to_dense()[:, 0].tolist() == [0, 2, 0, 1, 0]


def test_a_list_of_optimizers_steps_together_or_not_at_all():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), 1.0) for layer in model]
    amp = dlrt.MixedPrecision(model, optimizers, dtype=torch.float16)
    before = copy.deepcopy(model.state_dict())
    amp.backward(model[0].bias.sum() + model[1].bias.sum() * math.inf)
    assert_same(model.state_dict(), before)
    amp.backward(model[0].bias.sum() + model[1].bias.sum())
    assert all(model.state_dict()[key] == before[key] - 1 for key in ("0.bias", "1.bias"))


def test_an_error_in_a_backward_hook_keeps_its_type_and_the_window():
    model = nn.Linear(1, 1)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters()), accumulate=2)
    amp.backward(model.bias.sum())
    failing = model.bias.sum()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        amp.backward(failing)
    assert amp.backward(model.bias.sum() * 3) and model.bias.grad.item() == 2


def test_a_cpu_computes_in_fp32_and_misuse_is_named():
    model, optimizer = small_state().values()
    amp = dlrt.MixedPrecision(model, optimizer)
    with amp.autocast():
        output = model(torch.randn(6, 4))
    assert amp.dtype is output.dtype is torch.float32 and amp.grad_norm is None
    with pytest.raises(ValueError, match="Take its mean"):
        amp.backward(output)
    with pytest.raises(ValueError, match="weight must be 0 or more"):
        amp.backward(output.sum(), weight=-1)
    for options in (dict(accumulate=0), dict(clip_norm=0), dict(dtype=torch.int8)):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
            dlrt.MixedPrecision(model, optimizer, **options)
