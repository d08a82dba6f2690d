"""What test_ranks.py runs on each rank: on NCCL, or on the stand-in on Gloo."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import dlrt
from devices import ON_STAND_IN
from helpers import assert_same, snapshot

case, directory = sys.argv[1], Path(sys.argv[2])
if ON_STAND_IN and case == "offload":
    dist.init_process_group("cuda:gloo")  # Like NCCL, it takes no tensor on the CPU.
world = dlrt.init(backend="gloo" if ON_STAND_IN else "nccl", timeout=60, deterministic=True)


def sharded(policy=OffloadPolicy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 5))
    mesh = dist.device_mesh.init_device_mesh("cuda", (world.size,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, offload_policy=policy())
    return model


def job(name, policy, *step, fused=False, **options):
    model = sharded(policy)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    amp = dlrt.MixedPrecision(model, optimizer, accumulate=2, clip_norm=0.1, **options)
    state = dict(model=model, optimizer=optimizer, amp=amp)
    with dlrt.CheckpointManager(directory / name, state, every_steps=1, keep_last=9) as manager:
        for at in range(manager.restore(*step), 6):
            with amp.autocast():
                output = model(torch.randn(4, 8, device=world.device) + world.rank)
            assert output.dtype == options.get("dtype", amp.dtype)
            weight = torch.tensor(1 + at + world.rank, device=world.device)
            amp.backward(output.float().square().mean() / 100, weight=weight)
            manager.step()
    assert amp.skipped_steps == 0
    moments = [each["exp_avg"].to_local() for each in optimizer.state.values()]
    assert {each.is_cpu for each in moments} == {policy is CPUOffloadPolicy}
    return amp, [each.to_local().detach().cpu() for each in model.parameters()]


def offload():
    for dtype in (None, torch.float16):
        options = {"dtype": dtype, "fused": True} if dtype else {}
        amp, straight = job(str(dtype), CPUOffloadPolicy, **options)
        assert amp.dtype != torch.float32
        assert_same(job(str(dtype), CPUOffloadPolicy, 3, **options)[1], straight)
        resident, expected = job(f"resident-{dtype}", OffloadPolicy, **options)
        torch.testing.assert_close(straight, expected, rtol=1e-2, atol=1e-3)
        assert abs(amp.grad_norm.item() / resident.grad_norm.item() - 1) < 0.01
    # A checkpoint moves between the two.
    for name, policy in [("None", OffloadPolicy), ("resident-None", CPUOffloadPolicy)]:
        job(name, policy, 5)


def replicas():
    def run(*step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 5)).to(world.device)
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        amp = dlrt.MixedPrecision(model, optimizer, accumulate=2, clip_norm=0.1)
        state = dict(model=model, optimizer=optimizer, amp=amp)
        with dlrt.CheckpointManager(directory, state, every_steps=1, keep_last=9) as manager:
            for at in range(manager.restore(*step), 6):
                with amp.autocast():
                    output = model(torch.randn(4, 8, device=world.device) + world.rank)
                amp.backward(output.float().square().mean(), weight=1 + at + world.rank)
                manager.step()
        assert amp.grad_norm.isfinite()
        return snapshot(state)

    assert_same(run(), run(3))


def global_batches():
    """Two ranks, with two and one of three micro-batches, against one rank alone."""
    groups = [dist.new_group([rank]) for rank in range(2)]

    def run(group=None):
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 5)
        model = nn.Sequential(*layers).to(world.device)
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
        loader = dlrt.DataLoader(
            dlrt.data.Tensors(torch.randn(40, 8)),
            global_batch_size=12,
            micro_batch_size=4,
            seed=0,
            device=world.device,
            **(dict(rank=0, world_size=1) if group else {}),
        )
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        amp = dlrt.MixedPrecision(model, optimizer, loader=loader, clip_norm=0.1)
        for (x,) in loader:
            with amp.autocast():
                loss = model(x).float().square().mean()
            amp.backward(loss, weight=x[0, 0].abs())
        return snapshot(dict(model=model, optimizer=optimizer))

    assert_same(run(), run(groups[world.rank]))


def poll():
    model = sharded()
    watcher = dlrt.SpotWatcher()
    with dlrt.CheckpointManager(directory, dict(model=model), watcher=watcher) as checkpoints:
        checkpoints.step()
        with checkpoints.evaluating(), torch.no_grad():
            for batch in range(1000):
                model(torch.ones(4, 8, device=world.device))
                if world.rank == 1 and batch == 3:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(0.5)  # By now, rank 0 is in the next batch's collective.
                print("batch", batch, flush=True)
                checkpoints.poll()


def leave():
    """Rank 0 leaves while a collective of its own waits for rank 1, which outlives it."""
    total = torch.ones(4, device=world.device)
    dist.all_reduce(total)
    if world.rank == 0:
        (directory / "pid").write_text(str(os.getpid()))
    dist.barrier()
    if world.rank == 0:
        dist.all_reduce(total, async_op=ON_STAND_IN)
        sys.exit(3)
    status = Path("/proc", (directory / "pid").read_text(), "status")
    deadline = time.monotonic() + 45
    while status.exists() and "zombie" not in status.read_text():
        assert time.monotonic() < deadline, "rank 0 hangs"
        time.sleep(0.1)


globals()[case]()
