"""The hub's layout: config.json beside model.safetensors."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.torch

from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.tools.convert.layout import ExportRecord, ModelFiles, StatedSettings, Weights, sha256_of
from duo_scale.tools.convert.lightning import read_checkpoint
from duo_scale.tools.convert.source_model import source_of

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# This file is there while an export is written, so that what a kill leaves may be written over.
UNFINISHED = ".unfinished-export"
EXPORT_KEY = "duo_scale"
# The file of an export in which transformers finds the model's classes.
CODE = "modeling_duo_scale.py"
PLUGIN_MODEL_TYPE = "duo_scale_plugin"
# These are looked for in this order.
WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin")

_KINDS = ("duo", "mdlm", "udlm")
_ZIP_SIGNATURE = b"PK\x03\x04"


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a JSON object")
    return document


def read_model(path: Path, averaged: bool) -> ModelFiles:
    """Reads a folder, one file of it, or a checkpoint. A file's content, not its name, decides its format."""
    if path.is_dir():
        file = _weights_in(path)
    elif path.name == CONFIG:
        file = _weights_in(path.parent)
    else:
        file = path
    if (file.parent / UNFINISHED).exists() and not (file.parent / CONFIG).exists():
        raise UserError(f"the export to {file.parent} was cut short; run that export again")
    is_index = file.name.endswith(".index.json")
    if is_index or not _start_of(file).startswith(_ZIP_SIGNATURE):
        require_importable(file.parent)
        return _with_config(_read_safetensors(_shards(file) if is_index else [file]), file.parent)
    found = read_checkpoint(file, averaged)
    return _with_config(found, file.parent) if file.name in WEIGHT_FILES else found


def require_importable(folder: Path) -> None:
    """Refuses an export of the network `hf` by its config.json, before its weights are fetched or read."""
    path = folder / CONFIG
    config = read_json(path) if path.exists() else {}
    if EXPORT_KEY in config and source_of(read_export_record(config[EXPORT_KEY], path).model):
        is_plain = config.get("model_type") != PLUGIN_MODEL_TYPE
        advice = "To train it further, name it in `convert` with --set model.source. " if is_plain else ""
        raise UserError(
            f"{folder} is an export of the network hf, which cannot be imported: it does not keep adapters "
            f"and frozen weights as a run does. {advice}To use the run itself, share its root"
        )


def _weights_in(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    patterns = ("*.ckpt", "*/*.ckpt", "*.safetensors")
    others = sorted(file for pattern in patterns for file in folder.glob(pattern))
    advice = f"name a file, such as {others[0]}" if others else "give a hub folder or a .ckpt file"
    raise UserError(f"{folder} has no {WEIGHTS}; {advice}")


def _start_of(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(64)


def shard_names(index: Path) -> list[str]:
    """Returns the names of the files that a sharded model's index lists."""
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise UserError(f"{index}: weight_map must give each tensor a file in the same folder")
    return sorted(set(names))


def _shards(index: Path) -> list[Path]:
    return [index.parent / name for name in shard_names(index)]


def _read_safetensors(files: list[Path]) -> ModelFiles:
    tensors: Weights = {}
    for file in files:
        start = _start_of(file)
        try:
            shard = safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"cannot read {file}: {_diagnose(start, error)}") from None
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise UserError(f"{file}: {repeated[0]} is in another shard too")
        tensors |= shard
    return ModelFiles("hub", sha256_of(files), StatedSettings(), tensors)


def _diagnose(start: bytes, error: Exception) -> str:
    """Says what a file that safetensors could not read seems to be, from its first bytes."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start[8:9] == b"{":
        return f"it is cut short or damaged ({error}); download it again"
    if start.startswith(b"\x80"):
        return "it is a bare pickle, or was saved by a torch older than 1.6; only zip checkpoints are read"
    return "it is neither a safetensors file nor a checkpoint that torch.save wrote"


def _with_config(found: ModelFiles, folder: Path) -> ModelFiles:
    """Adds what the folder's config.json states, if there is one."""
    path = folder / CONFIG
    config = read_json(path) if path.exists() else {}
    exported = read_export_record(config[EXPORT_KEY], path) if EXPORT_KEY in config else None
    settings = {key: config.get(key) for key in StatedSettings.model_fields}
    settings["method"] = exported.objective if exported else _method(config, path)
    stated = validate(StatedSettings, settings, str(path))
    return dataclasses.replace(found, layout="hub", stated=stated, exported=exported, folder=folder)


def read_export_record(record: Any, path: Path) -> ExportRecord:
    if isinstance(record, dict) and record.get("version", 1) not in (1, 2, 3, 4):
        raise UserError(
            f"{path} has version {record['version']} of {EXPORT_KEY}, and this release reads up to 4; "
            "upgrade duo-scale"
        )
    return validate(ExportRecord, record, f"{EXPORT_KEY} in {path}")


def _method(config: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """Returns the method that the authors' keys describe, or None if it is not one that we know."""
    kind = str(config.get("model_type")).lower()
    if kind not in _KINDS:
        return None
    for key in ("causal", "time_conditioning"):
        if not isinstance(config.get(key, False), bool):
            raise UserError(f"{path}: {key} must be true or false")
    if config.get("causal"):
        return {"kind": "ar"}
    if kind == "mdlm":
        return {"kind": kind, "time_conditioning": config.get("time_conditioning", False)}
    if not config.get("time_conditioning", True):
        raise UserError(
            f"{path}: time_conditioning is false, but uniform diffusion here always reads the time"
        )
    return {"kind": kind}
