"""`dlrt bench trainers`. docs/performance.md explains each figure."""

import contextlib
import importlib.util
import io
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlrt._bench.measure import print_row, verdict

_WIDTH = 1024
_WARM_UP = 2
"""Saves that are not timed. dlrt's first ones allocate staging memory."""

Tick = Callable[[bool], None]
"""Is called with False as a step ends, and with True as the next one begins."""


class _Network(nn.Module):
    """With AdamW's moments, its state has so many MiB."""

    def __init__(self, mib: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(-(-mib // 12))))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layers(x).square().mean()}


def _hugging_face(folder: str, mib: int, steps: int, uses_dlrt: bool, tick: Tick) -> None:
    import transformers

    from dlrt.transformers import SpotCallback

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            tick(True)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick(False)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_strategy="no" if uses_dlrt else "steps",
        save_steps=1,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    callbacks = [Clock(), *([SpotCallback(every_steps=1)] if uses_dlrt else [])]
    rows = [{"x": row} for row in torch.randn(8 * steps, _WIDTH)]
    transformers.Trainer(_Network(mib), arguments, train_dataset=rows, callbacks=callbacks).train()


def _lightning(folder: str, mib: int, steps: int, uses_dlrt: bool, tick: Tick) -> None:
    import lightning

    from dlrt.lightning import SpotCallback

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = _Network(mib)

        def training_step(self, x: torch.Tensor) -> Any:
            tick(True)
            return self.network(x)

        def optimizer_step(self, *args: Any, **options: Any) -> None:
            super().optimizer_step(*args, **options)
            tick(False)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    own = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=1)
    lightning.Trainer(
        default_root_dir=folder,
        max_steps=steps,
        devices=1,
        callbacks=[SpotCallback(every_steps=1) if uses_dlrt else own],
        enable_checkpointing=not uses_dlrt,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.randn(steps + 1, 8, _WIDTH))


def _seconds_a_save(
    train: Callable[..., None], parent: Path, mib: int, rounds: int, uses_dlrt: bool
) -> float:
    """From the end of one step to the start of the next. Each step first waits until the last
    save is on the disk, as it would be after the minutes between real saves."""
    times: list[float] = []

    def tick(begins: bool) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        step = len(times) // 2
        while (
            begins
            and uses_dlrt
            and step
            and not any(Path(folder).glob(f"step-{step:08}.*/manifest.json"))
        ):
            time.sleep(0.01)
        os.sync()
        if not begins:
            times[-1] = time.perf_counter()

    with (
        tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        train(folder, mib, _WARM_UP + rounds + 1, uses_dlrt, tick)
    gaps = [after - before for before, after in itertools.pairwise(times)][1::2]
    return statistics.median(gaps[_WARM_UP:])


def bench_trainers(parent: Path, mib: int, rounds: int) -> None:
    print(f"The seconds that a save of {mib} MiB takes from the loop. Medians of {rounds} save(s).")
    print(f"\n{'':<24}{'its own':>11}{'dlrt':>11}")
    for name, train in {"transformers": _hugging_face, "lightning": _lightning}.items():
        if importlib.util.find_spec(name) is None:
            print(f"{name} is not installed.")
            continue
        own, ours = (_seconds_a_save(train, parent, mib, rounds, each) for each in (False, True))
        print_row(name, [own, ours])
        verdict("dlrt's time / the trainer's own", ours / own, 0.2)
