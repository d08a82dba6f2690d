import pytest
import torch

import dlrt

ROWS = torch.arange(62 * 4096).view(62, 4096)


def loader(**options):
    return dlrt.DataLoader(dlrt.data.Tensors(ROWS, ROWS[:, 0]), 4, shuffle=True, seed=0, **options)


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


class Nested:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"x": (ROWS[index],), "name": str(index)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("copies", "compute"), [(5, 0), (0, 5)])
def test_a_python_datasets_batches_are_right_when_either_is_late(rig, workers, copies, compute):
    seen = torch.zeros_like(ROWS, device=rig.device)
    rig.delay_copies(copies)
    with rig.no_waits():
        for batch in dlrt.DataLoader(Nested(), 4, num_workers=workers, device=rig.device):
            (x,), first = batch["x"], int(batch["name"][0])
            assert x.device == rig.device
            rig.delay_copies(copies)
            rig.delay_compute(compute)
            seen[first : first + 4].copy_(x)
    assert torch.equal(seen.cpu(), ROWS)


def test_an_error_is_not_raised_before_the_batch_that_was_sent_ahead_of_it(rig):
    batches = iter(dlrt.DataLoader(Nested(), sampler=[0, 99], device=rig.device))
    assert next(batches)["name"] == ["0"]
    with pytest.raises(IndexError):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_batches_survive_the_loops_own_late_copies(rig, workers):
    rig.delay_compute(100)
    native = [
        x.to(rig.device, non_blocking=True) for x, _ in loader(pin_memory=True, num_workers=workers)
    ]
    assert torch.equal(torch.cat(native).cpu(), torch.cat([x for x, _ in loader()]))
    batch = next(iter(dlrt.DataLoader(Nested(), 4, pin_memory=True, num_workers=workers)))
    assert batch["x"][0].is_pinned()


def test_images_cross_as_bytes_and_are_normalised_on_the_device(rig, tmp_path):
    pictures = pytest.importorskip("pictures", reason="needs Pillow")

    def images(normalize, **options):
        transform = dlrt.data.ImageTransform.train(32, normalize=normalize, channels_last=True)
        return dlrt.DataLoader(dlrt.data.ImageFolder(tmp_path, transform), 2, seed=0, **options)

    pictures.classes_of_pictures(tmp_path)
    fed = images("device", device=rig.device, num_workers=1)
    fed.peek()  # Puts the constants there.
    with rig.no_waits():
        batches = list(fed)
    for (got, _), (expected, _) in zip(batches, images("host"), strict=True):
        assert got.device == rig.device
        torch.testing.assert_close(got.cpu(), expected)


def test_batches_are_mixed_on_the_device(rig):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    images = dlrt.data.Tensors(torch.rand(24, 3, 8, 8), torch.arange(24) % 3)
    mixed = list(dlrt.DataLoader(images, 4, seed=0, mix=mix, device=rig.device, num_workers=1))
    assert all(each.device == rig.device for batch in mixed for each in batch)
    expected = list(dlrt.DataLoader(images, 4, seed=0, mix=mix))
    torch.testing.assert_close(mixed, expected, check_device=False)
