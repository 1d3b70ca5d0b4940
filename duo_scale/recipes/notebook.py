"""Components that are defined in a notebook or a script, and so exist only in this process.

Each is a plug-in of its own, notebook:KIND@SHA256, whose hash is that of its definition. So it counts in a
run's identity and a result's key as a file does.
"""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from duo_scale.config.choice import shortened
from duo_scale.config.components import REGISTERED, Component
from duo_scale.errors import UserError
from duo_scale.recipes.definitions import definition_of
from duo_scale.registry.plugins import PluginCode, folder_of

_REF = re.compile(r"notebook:([a-z0-9_-]+)@[0-9a-f]{64}")
_FILE = "definition.txt"


@dataclass
class Defined:
    """One version of a component. A method comes with its own distiller, if the notebook has that too."""

    code: PluginCode
    components: list[type[Component]]
    # The definition's hash when it last ran, as it may itself have changed a variable, such as a counter.
    latest: str


_DEFINED: dict[str, Defined] = {}
_is_running = False


def is_from_notebook(ref: str) -> bool:
    return _REF.fullmatch(ref) is not None


def is_built_in(component: type[Component]) -> bool:
    return component.__module__.startswith("duo_scale.")


def has_no_file(component: type[Component]) -> bool:
    """Says whether the class is one that no other process could import."""
    is_local = "<locals>" in component.__qualname__
    return is_local or component.__module__ == "__main__" or component.__module__ not in sys.modules


def current(components: Iterable[type[Component]]) -> list[type[Component]]:
    """Returns the latest class of each role and kind, as running a cell again registers its classes again."""
    components = list(components)
    latest = {(component.role, component.kind): component for component in components}
    by_name = {component.__qualname__: component for component in components}
    taken = {(component.role, component.kind) for component in REGISTERED if is_built_in(component)}
    # Taking a built-in kind is an error, which giving the class another kind must mend.
    return [
        component
        for key, component in latest.items()
        if key not in taken or by_name[component.__qualname__] is component
    ]


def ref_of(component: type[Component], others: Iterable[type[Component]]) -> str:
    """Returns the ref of a component as it is defined now."""
    defined = _define([component, *_own_distillers(component, others)])
    for ref, known in _DEFINED.items():
        if known.latest == defined.latest:
            known.components = defined.components
            return ref
    ref = f"notebook:{component.kind}@{defined.latest}"
    _DEFINED[ref] = defined
    return ref


def _own_distillers(component: type[Component], others: Iterable[type[Component]]) -> list[type[Component]]:
    own = getattr(component, "distiller", None) if component.role == "method" else None
    return [other for other in others if (other.role, other.kind) == ("distiller", own)]


def _define(components: list[type[Component]]) -> Defined:
    code = PluginCode({_FILE: definition_of(components).encode(errors="backslashreplace")})
    return Defined(code, components, code.sha256)


def defined_among(ref: str, components: Sequence[type[Component]]) -> Defined | None:
    """Returns the first of these components that has this definition, if any has."""
    kind, _, sha256 = ref.removeprefix("notebook:").partition("@")
    for component in (component for component in components if component.kind == kind):
        for distillers in (*([other] for other in _own_distillers(component, components)), []):
            defined = _define([component, *distillers])
            if defined.latest == sha256:
                return defined
    return None


def defined_as(ref: str) -> Defined:
    """Returns the component that has this definition. It may since have moved, unchanged, into a file."""
    if ref in _DEFINED:
        return _DEFINED[ref]
    kind = ref.removeprefix("notebook:").partition("@")[0]
    own = [component for component in reversed(REGISTERED) if not is_built_in(component)]
    if defined := defined_among(ref, own):
        _DEFINED[ref] = defined
        return defined
    if any(component.kind == kind for component in own):
        state = f"and {kind}, or a function or variable that it reads, is now defined differently"
    else:
        state = "and is not defined here"
    raise UserError(
        f"this needs {shortened(ref)}, which was defined in a notebook or a script, {state}. Run that "
        "definition again, or put it in a file and name that with --plugin or plugins=. The root's "
        f"{folder_of(ref)}/{_FILE} shows what it was"
    )


@contextlib.contextmanager
def running_definitions() -> Iterator[None]:
    """Forgets the versions that have changed since they last ran, and then lets the others run.

    A class outlives its cell, but goes on to use whatever its notebook's names stand for now.
    """
    global _is_running
    if _is_running:
        yield
        return
    for ref, defined in list(_DEFINED.items()):
        if _define(defined.components).latest != defined.latest:
            del _DEFINED[ref]
    _is_running = True
    try:
        yield
    finally:
        _is_running = False
        for defined in _DEFINED.values():
            defined.latest = _define(defined.components).latest


def require_file(refs: Iterable[str], because: str, otherwise: str) -> None:
    """Refuses work outside this process, if it needs a component that only this process has."""
    if kinds := [found[1] for found in map(_REF.fullmatch, refs) if found]:
        raise UserError(
            f"{', '.join(kinds)} was defined in a notebook or a script, so it runs only in that process, and "
            f"{because}. Move it to a .py file, and name that under `plugins` in the recipe of a new run; "
            f"or {otherwise}"
        )
