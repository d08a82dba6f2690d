"""The tools that `dlrt bench mirror` compares dlrt with. Each saves to a place, and restores."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from dlrt._bench.measure import make_durable


@dataclass(frozen=True)
class Peer:
    save: Callable[[str], object]
    restore: Callable[[str], object]


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _s5cmd(checkpoint: Path, empty: Path) -> Peer:
    words = [
        "s5cmd",
        "--log=error",
        *([f"--endpoint-url={_endpoint()}"] if _endpoint() else []),
        "cp",
    ]
    return Peer(
        lambda place: subprocess.run([*words, f"{checkpoint}/", f"{place}/"], check=True),
        lambda place: subprocess.run([*words, f"{place}/*", f"{empty}/"], check=True),
    )


def _connector(weights: dict[str, torch.Tensor]) -> Peer:
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
    config = S3ClientConfig(force_path_style=_endpoint() is not None)
    connector = S3Checkpoint(region, endpoint=_endpoint(), s3client_config=config)

    def save(place: str) -> None:
        with connector.writer(f"{place}/a.pt") as writer:
            torch.save(weights, writer)

    def restore(place: str) -> None:
        with connector.reader(f"{place}/a.pt") as reader:
            for name, tensor in torch.load(reader).items():
                weights[name].copy_(tensor)

    return Peer(save, restore)


def _copy(source: str | Path, target: str | Path) -> None:
    subprocess.run(["cp", "-r", "--", source, target], check=True)


def peers(
    to: str, weights: dict[str, torch.Tensor], checkpoint: Path, empty: Path
) -> dict[str, Peer]:
    """Those that are installed. `checkpoint` holds the weights, and downloads go to `empty`."""
    if not to.startswith("s3://"):

        def save(place: str) -> None:
            _copy(checkpoint, place)
            make_durable(Path(place))

        return {"cp": Peer(save, lambda place: _copy(place, empty))}
    found = {}
    if shutil.which("s5cmd"):
        found["s5cmd"] = _s5cmd(checkpoint, empty)
    if importlib.util.find_spec("s3torchconnector"):
        found["S3Checkpoint"] = _connector(weights)
    return found
