"""A recipe with the changes that a command's options make to it."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, cast, get_args

from duo_scale.config.base import Settings
from duo_scale.config.overrides import apply_overrides, merge
from duo_scale.config.recipe import Recipe, Resources, Scale
from duo_scale.config.site import is_for_site
from duo_scale.config.source import Source
from duo_scale.config.validation import validate
from duo_scale.config.yaml_files import Tree
from duo_scale.errors import UserError
from duo_scale.recipes.finetuning import inherit, names_tokenizer
from duo_scale.recipes.load import load_recipe
from duo_scale.recipes.scale import scaling
from duo_scale.registry.catalog import Registry
from duo_scale.storage.schemes import is_bucket
from duo_scale.storage.store import open_root, open_store


def _load_recipe(
    recipe: str | Tree, changes: list[str | dict[str, Any]], complete: Callable[[Tree], Tree]
) -> Recipe:
    """Loads a recipe that may also be in a bucket, as a sweep leaves its winner in the root."""
    if not isinstance(recipe, str) or not is_bucket(recipe):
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
    recipe: str | Tree,
    overrides: Sequence[str] | None,
    workers: int | None = None,
    name: str | None = None,
    data: str | Tree | list[str | Tree] | None = None,
    scale: str | None = None,
    baselines: str | None = None,
    root: str | os.PathLike[str] | None = None,
    teacher: str | None = None,
) -> Recipe:
    """Loads a recipe with the changes that --set, --data, --scale and the other options make."""
    registry = functools.cache(lambda: Registry(open_root(root)))
    own_overrides = _without_site(overrides)

    def complete(tree: Tree) -> Tree:
        tree = inherit(tree, registry, teacher)
        if names_tokenizer(tree):
            return tree
        # The recipe takes its tokenizer from its network, and so is not whole until that is known.
        return merge(tree, {"model": apply_overrides({}, own_overrides).get("model", {})})

    # Without these, a recipe may not be whole enough to be named or scaled.
    changes: list[str | dict[str, Any]] = [
        override for override in own_overrides if re.match(r"\s*(init_from|data\.train)\s*=", override)
    ]
    if data:
        # A name of its own lets the user's text share a root with the recipe's.
        sources = data if isinstance(data, list) else [data]
        url = validate(Source, sources[0], "--data").url
        stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePosixPath(url).name.partition(".")[0]).strip("-")
        unnamed = _load_recipe(recipe, [*changes, {"data": {"train": sources}}], complete)
        # A dictionary's name, unlike a file's, was chosen for this very call.
        is_named = isinstance(recipe, dict) and "name" in recipe
        own_name = unnamed.name if is_named else unnamed.name_with(stem[:40] or "data", 40)
        changes.append({"name": own_name, "data": {"train": sources, "validation": []}})
    if scale:
        if scale not in get_args(Scale):
            raise UserError(f"there is no scale {scale!r}: choose {' or '.join(get_args(Scale))}")
        with_baselines = [*changes, {"baselines": baselines}] if baselines else changes
        whole = _load_recipe(recipe, with_baselines, complete)
        changes += scaling(whole, cast(Scale, str(scale)))
        if data:
            # A rehearsal on the user's own text downloads no other.
            changes.append({"evaluate": {"zero_shot": dict.fromkeys(whole.evaluate.zero_shot)}})
    changes += own_overrides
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

    changes = _without_site(overrides)
    if workers is not None:
        changes.append(f"resources.workers={workers}")
    # Compiling pays off over a long run, and seldom within one command on a CPU.
    tree = apply_overrides({"resources": {"compile": "none"}}, changes)
    return validate(Changeable, tree, "--set").resources


def _without_site(overrides: Sequence[str] | None) -> list[str]:
    return [override for override in overrides or [] if not is_for_site(override)]
