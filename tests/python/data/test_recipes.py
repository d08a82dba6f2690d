"""torchvision's transforms, run natively, against torchvision itself."""

import hashlib
import logging
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.utils.data import Subset
from torchvision import datasets, models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dlrt
from dlrt.data import ImageFolder, ImageShards, ImageTransform, Recipe, Views
from helpers import command
from loading import shared_data
from pictures import classes_of_pictures, encoded, picture, write

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]

FIXED = {
    "resize": lambda t: t.Resize((90, 131)),
    "resize the shorter side": lambda t: t.Resize(100, Mode.BICUBIC, max_size=120),
    "enlarge": lambda t: t.Resize(401, Mode.LANCZOS),
    "nearest": lambda t: t.Resize((101, 77), Mode.NEAREST),
    "resized crop": lambda t: t.RandomResizedCrop(64, scale=(2, 2), ratio=(1, 1)),
    "centre": lambda t: t.CenterCrop((101, 64)),
    "centre with padding": lambda t: t.CenterCrop((601, 30)),
    "pad": lambda t: t.Pad((1, 2, 3, 4), fill=(9, 99, 199)),
    "edge": lambda t: t.Pad(7, padding_mode="edge"),
    "reflect": lambda t: t.Pad((9, 20), padding_mode="reflect"),
    "symmetric": lambda t: t.Pad(11, padding_mode="symmetric"),
    "padded crop": lambda t: t.Compose(
        [t.CenterCrop(40), t.RandomCrop((46, 44), (1, 2, 3, 4), fill=7)]
    ),
    "flips": lambda t: t.Compose(
        [t.RandomHorizontalFlip(1), t.CenterCrop(77), t.RandomVerticalFlip(1)]
    ),
    "two resizes": lambda t: t.Compose([t.Resize(99), t.RandomHorizontalFlip(1), t.Resize(50)]),
    "rotate": lambda t: t.RandomRotation((33, 33), fill=50),
    "rotate about a point": lambda t: t.RandomRotation(
        (-100, -100), Mode.BILINEAR, center=(80, 90)
    ),
    "affine": lambda t: t.RandomAffine((10, 10), None, (1.2, 1.2), (5, 5, -9, -9), Mode.BICUBIC),
    "brightness": lambda t: t.ColorJitter(brightness=(1.4, 1.4)),
    "contrast": lambda t: t.ColorJitter(contrast=(0.6, 0.6)),
    "saturation": lambda t: t.ColorJitter(saturation=(1.7, 1.7)),
    "hue": lambda t: t.ColorJitter(hue=(-0.13, -0.13)),
    "gray": lambda t: t.Grayscale(),
    "gray in three channels": lambda t: t.RandomGrayscale(1),
    "blur": lambda t: t.GaussianBlur((23, 5), 1.9),
    "solarize": lambda t: t.RandomSolarize(130, 1),
    "invert": lambda t: t.RandomInvert(1),
    "posterize": lambda t: t.RandomPosterize(3, 1),
    "equalize": lambda t: t.RandomEqualize(1),
    "autocontrast": lambda t: t.Compose([t.ColorJitter((0.5, 0.5)), t.RandomAutocontrast(1)]),
    "sharpen": lambda t: t.RandomAdjustSharpness(1.9, 1),
    "a table before a resize": lambda t: t.Compose([t.RandomSolarize(99, 1), t.Resize(60)]),
    "never": lambda t: t.RandomApply([t.RandomInvert(1)], 0),
    "the only choice": lambda t: t.RandomChoice([t.RandomInvert(1), t.Pad(3)], [0, 1]),
}
NOT_ON_TENSORS = {"enlarge", "nearest", "rotate about a point", "affine"}


@pytest.fixture(scope="module", params=["made up", "flowers"])
def photos(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    if request.param == "made up":
        return write(folder, {f"a/{i}.jpg": encoded(picture(190 + i, 160, i)) for i in range(2)})
    files = sorted(shared_data("flowers").glob("*/*.jpg"))[::50]
    return write(folder, {f"a/{each.name}": each.read_bytes() for each in files})


def natively(folder, transform):
    images = ImageFolder(folder, transform)
    assert not any(plan.rest for plan in images._plans)
    return images


def worst_mean_difference(folder, transform, scale=1):
    pairs = zip(natively(folder, transform), datasets.ImageFolder(folder, transform), strict=True)
    differences = []
    for (ours, _), (theirs, _) in pairs:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        differences.append(scale * (ours.float() - theirs.float()).abs().mean().item())
    return max(differences)


@pytest.mark.parametrize("name", FIXED)
def test_with_fixed_parameters_each_operation_is_within_one_level_of_torchvisions(photos, name):
    for version in (v1, v2):
        recipe = version.Compose([FIXED[name](version), version.PILToTensor()])
        assert worst_mean_difference(photos, recipe) < 1
    if name not in NOT_ON_TENSORS:
        assert worst_mean_difference(photos, v2.Compose([v2.ToImage(), FIXED[name](v2)])) < 1


@pytest.mark.parametrize("kind", dlrt._sources.torchvision_ops._AUGMENTATIONS[1:])
def test_each_automatic_augmentation_is_torchvisions_in_one_direction_or_the_other(photos, kind):
    augment = v2.AutoAugment(interpolation=Mode.BILINEAR, fill=(1, 2, 3))
    augment._policies = [[(kind, 1.0, 7)]]
    recipe = v2.Compose([augment, v2.PILToTensor()])
    ours = natively(photos, recipe)[0][0].float()
    theirs = (datasets.ImageFolder(photos, recipe)[0][0] for _ in range(30))
    assert any((ours - each).abs().mean() < 1 for each in theirs)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(80), v1.CenterCrop(64), v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [v1.Grayscale(), v1.ToTensor(), v1.Resize((32, 32)), v1.Normalize((0.5,), (0.25,))],
        [v1.ToTensor(), v1.Pad(4, fill=1), v1.Normalize(0.1, 2), v1.Normalize(MEAN, (0.1,) * 3)],
        [torch.nn.Sequential(*FLOATS, v2.RandomHorizontalFlip(1), v2.Normalize(MEAN, STD))],
        [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([128], [64]), v2.ToPureTensor()],
        [models.ResNet50_Weights.DEFAULT.transforms()],
    ],
)
def test_conversions_and_normalization_are_torchvisions(photos, steps):
    assert worst_mean_difference(photos, v1.Compose(steps), scale=255 * 0.2) < 1


RANDOM = {
    "resized crop": lambda t: t.RandomResizedCrop(24, (0.2, 0.9), (0.5, 1.5)),
    "crop": lambda t: t.RandomCrop((50, 20), 3, pad_if_needed=True),
    "flip": lambda t: t.RandomHorizontalFlip(0.3),
    "rotation": lambda t: t.RandomRotation((-10, 80)),
    "affine": lambda t: t.RandomAffine(20, (0.3, 0.1), (0.6, 1.1), (-20, 5, 0, 10)),
    "jitter": lambda t: t.ColorJitter(0.8, 0.8, 0.8, 0.2),
    "blur": lambda t: t.GaussianBlur(7),
    "trivial": lambda t: t.TrivialAugmentWide(),
    "rand": lambda t: t.RandAugment(2, 17),
    "auto": lambda t: t.AutoAugment(),
    "auto for CIFAR": lambda t: t.AutoAugment(t.AutoAugmentPolicy.CIFAR10),
    "choice": lambda t: t.RandomChoice(
        [t.RandomInvert(1), t.RandomApply([t.Grayscale(3)], 0.3)], [1, 3]
    ),
    "order": lambda t: t.RandomOrder(
        [t.RandomInvert(1), t.RandomSolarize(99, 1), t.RandomPosterize(1, 1)]
    ),
    "erasing": lambda t: t.Compose(
        [
            v2.Compose(FLOATS),
            t.RandomErasing(0.7),
            t.Normalize(0.4, 0.5) if t is v1 else v2.Identity(),
        ]
    ),
    "noise": lambda t: t.Compose([v2.Compose(FLOATS), t.RandomErasing(1, value="random")]),
}


def summaries(images):
    """Of each image: each channel's mean, its spread, its roughness, and where its weight is."""
    x = images.double()
    halves = (each.mean((1, 2, 3)) for dim in (2, 3) for each in x.chunk(2, dim))
    roughness = x.diff().abs().mean((1, 2, 3))
    return torch.stack([*x.mean((2, 3)).T, x.std((1, 2, 3)), roughness, *halves], 1).numpy()


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", RANDOM)
def test_the_random_parameters_are_distributed_as_torchvisions(tmp_path, name, version):
    ramps = np.stack([*np.mgrid[20:200:5, 0:240:5], np.array(picture(48, 36))[..., 0]], 2)
    image = Image.fromarray(ramps.astype(np.uint8))
    folder = write(tmp_path, {"a/0.png": encoded(image, "PNG")})
    recipe, count = version.Compose([RANDOM[name](version), *FLOATS]), 1000
    images = natively(folder, recipe)
    ours = summaries(torch.stack([images[0][0] for _ in range(count)]))
    theirs = summaries(torch.stack([recipe(image) for _ in range(count)]))
    # Rounding shifts an outcome that has a weight of its own, so both are blurred by a level.
    blur = np.random.default_rng(0).normal(0, 1 / 255, (2, *ours.shape))
    assert stats.ks_2samp(ours + blur[0], theirs + blur[1]).pvalue.min() > 1e-4


def modern(size=16):
    steps = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    return v2.Compose([*steps, *FLOATS, v2.Normalize(MEAN, STD), v2.RandomErasing(value="random")])


def with_python(size=16):
    return v2.Compose([v2.RandomResizedCrop(size), v2.RandomPerspective(p=1), *FLOATS])


def digest(loader):
    hashed = hashlib.sha256()
    for tensor in torch.utils._pytree.tree_leaves(list(loader)):
        hashed.update(tensor.contiguous().numpy().tobytes())
    return hashed.hexdigest()[:12]


def test_the_draws_and_pixels_of_recipes_never_change(tmp_path):
    noise = np.random.RandomState(0).randint(256, size=(36, 48, 3), dtype=np.uint8)
    folder = write(tmp_path, {"a/0.png": encoded(Image.fromarray(noise), "PNG")})

    def of(transform, **options):
        images = Subset(ImageFolder(folder, transform), [0] * 100)
        return digest(dlrt.DataLoader(images, 10, seed=7, **options))

    def sized(step):
        return v2.Compose([v2.Resize((30, 40)), step, *FLOATS])

    found = {name: of(sized(make(v2))) for name, make in RANDOM.items()}
    found["views"] = of(Views(modern(), modern(8)))
    mix = v2.RandomChoice([v2.CutMix(num_classes=2), v2.MixUp(alpha=0.2, num_classes=2)])
    images = Subset(ImageFolder(folder, modern()), [0] * 100)
    mixed = torch.cat([x for x, _ in dlrt.DataLoader(images, 10, seed=7, mix=mix)])
    found["mix"] = f"{mixed.double().square().mean():.5f}"
    assert found == {
        "resized crop": "0c1aa0753004",
        "crop": "0c76f40aa981",
        "flip": "428b7c3a10b2",
        "rotation": "bb9d07b99d9d",
        "affine": "af5cb417efd9",
        "jitter": "9a70479e56d0",
        "blur": "2c952da26236",
        "trivial": "4c0ae030b8d4",
        "rand": "25d8a3dd784d",
        "auto": "ca3f5be4942c",
        "auto for CIFAR": "2b1504257dde",
        "choice": "9eed415f7e33",
        "order": "919c393ffccd",
        "erasing": "1c0d15007e70",
        "noise": "f3b8434fd9ef",
        "views": "3bfba484e1ec",
        "mix": "1.06725",
    }


@pytest.mark.parametrize("make", [modern, with_python, lambda: Views(modern(), with_python(8))])
def test_a_sample_is_the_same_on_any_workers_and_ranks_and_after_a_resume(tmp_path, make):
    images = ImageFolder(classes_of_pictures(tmp_path, 12), make())

    def loader(**options):
        return dlrt.DataLoader(images, shuffle=True, seed=1, global_batch_size=4, **options)

    straight = list(loader())
    assert digest(loader(num_workers=2)) == digest(straight)
    next(iter(stopped := loader()))
    (resumed := loader(num_workers=1)).load_state_dict(stopped.state_dict())
    assert digest(resumed) == digest(straight[1:])
    parts = zip(*(loader(rank=rank, world_size=2) for rank in range(2)), strict=True)
    joined = [torch.utils._pytree.tree_map(lambda *xs: torch.cat(xs), *part) for part in parts]
    assert digest(joined) == digest(straight)


def test_views_have_their_own_draws_and_are_nested_as_torch_would(tmp_path):
    folder = classes_of_pictures(tmp_path / "folder")
    assert command("pack", folder, tmp_path / "shards")[0] == 0
    views = Views(modern(), modern(), ImageTransform.train(8, channels_last=True))
    loader = dlrt.DataLoader(ImageFolder(folder, views), 6, seed=0)
    (first, second, small), labels = loader.peek()
    assert first.shape == second.shape and not first.equal(second) and small.shape == (6, 3, 8, 8)
    shards = pickle.loads(pickle.dumps(ImageShards(tmp_path / "shards", views)))
    assert digest(dlrt.DataLoader(shards, 6, seed=0)) == digest([[first, second, small], labels])
    by_torch = next(iter(torch.utils.data.DataLoader(shards, 6)))
    assert [each.shape for each in by_torch[0]] == [first.shape, second.shape, small.shape]


class Own(v2.RandomInvert):
    def transform(self, image, _):
        return image


def hooked(transform):
    transform.register_forward_hook(lambda _, __, image: image.resize((4, 4)))
    return transform


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([v1.Resize((20, 20)), lambda image: image.convert("L"), v1.ToTensor()], "<lambda>"),
        ([v2.Grayscale(), Own(1), *FLOATS], "Own"),
        ([*FLOATS, v2.CenterCrop(9), v2.ColorJitter((1.3, 1.3))], "ColorJitter on floats"),
        ([v2.ToImage(), v2.Resize(9, antialias=False)], "Resize on a tensor"),
        ([*FLOATS, v2.Normalize(MEAN, STD), v2.Pad(2)], "Pad after Normalize"),
        ([v1.RandomApply([v1.Lambda(lambda image: image)]), v1.ToTensor()], "RandomApply"),
        ([*FLOATS, v2.ToDtype(torch.bfloat16)], "ToDtype to torch.bfloat16"),
        ([v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32}, scale=True)], "ToDtype"),
        ([v2.ToImage(), v2.Pad(8, {tv_tensors.Image: 255, "others": 0})], "fill for each type"),
        ([*FLOATS, v2.Lambda(torch.neg, tv_tensors.Image)], "Lambda"),
        ([*FLOATS, v2.ToPureTensor(), v2.Lambda(torch.neg, tv_tensors.Image)], "Lambda"),
        ([v2.ToImage(), v2.RandAugment(0, interpolation=Mode.BILINEAR)], "blends the edges"),
        ([v2.RandomAdjustSharpness(-1, 1), *FLOATS], "negative factor"),
        ([hooked(v2.CenterCrop(8)), *FLOATS], "CenterCrop"),
    ],
)
def test_an_unknown_operation_runs_in_python_and_one_line_names_it(tmp_path, caplog, steps, named):
    folder, recipe = classes_of_pictures(tmp_path), v2.Compose(steps)
    with caplog.at_level(logging.INFO, "dlrt"):
        ours, label = next(iter(dlrt.DataLoader(ImageFolder(folder, recipe))))
    assert len(caplog.messages) == 1 and named in caplog.messages[0]
    theirs, _ = datasets.ImageFolder(folder, recipe)[0]
    assert (ours.shape[1:], ours.dtype, label) == (theirs.shape, theirs.dtype, 0)
    assert (ours[0].float() - theirs.float()).abs().mean() < 1 / 255


def test_images_of_different_sizes_and_pillows_images_come_as_from_torchvision(tmp_path):
    folder = classes_of_pictures(tmp_path)
    images = ImageFolder(folder, v1.Compose([v1.Resize(15), v1.ToTensor()]))
    assert {x.shape[3] for x, _ in dlrt.DataLoader(images)} == {20, 21, 22}
    image, _ = ImageFolder(folder, v1.CenterCrop((1, 5)))[0]
    assert (image.mode, image.size) == ("RGB", (5, 1))


def test_a_recipe_takes_dlrts_options(tmp_path):
    folder = classes_of_pictures(tmp_path)
    plain, last = (
        dlrt.DataLoader(ImageFolder(folder, each), 6, seed=0).peek()[0]
        for each in (modern(), Recipe(modern(), channels_last=True))
    )
    assert last.is_contiguous(memory_format=torch.channels_last) and last.equal(plain)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((20, 31)), v2.Resize(10), *FLOATS],
        [v2.Resize((47, 20)), v2.Resize(15, max_size=16), *FLOATS],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.CenterCrop(50)],
    ],
)
def test_a_fixed_recipe_is_batched_on_threads_and_draws_nothing(tmp_path, steps):
    folder, recipe = classes_of_pictures(tmp_path), v2.Compose(steps)
    images, before = ImageFolder(folder, Recipe(recipe, channels_last=True)), torch.get_rng_state()
    assert images[0][0].shape == datasets.ImageFolder(folder, recipe)[0][0].shape
    assert before.equal(torch.get_rng_state())
    assert dlrt.DataLoader(images).peek()[0][0].equal(images[0][0])


@pytest.mark.parametrize(
    "change",
    [
        lambda images: setattr(images.transform.transforms[0], "size", (32, 32)),
        lambda images: images.transform.transforms.append(torch.neg),
        lambda images: images.samples.pop(),
        lambda images: images.samples.reverse(),
        lambda images: setattr(images, "target_transform", float),
    ],
)
def test_a_change_that_a_source_cannot_follow_is_an_error(tmp_path, change):
    images = ImageFolder(classes_of_pictures(tmp_path), modern())
    assert images.samples
    loaders = [dlrt.DataLoader(images), dlrt.DataLoader(images + images), images]
    assert all(next(iter(each)) for each in loaders)
    change(images)
    for each in loaders:
        with pytest.raises(RuntimeError, match=r"has been changed|has no target_transform"):
            list(each)


def test_mistakes_are_named(tmp_path):
    folder = classes_of_pictures(tmp_path)
    with pytest.raises(TypeError, match="in a Compose"):
        ImageFolder(folder, [v2.Resize(9), *FLOATS])
    with pytest.raises(ValueError, match=r"DataLoader\(mix="):
        ImageFolder(folder, v2.Compose([*FLOATS, v2.RandomChoice([v2.MixUp()])]))
    with pytest.raises(ValueError, match="channels_last needs a native transform"):
        ImageFolder(folder, Recipe(with_python(), channels_last=True))
    with pytest.raises(ValueError, match=r"0\.jpg: RandomCrop takes 99 x 99 .* pad_if_needed"):
        dlrt.DataLoader(
            ImageFolder(folder, v2.Compose([v2.RandomCrop(99), *FLOATS]), on_error="skip")
        ).peek()
    with pytest.raises(TypeError, match=r"Write ToTensor\(\)"):
        ImageFolder(folder, v1.Compose([v1.ToTensor]))
    with pytest.raises(TypeError, match=r"Write Views\(Recipe"):
        ImageFolder(folder, Recipe(Views(modern())))
    with pytest.raises(AttributeError, match="second source"):
        ImageFolder(folder).transform = modern()
