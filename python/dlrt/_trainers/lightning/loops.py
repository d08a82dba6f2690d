"""Lightning's loops, with the places added at which a `Fit` saves and resumes.

No hook of a callback can choose where training starts, see a loader before it starts, or come after
all that Lightning does with a batch.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from dlrt._loader.foreign import shield_workers_of
from dlrt._trainers.lightning.fit import Fit


@contextlib.contextmanager
def _becoming(loop: Any, kind: type, **attributes: Any) -> Iterator[None]:
    own_class, loop.__class__ = type(loop), kind
    vars(loop).update(attributes)
    try:
        yield
    finally:
        loop.__class__ = own_class
        for name in attributes:
            delattr(loop, name)


def _shield_workers(combined: Any) -> None:
    for loader in () if combined is None else combined.flattened:
        shield_workers_of(loader)


class WatchedFitLoop(_FitLoop):
    """Lets the trainer's `SpotCallback` take charge of its run, if it has one just now. The Tuner
    takes the callbacks away while it tries things out."""

    def run(self) -> None:
        callbacks: list[Any] = self.trainer.callbacks  # type: ignore[attr-defined]
        spots = [each._fitting for each in callbacks if hasattr(each, "_fitting")]
        fitting: Callable[..., Any] = spots[0] if spots else contextlib.nullcontext
        with fitting(self.trainer):
            _FitLoop.run(self)

    def _load_combined_loader_states(self) -> None:
        """Lightning calls it once it has new loaders, and before it starts them."""
        super()._load_combined_loader_states()
        _shield_workers(self._combined_loader)


class ShieldedEvaluationLoop(_EvaluationLoop):
    def setup_data(self) -> None:
        super().setup_data()
        _shield_workers(self._combined_loader)


class _ResumingFitLoop(_FitLoop):
    fit: Fit

    def setup_data(self) -> None:
        # A resumed epoch goes on with the loaders that it began with.
        is_due = self._should_reload_train_dl and self.fit.saved is None
        if self._combined_loader is None or is_due:
            with self.fit.making_loaders():
                super().setup_data()

    def _load_combined_loader_states(self) -> None:
        super()._load_combined_loader_states()
        self.fit.adopt(self._combined_loader)

    @property
    def done(self) -> bool:
        return not self.fit.has_work_left_over() and super().done

    @property
    def skip(self) -> bool:
        """A finished run calls its hooks again, so that the module ends as it did."""
        return self.fit.saved is None and super().skip

    def on_advance_start(self) -> None:
        if self.fit.is_inside_epoch():
            return self.fit.reenter_epoch()
        self.fit.resume()
        return super().on_advance_start()

    def on_run_end(self) -> None:
        self.fit.resume()
        self.fit.finish()
        super().on_run_end()


class _ResumingEpochLoop(_TrainingEpochLoop):
    fit: Fit

    def reset(self) -> None:
        if not self.fit.is_inside_epoch():
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        if not self.fit.is_inside_epoch():
            if self.trainer.current_epoch and not (
                self.trainer.fit_loop.is_resuming or self.restarting
            ):
                self.fit.end_loaders_epoch()
            return super().on_run_start(data_fetcher)
        data_fetcher.fetched += self.batch_progress.current.ready
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch
        has_work = self.fit.has_work_left_over()
        self.fit.resume()
        return self.on_advance_end(data_fetcher) if has_work else None

    def advance(self, data_fetcher: Any) -> None:
        self.fit.note_fetch()
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        with self.fit.after_batch(validates=self._should_check_val_fx(data_fetcher)):
            super().on_advance_end(data_fetcher)


@contextlib.contextmanager
def resuming(loop: Any, fit: Fit) -> Iterator[None]:
    # Loaders that were started earlier, as for `estimated_stepping_batches`, are made anew.
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = None
    with (
        _becoming(loop, _ResumingFitLoop, fit=fit),
        _becoming(loop.epoch_loop, _ResumingEpochLoop, fit=fit),
    ):
        yield
