"""Options that several commands share, and how results are printed."""

import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from duo_scale.runtime.display import printable
from duo_scale.runtime.display import table as table

if TYPE_CHECKING:
    from duo_scale.registry.catalog import Registry


class ScaleName(StrEnum):
    tiny = "tiny"
    small = "small"


RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A packaged recipe, such as demo, or a YAML file.")
]
Ref = Annotated[str, Argument(metavar="REF", help="RUN, RUN@STEP or RUN@best.")]
Root = Annotated[
    str | None,
    Option(
        envvar="DUO_SCALE_ROOT",
        metavar="URL",
        help="The folder or bucket (s3://, gs://, az://) that holds everything.",
        show_default="duo-store",
    ),
]
Runs = Annotated[list[str] | None, Argument(metavar="[RUN]...", show_default="every run")]
Workers = Annotated[int | None, Option(min=1, help="How many workers.", show_default="one a GPU")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
ResourceOverrides = Annotated[
    list[str] | None, Option("--set", metavar="resources.KEY=VALUE", help="Repeatable.")
]
Seed = Annotated[int, Option(min=0, help="Decides the noise.")]


class FormOption(StrEnum):
    auto = "auto"
    text = "text"
    pair = "pair"


Form = Annotated[
    FormOption,
    Option(help="Give a prompt as text to go on with, or as a pair's. auto goes by model and item."),
]
MaxTooLong = Annotated[
    float,
    Option(
        min=0, max=1, metavar="SHARE", help="Go on even if this share of the examples does not fit a row."
    ),
]
Eos = Annotated[bool, Option(help="Put an EOS after each document of text. Zero-shot evaluation does not.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Name = Annotated[str | None, Option(metavar="RUN", help="The run's name.", show_default="the recipe's")]
DataPath = Annotated[
    str | None, Option("--data", metavar="URL", help="Learn from this text, in a run named after it.")
]
Scale = Annotated[
    ScaleName | None,
    Option(help="Rehearse the same tasks small: tiny suits a laptop, small keeps the real network."),
]
Baselines = Annotated[
    str | None, Option(metavar="all|NAME,...", help="Also train and evaluate these methods, such as ar,mdlm.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE", help="Load this plug-in: a file, a folder or a module. Repeatable."),
]
Until = Annotated[int | None, Option(min=1, metavar="STEP", help="Save and pause at this step.")]


def open_registry(root: str | None) -> "Registry":
    from duo_scale.registry.catalog import Registry
    from duo_scale.storage.store import open_root

    return Registry(open_root(root))


def load_plugins(plugins: list[str] | None) -> list[str]:
    from duo_scale.recipes.plugins import load_plugin

    return [load_plugin(plugin) for plugin in plugins or ()]


def emit(as_json: bool, value: Any, text: str) -> None:
    """Prints a result on standard output: `value` as JSON, or else `text`."""
    print(json.dumps(value) if as_json else printable(text), flush=True)


def figure(value: float | None) -> str:
    """Formats a number for a table, with a dash for a missing one."""
    return "-" if value is None else f"{value:.4g}"
