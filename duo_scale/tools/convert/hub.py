"""The hub's layout: config.json beside model.safetensors."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.torch

from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.models.dit import DiTShape
from duo_scale.tools.convert.layout import Claims, Found, Own, Weights, sha256_of
from duo_scale.tools.convert.lightning import read_checkpoint

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# This file is there while an export is written, so that what a kill leaves may be written over.
UNFINISHED = ".unfinished-export"
OWN_KEY = "duo_scale"
# Copied into an export, and never imported here.
CODE = Path(__file__).with_name("modeling_duo_scale.py")
# In the order in which they are looked for.
WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin")

_MODEL_TYPES = {"duo": "DUO", "ar": "DUO"}
_KINDS = ("duo", "mdlm", "udlm")


def config_of(own: Own, shape: DiTShape, length: int) -> dict[str, Any]:
    method = own.objective
    config = {
        "model_type": _MODEL_TYPES.get(method.kind, method.kind),
        "vocab_size": own.vocabulary,
        "model_length": length,
        "hidden_dim": shape.width,
        "cond_dim": shape.time_width,
        "n_blocks": shape.blocks,
        "n_heads": shape.heads,
        "dropout": shape.dropout,
    }
    if config["model_type"] == "DUO":
        config["causal"] = method.kind == "ar"
    else:
        config["time_conditioning"] = method.settings.get("time_conditioning", True)
    if shape.mixing:
        # The authors' code would load the other weights, and compute something else.
        config["model_type"] = OWN_KEY
    return {**config, OWN_KEY: own.model_dump(mode="json")}


def transformers_keys(own: Own, method: Method) -> dict[str, Any]:
    """What the exported code reads, and where transformers finds it. Plaid's network has no such code."""
    if method.has_continuous_latents:
        return {}
    kind = "CausalLM" if method.is_causal else "MaskedLM"
    classes = {"AutoConfig": "DuoScaleConfig", f"AutoModelFor{kind}": f"DuoScaleFor{kind}"}
    return {
        "architectures": [f"DuoScaleFor{kind}"],
        "auto_map": {auto: f"{CODE.stem}.{name}" for auto, name in classes.items()},
        "process": method.process,
        "output": method.output,
        "bos_token_id": own.tokenizer.bos,
        "eos_token_id": own.tokenizer.eos,
        "mask_token_id": method.vocabulary.mask if method.has_mask_token else None,
        "tie_word_embeddings": False,
        "use_cache": False,
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a JSON object")
    return document


def read_model(path: Path, averaged: bool) -> Found:
    """A folder, or one file of it, or a checkpoint. What a file is, its content decides."""
    file = _weights_in(path) if path.is_dir() else _weights_in(path.parent) if path.name == CONFIG else path
    if (file.parent / UNFINISHED).exists() and not (file.parent / CONFIG).exists():
        raise UserError(f"the export to {file.parent} was cut short; run that export again")
    if file.name.endswith(".index.json"):
        return _with_config(_read_safetensors(_shards(file)), file.parent)
    if not _start_of(file).startswith(b"PK\x03\x04"):
        return _with_config(_read_safetensors([file]), file.parent)
    found = read_checkpoint(file, averaged)
    return _with_config(found, file.parent) if file.name in WEIGHT_FILES else found


def _weights_in(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    others = sorted(each for kind in ("*.ckpt", "*/*.ckpt", "*.safetensors") for each in folder.glob(kind))
    advice = f"name a file, such as {others[0]}" if others else "give a hub folder or a .ckpt file"
    raise UserError(f"{folder} has no {WEIGHTS}; {advice}")


def _start_of(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(64)


def shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise UserError(f"{index}: weight_map must give each tensor a file in the same folder")
    return sorted(set(names))


def _shards(index: Path) -> list[Path]:
    return [index.parent / name for name in shard_names(index)]


def _read_safetensors(files: list[Path]) -> Found:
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
    return Found("hub", sha256_of(files), Claims(), tensors)


def _diagnose(start: bytes, error: Exception) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start[8:9] == b"{":
        return f"it is cut short or damaged ({error}); download it again"
    if start.startswith(b"\x80"):
        return "it is a bare pickle, or was saved by a torch older than 1.6; only zip checkpoints are read"
    return "it is neither a safetensors file nor a checkpoint that torch.save wrote"


def _with_config(found: Found, folder: Path) -> Found:
    path = folder / CONFIG
    config = read_json(path) if path.exists() else {}
    own = _own(config[OWN_KEY], path) if OWN_KEY in config else None
    stated = {key: config.get(key) for key in Claims.model_fields}
    claims = validate(
        Claims, {**stated, "method": own.objective if own else _method(config, path)}, str(path)
    )
    return dataclasses.replace(found, layout="hub", claims=claims, own=own, folder=folder)


def _own(record: Any, path: Path) -> Own:
    if isinstance(record, dict) and record.get("version", 1) not in (1, 2, 3):
        raise UserError(
            f"{path} has version {record['version']} of {OWN_KEY}, and this release reads up to 3; "
            "upgrade duo-scale"
        )
    return validate(Own, record, f"{OWN_KEY} in {path}")


def _method(config: dict[str, Any], path: Path) -> dict[str, Any] | None:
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
