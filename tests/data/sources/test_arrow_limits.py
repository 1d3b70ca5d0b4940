"""Arrow and Parquet files that are damaged, or that stand for far more than they hold."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from duo_scale.data.sources import arrow
from tests.data.sources.reading import corpus, refusal, texts, write

ROWS = [f"document {number:04}" for number in range(1000)]
MEBIBYTE = "a" * 2**20


def saved(table, new=pa.ipc.new_stream, batch_rows=100, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=batch_rows)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}]
)
def test_whole_arrow_data_is_read(tmp_path, new, options):
    text = pa.array(ROWS)
    columns = {"text": text, "coded": text.dictionary_encode(), "viewed": text.cast(pa.string_view())}
    table = pa.table(columns | {"listed": [[row] for row in ROWS], "nothing": pa.nulls(1000)})
    path = write(tmp_path / "a.arrow", saved(table, new, **options))
    for column in (*columns, "listed"):
        assert texts(path, column=column) == ROWS
    assert texts(write(tmp_path / "a.arrow.gz", gzip.compress(path.read_bytes()))) == ROWS
    assert texts(write(path, saved(table.slice(0, 0), new, **options))) == []


def test_a_stream_that_is_cut_zero_filled_or_doubled_is_refused(tmp_path):
    whole = saved(pa.table({"text": ROWS}))
    reader = pa.BufferReader(whole)
    # After the schema, and after each batch.
    ends = [reader.tell() for _ in pa.ipc.MessageReader.open_stream(reader)]
    assert len(ends) == 11
    cuts = [whole[:size] for size in (*ends, *range(0, len(whole), 1001), -1)]
    for broken in (*cuts, *(cut.ljust(len(whole), b"\0") for cut in cuts[:-1]), whole * 2):
        assert "damaged or cut short" in refusal(write(tmp_path / "a.arrow", broken), limit=1)


def test_zeros_inside_a_batch_are_refused(tmp_path):
    whole = saved(pa.table({"text": ROWS}))
    for start in range(0, len(whole), 4096):
        holed = whole[:start] + bytes(4096) + whole[start + 4096 :]
        assert "damaged or cut short" in refusal(write(tmp_path / "a.arrow", holed))
    holed = whole.replace("".join(ROWS[510:520]).encode(), bytes(130))
    assert "zeros stand where text should" in refusal(write(tmp_path / "a.arrow", holed))


def test_files_joined_with_cat_are_refused(tmp_path):
    halves = [pa.table({"text": ROWS[:500]}), pa.table({"text": ROWS[500:]})]
    joined = b"".join(saved(half, pa.ipc.new_file) for half in halves)
    assert "joined" in refusal(write(tmp_path / "a.feather", joined))
    with open(tmp_path / "a.parquet", "wb") as file:
        for half in halves:
            sink = pa.BufferOutputStream()
            pq.write_table(half, sink, compression="none")
            file.write(sink.getvalue())
    assert "joined" in refusal(tmp_path / "a.parquet")


def test_checking_a_file_does_not_count_as_reading_it(tmp_path):
    source = corpus(write(tmp_path / "a.arrow", saved(pa.table({"text": ROWS * 20}))))
    documents = iter(source)
    next(documents)
    assert source.fraction_read() < 0.1


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [MEBIBYTE])


BOMBS = {
    "long value": lambda: pa.repeat(MEBIBYTE * 70, 1),
    "many rows": lambda: pa.nulls(5_000_000),
    "long list": lambda: pa.ListArray.from_arrays([0, 70_000_000], pa.nulls(70_000_000)),
    "repeated value": lambda: repeated(2000),
    "repeated in a list": lambda: pa.ListArray.from_arrays([0, 2000], repeated(2000)),
    "repeated view": lambda: pa.chunked_array([pa.array([MEBIBYTE], pa.string_view())] * 70).combine_chunks(),
}


@pytest.mark.parametrize("kind", BOMBS)
@pytest.mark.parametrize("name", ["a.feather", "a.arrow", "a.parquet"])
def test_a_small_file_that_stands_for_too_much_is_refused_in_little_memory(tmp_path, monkeypatch, name, kind):
    table = pa.table({"text": BOMBS[kind]()})
    path = tmp_path / name
    if name == "a.parquet":
        pq.write_table(table, path, compression="zstd", store_schema=False, write_statistics=False)
    else:
        new = pa.ipc.new_file if name == "a.feather" else pa.ipc.new_stream
        write(path, saved(table, new, None, compression="zstd"))
    assert path.stat().st_size < 50_000
    del table
    held = [pa.total_allocated_bytes()]
    refuse_bomb = arrow.refuse_bomb

    def measuring(*arguments):
        held.append(pa.total_allocated_bytes())
        refuse_bomb(*arguments)

    monkeypatch.setattr(arrow, "refuse_bomb", measuring)
    assert "limit of 200 times its size" in refusal(path, limit=1)
    assert max(held) - held[0] < 16 * 2**20


def test_a_parquet_column_that_is_not_read_may_be_as_repetitive_as_it_likes(tmp_path):
    pq.write_table(pa.table({"text": ROWS, "licence": repeated(1000)}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == ROWS
