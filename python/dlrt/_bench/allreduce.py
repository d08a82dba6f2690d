"""`dlrt bench allreduce`: how fast the job's backend sums, by the size of the tensor."""

import statistics

import torch
import torch.distributed as dist

import dlrt
from dlrt._bench.measure import seconds, slowest

_SMALLEST = 1024


def bus_bandwidth(size: int, time: float, ranks: int) -> float:
    """As nccl-tests defines it: the bytes a second on each rank's link, in an ideal ring."""
    return size / time * 2 * (ranks - 1) / ranks


def bench_allreduce(world: dlrt.World, mib: int, rounds: int) -> None:
    if world.rank == 0:
        print(
            f"{world.size} ranks on {dist.get_backend()}, float32 sums on {world.device.type}. "
            f"The slowest rank; medians of {rounds} round(s).\n"
            f"{'bytes':>12}{'time, us':>12}{'algbw, GB/s':>14}{'busbw, GB/s':>14}"
        )
    size = _SMALLEST
    while size <= mib << 20:
        time = _time_of_sum(size, world, rounds)
        if world.rank == 0:
            bus = bus_bandwidth(size, time, world.size)
            print(f"{size:>12}{time * 1e6:>12.1f}{size / time / 1e9:>14.4g}{bus / 1e9:>14.4g}")
        size *= 4


def _time_of_sum(size: int, world: dlrt.World, rounds: int) -> float:
    tensor = torch.ones(size // 4, device=world.device)
    dist.all_reduce(tensor)  # Also warms up.
    if not tensor.eq(world.size).all():
        raise RuntimeError(f"the all-reduce of {size} bytes gave a wrong sum on rank {world.rank}")
    tensor.zero_()
    repeats = min(max((64 << 20) // size, 2), 20)

    def run(count: int) -> None:
        for _ in range(count):
            dist.all_reduce(tensor)
        tensor[0].item()  # Waits for the device.

    times = []
    for _ in range(rounds):
        run(1)  # Brings the ranks into step.
        times.append(slowest(seconds(lambda: run(repeats)), world.device) / repeats)
    return statistics.median(times)
