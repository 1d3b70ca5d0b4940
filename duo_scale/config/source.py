"""Where text comes from, and how to read it."""

from typing import Any

from pydantic import model_validator

from duo_scale.config.base import Settings, Url


class Source(Settings):
    """A file, folder, glob, hub data set or built-in corpus. A bare string stands for its `url`."""

    url: Url

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value
