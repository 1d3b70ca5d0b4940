"""Completing a recipe's `distill` section: finding its distillers, and checking their settings."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from duo_scale.config.choice import Choice
from duo_scale.config.recipe import Recipe
from duo_scale.config.training import DISTILLATION_BUDGET, Distillation, distillers_by_kind
from duo_scale.config.validation import validate
from duo_scale.config.yaml_files import Tree
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.methods.distiller import Distiller
from duo_scale.methods.suitability import distiller_mismatch
from duo_scale.recipes.components import choose, class_of, distiller_choice, find, method_of
from duo_scale.registry.traits import DISTILLER_LABEL
from duo_scale.sampling.base import Vocabulary
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule


def complete_distillation(recipe: Recipe, plugins: Sequence[str], subject: str) -> Distillation | None:
    """Returns the recipe's `distill` section with every setting checked and written out.

    The further distillers that do not suit the method are left out, so that baselines can inherit them.
    """
    if recipe.distill is None:
        return None
    first, *further = recipe.distill.sections
    own = distiller_choice(recipe.model_copy(update={"distill": None}))
    if own and first.kind == own.kind:
        # Naming the method's own distiller gives the same runs as naming none.
        first = first.model_copy(update={"kind": None, "plugin": None})
    completed = _complete(first, recipe, plugins, subject, "distill")
    if completed is None:
        raise UserError(f"{subject}: distill: {_refusal(first, recipe, plugins, subject)}")

    first_kind = own.kind if own and not first.kind else first.kind
    also = {}
    for section in further:
        key = f"distill.also.{section.kind}"
        if section.kind == first_kind:
            raise UserError(f"{subject}: {key}: that is already the distiller of the distill section")
        budget = {name: getattr(first, name) for name in DISTILLATION_BUDGET}
        section = _with_defaults(section, budget, subject, key)
        if suitable := _complete(section, recipe, plugins, subject, key):
            also[section.kind] = suitable
    return completed.model_copy(update={"also": also})


def require_named_distillers(recipe: Recipe, changes: Tree, subject: str) -> None:
    """Refuses a further distiller that an override asks for by name, but that does not suit the method."""
    section = changes.get("distill")
    named = section.get("also") if isinstance(section, dict) else None
    if recipe.distill is None or not isinstance(named, str | list):
        return
    for kind in distillers_by_kind(named):
        if kind not in (recipe.distill.kind, *recipe.distill.also):
            reason = _refusal(Distillation(kind=kind), recipe, recipe.plugins, subject)
            raise UserError(f"{subject}: distill.also: {reason}")


def _refusal(section: Distillation, recipe: Recipe, plugins: Sequence[str], subject: str) -> str:
    """Says why the distiller that the section names does not suit the recipe's method."""
    choice = Choice(kind=section.kind, plugin=section.plugin)
    _, distiller = find(Distiller, choice, plugins, subject, "distill")
    method = class_of(Method, recipe.objective)
    reason = distiller_mismatch(distiller, method) or f"it suits only some {method.process} methods"
    return f"{section.kind} cannot distil the method {method.kind}: {reason}"


def _complete(
    section: Distillation, recipe: Recipe, plugins: Sequence[str], subject: str, key: str
) -> Distillation | None:
    """Returns the section with its settings checked, or None if its distiller does not suit the method."""
    chosen = functools.partial(choose, plugins=plugins, subject=subject)
    changes: dict[str, Any] = {
        "optimizer": chosen(Optimizer, section.optimizer, key=f"{key}.optimizer"),
        "schedule": chosen(Schedule, section.schedule, key=f"{key}.schedule"),
    }
    choice = distiller_choice(recipe.model_copy(update={"distill": section}))
    if choice is None:
        return section.model_copy(update=changes)

    _, distiller = find(Distiller, choice, plugins, subject, key)
    # The tokenizer is not known yet, so what depends on it is left to `Distiller.check`.
    method = method_of(recipe, Vocabulary(2))
    if section.kind and not distiller.suits(type(method)):
        return None
    _check_names(distiller)
    section = _with_defaults(section, distiller.defaults, subject, key)
    siblings = list(Distillation.model_fields)
    checked: Choice = chosen(
        Distiller, choice, key=key, siblings=siblings, method=method, round=section.rounds
    )
    if section.kind:
        changes["plugin"] = checked.plugin
    return section.model_copy(update=changes | checked.settings)


def _with_defaults(section: Distillation, defaults: Any, subject: str, key: str) -> Distillation:
    given = {name: value for name, value in section if name in section.model_fields_set}
    return validate(Distillation, {**defaults, **given}, subject, within=(key,))


def _check_names(distiller: type[Distiller]) -> None:
    """Checks the label and the networks' names, which become parts of the names of folders and files."""
    if not re.fullmatch(DISTILLER_LABEL, distiller.label or distiller.kind):
        raise UserError(f"the distiller {distiller.kind} needs a label of up to 12 lower-case letters and -")
    for name in distiller.auxiliary_networks:
        if not re.fullmatch("[a-z]+", name) or name in ("student", "teacher"):
            raise UserError(
                f"the distiller {distiller.kind} cannot call a network {name!r}: use lower-case letters, "
                "and neither student nor teacher"
            )
