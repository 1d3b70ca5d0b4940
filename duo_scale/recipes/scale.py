"""A recipe made small: the same tasks in the same order, as a rehearsal."""

import math
from dataclasses import dataclass
from typing import Any

from duo_scale.config.recipe import OWN_JUDGE, Recipe, Scale
from duo_scale.config.source import Source
from duo_scale.config.sweep import Sweep
from duo_scale.config.training import Distillation
from duo_scale.config.yaml_files import Tree
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.recipes.components import is_pretrained, least_samples, traits_of
from duo_scale.recipes.load import baseline_of, variations_of


@dataclass(frozen=True)
class _Size:
    """The most that a recipe may have at one scale, and the settings that the scale imposes."""

    documents: int
    steps: int
    batch: int
    settings: Tree


_STEP_KEYS = ("steps", "warmup")
# These count the steps of a sampler, and not of training.
_SAMPLING_KEYS = ("sample_steps", "sampling_steps")
_SIZES: dict[Scale, _Size] = {
    # A minute or two on a laptop.
    "tiny": _Size(
        documents=1000,
        steps=100,
        batch=8,
        settings={
            "data": {"tokenizer": "bpe:512", "length": 32},
            "model": {"width": 32, "blocks": 1, "heads": 2, "time_width": 16},
            "train": {"lr": 0.01},
            "evaluate": {"sample_steps": [2, 8], "samples": 8},
            "resources": {"device": "auto", "compile": "none"},
        },
    ),
    # The real network, tokenizer and rows, so that memory and speed can be read off before the real run.
    "small": _Size(
        documents=100_000,
        steps=2000,
        batch=512,
        settings={"evaluate": {"sample_steps": [8, 32], "samples": 32}},
    ),
}


def scaling(recipe: Recipe, scale: Scale) -> list[Tree]:
    """Returns the overrides that shrink a recipe. The curriculum keeps its share of the steps."""
    size = _SIZES[scale]
    steps = min(size.steps, recipe.train.steps)
    batch = min(size.batch, recipe.train.batch)
    share = steps / max(1, recipe.train.steps)
    interval = max(1, math.ceil(steps / 10))
    few = size.documents // 10
    changes: Tree = {
        "name": recipe.name_with(scale, 80),
        "scale": scale,
        "data": {
            "train": _limited(recipe.data.train, size.documents),
            "validation": _limited(recipe.data.validation, few),
            "hold_out": 0.05,
        },
        "train": {"steps": steps, "batch": batch, "warmup": min(recipe.train.warmup, interval)},
        "evaluate": {
            "zero_shot": {name: _limited(sources, few) for name, sources in recipe.evaluate.zero_shot.items()}
        },
        "cadence": {
            "log_every": math.ceil(interval / 5),
            "checkpoint_every": interval,
            "validate_every": 5 * interval,
            "validation_rows": 8 * batch,
        },
    }
    if curriculum := recipe.curriculum:
        changes["objective"] = {"curriculum": {"steps": round(curriculum.steps * share)}}

    def shortened(distill: Distillation) -> Tree:
        return {
            "steps": min(distill.steps, math.ceil(steps / 20)),
            "batch": min(distill.batch, batch),
            "warmup": min(distill.warmup, interval),
        }

    if recipe.distill:
        also = {kind: shortened(section) for kind, section in recipe.distill.also.items()}
        changes["distill"] = shortened(recipe.distill) | {"also": also}
    if recipe.evaluate.frontier:
        changes["evaluate"]["frontier"] = {"sample_steps": []}
    if scale == "tiny" and recipe.evaluate.judge:
        changes["evaluate"] |= {"judge": None if is_pretrained(recipe) else OWN_JUDGE, "judge_steps": None}
    changes["variations"] = {key: _shrink(variation, share) for key, variation in recipe.variations.items()}
    if recipe.sweep:
        changes["sweep"] = _scaled_sweep(recipe.sweep, share)
    # A rehearsal has too few samples, and too little real text, for a metric such as MAUVE.
    samples = size.settings["evaluate"]["samples"]
    metrics = [metric for metric in recipe.evaluate.metrics if least_samples(metric) <= samples]
    changes["evaluate"]["metrics"] = [metric.model_dump() for metric in metrics]
    if recipe.sweep and (metric := recipe.sweep.ranking.metric) and least_samples(metric) > samples:
        changes["sweep"]["rank"] = "bound"
    scaled = [changes, *_imposed_settings(recipe, size)]
    if traits_of(recipe).block:
        # The scale's own sampling steps are for a whole row.
        scaled.append({"evaluate": {"sample_steps": recipe.evaluate.sample_steps[:2]}})
    return scaled


def _limited(sources: tuple[Source, ...] | None, documents: int) -> list[Tree] | None:
    """Returns the sources with each cut to its first documents."""
    if sources is None:
        return None
    return [
        {**source.model_dump(exclude={"hold_out"}), "limit": min(documents, source.limit or documents)}
        for source in sources
    ]


def _imposed_settings(recipe: Recipe, size: _Size) -> list[Tree]:
    """Returns those of the scale's own settings that suit the recipe, as overrides."""
    if recipe.init_from or is_pretrained(recipe):
        # A model that exists keeps its size, and so its rate.
        return [{key: size.settings[key] for key in ("evaluate", "resources") if key in size.settings}]
    # Another network shrinks by those of the DiT's settings that it has too.
    shape = {
        key: value for key, value in size.settings.get("model", {}).items() if key in recipe.model.settings
    }
    # The tokenizer stays if it is there to match a run, or a pretrained baseline.
    others = [*(baseline_of(recipe, kind) for kind in recipe.baselines), *variations_of(recipe)]
    is_kept = recipe.data.tokenizer.startswith(RUN_TOKENIZER_PREFIX) or any(map(is_pretrained, others))
    kept = {"data": {"tokenizer": recipe.data.tokenizer}} if is_kept else {}
    return [size.settings | {"model": shape}, kept]


def _shrink(value: Any, share: float, is_steps: bool = False) -> Any:
    """Returns the settings with every count of training steps in them cut to `share`."""
    if isinstance(value, dict):
        return {key: _shrink(item, share, is_steps or _counts_steps(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shrink(item, share, is_steps) for item in value]
    return math.ceil(value * share) if is_steps and isinstance(value, int | float) else value


def _counts_steps(key: object) -> bool:
    return str(key).endswith(_STEP_KEYS) and not str(key).endswith(_SAMPLING_KEYS)


def _scaled_sweep(sweep: Sweep, share: float) -> Tree:
    space = {key: axis.model_dump(exclude_defaults=True) for key, axis in sweep.space.items()}
    changes = {"space": _shrink(space, share)}
    if sweep.asha:
        changes["asha"] = {"rungs": _shrink(sweep.asha.rungs, share, is_steps=True)}
    return changes
