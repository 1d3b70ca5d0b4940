"""How many HTTP requests `status` and a resumed `train` make on a root of the real size."""

import contextlib
import io
import logging
import os
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from duo_scale.data import cache
from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Ending, Launch, LaunchRecord
from duo_scale.registry.records import Checkpoint, Dropped, Event, JournalEntry
from duo_scale.registry.run import Run
from duo_scale.storage.records import now
from duo_scale.storage.store import Store
from duo_scale.tools.bench.measure import Figures, isolated, peak_bytes

log = logging.getLogger(__name__)

Command = Callable[[list[str]], None]

RUNS = 55
_LAUNCHES = 300
# The paper's cadence logs ten rows between checkpoints.
ROWS_A_CHECKPOINT = 10
_RESUMED = "demo"
_SETTINGS = (
    "model={width: 16, blocks: 1, heads: 2}",
    "resources={workers: 1, compile: none, device: cpu}",
    "cadence={keep: 1, validate_every: 1000000}",
)
# This command is followed by the step to stop at.
TRAIN_UNTIL = ("train", _RESUMED, "--on", "local", *(f"--set={setting}" for setting in _SETTINGS), "--until")
# These requests grow with the model, the batch or the time taken. Each kind is known by a part of its URL.
_KINDS = {
    "checkpoint_files": "/checkpoints/0",
    "rows": ".bin",
    "tensorboard": "/tensorboard/",
    "launch_files": "/launches/2",
}


def run(root: Store, entries: int, command: Command) -> Iterator[tuple[str, Figures]]:
    """Yields each command's figures. The runs go to a folder in the root, and are removed afterwards."""
    if not root.url.startswith("s3://"):
        raise UserError("--case requests counts S3's requests, so it needs an s3:// --root")
    root.check(writable=True)
    store = root.child(f"bench-{uuid.uuid4().hex[:8]}")

    def count(*arguments: str) -> Figures:
        return isolated(count_requests, command, [*arguments, "--root", store.url])

    try:
        count(*TRAIN_UNTIL, "1")
        fill(Registry(store), _RESUMED, RUNS, entries, _LAUNCHES)
        yield "first_status", count("status")
        yield "status", count("status")
        yield "resume", count(*TRAIN_UNTIL, "2")
    finally:
        log.info("Removing %s.", store.url)
        folders = [f"{top}/{name}" for top in ("runs", "launches") for name in store.list(top)]
        with ThreadPoolExecutor(16) as removers:
            list(removers.map(store.delete, folders))
        store.delete("")


def fill(registry: Registry, name: str, runs: int, entries: int, launches: int) -> None:
    """Fills the root with copies of a trained run and of its launch, and writes no caches for them.

    The run's own journal grows to a tenth of `entries`, and the copies share the rest.
    """
    model = registry.get(name)
    launch = next(Launch.newest_first(registry.root))
    objects = dict(_entries(model, name, len(model.journal.entries), entries // 10))
    for number in range(1, runs):
        record = model.record.model_copy(update={"name": f"other-{number}"})
        objects[f"runs/{record.name}/run.json"] = record.encode()
        objects.update(_entries(model, record.name, 0, (entries - entries // 10) // (runs - 1)))
    for file in (LaunchRecord.NAME, Ending.NAME):
        content = launch.store.read(file)
        objects |= {f"launches/20000101-000000-{number:06x}/{file}": content for number in range(1, launches)}
    with ThreadPoolExecutor(16) as writers:
        list(writers.map(registry.root.write, objects, objects.values()))


def _entries(model: Run, name: str, first: int, end: int) -> Iterator[tuple[str, bytes]]:
    """Yields journal files of checkpoints that were saved and pruned, as nearly all of a long run's are."""
    saved = model.checkpoints[-1]
    for number in range(first, end):
        folder = f"checkpoints/gone-{(number - first) // 2}"
        event: Event = Dropped(folder=folder, reason="pruned")
        if (number - first) % 2 == 0 and number < end - 1:
            event = Checkpoint(
                **{**dict(saved), "folder": folder, "history": [saved.metrics] * ROWS_A_CHECKPOINT}
            )
        yield f"runs/{name}/journal/{number:08d}.json", JournalEntry(time=now(), event=event).encode()


def count_requests(command: Command, arguments: list[str]) -> Figures:
    """Runs a command with a cold row cache, and counts its S3 requests, retries and pages included."""
    from botocore.handlers import BUILTIN_HANDLERS

    urls: list[str] = []

    def note(request: Any, **_: Any) -> None:
        urls.append(unquote(request.url))

    # botocore calls this for every client that the process makes from now on.
    BUILTIN_HANDLERS.append(("before-send.s3", note))
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as cold, contextlib.redirect_stdout(io.StringIO()):
        os.environ[cache.FOLDER_VARIABLE] = cold
        command(arguments)
    seconds = time.perf_counter() - started
    kinds = Counter(kind for url in urls for kind, part in _KINDS.items() if part in url)
    return {"requests": len(urls), **kinds, "seconds": seconds, "peak_bytes": peak_bytes()}
