"""Starts the helper process. Its one argument is the trainer's process id."""

import contextlib
import os
import sys

# Before any import opens a file: the trainer's sockets and pipes must not stay open here.
for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
    with contextlib.suppress(OSError):
        if int(name) > 3:
            os.close(int(name))

from _dlrt_tools.s3.server import main  # noqa: E402

main(int(sys.argv[1]))
