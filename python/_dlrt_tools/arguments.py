"""What all commands share."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


class Refusal(Exception):
    """Ends a command with its message, and code 2."""


class Parser(argparse.ArgumentParser):
    """Its errors quote no word that may belong to a user's command, since that may be a secret."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:"):
            options = re.findall(r"(?<= )--[\w-]+", message)
            message = (
                f"unrecognized arguments{': ' if options else ''}{' '.join(options)} (values are "
                "not shown). If they belong to a COMMAND, put -- before it."
            )
        message = re.sub(r"(?s)(ignored explicit argument) .*", r"\1", message)
        message = re.sub(r"(?s)^(ambiguous option: [\w-]*).*( could match )", r"\1\2", message)
        super().error(message)


def program_name(command: Sequence[str]) -> str:
    """All of a command that is safe to log. Its first word may be `TOKEN=...`, or a whole line."""
    name, *rest = re.split(r"[^\w./+~-]", command[0], maxsplit=1)
    return f"{name}..." if rest else name


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return count


def seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 3600, not {text}")
    return float(text)


def not_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)


def directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text).resolve()
