"""The arguments of `dlrt bench`. Each subject is imported only when it is run."""

import argparse
from pathlib import Path

import torch

import dlrt
from _dlrt_tools.arguments import Commands, Refusal, at_least, directory, seconds
from dlrt._log import logger


def _device(text: str) -> torch.device:
    try:
        return torch.empty(1, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text}: {error}") from None


def add_command(commands: Commands) -> None:
    summary = "measure this host's baseline performance, or compare dlrt with other libraries"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.set_defaults(main=_bench)
    bench.add_argument(
        "--save", type=Path, metavar="FILE", help="save the baseline for `bench compare`"
    )
    bench.add_argument(
        "--seconds", type=seconds, default=80, help="the total time to measure for (default: 80)"
    )
    bench.add_argument(
        "--dir", type=directory, default=".", help="a directory on the disk to measure (default: .)"
    )
    bench.add_argument(
        "--mib", type=at_least(8), default=256, help="MiB of test data (default: 256)"
    )
    subjects = bench.add_subparsers(dest="subject")
    compare = subjects.add_parser(
        "compare", help="show which results and settings differ between two baselines"
    )
    compare.add_argument("first", type=Path, metavar="A")
    compare.add_argument("second", type=Path, metavar="B")
    checkpoint = subjects.add_parser(
        "checkpoint",
        help="saving and restoring a model and AdamW; under a launcher, with DDP and FSDP2",
    )
    loader = subjects.add_parser("loader", help="images, tensors, tokens and Python datasets")
    loader.add_argument(
        "--images",
        type=directory,
        help="an image folder with one subfolder per class (default: generated images)",
    )
    loader.add_argument(
        "--seconds", type=seconds, default=1.5, help="seconds per timing (default: 1.5)"
    )
    loader.add_argument(
        "--stream", metavar="URL", help="measure streaming instead, under this s3:// prefix"
    )
    loader.add_argument("--rounds", type=at_least(1), default=5, help="timing rounds (default: 5)")
    step = subjects.add_parser(
        "step",
        help="a training step in C++ and Python, and in each precision; "
        "under a launcher, against DDP",
    )
    step.add_argument(
        "--device", type=_device, help="the device (default: the GPU, if there is one)"
    )
    step.add_argument(
        "--seconds", type=seconds, default=0.5, help="seconds per timing (default: 0.5)"
    )
    step.add_argument("--rounds", type=at_least(1), default=7, help="timing rounds (default: 7)")
    step.add_argument("--no-compile", action="store_true", help="skip the torch.compile timing")
    device = subjects.add_parser("device", help="saving from a GPU, and copying batches to it")
    device.add_argument("--device", type=_device, default="cuda", help="the device (default: cuda)")
    allreduce = subjects.add_parser(
        "allreduce", help="all-reduce bandwidth by message size; run this under a launcher"
    )
    allreduce.add_argument(
        "--mib", type=at_least(1), default=256, help="the largest message in MiB (default: 256)"
    )
    allreduce.add_argument(
        "--rounds", type=at_least(1), default=5, help="timing rounds (default: 5)"
    )
    mirror = subjects.add_parser("mirror", help="copying to a mirror, and skipping frozen weights")
    mirror.add_argument("to", metavar="MIRROR", help="a directory or an s3:// prefix to work under")
    trainers = subjects.add_parser(
        "trainers", help="a save under Hugging Face's Trainer and Lightning"
    )
    first_step = subjects.add_parser(
        "first-step", help="a compiled model's first step on an empty disk, with the mirror's cache"
    )
    first_step.add_argument(
        "--dir", type=directory, default=".", help="a directory to work under (default: .)"
    )
    first_step.add_argument(
        "--rounds", type=at_least(1), default=3, help="timing rounds (default: 3)"
    )
    for each in (checkpoint, device, mirror, trainers):
        each.add_argument(
            "--dir",
            type=directory,
            default=".",
            help="a directory on the disk to measure (default: .)",
        )
        each.add_argument(
            "--mib",
            type=at_least(8),
            default=1024,
            help="the size of the state in MiB (default: 1024)",
        )
        each.add_argument(
            "--rounds", type=at_least(1), default=5, help="timing rounds (default: 5)"
        )
    checkpoint.add_argument(
        "--tensors",
        type=at_least(40),
        default=20_000,
        help="the number of tensors in the test of small tensors (default: 20000)",
    )


def _bench(args: argparse.Namespace) -> int:
    if args.subject is not None and args.save is not None:
        raise Refusal(
            "--save only applies to a baseline. Run dlrt bench --save FILE without a subcommand."
        )
    logger.setLevel("WARNING")
    if args.subject is None:
        from dlrt._bench.baseline import take_baseline

        take_baseline(args.dir, args.seconds, args.mib, args.save)
    elif args.subject == "compare":
        from dlrt._bench.baseline import compare

        compare(args.first, args.second)
    elif args.subject == "loader" and args.stream:
        from dlrt._bench.streaming import bench_streaming

        bench_streaming(args.stream, args.images, args.seconds, args.rounds)
    elif args.subject == "loader":
        from dlrt._bench.loader import bench_loader

        bench_loader(args.images, args.seconds, args.rounds)
    elif args.subject == "step":
        from dlrt._bench.elastic import bench_elastic
        from dlrt._bench.step import bench_step

        if (world := dlrt.init()).size > 1:
            bench_elastic(world, args.seconds, args.rounds)
        else:
            bench_step(args.device or world.device, args.seconds, args.rounds, not args.no_compile)
    elif args.subject == "device":
        from dlrt._bench.device import bench_device

        bench_device(args.device, args.dir, args.mib, args.rounds)
    elif args.subject == "allreduce":
        from dlrt._bench.allreduce import bench_allreduce

        if (world := dlrt.init()).size == 1:
            raise Refusal(
                "this benchmark needs at least two ranks. Run: torchrun --nproc-per-node 2 -m "
                "dlrt bench allreduce"
            )
        bench_allreduce(world, args.mib, args.rounds)
    elif args.subject == "mirror":
        from dlrt._bench.mirror import bench_mirror

        bench_mirror(args.dir, args.to, args.mib, args.rounds)
    elif args.subject == "first-step":
        from dlrt._bench.first_step import bench_first_step

        bench_first_step(args.dir, args.rounds)
    elif args.subject == "trainers":
        from dlrt._bench.trainers import bench_trainers

        bench_trainers(args.dir, args.mib, args.rounds)
    else:
        from dlrt._bench.checkpoint import bench_checkpoint

        bench_checkpoint(args.dir, args.mib, args.rounds, args.tensors)
    return 0
