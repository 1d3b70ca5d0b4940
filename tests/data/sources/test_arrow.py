"""Parquet, read directly and through `datasets`."""

import gzip
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from duo_scale.errors import SourceMissingError
from tests.data.sources.reading import corpus, refusal, texts, write


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=300)
    return path


def test_parquet_columns(tmp_path):
    path = write_parquet(
        tmp_path / "a.parquet",
        Text=["a\r\n", None, "007"],
        parts=[["x", "y"], [], ["z"]],
        coded=pa.array(["p", "q", "p"]).dictionary_encode(),
        raw=[b"caf\xc3\xa9", b"b", b"\xff"],
        number=[1, 2, 3],
    )
    assert texts(path, expected_records=3) == ["a\r\n", "007"]
    assert texts(path, column=["parts", "coded"]) == ["x\ny p", "q", "z p"]
    assert "row 3: the value is binary data" in refusal(path, column="raw")
    assert "row 1: the value is 1 (int)" in refusal(path, column="number")
    assert "among 'Text', 'parts'" in refusal(path, column="body")


def test_parquet_packed_unnamed_or_cut(tmp_path):
    rows = [f"row {number}" for number in range(1000)]
    saved = write_parquet(tmp_path / "a.parquet", text=rows).read_bytes()
    assert texts(write(tmp_path / "a.parquet.gz", gzip.compress(saved))) == rows
    assert texts(write(tmp_path / "part-0", saved)) == rows
    assert "damaged or cut short" in refusal(write(tmp_path / "a.parquet", saved[:-10]))


def test_parquet_that_unpacks_to_too_much(tmp_path):
    pq.write_table(pa.table({"text": pa.nulls(70_000_000)}), tmp_path / "a.parquet")
    assert "limit of 200 times its size" in refusal(tmp_path / "a.parquet", limit=1)
    repeated = pa.DictionaryArray.from_arrays([0] * 1000, ["a" * 100_000])
    assert "limit of 200 times its size" in refusal(write_parquet(tmp_path / "a.parquet", text=repeated))


def test_parquet_with_invalid_utf8(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", text=pa.array([b"a", b"\xe9"]).view(pa.string()))
    assert "row 2: the text is not valid UTF-8" in refusal(path)


def test_a_hub_source_is_named_without_the_network():
    assert corpus("hub:org/name", split="test", revision="abc").signature() == [
        {"url": "hub:org/name", "split": "test", "revision": "abc"}
    ]
    for url in ("hub:wikitext", "hub:/no/such/folder"):
        with pytest.raises(SourceMissingError):
            corpus(url)


CARD = """---
configs:
- config_name: raw
  data_files:
  - {split: train, path: raw/train-*}
  - {split: test, path: raw/test-*}
- config_name: other
  data_files: other/*
- config_name: cut
  data_files: cut/*
---
"""
READ_EACH = """
import json, sys
from duo_scale.config.source import Source
from duo_scale.data.sources import Corpus
from duo_scale.errors import UserError

for options in json.loads(sys.argv[1]):
    try:
        print(json.dumps([document.text for document in Corpus([Source(**options)])]))
    except UserError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def test_hub_layout_through_datasets(tmp_path):
    folder = tmp_path / "set"
    write(folder / "README.md", CARD)
    write_parquet(folder / "raw/train-00000-of-00002.parquet", text=[" a \n", ""])
    write_parquet(folder / "raw/train-00001-of-00002.parquet", text=["b", "c"])
    write_parquet(folder / "raw/test-00000-of-00001.parquet", text=["d"])
    write_parquet(folder / "other/train.parquet", title=["e"], body=[["f", "g"]])
    for number, text in enumerate("hij"):
        write_parquet(folder / f"cut/train-{number}.parquet", text=[text] * 2)
    write(folder / "cut/train-3.parquet", "not parquet")
    cases = [
        ({"subset": "raw", "split": "train", "limit": 3, "expected_records": 100}, [" a \n", "b"]),
        (
            {"subset": "raw", "split": "train", "limit": 5, "expected_records": 100},
            "has 4 records, not the 100",
        ),
        ({"subset": "raw", "split": "train[-1:]", "limit": 1}, ["c"]),
        ({"subset": "other", "column": ["Title", "body"], "limit": 5}, ["e f\ng"]),
        ({"subset": "raw", "limit": 1}, "has the splits 'train', 'test'"),
        # With a limit it is streamed, so the broken last file is not reached.
        ({"subset": "cut", "limit": 1}, ["h"]),
        ({"subset": "cut", "limit": 7}, "cannot be streamed"),
        ({"subset": "cut"}, "cannot be loaded"),
        ({"subset": "raw", "split": "train", "expected_records": 4}, [" a \n", "b", "c"]),
        ({"subset": "raw", "split": "train[-1:]"}, ["c"]),
        ({"subset": "other", "column": ["Title", "body"]}, ["e f\ng"]),
        ({"subset": "raw"}, "has the splits 'train', 'test'"),
        ({"subset": "raw", "split": "dev"}, "--split"),
        ({"subset": "cooked"}, "--subset"),
        ({"subset": "other"}, "--column"),
        ({"url": "hub:org/name"}, "SourceMissingError"),
    ]
    sources = json.dumps([{"url": f"hub:{folder}"} | options for options, _ in cases])
    # `datasets` reads its settings on import, so it gets a process of its own.
    cache = str(tmp_path / "cache")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "HF_DATASETS_CACHE": cache}
    output = subprocess.check_output([sys.executable, "-c", READ_EACH, sources], env=os.environ | offline)
    for (_, expected), result in zip(cases, map(json.loads, output.splitlines()), strict=True):
        assert expected in result if isinstance(expected, str) else result == expected, result

    before = corpus(f"hub:{folder}").signature()
    write_parquet(folder / "raw/test-00000-of-00001.parquet", text=["changed"])
    assert corpus(f"hub:{folder}").signature() != before
