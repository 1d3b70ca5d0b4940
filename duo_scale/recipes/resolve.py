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
from duo_scale.recipes.plugins import load_plugin, with_notebook_components
from duo_scale.recipes.pretrained import with_source_settings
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
    """Returns the files, folders and modules that a recipe lists under `plugins`."""
    named = tree.get("plugins") or []
    if isinstance(named, str):
        return [named]
    if not isinstance(named, list | tuple) or not all(isinstance(name, str) for name in named):
        raise UserError(f"{subject}: plugins must be a list of files, folders or modules")
    return list(named)


def resolve(tree: Tree, subject: str) -> Recipe:
    """Loads the tree's plug-ins, and returns its checked recipe. `subject` names the recipe in errors."""
    plugins = list(dict.fromkeys(map(load_plugin, plugins_named(tree, subject))))
    tree = with_source_settings(tree, subject)
    recipe = validate(Recipe, {**tree, "plugins": plugins}, subject)
    for key, role in _ROLES.items():
        # `complete_distillation` does these, for each of the recipe's distillers.
        if key.startswith("distill."):
            continue
        complete = functools.partial(choose, role, plugins=plugins, subject=subject, key=key)
        recipe = _with_choices_changed(recipe, key.split("."), complete)
    _check_judge(recipe, subject)
    _check_start(recipe, subject)
    if recipe.objective.plugin or recipe.model.plugin:
        _check_plugins(recipe)
    else:
        _check_network(recipe)
    return recipe.model_copy(update={"distill": complete_distillation(recipe, plugins, subject)})


def _check_judge(recipe: Recipe, subject: str) -> None:
    """Refuses a recipe that has no judge, but asks for something that needs one."""
    evaluation = recipe.evaluate
    if evaluation.judge is not None or not evaluation.sample_steps:
        return
    for metric in evaluation.metrics:
        if compares(metric):
            raise UserError(f"{subject}: evaluate: {metric.kind} needs a judge")
    if evaluation.frontier:
        raise UserError(f"{subject}: evaluate: a frontier needs a judge")


def _check_start(recipe: Recipe, subject: str) -> None:
    """Checks that only a pretrained network goes untrained, and that it gets the tokens which it knows."""
    source = recipe.model.settings["source"] if is_pretrained(recipe) else None
    if not recipe.train.steps and (recipe.parent or recipe.sweep or not source):
        raise UserError(f"{subject}: train.steps must be greater than 0, except to keep a pretrained network")
    tokenizer = recipe.data.tokenizer
    if source and tokenizer != source and not tokenizer.startswith(RUN_TOKENIZER_PREFIX):
        raise UserError(
            f"{subject}: the network {recipe.model.kind} reads the tokens of {source}, and data.tokenizer is "
            f"{tokenizer}. Set it to the same, as the recipe lm1b does"
        )


def is_setting_in(tree: Tree, key: str) -> bool:
    """Says whether the key can be set, as it cannot be in a component whose chosen kind lacks it."""
    roles = _ROLES | {"distill": Distiller}
    section = next((section for section in roles if key.startswith(f"{section}.")), None)
    if section is None:
        return True
    name = key.removeprefix(f"{section}.").partition(".")[0]
    common_settings = Distillation.model_fields if section == "distill" else Choice.model_fields
    if name in common_settings:
        return True
    chosen: Any = tree
    for step in section.split("."):
        chosen = chosen.get(step) or {}
    kind = chosen if isinstance(chosen, str) else chosen.get("kind", DEFAULT_KINDS.get(section))
    plugins = [load_plugin(plugin) for plugin in plugins_named(tree, key)]
    component = _first_of_kind(roles[section], kind, plugins)
    return component is None or name in {field.name for field in dataclasses.fields(component)}


def _first_of_kind(role: Any, kind: str | None, plugins: Sequence[str]) -> Any:
    """Returns the class of that kind, built in or from one of the plug-ins, or None if there is none."""
    for origin in (None, *plugins):
        for component in kinds_of(role, origin):
            if component.kind == kind:
                return component
    return None


def _with_choices_changed(value: Any, path: list[str], change: Callable[[Choice], Choice]) -> Any:
    """Returns a copy of the settings in which `change` is applied to the choice, or choices, at `path`."""
    if not value:
        return value
    if path:
        name, *rest = path
        return value.model_copy(update={name: _with_choices_changed(getattr(value, name), rest, change)})
    return tuple(map(change, value)) if isinstance(value, tuple) else change(value)


def _check_network(recipe: Recipe) -> None:
    """Builds the network, where that may refuse the source model or the blocks."""
    method = method_of(recipe, Vocabulary(2))
    if method.architecture.predicts_next_token or method.block_layout:
        with torch.device("meta"):
            method.network()


def _check_plugins(recipe: Recipe) -> None:
    """Finds now what would otherwise fail after the queue, or at the first checkpoint."""
    kind = class_of(Method, recipe.objective)
    if lacking := [name for name in ("process", "sampler") if not getattr(kind, name, None)]:
        raise UserError(
            f"the method {kind.kind} lacks {' and '.join(lacking)}. A method names its process and the class "
            "of its sampler, and a new process inherits no sampler"
        )
    if isinstance(kind.samplers, str) or isinstance(kind.distillers, str):
        raise UserError(f"the method {kind.kind} must give samplers and distillers as tuples of kinds")
    if hasattr(kind, "distillation"):
        raise UserError(f"the method {kind.kind} defines distillation; move it into an ext.Distiller")
    validate(
        MethodTraits,
        {name: getattr(kind, name) for name in MethodTraits.model_fields if name != "block"},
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
    """Checks a choice from a command. The plug-ins that it names come before those of the run's recipe."""
    subject = f"--{role.role}"
    choice = validate(Choice, parse_yaml(wanted, subject) if isinstance(wanted, str) else wanted, subject)
    plugins = with_notebook_components(plugins, [choice.kind])
    if _first_of_kind(role, choice.kind, plugins) is None:
        plugins = [*plugins, *recipe.plugins]
    return choose(role, choice, plugins, subject, role.role)
