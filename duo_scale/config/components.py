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

# All components, in the order of registration.
REGISTERED: list["type[Component]"] = []
# Marks a field that the kit fills in, and a recipe cannot.
NOT_A_SETTING = {"is_setting": False}


def setting(default: Any, **limits: float) -> Any:
    """Declares a setting with limits, such as `setting(0.9, ge=0, lt=1)`. It takes gt, ge, lt and le."""
    return dataclasses.field(default=default, metadata=limits)


def added_setting(default: Any, **limits: float) -> Any:
    """Declares a setting added to a released component. Records and keys omit it while it has its default."""
    metadata = {**limits, "exclude_if": lambda value: value == default}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Component(ABC):
    """The base of all components.

    A subclass's annotated attributes are its settings. `__post_init__` may raise ValueError on them.
    """

    role: ClassVar[str]
    kind: ClassVar[str]
    # The name in tables and figures. It is the kind, unless the class itself says otherwise.
    title: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls.kind = vars(cls).get("kind", cls.__name__)


def register(kind: str) -> Callable[[C], C]:
    """Returns a class decorator that lets a recipe choose the class by the name `kind`."""
    if not isinstance(kind, str) or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", kind):
        raise ValueError('write @register("kind"), with up to 40 lower-case letters, digits, - and _')

    def add(component: C) -> C:
        if not hasattr(component, "role"):
            raise TypeError(f"{component.__name__} must extend a component, such as Method or Sampler")
        if inspect.isabstract(component):
            raise TypeError(f"{component.__name__} lacks {', '.join(sorted(component.__abstractmethods__))}")
        component.kind = kind
        component.title = vars(component).get("title", kind)
        REGISTERED.append(component)
        return component

    return add
