"""The figures that the paper prints."""

import functools
from pathlib import Path

import yaml
from pydantic import Field

from duo_scale.storage.records import Part


class PrintedRow(Part):
    values: list[float | None]
    marks: str = ""
    kind: str | None = None
    # Of a model that the paper only quotes.
    name: str = ""
    process: str = ""


class PrintedTable(Part):
    title: str
    # From a bound's label to the column's heading.
    columns: dict[str, str]
    marks: dict[str, str] = Field(default_factory=dict)
    rows: list[PrintedRow] = Field(default_factory=list)


class Published(Part):
    likelihood: dict[int, PrintedTable]
    steps: list[int]
    # By method, then round (0 is undistilled), then "perplexity" or "entropy", in the order of `steps`.
    quality: dict[str, list[dict[str, list[float]]]]


@functools.cache
def published() -> Published:
    return Published.model_validate(yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()))
