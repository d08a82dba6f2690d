"""`dlrt export --format huggingface`: a checkpoint as a folder for `from_pretrained`."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._load import load, load_encoded, location
from dlrt._retention import Best
from dlrt._state import tree
from dlrt._storage.views import Result, size

ENTRY = "huggingface"
SHARD_BYTES = 1 << 30
"""One shard is in memory at a time."""
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "adapter_config.json")


def export_huggingface(place: str, out: str, step: int | Best | None, force: bool) -> Result:
    place, out = location(place), location(out).rstrip("/")
    is_remote = "://" in out
    if not force and _is_taken(out):
        raise ValueError(f"{out} is not empty. To replace the model in it, pass --force.")
    name, saved_step, described = _description(place, step)
    checkpoint = place if _is_checkpoint(place, name) else f"{place.rstrip('/')}/{name}"

    if not is_remote:
        Path(out).mkdir(parents=True, exist_ok=True)
    total = 0
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=None if is_remote else out) as work:
        for file in _written(checkpoint, described, Path(work)):
            total += file.stat().st_size
            if is_remote:
                _C.upload_file(file, f"{out}/{file.parent.relative_to(work)}".removesuffix("/."))
                file.unlink()
        if not is_remote:
            _move_into(Path(work), Path(out))
    what = "adapter" if described["stem"] == "adapter_model" else "model"
    facts = {"checkpoint": name, "step": saved_step, "names": ["model"], "out": out, "bytes": total}
    return Result(facts, f"Wrote the {what} from {name} to {out} ({size(total)}).")


def _is_taken(out: str) -> bool:
    if "://" in out:
        return any(_C.has_object(out, name) for name in _CONFIGS)
    return Path(out).exists() and any(Path(out).iterdir())


def _is_checkpoint(place: str, name: str) -> bool:
    return Path(place).name == name or Path(place, "manifest.json").exists()


def _description(place: str, step: int | Best | None) -> tuple[str, int, Any]:
    try:
        loaded = load_encoded(place, step, [ENTRY])
    except CheckpointError as error:
        if f'has no "{ENTRY}"' not in str(error):
            raise
        raise CheckpointError(
            f"{place} has no Hugging Face configuration. SpotCallback saves it for a Trainer's "
            f"model. In a loop of your own, put {ENTRY}=dlrt.transformers.ModelFiles(model, "
            "tokenizer) in the state. For the weights alone, export a .safetensors file."
        ) from None
    described = tree.decode(loaded["state"])[ENTRY]
    if computed := [name for name, (key, _) in described["tensors"].items() if key is None]:
        raise CheckpointError(
            f"the library computes {computed[0]} when it saves this model, so no checkpoint has "
            "it. Restore the model in Python, and call its save_pretrained()."
        )
    for name in described["files"]:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{place} names a file outside the model's folder: {name}")
    return loaded["name"], loaded["step"], described


def _shards(tensors: dict[str, Any], most_bytes: float) -> list[dict[str, str]]:
    """Each is a dict from the names to write to those in the checkpoint."""
    shards, used = [dict[str, str]()], 0
    for name, (key, count) in tensors.items():
        if used and used + count > most_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = key
        used += count
    return shards


def _written(checkpoint: str, described: Any, folder: Path) -> Iterator[Path]:
    """The configuration comes last, since a folder counts as a model once that is there."""
    stem, tensors = described["stem"], described["tensors"]
    # PEFT reads only one file.
    shards = _shards(tensors, SHARD_BYTES if stem == "model" else float("inf"))
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = folder / f"{stem}{part}.safetensors"
        weights = load(checkpoint, only=[f"model/{key}" for key in shard.values()])["model"]
        _C.write_safetensors(file, [(name, weights[key]) for name, key in shard.items()])
        del weights
        places |= dict.fromkeys(shard, file.name)
        yield file
    files = {name: data.numpy().tobytes() for name, data in described["files"].items()}
    if len(shards) > 1:
        sizes = {"total_size": sum(count for _, count in tensors.values())}
        index = json.dumps({"metadata": sizes, "weight_map": places}, indent=2)
        files[f"{stem}.safetensors.index.json"] = index.encode()
    for name in sorted(files, key=_CONFIGS.__contains__):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as stream:
            stream.write(files[name])
            stream.flush()
            os.fsync(stream.fileno())
        yield folder / name


def _move_into(work: Path, out: Path) -> None:
    """An earlier model's files go first, or `from_pretrained` might prefer them."""
    for path in sorted(out.iterdir(), key=lambda path: path.name not in _CONFIGS):
        if path.name in _CONFIGS or _WEIGHTS.fullmatch(path.name):
            path.unlink()
    files = (path for path in work.rglob("*") if path.is_file())
    for file in sorted(files, key=lambda path: path.name in _CONFIGS):
        target = out / file.relative_to(work)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
