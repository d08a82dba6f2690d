"""From a file's bytes to pixels, against Pillow."""

import pickle
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

import dlrt
from dlrt.data import ImageFolder, ImageTransform
from helpers import python
from loading import shared_data
from pictures import distance, encoded, picture, pixels, rgb, write

pytestmark = pytest.mark.slow


def folder_of(tmp_path, source):
    (tmp_path / "class").symlink_to(source)
    return tmp_path


def pillows_eval(image, size, resize, how=Image.Resampling.BILINEAR):
    return pixels(transforms.CenterCrop(size)(transforms.Resize(resize, how)(image)))


@pytest.mark.parametrize(("suite", "readable"), [("pngsuite", 161), ("jpegsuite", 199)])
def test_every_file_that_pillow_reads_gives_pillows_rgb(tmp_path, suite, readable):
    whole = ImageFolder(folder_of(tmp_path, shared_data(suite)))
    cropped = ImageFolder(tmp_path, ImageTransform.eval(7, 32, normalize="none"))
    compared = 0
    for index, (path, _) in enumerate(whole.samples):
        try:
            expected = rgb(path)
        except OSError:
            with pytest.raises(RuntimeError, match=Path(path).name):
                whole[index]
            continue
        assert distance(whole[index][0], pixels(expected)) == 0, path
        assert distance(cropped[index][0], pillows_eval(expected, 7, 32)) <= 1, path
        compared += 1
    assert compared >= readable


def test_the_eval_transform_is_within_one_level_of_pillows_on_photographs():
    images = ImageFolder(shared_data("flowers"), ImageTransform.eval(224, 256, normalize="none"))
    for index, (path, _) in enumerate(images.samples):
        assert distance(images[index][0], pillows_eval(rgb(path), 224, 256)) <= 1, path


def as_ycck(cmyk):
    """Only the Adobe marker's last byte says which of the two a file is."""
    at = cmyk.index(b"Adobe") + 11
    return cmyk[:at] + b"\2" + cmyk[at + 1 :]


def test_each_kind_of_jpeg_and_a_misnamed_png_give_pillows_rgb(tmp_path):
    image = picture()
    inks = Image.merge("CMYK", [*image.split(), picture(seed=1).convert("L")])
    files = {
        "cmyk.jpg": encoded(inks),
        "ycck.jpg": as_ycck(encoded(inks)),
        "gray.jpeg": encoded(image.convert("L")),
        "progressive.JPG": encoded(image, progressive=True),
        "png.JPEG": encoded(image, "PNG"),
        "jpeg.PNG": encoded(image),
        "palette.png": encoded(image.quantize(), "PNG", transparency=3),
        "alpha.png": encoded(inks.convert("RGBA"), "PNG"),
        "trailer.jpg": encoded(image) + b"what a phone appends",
    }
    images = ImageFolder(write(tmp_path / "class", files).parent)
    assert len(images) == len(files)
    for (got, _), (path, _) in zip(images, images.samples, strict=True):
        assert distance(got, pixels(rgb(path))) == 0, path


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    sizes=st.tuples(st.integers(1, 60), st.integers(1, 60), st.integers(0, 90)),
    saving=st.fixed_dictionaries(
        dict(
            subsampling=st.integers(0, 2),
            progressive=st.booleans(),
            restart_marker_blocks=st.integers(0, 2),
        )
    ),
    mode=st.sampled_from(["RGB", "RGB", "L", "CMYK"]),
)
def test_decoding_only_the_crop_gives_what_decoding_all_would(shape, sizes, saving, mode):
    size, resize = sizes[:2], max(sizes[:2]) + sizes[2]
    with tempfile.TemporaryDirectory() as name:
        root = write(Path(name), {"a/jpeg.jpg": encoded(picture(*shape).convert(mode), **saving)})
        decoded = rgb(root / "a/jpeg.jpg")
        write(root, {"a/png.png": encoded(decoded, "PNG")})
        centre = ImageFolder(root, ImageTransform.eval(size, resize, normalize="none"))[0][0]
        assert distance(centre, pillows_eval(decoded, size, resize)) <= 1
        random = ImageFolder(root, ImageTransform.train(size, normalize="none"))
        for seed in range(3):
            crops = [dlrt.DataLoader(random, sampler=[i], seed=seed).peek()[0] for i in range(2)]
            assert torch.equal(*crops)


def test_bicubic_is_pillows_too(tmp_path):
    image = Image.eval(picture(90, 70), lambda value: 64 + value // 2)  # So that nothing clips.
    write(tmp_path, {"a/x.png": encoded(image, "PNG")})
    for resize in (33, 100):
        how = transforms.InterpolationMode.BICUBIC
        transform = ImageTransform.eval(30, resize, interpolation=how, normalize="none")
        assert (
            distance(ImageFolder(tmp_path, transform)[0][0], pillows_eval(image, 30, resize, how))
            <= 1
        )


@pytest.mark.parametrize(("width", "height"), [(200, 150), (250, 4)])
def test_random_crops_are_spread_as_torchvisions(tmp_path, width, height):
    across, down = np.meshgrid(np.arange(width), np.arange(height))
    image = Image.fromarray(np.stack([across, down, down], -1).astype(np.uint8))
    write(tmp_path, {"a/x.png": encoded(image, "PNG")})
    source = ImageFolder(tmp_path, ImageTransform.train(16, normalize="none"))
    ((ours, _),) = dlrt.DataLoader(source, 1500, sampler=[0] * 1500)
    peer = transforms.Compose([transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip()])
    theirs = torch.stack([pixels(peer(image)) for _ in range(1500)])

    def measures(crops):
        crops = crops.float()
        left, right, top, bottom = (
            crops[:, 0, 0, 0],
            crops[:, 0, 0, -1],
            crops[:, 1, 0, 0],
            crops[:, 1, -1, 0],
        )
        return (
            left,
            right,
            top,
            bottom,
            (right - left).abs() * (bottom - top),
            (right - left).abs() / (bottom - top + 1),
        )

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        levels = torch.cat([a, b]).unique()[:, None]
        assert ((a <= levels).float().mean(1) - (b <= levels).float().mean(1)).abs().max() < 0.08


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("normalize", ["host", "device"])
def test_normalised_batches_are_torchvisions(tmp_path, normalize, channels_last):
    write(tmp_path, {f"a/{i}.jpg": encoded(picture(seed=i)) for i in range(3)})

    def batch(**options):
        return dlrt.DataLoader(
            ImageFolder(tmp_path, ImageTransform.train((9, 20), **options)), 3, seed=0
        ).peek()[0]

    got = batch(normalize=normalize, channels_last=channels_last)
    imagenet = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(got, imagenet(batch(normalize="none") / 255))
    assert got.stride() == ((540, 1, 60, 3) if channels_last else (540, 180, 20, 1))
    torch.testing.assert_close(
        batch(mean=0, std=1, normalize=normalize), batch(normalize="none") / 255
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("order", "<>")
def test_exif_orientation_is_ignored_unless_asked_for(tmp_path, orientation, order):
    exif = Image.Exif()
    exif.endian, exif[0x112] = order, orientation
    path = write(tmp_path, {"a/x.jpg": encoded(picture(51, 36), exif=exif)}) / "a/x.jpg"
    for upright, image in [(False, rgb(path)), (True, ImageOps.exif_transpose(rgb(path)))]:
        transform = ImageTransform.eval((20, 13), 30, exif_orientation=upright, normalize="none")
        assert (
            distance(ImageFolder(tmp_path, transform)[0][0], pillows_eval(image, (20, 13), 30)) <= 1
        )


def test_reduced_decoding_is_off_by_default_and_close_when_on(tmp_path):
    write(tmp_path, {"a/x.jpg": encoded(picture(60, 45).resize((1203, 901)), quality=95)})
    for size in (50, 150, 300):
        options = [dict(), dict(reduced_decode=True)]
        sources = [
            ImageFolder(tmp_path, ImageTransform.eval(size, normalize="none", **o)) for o in options
        ]
        full, reduced = (pickle.loads(pickle.dumps(source))[0][0].float() for source in sources)
        assert 0 < (full - reduced).abs().mean() < 1.5


@pytest.mark.parametrize(
    "kind", [dict(), dict(progressive=True), dict(restart_marker_rows=1), dict(kind="PNG")], ids=str
)
def test_a_file_that_is_cut_short_is_named_whatever_the_crop(tmp_path, kind):
    whole = encoded(picture(64, 200), **kind)
    for size in [0, 1, 30, *range(len(whole) // 9, len(whole) - 40, len(whole) // 9)]:
        write(tmp_path, {"a/half.jpg": whole[:size]})
        images = ImageFolder(tmp_path, ImageTransform.eval(4, 64))
        with pytest.raises(RuntimeError, match=r'a/half\.jpg: .*on_error="skip"'):
            list(dlrt.DataLoader(images, num_workers=1))


def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(tmp_path):
    whole = encoded(picture())
    images = ImageFolder(write(tmp_path, {"a/1.jpg": whole, "a/2.jpg": whole[:-2]}))
    assert torch.equal(images[0][0], images[1][0])


def test_an_image_past_the_pixel_limit_is_refused_by_its_header(tmp_path):
    jpeg, png = encoded(picture()), encoded(picture(), "PNG")
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 50_000) + png[24:29]
    files = {
        "a/1.jpg": jpeg[:at] + struct.pack(">HH", 50_000, 60_000) + jpeg[at + 4 :],
        "a/2.png": png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        "a/3.png": png,
    }
    write(tmp_path, files)
    for index in range(2):
        with pytest.raises(RuntimeError, match="60000 x 50000 pixels, but the limit is 178956970"):
            ImageFolder(tmp_path)[index]
    with pytest.raises(RuntimeError, match="raise max_pixels"):
        ImageFolder(tmp_path, max_pixels=40 * 30 - 1)[2]
    assert ImageFolder(tmp_path, max_pixels=40 * 30)[2][0].shape == (3, 30, 40)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ImageTransform.train(0), "size must be from 1"),
        (lambda: ImageTransform.eval(224, 200), "resize must be at least the crop size"),
        (lambda: ImageTransform.train(8, scale=(1, 0.5)), "scale must be a .min, max. pair"),
        (lambda: ImageTransform.train(8, ratio=(0, 1)), "ratio must be above 0"),
        (lambda: ImageTransform.train(8, std=0), "std must not be 0"),
        (lambda: ImageTransform.train(8, mean=(1, 2)), "mean must be one number or 3"),
        (lambda: ImageTransform.train(8, flip=2), "flip must be a probability"),
        (lambda: ImageTransform.train(8, interpolation="nearest"), "'bilinear', 'bicubic'"),
    ],
)
def test_a_bad_transform_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_other_copies_of_libjpeg_may_be_imported_in_any_order(tmp_path):
    write(tmp_path, {"a/x.jpg": encoded(picture()), "a/y.png": encoded(picture(), "PNG")})
    result = python(
        """
        import importlib, itertools, os, sys, numpy as np, torch, torch._dynamo

        def agree():
            import cv2, dlrt, PIL.Image, torchvision.io
            images = dlrt.data.ImageFolder(sys.argv[1])
            for (got, _), (path, _) in zip(images, images.samples):
                others = [np.array(PIL.Image.open(path)), cv2.imread(path)[..., ::-1]]
                others.append(torchvision.io.decode_image(path).permute(1, 2, 0).numpy())
                assert all((got.permute(1, 2, 0).numpy() == other).all() for other in others)

        names = ["PIL.Image", "torchvision.io", "cv2"]
        for count in range(4):
            for before in itertools.combinations(names, count):
                if os.fork() == 0:
                    for name in [*before, "dlrt", *names]:
                        importlib.import_module(name)
                    agree()
                    os._exit(0)
                print(os.wait()[1], flush=True)
        """,
        tmp_path,
    )
    assert result.stdout.split() == ["0"] * 8, result.stderr
