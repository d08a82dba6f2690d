"""`dlrt pack` of text, and the documents in a sample of tokens."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

import dlrt
from dlrt.data import Tokens
from helpers import command

WORDS = {"<end>": 0, "?": 1, "a": 2, "b": 3, "é": 70_000}
TEXTS = ["a b\u2028é", "", "b <end> b"]
TOKENS = [2, 3, 70_000, 0, 3, 1, 1, 1, 3, 0]
LINES = "\r\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS) + "\n\n"


@pytest.fixture
def pack(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "in").mkdir()
    return lambda *more: command(
        "pack", tmp_path / "in", tmp_path / "out", "--tokenizer", tmp_path / "tokenizer", *more
    )


@pytest.mark.parametrize("kind", ["utf-8-sig", "utf-16", "gzip", "parquet", "text"])
def test_documents_become_tokens_with_an_end_each(tmp_path, pack, kind):
    folder = tmp_path / "in"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": [*TEXTS, None]}), folder / "a.parquet")
    elif kind == "gzip":
        (folder / "a.json.gz").write_bytes(gzip.compress(LINES.encode()))
    elif kind == "text":
        (tmp_path / "linked").mkdir()
        for link, target in [(folder / "b", "../linked"), (tmp_path / "linked/loop", folder)]:
            link.symlink_to(target)
        folder /= "b"
        for number, text in enumerate(TEXTS):
            (folder / f"{number}.txt").write_text(text, "utf-8")
    else:
        (folder / "a.jsonl").write_bytes(LINES.encode(kind))
    status, said, _ = pack()
    assert status == 0 and "10 tokens of 2 document(s)" in said and "end_token=0" in said
    inputs, targets = Tokens(tmp_path / "out", 9)[0]
    assert [inputs[0], *targets] == TOKENS


@pytest.mark.parametrize(
    ("content", "named"),
    [(b'{"body": "a"}', "It has body"), (b'{"text": "a"}\n{', "line 2"), (b"\xe9a", "iconv")],
)
def test_a_bad_file_is_named_and_leaves_no_shard(tmp_path, pack, content, named):
    (tmp_path / "in/a.jsonl").write_bytes(content)
    status, _, said = pack()
    assert status != 0 and "a.jsonl" in said and named in said
    assert not list((tmp_path / "out").iterdir())


def test_data_that_cannot_be_read_is_not_left_out(tmp_path, pack):
    for name in ("a.txt", "b.jsonl.zst"):
        (tmp_path / "in" / name).write_text("a")
    status, _, said = pack()
    assert status != 0 and "b.jsonl.zst" in said


def test_positions_and_documents_start_again_after_each_end(tmp_path):
    np.save(tmp_path / "a.npy", np.array([5, 5, 9, 9, 5, 5, 5, 9, 5, 5, 5], "uint16"))
    _, _, positions, documents = dlrt.DataLoader(Tokens(tmp_path, 5, end_token=9), 2).peek()
    assert positions.tolist() == [[0, 1, 2, 0, 0], [0, 1, 2, 0, 1]]
    assert documents.tolist() == [[0, 0, 0, 1, 2], [0, 0, 0, 1, 1]]
    with pytest.raises(ValueError, match="end_token"):
        Tokens(tmp_path, 5, end_token=2**16)
