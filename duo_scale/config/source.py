"""Where text comes from, and how to read it."""

import codecs
import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StrictInt,
    field_validator,
    model_validator,
)

from duo_scale.config.base import Settings, Url
from duo_scale.config.choice import omit_if_default

HUB = "hub:"
BUILTIN = "builtin:"

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "npy", "bin", "fasta"]
Dtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
Columns = str | StrictInt | tuple[str | StrictInt, ...] | None
Documents = Literal["line", "paragraph", "file"]
Detokenizer = Literal["wikitext", "ptb", "lm1b", "lambada", "scientific-papers"]

_TABLE_OPTIONS = ("delimiter", "header", "quoting", "skip_lines")
_FILE_OPTIONS = ("format", "encoding", *_TABLE_OPTIONS, "documents", "member", "dtype")
_HUB_OPTIONS = ("subset", "revision")
_COLUMN_OPTIONS = ("column", "prompt_column", "response_column")
# These say how a source is used, and change none of its documents.
MIXING_OPTIONS = {"weight", "hold_out"}


def _count_or_share(value: float) -> float:
    if value <= 0 or (value >= 1 and not value.is_integer()):
        raise ValueError("give a share between 0 and 1, or a whole number of documents")
    return value


HoldOut = Annotated[float, AfterValidator(_count_or_share)]


class Source(Settings):
    """A file, folder, glob, hub data set or built-in corpus. A bare string stands for its `url`."""

    # Whether its records are prompts to answer, and not text to learn from.
    holds_prompts: ClassVar[bool] = False
    # Whether its records are items to score, each of which counts whatever is to be learnt of it.
    holds_items: ClassVar[bool] = False
    # The version of the rules by which files become rows. It rises when the same files give other rows.
    packing_version: ClassVar[int] = 2

    url: Url = Field(min_length=1)
    format: Format | None = None
    column: Columns = None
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
    prompt_column: Columns = omit_if_default(None)
    response_column: str | StrictInt | None = omit_if_default(None)
    # The type of the token ids in a .bin file.
    dtype: Dtype | None = omit_if_default(None)
    # Whether quotes enclose a table's fields, or are text.
    quoting: bool | None = omit_if_default(None)
    # How many lines stand above a table.
    skip_lines: NonNegativeInt = omit_if_default(0)
    weight: PositiveFloat | None = omit_if_default(None)
    hold_out: HoldOut | None = omit_if_default(None)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns asked for, as a command line would give them. The response's column comes last."""
        columns: list[str | int] = []
        for option in _COLUMN_OPTIONS:
            named = getattr(self, option)
            if isinstance(named, tuple):
                columns += named
            elif named is not None:
                columns.append(named)
        return tuple(map(str, columns))

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("column", "prompt_column")
    @classmethod
    def _unwrap_short_list(cls, column: Any) -> Any:
        """Makes the list that a repeatable flag gives equal to the bare name that a recipe would have."""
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
            kind = "a hub data set"
            foreign = _FILE_OPTIONS
        elif self.url.startswith(BUILTIN):
            kind = "a built-in corpus"
            foreign = (*_FILE_OPTIONS, *_HUB_OPTIONS, *_COLUMN_OPTIONS, "split")
        else:
            kind = "files, only to `hub:ORG/NAME`"
            foreign = _HUB_OPTIONS
        for name in foreign:
            if getattr(self, name) != Source.model_fields[name].default:
                flag = name.replace("_", "-")
                raise ValueError(f"`--{flag}` (recipe key `{name}`) does not apply to {kind}; leave it out")
        given = {name for name in _COLUMN_OPTIONS if getattr(self, name) is not None}
        if given not in (set(), {"column"}, {"prompt_column", "response_column"}):
            raise ValueError("pairs need both `prompt_column` and `response_column`, in place of `column`")
        return self


class PromptSource(Source):
    """A source of prompts to answer."""

    holds_prompts: ClassVar[bool] = True


class ScoredSource(Source):
    """A source of items to score."""

    holds_items: ClassVar[bool] = True


def portable(name: str) -> str:
    """Returns a public name as it is, and only the last part of any other, which is someone's path."""
    is_on_hub = re.fullmatch(rf"({HUB})?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) and not os.path.exists(name)
    if is_on_hub or name.startswith(BUILTIN):
        return name
    path = name.partition("?")[0] if "://" in name else os.path.abspath(name)
    return PurePosixPath(path).name or "/"
