import gzip
import io
import os
import subprocess
import tarfile

import pytest

import dlrt
from dlrt._sources.patterns import expand
from dlrt.data import ImageFolder, ImageShards, ImageTransform
from helpers import assert_same, command
from pictures import classes_of_pictures, encoded, picture, write

JPEG = encoded(picture())
CROPS = ImageTransform.train(8)
LONG = "folder/" * 18 + "ü"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def tar(path, files, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def samples(prefix=""):
    """Each image's width says its label."""
    files = {"._0.jpg": b"litter", "README": b""}
    for i, (suffix, label) in enumerate(
        [("jpg", b"0"), ("left.JPEG", b"1\n"), ("png", b"\xef\xbb\xbf2\r\n")]
    ):
        image = encoded(picture(10 + i), "PNG" if suffix == "png" else "JPEG")
        files |= {
            f"{prefix}{i}.cls": label,
            f"{prefix}{i}.{suffix}": image,
            f"{prefix}{i}.json": b"{}",
        }
    return files


def assert_holds_the_samples(shards, extra=()):
    assert sorted((image.shape[2] - 10, label) for image, label in shards) == sorted(
        [(0, 0), (1, 1), (2, 2), *extra]
    )


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("prefix", ["", "./v1.0/", LONG], ids=["plain", "dotted", "long"])
def test_shards_as_python_writes_them(tmp_path, form, prefix):
    path = tar(tmp_path / "a.tar", samples(prefix), format=form, pax_headers={"comment": "x"})
    assert_holds_the_samples(ImageShards(path))


@pytest.mark.parametrize("form", ["gnu", "oldgnu", "posix"])
def test_shards_as_gnu_tar_writes_them(tmp_path, form):
    folder = write(tmp_path / "files", samples(LONG))
    for suffix in ("jpg", "cls"):
        os.link(folder / f"{LONG}0.{suffix}", folder / f"same.{suffix}")
    subprocess.run(
        ["tar", f"--format={form}", "-cf", tmp_path / "a.tar", "-C", folder, "."], check=True
    )
    assert_holds_the_samples(ImageShards(tmp_path / "a.tar"), [(0, 0)])


def test_patterns_name_shards_in_order(tmp_path):
    (tmp_path := tmp_path / "data [v1] {a,b}").mkdir()
    for i in range(8, 12):
        tar(tmp_path / f"s-{i:03}.tar", {"x.jpg": JPEG, "x.cls": b"%d" % i})
    for pattern in ["s-{008..011}.tar", "s-*", "", "s-{008,009,01?}.tar"]:
        assert ImageShards(tmp_path / pattern).targets == [8, 9, 10, 11]
    assert ImageShards([tmp_path / "s-011.tar", f"{tmp_path}/s-008.tar"]).targets == [11, 8]
    with pytest.raises(FileNotFoundError, match=r"s-012\.tar"):
        ImageShards(tmp_path / "s-{008..99999999999}.tar")
    with pytest.raises(ValueError, match="not a local path"):
        ImageShards("gs://bucket/s-{0..9}.tar")
    with pytest.raises(ValueError, match="Check its range"):
        expand("s3://bucket/s-{0..99999999999}.tar", ())


def test_one_shard_feeds_two_ranks(tmp_path):
    files = {
        f"{i}.{kind}": data for i in range(6) for kind, data in [("jpg", JPEG), ("cls", b"%d" % i)]
    }
    shards = ImageShards(tar(tmp_path / "a.tar", files), CROPS)
    labels = [
        dlrt.DataLoader(shards, 3, True, rank=r, world_size=2).peek()[1].tolist() for r in (0, 1)
    ]
    assert list(map(len, labels)) == [3, 3]
    assert sorted(labels[0] + labels[1]) == list(range(6))


@pytest.mark.parametrize("writable", [True, False])
def test_a_shard_is_indexed_once_and_again_when_it_changes(tmp_path, writable):
    def replace(label, keep_time):
        times = path.stat()
        tar(path, {"x.jpg": JPEG, "x.cls": label})
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns + (0 if keep_time else 10**9)))

    path = tar(tmp_path / "a.tar", {"x.jpg": JPEG, "x.cls": b"1"})
    if not writable:
        (tmp_path / ".a.tar.dlrt-index").mkdir()
    assert ImageShards(path).targets == [1]
    replace(b"2", keep_time=True)
    assert ImageShards(path).targets == [1]
    replace(b"3", keep_time=False)
    assert ImageShards(path).targets == [3]
    (index,) = tmp_path.glob(".*-index" if writable else "cache/dlrt/*")
    index.write_bytes(index.read_bytes()[:-8] + bytes(8))
    assert ImageShards(path).targets == [3]


def test_bad_shards_are_named_with_the_fix(tmp_path):
    good = tar(tmp_path / "good", samples()).read_bytes()

    def made(files):
        return tar(tmp_path / "made", files).read_bytes()

    for number, (content, message) in enumerate(
        [
            (gzip.compress(good), "compressed.*Decompress"),
            (b"", "not a tar file"),
            (JPEG, "not a tar file"),
            (good[:1024], "truncated"),
            (good[:3800], "truncated"),
            (good[:1030] + b"x" + good[1031:], "header at byte 1024 is damaged"),
            (made({"x.jpg": JPEG, "x.cls": b"cat"}), 'x.cls contains "cat"'),
            (made({"x.jpg": JPEG, "x.cls": b""}), 'x.cls contains ""'),
            (made({"x.jpg": JPEG, "x.cls": b"1", "y.jpg": JPEG}), "y.jpg has no .cls"),
            (made({"x.jpg": JPEG, "x.cls": b"1", "x.mask.png": JPEG}), "only one image"),
            (made({"x.tif": JPEG, "x.cls": b"1"}), "x.tif"),
            (made({"x.txt": b""}), "holds no .jpg"),
        ]
    ):
        (tmp_path / f"{number}.tar").write_bytes(content)
        with pytest.raises(RuntimeError, match=rf"(?s){number}\.tar.*{message}"):
            ImageShards(tmp_path / f"{number}.tar")


def test_a_bad_image_is_named_inside_its_shard_and_no_labels_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="get the label -1"):
        shards = ImageShards(tar(tmp_path / "a.tar", {"x.jpg": JPEG, "y.jpg": JPEG[:700]}))
    assert shards[0][1] == -1
    with pytest.raises(RuntimeError, match=r"y\.jpg in .*a\.tar: it is truncated"):
        shards[1]


def test_packed_shards_give_the_folders_very_batches(tmp_path):
    folder = classes_of_pictures(tmp_path / "in")
    write(folder, {"b/large.jpg": encoded(picture(900, 900), "PNG"), "猫/x.jpg": JPEG})
    status, said, _ = command("pack", folder, tmp_path / "out", "--shard-mib", 1)
    assert status == 0 and "8 images of 3 classes into 2 shard" in said
    sources = ImageShards(tmp_path / "out", CROPS), ImageFolder(folder, CROPS)
    assert_same(*(list(dlrt.DataLoader(source, 3, True, seed=0)) for source in sources))
    assert sources[0].classes == ["a", "b", "猫"]


def test_packing_refuses_to_mix_and_leaves_no_half(tmp_path):
    folder = classes_of_pictures(tmp_path / "in")

    def refusal(out):
        status, _, said = command("pack", folder, out)
        assert status != 0
        return said

    assert "not an empty folder" in refusal(tmp_path)
    assert "is inside" in refusal(folder / "out")
    write(folder, {"a/x.tif": b""})
    assert "--skip" in refusal(tmp_path / "out")
    (folder / "a/x.tif").unlink()
    (folder / "b/z.jpg").symlink_to("gone")
    assert "z.jpg" in refusal(tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "names",
    [
        ("{}.image.jpg", "{}.label.cls"),
        ("{}.JPG", "{}.CLS"),
        ("v1.0/a.{}.input.webp", "v1.0/a.{}.input.cls"),
        ("same.jpg", "same.cls"),
        ("same.input.png", "same.output.cls"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_named_fields_capitals_and_repeated_keys_give_each_image_its_label(tmp_path, names, order):
    image, label = names
    pairs = [
        [(image.format(i), encoded(picture(10 + i))), (label.format(i), b"%d" % i)]
        for i in range(3)
    ]
    shards = ImageShards(
        tar(tmp_path / "a.tar", [each for pair in pairs for each in pair[::order]])
    )
    assert [(image.shape[2] - 10, label) for image, label in shards] == [(i, i) for i in range(3)]


@pytest.mark.parametrize(
    ("names", "said"),
    [("0.jpg 0.a.cls 0.b.cls", "only one label"), ("0.jpg 0.cls 0.jpg", r"0\.jpg appears 2 times")],
)
def test_labels_that_cannot_be_paired_are_refused(tmp_path, names, said):
    members = [(name, b"1" if name.endswith("cls") else JPEG) for name in names.split()]
    with pytest.raises(RuntimeError, match=said):
        ImageShards(tar(tmp_path / "a.tar", members))


@pytest.mark.parametrize("length", [512, 4096, None])
def test_a_hole_in_place_of_a_header_is_refused(tmp_path, length):
    files = {
        f"{i}.{kind}": content
        for i in range(40)
        for kind, content in (("jpg", JPEG), ("cls", b"1"))
    }
    with tarfile.open(path := tar(tmp_path / "a.tar", files)) as archive:
        start = archive.getmember("20.jpg").offset
    data = bytearray(path.read_bytes())
    data[start : start + (length or len(data))] = bytes(length or len(data) - start)
    path.write_bytes(data)
    with pytest.raises(
        RuntimeError, match=rf"a\.tar: it has a block of zeros instead of a header at byte {start} "
    ):
        ImageShards(path)


@pytest.mark.parametrize("blocks", [1, 20, 126, 2048])
def test_the_padding_of_a_large_record_is_no_hole(tmp_path, blocks):
    write(tmp_path, {"0.jpg": JPEG, "0.cls": b"3"})
    subprocess.run(
        ["tar", "-b", str(blocks), "-cf", "a.tar", "0.jpg", "0.cls"], cwd=tmp_path, check=True
    )
    assert ImageShards(tmp_path / "a.tar").targets == [3]


@pytest.mark.parametrize(
    "text", ['\ufeff["a", "b"]\r\n', '{"b": 1, "a": 0}', '{"1": "b", "0": "a"}']
)
def test_classes_are_read_as_people_write_them(tmp_path, text):
    (tmp_path / "classes.json").write_text(text)
    assert ImageShards(tar(tmp_path / "a.tar", samples())).classes == ["a", "b"]


@pytest.mark.parametrize(
    "content", [b"", b'["a",', b"3", b'{"a": 2}', b"[1]", b"\xff\x80a", b'{"a": []}']
)
def test_a_bad_list_of_classes_is_named(tmp_path, content):
    (tmp_path / "classes.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"classes\.json.*Make it a list"):
        _ = ImageShards(tar(tmp_path / "a.tar", samples())).classes
