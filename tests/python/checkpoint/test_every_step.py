"""Four scripts, each stopped at every one of its steps and compared with a straight run."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dlrt
from helpers import assert_same, seed_everything, small_model, snapshot


def make_loader(samples=14, **options):
    x = torch.arange(samples * 4.0).view(samples, 4).sin()
    data = dlrt.data.Tensors(x, (x.sum(dim=1) > 0).long())
    return dlrt.DataLoader(data, batch_size=3, shuffle=True, **options)


def epochs_with_evaluation(run, watcher, moment, **options):
    """Five batches an epoch and two a window, so that evaluations meet open windows."""
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    amp = dlrt.MixedPrecision(model, optimizer, accumulate=2)
    loader, held_out = make_loader(num_workers=2), make_loader(6)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, amp=amp, loader=loader)
    state["held_out"] = held_out
    history = {"losses": []}
    with dlrt.CheckpointManager(
        run,
        state | dict(history=history),
        keep_last=1,
        keep_best=dlrt.Best("loss"),
        watcher=watcher,
        **options,
    ) as checkpoints:
        checkpoints.restore()
        for _ in range(loader.epoch, 3):
            for x, y in loader:
                ended = amp.backward(F.cross_entropy(model(x), y))
                moment()
                if ended:
                    checkpoints.step()
            with checkpoints.evaluating() as saved:
                model.eval()
                loss = 0.0
                for x, y in held_out:
                    loss += F.cross_entropy(model(x + torch.randn(4)), y).item()
                    moment()
                    checkpoints.poll()
                model.train()
                saved.record(loss=loss)
            history["losses"].append(loss)
            scheduler.step()
        end = snapshot(state), list(history["losses"])
        return end, checkpoints.restore("best"), snapshot(state)


def steps_with_accumulation(run, watcher, moment, **options):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    amp = dlrt.MixedPrecision(
        model, optimizer, dtype=torch.float16, scheduler=scheduler, accumulate=3, clip_norm=0.5
    )
    loader = make_loader()
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, amp=amp, loader=loader)
    with dlrt.CheckpointManager(run, state, max_steps=8, watcher=watcher, **options) as checkpoints:
        checkpoints.restore()
        while not checkpoints.done:
            for x, y in loader:
                with amp.autocast():
                    loss = 3 * F.cross_entropy(model(x + np.random.randn()), y)
                if amp.backward(loss, weight=len(y)):
                    moment()
                    checkpoints.step()
                    if checkpoints.done:
                        break
    assert 0 < scheduler.last_epoch < 8, "some updates overflow, and some do not"
    return snapshot(state)


def gan(run, watcher, moment, **options):
    """The two windows differ in length, so a save often finds one of them open."""
    maker, critic = nn.Linear(2, 4), small_model()
    optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in (maker, critic)]
    maker_amp = dlrt.MixedPrecision(maker, optimizers[0], accumulate=2)
    critic_amp = dlrt.MixedPrecision(critic, optimizers[1], accumulate=3)
    loader = make_loader()
    state = dict(maker=maker, critic=critic, maker_amp=maker_amp, critic_amp=critic_amp)
    state |= dict(loader=loader, maker_adam=optimizers[0], critic_adam=optimizers[1])
    with dlrt.CheckpointManager(run, state, watcher=watcher, **options) as checkpoints:
        checkpoints.restore()
        for epoch in range(loader.epoch, 2):
            loader.set_epoch(epoch)
            for real, _ in loader:
                fake = maker(torch.randn(3, 2))
                critic_amp.backward(
                    critic(fake.detach()).sigmoid().mean() - critic(real).tanh().mean()
                )
                maker_amp.backward(-critic(fake).sigmoid().mean())
                moment()
                checkpoints.step()
    return snapshot(state)


def watcher_with_torch_save(run, watcher, moment, every_steps=None):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    state, file, start = dict(model=model, optimizer=optimizer), run / "last.pt", 0
    run.mkdir(parents=True, exist_ok=True)
    if file.exists():
        start, saved, generator = torch.load(file)
        torch.set_rng_state(generator)
        for name, value in state.items():
            value.load_state_dict(saved[name])
    for step in range(start + 1, 9):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        moment()
        action = watcher.check()
        if action is not dlrt.Action.CONTINUE or every_steps:
            torch.save((step, snapshot(state), torch.get_rng_state()), file)
        if action is dlrt.Action.STOP:
            watcher.exit()
    return snapshot(state)


SCRIPTS = [epochs_with_evaluation, steps_with_accumulation, gan, watcher_with_torch_save]


class Crash(Exception):
    pass


def live(script, run, stop_at=None, how="notice"):
    """One life of a script. Returns its result, or None if it was stopped; and its moments."""
    # A resumed life must take nothing from its own seeds.
    resumes = any(run.glob("step-*")) or (run / "last.pt").exists()
    seed_everything(1 if resumes else 0)
    moments = itertools.count(1)

    def moment():
        if next(moments) == stop_at:
            if how == "crash":
                raise Crash
            watcher.trigger()

    with dlrt.SpotWatcher() as watcher:
        try:
            result = script(run, watcher, moment, every_steps=1 if how == "crash" else None)
        except (dlrt.Preempted, Crash):
            result = None
    return result, next(moments) - 1


@pytest.mark.parametrize("how", ["notice", "crash"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_one_stop_at_any_moment_ends_on_the_same_bits(run, script, how):
    expected, moments = live(script, run / "straight")
    for stop_at in range(1, moments + 1):
        directory = run / str(stop_at)
        result, _ = live(script, directory, stop_at, how)
        assert result is None or stop_at == moments, "only the step that finishes runs on"
        result, repeated = live(script, directory)
        assert_same(result, expected, f"stopped at {stop_at}")
        # At worst it does an evaluation of two batches and a window of two again.
        assert repeated <= moments - stop_at + 4, "it resumed, and did not start again"


@pytest.mark.parametrize("script", SCRIPTS[1:])
def test_a_stop_at_every_step_in_turn_ends_on_the_same_bits(run, script):
    expected, moments = live(script, run / "straight")
    results = [live(script, run / "stopped", stop_at=1)[0] for _ in range(moments + 1)]
    assert results[: moments - 1] == [None] * (moments - 1)
    assert_same(results[-1], expected)


def test_a_notice_in_an_evaluation_stops_at_the_next_poll_and_the_resume_evaluates_again(run):
    expected, moments = live(epochs_with_evaluation, run / "straight")
    first_evaluated_batch = 6
    assert live(epochs_with_evaluation, run / "a", first_evaluated_batch) == (None, 6)
    result, repeated = live(epochs_with_evaluation, run / "a")
    assert repeated == moments - 5
    assert_same(result, expected)
