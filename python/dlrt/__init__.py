"""A training runtime for PyTorch that resumes to the same bits after any interruption."""

from importlib.metadata import version as _version

from _dlrt_tools.stacks import dump_on_request as _dump_on_request
from dlrt._installation import check_torch as _check_torch

_dump_on_request()
_check_torch()  # Also loads the libraries that dlrt._C links to.

from dlrt import _log as _log
from dlrt import data, testing
from dlrt._amp import MixedPrecision
from dlrt._async_save import AsyncSave
from dlrt._checkpoint import CheckpointManager, SaveHandle
from dlrt._checkpointer import async_save, restore, save
from dlrt._errors import CheckpointError, Preempted
from dlrt._layers import keep_fp32
from dlrt._load import load
from dlrt._loader import DataLoader, LoaderStats
from dlrt._loader.worker import shield_worker
from dlrt._meter import Meter
from dlrt._retention import Best
from dlrt._scaler import GradScaler
from dlrt._spot import Action, Notice, SpotWatcher
from dlrt._state import PerRank
from dlrt._tuning.batch_size import find_batch_size
from dlrt._tuning.rates import Warmup, scale_lr
from dlrt._world import World, init

__version__ = _version("dlrt")

__all__ = [
    "Action",
    "AsyncSave",
    "Best",
    "CheckpointError",
    "CheckpointManager",
    "DataLoader",
    "GradScaler",
    "LoaderStats",
    "Meter",
    "MixedPrecision",
    "Notice",
    "PerRank",
    "Preempted",
    "SaveHandle",
    "SpotWatcher",
    "Warmup",
    "World",
    "async_save",
    "data",
    "find_batch_size",
    "init",
    "keep_fp32",
    "load",
    "restore",
    "save",
    "scale_lr",
    "shield_worker",
    "testing",
]
