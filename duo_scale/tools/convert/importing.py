"""From the authors' files to a model that has been checked in full, before anything is written."""

import logging
from dataclasses import dataclass
from pathlib import Path

from duo_scale.config.choice import MethodChoice
from duo_scale.config.recipe import Recipe
from duo_scale.config.source import portable
from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.models.dit import DiTShape
from duo_scale.models.network import Architecture
from duo_scale.recipes.components import build, choose, class_of, kinds_of, method_of
from duo_scale.recipes.resolve import resolve
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import Imported
from duo_scale.registry.weights import weights_sha256
from duo_scale.tasks.networks import parameter_shapes
from duo_scale.tools.convert.fetch import fetched
from duo_scale.tools.convert.hub import read_model
from duo_scale.tools.convert.layout import Found, Weights
from duo_scale.tools.convert.register import ImportedModel, register_import, require_free_or_imported
from duo_scale.tools.convert.tensors import Tensors
from duo_scale.tools.convert.vocabulary import choose_tokenizer

log = logging.getLogger(__name__)

_NO_TEXT = "imported"
_OUTPUT_BIAS = "output_layer.linear.bias"
_NEVER = -1e6


@dataclass(frozen=True)
class Choices:
    """What the user says, which comes before what the files do."""

    tokenizer: str | None = None
    method: str | None = None
    time_conditioning: bool | None = None
    heads: int | None = None
    length: int | None = None
    averaged: bool = True


def import_model(registry: Registry, source: str, name: str, choices: Choices) -> Entry:
    # Slips in the command are found before a download.
    data = {"train": _NO_TEXT, "tokenizer": choices.tokenizer or _NO_TEXT, "length": choices.length or 3}
    validate(Recipe, {"name": name, "data": data}, "import")
    kinds = [method.kind for method in kinds_of(Method)]
    if choices.method not in (None, *kinds):
        raise UserError(f"there is no method {choices.method!r}; the kinds are {', '.join(kinds)}")
    require_free_or_imported(registry.find(name))
    try:
        with fetched(source) as path:
            model = _read(path, source, name, choices)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or source}: {error.strerror or error}") from None
    return register_import(registry, model)


def _read(path: Path, source: str, name: str, choices: Choices) -> ImportedModel:
    found = read_model(path, choices.averaged)
    tensors, own, label = Tensors(found.tensors, source), found.own, portable(source)
    size = own.vocabulary if own else tensors.vocabulary()
    method, length = _method(found, choices), choices.length or found.claims.model_length
    if method is None or length is None:
        raise _unstated(found, source, {"method": method, "length": length})
    shape = own.model if own else tensors.network(found.claims, choices.heads)
    if method.plugin or shape.plugin:
        raise UserError(f"{source} names a plug-in, and an import runs no code")
    method, shape = (
        choose(Method, method, (), source, "objective"),
        choose(Architecture, shape, (), source, "model"),
    )
    network, kind = build(DiTShape, shape), class_of(Method, method)
    if choices.heads not in (None, network.heads):
        raise UserError(f"--heads is {choices.heads}, but {source} was exported with {network.heads}")
    tokenizer = choose_tokenizer(choices.tokenizer, found, label, kind, size)
    data = {"train": _NO_TEXT, "tokenizer": tokenizer.name, "length": length}
    recipe = resolve({"name": name, "data": data, "model": shape, "objective": method}, source)
    expected, is_causal = parameter_shapes(method_of(recipe, tokenizer)), kind.is_causal
    raw = tensors.named(expected, network, kind.title)
    averaged = raw if found.averages is None else tensors.in_order(found.averages, expected)
    if found.layout == "lightning" and choices.averaged and found.averages is None:
        log.warning("%s has no moving average, so its raw weights are used.", source)
    if found.other_schedule and not is_causal:
        log.warning(
            "%s was trained under the noise schedule %r, and is scored, sampled and distilled here under the "
            "log-linear one. Its bound is still a bound, but its figures may differ from its authors'.",
            source,
            found.other_schedule,
        )
    if is_causal and own is None and tokenizer.mask < size:
        averaged = _without_mask(averaged, tokenizer.mask)
    sha256 = weights_sha256(averaged)
    if own and own.weights_sha256 != sha256:
        log.warning("The weights in %s have changed since they were exported.", source)
    origin = Imported(source=label, layout=found.layout, sha256=found.sha256)
    return ImportedModel(
        recipe,
        tokenizer,
        origin,
        {"model": raw, "ema": averaged},
        sha256,
        bool(own and own.trained_on_pairs),
        own.pair_share if own else None,
    )


def _unstated(found: Found, source: str, settings: dict[str, object]) -> UserError:
    keys = {"method": "model_type of DUO, mdlm or udlm", "length": "model_length"}
    lacking = [name for name, value in settings.items() if value is None]
    if found.layout == "hub":
        cause = f"no config.json with a {' and a '.join(keys[name] for name in lacking)}"
    else:
        cause = f"no {' or '.join(lacking)} that can be read in its hyper_parameters"
    return UserError(f"{source} has {cause}; add {' and '.join(f'--{name}' for name in lacking)}")


def _method(found: Found, choices: Choices) -> MethodChoice | None:
    method = found.claims.method
    if choices.method and not (method and method.kind == choices.method):
        if method:
            log.warning("The files say %s; importing them as %s, as asked.", method.kind, choices.method)
        method = MethodChoice(kind=choices.method)
    if method is None or choices.time_conditioning is None:
        return method
    if method.kind != "mdlm":
        raise UserError(f"--time-conditioning is a setting of mdlm, and this model is {method.kind}")
    return method.model_copy(update={"time_conditioning": choices.time_conditioning})


def _without_mask(weights: Weights, mask: int) -> Weights:
    """The authors' Transformer overwrites the mask's logit in code, so training never lowers it."""
    bias = weights[_OUTPUT_BIAS].clone()
    bias[mask] = _NEVER
    return {**weights, _OUTPUT_BIAS: bias}
