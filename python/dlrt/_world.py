"""`init`, and the link between torch's default process group and dlrt's own job."""

import datetime
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from dlrt import _C
from dlrt._checks import as_float
from dlrt._lifetime import close_with


@dataclass(frozen=True)
class World:
    """This process's place in a job, as returned by `init`.

    Attributes:
        rank: This process's rank, from 0 to `size - 1`.
        size: The number of ranks in the job.
        local_rank: This process's rank among those on the same host.
        device: The device that this rank should train on.
    """

    rank: int
    size: int
    local_rank: int
    device: torch.device


class _Membership:
    """Lasts while `group` is the default one, and at exit outlasts all that was made after it."""

    def __init__(self, group: Any, *, made_here: bool) -> None:
        reference = self.group = weakref.ref(group)
        if group.size() > 1:
            _C.count_collectives_of(group.group_name)

        def leave() -> None:
            if not (made_here and dist.is_initialized() and reference() is dist.group.WORLD):
                return _C.leave_job()
            abort = dist.distributed_c10d._abort_process_group
            _C.end_group(not hasattr(sys, "last_value"), dist.destroy_process_group, abort)

        self.leave: Callable[[], None] = close_with(self, leave)


_membership: _Membership | None = None
_has_run_init = False
_ROLL_CALL_SECONDS = 60.0


def init(
    *,
    backend: Literal["nccl", "gloo"] | None = None,
    timeout: float | datetime.timedelta | None = None,
    deterministic: bool = False,
) -> World:
    """Picks the device, divides the CPU cores among the ranks, and creates the process group.

    It works in a single process, and under torchrun, srun, mpirun and horovodrun. If the default
    process group already exists, it is used as it is.

    Args:
        backend: "nccl" or "gloo". The default is NCCL if there is a GPU, and otherwise Gloo.
            Without a launcher, a process group is created only if this is given.
        timeout: How long to wait for the other ranks, in seconds or as a `timedelta`. It applies
            here, in dlrt's later calls and in collectives. The default is `DLRT_TIMEOUT`, or else
            600 seconds, with torch's own default for collectives.
        deterministic: Whether to turn on every setting that reproducible GPU kernels and reductions
            need.

    Returns:
        This process's rank, the number of ranks, and the device.

    Raises:
        RuntimeError: If a rank does not join in time, or the ranks' settings would make the job
            hang.
        ValueError: If an option is invalid, or the existing group does not use `backend`.
    """
    global _has_run_init
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    seconds = _C.timeout_or_default(as_float("timeout", timeout))
    if not isinstance(backend, str | None):
        raise TypeError(f'backend must be "nccl" or "gloo", not {backend!r}')
    if deterministic:
        if rank_and_size()[1] > 1 and "nccl" in dist.get_backend_config():
            _C.require_deterministic_group()
        os.environ.update(_C.make_deterministic())
        torch.use_deterministic_algorithms(True)  # It tells torch.compile too.
    join_default_group(seconds)
    _has_run_init = True
    if _membership is not None:
        if backend is not None and backend not in dist.get_backend_config():
            raise ValueError(
                f"the default process group already exists and does not use {backend}. Leave out "
                "backend=, or let dlrt.init() create the group."
            )
        return World(*_C.take_over())

    fields, chosen, host, port, prefix = _C.start_job(backend, seconds, bool(deterministic))
    world = World(*fields)
    if chosen:
        make_group(world, chosen, host, port, prefix, seconds)
    return world


def make_group(
    world: World, backend: str, host: str, port: int, prefix: str, seconds: float | None
) -> None:
    """Makes the default group, for a job that has been started."""
    global _membership
    store: Store = HashStore()
    limit = None if seconds is None else datetime.timedelta(seconds=seconds)
    if world.size > 1:
        patience = limit or datetime.timedelta(seconds=_C.DEFAULT_TIMEOUT)
        store = PrefixStore(prefix, TCPStore(host, port, timeout=patience))
    dist.init_process_group(
        backend,
        store=store,
        rank=world.rank,
        world_size=world.size,
        timeout=limit,
        device_id=world.device if backend == "nccl" else None,
    )
    _membership = _Membership(dist.group.WORLD, made_here=True)


def join_default_group(timeout: float | None = None) -> None:
    """Makes dlrt's job that of the default group, if it is not. That waits for all ranks."""
    global _membership
    group = dist.group.WORLD if dist.is_initialized() else None
    if _membership is not None and (group is None or _membership.group() is not group):
        _membership.leave()
        _membership = None
    if _membership is None and group is not None:
        _C.adopt_job(group.group_name, group.rank(), group.size(), timeout)
        _membership = _Membership(group, made_here=False)


def ask_ranks(subject: str, text: str, verdict: Callable[[list[str]], str]) -> str | None:
    """What rank 0 makes of the texts of all ranks, or None if some do not come in time."""
    group: Any = dist.group.WORLD
    rank, size = rank_and_size()
    return _C.ask_ranks(group.group_name, rank, size, subject, text, verdict, _ROLL_CALL_SECONDS)


def can_ask_ranks() -> bool:
    """torch's fake backend has ranks, and no peers."""
    return rank_and_size()[1] > 1 and dist.get_backend() != "fake"


def has_peers(distributed: bool | None, kind: str, identity: bytes = b"") -> bool:
    """Whether an object that is being made acts with one on each other rank. If so, joins them.

    A script that made its own group may use the object on one rank only, or give each rank its own
    directory. So unless it says which, or has called `init`, the ranks are asked.
    """
    _, size = rank_and_size()
    if distributed is None and size > 1 and not _has_run_init:
        answer = ask_ranks(kind, identity.hex(), lambda texts: str(len(set(texts)) == 1))
        distributed = answer == "True"
        if answer is None:
            warnings.warn(
                f"not every rank created a {kind} within {_ROLL_CALL_SECONDS:g} s, so this one "
                "works alone. Pass distributed=False if only this rank uses it. If every rank "
                "creates one, pass distributed=True or call dlrt.init() first.",
                stacklevel=3,
            )
            return False
    if size == 1 or not (distributed is None or distributed):
        return False
    join_default_group()
    return True


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
