import gzip

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.feather
import pytest

from tests.data.preparing import prepared, refusal, write_records
from tests.data.sources.test_id_files import write_megatron
from tests.workbench import sentences, settings

EOS = 256
TEXTS = sentences(200)
IDS = [list(text.encode()) for text in TEXTS]
FLAT = np.array([token for ids in IDS for token in (*ids, EOS)])


def test_token_ids_give_the_rows_of_their_text_however_they_are_saved(bench):
    folder, table = bench.folder, pd.DataFrame({"input_ids": IDS, "label": 1})
    padded = np.array([[EOS, *ids, *[EOS] * (200 - len(ids))] for ids in IDS])
    table.to_parquet(folder / "a.parquet")
    table.to_csv(folder / "a.csv")
    write_records(folder / "a.jsonl", [{"input_ids": each} for each in padded.tolist()])
    arrays = {
        "flat": FLAT.astype(">i4"),
        "one": FLAT[None],
        "rows": padded,
        "columns": np.asfortranarray(padded),
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    (folder / "shards").mkdir()
    for number, part in enumerate(np.array_split(FLAT.astype("<u2"), 3)):
        part.tofile(folder / "shards" / f"{number}.bin")
    (folder / "a.bin.gz").write_bytes(gzip.compress(FLAT[:-1].astype("<u2").tobytes()))
    FLAT.astype("<u4").tofile(folder / "wide.bin")
    header = np.array([20240520, 1, len(FLAT), *[0] * 253], "<i4")
    (folder / "llm.bin").write_bytes(header.tobytes() + np.roll(FLAT, 1).astype("<u2").tobytes())
    sources = [
        *([folder / name, "--column", "input_ids"] for name in ("a.parquet", "a.csv", "a.jsonl")),
        *([folder / name] for name in (*(f"{each}.npy" for each in arrays), "shards", "a.bin.gz", "llm.bin")),
        [folder / "wide.bin", "--dtype", "uint32"],
        [write_megatron(folder / "indexed", "<i4", [[ids[:3], ids[3:]] for ids in IDS])],
    ]
    expected = prepared(bench, bench.text)
    for source in sources:
        found = prepared(bench, *source)
        assert (found.fingerprint, found.manifest.documents) == (expected.fingerprint, 200), source


def test_a_flat_file_is_held_out_as_its_text_is(bench):
    FLAT.astype("<u2").tofile(bench.folder / "a.bin")
    chosen = settings(data__tokenizer="bytes", train__steps=2)
    of_ids = bench.train(*chosen, "--data", bench.folder / "a.bin")
    assert of_ids["weights_sha256"] == bench.train(*chosen)["weights_sha256"]


def test_bad_ids_are_refused_with_their_place(bench):
    folder = bench.folder
    np.array([5] * 300_000 + [257], "<u2").tofile(folder / "far.bin")
    assert "far.bin, token 300001: the id 257 is outside" in refusal(bench, folder / "far.bin")
    labels = write_records(folder / "a.jsonl", [{"ids": [1, 2]}, {"ids": [1, -100]}])
    assert "a.jsonl, line 2, token 2: the id -100" in refusal(bench, labels, "--column", "ids")
    FLAT.astype("<u4").tofile(folder / "wide.bin")
    assert "--dtype uint32" in refusal(bench, folder / "wide.bin")
    np.save(folder / "ragged.npy", np.array(IDS, object))
    assert "whole numbers" in refusal(bench, folder / "ragged.npy")
    np.save(folder / "cut.npy", FLAT)
    assert "name the tokenizer that made them" in refusal(bench, folder / "cut.npy", tokenizer="bpe:300")
    (folder / "cut.npy").write_bytes((folder / "cut.npy").read_bytes()[:-8])
    assert "truncated" in refusal(bench, folder / "cut.npy")
    pd.DataFrame({"input_ids": [np.arange(2000)]}).to_csv(folder / "dots.csv")
    assert "not a whole list" in refusal(bench, folder / "dots.csv", "--column", "input_ids")


@pytest.fixture
def expected(bench):
    return prepared(bench, bench.text).fingerprint


def test_arrow_files_give_the_rows_of_their_text(bench, expected):
    table = pyarrow.table({"text": TEXTS})
    pyarrow.feather.write_feather(table, bench.folder / "a.feather", chunksize=70)
    with pyarrow.ipc.new_stream(bench.folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("a.feather", "a.arrow"):
        path = bench.folder / name
        assert prepared(bench, path).fingerprint == expected
        path.write_bytes(path.read_bytes()[:-100])
        assert "damaged or cut short" in refusal(bench, path)


def test_a_saved_data_set_is_read_without_its_caches_and_older_shards(bench, expected):
    one, both, data = bench.folder / "one", bench.folder / "both", datasets.Dataset.from_dict({"text": TEXTS})
    data.select(range(9)).save_to_disk(one)
    data.save_to_disk(one, num_shards=3)
    datasets.load_from_disk(one).map(lambda row: {"text": "other"})
    datasets.DatasetDict(train=data, test=data.select(range(9))).save_to_disk(both)
    for source in ([one], [f"hub:{one}"], [both, "--split", "train"], [both / "train"]):
        assert prepared(bench, *source).fingerprint == expected
    assert "both a saved data set" in refusal(bench, bench.folder)
    assert "corpus.txt is neither" in refusal(bench, bench.text, "--split", "test")
    assert "has the splits 'test', 'train'" in refusal(bench, both)
    (one / "data-00001-of-00003.arrow").unlink()
    assert "data-00001-of-00003.arrow" in refusal(bench, one)
