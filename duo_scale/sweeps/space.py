"""From a sweep to its trials: one for each setting and seed. Refuses a space that cannot be searched."""

import hashlib
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from duo_scale.config.overrides import apply_overrides, nest
from duo_scale.config.recipe import Recipe
from duo_scale.config.sweep import Axis, Sweep
from duo_scale.config.yaml_files import Tree
from duo_scale.errors import UserError
from duo_scale.recipes.components import traits_of
from duo_scale.recipes.resolve import is_setting_in, resolve
from duo_scale.registry.sweeps import UNUSED, Choices, Label, Trial, format_label, format_labels

_MOST_TRIALS = 1000
# After so many draws in a row that give nothing new, a space is taken to hold no more. A draw that repeats
# an earlier one costs little; one that only has the same effect must be resolved first.
_MOST_EQUAL_DRAWS = 20 * _MOST_TRIALS
_MOST_IDLE_DRAWS = 500
_LONGEST_SETTING_NAME = 88
# A sweep may vary these sections of a recipe.
_EXPERIMENT = ("data", "model", "objective", "train", "distill", "start_from")
_FINAL_TAU = "objective.curriculum.final_tau"
# The axis whose values each change several of those together.
_WHOLE = "recipe"
# Variances and sample text are what a sweep is read by, so it turns them on.
_WATCHED = {"variance_batches": 8, "sample_texts": 2}

# One value of an axis: its label, and what the recipe is given.
Option = tuple[Label, Any]


def trials_of(recipe: Recipe, chosen: Mapping[str, Choices] | None = None) -> list[Trial]:
    """Lists every setting with the first seed, then with the next, so that a budget cuts seeds first.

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
        settings = _searched_settings(recipe, settings, chosen or {})
    trials = [setting.with_seed(seed) for seed in sweep.seeds for setting in settings]
    return trials[: sweep.budget.trials]


def _searched_settings(recipe: Recipe, draws: list[Trial], chosen: Mapping[str, Choices]) -> list[Trial]:
    """Numbers a search's settings. A random draw stands in for each one that it has yet to choose."""
    settings = []
    for number, draw in enumerate(draws, 1):
        name = f"{recipe.name[: _LONGEST_SETTING_NAME - 4]}.{number:03d}"
        if name in chosen:
            settings.append(chosen_trial(recipe, name, chosen[name]))
        else:
            settings.append(_named(draw, name, is_open=True))
    return settings


def random_choices(recipe: Recipe) -> Iterator[Choices]:
    """Yields the distinct settings that a random search would try, as a search names them."""
    assert recipe.sweep is not None
    for options, _ in _settings(recipe, recipe.sweep):
        axes = zip(recipe.sweep.space.items(), options, strict=True)
        yield {key: label if axis.span else format_label(label) for (key, axis), (label, _) in axes}


def chosen_trial(recipe: Recipe, setting: str, choices: Choices) -> Trial:
    """Returns the trial that a search's choices stand for, under the name `setting`."""
    assert recipe.sweep is not None
    options = []
    for key, axis in recipe.sweep.space.items():
        listed = {format_label(label): (label, value) for label, value in listed_options(axis)}
        if choices.keys() != recipe.sweep.space.keys() or not (
            axis.span or format_label(choices[key]) in listed
        ):
            raise UserError(
                f"the search has tried {format_labels(dict(choices))}, which its space no longer has. "
                "Put that back, or give the sweep another --name"
            )
        choice = choices[key]
        options.append((choice, choice) if axis.span else listed[format_label(choice)])
    return _named(_trial(recipe, recipe.sweep, options), setting, is_open=False)


def _named(trial: Trial, setting: str, is_open: bool) -> Trial:
    recipe = trial.recipe.model_copy(update={"name": f"{setting}.seed"})
    return trial.model_copy(update={"setting": setting, "recipe": recipe, "is_open": is_open})


def teacher_of(recipe: Recipe) -> Recipe:
    """Returns the recipe of the model that a sweep of distillation trains first, if it is given none."""
    return recipe.model_copy(update={"name": f"{recipe.name[:92]}-teacher", "sweep": None})


def _check_keys(sweep: Sweep) -> None:
    for key in _keys_changed(sweep):
        section = key.partition(".")[0]
        if section not in _EXPERIMENT or (section == "distill") != sweep.distils:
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
        elif axis.named and all(isinstance(changes, dict) for changes in axis.named.values()):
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
    """Returns the trial, still without a seed, that has one option of each axis."""
    tree = recipe.model_dump(mode="json", exclude={"sweep"})
    if not sweep.distils:
        tree["cadence"] |= {key: value for key, value in _WATCHED.items() if tree["cadence"][key] is None}
    changes = {key: value for key, (_, value) in zip(sweep.space, options, strict=True)}
    tree, unused = _changed(tree, changes)
    labels = {}
    for name, key, (label, _) in zip(_short_names(list(sweep.space)), sweep.space, options, strict=True):
        labels[name] = UNUSED if key in unused else label
    own = resolve(tree, f"the sweep's setting {format_labels(labels)} is impossible")
    run_labels = dict(labels)
    if sweep.distils:
        # Settings that differ only in their number of rounds have the same runs, as far as each goes.
        run_labels.pop("rounds", None)
    own = own.model_copy(update={"name": f"{_setting_name(recipe.name, run_labels)}.seed"})
    trial = Trial(setting=_setting_name(recipe.name, labels), labels=labels, recipe=own)
    if not sweep.distils:
        return trial
    distiller = traits_of(own).distiller if own.distill else None
    if not distiller:
        raise UserError("a sweep of distillation needs a distill section, and a method that can be distilled")
    teacher = sweep.teacher or f"{teacher_of(recipe).name}@{recipe.train.steps}"
    return trial.model_copy(
        update={"teacher": teacher, "distiller": distiller, "recipe": own.for_each_distiller[0]}
    )


def _changed(tree: Tree, changes: dict[str, Any]) -> tuple[Tree, set[str]]:
    """Applies one setting, and returns the keys that have no effect in it."""
    unused: set[str] = set()
    turned_off: list[str] = []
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
    """Yields the dotted prefix of each section that these changes turn off."""
    for key, value in tree.items():
        if value is None:
            yield f"{prefix}{key}."
        elif isinstance(value, dict):
            yield from _nulls_in(value, f"{prefix}{key}.")


def _points(sweep: Sweep, seed: int) -> Iterator[tuple[Option, ...]]:
    if sweep.search == "grid":
        return itertools.product(*map(listed_options, sweep.space.values()))
    return _distinct_draws(sweep, seed)


def _distinct_draws(sweep: Sweep, seed: int) -> Iterator[tuple[Option, ...]]:
    """Yields random options for all axes, never the same twice, until new ones stop coming."""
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


def listed_options(axis: Axis) -> list[Option]:
    """Returns the options of an axis that lists its values. A range has none."""
    return list(axis.named.items()) if axis.named else [(_label(value), value) for value in axis.values or ()]


def _drawn(axis: Axis, generator: random.Random) -> Option:
    # Of a generator's methods, only `random()` keeps its sequence from one Python to the next.
    share = generator.random()
    if axis.span is None:
        options = listed_options(axis)
        return options[int(share * len(options))]
    low, high = axis.span
    if axis.integers:
        value = low + math.floor(share * (high - low + 1))
    elif axis.log_uniform:
        value = rounded_into(axis.span, low * (high / low) ** share)
    else:
        value = rounded_into(axis.span, low + (high - low) * share)
    return value, value


def rounded_into(span: tuple[float, float], value: float) -> float:
    """Rounds a value to three significant digits, without leaving its range."""
    low, high = span
    return min(high, max(low, float(f"{value:.3g}")))


def _label(value: Any) -> Label:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str):
        # YAML reads 1e-3 as text, which a recipe then takes for the number.
        return float(value) if re.fullmatch(r"[0-9.]+[eE][-+]?[0-9]+", value) else value
    return " ".join(re.sub(r'[{}\[\]":,]', " ", json.dumps(value, default=str)).split())


def _short_names(keys: list[str]) -> list[str]:
    """Shortens each dotted key to its last part, unless another key ends the same way."""
    ends = [key.rpartition(".")[2] for key in keys]
    return [end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)]


def _setting_name(sweep: str, labels: dict[str, Label]) -> str:
    """Returns a name that suits a run. One that is too long is cut, and ends in its hash."""
    parts = (
        re.sub(r"[^A-Za-z0-9.-]+", "_", f"{name}_{format_label(label)}")
        for name, label in labels.items()
        if label != UNUSED
    )
    name = ".".join([sweep, *parts])
    if len(name) > _LONGEST_SETTING_NAME:
        name = f"{name[: _LONGEST_SETTING_NAME - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    return name
