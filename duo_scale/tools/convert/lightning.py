"""The authors' Lightning checkpoints, and bare state dicts."""

import zipfile
from pathlib import Path
from typing import Any

from torch import Tensor

from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.tools.convert.layout import ModelFiles, StatedSettings, Weights, sha256_of, uncompiled
from duo_scale.tools.convert.safe_unpickling import Archive, look_up, mapping

# Our kind for each `algo.name` of Duo's code, and each `parameterization` of MDLM's.
_KINDS = {
    **dict.fromkeys(("duo", "duo_base", "distillation", "ot-finetune"), "duo"),
    **dict.fromkeys(("mdlm", "subs"), "mdlm"),
    "ar": "ar",
    "sedd": "sedd-absorb",
    "d3pm": "d3pm-absorb",
}
# α = 1 − 0.999t, as Duo's code and MDLM's write it.
_OUR_SCHEDULE = ("log-linear", "loglinear")


def read_checkpoint(path: Path, averaged: bool) -> ModelFiles:
    """Reads a file that torch.save wrote and, if `averaged`, the moving averages in it."""
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file)
            tensors = _tensors(archive, path)
            averages = _averages(archive, path) if averaged else None
    except UserError:
        raise
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        cause = "it is cut short or damaged" if isinstance(error, zipfile.BadZipFile) else error
        raise UserError(f"cannot read the checkpoint {path}: {cause or type(error).__name__}") from None
    settings = look_up(archive.content, "hyper_parameters")
    config = look_up(settings, "config") or settings
    stated = _stated_settings(config, path)
    schedule = look_up(config, "noise.type")
    other = schedule if isinstance(schedule, str) and schedule not in _OUR_SCHEDULE else None
    return ModelFiles("lightning", sha256_of([path]), stated, tensors, averages, other_schedule=other)


def _tensor(archive: Archive, node: Any, name: str, path: Path) -> Tensor:
    if (tensor := archive.tensor(node)) is None:
        raise UserError(f"{path}: {name} is not a tensor of floating-point numbers")
    return tensor


def _tensors(archive: Archive, path: Path) -> Weights:
    content = mapping(archive.content)
    is_bare = any(isinstance(name, str) and name.endswith(".weight") for name in content)
    state = content if is_bare else mapping(content.get("state_dict"))
    if not state:
        raise UserError(f"{path} has no state_dict, so it is not a checkpoint of the authors' code")
    # The authors' loader drops a distillation's teacher too.
    return {
        name: _tensor(archive, node, name, path)
        for name, node in state.items()
        if not uncompiled(name).startswith("teacher.")
    }


def _averages(archive: Archive, path: Path) -> list[Tensor] | None:
    if look_up(archive.content, "ema") is None:
        return None
    nodes = look_up(archive.content, "ema.shadow_params")
    if not isinstance(nodes, list | tuple):
        raise UserError(f"{path}: ema.shadow_params is not a list; --no-ema takes the raw weights")
    return [_tensor(archive, node, f"ema.shadow_params[{index}]", path) for index, node in enumerate(nodes)]


def _stated_settings(config: Any, path: Path) -> StatedSettings:
    keys = {"n_heads": "n_heads", "n_blocks": "n_blocks", "model_length": "length", "dropout": "dropout"}
    stated = {ours: look_up(config, f"model.{theirs}") for ours, theirs in keys.items()}
    return validate(StatedSettings, {**stated, "method": _method(config)}, f"hyper_parameters of {path}")


def _method(config: Any) -> dict[str, Any] | None:
    """Returns the method that the hyperparameters describe, or None if it is not one that we know."""
    # MDLM's code has at the top what Duo's has under `algo`.
    algorithm = look_up(config, "algo") or config
    name = look_up(config, "algo.name") or look_up(config, "parameterization")
    kind = _KINDS.get(name) if isinstance(name, str) else None
    if kind == "mdlm":
        return {"kind": kind, "time_conditioning": look_up(algorithm, "time_conditioning") is True}
    if kind == "d3pm-absorb" and (levels := look_up(algorithm, "T")):
        return {"kind": kind, "levels": levels}
    return {"kind": kind} if kind else None
