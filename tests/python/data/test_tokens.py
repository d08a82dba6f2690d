import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrt
from dlrt.data import Tokens

TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64"]


def windows(source):
    return [
        (x, y)
        for xs, ys in dlrt.DataLoader(source, 3)
        for x, y in zip(xs.tolist(), ys.tolist(), strict=True)
    ]


@given(
    sizes=st.lists(st.integers(0, 40), max_size=3),
    length=st.integers(1, 19),
    dtype=st.sampled_from(TYPES),
    npy=st.booleans(),
)
def test_windows_lie_end_to_end_within_each_file(sizes, length, dtype, npy):
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    arrays = [
        generator.integers(limits.min, min(limits.max, 2**62), n, dtype) for n in [*sizes, 20]
    ]
    expected = [
        (array[at : at + length].tolist(), array[at + 1 : at + length + 1].tolist())
        for array in arrays
        for at in range(0, len(array) - length, length)
    ]
    with tempfile.TemporaryDirectory() as folder:
        for number, array in enumerate(arrays):
            np.save(f"{folder}/{number}", array) if npy else array.tofile(f"{folder}/{number}.bin")
        assert windows(Tokens(Path(folder) / "*", length, None if npy else dtype)) == expected


def test_files_as_people_have_them(tmp_path):
    tokens = np.arange(6, dtype=np.uint16)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, tokens.reshape(2, 3), version=(2, 0))
    (tmp_path / "b.bin").write_bytes(struct.pack("<3i1012x", 20240520, 1, 6) + tokens.tobytes())
    tokens.tofile(tmp_path / "c [1].bin")
    for name, dtype in [("a.npy", None), ("b.bin", np.uint16), ("c [1].bin", torch.uint16)]:
        source = pickle.loads(pickle.dumps(Tokens(tmp_path / name, 5, dtype)))
        assert windows(source) == [([0, 1, 2, 3, 4], [1, 2, 3, 4, 5])]
        assert [tensor.tolist() for tensor in source[-1]] == list(windows(source)[0])
    assert len(Tokens(tmp_path, 5, "uint16")) == len(list(Tokens(tmp_path / "{a,b,a}.*", 5))) == 3


def test_bad_files_are_named_with_the_fix(tmp_path):
    np.save(tmp_path / "floats", np.ones(9))
    np.save(tmp_path / "big", np.ones(9, ">u2"))
    np.save(tmp_path / "fortran", np.ones((3, 3), np.int32, "F"))
    np.save(tmp_path / "good", np.ones(9, np.int32))
    np.savez(tmp_path / "zipped", np.ones(9, np.int32))
    (tmp_path / "odd.bin").write_bytes(bytes(9))
    for name, dtype, message in [
        ("floats.npy", None, "dtype is <f8.*astype"),
        ("big.npy", None, "little-endian"),
        ("fortran.npy", None, "Fortran order"),
        ("good.npy", "uint16", "holds int32, but dtype=uint16"),
        ("zipped.npz", "uint8", "zip file"),
        ("odd.bin", None, "Pass the dtype"),
        ("odd.bin", "uint16", "9 bytes are not a whole number of uint16"),
    ]:
        with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
            Tokens(tmp_path / name, 2, dtype)
    with pytest.raises(ValueError, match="more than 9 tokens"):
        Tokens(tmp_path / "good.npy", 9)
    with pytest.raises(FileNotFoundError, match=r"missing\.bin"):
        Tokens(tmp_path / "missing.bin", 2, "uint8")

    whole = (tmp_path / "good.npy").read_bytes()
    for size in range(1, len(whole)):
        (tmp_path / "cut.npy").write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=r"cut\.npy"):
            Tokens(tmp_path / "cut.npy", 2)
