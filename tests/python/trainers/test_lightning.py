import csv
import multiprocessing
import os
import random
import signal
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlrt
from helpers import assert_same, eventually
from launching import on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length=10):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.cat([torch.tensor([index]), torch.randn(2) + random.random()])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(10))


def shuffled():
    return DataLoader(Noisy(), 2, shuffle=True)


def fit(run, happenings=None, spot=(), data=shuffled, callbacks=list, manual=False, **options):
    """Returns the trainer, whose `seen` lists the samples. Each happening comes once."""
    import lightning
    import torchmetrics

    from dlrt.lightning import SpotCallback

    def happen(when):
        (happenings or {}).pop(when, lambda _: None)(trainer)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
            )
            self.mean = torchmetrics.MeanMetric()
            self.register_buffer("epochs", torch.zeros(()))
            self.automatic_optimization, self.scale, self.losses = not manual, 1, []
            self.save_hyperparameters(dict(rate=0.05), logger=False)

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch
            self.epochs += 1
            self.losses = []

        def on_train_epoch_end(self):
            if spot_keeps_lists:
                self.log("worst", torch.stack(self.losses).max(), sync_dist=True)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["rate"] = checkpoint["hyper_parameters"]["rate"]

        def train_dataloader(self):
            kept = 6 + 2 * (self.current_epoch > 0)
            return DataLoader(torch.utils.data.random_split(Noisy(), [kept, 10 - kept])[0], 2, True)

        def training_step(self, batch, index):
            happen(trainer.fit_loop.total_batch_idx + 1)
            batch = torch.cat(batch) if isinstance(batch, list) else batch
            trainer.seen.append(batch[:, 0].int().tolist())
            loss = (self.net(batch) - self.scale * self.epochs).square().mean()
            self.mean(loss)
            self.losses.append(loss)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            if manual:
                self.manual_backward(loss)
                for period, optimizer in enumerate(self.optimizers(), 1):
                    if index % period == 0:
                        optimizer.step()
                        optimizer.zero_grad()
            return loss

        def validation_step(self, batch):
            happen(f"validating {trainer.fit_loop.total_batch_idx + 1}")
            trainer.validated += not trainer.sanity_checking
            self.log("val", (self.net(batch) - 1).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            if manual:
                return [
                    torch.optim.Adam(part.parameters(), 0.05)
                    for part in (self.net[:2], self.net[2:])
                ]
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            if not has_plateau:
                return [optimizer], [decay]
            return [optimizer], [dict(scheduler=plateau, monitor="loss_epoch"), decay]

    lightning.seed_everything(0, verbose=False)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    spot_keeps_lists = options.pop("lists", False)
    has_plateau = options.pop("plateau", True)
    source = options.pop("ckpt_path", None)
    trainer = lightning.Trainer(
        default_root_dir=run,
        callbacks=[*([] if spot is None else [SpotCallback(**dict(spot))]), *callbacks()],
        accelerator="cpu",
        **quiet | dict(max_epochs=2, log_every_n_steps=1) | options,
    )
    trainer.seen, trainer.validated, trainer.has_finished = [], 0, False
    validation = DataLoader([Noisy()[index] for index in range(8)], 2)
    try:
        trainer.fit(Module(), data(), validation, ckpt_path=source)
        trainer.has_finished = True
    except (dlrt.Preempted, InterruptedError):
        pass
    return trainer


def notice(trainer):
    os.kill(os.getpid(), signal.SIGTERM)
    holders = (getattr(each, "_job", None) for each in trainer.callbacks)
    watcher = (
        getattr(trainer.callbacks[-1], "_watcher", None) or next(filter(None, holders)).watcher
    )
    eventually(lambda: watcher.notice)


def crash(_):
    raise InterruptedError


def until_finished(start):
    seen = []
    while not (trainer := start()).has_finished:
        seen += trainer.seen
    trainer.seen = seen + trainer.seen
    return trainer


def outcome(trainer):
    saver = trainer.checkpoint_callback
    return dict(
        weights=trainer.lightning_module.state_dict(),
        rates=[group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        steps=(trainer.global_step, trainer.current_epoch),
        metrics=dict(sorted(trainer.callback_metrics.items())),
        best=(Path(saver.best_model_path).name, saver.best_model_score),
    )


def best():
    from lightning.pytorch.callbacks import ModelCheckpoint

    return [ModelCheckpoint(monitor="val")]


def swa():
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    return [StochasticWeightAveraging(0.01, 2, 2, device=None)]


def averaging():
    from lightning.pytorch.callbacks import WeightAveraging

    return [WeightAveraging()]


SETTINGS = {
    "best": dict(callbacks=best, max_epochs=3, lists=True),
    "a random split": dict(data=lambda: None, reload_dataloaders_every_n_epochs=2, max_epochs=3),
    "accumulation": dict(accumulate_grad_batches=2, val_check_interval=3, max_steps=5),
    "workers": dict(
        data=lambda: DataLoader(Noisy(), 2, True, num_workers=1, persistent_workers=True)
    ),
    "dlrt's loader": dict(data=lambda: dlrt.DataLoader(Noisy(), 2, True), limit_train_batches=4),
    "stream": dict(data=lambda: DataLoader(Stream(), 2)),
    "two loaders": dict(data=lambda: [shuffled(), DataLoader(Noisy(4), 2, True)]),
    "no loader": dict(data=lambda: torch.randn(5, 2, 3), reload_dataloaders_every_n_epochs=1),
    "manual": dict(manual=True),
    "averaging": dict(callbacks=averaging),
    "swa": dict(callbacks=swa, max_epochs=3, plateau=False),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_stop_at_every_batch_and_validation_on_a_new_disk_changes_nothing(name, tmp_path):
    straight = fit(tmp_path / "straight", **SETTINGS[name])
    batches = range(1, len(straight.seen) + 1)
    happenings = dict.fromkeys(batches, notice)
    happenings |= {f"validating {batch}": (notice, crash)[batch % 2] for batch in batches}
    disks = (tmp_path / f"disk-{number}" for number in range(99))
    spot = dict(mirror=tmp_path / "mirror")
    resumed = until_finished(lambda: fit(next(disks), happenings, spot, **SETTINGS[name]))
    assert resumed.seen == straight.seen
    assert_same(outcome(resumed), outcome(straight))
    assert Path(resumed.checkpoint_callback.best_model_path).is_file()

    again = fit(next(disks), None, spot, **SETTINGS[name])
    assert (again.seen, again.validated) == ([], 0)
    assert_same(outcome(again), outcome(straight))


def test_early_stopping_ends_the_run_at_the_same_epoch_and_for_good(tmp_path):
    from lightning.pytorch.callbacks import EarlyStopping

    options = dict(callbacks=lambda: [EarlyStopping("val", patience=2)], max_epochs=50)
    straight = fit(tmp_path / "a", **options)
    happenings = dict.fromkeys([len(straight.seen) - 7, len(straight.seen)], notice)
    assert until_finished(lambda: fit(tmp_path / "b", happenings, **options)).seen == straight.seen
    assert straight.current_epoch < 50 and fit(tmp_path / "b", **options).seen == []


@pytest.mark.parametrize("first", [dict(max_steps=3), dict(max_epochs=1)])
def test_a_finished_run_goes_on_when_it_is_given_longer(first, tmp_path):
    seen = fit(tmp_path / "a", **first).seen
    longer, straight = fit(tmp_path / "a"), fit(tmp_path / "b")
    assert seen + longer.seen == straight.seen
    assert (longer.global_step, longer.current_epoch) == (10, 2)


def test_a_kill_leaves_no_second_version_of_lightnings_checkpoints(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def files(run, happenings):
        options = dict(callbacks=lambda: [ModelCheckpoint(monitor="val", save_last=True)])
        until_finished(lambda: fit(tmp_path / run, happenings, **options))
        return sorted(path.name for path in (tmp_path / run).rglob("*.ckpt"))

    assert files("a", {7: crash}) == files("b", None)


def test_a_notice_ends_a_long_validation(run):
    trainer = fit(run, {"validating 5": notice})
    assert (trainer.has_finished, trainer.validated) == (False, 1)


def test_a_crash_goes_back_to_the_last_regular_save(run):
    fit(run, {5: crash}, dict(every_steps=3))
    assert len(fit(run).seen) == 7


def test_workers_outlive_a_sigterm_to_all(run):
    def sigterm_to_all(trainer):
        workers = multiprocessing.active_children()
        assert workers
        for worker in workers:
            os.kill(worker.pid, signal.SIGTERM)
        notice(trainer)

    handler, happenings = signal.getsignal(signal.SIGTERM), {2: sigterm_to_all}
    assert len(until_finished(lambda: fit(run, happenings, **SETTINGS["workers"])).seen) == 10
    assert signal.getsignal(signal.SIGTERM) == handler


def test_the_loggers_go_on_in_their_first_folders_with_no_step_twice(tmp_path):
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def start(run, happenings):
        loggers = [
            CSVLogger(run, "csv", flush_logs_every_n_steps=1),
            TensorBoardLogger(run, "board"),
        ]
        return fit(run, happenings, callbacks=best, logger=loggers, enable_progress_bar=True)

    def curves(run):
        (table,), (board,) = (run / "csv").iterdir(), (run / "board").iterdir()
        events = EventAccumulator(str(board)).Reload()
        tags = ("loss_step", "loss_epoch", "val")
        with (table / "metrics.csv").open() as rows:
            scalars = {
                tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags
            }
            return list(csv.DictReader(rows)), scalars

    happenings = {2: notice, 4: crash, 8: crash}
    resumed = until_finished(lambda: start(tmp_path / "a", happenings))
    straight = start(tmp_path / "b", None)
    assert curves(tmp_path / "a") == curves(tmp_path / "b")
    assert (
        resumed.checkpoint_callback.best_model_score
        == straight.checkpoint_callback.best_model_score
    )


def test_only_lightnings_own_folders_are_mirrored_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "project/key.pem").touch()
    fit(None, spot=dict(mirror=tmp_path / "mirror"))
    assert [path.name for path in tmp_path.glob("mirror/dlrt-files/*")] == ["checkpoints"]


def test_a_named_checkpoint_is_only_the_start(tmp_path):
    source = fit(tmp_path / "old", spot=None, max_epochs=1).checkpoint_callback.best_model_path
    happenings = {7: notice}
    trainer = until_finished(lambda: fit(tmp_path / "new", happenings, ckpt_path=source))
    assert len(trainer.seen) == 5 and trainer.global_step == 10


def test_a_strategy_that_dlrt_cannot_save_uses_lightnings_checkpoints(run, monkeypatch):
    """The last release wrote those for every run, so one of its runs goes on in the same way."""
    monkeypatch.setattr("dlrt.lightning.unsupported_strategy", lambda _: "DeepSpeed")
    happenings = {2: notice, 7: notice}
    assert [len(fit(run, happenings).seen) for _ in range(2)] == [2, 5]
    assert len(list(run.glob("spot-*"))) == 1 and not list(run.glob("step-*"))
    monkeypatch.undo()
    happenings = {9: notice}
    trainer = until_finished(lambda: fit(run, happenings))
    assert (len(trainer.seen), trainer.global_step) == (3, 10)


def test_a_trial_run_leaves_no_checkpoint(run):
    assert fit(run, fast_dev_run=True).has_finished and len(fit(run).seen) == 10


def fit_on_a_rank(folder):
    warnings.simplefilter("ignore")
    rank = os.environ["LOCAL_RANK"] = os.environ["RANK"]
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    options = dict(devices=2, strategy="ddp", accumulate_grad_batches=2, val_check_interval=3)
    options["data"] = lambda: DataLoader(Noisy(20), 2, shuffle=True)
    happenings = {2: notice, "validating 3": notice, 7: notice} if rank == "1" else {}
    resumed = until_finished(lambda: fit(folder / "a", happenings, **options))
    straight = fit(folder / "b", **options)
    assert resumed.seen == straight.seen
    assert_same(outcome(resumed), outcome(straight))
    return straight.seen[:5]


def test_two_ranks_stop_together_and_end_on_the_same_bits(tmp_path):
    first, second = on_ranks(2, fit_on_a_rank, tmp_path, init=False)
    assert sorted(index for batch in first + second for index in batch) == [*range(20)]
