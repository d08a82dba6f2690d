import pytest
import torch

import dlrt

ROWS = torch.arange(62 * 4096).view(62, 4096)


def loader(**options):
    return dlrt.DataLoader(dlrt.data.Tensors(ROWS, ROWS[:, 0]), 4, shuffle=True, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("copies", "compute"), [(5, 0), (0, 5), (3, 3)])
def test_every_batch_is_right_when_copies_or_compute_are_late(rig, workers, copies, compute):
    fed, plain = loader(device=rig.device, num_workers=workers), loader()
    seen = torch.zeros_like(ROWS, device=rig.device)
    for _ in range(2):  # The second epoch finds the pools warm, and allocates nothing.
        rig.delay_copies(copies)
        for i, (x, _) in enumerate(fed):
            rig.delay_copies(copies)
            rig.delay_compute(compute)
            seen[4 * i : 4 * i + 4].copy_(x)
        assert torch.equal(seen.cpu(), torch.cat([x for x, _ in plain]))


def test_kept_batches_stay_as_they_were(rig):
    kept = list(loader(device=rig.device.type, num_workers=2))
    assert {tensor.device for batch in kept for tensor in batch} == {rig.device}
    for batch, expected in zip(kept, loader(), strict=True):
        assert all(torch.equal(a.cpu(), b) for a, b in zip(batch, expected, strict=True))


def test_the_host_does_not_wait_for_a_batch(rig):
    fed = loader(device=rig.device)
    list(fed)  # Fills the pools, since a new allocation may wait for the whole device.
    rig.reset()
    with rig.copies_held(), rig.no_waits():
        next(iter(fed))
