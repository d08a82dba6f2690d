"""The `dlrt` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import dlrt
from _dlrt_tools.arguments import Parser, at_least, directory
from _dlrt_tools.commands import add_commands, run_command
from dlrt import _pack, _report, _smoke, _storage
from dlrt._bench import commands as bench


class _PrintCMakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(Path(dlrt._C.__file__).parent / "lib" / "cmake" / "dlrt")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = Parser(prog="dlrt", description=dlrt.__doc__)
    parser.add_argument("--version", action="version", version=f"dlrt {dlrt.__version__}")
    parser.add_argument(
        "--cmake-dir", action=_PrintCMakeDir, nargs=0, help="print what to pass as -Ddlrt_DIR="
    )
    commands = parser.add_subparsers(dest="tool", required=True)

    drill = commands.add_parser(
        "drill",
        usage="%(prog)s [--kills N] [--notices N] [--lose-disk] [--resize] [options] -- COMMAND...",
        help="rehearse interruptions on a training script",
        description="Runs COMMAND uninterrupted, then again with SIGKILLs and spot notices, and "
        "compares the final states bit for bit. {dir} in COMMAND becomes a fresh checkpoint "
        "directory, and {mirror} a fresh mirror.",
    )
    drill.add_argument("--kills", type=at_least(0), default=3, metavar="N", help="default: 3")
    drill.add_argument("--notices", type=at_least(0), default=2, metavar="N", help="default: 2")
    drill.add_argument(
        "--seed", type=int, metavar="S", help="chooses when to interrupt (default: random)"
    )
    drill.add_argument(
        "--dir", type=directory, help="the working directory (default: $TMPDIR or /tmp)"
    )
    drill.add_argument("--lose-disk", action="store_true", help="wipe {dir} at each interruption")
    drill.add_argument("--mirror", metavar="URL", help="put {mirror} under this s3:// prefix")
    drill.add_argument(
        "--resize", action="store_true", help="change the number of ranks at each interruption"
    )
    drill.add_argument(
        "--ranks",
        type=_counts,
        metavar="N,N",
        help="the numbers of ranks that --resize changes among (default: 1,2,3,4)",
    )
    drill.add_argument("command", nargs="+", metavar="COMMAND")

    _storage.add_commands(commands)
    _report.add_command(commands)

    _pack.add_commands(commands)
    add_commands(commands)
    _smoke.add_command(commands)
    bench.add_command(commands)
    return parser


def _counts(text: str) -> list[int]:
    counts = list(dict.fromkeys(map(at_least(1), text.split(","))))
    if len(counts) < 2:
        raise argparse.ArgumentTypeError(f"needs two numbers or more, such as 1,2,4, not {text}")
    return counts


def _drill(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from dlrt._drill import Options, drill

    if not any("{dir}" in word or (args.mirror and "{mirror}" in word) for word in args.command):
        parser.error("put {dir} in the command, where the script takes its checkpoint directory")
    if (args.lose_disk or args.mirror) and not any("{mirror}" in word for word in args.command):
        parser.error("put {mirror} in the command, where the script takes its mirror")
    if args.mirror and not args.mirror.startswith("s3://"):
        parser.error("--mirror takes an s3:// prefix. Without it, the mirror is a directory.")
    if args.kills + args.notices == 0:
        parser.error("a drill needs at least one kill or notice")
    ranks = args.ranks or ((1, 2, 3, 4) if args.resize else ())
    options = Options(
        args.kills, args.notices, args.seed, args.dir, args.lose_disk, args.mirror, ranks
    )
    return 0 if drill(args.command, options) else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    # As an exception, SIGTERM lets children be stopped and scratch files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if "main" in args:
            return run_command(args)
        if "run" in args:
            return _storage.run(args)
        return _drill(parser, args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, dlrt.CheckpointError) as error:
        print(f"dlrt {args.tool}: {error}", file=sys.stderr)
        return 2
