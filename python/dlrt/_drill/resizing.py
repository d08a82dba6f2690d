"""Gives each life of a script another number of ranks. Pure."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence

_OPTION = re.compile("--nproc[-_]per[-_]node")


def resizable(command: Sequence[str]) -> list[str]:
    """The command with {ranks} in it: where it was, as torchrun's count, or in a new torchrun's."""
    words = list(command)
    if any("{ranks}" in word for word in words):
        return words
    for place, word in enumerate(words):
        if _OPTION.fullmatch(word):
            return [*words[: place + 1], "{ranks}", *words[place + 2 :]]
        if re.search(pattern := f"({_OPTION.pattern}[= ])\\w+", word):
            return [*words[:place], re.sub(pattern, r"\1{ranks}", word), *words[place + 1 :]]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", "--nproc-per-node={ranks}", "--no-python", *words]


def sizes(ranks: Sequence[int]) -> Iterator[int]:
    """For the interrupted run's lives. The first count, which the other run has, comes last."""
    return itertools.cycle(reversed(ranks))
