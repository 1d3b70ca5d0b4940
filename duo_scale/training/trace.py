"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

import contextlib
import logging
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from duo_scale.errors import StoreError
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)
T = TypeVar("T")

# The first steps of a launch compile and allocate.
SKIPPED_STEPS = 3


def traced(batches: Iterator[T], first_step: int, steps: int, store: Store) -> Generator[T, None, None]:
    """Yields the batches, and records the work on `steps` of them. Closing it saves a partial trace."""
    for _ in range(SKIPPED_STEPS):
        yield next(batches)
    with _recording(store, f"traces/{first_step + SKIPPED_STEPS + 1:09d}.json.gz"):
        for _ in range(steps):
            yield next(batches)
    yield from batches


@contextlib.contextmanager
def _recording(store: Store, name: str) -> Iterator[None]:
    profiler = torch.profiler.profile(record_shapes=True)
    try:
        with profiler:
            yield
    finally:
        try:
            with tempfile.TemporaryDirectory(prefix="duo-scale-trace-") as scratch:
                file = Path(scratch, "trace.json.gz")
                profiler.export_chrome_trace(str(file))
                store.write(name, file.read_bytes())
            log.info("Wrote the trace %s.", store.url_of(name))
        except (StoreError, OSError) as error:
            log.warning("The trace was not saved: %s.", error)
