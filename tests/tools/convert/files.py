"""The reference models, changed or saved again as the authors' code would save them."""

import collections
import json
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

REFERENCE = Path(__file__).parents[2] / "reference"
DUO, MDLM = REFERENCE / "duo-tiny", REFERENCE / "mdlm-tiny"
TENSORS = load_file(DUO / "model.safetensors")
ORDER = json.loads((DUO / "expected.json").read_text())["parameter_order"]
MODEL = {"n_heads": 2, "n_blocks": 2, "length": 12, "dropout": 0.1, "cond_dim": 129}


def changed(mapping, changes):
    """None removes a key."""
    return {key: value for key, value in {**mapping, **changes}.items() if value is not None}


def hub_folder(folder, tensors=None, original=DUO, **config):
    folder.mkdir()
    stated = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(changed(stated, config)))
    shutil.copyfile(original / "model.safetensors", folder / "model.safetensors")
    if tensors:
        save_file(changed(load_file(original / "model.safetensors"), tensors), folder / "model.safetensors")
    return folder


def with_vocabulary(size):
    names = "vocab_embed.embedding", "output_layer.linear.weight", "output_layer.linear.bias"
    return {f"backbone.{name}": torch.randn(size, *TENSORS[f"backbone.{name}"].shape[1:]) for name in names}


class DictConfig:
    """Pickles as OmegaConf's does: nodes under `_content`, each pointing back at its parent."""

    __module__ = "omegaconf"

    def __init__(self, content, parent=None):
        self._parent, self._metadata = parent, collections.defaultdict(dict)
        self._content = {
            key: (DictConfig if isinstance(value, dict) else AnyNode)(value, self)
            for key, value in content.items()
        }


class AnyNode:
    __module__ = "omegaconf"

    def __init__(self, value, parent):
        self._parent, self._val = parent, value


def checkpoint(path, config=None, tensors=None, **entries):
    """Its moving averages are the tensors, and its raw weights are those plus one."""
    state = changed(TENSORS, tensors or {})
    averages = [state[f"backbone.{name}"] for name in ORDER if f"backbone.{name}" in state]
    raw = {name: each if "rotary" in name else each + 1 for name, each in state.items()}
    content = {
        "global_step": 1000,
        "state_dict": collections.OrderedDict(raw),
        "ema": {"decay": 0.9999, "num_updates": 1000, "shadow_params": averages},
        "optimizer_states": [{"state": {0: {"step": torch.tensor(3), "exp_avg": torch.zeros(2)}}}],
        "hyper_parameters": {"config": DictConfig(config or {"algo": {"name": "duo"}, "model": MODEL})},
    }
    module = types.ModuleType("omegaconf")
    module.DictConfig, module.AnyNode = DictConfig, AnyNode
    with mock.patch.dict(sys.modules, omegaconf=module):
        torch.save(changed(content, entries), path)
    return path


def refusal(bench, *arguments):
    """The message of an import that must fail and leave nothing behind."""
    outcome = bench.run("import", *arguments, "--name", "refused")
    assert outcome.code == 2, outcome.err
    assert not bench.registry.root.list("")
    return outcome.err
