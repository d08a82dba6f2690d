"""The guide's loops with an EMA, PEFT and Accelerate."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dlrt
from helpers import assert_same, small_model, snapshot


def with_ema(model):
    optimizer = torch.optim.AdamW(model.parameters())
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    amp = dlrt.MixedPrecision(model, optimizer)

    def step(x):
        amp.backward(model(x).square().mean())
        ema.update_parameters(model)
        return True

    return dict(model=model, ema=ema, optimizer=optimizer, amp=amp), step


def with_peft(base):
    import peft

    return with_ema(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "3"])))


def with_accelerates_inner_optimizer(model):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step(x):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return accelerator.sync_gradients

    return dict(model=model, optimizer=optimizer.optimizer), step


@pytest.mark.parametrize("make", [with_ema, with_peft, with_accelerates_inner_optimizer])
def test_the_loop_resumes_to_the_same_bits(tmp_path, make):
    def train(run, steps):
        torch.manual_seed(0)
        loader = dlrt.DataLoader(dlrt.data.Tensors(torch.randn(20, 4)), 4, shuffle=True)
        state, step = make(small_model())
        with dlrt.CheckpointManager(
            tmp_path / run, state | dict(loader=loader), max_steps=steps
        ) as checkpoints:
            checkpoints.restore()
            while not checkpoints.done:
                for (x,) in loader:
                    if step(x):
                        checkpoints.step()
                        if checkpoints.done:
                            break
        return snapshot(state)

    train("broken", 3)
    assert_same(train("broken", 8), train("straight", 8))
