"""Reading a recipe: a packaged name, a YAML file or a dictionary, what it extends, and overrides."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from duo_scale.config.components import Component
from duo_scale.config.overrides import apply_overrides, merge
from duo_scale.config.recipe import BASELINES, QUOTED, Baseline, Recipe
from duo_scale.config.yaml_files import MAX_DEPTH, Tree, read_mapping
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.recipes.components import omitted_defaults
from duo_scale.recipes.distillation import require_named_distillers
from duo_scale.recipes.finetuning import under_init_from
from duo_scale.recipes.plugins import with_notebook_components
from duo_scale.recipes.resolve import plugins_named, resolve

PACKAGED = Path(__file__).parent / "packaged"
# What a variation may change: its runs must be scored on the same rows.
_VARIABLE = ("seed", "objective", "model", "train", "distill", "evaluate.sample_steps")
# A count of steps cannot suit a large recipe, whose pace differs a hundredfold with the number of GPUs.
_LARGE_RECIPE_TOKENS = 100_000_000
_CHECKPOINT_MINUTES = 10.0
# A recipe that is a dictionary has no file to be named after.
_UNNAMED = "notebook"
# The sections that choose no component, whatever names they hold.
_WITHOUT_COMPONENTS = ("name", "data", "init_from", "start_from", "plugins", "resources", "baselines")


def load_recipe(
    given: str | Tree,
    overrides: Iterable[str | Tree] = (),
    copy: Path | None = None,
    complete: Callable[[Tree], Tree] = dict,
) -> Recipe:
    """Reads and checks a recipe. A URL needs a local `copy`.

    Overrides are `a.b=value` strings or nested mappings, applied in order. `complete` then fills in gaps.
    """
    if isinstance(given, str):
        subject = f"recipe {given}"
        tree = _read(copy, seen=()) if copy else _find(given, Path(), seen=())
    else:
        subject = "the recipe"
        tree = _extended({"name": _UNNAMED, **_plain(given, ())}, Path(), subject, seen=())
    overrides = list(overrides)
    changes = apply_overrides({}, overrides)
    if changes.get("init_from"):
        tree = under_init_from(tree)
    tree = complete(apply_overrides(tree, overrides))
    chosen = {key: value for key, value in tree.items() if key not in _WITHOUT_COMPONENTS}
    plugins = with_notebook_components(plugins_named(tree, subject), set(_names_in(chosen)))
    recipe = resolve(tree | {"plugins": plugins}, subject)
    require_named_distillers(recipe, changes, subject)
    if not tree.get("cadence", {}).keys() & {"checkpoint_every", "checkpoint_minutes"}:
        cadence = recipe.cadence.model_copy(update={"checkpoint_minutes": _default_minutes(recipe)})
        recipe = recipe.model_copy(update={"cadence": cadence})
    return recipe


def _plain(value: Any, path: tuple[str, ...]) -> Any:
    """Returns a copy of Python's values with the types that YAML would give."""
    if len(path) > MAX_DEPTH:
        raise UserError(f"the recipe is nested deeper than the limit of {MAX_DEPTH} levels")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*path, str(number))) for number, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    problem = f"a setting cannot be of type {type(value).__name__}"
    if isinstance(value, Component) or (isinstance(value, type) and issubclass(value, Component)):
        problem = "choose a component by the kind that @ext.register gives it, as a string"
    raise UserError(f"the recipe: {'.'.join(path)}: {problem}")


def _names_in(value: Any, key: str = "") -> Iterator[str]:
    """Yields whatever could be a component's kind, also in a variation or a sweep's space."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _names_in(item, key)
    elif isinstance(value, dict):
        if key.endswith("also"):
            yield from value
        for name, item in value.items():
            yield from _names_in(item, str(name))


def _default_minutes(recipe: Recipe) -> float | None:
    """Returns the time between the checkpoints of a recipe that does not space them. None means by steps."""
    rows = recipe.train.steps * recipe.train.batch
    if recipe.distill:
        rows += sum(distill.rounds * distill.steps * distill.batch for distill in recipe.distill.sections)
    return _CHECKPOINT_MINUTES if rows * recipe.data.length >= _LARGE_RECIPE_TOKENS else None


def baseline_of(recipe: Recipe, kind: Baseline) -> Recipe:
    """Returns the recipe that gives the same data, network and budget to another method."""
    return resolve(_as_baseline(recipe.model_dump(), kind), f"the baseline {kind}")


def variations_of(recipe: Recipe) -> list[Recipe]:
    """Returns a recipe for each of this one's variations."""
    tree = recipe.model_dump(exclude={"baselines", "variations"})
    varied = []
    for key, changes in recipe.variations.items():
        named = set(changes)
        if isinstance(evaluate := changes.get("evaluate"), dict):
            named.remove("evaluate")
            named.update(f"evaluate.{name}" for name in evaluate)
        if others := named.difference(_VARIABLE):
            raise UserError(
                f"variations.{key} changes {min(others)}; it may change only {', '.join(_VARIABLE)}"
            )
        varied.append(resolve(merge(tree, {**changes, "name": f"{recipe.name}-{key}"}), f"variations.{key}"))
    return varied


def _as_baseline(tree: Tree, kind: Baseline) -> Tree:
    # The baselines of owt-mdlm are those of owt.
    family = str(tree["name"]).removesuffix(f"-{tree.get('objective', {}).get('kind')}")
    cleared = dict.fromkeys(("start_from", "init_from", "sweep", "variations"))
    own: Tree = {"name": f"{family}-{kind}", "baselines": [], **cleared}
    return merge(tree, own | read_mapping(PACKAGED / "baselines" / f"{kind}.yaml", "a recipe", "objective"))


def _find(name_or_path: str, base: Path, seen: tuple[Path, ...]) -> Tree:
    """Reads a packaged recipe, a file relative to `base`, or a packaged recipe's baseline."""
    packaged = {path.stem: path for path in sorted(PACKAGED.glob("*.yaml"))}
    path = packaged.get(name_or_path) or base / os.path.expanduser(name_or_path)
    if os.path.isfile(path):
        return _read(path, seen)
    for kind in (*BASELINES, *QUOTED):
        if parent := packaged.get(name_or_path.removesuffix(f"-{kind}")):
            return _as_baseline(_read(parent, seen), kind)
    raise UserError(
        f"there is no recipe {name_or_path!r}: give a YAML file, one of {', '.join(packaged)}, "
        "or a baseline of one, such as owt-mdlm"
    )


def _read(path: Path, seen: tuple[Path, ...]) -> Tree:
    """Reads a recipe's file, merged with what it extends. `seen` holds the files that extend this one."""
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    if len(seen) > MAX_DEPTH:
        raise UserError(f"{seen[0]} extends a chain of more than the limit of {MAX_DEPTH} recipes")
    tree = read_mapping(path, "a recipe", "data and train")
    # The name is never inherited, or a variation would claim the run of the recipe it extends.
    tree.setdefault("name", path.stem)
    return _extended(tree, path.parent, str(path), (*seen, path.resolve()))


def _extended(tree: Tree, folder: Path, subject: str, seen: tuple[Path, ...]) -> Tree:
    """Merges a recipe with what it extends. The files that it names are found from `folder`."""
    parent = tree.pop("extends", None)
    base = {} if parent is None else _find(str(parent), folder, seen)
    if tree.get("init_from"):
        base = under_init_from(base)
    # Plug-ins add to the inherited ones, and take the place of one with the same name.
    own_plugins = [_within(folder, plugin) for plugin in plugins_named(tree, subject)]
    plugins = [*base.get("plugins", ()), *own_plugins]
    by_name = {os.path.basename(plugin).partition("@")[0]: plugin for plugin in plugins}
    return merge(base, tree | {"plugins": list(by_name.values())})


def _within(folder: Path, plugin: str) -> str:
    """Resolves a plug-in's path against its recipe's folder. A module or a ref stays as it is."""
    path = folder.absolute() / os.path.expanduser(plugin)
    is_path = plugin.endswith(".py") or "/" in plugin or os.path.isfile(path / "__init__.py")
    return str(path) if is_path else plugin


def as_written(recipe: Recipe) -> Tree:
    """Returns a recipe as a file would give it.

    Only `plugins` names the code of its components, so that an edited plug-in can take over.
    """

    def unpinned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unpinned(item) for key, item in value.items() if key != "plugin"}
        return [unpinned(item) for item in value] if isinstance(value, list) else value

    tree: Tree = unpinned(recipe.as_chosen.model_dump(mode="json", exclude_defaults=True))
    cadence = tree.get("cadence", {})
    if recipe.cadence.checkpoint_minutes == _default_minutes(recipe) and "checkpoint_every" not in cadence:
        # Left out, the minutes give way to a checkpoint_every that is set later.
        cadence.pop("checkpoint_minutes", None)
    elif recipe.cadence.checkpoint_minutes is None:
        tree["cadence"] = cadence | {"checkpoint_every": recipe.cadence.checkpoint_every}
    if recipe.distill and (recipe.distill.kind or recipe.distill.also):
        # What is left out here would be the distiller's own default, and not the section's.
        tree["distill"] = unpinned(recipe.distill.model_dump(mode="json"))
    objective = {"kind": recipe.objective.kind, **tree.get("objective", {})}
    if recipe.init_from:
        # What is left out here would be the parent's, and not the default.
        objective = omitted_defaults(Method, recipe.objective) | objective
        own = {"lr": recipe.train.lr, "optimizer": recipe.train.optimizer.kind}
        tree["train"] = own | tree.get("train", {})
    return tree | {"objective": objective}
