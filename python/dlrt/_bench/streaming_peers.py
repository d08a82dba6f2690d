"""The same streams through webdataset and litdata."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from _dlrt_tools.s3.bucket import split_url
from dlrt._bench import datasets
from dlrt._bench.loader_clock import BATCH
from dlrt.data import ImageFolder


def _decoder() -> Any:
    """With torchvision's own decoder and v2, which are quicker than Pillow."""
    from torchvision.io import decode_image

    recipe = datasets.v2_recipe()

    def decode(sample: tuple[bytes, Any]) -> tuple[torch.Tensor, int]:
        file = torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8)
        return recipe(decode_image(file, mode="RGB")), int(sample[1])

    return decode


def webdataset_images(urls: list[str], workers: int) -> Iterable[Any]:
    """Through signed URLs, which its curl streams. A pipe from the AWS CLI would be slower."""
    import botocore.config
    import botocore.session
    import webdataset

    config = botocore.config.Config(signature_version="s3v4")
    client = botocore.session.get_session().create_client("s3", config=config)
    places = (dict(zip(("Bucket", "Key"), split_url(url), strict=True)) for url in urls)
    signed = [client.generate_presigned_url("get_object", each) for each in places]
    samples = webdataset.WebDataset(signed, shardshuffle=100, empty_check=False).shuffle(1000)
    decoded = samples.to_tuple("jpg;jpeg;png;webp;bmp", "cls").map(_decoder())
    return torch.utils.data.DataLoader(decoded, BATCH, num_workers=workers)


def _write_litdata(items: Iterable[Any], folder: Path, **options: Any) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), **options)
    for index, item in enumerate(items):
        cache[index] = item
    cache.done()
    cache.merge()


def write_litdata_images(images: Path, folder: Path, chunk_bytes: int) -> None:
    items = ((Path(path).read_bytes(), label) for path, label in ImageFolder(images).samples)
    _write_litdata(items, folder, chunk_bytes=chunk_bytes)


def write_litdata_tokens(tokens: np.ndarray, folder: Path, chunk_bytes: int) -> None:
    from litdata import TokensLoader

    documents = (each.ravel() for each in np.array_split(tokens, len(tokens) // BATCH))
    _write_litdata(documents, folder, chunk_bytes=chunk_bytes, item_loader=TokensLoader())


def _litdata(url: str, cache: Path, workers: int, **options: Any) -> Iterable[Any]:
    import litdata

    # Or else its quickest client refuses a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    samples = litdata.StreamingDataset(url, str(cache), shuffle=True, **options)
    loader: Iterable[Any] = litdata.StreamingDataLoader(
        samples, batch_size=BATCH, num_workers=workers
    )
    return loader


def litdata_images(url: str, workers: int, cache: Path) -> Iterable[Any]:
    return _litdata(url, cache, workers, transform=_decoder())


def litdata_tokens(url: str, length: int, workers: int, cache: Path) -> Iterable[Any]:
    from litdata import TokensLoader

    batches = _litdata(url, cache, workers, item_loader=TokensLoader(length + 1))
    return ((each[:, :-1].long(), each[:, 1:].long()) for each in batches)
