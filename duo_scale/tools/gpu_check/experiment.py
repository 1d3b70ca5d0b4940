"""What the acceptance test trains: the recipe `owt`, cut to a few steps, on text that is at hand."""

import json
from pathlib import Path

import torch

from duo_scale.backends.base import CPU_WORKERS, WorkerSpec
from duo_scale.config.overrides import merge
from duo_scale.config.yaml_files import Tree
from duo_scale.data.sources.builtin import python_docs
from duo_scale.data.tokenizer import train_bpe
from duo_scale.recipes.load import load_recipe

NAME = "gpu-check"
# This is GPT-2's size with the paper's padding token.
VOCABULARY = 50258
STEPS = 30
CURRICULUM_STEPS = 15

_ROWS_A_WORKER = 8
_MOST_DOCUMENTS = 20_000
_LEARNT_TOKENS = 8192
# On a CPU only the network and its rows shrink. The rate rises, so that so narrow a network learns as much.
_ON_A_CPU: Tree = {
    "data": {"length": 32},
    "model": {"width": 32, "blocks": 2, "heads": 2, "time_width": 16},
    "train": {"lr": 0.01},
}


def visible_workers() -> WorkerSpec:
    """Returns one worker for each GPU, or a few on the CPU if there is none."""
    if torch.cuda.is_available():
        return WorkerSpec("cuda", torch.cuda.device_count())
    return WorkerSpec("cpu", CPU_WORKERS)


def changes_for(spec: WorkerSpec) -> Tree:
    """Returns the changes to `owt` that suit these workers. On GPUs the network stays the paper's."""
    changes = {"resources": {"device": spec.device, "workers": spec.workers}}
    return changes if spec.device == "cuda" else changes | _ON_A_CPU


def write_recipe(folder: Path, spec: WorkerSpec, data: str) -> Path:
    """Writes the recipe of a short `reproduce`, with its tokenizer."""
    batch = _ROWS_A_WORKER * spec.workers
    recipe = {
        "extends": "owt",
        "name": NAME,
        "data": {
            "train": [{"url": data, "limit": _MOST_DOCUMENTS}],
            "hold_out": 0.05,
            "tokenizer": str(_write_tokenizer(folder)),
        },
        "objective": {"curriculum": {"steps": CURRICULUM_STEPS}},
        "train": {"steps": STEPS, "batch": batch, "warmup": 5},
        "distill": {"rounds": 1, "steps": 4, "batch": batch, "warmup": 2},
        # The paper's judge and its zero-shot sets would have to be downloaded.
        "evaluate": {
            "sample_steps": [8],
            "samples": batch,
            "judge": None,
            "zero_shot": dict.fromkeys(load_recipe("owt").evaluate.zero_shot),
        },
        "cadence": {"log_every": 1, "checkpoint_every": 10, "validation_rows": batch, "keep": 1},
        # One shape for every stage is compiled once.
        "resources": {"micro_batch": _ROWS_A_WORKER},
    }
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(merge(recipe, changes_for(spec))))
    return path


def _write_tokenizer(folder: Path) -> Path:
    """GPT-2's tokenizer needs a download, so a small byte-level BPE is filled up to its size."""
    definition = json.loads(train_bpe(f"bpe:{_LEARNT_TOKENS}", python_docs()).definition)
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<unused{number}>": number for number in range(len(vocabulary), VOCABULARY)}
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(definition))
    return path
