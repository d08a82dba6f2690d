import multiprocessing
import os
import runpy
import signal
import warnings

import pytest
import torch
from torch import nn

import dlrt
import example_data
from helpers import ROOT, eventually
from launching import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def fit(run, network, loader, happenings, callback=(), validation=None, **options):
    """Returns the steps that were taken, and whether the run was preempted."""
    import lightning

    from dlrt.lightning import SpotCallback

    spot, taken = SpotCallback(**dict(callback)), []

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            happenings.pop(self.global_step + 1, lambda _: None)(spot._watcher)
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

        def on_before_optimizer_step(self, optimizer):
            taken.append(self.global_step + 1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    module = Module()
    module.network = network
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        default_root_dir=run, callbacks=[spot], accelerator="cpu", **quiet, **options
    )
    try:
        trainer.fit(module, loader, validation)
    except dlrt.Preempted:
        return taken, True
    return taken, False


def sigterm_to_all(watcher):
    workers = multiprocessing.active_children()
    assert workers
    for pid in [os.getpid(), *(worker.pid for worker in workers)]:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: watcher.notice)


def test_mnist_survives_a_notice_and_a_sigterm_and_ends_on_the_planned_step(run, server, tmp_path):
    mnist = runpy.run_path(str(ROOT / "examples" / "mnist.py"))
    x, y = mnist["read_split"](example_data.mnist(tmp_path), "t10k")
    samples = torch.utils.data.TensorDataset(x[:8000], y[:8000])
    handler = signal.getsignal(signal.SIGTERM)

    def interrupt(watcher):
        server.interrupt()
        eventually(lambda: watcher.notice)

    def start(happenings, **callback):
        network = mnist["make_model"]()
        loader = torch.utils.data.DataLoader(samples, 64, shuffle=True, num_workers=1)
        return network, fit(run, network, loader, happenings, callback, max_steps=200)

    assert start({70: interrupt}, endpoint=server.endpoint, interval=0.01)[1] == (
        [*range(1, 71)],
        True,
    )
    assert start({190: sigterm_to_all})[1] == ([*range(71, 191)], True)
    network, last = start({})
    assert last == ([*range(191, 201)], False)
    assert (network.eval()(x[8000:]).argmax(1) == y[8000:]).float().mean() > 0.93
    assert start({})[1] == ([], False)
    assert len(list(run.glob("spot-*"))) == 1
    assert signal.getsignal(signal.SIGTERM) == handler


def small(kind):
    samples = torch.utils.data.TensorDataset(torch.randn(12, 3), torch.randint(2, (12,)))
    return nn.Linear(3, 2), kind(samples, 2, shuffle=True)


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, dlrt.DataLoader])
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("validation", [None, [torch.ones(1)]])
def test_a_stop_at_every_step_still_ends_the_last_epoch_on_the_planned_step(
    run, kind, accumulate, validation
):
    planned = 3 * -(-6 // accumulate)
    happenings = dict.fromkeys(range(1, planned + 1), dlrt.SpotWatcher.trigger)
    taken, preempted = [], True
    while preempted:
        more, preempted = fit(
            run,
            *small(kind),
            happenings,
            (),
            validation and torch.utils.data.DataLoader(validation),
            max_epochs=3,
            accumulate_grad_batches=accumulate,
        )
        taken += more
    assert taken == [*range(1, planned + 1)]


def test_a_crash_goes_back_to_the_last_regular_save(run):
    def crash(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(run, *small(dlrt.DataLoader), {5: crash}, dict(every_steps=3), max_steps=6)
    assert fit(run, *small(dlrt.DataLoader), {}, max_steps=6) == ([4, 5, 6], False)


def fit_on_a_rank(run):
    warnings.simplefilter("ignore")
    rank = os.environ["LOCAL_RANK"] = os.environ["RANK"]
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    options = dict(max_steps=12, devices=2, strategy="ddp")
    happenings = {2: dlrt.SpotWatcher.trigger} if rank == "1" else {}
    return [
        fit(run, *small(torch.utils.data.DataLoader), each, **options) for each in (happenings, {})
    ]


def test_a_notice_to_one_rank_stops_both_at_one_step(run):
    first, second = on_ranks(2, fit_on_a_rank, run, init=False)
    assert first == second
    (before, preempted), (after, _) = first
    assert (before + after, preempted) == ([*range(1, 13)], True)
