import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duo_scale.data.cache import RowCache
from duo_scale.data.order import RowOrder
from duo_scale.data.packing import Packer
from duo_scale.data.shard_format import MANIFEST, Manifest
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.stream import RowStream
from duo_scale.data.tokenizer import train_bpe
from duo_scale.errors import DamagedError
from duo_scale.storage.store import open_store
from duo_scale.tools.bench import data_cases
from duo_scale.tools.bench.data_cases import measure_shuffle
from duo_scale.training.batches import Share
from tests.workbench import flip_a_byte

ROWS, LENGTH, BATCH = 3600, 34, 36


def numbered_data(url):
    """Each row holds its own number, in two digits of base 256."""
    store, tokenizer = open_store(url), train_bpe("bpe:257", ["text"])
    packer = Packer(store, "ab" * 32, tokenizer, LENGTH, shard_tokens=LENGTH * 333)
    packer.add(1, np.tile(np.stack(np.divmod(np.arange(ROWS), 256), 1), LENGTH // 2 - 1).ravel())
    manifest = Manifest(
        key="ab" * 32,
        sources=[],
        tokenizer=tokenizer.save(store, "tokenizer.json"),
        length=LENGTH,
        eos_between_documents=False,
        blank_documents=0,
        dropped_tokens=packer.finish(),
        **{
            name: getattr(packer, name)
            for name in ("fingerprint", "rows", "rows_per_shard", "documents", "shards")
        },
    )
    store.create(MANIFEST, manifest.encode())
    return sum(shard.size for shard in manifest.shards)


def streamed(url, steps, slots=range(BATCH), first_step=0):
    with RowStream(Dataset.open(open_store(url), DataRef(url=url)), BATCH, 0, slots, first_step) as stream:
        rows = np.array(list(itertools.islice(stream, steps))).reshape(steps, len(slots), LENGTH)
    return rows[..., 1] * 256 + rows[..., 2]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 400), st.sampled_from([3, 2**13, 2**20]), st.integers(1, 50), st.integers(0, 10**6))
def test_every_epoch_visits_each_row_once(rows, length, batch, epoch):
    order = RowOrder(rows, length, batch, seed=1)
    visited = [order.row(*divmod(draw, batch)) for draw in range(epoch * rows, (epoch + 1) * rows)]
    assert sorted(visited) == list(range(rows))


def test_the_order_never_changes():
    """A stored run resumes on it."""
    assert [RowOrder(8_800_000, 1024, 512, 7).row(900_000, slot) for slot in (0, 1, 511)] == [
        4497789,
        3440095,
        8076951,
    ]


def test_the_shuffle_mixes_like_a_perfect_one_and_differs_by_epoch_and_seed():
    figures = measure_shuffle()
    assert figures["shards_per_batch"] > 0.97 * figures["shards_per_batch_if_perfect"]
    assert abs(figures["step_row_correlation"]) < 0.02
    first, later, reseeded = (
        {RowOrder(51_200, 1024, 512, seed).row(step, slot) for slot in range(512)}
        for seed, step in ((0, 0), (0, 100), (1, 0))
    )
    assert len(first & later) < 20 and len(first & reseeded) < 20


@pytest.mark.parametrize("workers", [1, 5])
def test_workers_that_share_no_disk_fetch_the_data_about_once(bucket, relay, monkeypatch, tmp_path, workers):
    size, order, shares = numbered_data(bucket), RowOrder(ROWS, LENGTH, BATCH, 0), []
    monkeypatch.setattr("duo_scale.data.stream._STEPS_AHEAD", 0)
    for rank in range(workers):
        monkeypatch.setenv("DUO_SCALE_CACHE", str(tmp_path / f"cache-{rank}"))
        shares.append(streamed(bucket, ROWS // BATCH, Share.of(BATCH, rank, workers, 1).slots))
    assert np.hstack(shares).tolist() == [
        [order.row(step, slot) for slot in range(BATCH)] for step in range(100)
    ]
    assert size <= relay.shard_bytes() <= 1.1 * size


def test_a_late_resume_fetches_no_more_than_an_early_one(bucket, relay, monkeypatch):
    size, fetched = numbered_data(bucket), []
    monkeypatch.setenv("DUO_SCALE_CACHE_GB", "0")
    monkeypatch.setattr("duo_scale.data.stream._STEPS_AHEAD", 0)
    for step in (9, 900_000):
        relay.requests.clear()
        assert streamed(bucket, 1, first_step=step)[0, 5] == RowOrder(ROWS, LENGTH, BATCH, 0).row(step, 5)
        fetched.append(relay.shard_bytes())
    assert fetched[0] == fetched[1] <= size / 2


def test_a_warm_cache_needs_no_store_and_a_damaged_one_heals(bucket, relay, tmp_path):
    size = numbered_data(bucket)
    expected = streamed(bucket, 100)
    relay.requests.clear()
    assert np.array_equal(streamed(bucket, 100), expected) and relay.shard_bytes() == 0
    cache = open_store(str(tmp_path / "cache"))
    flip_a_byte(cache, next(name for name in cache.list("") if name.endswith(".rows")))
    assert np.array_equal(streamed(bucket, 100), expected) and 0 < relay.shard_bytes() < size / 20


@pytest.mark.parametrize("fault", ["flipped", "cut short", "swapped", "missing"])
def test_no_bad_row_is_ever_yielded(anywhere, fault):
    numbered_data(anywhere.root)
    store = open_store(anywhere.root)
    first, second = (shard.name for shard in Manifest.read(store, MANIFEST).shards[:2])
    if fault == "flipped":
        flip_a_byte(store, first)
    elif fault == "missing":
        store.delete(first)
    else:
        store.write(first, store.read(second) if fault == "swapped" else store.read(first)[:-1])
    with pytest.raises(DamagedError, match=first):
        streamed(anywhere.root, 100)


def fill_cache(folder, worker):
    cache, largest = RowCache(folder, 200_000), 0
    for number in range(150):
        cache.put(f"{worker}-{number}", bytes([worker]) * 8192)
        assert cache.get(f"{worker}-{number}") in (None, bytes([worker]) * 8192)
        largest = max(largest, len(list(folder.glob("*.rows"))) * 8192)
    return largest


def test_processes_share_one_bounded_cache(tmp_path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as workers:
        assert 150_000 < max(workers.map(fill_cache, [tmp_path] * 3, range(3))) <= 200_000


def test_a_cache_that_cannot_be_written_is_only_a_warning(bucket, monkeypatch, tmp_path, caplog):
    numbered_data(bucket)
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUO_SCALE_CACHE", str(tmp_path / "file/cache"))
    assert sorted(streamed(bucket, 100).ravel()) == list(range(ROWS)) and "Not caching rows" in caplog.text


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmark_runs_and_cleans_up(bench, bucket, monkeypatch):
    # A quarter of the text is still enough for the larger case to start its workers.
    write_text = data_cases._write_text
    monkeypatch.setattr(data_cases, "_write_text", lambda path, size: write_text(path, size // 4))
    tokenizer = bench.folder / "tokenizer.json"
    tokenizer.write_text(train_bpe("bpe:257", ["text"]).definition)
    cases = bench.json(
        "bench", "--case", "data", "--megabytes", 1, "--tokenizer", tokenizer, "--root", bucket
    )["cases"]
    assert cases["prepare_large"]["tokens"] == pytest.approx(10**7 / 4, rel=0.01)
    assert cases["stream_large"]["tokens"] == pytest.approx(cases["prepare_large"]["tokens"], abs=64 * 1024)
    assert open_store(bucket).list("") == []
