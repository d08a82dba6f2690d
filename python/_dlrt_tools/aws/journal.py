"""The worker's own log, and work of which a failure is only logged."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import explained

lines: collections.deque[str] = collections.deque(maxlen=2000)


def say(text: str) -> None:
    lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} {text}\n")
    print(f"dlrt aws worker: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def or_warn(trouble: str) -> Iterator[None]:
    try:
        with explained():
            yield
    except (Refusal, OSError) as error:
        say(f"warning: {trouble}: {error}")


@contextlib.contextmanager
def repeating(seconds: float, work: Callable[[], object], trouble: str) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with or_warn(trouble):
                work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
