"""Where text comes from, and how to read it."""

import codecs
import os
import re
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from duo_scale.config.base import Settings, Url

HUB = "hub:"
BUILTIN = "builtin:"

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet"]
Documents = Literal["line", "paragraph", "file"]
Detokenizer = Literal["wikitext", "ptb", "lm1b", "lambada", "scientific-papers"]

_FILE_OPTIONS = ("format", "encoding", "delimiter", "header", "documents", "member")
_HUB_OPTIONS = ("subset", "split", "revision")


class Source(Settings):
    """A file, folder, glob, hub data set or built-in corpus. A bare string stands for its `url`."""

    url: Url = Field(min_length=1)
    format: Format | None = None
    column: str | StrictInt | tuple[str | StrictInt, ...] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    documents: Documents = "line"
    member: str | None = None
    strip: bool = False
    detokenizer: Detokenizer | None = None
    expected_records: int | None = Field(default=None, ge=0)
    # Read only this many records.
    limit: int | None = Field(default=None, ge=1)
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns asked for, as a command line would spell them."""
        if self.column is None:
            return ()
        return tuple(map(str, self.column)) if isinstance(self.column, tuple) else (str(self.column),)

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("column")
    @classmethod
    def _unwrap_short_list(cls, column: Any) -> Any:
        """A repeatable flag arrives as a list; it must equal what a recipe says with a bare name."""
        if isinstance(column, tuple) and len(column) <= 1:
            return column[0] if column else None
        return column

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # Unlike a look-up, this also refuses codecs such as base64.
        except (LookupError, UnicodeError):
            raise ValueError(f"{name!r} is not an encoding; try utf-8, cp1252, utf-16-le or gbk") from None
        return codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", r"\t"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("a delimiter is `tab` or one character other than a quote or a line break")
        return delimiter

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        foreign: tuple[str, ...]
        if self.url.startswith(HUB):
            kind, foreign = "a hub data set", _FILE_OPTIONS
        elif self.url.startswith(BUILTIN):
            kind, foreign = "a built-in corpus", (*_FILE_OPTIONS, *_HUB_OPTIONS, "column")
        else:
            kind, foreign = "files, only to `hub:ORG/NAME`", _HUB_OPTIONS
        for name in foreign:
            if getattr(self, name) != Source.model_fields[name].default:
                raise ValueError(f"`--{name}` (recipe key `{name}`) does not apply to {kind}; leave it out")
        return self


def portable(name: str) -> str:
    """A public name as it is, and of any other only the last part: the rest describes someone's machine."""
    is_on_hub = re.fullmatch(rf"({HUB})?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) and not os.path.exists(name)
    if is_on_hub or name.startswith(BUILTIN):
        return name
    return PurePosixPath(name.partition("?")[0] if "://" in name else os.path.abspath(name)).name or "/"
