"""What `Accelerator.prepare` returns, in a state as it is."""

import contextlib
import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import dlrt
from helpers import assert_same, small_model
from launching import on_ranks

pytestmark = pytest.mark.slow


class Noisy(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 20

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, torch.randn(4) + self.epoch


def train(run, stop_at=None, accumulate=1):
    import accelerate

    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    optimizer = torch.optim.AdamW((model := small_model()).parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    prepared = accelerator.prepare(model, optimizer, scheduler, DataLoader(Noisy(), 2, True))
    model, optimizer, scheduler, loader = prepared
    state, seen = dict(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader), []
    with (
        contextlib.suppress(dlrt.Preempted),
        dlrt.SpotWatcher() as watcher,
        dlrt.CheckpointManager(run, state, watcher=watcher) as checkpoints,
    ):
        checkpoints.restore()
        for _ in range(loader.epoch, 2):
            for indices, x in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                seen += indices.tolist()
                if accelerator.sync_gradients:
                    if checkpoints.current_step + 1 == stop_at:
                        watcher.trigger()
                    checkpoints.step()
    return seen, (dict(model.named_parameters()), scheduler.get_last_lr())


def check_every_stop(folder, accumulate, stops):
    seen, expected = train(folder / "straight", None, accumulate)
    for stop_at in stops:
        before, _ = train(folder / str(stop_at), stop_at, accumulate)
        after, found = train(folder / str(stop_at), None, accumulate)
        assert before + after == seen, stop_at
        assert_same(found, expected)
    return seen


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 20), (3, 8)])
def test_a_stop_at_any_step_resumes_to_the_same_bits(accumulate, steps, tmp_path):
    check_every_stop(tmp_path, accumulate, range(1, steps + 1))


def check_on_a_rank(folder):
    warnings.simplefilter("ignore")
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    return check_every_stop(folder, 1, [2, 5, 7])[:10]


def test_two_ranks_share_each_epoch_and_resume_to_the_same_bits(tmp_path):
    first, second = on_ranks(2, check_on_a_rank, tmp_path)
    assert sorted(first + second) == [*range(20)]
