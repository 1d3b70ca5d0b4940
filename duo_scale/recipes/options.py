"""A recipe with the changes that a command's options make to it."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, cast, get_args

from duo_scale.config.base import Settings
from duo_scale.config.overrides import apply_overrides
from duo_scale.config.recipe import Recipe, Resources, Scale
from duo_scale.config.site import is_for_site
from duo_scale.config.source import Source
from duo_scale.config.validation import validate
from duo_scale.config.yaml_files import Tree
from duo_scale.errors import UserError
from duo_scale.recipes.finetuning import inherit
from duo_scale.recipes.load import load_recipe
from duo_scale.recipes.scale import scaling
from duo_scale.registry.catalog import Registry
from duo_scale.storage.store import open_root, open_store


def _load_recipe(
    recipe: str, changes: list[str | dict[str, Any]], complete: Callable[[Tree], Tree]
) -> Recipe:
    """A sweep leaves its winner in the root, which may be in S3."""
    if not recipe.lower().startswith("s3://"):
        return load_recipe(recipe, changes, None, complete)
    store = open_store(recipe)
    store.check()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, PurePosixPath(store.url).name)
        try:
            copy.write_bytes(store.read(""))
        except FileNotFoundError:
            raise UserError(f"there is no recipe at {recipe}") from None
        return load_recipe(recipe, changes, copy, complete)


def resolve_recipe(
    recipe: str,
    overrides: Sequence[str] | None,
    workers: int | None = None,
    name: str | None = None,
    data: str | Tree | None = None,
    scale: str | None = None,
    baselines: str | None = None,
    root: str | os.PathLike[str] | None = None,
    teacher: str | None = None,
) -> Recipe:
    registry = functools.cache(lambda: Registry(open_root(root)))
    complete = functools.partial(inherit, open_registry=registry, teacher=teacher)
    # Without these, a recipe may not be whole enough to be named or scaled.
    changes: list[str | dict[str, Any]] = [
        each for each in overrides or [] if re.match(r"\s*(init_from|data\.train)\s*=", each)
    ]
    if data:
        # A name of its own lets the user's text share a root with the recipe's.
        url = validate(Source, data, "--data").url
        stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePosixPath(url).name.partition(".")[0]).strip("-")
        own_name = _load_recipe(recipe, [*changes, {"data": {"train": [data]}}], complete).name_with(
            stem[:40] or "data", 40
        )
        changes.append({"name": own_name, "data": {"train": [data], "validation": []}})
    if scale:
        if scale not in get_args(Scale):
            raise UserError(f"there is no scale {scale!r}: choose {' or '.join(get_args(Scale))}")
        whole = _load_recipe(recipe, [*changes, *[{"baselines": baselines}] * bool(baselines)], complete)
        changes += scaling(whole, cast(Scale, str(scale)))
        if data:
            # A rehearsal on the user's own text downloads no other.
            changes.append({"evaluate": {"zero_shot": dict.fromkeys(whole.evaluate.zero_shot)}})
    changes += [each for each in overrides or [] if not is_for_site(each)]
    if workers is not None:
        changes.append({"resources": {"workers": workers}})
    if baselines is not None:
        changes.append({"baselines": baselines})
    if name is not None:
        changes.append({"name": name})
    return _load_recipe(recipe, changes, complete)


def resolve_resources(overrides: Sequence[str] | None, workers: int | None) -> Resources:
    """Returns the resources of a command that has no recipe."""

    class Changeable(Settings):
        resources: Resources

    # Compiling pays off over a long run, and seldom within one command on a CPU.
    changes = [each for each in overrides or [] if not is_for_site(each)]
    changes += [f"resources.workers={workers}"] if workers is not None else []
    return validate(
        Changeable, apply_overrides({"resources": {"compile": "none"}}, changes), "--set"
    ).resources
