"""The DataLoader's arguments, and the choice of what reads its batches."""

import functools
import multiprocessing
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._loader.default_seed import default_seed
from dlrt._loader.foreign import arguments_for
from dlrt._loader.mixing import Mixer
from dlrt._loader.pipeline import Pipeline, Plan
from dlrt._loader.plans import OwnOrder, SamplerOrder, SourceOrder
from dlrt._loader.protocols import WorkerConfig
from dlrt._loader.readers import beneath_subsets, native_source
from dlrt._loader.sharding import place
from dlrt._loader.streams import Streams
from dlrt._sources import Source
from dlrt._sources.mixture import NEEDS_OWN_ORDER, Mixture, holds_mixture
from dlrt._state.adapter import Native
from dlrt._world import rank_and_size


@dataclass(frozen=True)
class LoaderStats:
    """Totals over a loader's iterations. The time between iterations does not count.

    Attributes:
        samples: How many samples this rank has been given.
        seconds: How long the iterations took, with the loop's own work.
        samples_per_second: The one divided by the other.
        wait_share: The fraction of that time, from 0 to 1, that the loop spent waiting for data.
    """

    samples: int
    seconds: float
    samples_per_second: float
    wait_share: float


class DataLoader(Native):
    """torch's DataLoader, with batches that depend only on the seed, the epoch and the position.

    The workers are C++ threads for a source in `dlrt.data`, and processes for any other dataset.
    It shards the dataset over the default process group. Put it in a `CheckpointManager`'s state,
    and a resume continues with the next batch.

    Args:
        dataset: A map-style dataset, an `IterableDataset`, or a source from `dlrt.data`.
        batch_size: Samples in each rank's batch. With None, samples are not batched.
        shuffle: Whether each epoch has a new random order.
        sampler: Gives the indices, in place of the loader's own order.
        batch_sampler: Gives a list of indices for each batch.
        num_workers: How many threads or processes read ahead. With 0, the loop's thread reads.
        collate_fn: Makes a batch from a list of samples. The default is torch's.
        pin_memory: Pins batches that stay on the CPU. It is not needed with `device`.
        drop_last: Whether to leave out an epoch's last batch if it is not full.
        timeout: Seconds to wait for a worker process before raising an error. 0 means no limit.
        worker_init_fn: Called with the worker's number when each worker process starts.
        multiprocessing_context: How worker processes start, such as "spawn". The default is "fork".
        generator: The generator that the default `seed` is derived from, in place of torch's own.
        prefetch_factor: How many batches each worker reads ahead. The default is 2.
        persistent_workers: Whether worker processes are kept from one epoch to the next.
        pin_memory_device: Ignored, as in torch.
        in_order: Ignored. Batches always come in order, since an exact resume depends on it.
        seed: Decides the order and each sample's random numbers. The default follows torch's seed.
        device: Where batches are delivered. The copy to a GPU overlaps with computation.
        pad: Whether to repeat samples from the start of the epoch so that all ranks get equally
            many. If False, each sample is given exactly once.
        rank: This process's shard. The default is its rank in the default process group.
        world_size: The number of shards. The default is the size of that group.
        global_batch_size: In place of `batch_size`, the samples in all ranks' batches together.
            The global batches, before any `mix`, then stay the same on any number of ranks.
        micro_batch_size: Cuts each global batch into micro-batches of this size, and gives this
            rank its share of them, one by one. Pass the loader to `MixedPrecision`, and training
            gives the same bits on any number of ranks.
        mix: torchvision's `MixUp` or `CutMix`, or a `RandomChoice` or `RandomApply` of those. It is
            applied to each batch of images and labels, on `device`.
    """

    _native: _C.DataLoader | _C.Progress

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        device: torch.device | str | None = None,
        pad: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        global_batch_size: int | None = None,
        micro_batch_size: int | None = None,
        mix: Any = None,
    ) -> None:
        del in_order, pin_memory_device
        _check_order(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last)
        if global_batch_size is not None and (batch_size != 1 or batch_sampler is not None):
            raise ValueError(
                "global_batch_size cannot be combined with batch_size or batch_sampler"
            )
        if micro_batch_size is not None and isinstance(dataset, IterableDataset):
            raise ValueError(
                "micro_batch_size needs a dataset with indices. To stream, use a source of "
                "dlrt.data, such as Shards or Tokens."
            )
        order = batch_sampler if batch_sampler is not None else sampler
        share = place(
            dataset,
            order,
            as_int("rank", rank),
            as_int("world_size", world_size),
            global_batch_size is not None,
        )
        if not as_float("timeout", timeout) >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
        if seed is None:
            is_in_order = not shuffle and order is None and not isinstance(dataset, IterableDataset)
            seed = default_seed(dataset, is_in_order, generator, share)
        if isinstance(multiprocessing_context, str | None):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context or "fork")
        options = _C.LoaderOptions(
            1 if batch_size is None else as_int("batch_size", batch_size),
            bool(shuffle),
            operator.index(seed) % 2**64,
            bool(drop_last),
            bool(pad),
            share.rank,
            share.size,
            as_int("num_workers", num_workers),
            as_int("prefetch_factor", 2 if prefetch_factor is None else prefetch_factor),
            torch.device("cpu" if device is None else device),
            bool(pin_memory),
            as_int("global_batch_size", global_batch_size),
            share.job_rank,
            as_int("micro_batch_size", micro_batch_size),
        )
        batched = batch_size is not None or batch_sampler is not None
        self.dataset = dataset
        self.batch_size: Any = None if batch_sampler is not None else batch_size
        self._options = options
        self._expects_one_rank = world_size is None and rank_and_size()[1] == 1
        if micro_batch_size is not None:
            self.batch_size = micro_batch_size
        elif global_batch_size is not None and (own := options.slice_at(0, options.global_size)):
            _, self.batch_size, _ = own
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.num_workers = num_workers
        self.drop_last = drop_last
        self.collate_fn = collate_fn or (default_collate if batched else default_convert)

        config = WorkerConfig(dataset, batched, self.collate_fn, worker_init_fn, options)
        source = native_source(config)
        whole, _ = beneath_subsets(dataset, [])
        if holds_mixture(dataset) and (order is not None or not isinstance(dataset, Mixture)):
            raise ValueError(NEEDS_OWN_ORDER)
        self._source = whole if isinstance(whole, Source) else None
        self._has_views = bool(source is not None and self._source and self._source._has_views())
        self._mix = mix
        if mix is not None:
            Mixer(mix)  # A mistake shows at once.
        self._reader: _C.DataLoader | Pipeline
        if (
            source is not None
            and order is None
            and not isinstance(dataset, torch.utils.data.Subset)
        ):
            self._native = self._reader = _C.DataLoader(source, options)
            return
        plan: Plan
        if isinstance(dataset, IterableDataset):
            is_unchecked = share.is_on_every_rank and share.size == 1
            plan = Streams(config, bool(persistent_workers and num_workers), is_unchecked)
        elif order is None:
            has_own_order = isinstance(dataset, Source) and dataset._has_own_order()
            plan = SourceOrder(config) if has_own_order else OwnOrder(config)
        else:
            plan = SamplerOrder(order, config, gives_batches=batch_sampler is not None)
        self._reader = Pipeline(
            config, plan, source, multiprocessing_context, timeout, bool(persistent_workers)
        )
        self._native = self._reader.progress

    @staticmethod
    def from_torch(loader: Iterable[Any], **options: Any) -> "DataLoader":
        """Returns a loader that gives the batches of another, and resumes exactly.

        Args:
            loader: torch's `DataLoader`, whose dataset, sampler and options are taken over. Any
                other iterable of batches is read as it is, and again from the start of the epoch
                at a resume. A `dlrt.DataLoader` is returned as it is.
            **options: Arguments of `dlrt.DataLoader` to add or replace, such as `device`.
        """
        if isinstance(loader, DataLoader) and not options:
            if loader._expects_one_rank and rank_and_size()[1] > 1:
                raise ValueError(
                    "this dlrt.DataLoader was created before the process group, so every rank "
                    "would get the same batches. Create it later, as in train_dataloader(), or "
                    "pass torch's DataLoader. If each rank has its own data, pass world_size=1."
                )
            return loader
        if not isinstance(loader, Iterable) or isinstance(loader, DataLoader):
            raise TypeError(f"from_torch needs torch's DataLoader, not a {type(loader).__name__}")
        return DataLoader(**arguments_for(loader) | options)

    def __iter__(self) -> Iterator[Any]:
        """After an unfinished iteration, begins the next epoch; after a restore, goes on."""
        if self._source is not None:
            self._source._require_unchanged()
        if isinstance(self._reader, Pipeline):
            batches = self._reader.iterate()
        else:
            batches = iter(functools.partial(self._reader.next, self._reader.start()), None)
        is_whole = self._mix is None and not self._has_views
        return batches if is_whole else map(self._finished, batches)

    def _finished(self, batch: Any) -> Any:
        if self._has_views:
            batch = [batch[:-1], batch[-1]]  # As the default collate nests them.
        # Read anew, since a recipe may turn mixing off for its last epochs.
        return batch if self._mix is None else Mixer(self._mix)(batch, self._reader.batch_key())

    def __len__(self) -> int:
        """This rank's batches, or micro-batches, in a whole epoch."""
        return self._reader.size()

    @property
    def steps_per_epoch(self) -> int:
        """The global batches in a whole epoch. Unlike `len()`, it counts no micro-batches."""
        reader = self._reader
        length = reader.length() if isinstance(reader, Pipeline) else len(self.dataset)
        return self._options.step_count(length)

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0. It advances when an iteration reaches its end."""
        return self._native.epoch()

    @property
    def position(self) -> int:
        """The samples of this epoch that all ranks together have been handed."""
        return self._native.position()

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless a restore has just put the loader inside it.

        Args:
            epoch: The epoch that the next iteration gives.
        """
        self._native.set_epoch(as_int("epoch", epoch))

    def peek(self) -> Any:
        """The batch that comes next, without using it up."""
        return self._finished(self._reader.peek())

    def stats(self, *, reset: bool = False) -> LoaderStats:
        """Returns the throughput since the loader was made or last reset.

        Args:
            reset: Whether to start counting again.
        """
        now = self._native.stats(reset)
        return LoaderStats(now.samples, now.seconds, now.samples_per_second(), now.wait_share())


def _check_order(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: object,
    batch_sampler: object,
    drop_last: bool,
) -> None:
    has_sampler = sampler is not None or batch_sampler is not None
    if isinstance(dataset, IterableDataset):
        if shuffle or has_sampler:
            raise ValueError("an IterableDataset cannot be combined with shuffle or a sampler")
    elif not hasattr(dataset, "__getitem__") or not (has_sampler or hasattr(dataset, "__len__")):
        raise TypeError(
            f"a {type(dataset).__name__} is not a dataset. Give it __getitem__ and __len__, or "
            "make it an IterableDataset."
        )
    if shuffle and has_sampler:
        raise ValueError("shuffle cannot be combined with a sampler, which decides the order")
    if batch_sampler is not None and (batch_size != 1 or sampler is not None or drop_last):
        raise ValueError("batch_sampler cannot be combined with batch_size, sampler or drop_last")
    if batch_size is None and drop_last:
        raise ValueError("drop_last cannot be combined with batch_size=None")
