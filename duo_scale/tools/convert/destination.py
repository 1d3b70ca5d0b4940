"""Putting an export's files in their place, where they may replace only an earlier export, and only whole."""

import contextlib
import glob
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

import safetensors.torch
from pydantic import TypeAdapter

from duo_scale.errors import DuoScaleError, StoreError, UserError
from duo_scale.registry.weights import weights_sha256
from duo_scale.storage.outputs import is_unedited, require_replaceable, with_checksum
from duo_scale.storage.records import Blob, InnerName
from duo_scale.storage.store import Store
from duo_scale.tools.convert.hub import CODE, CONFIG, EXPORT_KEY, UNFINISHED, WEIGHTS
from duo_scale.tools.convert.layout import PREFIX, ROTARY, Files, FileStream

_CARD = "README.md"
_CARD_MARK = b"library_name: duo-scale"
_CARD_CHECKSUM = b"\n<!-- `duo-scale export` replaces this card only while it has the SHA-256 ", b" -->\n"
# The cards of export versions 1 and 2 have no checksum to show an edit, so they are kept under this name.
_EARLIER_CARD = "README.earlier.md"

# Returns the card and config.json of an export whose network has these files.
Describe = Callable[[list[Blob]], tuple[str, bytes]]
_Others = Callable[[list[Blob]], Files]


def require_room(out: Store) -> None:
    """Refuses a destination in which the export would replace anything but an earlier export."""
    if out.local_path and out.local_path.is_file():
        raise UserError(f"{out.url} is a file; --out needs a folder")
    out.check()
    # Hidden files are not listed, so a fresh clone of a hub repository counts as empty.
    if out.list("") and not out.exists(UNFINISHED):
        _require_unchanged_export(out)
    require_replaceable(out, _CARD, "an export's unedited model card", _is_replaceable_card)


def write_export(out: Store, network: FileStream, tokenizer: Files, describe: Describe) -> None:
    """Writes the files, and removes those of an earlier export's network. Files that the user added stay.

    The network's files are held one at a time. `describe` is called when they have all been made.
    """
    earlier_card = _earlier_card(out)

    def others(network_files: list[Blob]) -> Files:
        card, config = describe(network_files)
        checked_card = with_checksum(card.encode(), *_CARD_CHECKSUM)
        return {**earlier_card, **tokenizer, _CARD: checked_card, CONFIG: config}

    if out.local_path:
        _into_folder(out, out.local_path, network, others)
    else:
        _into_bucket(out, network, others)


def _is_replaceable_card(card: bytes) -> bool:
    return is_unedited(card, *_CARD_CHECKSUM) if _CARD_CHECKSUM[0] in card else _CARD_MARK in card


def _earlier_card(out: Store) -> Files:
    """Returns a card that may have been edited, under the name that it is kept by."""
    if not out.exists(_CARD):
        return {}
    card = out.read(_CARD)
    return {} if is_unedited(card, *_CARD_CHECKSUM) else {_EARLIER_CARD: card}


def _recorded(out: Store) -> tuple[str, list[Blob]]:
    """Returns the `weights_sha256` of the export in `out`, and its network's files if it lists them."""
    try:
        record = json.loads(out.read(CONFIG))[EXPORT_KEY]
        return record["weights_sha256"], TypeAdapter(list[Blob]).validate_python(record.get("files", []))
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        raise UserError(
            f"{out.url} is not empty and is not an earlier export; choose another --out"
        ) from None


def _require_unchanged_export(out: Store) -> None:
    """Checks the weights too, as a model that transformers has trained further keeps our config.json."""
    sha256, files = _recorded(out)
    for file in files:
        if out.exists(file.name) and Blob.of(file.name, out.read(file.name)) != file:
            raise UserError(
                f"{out.url_of(file.name)} has changed since it was exported, so it stays; "
                "choose another --out"
            )
    is_listed = any(file.name == WEIGHTS for file in files)
    if not is_listed and out.exists(WEIGHTS) and _sha256_of(out.read(WEIGHTS)) != sha256:
        raise UserError(
            f"the weights in {out.url} have changed since they were exported, so they stay; "
            "choose another --out"
        )


def _sha256_of(content: bytes) -> str | None:
    """Returns the `weights_sha256` of an exported weights file, or None if it cannot be read."""
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError:
        return None
    tensors.pop(PREFIX + ROTARY, None)
    return weights_sha256({name.removeprefix(PREFIX): tensor.float() for name, tensor in tensors.items()})


def _earlier_network(out: Store) -> set[str]:
    """Returns the names that a network's files may have in `out`, after a finished or a killed export."""
    names = {WEIGHTS, CODE}
    if out.exists(UNFINISHED):
        # An earlier release leaves this file empty.
        with contextlib.suppress(ValueError):
            names.update(TypeAdapter(list[InnerName]).validate_json(out.read(UNFINISHED)))
    elif out.exists(CONFIG):
        names.update(file.name for file in _recorded(out)[1])
    return names


def _begin(out: Store, network: Collection[str]) -> None:
    """Makes way for these files. config.json goes first and comes last, so a kill leaves nothing to load."""
    out.write(UNFINISHED, json.dumps(sorted({*_earlier_network(out), *network})).encode())
    out.delete(CONFIG)


def _complete(out: Store, network: Collection[str], others: Files, put: Callable[[str], None]) -> None:
    """Puts the other files beside the network's, and removes what is left of an earlier network."""
    for name in others:
        if name != CONFIG:
            put(name)
    for name in _earlier_network(out).difference(network, others):
        _remove(out, name)
    put(CONFIG)
    out.delete(UNFINISHED)


def _remove(out: Store, name: str) -> None:
    """Removes a file, and the folders that this leaves empty. It never removes a folder with its contents."""
    if out.local_path is None:
        if not out.list(name):
            out.delete(name)
    elif (out.local_path / name).is_file():
        out.delete(name)
        with contextlib.suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (out.local_path / folder).rmdir()


def _into_folder(out: Store, folder: Path, network: FileStream, make_others: _Others) -> None:
    """Writes all the files to the disk before it replaces any."""
    is_new = not os.path.exists(folder)
    home = folder.parent if is_new else folder
    staging = home / f".{folder.name:.100}.{uuid.uuid4().hex}.partial"
    try:
        # What a killed export left is as large as the model.
        for leftover in home.glob(f".{glob.escape(folder.name[:100])}.{'[0-9a-f]' * 32}.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None

    def move(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, folder / name)

    def stage(name: str, content: bytes) -> Blob:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        with open(staging / name, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return Blob.of(name, content)

    try:
        staged = [stage(name, content) for name, content in network]
        others = make_others(staged)
        for name, content in others.items():
            stage(name, content)
        if is_new:
            staging.rename(folder)
            return
        names = [file.name for file in staged]
        _begin(out, names)
        for name in names:
            move(name)
        _complete(out, names, others, move)
    except OSError as error:
        raise StoreError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _into_bucket(out: Store, network: FileStream, make_others: _Others) -> None:
    """Writes the files in place, as a bucket cannot rename them."""
    # An earlier export's weights may be their only copy, and stay until the new ones have taken their place.
    is_new = not any(map(out.exists, _earlier_network(out)))
    names: list[str] = []
    others: Files = {}
    try:
        written = []
        for name, content in network:
            names.append(name)
            _begin(out, [name])
            written.append(Blob.write(out, name, content))
        others = make_others(written)
        _complete(out, names, others, lambda name: out.write(name, others[name]))
    except BaseException:
        with contextlib.suppress(DuoScaleError):
            if is_new and not out.exists(CONFIG):
                for name in reversed([*names, *others]):
                    out.delete(name)
        raise
