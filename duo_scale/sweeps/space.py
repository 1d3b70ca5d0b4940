"""From a sweep to its trials: one for each setting and seed. Refuses a space that cannot be searched."""

import hashlib
import itertools
import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from duo_scale.config.overrides import apply_overrides, nest
from duo_scale.config.recipe import Recipe
from duo_scale.config.sweep import Axis, Sweep
from duo_scale.config.trial import UNUSED, Choices, Label, Trial, format_label, format_labels
from duo_scale.config.yaml_files import Tree
from duo_scale.errors import UserError
from duo_scale.recipes.components import traits_of
from duo_scale.recipes.resolve import is_setting_in, resolve

_MOST_TRIALS = 1000
# After so many draws in a row that give nothing new, a space is taken to hold no more. A draw that repeats
# an earlier one costs little; one that only has the same effect must be resolved first.
_MOST_EQUAL_DRAWS = 20 * _MOST_TRIALS
_MOST_IDLE_DRAWS = 500
_LONGEST_SETTING_NAME = 88
_EXPERIMENT = ("data", "model", "objective", "train", "distill", "start_from")
_FINAL_TAU = "objective.curriculum.final_tau"
# The axis whose values each change several of those together.
_WHOLE = "recipe"
# Variances and sample text are what a sweep is read by, so it turns them on.
_WATCHED = {"variance_batches": 8, "sample_texts": 2}

Option = tuple[Label, Any]


def trials_of(recipe: Recipe, chosen: Mapping[str, Choices] | None = None) -> list[Trial]:
    """Every setting with the first seed, then with the next: a budget then cuts seeds, and not settings.

    `chosen` holds, by setting, what a search has chosen so far.
    """
    sweep = recipe.sweep
    if sweep is None:
        raise UserError(f"recipe {recipe.name} has no sweep section; see docs/sweeps.md, or try sweep-quick")
    _check_keys(sweep)
    settings = [trial for _, trial in _settings(recipe, sweep)]
    if len(settings) * len(sweep.seeds) > _MOST_TRIALS:
        raise UserError(f"the sweep has over {_MOST_TRIALS} trials; use fewer values, or search: random")
    if sweep.search == "optuna":
        names = [
            f"{recipe.name[: _LONGEST_SETTING_NAME - 4]}.{number + 1:03d}" for number in range(len(settings))
        ]
        settings = [
            chosen_trial(recipe, name, chosen[name])
            if chosen and name in chosen
            else _named(draw, name, True)
            for name, draw in zip(names, settings, strict=True)
        ]
    return [each.with_seed(seed) for seed in sweep.seeds for each in settings][: sweep.budget.trials]


def random_choices(recipe: Recipe) -> Iterator[Choices]:
    """Yields the distinct settings that a random search would try, as a search names them."""
    assert recipe.sweep is not None
    for options, _ in _settings(recipe, recipe.sweep):
        axes = zip(recipe.sweep.space.items(), options, strict=True)
        yield {key: label if axis.span else format_label(label) for (key, axis), (label, _) in axes}


def chosen_trial(recipe: Recipe, setting: str, choices: Choices) -> Trial:
    assert recipe.sweep is not None
    options = []
    for key, axis in recipe.sweep.space.items():
        listed = {format_label(label): (label, value) for label, value in listed_in(axis)}
        if choices.keys() != recipe.sweep.space.keys() or not (
            axis.span or format_label(choices[key]) in listed
        ):
            raise UserError(
                f"the search has tried {format_labels(dict(choices))}, which its space no longer has. "
                "Put that back, or give the sweep another --name"
            )
        options.append((choices[key], choices[key]) if axis.span else listed[format_label(choices[key])])
    return _named(_trial(recipe, recipe.sweep, options), setting, False)


def _named(trial: Trial, setting: str, is_open: bool) -> Trial:
    recipe = trial.recipe.model_copy(update={"name": f"{setting}.seed"})
    return trial.model_copy(update={"setting": setting, "recipe": recipe, "is_open": is_open})


def teacher_of(recipe: Recipe) -> Recipe:
    """The model that a sweep of distillation trains first, if it is given none."""
    return recipe.model_copy(update={"name": f"{recipe.name[:92]}-teacher", "sweep": None})


def _check_keys(sweep: Sweep) -> None:
    for key in _keys_changed(sweep):
        if (section := key.partition(".")[0]) not in _EXPERIMENT or (section == "distill") != sweep.distils:
            instead = "use sweep.seeds" if key == "seed" else f"choose keys under {', '.join(_EXPERIMENT)}"
            raise UserError(f"sweep.space: {key} does not tell one trained model from another; {instead}")
        if key.startswith("distill.also"):
            raise UserError(
                "sweep.space: a trial has one distiller; choose it with distill.kind, and vary its keys there"
            )
        if key in ("distill.rounds", "distill.kind") and sweep.search == "optuna":
            raise UserError(
                f"sweep.space: a trial is named after its last round, so Optuna cannot vary {key}"
            )
        if section == "data" and sweep.search == "optuna":
            raise UserError(
                "sweep.space: the data is prepared before a search begins, so Optuna cannot vary it"
            )


def _keys_changed(sweep: Sweep) -> Iterator[str]:
    for key, axis in sweep.space.items():
        if key != _WHOLE:
            yield key
        elif axis.named and all(isinstance(each, dict) for each in axis.named.values()):
            yield from (str(section) for changes in axis.named.values() for section in changes)
        else:
            raise UserError(f"sweep.space: write {_WHOLE} as {{named: {{LABEL: {{SECTION: CHANGES}}}}}}")


def _settings(recipe: Recipe, sweep: Sweep) -> list[tuple[Sequence[Option], Trial]]:
    """Lists the distinct settings. A search that draws one twice draws again, until it has its points."""
    wanted = min(sweep.points or math.inf, _MOST_TRIALS + 1)
    settings: dict[str, tuple[Sequence[Option], Trial]] = {}
    experiments: set[str] = set()
    used: set[str] = set()
    repeats = 0
    for options in _points(sweep, recipe.seed):
        trial = _trial(recipe, sweep, options)
        experiment = trial.recipe.model_dump_json(exclude={"name"})
        used |= {
            key for key, label in zip(sweep.space, trial.labels.values(), strict=True) if label != UNUSED
        }
        if experiment in experiments:
            repeats += 1
        elif trial.setting in settings:
            raise UserError(
                f"two settings of the sweep would both be called {trial.setting}; "
                "tell them apart with `named`"
            )
        else:
            repeats = 0
            experiments.add(experiment)
            settings[trial.setting] = options, trial
        if len(settings) == wanted or (sweep.points and repeats == _MOST_IDLE_DRAWS):
            break
    if idle := sweep.space.keys() - used:
        raise UserError(f"sweep.space: {min(idle)} is unknown, or has no effect in any of the settings")
    return list(settings.values())


def _trial(recipe: Recipe, sweep: Sweep, options: Sequence[Option]) -> Trial:
    tree = recipe.model_dump(mode="json", exclude={"sweep"})
    if not sweep.distils:
        tree["cadence"] |= {key: value for key, value in _WATCHED.items() if tree["cadence"][key] is None}
    tree, unused = _changed(tree, {key: value for key, (_, value) in zip(sweep.space, options, strict=True)})
    labels = {
        name: UNUSED if key in unused else label
        for name, key, (label, _) in zip(_short_names(list(sweep.space)), sweep.space, options, strict=True)
    }
    own = resolve(tree, f"the sweep's setting {format_labels(labels)} is impossible")
    # Settings that differ only in their number of rounds have the same runs, as far as each goes.
    name = _setting_name(
        recipe.name, {key: label for key, label in labels.items() if key != "rounds" or not sweep.distils}
    )
    own = own.model_copy(update={"name": f"{name}.seed"})
    trial = Trial(setting=_setting_name(recipe.name, labels), labels=labels, recipe=own)
    if not sweep.distils:
        return trial
    if not (own.distill and (distiller := traits_of(own).distiller)):
        raise UserError("a sweep of distillation needs a distill section, and a method that can be distilled")
    teacher = sweep.teacher or f"{teacher_of(recipe).name}@{recipe.train.steps}"
    return trial.model_copy(
        update={"teacher": teacher, "distiller": distiller, "recipe": own.for_each_distiller[0]}
    )


def _changed(tree: Tree, changes: dict[str, Any]) -> tuple[Tree, set[str]]:
    """Applies one setting, and returns the keys that have no effect in it."""
    unused, turned_off = set[str](), list[str]()
    # A section's own value comes first, and then its kind, or they would undo the keys inside it.
    for key in sorted(changes, key=lambda key: (key != _WHOLE, key.count("."), not key.endswith(".kind"))):
        if key.startswith(tuple(turned_off)) or not is_setting_in(tree, key):
            unused.add(key)
        else:
            change = changes[key] if key == _WHOLE else nest(key, changes[key])
            tree = apply_overrides(tree, [change])
            turned_off += _nulls_in(change, "")
    curriculum = tree["objective"].get("curriculum") if isinstance(tree["objective"], dict) else None
    if isinstance(curriculum, dict) and curriculum.get("schedule", "constant") == "constant":
        tree = apply_overrides(tree, [nest(_FINAL_TAU, 0.0)])
        unused.add(_FINAL_TAU)
    return tree, unused


def _nulls_in(tree: Tree, prefix: str) -> Iterator[str]:
    for key, value in tree.items():
        if value is None:
            yield f"{prefix}{key}."
        elif isinstance(value, dict):
            yield from _nulls_in(value, f"{prefix}{key}.")


def _points(sweep: Sweep, seed: int) -> Iterator[tuple[Option, ...]]:
    if sweep.search == "grid":
        return itertools.product(*map(listed_in, sweep.space.values()))
    return _distinct_draws(sweep, seed)


def _distinct_draws(sweep: Sweep, seed: int) -> Iterator[tuple[Option, ...]]:
    seen: set[str] = set()
    latest_new = 0
    for number in itertools.count():
        # Each draw has its own generator, so asking for more points keeps the earlier ones.
        draw = tuple(
            _drawn(axis, random.Random(f"{seed} {number} {key}")) for key, axis in sweep.space.items()
        )
        if repr(draw) not in seen:
            seen.add(repr(draw))
            latest_new = number
            yield draw
        elif number - latest_new > _MOST_EQUAL_DRAWS:
            return


def listed_in(axis: Axis) -> list[Option]:
    return list(axis.named.items()) if axis.named else [(_label(value), value) for value in axis.values or ()]


def _drawn(axis: Axis, chance: random.Random) -> Option:
    """Only `random()` keeps its sequence from one Python to the next."""
    share = chance.random()
    if axis.span is None:
        return listed_in(axis)[int(share * len(listed_in(axis)))]
    low, high = axis.span
    if axis.integers:
        value = low + math.floor(share * (high - low + 1))
    else:
        exact = low * (high / low) ** share if axis.log_uniform else low + (high - low) * share
        value = min(high, max(low, float(f"{exact:.3g}")))
    return value, value


def _label(value: Any) -> Label:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str):
        # YAML reads 1e-3 as text, which a recipe then takes for the number.
        return float(value) if re.fullmatch(r"[0-9.]+[eE][-+]?[0-9]+", value) else value
    return " ".join(re.sub(r'[{}\[\]":,]', " ", json.dumps(value, default=str)).split())


def _short_names(keys: list[str]) -> list[str]:
    ends = Counter(key.rpartition(".")[2] for key in keys)
    return [end if ends[end := key.rpartition(".")[2]] == 1 else key for key in keys]


def _setting_name(sweep: str, labels: dict[str, Label]) -> str:
    parts = (
        re.sub(r"[^A-Za-z0-9.-]+", "_", f"{name}_{format_label(label)}")
        for name, label in labels.items()
        if label != UNUSED
    )
    name = ".".join([sweep, *parts])
    if len(name) > _LONGEST_SETTING_NAME:
        name = f"{name[: _LONGEST_SETTING_NAME - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    return name
