"""`dlrt bench step` on several ranks: the sum that no number of ranks changes, against DDP's."""

import contextlib
import copy
import itertools
import statistics

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dlrt
from dlrt._bench.measure import seconds, slowest, verdict
from dlrt._bench.precisions import made_up_transformer
from dlrt._bench.turns import Trainer, ratio


def bench_elastic(world: dlrt.World, duration: float, rounds: int) -> None:
    torch.manual_seed(0)
    transformer, tokens = made_up_transformer(world.device)
    layers = ((nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8))
    perceptron = nn.Sequential(*itertools.chain(*layers)).to(world.device)
    inputs = torch.randn(64, 1024), torch.randint(1024, (64,))
    if world.rank == 0:
        print(f"{world.size} ranks on {world.device.type}; medians of {rounds} rounds.")
    for name, model, batch in [
        ("A transformer", transformer, (tokens.cpu(), tokens.cpu().roll(-1, 1))),
        ("A perceptron of 32 MiB", perceptron, inputs),
    ]:
        for accumulate in (1, 4):
            trainers = {
                "DDP with no_sync": _with_ddp(copy.deepcopy(model), batch, accumulate, world),
                "dlrt": _with_loader(copy.deepcopy(model), batch, accumulate, world),
            }
            times = _take_turns(trainers, duration, rounds, world.device)
            if world.rank == 0:
                print(f"\n{name}, {accumulate} micro-batch(es) on each rank")
                for subject, each in times.items():
                    print(f"  {subject:<48}{statistics.median(each) * 1e3:7.1f} ms/step")
                verdict("time of a step / DDP's", ratio(*reversed(times.values())), 1.1)


def _take_turns(
    trainers: dict[str, Trainer], duration: float, rounds: int, device: torch.device
) -> dict[str, list[float]]:
    """The slowest rank's times, so that all take equally many steps."""

    def a_step(train: Trainer, steps: int) -> float:
        return slowest(seconds(lambda: train(steps).item()), device) / steps

    warm = [[a_step(train, 2) for train in trainers.values()] for _ in range(2)]
    steps = max(round(duration / max(warm[-1])), 1)
    times = [[a_step(train, steps) for train in trainers.values()] for _ in range(rounds)]
    return dict(zip(trainers, map(list, zip(*times, strict=True)), strict=True))


def _loss(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return cross_entropy(model(x).flatten(0, -2), y.flatten())


def _with_ddp(
    model: nn.Module, batch: tuple[torch.Tensor, ...], accumulate: int, world: dlrt.World
) -> Trainer:
    wrapper = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    x, y = (each.to(world.device) for each in batch)

    def train(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            for left in reversed(range(accumulate)):
                with wrapper.no_sync() if left else contextlib.nullcontext():
                    loss = _loss(wrapper, x, y) / accumulate
                    loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return loss

    return train


def _with_loader(
    model: nn.Module, batch: tuple[torch.Tensor, ...], accumulate: int, world: dlrt.World
) -> Trainer:
    count, size = accumulate * world.size, len(batch[0])
    samples = dlrt.data.Tensors(*(torch.cat([each] * count * 8) for each in batch))
    loader = dlrt.DataLoader(
        samples, global_batch_size=count * size, micro_batch_size=size, device=world.device, seed=0
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    amp = dlrt.MixedPrecision(model, optimizer, dtype=torch.float32, loader=loader)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def train(steps: int) -> torch.Tensor:
        for x, y in itertools.islice(batches, steps * accumulate):
            amp.backward(_loss(model, x, y))
        return amp.loss

    return train
