"""Saving a run's state in the background, and getting it back on any number of workers."""

import contextlib
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, cast

import torch.distributed.checkpoint as dcp

from duo_scale.errors import DamagedError, DuoScaleError
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import Checkpoint, Dropped, Launched
from duo_scale.registry.run import Run, checkpoint_folder
from duo_scale.runtime.world import World
from duo_scale.storage.records import Blob
from duo_scale.training.checkpoint_io import CheckpointReader, CheckpointWriter
from duo_scale.training.sharding import mesh_shape
from duo_scale.training.state import TrainState

log = logging.getLogger(__name__)

# Checkpoints are written from another thread, whose collectives must not mix with the training's.
_WRITERS: weakref.WeakKeyDictionary[World, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _original_errors() -> Iterator[None]:
    """DCP gives every worker a bundle of all their failures. Raise the one that explains itself."""
    try:
        yield
    except dcp.CheckpointException as bundle:
        errors = [error for error, _ in bundle.failures.values()]
        explained = next((error for error in errors if isinstance(error, DuoScaleError)), None)
        raise explained or RuntimeError(str(bundle)) from None


def load(state: TrainState, entry: Entry, world: World) -> None:
    """Raises DamagedError on every worker if any of them meets damage."""
    index = world.on_leader(entry.read_index)
    state.make_optimizer_state()

    def read() -> None:
        # Each worker knows its own pieces, so none has to gather the plans of all.
        with _original_errors(), warnings.catch_warnings(action="ignore"):
            dcp.load(state.tensors(), storage_reader=CheckpointReader(entry.run.store, index), no_dist=True)

    world.on_all(read)
    state.resume_at(entry.checkpoint.step)


class Checkpointer:
    """Takes the run over from any earlier launch. Only the leader writes to the journal.

    Only the first replica saves, so more nodes make no more files and no more work for the leader.
    """

    def __init__(self, run: Run, world: World, launch: Launched, after_commit: Callable[[], None]) -> None:
        self._run, self._world, self._after_commit = run, world, after_commit
        self._saving: Future[Any] | None = None
        self._writers = range(mesh_shape(world.hosts)[-1])
        if world not in _WRITERS:
            _WRITERS[world] = world.new_group(self._writers)
        world.on_leader(lambda: run.journal.append(launch))
        self._launch = cast(int, world.on_leader(lambda: run.journal.claim))

    def restore(self, state: TrainState) -> bool:
        """Load the newest whole checkpoint. False if the run has none."""
        checkpoints = self._world.on_leader(lambda: self._run.checkpoints)
        damaged = []
        for checkpoint in reversed(checkpoints):
            try:
                load(state, Entry(self._run, checkpoint), self._world)
            except DamagedError as error:
                log.warning("Checkpoint %s@%d cannot be used: %s.", self._run.name, checkpoint.step, error)
                damaged.append(checkpoint)
            else:
                self._world.on_leader(lambda: self._drop(damaged))
                return True
        if damaged:
            # Perhaps a copy of the root is under way. Starting over must be the user's decision.
            raise DamagedError(
                f"every checkpoint of run {self._run.name} is damaged; restore {self._run.store.url} from a "
                "copy, or start again with another --name"
            )
        return False

    def _drop(self, damaged: list[Checkpoint]) -> None:
        for checkpoint in damaged:
            self._run.journal.append(Dropped(folder=checkpoint.folder, reason="damaged"))

    def save(self, state: TrainState, history: list[dict[str, float]], milestone: bool) -> None:
        """Returns once the state is copied, and uploads it while training goes on."""
        self.wait()
        if self._world.rank not in self._writers:
            return
        step, folder = state.step, checkpoint_folder(state.step, self._launch)

        def commit(index: Blob) -> None:
            saved = Checkpoint(step=step, folder=folder, index=index, milestone=milestone, history=history)
            self._run.journal.append(saved)
            self._after_commit()

        writer = CheckpointWriter(self._run.store, folder, self._world.rank, commit)
        saving = dcp.async_save(state.tensors(), storage_writer=writer, process_group=_WRITERS[self._world])
        self._saving = cast("Future[Any]", saving)

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Every worker returns once the save is committed, or raises its failure."""
        self._world.on_all(self.wait_here)

    def wait_here(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with _original_errors():
                saving.result()
