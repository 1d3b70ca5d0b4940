"""Changing a tree of settings, as `extends` and --set do."""

from collections.abc import Iterable
from typing import Any

from duo_scale.config.training import DISTILLATION_BUDGET, WINDOW_UNITS, distillers_by_kind
from duo_scale.config.yaml_files import MAX_DEPTH, Tree, parse_yaml
from duo_scale.errors import UserError

# Holds the settings that a network is to take only if it has them.
IF_KNOWN = "(if known)"
# A `distill` section that names no kind is written for these two, which have the same settings.
_PAPERS_DISTILLERS = (None, "dcd", "sdtt")
DEFAULT_KINDS = {
    "objective": "duo",
    "model": "dit",
    **{f"{stage}.optimizer": "adamw" for stage in ("train", "distill")},
    **{f"{stage}.schedule": "constant" for stage in ("train", "distill")},
}


def apply_overrides(tree: Tree, overrides: Iterable[str | Tree]) -> Tree:
    """Returns the tree with each override, `a.b=value` or a nested mapping, applied in order."""
    for override in overrides:
        tree = merge(tree, _parse_override(override) if isinstance(override, str) else override)
    return tree


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise UserError(f"--set {key}: write an override as section.key=value")
    if key.count(".") >= MAX_DEPTH:
        raise UserError(f"--set {key:.40}...: nested deeper than the limit of {MAX_DEPTH} levels")
    return nest(key.strip(), parse_yaml(text, f"--set {key}"))


def nest(key: str, value: Any) -> Tree:
    """Returns {a: {b: value}} for the key a.b."""
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merge(base: Tree, changes: Tree, path: tuple[str, ...] = ()) -> Tree:
    """Returns `base` with the changes. Sections are merged key by key, and other values replaced."""
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        place = (*path, str(key))
        # A variation is a set of changes to the recipe, with the same keys.
        name = ".".join(place[2:] if place[0] == "variations" else place)
        if name in DEFAULT_KINDS:
            old = _as_section(old)
            value = _as_section(value)
        if name == "distill.also" and value:
            old = distillers_by_kind(old)
            value = distillers_by_kind(value)
        if isinstance(value, dict) and isinstance(old, dict):
            value = merge(_inherited(name, old, value), value, place)
        merged[key] = value
    return merged


def _as_section(choice: Any) -> Any:
    """Expands a component's bare name into a section."""
    return {"kind": choice} if isinstance(choice, str) else choice


def _inherited(name: str, old: Tree, new: Tree) -> Tree:
    """Returns what a changed section keeps of its old settings.

    A window in another unit, or another kind, keeps nothing. Another network keeps what it can use, and
    another method the size of its blocks.
    """
    if name == "distill" and "kind" in new:
        return _inherited_by_distiller(old, new["kind"])
    if name in DEFAULT_KINDS and "kind" in new and new["kind"] != old.get("kind", DEFAULT_KINDS[name]):
        kept = old.get(IF_KNOWN, {}) | old
        if name == "objective" and kept.get("block"):
            return {IF_KNOWN: {"block": kept["block"]}}
        return {IF_KNOWN: kept} if name == "model" else {}
    return {} if name.endswith("window") and any(unit in new for unit in WINDOW_UNITS) else old


def _inherited_by_distiller(old: Tree, kind: Any) -> Tree:
    """Returns what another distiller keeps: the budget, and the settings that `also` had for it."""
    if kind == old.get("kind") or (kind in _PAPERS_DISTILLERS and old.get("kind") in _PAPERS_DISTILLERS):
        return old
    budget = {key: old[key] for key in DISTILLATION_BUDGET if key in old}
    further = distillers_by_kind(old.get("also"))
    own = further.get(str(kind)) if isinstance(further, dict) else None
    return budget | own if isinstance(own, dict) else budget
