import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

import dlrt
from dlrt.data import Tensors

CLASSES = 4
EITHER = v2.RandomChoice(
    [v2.CutMix(num_classes=CLASSES), v2.MixUp(alpha=0.2, num_classes=CLASSES)], [3, 1]
)


def flat_images(count):
    """Each has its label in every pixel."""
    labels = torch.arange(count) % CLASSES
    return Tensors(labels.float().view(-1, 1, 1, 1).expand(-1, 3, 10, 14), labels)


@pytest.mark.parametrize(
    "mix",
    [v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.MixUp(alpha=3.0, num_classes=CLASSES), EITHER],
)
def test_a_batch_is_mixed_as_by_torchvision(mix):
    def outcomes(batches):
        """The first image's own share, and the share of its pixels that are its own."""
        return [(y[0, 0], (x[0] == 0).float().mean(), x[0, 0, 0, 0]) for x, y in batches]

    source = flat_images(CLASSES * 1500)
    ours = list(dlrt.DataLoader(source, CLASSES, mix=mix, seed=0))
    for images, labels in ours[:50]:
        torch.testing.assert_close(images.mean((1, 2, 3)), labels @ torch.arange(CLASSES).float())
    theirs = (mix(*batch) for batch in dlrt.DataLoader(source, CLASSES))
    rounded = (torch.tensor(outcomes(each)).round(decimals=2) for each in (ours, theirs))
    assert stats.ks_2samp(*rounded).pvalue.min() > 1e-3


def test_a_batch_that_is_left_alone_has_labels_of_the_same_form():
    mix = v2.RandomApply([v2.MixUp(num_classes=CLASSES)], 0.25)
    batches = list(dlrt.DataLoader(flat_images(CLASSES * 400), CLASSES, mix=mix, seed=0))
    assert 270 < sum(labels.equal(torch.eye(CLASSES)) for _, labels in batches) < 330


@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": lambda each: torch.utils.data.default_collate(each)}]
)
def test_the_mix_is_the_same_in_a_peek_after_a_resume_and_on_any_workers(options):
    def loader(**more):
        return dlrt.DataLoader(flat_images(21), 4, True, mix=EITHER, seed=3, **options, **more)

    before = torch.get_rng_state()
    straight, stopped = list(loader()), loader(num_workers=2)
    batches = iter(stopped)
    torch.testing.assert_close(
        [next(batches), next(batches), stopped.peek()], straight[:3], rtol=0, atol=0
    )
    (resumed := loader()).load_state_dict(stopped.state_dict())
    torch.testing.assert_close(list(resumed), straight[2:], rtol=0, atol=0)
    assert before.equal(torch.get_rng_state())


def test_ranks_and_epochs_draw_differently():
    mix, source = v2.MixUp(num_classes=CLASSES), flat_images(8)
    loaders = [dlrt.DataLoader(source, 4, mix=mix, seed=0, rank=r, world_size=2) for r in range(2)]
    assert len({y[0, 0].item() for _ in range(2) for each in loaders for _, y in each}) == 4


def test_mixing_can_be_turned_off_for_the_last_epochs():
    mix = v2.RandomApply([v2.MixUp(num_classes=CLASSES)], 1)
    loader = dlrt.DataLoader(flat_images(CLASSES), CLASSES, mix=mix, seed=0)
    assert not next(iter(loader))[1].equal(torch.eye(CLASSES))
    mix.p = 0
    assert next(iter(loader))[1].equal(torch.eye(CLASSES))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no labels_getter"):
        dlrt.DataLoader(flat_images(4), mix=v2.MixUp(labels_getter=lambda batch: batch[2]))
    with pytest.raises(ValueError, match="Set num_classes"):
        dlrt.DataLoader(flat_images(4), 4, mix=v2.MixUp(num_classes=1)).peek()
    with pytest.raises(ValueError, match="integer labels"):
        dlrt.DataLoader(Tensors(torch.zeros(2, 3, 2, 2), torch.rand(2)), 2, mix=EITHER).peek()
    with pytest.raises(TypeError, match="mix must be"):
        dlrt.DataLoader(flat_images(4), mix=v2.RandomErasing())
    with pytest.raises(ValueError, match="need num_classes"):
        dlrt.DataLoader(flat_images(4), 2, mix=v2.CutMix()).peek()
    pixels = Tensors(torch.zeros(4, 3, 2, 2, dtype=torch.uint8), torch.zeros(4, dtype=torch.long))
    with pytest.raises(ValueError, match="images of floats"):
        dlrt.DataLoader(pixels, 2, mix=EITHER).peek()
