"""Reads and writes a run's weights as whole tensors. Every file is safetensors or JSON, so none runs code."""

import hashlib
import heapq
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from duo_scale.errors import DamagedError
from duo_scale.models.parameters import WeightStream
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import (
    Checkpoint,
    CheckpointIndex,
    Finished,
    Launched,
    Piece,
    StoredTensor,
    WeightSet,
)
from duo_scale.registry.run import FROZEN, Run, checkpoint_folder
from duo_scale.runtime.scratch import fits_on_host, release_pages
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store
from duo_scale.version import code_version

log = logging.getLogger(__name__)

# A file is held in memory whole, to be checked.
FILE_BYTES = 2**28


def in_order(weights: Mapping[str, Tensor]) -> WeightStream:
    """Yields the weights by name. One that lies in a temporary file leaves memory when the next is read."""
    for name in sorted(weights):
        yield name, weights[name]
        release_pages(weights[name])


def in_files(weights: Mapping[str, Tensor] | WeightStream) -> Iterator[dict[str, Tensor]]:
    """Groups whole tensors into files of at most FILE_BYTES. A larger tensor gets a file of its own."""
    file: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
        if file and size + tensor.nbytes > FILE_BYTES:
            yield file
            file = {}
            size = 0
        file[name] = tensor
        size += tensor.nbytes
    if file:
        yield file


def piece_key(name: str, offsets: Iterable[int]) -> str:
    """Returns a piece's name inside its file."""
    return f"{name}@{','.join(str(offset) for offset in offsets)}"


def box(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    """Returns the slices that select a piece of a tensor."""
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def read_tensors(store: Store, file: Blob) -> dict[str, Tensor]:
    return safetensors.torch.load(file.read(store))


def stream_weights(entry: Entry, which: WeightSet = "ema") -> WeightStream:
    """Yields all of a network's weights, frozen ones too, and holds only a few files at a time."""
    store = entry.run.store
    finished = entry.finished
    if finished and finished.weights and which == "ema":
        try:
            trained = read_tensors(store, finished.weights)
        except DamagedError as error:
            log.warning("%s; reading the same weights from their checkpoint.", error)
        else:
            yield from _with_frozen(in_order(trained), store, finished.frozen)
            return
    index = entry.read_index()
    yield from _with_frozen(_assemble(store, index, which), store, index.frozen)


def read_weights(entry: Entry, which: WeightSet = "ema") -> dict[str, Tensor]:
    return dict(stream_weights(entry, which))


def _stored_set(index: CheckpointIndex, which: WeightSet) -> dict[str, StoredTensor]:
    """Returns a set's tensors by their full names. A run that keeps no EMA has its weights stand for it."""
    prefix = f"{which}." if index.has_ema else "model."
    return {name: tensor for name, tensor in index.tensors.items() if name.startswith(prefix)}


def _assemble(store: Store, index: CheckpointIndex, which: WeightSet) -> WeightStream:
    """Yields a set's whole tensors, put together from their pieces.

    Each worker wrote its pieces in the order of their names, so only one file of each is open at a time.
    """
    unused_pieces: dict[int, dict[str, Tensor]] = {}
    stored = _stored_set(index, which)
    for name in sorted(stored):
        whole = torch.empty(stored[name].shape)
        for piece in stored[name].pieces:
            if piece.file not in unused_pieces:
                unused_pieces[piece.file] = read_tensors(store, index.files[piece.file])
            values = unused_pieces[piece.file].pop(piece_key(name, piece.offsets))
            whole[box(piece.offsets, piece.sizes)] = values
        yield name.partition(".")[2], whole


def _with_frozen(trained: WeightStream, store: Store, frozen_files: Iterable[Blob]) -> WeightStream:
    """Yields the trained and the frozen weights together, in the order of their names."""
    frozen = (weight for file in frozen_files for weight in in_order(read_tensors(store, file)))
    yield from heapq.merge(trained, frozen, key=operator.itemgetter(0))


def encode_frozen(weights: dict[str, Tensor]) -> tuple[str, bytes]:
    """Returns the name and content of a file of frozen weights.

    It is named after its content, so launches on any number of workers write the same files, and none can
    replace one that a checkpoint needs with anything else.
    """
    content = safetensors.torch.save({name: weight.float().cpu() for name, weight in weights.items()})
    return f"{FROZEN}/{hashlib.sha256(content).hexdigest()}.safetensors", content


class WeightsDigest:
    """Hashes the names, shapes and values of whole tensors, so sharding does not affect the result."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self.parameters = 0

    def add(self, name: str, weight: Tensor) -> None:
        """Adds one weight to the hash. Weights must be added in the order of their names."""
        self._digest.update(f"{name}{list(weight.shape)}".encode())
        self._digest.update(weight.contiguous().numpy().data)
        self.parameters += weight.numel()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()


def digest_of(weights: WeightStream) -> WeightsDigest:
    digest = WeightsDigest()
    for name, weight in weights:
        digest.add(name, weight)
    return digest


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    return digest_of(in_order(weights)).sha256


def finish(entry: Entry) -> None:
    """Marks the run finished. Its weights are read back to be hashed, which checks the write.

    Those that were trained are also written as one file, unless they are too large to hold at once.
    """
    store = entry.run.store
    folder = entry.checkpoint.folder
    index = entry.read_index()
    trained = _assemble(store, index, "ema")
    file = None
    parameters = sum(torch.Size(tensor.shape).numel() for tensor in _stored_set(index, "ema").values())
    if fits_on_host(parameters * torch.float32.itemsize):
        weights = dict(trained)
        content = safetensors.torch.save(weights, {"format": "pt"})
        file = Blob.write(store, f"{folder}/model.safetensors", content)
        trained = in_order(weights)
    digest = digest_of(_with_frozen(trained, store, index.frozen))
    event = Finished(
        folder=folder,
        weights=file,
        frozen=index.frozen,
        weights_sha256=digest.sha256,
        parameters=digest.parameters,
    )
    entry.run.journal.append(event)


def finish_untrained(run: Run, sets: dict[WeightSet, dict[str, Tensor]]) -> Entry:
    """Ends a run at step 0 with these weights, and no optimiser."""
    # As in training, this gives each attempt a folder of its own, and stops an older one.
    launch = Launched(launch=None, code_version=code_version(), workers=1, device="cpu", precision="float32")
    run.journal.append(launch)
    assert run.journal.claim is not None
    folder = checkpoint_folder(0, run.journal.claim)
    index = _write(run, folder, sets)
    checkpoint = Checkpoint(step=0, folder=folder, index=index, milestone=True, history=[])
    run.journal.append(checkpoint)
    finish(Entry(run, checkpoint))
    return Entry(run, checkpoint)


def _write(run: Run, folder: str, sets: dict[WeightSet, dict[str, Tensor]]) -> Blob:
    """Writes a checkpoint in which each tensor is one piece, and returns its index."""
    files: list[Blob] = []
    tensors: dict[str, StoredTensor] = {}
    for which, weights in sets.items():
        # Copies, because safetensors refuses tensors that share memory.
        copies = ((name, weight.clone().contiguous()) for name, weight in in_order(weights))
        for number, file in enumerate(in_files(copies)):
            pieces = {}
            for name, tensor in file.items():
                piece = Piece(file=len(files), offsets=(0,) * tensor.dim(), sizes=tuple(tensor.shape))
                tensors[f"{which}.{name}"] = StoredTensor(shape=piece.sizes, pieces=[piece])
                pieces[piece_key(f"{which}.{name}", piece.offsets)] = tensor
            content = safetensors.torch.save(pieces)
            files.append(Blob.write(run.store, f"{folder}/{which}-0-{number}.safetensors", content))
    index = CheckpointIndex(files=files, tensors=tensors)
    return Blob.write(run.store, f"{folder}/index.json", index.encode())
