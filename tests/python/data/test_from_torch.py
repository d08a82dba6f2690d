import itertools
import random

import pytest
import torch
from torch.utils import data

import dlrt
from helpers import assert_same


class Noisy(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + torch.rand(()) / 2 + random.random() / 2


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(9).tolist())


class Doubling(data.DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class LateGenerator(data.Sampler):
    """It has no generator until its first epoch."""

    def __init__(self):
        self.generator = None

    def __iter__(self):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return iter(torch.randperm(9, generator=self.generator).tolist())


LOADERS = {
    "shuffled": lambda: data.DataLoader(Noisy(), 2, shuffle=True),
    "unbatched": lambda: data.DataLoader(Noisy(), None, shuffle=True),
    "late generator": lambda: data.DataLoader(Noisy(), 2, sampler=LateGenerator()),
    "stream": lambda: data.DataLoader(Stream(), 2),
    "subclass": lambda: Doubling(Noisy(), 2, True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_gives_each_sample_once_and_resumes_inside_a_later_epoch(name):
    loader = dlrt.DataLoader.from_torch(LOADERS[name]())
    samples = torch.hstack(list(loader)) / (2 if name == "subclass" else 1)
    assert sorted(samples.int().tolist()) == [*range(9)]
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    state = loader.state_dict()
    torch.manual_seed(1)
    resumed = dlrt.DataLoader.from_torch(LOADERS[name]())
    resumed.load_state_dict(state)
    assert_same([*resumed, *resumed], [*batches, *loader])


def test_options_are_taken_over_or_replaced():
    original = data.DataLoader(range(5), 2, drop_last=True, collate_fn=sum)
    assert list(dlrt.DataLoader.from_torch(original)) == [1, 5]
    assert list(dlrt.DataLoader.from_torch(original, collate_fn=max)) == [1, 3]
    with pytest.raises(TypeError, match="not a Noisy"):
        dlrt.DataLoader.from_torch(Noisy())
