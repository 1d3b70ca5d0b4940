"""From a tree of settings to a recipe in which every component is found, checked and complete."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from duo_scale.config.choice import Choice
from duo_scale.config.overrides import DEFAULT_KINDS
from duo_scale.config.recipe import Recipe
from duo_scale.config.training import Distillation
from duo_scale.config.validation import validate
from duo_scale.config.yaml_files import Tree, parse_yaml
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.errors import UserError
from duo_scale.evaluation.metrics import Metric
from duo_scale.methods.base import Method
from duo_scale.methods.distiller import Distiller
from duo_scale.methods.suitability import sampler_mismatch
from duo_scale.models.network import Architecture
from duo_scale.models.output_layer import OutputLayer
from duo_scale.models.parameters import gathered_groups, tied_to_the_rest
from duo_scale.recipes.components import (
    build,
    choose,
    class_of,
    compares,
    is_pretrained,
    kinds_of,
    method_of,
    suits,
)
from duo_scale.recipes.distillation import complete_distillation
from duo_scale.recipes.plugins import load_plugin
from duo_scale.registry.traits import MethodTraits
from duo_scale.sampling.base import Sampler, Vocabulary
from duo_scale.training.callbacks import Callback
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule

_ROLES: dict[str, Any] = {
    "objective": Method,
    "model": Architecture,
    "train.optimizer": Optimizer,
    "train.schedule": Schedule,
    "distill.optimizer": Optimizer,
    "distill.schedule": Schedule,
    "evaluate.samplers": Sampler,
    "evaluate.metrics": Metric,
    "cadence.callbacks": Callback,
    "sweep.rank.metric": Metric,
}


def plugins_named(tree: Tree, subject: str) -> list[str]:
    named = tree.get("plugins") or []
    named = [named] if isinstance(named, str) else named
    if not isinstance(named, list | tuple) or not all(isinstance(each, str) for each in named):
        raise UserError(f"{subject}: plugins must be a list of files, folders or modules")
    return list(named)


def resolve(tree: Tree, subject: str) -> Recipe:
    plugins = list(dict.fromkeys(map(load_plugin, plugins_named(tree, subject))))
    recipe = validate(Recipe, {**tree, "plugins": plugins}, subject)
    for key, role in _ROLES.items():
        if key.startswith("distill."):
            continue
        complete = functools.partial(choose, role, plugins=plugins, subject=subject, key=key)
        recipe = _changed(recipe, key.split("."), complete)
    plan = recipe.evaluate
    needing = [*(each.kind for each in plan.metrics if compares(each)), *["a frontier"] * bool(plan.frontier)]
    if needing and plan.sample_steps and plan.judge is None:
        raise UserError(f"{subject}: evaluate: {needing[0]} needs a judge")
    _check_start(recipe, subject)
    if recipe.objective.plugin or recipe.model.plugin:
        _check_plugins(recipe)
    return recipe.model_copy(update={"distill": complete_distillation(recipe, plugins, subject)})


def _check_start(recipe: Recipe, subject: str) -> None:
    source = recipe.model.settings["source"] if is_pretrained(recipe) else None
    if not recipe.train.steps and (recipe.parent or recipe.sweep or not source):
        raise UserError(f"{subject}: train.steps must be greater than 0, except to keep a pretrained network")
    if source and not (
        recipe.data.tokenizer == source or recipe.data.tokenizer.startswith(RUN_TOKENIZER_PREFIX)
    ):
        raise UserError(
            f"{subject}: the network {recipe.model.kind} reads the tokens of {source}, and data.tokenizer is "
            f"{recipe.data.tokenizer}. Set it to the same, as the recipe lm1b does"
        )


def is_setting_in(tree: Tree, key: str) -> bool:
    """False if the key lies in a component whose chosen kind lacks it."""
    roles = _ROLES | {"distill": Distiller}
    section = next((each for each in roles if key.startswith(f"{each}.")), None)
    name = key.removeprefix(f"{section}.").partition(".")[0]
    common = Distillation.model_fields if section == "distill" else Choice.model_fields
    if section is None or name in common:
        return True
    chosen: Any = tree
    for step in section.split("."):
        chosen = (chosen or {}).get(step)
    kind = chosen if isinstance(chosen, str) else (chosen or {}).get("kind", DEFAULT_KINDS.get(section))
    origins = [None, *map(load_plugin, plugins_named(tree, key))]
    found = [each for origin in origins for each in kinds_of(roles[section], origin) if each.kind == kind]
    return not found or name in {field.name for field in dataclasses.fields(found[0])}


def _changed(value: Any, path: list[str], change: Callable[[Choice], Choice]) -> Any:
    if not path:
        return tuple(map(change, value)) if isinstance(value, tuple) else value and change(value)
    return value and value.model_copy(update={path[0]: _changed(getattr(value, path[0]), path[1:], change)})


def _check_plugins(recipe: Recipe) -> None:
    """Finds now what would otherwise fail after the queue, or at the first checkpoint."""
    kind = class_of(Method, recipe.objective)
    if lacking := [name for name in ("process", "sampler") if not getattr(kind, name, None)]:
        raise UserError(f"the method {kind.kind} lacks {' and '.join(lacking)}")
    if hasattr(kind, "distillation"):
        raise UserError(f"the method {kind.kind} defines distillation; move it into an ext.Distiller")
    validate(
        MethodTraits,
        {name: getattr(kind, name) for name in MethodTraits.model_fields},
        f"the method {kind.kind}",
    )
    with torch.device("meta"):
        network = method_of(recipe, Vocabulary(2)).network()
    name = f"the network {recipe.model.kind}"
    if not isinstance(getattr(network, "output_layer", None), OutputLayer):
        raise UserError(f"{name} needs an OutputLayer as its output_layer")
    parameters = dict(network.named_parameters(remove_duplicate=False))
    if unsaved := network.state_dict().keys() - parameters.keys():
        raise UserError(
            f"{name} has {min(unsaved)}, a persistent buffer, which no checkpoint holds. "
            "Make it a parameter or, if it is a constant, a buffer with persistent=False"
        )
    for group in gathered_groups(network):
        if tied := tied_to_the_rest(network, group):
            first = next(key for key, parameter in parameters.items() if parameter in tied)
            raise UserError(
                f"{name} shares {first} between a unit and another part. Units are sharded one by one, so "
                "only the output layer and the layers outside the units may be tied"
            )


def choose_sampler(
    wanted: str | Tree | Choice | None, recipe: Recipe, plugins: Sequence[str] = ()
) -> Choice | None:
    """Returns the checked choice of a sampler for the recipe's method, or None if it is the method's own."""
    if wanted is None:
        return None
    choice = _chosen(Sampler, wanted, recipe, plugins)
    method = class_of(Method, recipe.objective)
    if not suits(choice, recipe):
        reason = sampler_mismatch(class_of(Sampler, choice), method)
        raise UserError(
            f"the sampler {choice.kind} does not suit {method.title}: {reason}. "
            f"Leave it out to use the method's own, {method.sampler.kind}"
        )
    return None if build(Sampler, choice) == method.sampler() else choice


def choose_metric(wanted: str | Tree, recipe: Recipe, plugins: Sequence[str] = ()) -> Choice:
    return _chosen(Metric, wanted, recipe, plugins)


def _chosen(role: Any, wanted: str | Tree | Choice, recipe: Recipe, plugins: Sequence[str]) -> Choice:
    """Looks in the plug-ins that are named now before it looks in those that the run was trained with."""
    subject = f"--{role.role}"
    choice = validate(Choice, parse_yaml(wanted, subject) if isinstance(wanted, str) else wanted, subject)
    is_found = any(each.kind == choice.kind for origin in (None, *plugins) for each in kinds_of(role, origin))
    return choose(role, choice, plugins if is_found else [*plugins, *recipe.plugins], subject, role.role)
