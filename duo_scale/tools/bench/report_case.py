"""The time and memory that `report` takes on a root of the real size."""

import contextlib
import io
import random
import tempfile
import time
from collections.abc import Iterator

from duo_scale.registry.catalog import Registry
from duo_scale.registry.records import Checkpoint, Dropped, Event, JournalEntry
from duo_scale.storage.records import now
from duo_scale.storage.store import open_store
from duo_scale.tools.bench.measure import Figures, isolated, peak_bytes
from duo_scale.tools.bench.request_case import ROWS_A_CHECKPOINT, RUNS, TRAIN_UNTIL, Command

_SEEDS = 5


def run(entries: int, command: Command) -> Figures:
    """Times `report` on runs whose journals have `entries` entries in all.

    Every run is a model with figures of its own, which is slower than as many rounds or trials.
    """
    with tempfile.TemporaryDirectory() as root:
        isolated(_timed, command, [*TRAIN_UNTIL, "1", "--root", root])
        registry = Registry(open_store(root))
        (model,) = registry.runs()
        # A checkpoint takes one entry when it is saved, and another when it is pruned.
        checkpoints = entries // (RUNS - 1) // 2
        for number in range(RUNS - 1):
            train = model.record.recipe.train.model_copy(update={"lr": (1 + number // _SEEDS) / 1000})
            recipe = model.record.recipe.model_copy(update={"seed": number % _SEEDS, "train": train})
            record = model.record.model_copy(update={"name": f"other-{number}", "recipe": recipe})
            store = registry.create(record).store
            for place, event in enumerate(_events(model.checkpoints[-1], checkpoints)):
                store.write(f"journal/{place:08d}.json", JournalEntry(time=now(), event=event).encode())
        # This writes the caches that training would have.
        isolated(_timed, command, ["status", "--root", root])
        return isolated(_timed, command, ["report", "--root", root])


def _events(saved: Checkpoint, count: int) -> Iterator[Event]:
    """Yields checkpoints, each pruned after the next. As in the paper's run, every tenth has a validation."""
    generator = random.Random(0)
    logged = {key: value for key, value in saved.metrics.items() if "validation" not in key}
    for number in range(1, count + 1):
        steps = range((number - 1) * ROWS_A_CHECKPOINT + 1, number * ROWS_A_CHECKPOINT + 1)
        rows = [
            {**logged, "step": step, "loss": generator.gauss(3, 0.1), "loss_variance": generator.random()}
            for step in steps
        ]
        if number % 10 == 0:
            rows[-1] = {**saved.metrics, **rows[-1]}
        yield saved.model_copy(update={"step": steps[-1], "folder": f"checkpoints/{number}", "history": rows})
        yield Dropped(folder=f"checkpoints/{number - 1}", reason="pruned")


def _timed(command: Command, arguments: list[str]) -> Figures:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        command(arguments)
    return {"seconds": time.perf_counter() - started, "peak_bytes": peak_bytes()}
