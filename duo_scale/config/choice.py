"""A component as recipes and records hold it: plain data, which can be read without the component's code."""

import re
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationInfo, model_validator

from duo_scale.config.base import Settings
from duo_scale.config.secrets import without_secrets

# A plug-in's file, folder or module, and the SHA-256 of its code.
PLUGIN_REF = re.compile(r"([^@/\\\x00]+)@([0-9a-f]{64})")
PluginRef = Annotated[str, Field(pattern=rf"^{PLUGIN_REF.pattern}$")]


def omit_if_default(default: Any) -> Any:
    """Declares a setting that records and keys omit while it has its default.

    A setting that is added to a released format needs this, so that stored runs keep their identity.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


def shortened(ref: str) -> str:
    """Returns a plug-in's ref with only the first 12 digits of its hash."""
    return ref[: ref.index("@") + 13]


class Choice(Settings):
    """A kind and its settings. A bare string stands for the kind."""

    model_config = ConfigDict(extra="allow")

    kind: str
    # This is filled in when the recipe is loaded. It is None for a built-in kind.
    plugin: PluginRef | None = omit_if_default(None)

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}

    def __str__(self) -> str:
        listed = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        return f"{self.kind} ({listed})" if listed else self.kind

    @model_validator(mode="before")
    @classmethod
    def _from_kind_without_secrets(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict):
            return without_secrets(value, (str(value.get("kind", "")),), info)
        return {"kind": value} if isinstance(value, str) else value


class MethodChoice(Choice):
    """A recipe's `objective` section."""

    kind: str = "duo"


class NetworkChoice(Choice):
    """A recipe's `model` section."""

    kind: str = omit_if_default("dit")

    @property
    def as_chosen(self) -> "NetworkChoice":
        """The choice without the copy of config.json that the network `hf` is given as the recipe loads.

        A run keeps the copy that it began with, so an edit on the hub does not make it another run.
        """
        if self.kind != "hf" or self.plugin:
            return self
        return NetworkChoice(
            kind=self.kind, **{key: value for key, value in self.settings.items() if key != "config"}
        )
