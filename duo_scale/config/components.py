"""Components: the parts of an experiment that a recipe chooses by name.

They are plain dataclasses, so the maths can be imported where only torch is installed.
"""

import dataclasses
import inspect
import re
from abc import ABC
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

C = TypeVar("C", bound="type[Component]")

# In the order of registration.
REGISTERED: list["type[Component]"] = []
# Marks a field that the kit fills in, and a recipe cannot.
NOT_A_SETTING = {"is_setting": False}


def setting(default: Any, **limits: float) -> Any:
    """A setting with limits, such as `setting(0.9, ge=0, lt=1)`. It takes gt, ge, lt and le."""
    return dataclasses.field(default=default, metadata=limits)


def added_setting(default: Any, **limits: float) -> Any:
    """One that the first release lacks. While it has its default, records and keys omit it."""
    return dataclasses.field(default=default, metadata={**limits, "exclude_if": lambda each: each == default})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Component(ABC):
    """A subclass's annotated attributes are its settings. `__post_init__` may raise ValueError on them."""

    role: ClassVar[str]
    kind: ClassVar[str]
    # For tables and figures. It is the kind, unless the class itself says otherwise.
    title: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls.kind = vars(cls).get("kind", cls.__name__)


def register(kind: str) -> Callable[[C], C]:
    """A class decorator that lets a recipe choose the class by the name `kind`."""
    if not isinstance(kind, str) or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", kind):
        raise ValueError('write @register("kind"), with up to 40 lower-case letters, digits, - and _')

    def add(component: C) -> C:
        if not hasattr(component, "role"):
            raise TypeError(f"{component.__name__} must extend a component, such as Method or Sampler")
        if inspect.isabstract(component):
            raise TypeError(f"{component.__name__} lacks {', '.join(sorted(component.__abstractmethods__))}")
        component.kind, component.title = kind, vars(component).get("title", kind)
        REGISTERED.append(component)
        return component

    return add
