"""Measures preparing beside the bare tokenizer, streaming from a cold cache, and the shuffle's mixing."""

import itertools
import multiprocessing
import os
import random
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from duo_scale.config.source import Source
from duo_scale.data import cache
from duo_scale.data.encoding import ProcessPool
from duo_scale.data.order import RowOrder
from duo_scale.data.packing import SHARD_TOKENS
from duo_scale.data.prepare import Preparation, Text, prepare
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.sources import Corpus
from duo_scale.data.stream import RowStream
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.runtime.processes import available_cores
from duo_scale.runtime.progress import Progress
from duo_scale.storage.store import Store, open_store
from duo_scale.tools.bench.measure import Figures, isolated, peak_bytes

_LENGTH = 1024
# This is one GPU's share of the paper's batch on eight GPUs.
_WORKER_ROWS = 64
# This makes about 4 kB, like a document of OpenWebText.
_PARAGRAPHS_PER_DOCUMENT = 35
_BARE_BATCH_DOCUMENTS = 1000
_OPENWEBTEXT_ROWS = 8_800_000
_PAPER_BATCH = 512


def run(root: Store, tokenizer: Tokenizer, megabytes: int) -> Iterator[tuple[str, Figures]]:
    """Yields the figures for `megabytes` of text and for ten times that.

    The shards go to the root, and are removed afterwards.
    """
    yield "shuffle", measure_shuffle()
    folder = f"bench-{uuid.uuid4().hex[:8]}"
    try:
        with tempfile.TemporaryDirectory(prefix="duo-scale-bench-") as scratch:
            text = Path(scratch, "text.txt")
            for name, size in (("small", megabytes), ("large", 10 * megabytes)):
                _write_text(text, size * 10**6)
                url = root.url_of(f"{folder}/{name}")
                bare = isolated(_bare_tokenizer, text, tokenizer)["tokens_per_second"]
                ours = isolated(_prepare, text, tokenizer, url)
                share = ours["tokens_per_second"] / bare
                yield f"prepare_{name}", {**ours, "bare_tokens_per_second": bare, "share_of_bare": share}
                yield f"stream_{name}", isolated(_stream, url, f"{scratch}/cache-{name}")
    finally:
        root.delete(folder)


def _write_text(path: Path, size: int) -> None:
    paragraphs = [str(document.text) for document in Corpus([Source(url="builtin:python-docs")])]
    generator = random.Random(0)
    with open(path, "wb") as file:
        while file.tell() < size:
            file.write((" ".join(generator.choices(paragraphs, k=_PARAGRAPHS_PER_DOCUMENT)) + "\n").encode())


def _bare_tokenizer(text: Path, tokenizer: Tokenizer) -> Figures:
    """Times the library's fastest batch call on every core, without the reading of the file."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    tokens = 0
    seconds = 0.0
    with open(text, encoding="utf-8") as file:
        while batch := list(itertools.islice(file, _BARE_BATCH_DOCUMENTS)):
            started = time.perf_counter()
            encodings = backend.encode_batch_fast(batch, add_special_tokens=False)
            seconds += time.perf_counter() - started
            tokens += sum(map(len, encodings))
    return {"tokens_per_second": tokens / seconds}


def _prepare(text: Path, tokenizer: Tokenizer, url: str) -> Figures:
    """Times preparing from the file to the committed manifest, including the start of the workers."""
    plan = Preparation(Text([Source(url=str(text))]), _LENGTH, tokenizer.name, lambda _: tokenizer)
    store = open_store(url)
    store.check()
    worker_peaks = [0]

    def watch_workers(_: Progress) -> None:
        worker_peaks.extend(peak_bytes(worker.pid or 0) for worker in multiprocessing.active_children())

    started = time.perf_counter()
    tokens = prepare(plan, store, ProcessPool(available_cores()), watch_workers).rows * (_LENGTH - 2)
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / (time.perf_counter() - started),
        "peak_bytes": peak_bytes(),
        "worker_peak_bytes": max(worker_peaks),
    }


def _stream(url: str, cache_folder: str) -> Figures:
    """Times one epoch, including the checksums and the writes to the cache."""
    os.environ[cache.FOLDER_VARIABLE] = cache_folder
    data = Dataset.open(open_store(url), DataRef(url=url))
    started = time.perf_counter()
    with RowStream(data, _WORKER_ROWS, 0, range(_WORKER_ROWS), 0) as stream:
        tokens = sum(rows.size for rows in itertools.islice(stream, max(1, data.rows // _WORKER_ROWS)))
        seconds = time.perf_counter() - started
    return {"tokens": tokens, "tokens_per_second": tokens / seconds, "peak_bytes": peak_bytes()}


def measure_shuffle() -> Figures:
    """Compares our order with a perfect shuffle at OpenWebText's size. The order needs no data."""
    order = RowOrder(_OPENWEBTEXT_ROWS, _LENGTH, _PAPER_BATCH, 0)
    rows_per_shard = SHARD_TOKENS // _LENGTH
    steps = np.linspace(0, _OPENWEBTEXT_ROWS // _PAPER_BATCH - 1, 100).astype(int)
    ours = np.array([[order.row(int(step), slot) for slot in range(_PAPER_BATCH)] for step in steps])
    perfect = np.random.default_rng(0).choice(_OPENWEBTEXT_ROWS, ours.shape, replace=False)

    def shards_per_batch(rows: np.ndarray) -> float:
        return float(np.mean([len(np.unique(batch // rows_per_shard)) for batch in rows]))

    return {
        "shards_per_batch": shards_per_batch(ours),
        "shards_per_batch_if_perfect": shards_per_batch(perfect),
        "step_row_correlation": float(np.corrcoef(steps.repeat(_PAPER_BATCH), ours.ravel())[0, 1]),
    }
