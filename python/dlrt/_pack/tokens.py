"""Documents, as NumPy files of tokens."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dlrt._pack.documents import documents_in, kind_of

_CHARACTERS_A_BATCH = 4 << 20
_OTHER_DATA = (".zst", ".zstd", ".lz4", ".zip", ".arrow", ".csv", ".tsv")


def pack_tokens(
    source: Path, into: Path, shard_bytes: int, tokenizer_name: str, column: str
) -> tuple[str, int]:
    """Also returns the token that ends each document."""
    files, tokenizer = _files_of(source), _tokenizer(tokenizer_name)
    ends = (tokenizer.eos_token_id, tokenizer.sep_token_id)
    if (end := next((each for each in ends if each is not None), None)) is None:
        raise ValueError(
            f"{tokenizer_name} has no token to end a document with. Give it an eos_token."
        )
    dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4")
    counts = dict(documents=0, empty=0, tokens=0)

    def encoded() -> Iterator[np.ndarray]:
        for batch in _batches(_with_progress(files, column)):
            # A document that quotes the end token does not end there.
            texts = [_well_formed(text) for text in batch if text]
            options = dict(split_special_tokens=True, return_attention_mask=False, verbose=False)
            rows = tokenizer(texts, **options)["input_ids"] if texts else []
            ended = (row if row[-1:] == [end] else [*row, end] for row in rows)
            tokens = np.fromiter(itertools.chain.from_iterable(ended), dtype)
            counts["documents"] += len(texts)
            counts["empty"] += len(batch) - len(texts)
            counts["tokens"] += len(tokens)
            yield tokens

    shards = _write_shards(encoded(), into, shard_bytes // dtype.itemsize, dtype)
    if shards == 0:
        raise ValueError(f"{source} holds no text.")
    empty = f", leaving out {counts['empty']} empty one(s)" * bool(counts["empty"])
    what = f"{counts['tokens']} tokens of {counts['documents']} document(s)"
    return f"{what} into {shards} shard(s){empty}", end


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """It follows links unless they form a loop, and passes over what is hidden."""
    above = (*above, folder.resolve())
    for each in (each for each in folder.iterdir() if not each.name.startswith(".")):
        if not each.is_dir():
            yield each
        elif each.resolve() not in above:
            yield from _files_under(each, above)


def _files_of(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    files = sorted(_files_under(source))
    wanted = [each for each in files if kind_of(each)]
    # A dataset's folder has a README and a description beside its data.
    if any(
        kind_of(each) in (".jsonl", ".ndjson", ".parquet") or each.name.endswith(".json.gz")
        for each in wanted
    ):
        wanted = [each for each in wanted if each.suffix.lower() not in (".md", ".json")]
    if not wanted:
        raise ValueError(f"{source} has no .txt, .jsonl or .parquet file.")
    others = sorted(set(files) - set(wanted))
    if data := next((each for each in others if each.suffix.lower() in _OTHER_DATA), None):
        raise ValueError(f"cannot read {data}. Make it plain or gzipped JSONL, or move it away.")
    if others:
        kinds = ", ".join(sorted({each.suffix or each.name for each in others}))
        warnings.warn(
            f"{len(others)} file(s) are not documents, and are left out: {kinds}.", stacklevel=1
        )
    return wanted


def _tokenizer(name: str) -> Any:
    try:
        from transformers.models.auto.tokenization_auto import AutoTokenizer
    except ImportError:
        raise ValueError("--tokenizer needs transformers. Run: pip install transformers") from None
    return AutoTokenizer.from_pretrained(name)


def _well_formed(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _with_progress(files: list[Path], column: str) -> Iterator[str]:
    sizes = [each.stat().st_size for each in files]
    with tqdm(total=sum(sizes), unit="B", unit_scale=True, disable=None) as bar:
        before = 0

        def show(done: int) -> None:
            bar.update(before + done - bar.n)

        for file, size in zip(files, sizes, strict=True):
            yield from documents_in(file, column, show)
            before += size


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 1) >= _CHARACTERS_A_BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _write_shards(arrays: Iterator[np.ndarray], folder: Path, most: int, dtype: np.dtype) -> int:
    """Returns how many."""
    arrays = (each for each in arrays if len(each))
    rest, shards = next(arrays, None), 0
    while rest is not None:
        with (folder / f"shard-{shards:06}.npy").open("wb") as file:
            # NumPy pads a header so that it can be rewritten in place.
            header = dict(descr=dtype.str, fortran_order=False, shape=(most,))
            np.lib.format.write_array_header_1_0(file, header)
            count = 0
            while rest is not None and count < most:
                taken, rest = rest[: most - count], rest[most - count :]
                file.write(taken.tobytes())
                count += len(taken)
                rest = rest if len(rest) else next(arrays, None)
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | dict(shape=(count,)))
        shards += 1
    return shards
