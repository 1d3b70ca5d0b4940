"""Saves a run's state in the background, and gets it back on any number of workers."""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, cast

import torch.distributed.checkpoint as dcp
from torch import Tensor

from duo_scale.errors import DamagedError, DuoScaleError
from duo_scale.models.parameters import WeightStream
from duo_scale.registry.catalog import Entry
from duo_scale.registry.links import BrokenLinkError
from duo_scale.registry.records import Checkpoint, Dropped, Launched
from duo_scale.registry.retention import damaged_frozen_files
from duo_scale.registry.run import Run, checkpoint_folder
from duo_scale.registry.weights import encode_frozen, in_files, stream_weights
from duo_scale.runtime.world import World
from duo_scale.storage.records import Blob
from duo_scale.training.checkpoint_io import CheckpointReader, CheckpointWriter
from duo_scale.training.sharding import mesh_shape
from duo_scale.training.state import TrainState

log = logging.getLogger(__name__)

# Checkpoints are written from another thread, whose collectives must not mix with the training's.
_WRITERS: weakref.WeakKeyDictionary[World, Any] = weakref.WeakKeyDictionary()
# A worker copies at most this much to its host, to upload in the background. With more, training waits.
_MOST_COPIED_BYTES = 2**33


@contextlib.contextmanager
def _original_errors() -> Iterator[None]:
    """DCP gives every worker a bundle of all their failures. This raises the one that explains itself."""
    try:
        yield
    except dcp.CheckpointException as bundle:
        errors = [error for error, _ in bundle.failures.values()]
        explained = next((error for error in errors if isinstance(error, DuoScaleError)), None)
        raise explained or RuntimeError(str(bundle)) from None


def load(state: TrainState, entry: Entry, world: World) -> None:
    """Restores the state from a checkpoint. Raises DamagedError on every worker if any meets damage."""
    index = world.on_leader(entry.read_index)
    state.make_optimizer_state()
    tensors = state.tensors()
    if not index.has_ema:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("ema.")}

    def read() -> None:
        # Each worker knows its own pieces, so none has to gather the plans of all.
        with _original_errors(), warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, storage_reader=CheckpointReader(entry.run.store, index), no_dist=True)

    world.on_all(read)
    state.fill_frozen(stream_weights(entry, "model"))
    if not index.has_ema:
        state.restart_average()
    state.resume_at(entry.checkpoint.step)


class Checkpointer:
    """Takes the run over from any earlier launch. Only the leader writes to the journal.

    Only the first replica saves, so more nodes make no more files and no more work for the leader.
    """

    def __init__(self, run: Run, world: World, launch: Launched, after_commit: Callable[[], None]) -> None:
        self._run = run
        self._world = world
        self._after_commit = after_commit
        self._saving: Future[Any] | None = None
        self._frozen_files: tuple[Blob, ...] = ()
        self._writers = range(mesh_shape(world.hosts)[-1])
        if world not in _WRITERS:
            _WRITERS[world] = world.new_group(self._writers)
        world.on_leader(lambda: run.journal.append(launch))
        self._launch = cast(int, world.on_leader(lambda: run.journal.claim))

    def restore(self, state: TrainState, starting_weights: Callable[[], WeightStream]) -> bool:
        """Loads the newest whole checkpoint, and returns False if the run has none."""
        checkpoints = self._world.on_leader(lambda: self._run.checkpoints)
        damaged = []
        for checkpoint in reversed(checkpoints):
            try:
                self._load(state, Entry(self._run, checkpoint), starting_weights)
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

    def _load(self, state: TrainState, entry: Entry, starting_weights: Callable[[], WeightStream]) -> None:
        try:
            load(state, entry, self._world)
        except DamagedError:
            if not state.frozen:
                raise
            is_remade = self._world.on_leader_without_timeout(
                lambda: self._remake_frozen(state, entry, starting_weights())
            )
            if not is_remade:
                raise
            load(state, entry, self._world)
        if state.frozen:
            self._frozen_files = self._world.on_leader(lambda: entry.read_index().frozen)

    def _remake_frozen(self, state: TrainState, entry: Entry, starting_weights: WeightStream) -> bool:
        """Writes damaged files of frozen weights anew, and returns whether there were any.

        No older checkpoint has another copy of them, but they are still what the run started from.
        """
        damaged = {file.name for file in damaged_frozen_files(entry)}
        if not damaged:
            return False
        frozen = ((name, weight) for name, weight in starting_weights if name in state.frozen)
        with contextlib.suppress(BrokenLinkError):
            for name, content in map(encode_frozen, in_files(frozen)):
                if name in damaged:
                    self._run.store.write(name, content)
                    log.warning("%s was damaged, and has been made again.", self._run.store.url_of(name))
        return True

    def store_frozen(self, state: TrainState) -> None:
        """Stores the frozen weights, unless the run has them already. Every later checkpoint names them."""
        if self._frozen_files:
            return

        def write(weights: dict[str, Tensor]) -> Blob:
            return Blob.write(self._run.store, *encode_frozen(weights))

        whole = ((name, state.layout.gather([state.frozen[name]])[0]) for name in sorted(state.frozen))
        files = [self._world.on_leader(functools.partial(write, weights)) for weights in in_files(whole)]
        self._frozen_files = tuple(files)

    def _drop(self, damaged: list[Checkpoint]) -> None:
        for checkpoint in damaged:
            self._run.journal.append(Dropped(folder=checkpoint.folder, reason="damaged"))

    def saves_in_background(self, state: TrainState) -> bool:
        total_bytes = sum(tensor.numel() * tensor.element_size() for tensor in state.tensors().values())
        return total_bytes <= _MOST_COPIED_BYTES * len(self._writers)

    def save(self, state: TrainState, history: list[dict[str, float]], milestone: bool) -> None:
        """Returns once the state is copied, and uploads it while training goes on.

        A state that is too large to copy goes from the device a file at a time, before this returns.
        """
        self.wait()
        step = state.step
        folder = checkpoint_folder(step, self._launch)

        def commit(index: Blob) -> None:
            saved = Checkpoint(step=step, folder=folder, index=index, milestone=milestone, history=history)
            self._run.journal.append(saved)
            self._after_commit()

        rank = self._world.rank
        group = _WRITERS[self._world]
        writer = CheckpointWriter(
            self._run.store, folder, rank, len(self._writers), self._frozen_files, commit
        )

        def save_now() -> None:
            if rank in self._writers:
                with _original_errors():
                    dcp.save(state.tensors(), storage_writer=writer, process_group=group)

        if not self.saves_in_background(state):
            self._world.on_all(save_now)
        elif rank in self._writers:
            saving = dcp.async_save(state.tensors(), storage_writer=writer, process_group=group)
            self._saving = cast("Future[Any]", saving)

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Every worker returns once the save is committed, or raises its failure."""
        self._world.on_all(self.wait_here)

    def wait_here(self) -> None:
        """Waits for this worker's part of the save alone."""
        saving = self._saving
        self._saving = None
        if saving is not None:
            with _original_errors():
                saving.result()
