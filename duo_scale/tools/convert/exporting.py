"""A checkpoint of the registry, written out in the hub's layout."""

import contextlib
import glob
import json
import os
import shutil
import uuid
from pathlib import Path

import safetensors.torch

from duo_scale.config.choice import shortened
from duo_scale.config.recipe import QUOTED
from duo_scale.config.source import portable
from duo_scale.errors import DuoScaleError, StoreError, UserError
from duo_scale.models.dit import DiTShape
from duo_scale.recipes.components import build, method_of
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.links import lineage
from duo_scale.registry.records import RunRecord
from duo_scale.registry.weights import read_weights, weights_sha256
from duo_scale.storage.outputs import is_unedited, require_replaceable, with_checksum
from duo_scale.storage.store import Store
from duo_scale.tasks.forms import pair_share_of
from duo_scale.tools.convert.card import model_card
from duo_scale.tools.convert.hub import (
    CODE,
    CONFIG,
    EXPORT_KEY,
    UNFINISHED,
    WEIGHTS,
    config_of,
    transformers_keys,
)
from duo_scale.tools.convert.layout import (
    PREFIX,
    ROTARY,
    ExportedTokenizer,
    ExportRecord,
    Weights,
    rotary_frequencies,
)
from duo_scale.tools.convert.vocabulary import tokenizer_files

_CARD = "README.md"
_CARD_MARK = b"library_name: duo-scale"
_CARD_CHECKSUM = b"\n<!-- `duo-scale export` replaces this card only while it has the SHA-256 ", b" -->\n"
# The cards of export versions 1 and 2 have no checksum to show an edit, so they are kept under this name.
_EARLIER_CARD = "README.earlier.md"

Files = dict[str, bytes]


def export_model(registry: Registry, entry: Entry, out: Store) -> ExportRecord:
    """Writes a checkpoint's averaged weights, its tokenizer and a model card to `out`."""
    _require_room(out)
    _require_exportable(entry)
    recipe = entry.run.record.recipe
    shape = build(DiTShape, recipe.model)
    weights = read_weights(entry)
    method = method_of(recipe, entry.run.record.tokenizer)
    exported = _export_record(entry.run.record, method.vocabulary.size, weights, registry.root)
    tensors = {PREFIX + name: tensor for name, tensor in weights.items()}
    tensors[PREFIX + ROTARY] = rotary_frequencies(shape)
    parameters = sum(tensor.numel() for tensor in weights.values())
    card = model_card(lineage(registry, entry), exported, parameters, registry.root)
    files = {
        **_earlier_card(out),
        WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
        **tokenizer_files(entry.run.tokenizer()),
        _CARD: with_checksum(card.encode(), *_CARD_CHECKSUM),
    }
    for_transformers = transformers_keys(exported, method)
    if for_transformers:
        files[CODE.name] = CODE.read_bytes()
    # This file is written last, as the others are not an export without it.
    config = for_transformers | config_of(exported, shape, recipe.data.length)
    files[CONFIG] = json.dumps(config, indent=1).encode()
    if out.local_path:
        _into_folder(out, out.local_path, files)
    else:
        _into_bucket(out, files)
    return exported


def _require_exportable(entry: Entry) -> None:
    recipe = entry.run.record.recipe
    if plugin := recipe.objective.plugin or recipe.model.plugin:
        raise UserError(
            f"{entry.ref} needs the plug-in {shortened(plugin)}, whose code an export does not hold; "
            "share the root instead"
        )
    if recipe.objective.kind in QUOTED or recipe.model.kind != DiTShape.kind:
        raise UserError(
            f"the authors' layout has no place for {entry.run.record.method.title} with the network "
            f"{recipe.model.kind}; share the root instead"
        )


def _export_record(record: RunRecord, vocabulary: int, weights: Weights, root: Store) -> ExportRecord:
    tokenizer = record.tokenizer
    pair_share = pair_share_of(record, root)
    return ExportRecord(
        objective=record.recipe.objective,
        model=record.recipe.model,
        vocabulary=vocabulary,
        tokenizer=ExportedTokenizer(
            name=portable(tokenizer.name),
            bos=tokenizer.bos,
            eos=tokenizer.eos,
            pad=tokenizer.pad,
            chat_template=tokenizer.chat_template,
        ),
        weights_sha256=weights_sha256(weights),
        trained_on_pairs=record.trained_on_pairs,
        pair_share=pair_share if 0 < pair_share < 1 else None,
    )


def _require_room(out: Store) -> None:
    """Refuses a destination in which the export would replace anything but an earlier export."""
    if out.local_path and out.local_path.is_file():
        raise UserError(f"{out.url} is a file; --out needs a folder")
    out.check()
    # Hidden files are not listed, so a fresh clone of a hub repository counts as empty.
    if out.list("") and not out.exists(UNFINISHED):
        _require_unchanged_export(out)
    require_replaceable(out, _CARD, "an export's unedited model card", _is_replaceable_card)


def _is_replaceable_card(card: bytes) -> bool:
    return is_unedited(card, *_CARD_CHECKSUM) if _CARD_CHECKSUM[0] in card else _CARD_MARK in card


def _earlier_card(out: Store) -> Files:
    """Returns a card that may have been edited, under the name that it is kept by."""
    if not out.exists(_CARD):
        return {}
    card = out.read(_CARD)
    return {} if is_unedited(card, *_CARD_CHECKSUM) else {_EARLIER_CARD: card}


def _require_unchanged_export(out: Store) -> None:
    """Checks the weights too, as a model that transformers has trained further keeps our config.json."""
    try:
        exported = json.loads(out.read(CONFIG))[EXPORT_KEY]["weights_sha256"]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        raise UserError(
            f"{out.url} is not empty and is not an earlier export; choose another --out"
        ) from None
    if out.exists(WEIGHTS) and _sha256_of(out.read(WEIGHTS)) != exported:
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


def _withdraw(out: Store) -> None:
    """Makes an earlier export unloadable, so that no kill can leave it mixed with the new one."""
    out.write(UNFINISHED, b"")
    out.delete(CONFIG)
    # Not every export has this file.
    out.delete(CODE.name)


def _into_folder(out: Store, folder: Path, files: Files) -> None:
    """Writes all the files to the disk before it replaces any. Files that the user has added stay."""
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
    try:
        for name, content in files.items():
            with open(staging / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if is_new:
            staging.rename(folder)
        else:
            _withdraw(out)
            for name in files:
                os.replace(staging / name, folder / name)
            out.delete(UNFINISHED)
    except OSError as error:
        raise StoreError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _into_bucket(out: Store, files: Files) -> None:
    """Writes the files in place, as a bucket cannot rename them."""
    # An earlier export's weights may be their only copy, and stay until the new ones have taken their place.
    is_new = not out.exists(WEIGHTS)
    try:
        _withdraw(out)
        for name, content in files.items():
            out.write(name, content)
    except BaseException:
        with contextlib.suppress(DuoScaleError):
            if is_new and not out.exists(CONFIG):
                for name in reversed(files):
                    out.delete(name)
        raise
    out.delete(UNFINISHED)
