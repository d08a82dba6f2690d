"""`dlrt bench checkpoint` under a launcher. docs/performance.md explains each figure."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import dlrt
from dlrt._bench.measure import Samples, make_cold, seconds, slowest, verdict
from dlrt._bench.peers import dcp, state_dicts
from dlrt._bench.stall import StallClock
from dlrt._bench.workload import Workload


def _replicate(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model)


def _shard(model: nn.Module) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.children(), model]:
        fully_shard(module, mesh=mesh)
    return model


def bench_ranks(parent: Path, mib: int, rounds: int) -> None:
    leads = dist.get_rank() == 0
    names = [tempfile.mkdtemp(prefix="dlrt-bench-", dir=parent) if leads else ""]
    dist.broadcast_object_list(names)
    # async_save runs collectives beside the training's, and so needs a group of its own.
    group = dist.new_group()
    try:
        for title, spread in (("DDP", _replicate), ("FSDP2", _shard)):
            work, samples = Workload(mib, spread=spread), Samples()
            for _ in range(rounds):
                _measure_dlrt(work, Path(names[0]) / "dlrt", samples)
                _measure_dcp(work, Path(names[0]) / "dcp", group, samples)
            if leads:
                _report(title, work, parent, rounds, samples)
    finally:
        if leads:
            shutil.rmtree(names[0])


def _together(work: Callable[[], object]) -> float:
    dist.barrier()
    return slowest(seconds(work))


def _settle(directory: Path, *, discard: bool = False) -> None:
    """So that the next timing does not pay for this one's writes and deletions."""
    dist.barrier()
    if dist.get_rank() == 0:
        if discard:
            shutil.rmtree(directory)
        make_cold(directory.parent)
    dist.barrier()


def _measure_dlrt(work: Workload, directory: Path, samples: Samples) -> None:
    with StallClock(work, directory, keep_last=None) as clock:
        for is_first in (True, False, False):
            stall = slowest(clock.stall())
            _settle(directory)
            if not is_first:  # That one also faults in the staging memory.
                samples.add("dlrt", stall=stall)
        samples.add("dlrt", durable=_together(lambda: clock.manager.save().wait()))
    _settle(directory)
    with dlrt.CheckpointManager(directory, work.state()) as fresh:
        samples.add("dlrt", restore=_together(fresh.restore))
    _settle(directory, discard=True)


def _measure_dcp(work: Workload, directory: Path, group: object, samples: Samples) -> None:
    def call(function: Callable[..., Any]) -> Any:
        writer = dcp.FileSystemWriter(directory, sync_files=True)
        return function(state_dicts(work), storage_writer=writer, process_group=group)

    samples.add("DCP save", durable=_together(functools.partial(call, dcp.save)))
    _settle(directory)
    restore = _together(lambda: dcp.load(state_dicts(work), checkpoint_id=directory))
    samples.add("DCP save", restore=restore)
    _settle(directory, discard=True)

    pending: list[Any] = []
    dist.barrier()
    stall = seconds(lambda: pending.append(call(dcp.async_save)))
    durable = stall + seconds(pending[0].result)
    samples.add("DCP async_save", stall=slowest(stall), durable=slowest(durable))
    _settle(directory, discard=True)


def _report(title: str, work: Workload, parent: Path, rounds: int, samples: Samples) -> None:
    size = sum(tensor.numel() * tensor.element_size() for tensor in work.tensors())
    print(
        f"\n{title}: {size / 2**20:.0f} MiB on {dist.get_world_size()} ranks of "
        f"{torch.get_num_threads()} thread(s), torch {torch.__version__}, in {parent}. "
        f"The slowest rank; medians of {rounds} round(s)."
    )
    samples.print_table({"stall": "stall", "durable": "durable", "restore": "restore"})

    def ratio(quantity: str, peer: str) -> float:
        return samples.least(quantity, "dlrt") / samples.least(quantity, peer)

    verdict("stall / DCP async_save's stall", ratio("stall", "DCP async_save"), 0.5)
    verdict("time until durable / DCP save's time", ratio("durable", "DCP save"), 1)
