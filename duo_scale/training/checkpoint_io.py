"""torch.distributed.checkpoint's storage layer, over a Store.

DCP decides who writes and reads which piece. Its own storage keeps its index as a pickle and has no
checksums, so this one writes safetensors files and a JSON index.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from duo_scale.registry.records import CheckpointIndex, Piece, StoredTensor
from duo_scale.registry.weights import FILE_BYTES, box, piece_key, read_tensors
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store

T = TypeVar("T")

# Reading whole weights holds a file of every writer at once. Past so many writers, files get smaller.
_FULL_FILES_AT_ONCE = 8


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class _ExplicitLocation:
    """Fills in the parts of DCP's interface that matter only to storage found through a checkpoint id."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class CheckpointWriter(_ExplicitLocation, StorageWriter):
    """Calls `commit` with the index, on the leader, once every worker's files are whole."""

    def __init__(
        self,
        store: Store,
        folder: str,
        rank: int,
        writers: int,
        frozen: tuple[Blob, ...],
        commit: Callable[[Blob], None],
    ) -> None:
        self._store = store
        self._folder = folder
        self._rank = rank
        self._file_bytes = min(FILE_BYTES, FILE_BYTES * _FULL_FILES_AT_ONCE // writers)
        self._frozen = frozen
        self._commit = commit

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # A tensor with fewer rows than there are workers leaves some of them nothing.
        return dataclasses.replace(plan, items=[item for item in plan.items if _piece_bytes(item)])

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for number, (group, items) in enumerate(_files(plan.items, self._file_bytes)):
            tensors: dict[str, Any] = {
                piece_key(item.index.fqn, item.index.offset or ()): planner.resolve_data(item)
                for item in items
            }
            on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            name = f"{self._folder}/{group}-{self._rank}-{number}.safetensors"
            file = Blob.write(self._store, name, safetensors.torch.save(on_host))
            results += [WriteResult(item.index, _piece_bytes(item), (file, _sizes(item))) for item in items]
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files: dict[Blob, int] = {}
        tensors = {
            name: StoredTensor(shape=tuple(stored.size), pieces=[])
            for name, stored in metadata.state_dict_metadata.items()
            if isinstance(stored, TensorStorageMetadata)
        }
        for result in itertools.chain(*results):
            file, sizes = result.storage_data
            number = files.setdefault(file, len(files))
            offsets = tuple(result.index.offset or ())
            tensors[result.index.fqn].pieces.append(Piece(file=number, offsets=offsets, sizes=sizes))
        index = CheckpointIndex(files=list(files), tensors=tensors, frozen=self._frozen)
        self._commit(Blob.write(self._store, f"{self._folder}/index.json", index.encode()))


def _sizes(item: WriteItem) -> tuple[int, ...]:
    assert item.tensor_data is not None, "a checkpoint holds tensors only"
    return tuple(item.tensor_data.chunk.sizes)


def _piece_bytes(item: WriteItem) -> int:
    return torch.Size(_sizes(item)).numel() * torch.float32.itemsize


def _files(items: list[WriteItem], most_bytes: int) -> Iterator[tuple[str, list[WriteItem]]]:
    """Yields each file's group and items.

    A file holds one group, such as `ema`, so that weights can be read without the optimiser's state.
    """
    ordered = sorted(items, key=lambda item: item.index.fqn)
    for group, members in itertools.groupby(ordered, lambda item: item.index.fqn.partition(".")[0]):
        file: list[WriteItem] = []
        size = 0
        for item in members:
            if file and size + _piece_bytes(item) > most_bytes:
                yield group, file
                file = []
                size = 0
            file.append(item)
            size += _piece_bytes(item)
        yield group, file


class CheckpointReader(_ExplicitLocation, StorageReader):
    """Reads only the files that hold this worker's pieces, each once, and holds one at a time."""

    def __init__(self, store: Store, index: CheckpointIndex) -> None:
        self._store = store
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        def describe(tensor: StoredTensor) -> TensorStorageMetadata:
            chunks = [
                ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
                for piece in tensor.pieces
            ]
            return TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(tensor.shape), chunks)

        return Metadata({name: describe(tensor) for name, tensor in self._index.tensors.items()})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[int, list[tuple[str, ReadItem]]] = {}
        for item in plan.items:
            name = item.storage_index.fqn
            offsets = tuple(item.storage_index.offset or ())
            file = next(piece.file for piece in self._index.tensors[name].pieces if piece.offsets == offsets)
            by_file.setdefault(file, []).append((piece_key(name, offsets), item))
        for file, requests in by_file.items():
            pieces = read_tensors(self._store, self._index.files[file])
            for key, item in requests:
                target = planner.resolve_tensor(item).detach()
                target.copy_(pieces[key][box(item.storage_offsets, item.lengths)])
                planner.commit_tensor(item, target)
        return _done(None)
