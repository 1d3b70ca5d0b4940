"""From a Choice to the component that it names, and from a name to a Choice with every setting filled in."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from pydantic import Field, PydanticUserError, create_model

# Imported for the kinds that they register.
import duo_scale.baselines.bert
import duo_scale.baselines.bert_mouth
import duo_scale.baselines.diffusion_bert
import duo_scale.baselines.diffusion_lm
import duo_scale.baselines.omninet
import duo_scale.baselines.transformer_xl
import duo_scale.methods.autoregressive
import duo_scale.methods.d3pm
import duo_scale.methods.dcd
import duo_scale.methods.duo
import duo_scale.methods.plaid
import duo_scale.methods.sdtt
import duo_scale.methods.sedd
import duo_scale.sampling.psi
import duo_scale.training.callbacks
import duo_scale.training.muon
import duo_scale.training.schedules  # noqa: F401
from duo_scale.config.base import Settings
from duo_scale.config.choice import Choice, shortened
from duo_scale.config.components import NOT_A_SETTING, REGISTERED, Component
from duo_scale.config.environment import redact
from duo_scale.config.overrides import IF_KNOWN
from duo_scale.config.recipe import Recipe
from duo_scale.config.secrets import with_secrets
from duo_scale.config.training import Curriculum, Window
from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.evaluation.metrics import Metric
from duo_scale.methods.base import Method
from duo_scale.methods.distiller import Distiller
from duo_scale.models.network import Architecture, Pretrained
from duo_scale.recipes.plugins import components_in
from duo_scale.registry.records import DataPin, MethodTraits
from duo_scale.sampling.base import Sampler, Vocabulary

C = TypeVar("C", bound=Component)
Chosen = TypeVar("Chosen", bound=Choice)
# mypy takes `type[C]` to mean a class that can be instantiated, and a role is abstract.
Role = typing.Callable[..., C]


class TokenIds(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def bos(self) -> int: ...
    @property
    def mask(self) -> int: ...
    @property
    def eos(self) -> int: ...


def kinds_of(role: Role[C], plugin: str | None = None) -> list[type[C]]:
    """The components of that role in one plug-in, or the built-in ones."""
    found = (
        components_in(plugin)
        if plugin
        else [each for each in REGISTERED if each.__module__.startswith("duo_scale.")]
    )
    return [each for each in found if issubclass(each, typing.cast(type[C], role))]


def class_of(role: Role[C], choice: Choice) -> type[C]:
    for each in kinds_of(role, choice.plugin):
        if each.kind == choice.kind:
            return each
    owner = shortened(choice.plugin) if choice.plugin else "this release"
    raise UserError(f"{owner} has no {typing.cast(type[C], role).role} {choice.kind}")


def build(role: Role[C], choice: Choice, **given: Any) -> C:
    component = class_of(role, choice)
    settings = _usable(choice.settings, choice.plugin)
    return component(**dict(validate(_schema(component), settings, choice.kind)), **given)


def _usable(settings: dict[str, Any], plugin: str | None) -> dict[str, Any]:
    """Only code that the user has named is given variables. Someone else's record must not read them."""
    return with_secrets(settings) if plugin else settings


def omitted_defaults(role: Role[Component], choice: Choice) -> dict[str, Any]:
    """The defaults of those settings that a stored choice leaves out while they have them."""
    fields = dataclasses.fields(typing.cast(Any, class_of(role, choice)))
    return {each.name: each.default for each in fields if "exclude_if" in each.metadata}


def find(
    role: Role[C], choice: Choice, plugins: Sequence[str], subject: str, key: str
) -> tuple[str | None, type[C]]:
    """Returns the plug-in that registers the chosen kind, or None if it is built in, and the class."""
    origins = [choice.plugin] if choice.plugin else [None, *plugins]
    known = [(origin, each) for origin in origins for each in kinds_of(role, origin)]
    found = [(origin, each) for origin, each in known if each.kind == choice.kind]
    if not found:
        kinds = ", ".join(each.kind for _, each in known)
        raise UserError(f"{subject}: {key}: the kind must be one of {kinds}")
    if len(found) > 1:
        owners = " and ".join(shortened(origin) if origin else "duo-scale" for origin, _ in found)
        raise UserError(f"{subject}: {key}: {choice.kind} is registered twice, by {owners}; rename one")
    return found[0]


def choose(
    role: Role[Component],
    choice: Chosen,
    plugins: Sequence[str],
    subject: str,
    key: str,
    siblings: Sequence[str] = (),
    **fields: Any,
) -> Chosen:
    """Returns the choice, checked. Defaults are written out, so reading a stored choice needs no code.

    `siblings` is as in `validate`, and `fields` are those of the component that are not settings.
    """
    origin, component = find(role, choice, plugins, subject, key)
    schema, settings = _schema(component), dict(choice.settings)
    inherited = {
        name: value for name, value in settings.pop(IF_KNOWN, {}).items() if name in schema.model_fields
    }
    given = inherited | settings
    usable = _usable(given, origin)
    references = {name: value for name, value in given.items() if value != usable[name]}
    checked = validate(schema, usable, subject, within=(key,), siblings=siblings)
    try:
        component(**dict(checked), **fields)
    except ValueError as error:
        raise UserError(f"{subject}: {key}: {redact(str(error))}") from None
    return type(choice)(kind=choice.kind, plugin=origin, **checked.model_dump(mode="json") | references)


@functools.cache
def _schema(component: type[Component]) -> type[Settings]:
    # A component can name these two without importing pydantic.
    types = typing.get_type_hints(
        component, localns={"Curriculum": Curriculum, "Window": Window}, include_extras=True
    )
    fields: dict[str, Any] = {}
    for each in dataclasses.fields(typing.cast(Any, component)):
        if each.name in Choice.model_fields or (
            each.name == "curriculum" and types[each.name] != Curriculum | None
        ):
            raise UserError(f"{component.__name__} cannot have a setting called {each.name}; rename it")
        if each.metadata != NOT_A_SETTING:
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            required = default is dataclasses.MISSING
            fields[each.name] = (
                types[each.name],
                Field(... if required else default, validate_default=True, **each.metadata),
            )
    try:
        return create_model(component.__name__, __base__=Settings, **fields)
    except PydanticUserError:
        raise UserError(
            f"the settings of {component.__name__} must be numbers, text, truth values or tuples of them"
        ) from None


def vocabulary_of(method: type[Method], ids: TokenIds, counts: tuple[int, ...] = ()) -> Vocabulary:
    """Absorbing diffusion adds a mask token where the tokenizer has none."""
    size = max(ids.size, ids.mask + 1) if method.process == "absorbing" else ids.size
    counts += (0,) * (size - len(counts)) * method.needs_counts
    return Vocabulary(size, ids.bos, ids.mask, ids.eos, counts)


def method_of(recipe: Recipe, ids: TokenIds, counts: tuple[int, ...] = ()) -> Method:
    vocabulary = vocabulary_of(class_of(Method, recipe.objective), ids, counts)
    return build(
        Method, recipe.objective, vocabulary=vocabulary, architecture=build(Architecture, recipe.model)
    )


def is_pretrained(recipe: Recipe) -> bool:
    return issubclass(class_of(Architecture, recipe.model), Pretrained)


def traits_of(recipe: Recipe) -> MethodTraits:
    method = class_of(Method, recipe.objective)
    label = None
    if choice := distiller_choice(recipe):
        distiller = class_of(Distiller, choice)
        label = distiller.label or distiller.kind
    return MethodTraits(title=method.title, process=method.process, distiller=label)


def distiller_choice(recipe: Recipe) -> Choice | None:
    """Returns the distiller that `distill.kind` names, or else the method's own, if it has one."""
    section = recipe.distill
    if section and section.kind:
        return Choice(kind=section.kind, plugin=section.plugin, **section.settings)
    own = class_of(Method, recipe.objective).distiller
    if own is None:
        return None
    # A plug-in's method may name a distiller of the same plug-in.
    plugin = recipe.objective.plugin
    is_beside = plugin is not None and any(each.kind == own for each in kinds_of(Distiller, plugin))
    return Choice(kind=own, plugin=plugin if is_beside else None, **(section.settings if section else {}))


def distiller_of(recipe: Recipe, method: Method, round_number: int = 1) -> Distiller:
    choice = distiller_choice(recipe)
    assert choice is not None, "only a recipe that has a distiller has rounds"
    return build(Distiller, choice, method=method, round=round_number)


def suits(sampler: Choice, recipe: Recipe) -> bool:
    method, chosen = class_of(Method, recipe.objective), class_of(Sampler, sampler)
    return method.process in chosen.processes and chosen.reads in (method.output, None)


def compares(metric: Choice) -> bool:
    return class_of(Metric, metric).compares


def least_samples(metric: Choice) -> int:
    return class_of(Metric, metric).least_samples


def is_meaningful(metric: Choice, samples: int, real: DataPin | None) -> bool:
    """Whether a stored figure rests on enough samples, which earlier releases did not ask.

    It loads no plug-in. A plug-in's figure is keyed by its code, and so met that code's limit.
    """
    for known in kinds_of(Metric):
        if metric.plugin is None and known.kind == metric.kind:
            count = min(samples, real.rows) if real and known.compares else samples
            return count >= known.least_samples
    return True


def sampler_of(method: Method, choice: Choice | None) -> Sampler:
    return build(Sampler, choice) if choice else method.own_sampler()
