"""Data for the examples: the real set if $DLRT_TEST_DATA has it, or else a seeded one like it.

A made-up set has the real one's format, and must be learned to pass the same thresholds. Each
function takes a folder to make it in, and returns the path to give the example.
"""

import gzip
import random
import string
import struct

import numpy as np
from PIL import Image

from loading import find_shared_data
from pictures import encoded, write


def mnist(scratch):
    return find_shared_data("mnist") or write(scratch / "mnist", made_up_digits())


def flowers(scratch):
    return find_shared_data("flowers") or write(scratch / "flowers", made_up_photos())


def text(scratch):
    real = find_shared_data("tinyshakespeare/input.txt")
    return real or write(scratch, {"input.txt": made_up_text()}) / "input.txt"


def idx(values):
    header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
    return gzip.compress(header + values.astype(np.uint8).tobytes(), compresslevel=1, mtime=0)


def made_up_digits():
    """Ten patterns, shifted and noisy. As many as in MNIST's t10k, so a run has as many steps."""
    generator, count = np.random.default_rng(0), 10_000
    patterns = generator.integers(2, size=(10, 8, 8)).repeat(4, axis=1).repeat(4, axis=2)
    labels, shifts = generator.integers(10, size=count), generator.integers(5, size=(count, 2))
    images = generator.integers(128, size=(count, 28, 28))
    for image, label, (top, left) in zip(images, labels, shifts, strict=True):
        image += 128 * patterns[label, top : top + 28, left : left + 28]
    # Wrong labels hold the accuracy to 98%, about MNIST's, and keep the gradients from vanishing.
    labels[::50] = (labels[::50] + 1) % 10
    return {"t10k-images-idx3-ubyte.gz": idx(images), "t10k-labels-idx1-ubyte.gz": idx(labels)}


def made_up_photos():
    """Five classes of stripes in many sizes. Crops and flips keep the hue that tells them apart."""
    generator, files = np.random.default_rng(0), {}
    for index in range(250):
        label = index % 5
        shape = generator.integers(160, 320, size=2)
        across = np.tensordot(generator.uniform(-0.3, 0.3, 2), np.indices(shape), 1)
        hue = 50 * label + generator.integers(30, size=shape)
        saturation = np.full(shape, generator.integers(128, 256))
        pixels = np.stack([hue, saturation, 170 + 80 * np.sin(across)], axis=2).astype(np.uint8)
        image = Image.frombytes("HSV", (shape[1], shape[0]), pixels.tobytes())
        files[f"class-{label}/{index}.jpg"] = encoded(image.convert("RGB"))
    return files


def made_up_text():
    """Lines from a vocabulary of 100 words. Letters' frequencies alone give a loss of over 3.3."""
    generator = random.Random(0)
    words = [
        "".join(generator.choices(string.ascii_letters, k=generator.randint(2, 7)))
        for _ in range(100)
    ]
    return "".join(" ".join(generator.choices(words, k=8)) + "\n" for _ in range(5000)).encode()
