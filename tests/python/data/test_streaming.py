"""Sources on S3, against a real server."""

import hashlib
import io
import itertools
import os
import random
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import dlrt
import s3
from dlrt.data import ImageShards, ImageTransform, Mixture, Shards, Tokens
from helpers import ROOT, command, eventually
from loading import numbered
from pictures import classes_of_pictures, encoded, picture

LENGTH, SHARDS, EACH = 1000, 4, 512
COUNT, BYTES = SHARDS * EACH, SHARDS * EACH * LENGTH * 4


def put_tokens(url, shards=SHARDS, each=EACH):
    """A sample's first token is its index."""
    for shard in range(shards):
        rows = np.arange(shard * each, (shard + 1) * each + 1, dtype="<i4").repeat(LENGTH)
        s3.put(f"{url}/{shard:03}.bin", rows[: each * LENGTH + 1].tobytes())


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def put_notes(url, mark=b"note"):
    for shard in range(2):
        numbers = range(50 * shard, 50 * shard + 50)
        kinds = {"txt": mark + b" %d", "meta.JSON": b"%d"}
        files = {f"a.b/{i}.{kind}": text % i for i in numbers for kind, text in kinds.items()}
        s3.put(f"{url}/{shard}.tar", tar_of(files))


def stream(url, cache, limit=BYTES // 10, **options):
    tokens = Tokens(url, LENGTH, "int32", cache_dir=cache, cache_bytes=limit)
    return dlrt.DataLoader(tokens, shuffle=True, seed=5, global_batch_size=8, **options)


def indices(batches):
    return [x[:, 0].tolist() for x, _ in batches]


def together(ranks, steps=None):
    """Each step's global batch."""
    steps = itertools.islice(zip(*ranks, strict=True), steps)
    return [list(itertools.chain(*indices(step))) for step in steps]


def held(folder):
    """A file may be evicted between the listing and the look at it."""
    sizes = 0
    for entry in os.scandir(folder):
        try:
            sizes += entry.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    return sizes


@pytest.mark.parametrize(("nodes", "ranks"), [(1, 1), (1, 2), (2, 2)])
def test_ten_times_the_cache_comes_once_and_is_downloaded_once(
    bucket, link, tmp_path, nodes, ranks
):
    put_tokens(bucket)
    caches = [tmp_path / str(rank * nodes // ranks) for rank in range(ranks)]
    loaders = [
        stream(bucket, cache, rank=rank, world_size=ranks, num_workers=1)
        for rank, cache in enumerate(caches)
    ]
    seen, before, fullest = [], link.received, 0
    for step in zip(*loaders, strict=True):
        assert all(x.eq(x[:, :1]).all() and y[:, -1].equal(x[:, 0] + 1) for x, y in step)
        seen += itertools.chain(*indices(step))
        fullest = max(fullest, *map(held, caches))
    assert sorted(seen) == list(range(COUNT)) != seen
    assert BYTES / 20 < fullest <= BYTES // 10
    assert BYTES <= link.received - before <= 1.2 * BYTES


def test_a_resume_on_an_empty_disk_and_other_ranks_fetches_only_what_is_left(
    bucket, link, tmp_path
):
    put_tokens(bucket)
    straight = stream(bucket, tmp_path / "first", limit=None)
    first = iter(straight)
    together([first], 230)
    state, expected = straight.state_dict(), together([first]) + together([straight], 3)
    del straight, first
    for ranks in (2, 3):
        cache, before = tmp_path / str(ranks), link.received
        loaders = [stream(bucket, cache, rank=r, world_size=ranks) for r in range(ranks)]
        for each in loaders:
            each.load_state_dict(state)
        assert together(loaders) + together(loaders, 3) == expected
        assert link.received - before < BYTES / 3


def test_the_order_of_a_stream_never_changes(bucket, tmp_path):
    put_tokens(bucket, 2, 300)
    tokens = Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path)
    orders = []
    for source in (tokens, Mixture([tokens, tokens], [2, 1], 100)):
        loader = dlrt.DataLoader(source, 10, True, seed=1)
        orders += [indices(loader), indices(loader)]
    assert hashlib.sha256(repr(orders).encode()).hexdigest()[:16] == "fd6e4204e1d6694f"


def test_a_start_asks_for_no_more_with_ten_times_the_shards(bucket, link, tmp_path):
    def requests(shards):
        put_tokens(f"{bucket}/{shards}", shards, 4)
        assert command("index", f"{bucket}/{shards}")[0] == 0
        link.transfers.clear()
        assert len(Tokens(f"{bucket}/{shards}", LENGTH, "int32", cache_dir=tmp_path)) == 4 * shards
        return len(link.transfers)

    assert requests(2) >= requests(20)


def test_a_cache_survives_a_kill(bucket, link, tmp_path):
    put_tokens(bucket)
    script = (
        "import dlrt, os, sys\n"
        "tokens = dlrt.data.Tokens(sys.argv[1], 1000, 'int32', cache_dir=sys.argv[2])\n"
        "for step, _ in enumerate(dlrt.DataLoader(tokens, 8, True, seed=5)):\n"
        "    if step == 128: os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, bucket, tmp_path]).returncode == -9
    before = link.received
    seen = itertools.chain(*indices(stream(bucket, tmp_path, limit=None)))
    assert sorted(seen) == list(range(COUNT))
    assert link.received - before < 0.7 * BYTES


def test_a_replaced_object_is_never_read_from_the_cache(bucket, tmp_path):
    for value in (1, 2):
        s3.put(f"{bucket}/a.bin", bytes([value]) * 99)
        loader = dlrt.DataLoader(Tokens(bucket, 4, "uint8", cache_dir=tmp_path), 2)
        assert all(x.eq(value).all() for x, _ in loader)


def test_an_outage_is_waited_out_with_a_line(bucket, link, tmp_path, capfd):
    put_tokens(bucket, 1, 64)
    loader, said = stream(bucket, tmp_path), []

    def mend():
        try:
            eventually(lambda: said.append(capfd.readouterr().err) or "trying" in "".join(said), 90)
        finally:
            link.mend()

    link.script = lambda head: s3.refusal(503, "SlowDown")
    (mender := threading.Thread(target=mend)).start()
    assert sorted(itertools.chain(*indices(loader))) == list(range(64))
    mender.join()
    assert "000.bin now, and will keep trying" in "".join(said)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_any_samples_are_decoded_in_workers(bucket, tmp_path, start):
    put_notes(bucket)
    with pytest.raises(RuntimeError, match="Run this once: dlrt index"):
        Shards(bucket)
    assert command("index", bucket)[0] == 0
    shards = Shards(f"{bucket}/{{0..1}}.tar", numbered, cache_dir=tmp_path)
    batches = list(dlrt.DataLoader(shards, 9, True, num_workers=1, multiprocessing_context=start))
    numbers, processes = map(torch.cat, zip(*batches, strict=True))
    assert sorted(numbers.tolist()) == list(range(100)) and os.getpid() not in processes
    assert shards[-1][0] == 99


def test_local_shards_need_no_index(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({"x.txt": b"1", "x.seg.png": b"2", "y.txt": b""}))
    place = {"__url__": str(tmp_path / "a.tar")}
    assert list(Shards(tmp_path)) == [
        place | {"__key__": "x", "txt": b"1", "seg.png": b"2"},
        place | {"__key__": "y", "txt": b""},
    ]


def test_packed_images_stream_as_they_are_read_locally(bucket, tmp_path):
    folder, transform = classes_of_pictures(tmp_path / "images", 9), ImageTransform.train(8)
    for out in (tmp_path / "shards", bucket):
        assert command("pack", folder, out)[0] == 0
    local = ImageShards(tmp_path / "shards", transform)
    remote = ImageShards(f"{bucket}/*.tar", transform, cache_dir=tmp_path / "cache")
    assert (remote.classes, remote.targets) == (["a", "b"], local.targets)
    batches = (list(dlrt.DataLoader(each, 4, seed=0, num_workers=2)) for each in (local, remote))
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_an_index_of_the_first_format_opens(bucket, tmp_path):
    put_notes(bucket)
    s3.put(f"{bucket}/dlrt-index", (ROOT / "tests/formats/index-1/dlrt-index").read_bytes())
    assert [number for number, _ in Shards(bucket, numbered, cache_dir=tmp_path)] == [*range(100)]


@pytest.mark.parametrize("is_open", [False, True], ids=["before", "during"])
@pytest.mark.parametrize("harm", ["missing", "short", "changed"])
def test_a_harmed_object_is_an_error_that_names_it(bucket, tmp_path, harm, is_open):
    put_notes(bucket)
    command("index", bucket)
    opened = Shards(bucket, cache_dir=tmp_path) if is_open else None
    place = s3.at(url := f"{bucket}/1.tar")
    content = s3.client().get_object(**place)["Body"].read()
    if harm == "missing":
        s3.client().delete_object(**place)
    else:
        s3.put(url, content[:5000] if harm == "short" else content.replace(b"note 7", b"mote 7"))
    with pytest.raises(RuntimeError, match=r"/1\.tar"):
        list(dlrt.DataLoader(opened or Shards(bucket, cache_dir=tmp_path), 10))


@pytest.mark.parametrize("order", [("cls", "jpg"), ("jpg", "cls")])
def test_a_new_label_in_a_shard_of_the_same_size_is_an_error(bucket, tmp_path, order):
    def put(label):
        files = dict(cls=label, jpg=encoded(picture()))
        s3.put(f"{bucket}/a.tar", tar_of({f"x.{kind}": files[kind] for kind in order}))

    put(b"1")
    np.save(embeddings := io.BytesIO(), np.zeros(3))
    s3.put(f"{bucket}/embeddings.npy", embeddings.getvalue())
    assert command("index", bucket)[0] == 0
    assert ImageShards(bucket, cache_dir=tmp_path)[0][1] == 1
    put(b"7")
    with pytest.raises(RuntimeError, match=r"a\.tar has changed"):
        ImageShards(bucket, cache_dir=tmp_path, on_error="skip")[0]


def test_a_cache_is_private_and_is_made_again_if_it_is_deleted(bucket, tmp_path):
    put_tokens(bucket, 1, 64)
    loader = stream(bucket, cache := tmp_path / "cache")
    shutil.rmtree(cache)
    assert len(list(loader)) == 8 and held(cache) >= 56 * LENGTH * 4
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_subclass_may_take_indices_of_any_kind(tmp_path):
    class Sized(Tokens):
        def __getitem__(self, place):
            return super().__getitem__(place[0])[0][: place[1]]

    (tmp_path / "a.bin").write_bytes(bytes(range(9)))
    loader = dlrt.DataLoader(Sized(tmp_path, 4, "uint8"), batch_sampler=[[(1, 2), (0, 2)]])
    assert [each.tolist() for each in loader] == [[[4, 5], [0, 1]]]


def test_mistakes_are_named(bucket, tmp_path):
    put_tokens(bucket, 1, 64)
    with pytest.raises(ValueError, match="needs at least"):
        stream(bucket, tmp_path, limit=5000)
    with pytest.raises(RuntimeError, match="nothing on S3 matches"):
        stream(f"{bucket}/*.npy", tmp_path)
    (tmp_path / "a.bin").write_bytes(bytes(4 * (64 * LENGTH + 1)))
    with pytest.raises(ValueError, match="make a Mixture"):
        stream([bucket, tmp_path / "a.bin"], tmp_path)
    next(iter(local := stream(tmp_path / "a.bin", tmp_path)))
    with pytest.raises(RuntimeError, match="to or from S3"):
        stream(bucket, tmp_path).load_state_dict(local.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_each_window_takes_from_all_over_the_dataset_and_each_sample_comes_once(
    bucket, tmp_path, seed
):
    count = random.Random(seed).randrange(1100, 1400)
    put_tokens(bucket, 1, count)
    tokens = Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path)
    loader = dlrt.DataLoader(tokens, 32, True, seed=seed)  # A window is 16 blocks of 2.
    epochs = [indices(loader), indices(loader)]
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted(itertools.chain(*batches)) == list(range(count))
        for batch in batches[:-1]:
            assert all(abs(sum(i * 4 // count == q for i in batch) - 8) <= 2 for q in range(4))


def test_a_small_dataset_comes_in_few_requests_and_only_from_its_position_on(
    bucket, link, tmp_path
):
    put_tokens(bucket)
    straight = stream(bucket, tmp_path / "a", limit=None)
    link.transfers.clear()
    first = iter(straight)
    together([first], 192)
    assert len(link.transfers) < 200  # Of 1,024 blocks.
    state, expected = straight.state_dict(), together([first])
    del straight, first
    before, resumed = link.received, stream(bucket, tmp_path / "b", limit=None)
    resumed.load_state_dict(state)
    assert together([resumed]) == expected
    assert link.received - before < 0.6 * BYTES


def test_samples_in_any_other_order_are_downloaded_once_if_the_cache_holds_them(
    bucket, link, tmp_path
):
    put_tokens(bucket, 1, 64)
    tokens = Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path)
    part = torch.utils.data.Subset(tokens, range(63, 3, -1))
    assert [x[0] for x, _ in part] == list(range(63, 3, -1))
    link.transfers.clear()
    seen = indices(torch.utils.data.DataLoader(part, 6, shuffle=True))
    assert sorted(itertools.chain(*seen)) == list(range(4, 64)) and len(link.transfers) <= 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plain_torch_loader_becomes_one_that_streams(bucket, tmp_path, ranks):
    put_tokens(bucket, 1, 64)
    tokens = Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path)
    for rank in range(ranks):
        sampler = torch.utils.data.DistributedSampler(tokens, ranks, rank) if ranks > 1 else None
        theirs = torch.utils.data.DataLoader(tokens, 4, sampler is None, sampler)
        own = dlrt.DataLoader(tokens, 4, True, seed=3, rank=rank, world_size=ranks)
        assert indices(dlrt.DataLoader.from_torch(theirs, seed=3)) == indices(own)


@pytest.mark.parametrize("drops", [(False, False), (True, False), (False, True), (True, True)])
def test_a_torch_loader_keeps_its_length_and_its_seed_as_a_stream(bucket, tmp_path, drops):
    put_tokens(bucket, 1, 15)
    tokens = Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path)
    for size, seed in [(4, 1), (7, 2)]:
        sampler = torch.utils.data.DistributedSampler(tokens, 2, 1, seed=seed, drop_last=drops[0])
        theirs = torch.utils.data.DataLoader(tokens, size, sampler=sampler, drop_last=drops[1])
        own = dlrt.DataLoader.from_torch(theirs)
        assert (len(list(own)), own.state_dict()["seed"]) == (len(theirs), seed)


def test_the_first_batch_of_workers_waits_for_no_block_and_connects_once(bucket, link, tmp_path):
    put_tokens(bucket, 1, 64)
    loader, heads = stream(bucket, tmp_path, num_workers=1, collate_fn=len), []
    link.script = heads.append
    assert next(iter(loader)) == 8
    assert sorted(head.split()[0] for head in heads) == ["GET"] * 8 + ["HEAD"]


def test_an_idle_loader_lets_go_of_the_files_in_its_cache(bucket, tmp_path):
    put_tokens(bucket, 1, 512)
    batches = iter(stream(bucket, tmp_path))
    assert len(together([batches], 2)) == 2
    eventually(lambda: str(tmp_path) not in Path("/proc/self/maps").read_text())


def test_other_shards_of_the_same_length_are_refused_inside_an_epoch(bucket, tmp_path):
    for folder in "ab":
        put_tokens(f"{bucket}/{folder}", 3, 16)
    next(iter(first := stream(f"{bucket}/a/00[01].bin", tmp_path)))
    stream(f"{bucket}/b/00[01].bin", tmp_path).load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="has other shards"):
        stream(f"{bucket}/a/00[12].bin", tmp_path).load_state_dict(first.state_dict())


def test_a_job_goes_on_when_its_folder_grows_and_is_indexed_again(bucket, tmp_path):
    put_notes(bucket)
    command("index", bucket)
    opened = Shards(bucket, numbered, cache_dir=tmp_path)
    s3.put(f"{bucket}/0-new.tar", tar_of({"x.txt": b"new"}))
    assert command("index", bucket)[0] == 0
    assert [number for number, _ in opened] == [*range(100)]


def test_the_index_of_a_read_only_folder_may_be_elsewhere(bucket, tmp_path):
    put_notes(folder := f"{bucket}/theirs")
    with pytest.raises(RuntimeError, match="there is no index at"):
        Shards(folder, index=(index := f"{bucket}/mine/notes.index"))
    assert command("index", folder, "--out", f"{folder}/0.tar")[0] != 0
    assert command("index", folder, "--out", index)[0] == 0
    assert s3.keys(folder) == ["0.tar", "1.tar"]
    shards = Shards(folder, numbered, cache_dir=tmp_path, index=index)
    assert [number for number, _ in shards] == [*range(100)]
    s3.client().delete_object(**s3.at(f"{folder}/1.tar"))
    with pytest.raises(RuntimeError, match=r"1\.tar is missing"):
        Shards(folder, index=index)


def test_tokens_of_a_new_type_in_a_file_of_the_same_size_are_an_error(bucket, tmp_path):
    def put(tokens):
        np.save(file := io.BytesIO(), tokens)
        s3.put(f"{bucket}/a.npy", file.getvalue())

    put(np.arange(80, dtype=np.uint16))
    command("index", bucket)
    assert Tokens(bucket, 4, cache_dir=tmp_path)[1][0].tolist() == [4, 5, 6, 7]
    put(np.arange(40, dtype=np.uint32))
    with pytest.raises(RuntimeError, match=r"a\.npy has changed"):
        list(dlrt.DataLoader(Tokens(bucket, 4, cache_dir=tmp_path), 2))


def test_a_mixture_needs_room_for_all_that_share_a_cache(bucket, tmp_path):
    put_tokens(bucket, 1, 64)
    a, b, c = (
        Tokens(bucket, LENGTH, "int32", cache_dir=tmp_path / name, cache_bytes=60_000)
        for name in "aac"
    )
    assert len(Mixture([a, c])) == len(Mixture([a, b], [1, 0])) == 128
    with pytest.raises(ValueError, match="need at least 98304 bytes"):
        Mixture([a, b])


@pytest.mark.slow
def test_a_model_learns_as_well_from_a_stream_sorted_by_class_as_from_a_full_shuffle(
    bucket, tmp_path
):
    """Each row is a label and 63 noisy features."""
    draws, labels = np.random.default_rng(0), np.arange(10).repeat(12_000)
    means = draws.normal(0, 9, (10, 63))

    def rows():
        features = (128 + means[labels] + draws.normal(0, 30, (len(labels), 63))).clip(0, 255)
        return np.column_stack([labels, features]).astype(np.uint8)

    def accuracy(place, shuffle=True):
        torch.manual_seed(0)
        model = torch.nn.Linear(63, 10)
        tokens = Tokens(place, 64, "uint8", cache_dir=tmp_path / "cache")
        loader = dlrt.DataLoader(tokens, 250, shuffle, seed=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (x, _) in enumerate(loader):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / len(loader))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model((x[:, 1:] - 128) / 30), x[:, 0]).backward()
            optimizer.step()
        guesses = model((held_out[:, 1:] - 128) / 30).argmax(1)
        return 100 * guesses.eq(held_out[:, 0]).double().mean().item()

    (tmp_path / "a.bin").write_bytes(content := rows().tobytes())
    s3.put(f"{bucket}/a.bin", content)
    held_out = torch.from_numpy(rows()).long()
    full = accuracy(tmp_path / "a.bin")
    assert accuracy(bucket) > full - 1 > accuracy(tmp_path / "a.bin", shuffle=False)
