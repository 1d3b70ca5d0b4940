"""A checkpoint of the registry, written out in the hub's layout."""

import contextlib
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
from duo_scale.registry.weights import read_weights, weights_sha256
from duo_scale.storage.store import Store
from duo_scale.tools.convert.card import model_card
from duo_scale.tools.convert.hub import CODE, CONFIG, OWN_KEY, WEIGHTS, config_of, transformers_keys
from duo_scale.tools.convert.layout import PREFIX, ROTARY, Own, OwnTokenizer, rotary_frequencies
from duo_scale.tools.convert.vocabulary import tokenizer_files

# In a bucket while an export is written, so that what a kill leaves there may be written over.
_UNFINISHED = ".unfinished-export"

Files = dict[str, bytes]


def export_model(registry: Registry, entry: Entry, out: Store) -> Own:
    _require_room(out)
    recipe, tokenizer = entry.run.record.recipe, entry.run.record.tokenizer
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
    shape, weights, method = build(DiTShape, recipe.model), read_weights(entry), method_of(recipe, tokenizer)
    own = Own(
        objective=recipe.objective,
        model=recipe.model,
        vocabulary=method.vocabulary.size,
        tokenizer=OwnTokenizer(
            name=portable(tokenizer.name),
            bos=tokenizer.bos,
            eos=tokenizer.eos,
            pad=tokenizer.pad,
            chat_template=tokenizer.chat_template,
        ),
        weights_sha256=weights_sha256(weights),
        trained_on_pairs=entry.run.record.trained_on_pairs,
    )
    for_transformers = transformers_keys(own, method)
    tensors = {**weights, ROTARY: rotary_frequencies(shape)}
    parameters = sum(tensor.numel() for tensor in weights.values())
    files = {
        WEIGHTS: safetensors.torch.save(
            {PREFIX + name: each for name, each in tensors.items()}, {"format": "pt"}
        ),
        **tokenizer_files(entry.run.tokenizer()),
        "README.md": model_card(lineage(registry, entry), own, parameters, registry.root).encode(),
        **({CODE.name: CODE.read_bytes()} if for_transformers else {}),
        # Last: without it the rest is not an export.
        CONFIG: json.dumps(for_transformers | config_of(own, shape, recipe.data.length), indent=1).encode(),
    }
    _into_folder(out.local_path, files) if out.local_path else _into_bucket(out, files)
    return own


def _require_room(out: Store) -> None:
    if out.local_path and out.local_path.is_file():
        raise UserError(f"{out.url} is a file; --out needs a folder")
    out.check()
    # Hidden files are not listed, so a fresh clone of a hub repository counts as empty.
    if out.list("") and not out.exists(_UNFINISHED) and not _is_export(out):
        raise UserError(f"{out.url} is not empty and is not an earlier export; choose another --out")


def _is_export(out: Store) -> bool:
    try:
        return OWN_KEY in json.loads(out.read(CONFIG))
    except (FileNotFoundError, ValueError, TypeError):
        return False


def _into_folder(folder: Path, files: Files) -> None:
    """Everything is on the disk before anything is replaced. Files that the user has added stay."""
    is_new = not os.path.exists(folder)
    staging = (folder.parent if is_new else folder) / f".{uuid.uuid4().hex}.partial"
    try:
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
            for name in files:
                os.replace(staging / name, folder / name)
    except OSError as error:
        raise StoreError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _into_bucket(out: Store, files: Files) -> None:
    """A bucket cannot rename, so an earlier export is withdrawn first rather than mixed with this one."""
    out.write(_UNFINISHED, b"")
    try:
        out.delete(CONFIG)
        for name, content in files.items():
            out.write(name, content)
    except BaseException:
        with contextlib.suppress(DuoScaleError):
            for name in reversed(files):
                out.delete(name)
        raise
    out.delete(_UNFINISHED)
