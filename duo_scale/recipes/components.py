"""From a Choice to the component that it names, and from a name to a Choice with every setting filled in."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from pydantic import Field, PydanticUserError, create_model

# Imported for the kinds that they register.
import duo_scale.ext
import duo_scale.methods.bert_mouth
import duo_scale.methods.causal_baselines
import duo_scale.methods.d3pm
import duo_scale.methods.dcd
import duo_scale.methods.diffusion_bert
import duo_scale.methods.diffusion_lm
import duo_scale.methods.duo
import duo_scale.methods.moment_matching
import duo_scale.methods.plaid
import duo_scale.methods.sdtt
import duo_scale.methods.sedd
import duo_scale.models.bert
import duo_scale.models.hf_causal
import duo_scale.sampling.entropy_bounded
import duo_scale.sampling.psi
import duo_scale.training.callbacks
import duo_scale.training.muon
import duo_scale.training.schedules
import duo_scale.training.weights_and_biases  # noqa: F401
from duo_scale.config.base import Settings
from duo_scale.config.choice import Choice, shortened
from duo_scale.config.components import NOT_A_SETTING, REGISTERED, Component
from duo_scale.config.environment import redact
from duo_scale.config.overrides import IF_KNOWN
from duo_scale.config.recipe import Recipe
from duo_scale.config.secrets import with_secrets
from duo_scale.config.training import Curriculum, Window
from duo_scale.config.validation import validate
from duo_scale.diffusion.processes import TRAITS
from duo_scale.errors import UserError
from duo_scale.evaluation.metrics import Metric
from duo_scale.methods.base import Method
from duo_scale.methods.distiller import Distiller
from duo_scale.methods.suitability import sampler_mismatch
from duo_scale.models.context import require_context
from duo_scale.models.network import Architecture, FromSource
from duo_scale.recipes.notebook import has_no_file, is_built_in
from duo_scale.recipes.plugins import components_in, registered_here
from duo_scale.registry.records import DataPin
from duo_scale.registry.traits import MethodTraits
from duo_scale.sampling.base import Sampler, Vocabulary

C = TypeVar("C", bound=Component)
Chosen = TypeVar("Chosen", bound=Choice)
# mypy takes `type[C]` to mean a class that can be instantiated, and a role is abstract.
Role = typing.Callable[..., C]


class TokenIds(Protocol):
    """The size and special ids of a vocabulary, as a tokenizer or its record has them."""

    @property
    def size(self) -> int: ...
    @property
    def bos(self) -> int: ...
    @property
    def mask(self) -> int: ...
    @property
    def eos(self) -> int: ...


def kinds_of(role: Role[C], plugin: str | None = None) -> list[type[C]]:
    """Returns the components of that role in one plug-in, or the built-in ones."""
    if plugin:
        components = components_in(plugin)
    else:
        components = [component for component in REGISTERED if is_built_in(component)]
    return [component for component in components if issubclass(component, typing.cast(type[C], role))]


def class_of(role: Role[C], choice: Choice) -> type[C]:
    """Returns the class that a checked choice names."""
    for component in kinds_of(role, choice.plugin):
        if component.kind == choice.kind:
            return component
    owner = shortened(choice.plugin) if choice.plugin else "this release"
    raise UserError(f"{owner} has no {typing.cast(type[C], role).role} {choice.kind}")


def build(role: Role[C], choice: Choice, **given: Any) -> C:
    """Builds the chosen component. `given` holds those of its fields that are not settings."""
    component = class_of(role, choice)
    settings = _with_variables(choice.settings, choice.plugin)
    return component(**dict(validate(_schema(component), settings, choice.kind)), **given)


def _with_variables(settings: dict[str, Any], plugin: str | None) -> dict[str, Any]:
    """Fills in `env:` settings, but only for code that the user has named, as a record may be anyone's."""
    return with_secrets(settings) if plugin else settings


def omitted_defaults(role: Role[Component], choice: Choice) -> dict[str, Any]:
    """Returns the defaults of those settings that a stored choice leaves out while they have them."""
    fields = dataclasses.fields(typing.cast(Any, class_of(role, choice)))
    return {field.name: field.default for field in fields if "exclude_if" in field.metadata}


def find(
    role: Role[C], choice: Choice, plugins: Sequence[str], subject: str, key: str
) -> tuple[str | None, type[C]]:
    """Returns the plug-in that registers the chosen kind, or None if it is built in, and the class."""
    origins = [choice.plugin] if choice.plugin else [None, *plugins]
    known = [(origin, component) for origin in origins for component in kinds_of(role, origin)]
    found = [(origin, component) for origin, component in known if component.kind == choice.kind]
    if not found:
        raise UserError(f"{subject}: {key}: {_unknown_kind(role, choice, [kind for _, kind in known])}")
    if len(found) > 1:
        owners = " and ".join(shortened(origin) if origin else "duo-scale" for origin, _ in found)
        raise UserError(f"{subject}: {key}: {choice.kind} is registered twice, by {owners}; rename one")
    return found[0]


def _unknown_kind(role: Role[C], choice: Choice, known: list[type[C]]) -> str:
    """Lists the kinds that a choice could have, or names the imported module that has the one it wants."""
    kinds = [component.kind for component in known]
    for component in registered_here():
        if not issubclass(component, typing.cast(type[C], role)):
            continue
        if has_no_file(component):
            kinds.append(component.kind)
        elif component.kind == choice.kind:
            return f"{choice.kind} is in the module {component.__module__}; name that under `plugins`"
    return f"the kind must be one of {', '.join(dict.fromkeys(kinds))}"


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
    schema = _schema(component)
    settings = dict(choice.settings)
    # These were inherited from another kind, and are kept only if this kind has them too.
    inherited = {
        name: value for name, value in settings.pop(IF_KNOWN, {}).items() if name in schema.model_fields
    }
    given = inherited | settings
    usable = _with_variables(given, origin)
    # A setting such as `env:KEY` is stored as it was written, and never with the variable's value.
    references = {name: value for name, value in given.items() if value != usable[name]}
    checked = validate(schema, usable, subject, within=(key,), siblings=siblings)
    try:
        component(**dict(checked), **fields)
    except ValueError as error:
        raise UserError(f"{subject}: {key}: {redact(str(error))}") from None
    stored = checked.model_dump(mode="json") | references
    return type(choice)(kind=choice.kind, plugin=origin, **stored)


@functools.cache
def _schema(component: type[Component]) -> type[Settings]:
    """Returns a pydantic model that checks the component's settings."""
    # A component can name these two without importing pydantic.
    types = typing.get_type_hints(
        component, localns={"Curriculum": Curriculum, "Window": Window}, include_extras=True
    )
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(typing.cast(Any, component)):
        is_other_curriculum = field.name == "curriculum" and types[field.name] != Curriculum | None
        if field.name in Choice.model_fields or is_other_curriculum:
            raise UserError(f"{component.__name__} cannot have a setting called {field.name}; rename it")
        if field.metadata != NOT_A_SETTING:
            checks = Field(_default_of(field), validate_default=True, **field.metadata)
            fields[field.name] = (types[field.name], checks)
    try:
        return create_model(component.__name__, __base__=Settings, **fields)
    except PydanticUserError:
        raise UserError(
            f"the settings of {component.__name__} must be numbers, text, truth values or tuples of them"
        ) from None


def _default_of(field: dataclasses.Field[Any]) -> Any:
    """Returns a setting's default, or the `...` by which pydantic marks a required one."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ... if field.default is dataclasses.MISSING else field.default


def vocabulary_of(method: type[Method], ids: TokenIds, counts: tuple[int, ...] = ()) -> Vocabulary:
    """Returns a method's vocabulary. A mask token that it needs and the tokenizer lacks is added."""
    size = max(ids.size, ids.mask + 1) if method.has_mask_token else ids.size
    if method.needs_counts:
        # An added mask token never occurs in the text.
        counts += (0,) * (size - len(counts))
    return Vocabulary(size, ids.bos, ids.mask, ids.eos, counts)


def method_of(recipe: Recipe, ids: TokenIds, counts: tuple[int, ...] = ()) -> Method:
    """Builds the recipe's method, with its vocabulary and its network's settings."""
    vocabulary = vocabulary_of(class_of(Method, recipe.objective), ids, counts)
    architecture = build(Architecture, recipe.model)
    return build(Method, recipe.objective, vocabulary=vocabulary, architecture=architecture)


def is_pretrained(recipe: Recipe) -> bool:
    """Says whether the recipe's network starts from a Hugging Face model's weights."""
    return issubclass(class_of(Architecture, recipe.model), FromSource)


def traits_of(recipe: Recipe) -> MethodTraits:
    """Returns what a run's record keeps of its method, so that it can be listed without the code."""
    method = class_of(Method, recipe.objective)
    label = None
    if choice := distiller_choice(recipe):
        distiller = class_of(Distiller, choice)
        label = distiller.label or distiller.kind
    traits = {name: getattr(method, name) for name in TRAITS}
    layout = method_of(recipe, Vocabulary(2)).block_layout if recipe.objective.settings.get("block") else None
    block = layout.size if layout else None
    return MethodTraits(title=method.title, process=method.process, distiller=label, block=block, **traits)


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
    if plugin and not any(distiller.kind == own for distiller in kinds_of(Distiller, plugin)):
        plugin = None
    settings = section.settings if section else {}
    return Choice(kind=own, plugin=plugin, **settings)


def distiller_of(recipe: Recipe, method: Method, round_number: int = 1) -> Distiller:
    """Builds the recipe's distiller for one round, with the teacher's method."""
    choice = distiller_choice(recipe)
    assert choice is not None, "only a recipe that has a distiller has rounds"
    return build(Distiller, choice, method=method, round=round_number)


def suits(sampler: Choice, recipe: Recipe) -> bool:
    """Says whether the sampler suits the recipe's method.

    Raises UserError if it would, but needs a field of the context that the recipe's network lacks.
    """
    if sampler_mismatch(class_of(Sampler, sampler), class_of(Method, recipe.objective)):
        return False
    if needed := build(Sampler, sampler).needs_context:
        method = method_of(recipe, Vocabulary(2))
        # This refuses it for a model with blocks.
        sampler_of(method, sampler)
        with torch.device("meta"):
            network = method.network()
        require_context(network, recipe.model.kind, needed, f"the sampler {sampler.kind}")
    return True


def compares(metric: Choice) -> bool:
    """Says whether the metric compares samples with real text."""
    return class_of(Metric, metric).compares


def least_samples(metric: Choice) -> int:
    """Returns the fewest samples on which the metric means anything."""
    return class_of(Metric, metric).least_samples


def is_meaningful(metric: Choice, samples: int, real: DataPin | None) -> bool:
    """Says whether a stored figure rests on enough samples. An older root may hold one that does not.

    It loads no plug-in. A plug-in's figure is keyed by its code, and so met that code's limit.
    """
    for known in kinds_of(Metric):
        if metric.plugin is None and known.kind == metric.kind:
            count = min(samples, real.rows) if real and known.compares else samples
            return count >= known.least_samples
    return True


def sampler_of(method: Method, choice: Choice | None, guidance: float = 1.0) -> Sampler:
    """Builds the chosen sampler or the method's own, as it draws whole rows."""
    return method.row_sampler(build(Sampler, choice) if choice else None, guidance)
