"""Trains a small convolutional network on MNIST. Stop it in any way, and run it again.

DATA_DIR holds MNIST's idx files, gzipped or not. With only the t10k pair there, its first 8,000
images are trained on and the last 2,000 are held out. It runs alone or under a launcher, and
ends on the same bits however the number of ranks changes.
"""

import argparse
import gzip
import math
import struct
from pathlib import Path

import torch
from torch import nn

import dlrt

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def find_idx(folder: Path, stem: str) -> Path | None:
    """Unpacking tools and mirrors differ in what follows the stem: -idx3-ubyte, .idx3-ubyte.gz"""
    return min(filter(Path.is_file, folder.rglob(f"{stem}[-.]idx*")), default=None)


def read_idx(folder: Path, stem: str) -> torch.Tensor:
    if (path := find_idx(folder, stem)) is None:
        raise SystemExit(f"{folder} has no {stem}-idx file. Pass the folder with MNIST's files.")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, dimensions = struct.unpack_from(">3sB", data)
        shape = struct.unpack_from(f">{dimensions}I", data, 4)
        values = bytearray(data[4 + 4 * dimensions :])
        if magic != b"\0\0\x08" or len(values) != math.prod(shape):
            raise ValueError("its header does not match its length")
    except (OSError, EOFError, ValueError, struct.error) as error:
        raise SystemExit(f"cannot read {path}: {error}. Download it again.") from None
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def read_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(folder, f"{split}-images").unsqueeze(1).float() / 255
    return images, read_idx(folder, f"{split}-labels").long()


def read_mnist(folder: Path) -> tuple[dlrt.data.Tensors, dlrt.data.Tensors]:
    x, y = read_split(folder, "t10k")
    if find_idx(folder, "train-images"):
        return dlrt.data.Tensors(*read_split(folder, "train")), dlrt.data.Tensors(x, y)
    cut = len(y) * 4 // 5
    return dlrt.data.Tensors(x[:cut], y[:cut]), dlrt.data.Tensors(x[cut:], y[cut:])


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16 * 5 * 5, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--checkpoints", default="runs/mnist")
    parser.add_argument("--mirror", help="a directory that outlives this host, or s3://…")
    parser.add_argument("--dtype", choices=DTYPES, help="default: the device's best")
    parser.add_argument("--batch", type=int, default=32, help="the samples of a step")
    parser.add_argument("--micro-batch", type=int, default=8, help="the samples of a forward pass")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    args = parser.parse_args()

    world = dlrt.init()
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True

    training, held_out = read_mnist(args.data)
    loader = dlrt.DataLoader(
        training,
        global_batch_size=args.batch,
        micro_batch_size=args.micro_batch,
        shuffle=True,
        seed=0,
        device=world.device,
    )
    test_loader = dlrt.DataLoader(held_out, batch_size=500, pad=False, device=world.device)

    model = make_model().to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = args.epochs * loader.steps_per_epoch
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
    amp = dlrt.MixedPrecision(
        model,
        optimizer,
        dtype=DTYPES.get(args.dtype),
        scheduler=scheduler,
        loader=loader,  # With it, amp adds up the ranks' gradients, so DDP is not needed.
        clip_norm=1.0,
    )
    forward = torch.compile(model, backend=args.compile) if args.compile else model
    meter = dlrt.Meter(args.checkpoints, loader=loader)
    checkpoints = dlrt.CheckpointManager(
        args.checkpoints,
        dict(model=model, optimizer=optimizer, scheduler=scheduler, amp=amp, loader=loader),
        every_steps=10,
        keep_best=dlrt.Best("accuracy", mode="max"),
        watcher=dlrt.SpotWatcher(),
        mirror=args.mirror,
        meter=meter,
    )

    @torch.no_grad()
    def evaluate() -> float:
        model.eval()
        right = torch.stack([(model(x).argmax(dim=1) == y).sum() for x, y in test_loader]).sum()
        model.train()
        if world.size > 1:
            torch.distributed.all_reduce(right)
        return int(right) / len(held_out)

    with checkpoints:
        checkpoints.restore()
        for _ in range(loader.epoch, args.epochs):
            for x, y in loader:
                with amp.autocast():
                    loss = nn.functional.cross_entropy(forward(x), y)
                if amp.backward(loss):
                    meter.record(loss=amp.loss)
                    checkpoints.step()
            with checkpoints.evaluating() as saved:
                saved.record(accuracy=evaluate())

    accuracy = evaluate()
    if world.rank == 0:
        print(f"accuracy {accuracy:.2%} on {len(held_out)} held-out images")


if __name__ == "__main__":
    main()
