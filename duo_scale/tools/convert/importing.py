"""From the authors' files to a model that has been checked in full, before anything is written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from duo_scale.config.choice import MethodChoice, shortened
from duo_scale.config.recipe import Recipe
from duo_scale.config.source import portable
from duo_scale.config.validation import validate
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.models.dit import DiTShape
from duo_scale.models.network import Architecture, Pretrained
from duo_scale.recipes.components import build, choose, class_of, kinds_of, method_of
from duo_scale.recipes.resolve import resolve
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.plugins import folder_of
from duo_scale.registry.records import Imported
from duo_scale.registry.weights import weights_sha256
from duo_scale.tasks.networks import parameter_shapes
from duo_scale.tools.convert.fetch import fetched
from duo_scale.tools.convert.hub import read_model
from duo_scale.tools.convert.layout import PREFIX, ModelFiles, Weights
from duo_scale.tools.convert.register import ImportedModel, register_import, require_free_or_imported
from duo_scale.tools.convert.tensors import StoredTensors
from duo_scale.tools.convert.vocabulary import choose_tokenizer

log = logging.getLogger(__name__)

# A recipe must name its training text and tokenizer, and those of an imported model may be unknown.
_NO_TEXT = "imported"
_OUTPUT_BIAS = "output_layer.linear.bias"
_IMPOSSIBLE_LOGIT = -1e6


@dataclass(frozen=True)
class ImportOptions:
    """The options of `import`, which take precedence over what the files state."""

    tokenizer: str | None = None
    method: str | None = None
    time_conditioning: bool | None = None
    heads: int | None = None
    length: int | None = None
    averaged: bool = True
    # The refs of the plug-ins that the user has named. No other is run.
    plugins: Sequence[str] = ()


def import_model(registry: Registry, source: str, name: str, choices: ImportOptions) -> Entry:
    """Reads and checks the model at `source`, and enters it in the registry as the run `name`."""
    # Mistakes in the command are found before a download.
    data = {"train": _NO_TEXT, "tokenizer": choices.tokenizer or _NO_TEXT, "length": choices.length or 3}
    validate(Recipe, {"name": name, "data": data}, "import")
    kinds = [method.kind for method in kinds_of(Method)]
    if choices.method not in (None, *kinds):
        raise UserError(f"there is no method {choices.method!r}; the kinds are {', '.join(kinds)}")
    require_free_or_imported(registry.find(name), registry)
    try:
        with fetched(source) as path:
            model = _read(path, source, name, choices)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or source}: {error.strerror or error}") from None
    return register_import(registry, model)


def _read(path: Path, source: str, name: str, choices: ImportOptions) -> ImportedModel:
    found = read_model(path, choices.averaged)
    exported = found.exported
    tensors = StoredTensors(found.tensors, source, PREFIX if exported and exported.plugins else None)
    size = exported.vocabulary if exported else tensors.vocabulary()
    method = _method(found, choices)
    length = choices.length or found.stated.model_length
    if method is None or length is None:
        raise _unstated(found, source, {"method": method, "length": length})
    shape = exported.model if exported else tensors.network(found.stated, choices.heads)
    plugins = sorted({choice.plugin for choice in (method, shape) if choice.plugin})
    _require_named(plugins, choices.plugins, source)
    method = choose(Method, method, (), source, "objective")
    shape = choose(Architecture, shape, (), source, "model")
    dit = None if plugins else build(DiTShape, shape)
    heads = shape.settings.get("heads")
    if choices.heads not in (None, heads):
        raise UserError(f"--heads is {choices.heads}, but {source} was exported with {heads or 'none'}")

    method_class = class_of(Method, method)
    label = portable(source)
    tokenizer = choose_tokenizer(choices.tokenizer, found, label, method_class, size)
    data = {"train": _NO_TEXT, "tokenizer": tokenizer.name, "length": length}
    if issubclass(class_of(Architecture, shape), Pretrained):
        # Its recipe may name only the tokenizer of its source, which need not be at hand, or that of a run.
        data["tokenizer"] = RUN_TOKENIZER_PREFIX + name
    tree = {"name": name, "data": data, "model": shape, "objective": method, "plugins": plugins}
    recipe = resolve(tree | {"seed": exported.seed if exported else 0}, source)

    token_counts = exported.token_counts if exported else ()
    expected = parameter_shapes(method_of(recipe, tokenizer, token_counts))
    raw = tensors.named(expected, dit, method_class.title)
    averaged = raw if found.averages is None else tensors.in_order(found.averages, expected)
    if method_class.is_causal and exported is None and tokenizer.mask < size:
        averaged = _without_mask(averaged, tokenizer.mask)
    model = ImportedModel(
        recipe=recipe,
        tokenizer=tokenizer,
        origin=Imported(source=label, layout=found.layout, sha256=found.sha256),
        weights={"model": raw, "ema": averaged},
        weights_sha256=weights_sha256(averaged),
        trained_on_pairs=exported.trained_on_pairs if exported else False,
        pair_share=exported.pair_share if exported else None,
        token_counts=token_counts,
    )
    if found.layout == "lightning" and choices.averaged and found.averages is None:
        log.warning("%s has no moving average, so its raw weights are used.", source)
    if found.other_schedule and not method_class.is_causal:
        log.warning(
            "%s was trained under the noise schedule %r, and is scored, sampled and distilled here under the "
            "log-linear one. Its bound is still a bound, but its figures may differ from its authors'.",
            source,
            found.other_schedule,
        )
    if exported and exported.weights_sha256 != model.weights_sha256:
        log.warning("The weights in %s have changed since they were exported.", source)
    return model


def _require_named(needed: Sequence[str], named: Sequence[str], source: str) -> None:
    """Refuses a model that needs a plug-in which the user has not named in this command."""
    named_code = {folder_of(ref) for ref in named}
    for ref in needed:
        if folder_of(ref) not in named_code:
            raise UserError(
                f"{source} names a plug-in, {shortened(ref)}, and an import runs no code by itself. Read the "
                f"copy in its {folder_of(ref)}, and if you trust it, name it with --plugin"
            )


def _unstated(found: ModelFiles, source: str, settings: dict[str, object]) -> UserError:
    """Returns the error for those of the settings that neither the files nor the user gave."""
    keys = {"method": "model_type of DUO, mdlm or udlm", "length": "model_length"}
    lacking = [name for name, value in settings.items() if value is None]
    if found.layout == "hub":
        cause = f"no config.json with a {' and a '.join(keys[name] for name in lacking)}"
    else:
        cause = f"no {' or '.join(lacking)} that can be read in its hyper_parameters"
    return UserError(f"{source} has {cause}; add {' and '.join(f'--{name}' for name in lacking)}")


def _method(found: ModelFiles, choices: ImportOptions) -> MethodChoice | None:
    """Returns the method that the files state, as changed by the user's options."""
    method = found.stated.method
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
    """Rules out the mask token. The authors' Transformer does so in code, so training never lowers it."""
    bias = weights[_OUTPUT_BIAS].clone()
    bias[mask] = _IMPOSSIBLE_LOGIT
    return {**weights, _OUTPUT_BIAS: bias}
