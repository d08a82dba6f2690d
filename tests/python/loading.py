"""Datasets and checks for the loader's tests."""

import itertools
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import assert_same, restore, save


def find_shared_data(name):
    path = Path(os.environ.get("DLRT_TEST_DATA", "unset")) / name
    return path.resolve() if path.exists() else None


def shared_data(name):
    return find_shared_data(name) or pytest.skip(f"needs $DLRT_TEST_DATA/{name}")


class Drawing:
    """Each sample is its index, and a uniform and a Gaussian draw from each library."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        torchs = (
            torch.rand((), dtype=torch.float64).item(),
            torch.randn((), dtype=torch.float64).item(),
        )
        return (
            index,
            *torchs,
            np.random.rand(),
            np.random.randn(),
            random.random(),
            random.gauss(0, 1),
        )


class Logged:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index


def draws(batch):
    return list(zip(*(column.tolist() for column in batch), strict=True))


def merged(ranks):
    """Each step's global batch."""
    steps = itertools.zip_longest(*(list(map(draws, loader)) for loader in ranks), fillvalue=[])
    return [list(itertools.chain(*step)) for step in steps]


def assert_resumes_at_every_step(make, epochs=2):
    """Through real checkpoints: after each batch and each epoch's end, a new loader takes over."""
    torch.manual_seed(0)
    straight = make()
    expected = [item for epoch in range(epochs) for item in (*straight, f"end of {epoch}")]
    assert len(expected) > 2 * epochs

    torch.manual_seed(0)
    seen, loader = [], make()
    while loader.epoch < epochs:
        end = f"end of {loader.epoch}"
        seen.append(next(iter(loader), end))
        with tempfile.TemporaryDirectory() as run:
            save(run, dict(loader=loader))
            restore(run, dict(loader=(loader := make())))
        assert len(seen) <= len(expected)
    assert_same(seen, expected)
    return expected


def numbered(sample):
    assert sample["txt"] == b"note " + sample["meta.json"]
    assert sample["__key__"] == f"a.b/{int(sample['meta.json'])}"
    return int(sample["meta.json"]), os.getpid()
