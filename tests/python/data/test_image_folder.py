import itertools
import os

import pytest
import torch
import torchvision

import dlrt
from dlrt.data import ImageFolder, ImageTransform
from helpers import assert_same
from loading import assert_resumes_at_every_step
from pictures import classes_of_pictures, encoded, picture, write

JPEG = encoded(picture())
CROPS = ImageTransform.train(8)


def test_classes_order_and_labels_are_torchvisions(tmp_path):
    folders = [
        "b",
        "B",
        "a b",
        "a",
        "a/x",
        "a/x/y",
        "a/x-1",
        "a/x y",
        "äpfel",
        "猫",
        os.fsdecode(b"\xff"),
    ]
    names = ["10.jpg", "9.jpg", "Z.JPEG", "é 1.png", "v1.2.jpg", "notes.txt", "Thumbs.db", "jpg"]
    root = write(tmp_path / "root", {f"{a}/{b}": JPEG for a in folders for b in names})
    write(tmp_path, {"root/README.md": b"", "elsewhere/x.jpg": JPEG})
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "b/inner").symlink_to("../../elsewhere")
    (root / "b/link.jpg").symlink_to("9.jpg")
    ours, theirs = ImageFolder(root), torchvision.datasets.ImageFolder(root)
    for name in ("classes", "class_to_idx", "samples", "targets"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert [label for _, label in ours] == theirs.targets


def test_litter_and_loops_are_no_classes_and_no_samples(tmp_path):
    litter = [
        "__MACOSX/a/._x.jpg",
        ".ipynb_checkpoints/x.jpg",
        "a/._x.jpg",
        "a/.git/y.png",
        ".DS_Store",
    ]
    write(tmp_path, dict.fromkeys([*litter, "a/x.jpg", "a/desktop.ini"], JPEG))
    (tmp_path / "a/up").symlink_to("..")
    (tmp_path / "a/here").symlink_to(".")
    assert ImageFolder(tmp_path).samples == [(str(tmp_path / "a/x.jpg"), 0)]


@pytest.mark.parametrize("kind", ["TIFF"])
def test_another_format_is_never_dropped_in_silence(tmp_path, kind):
    other = encoded(picture(), kind)
    write(tmp_path, {"a/x.jpg": other, f"a/y.{kind}": other})
    with pytest.raises(RuntimeError, match=rf"a/y\.{kind}\n.*Convert them"):
        ImageFolder(tmp_path)
    with pytest.warns(UserWarning, match=rf"1 image.* left out.*\n.*a/y\.{kind}"):
        images = ImageFolder(tmp_path, on_error="skip")
    assert len(images) == 1
    (tmp_path / f"a/y.{kind}").unlink()
    with pytest.raises(RuntimeError, match=rf"(?i)x\.jpg: it is a {kind} image"):
        ImageFolder(tmp_path)[0]


@pytest.mark.parametrize("name", ["a/y.gif", "a/y.HEIC", "loose.jpg"])
def test_an_image_that_torchvision_leaves_out_gets_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match=name):
        assert len(ImageFolder(write(tmp_path, {"a/x.jpg": JPEG, name: JPEG}))) == 1


def test_folders_that_are_not_as_expected_are_named(tmp_path):
    with pytest.raises(RuntimeError, match="missing: No such file"):
        ImageFolder(tmp_path / "missing")
    with pytest.raises(RuntimeError, match="one subfolder per class"):
        ImageFolder(write(tmp_path, {"x.txt": b""}))
    write(tmp_path, {"a/notes.txt": b"", "b/x.jpg": JPEG})
    with pytest.raises(
        RuntimeError, match=r"(?s)hold no image that dlrt reads:\s+a\n.*allow_empty"
    ):
        ImageFolder(tmp_path)
    (tmp_path / "b/y.jpg").symlink_to("gone.jpg")
    os.mkfifo(tmp_path / "b/z.jpg")
    images = ImageFolder(tmp_path, allow_empty=True)
    assert images.targets == [1, 1, 1]
    for index, message in [(1, "y.jpg: there is no such file"), (2, "z.jpg: it is not a regular")]:
        with pytest.raises(RuntimeError, match=message):
            images[index]


def test_skipping_warns_once_and_keeps_all_ranks_in_step(tmp_path):
    write(classes_of_pictures(tmp_path, 7), {"a/half.jpg": JPEG[: len(JPEG) // 2]})
    images = ImageFolder(tmp_path, CROPS, on_error="skip")

    def epoch(**options):
        return list(dlrt.DataLoader(images, 2, True, world_size=2, **options))

    with pytest.warns(UserWarning, match=r"half\.jpg: it is truncated") as warnings:
        ranks = [epoch(rank=rank) for rank in range(2)]
        assert_same([epoch(rank=rank, num_workers=2) for rank in range(2)], ranks)
    assert len(warnings) == 1
    assert [[len(y) for _, y in batches] for batches in ranks] == [[2, 2], [2, 2]]


@pytest.mark.filterwarnings("ignore:cannot read")
def test_skipping_ends_when_nothing_can_be_read(tmp_path):
    images = ImageFolder(write(tmp_path, {"a/x.jpg": b"<html>"}), CROPS, on_error="skip")
    with pytest.raises(RuntimeError, match=r"99 other images, .* could not be read either"):
        list(dlrt.DataLoader(images))


def test_crops_resume_exactly_while_the_workers_change(tmp_path):
    images, workers = ImageFolder(classes_of_pictures(tmp_path), CROPS), itertools.cycle([0, 3, 1])
    seen = assert_resumes_at_every_step(
        lambda: dlrt.DataLoader(images, 4, num_workers=next(workers))
    )
    assert not torch.equal(seen[0][0], seen[3][0])


def test_a_subset_a_subclass_and_a_collate_fn_all_work(tmp_path):
    class Doubled(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 2 * label

    images = ImageFolder(classes_of_pictures(tmp_path), CROPS)
    subset = torch.utils.data.Subset(images, range(6))
    assert_same(
        list(dlrt.DataLoader(subset, 4, num_workers=2, seed=0)),
        list(dlrt.DataLoader(images, 4, seed=0)),
    )
    assert dlrt.DataLoader(Doubled(tmp_path, CROPS), 6).peek()[1].tolist() == [0, 0, 0, 2, 2, 2]
    (batch,) = dlrt.DataLoader(ImageFolder(tmp_path), 6, collate_fn=list, num_workers=1)
    assert [image.shape[2] for image, _ in batch] == [40, 42, 44, 41, 43, 45]
