"""The options that say how to read a source. Errors suggest them, so every command that reads has all."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from duo_scale.errors import UserError

# The options that were given, under the names of a Source's fields.
Reading = dict[str, Any]


def _reading(help: str, *names: str) -> object:
    return Option(*names, help=help, rich_help_panel="Reading the sources", show_default=False)


def _options(
    *,
    format: Annotated[
        str | None, _reading("text, json, jsonl, csv, tsv, parquet, arrow, npy, bin or fasta.")
    ] = None,
    column: Annotated[
        list[str] | None,
        _reading("The field with the text, chat or token ids, by name or number. Repeatable."),
    ] = None,
    prompt_column: Annotated[
        list[str] | None, _reading("The field with a pair's prompt. Repeatable.")
    ] = None,
    response_column: Annotated[str | None, _reading("The field with its response.")] = None,
    dtype: Annotated[str | None, _reading("Of the ids in a .bin file: uint16 (default), uint32, …")] = None,
    encoding: Annotated[str | None, _reading("For files that are not Unicode, such as cp1252.")] = None,
    delimiter: Annotated[str | None, _reading("What separates a table's columns.")] = None,
    header: Annotated[bool | None, _reading("Whether a table's first row names its columns.")] = None,
    quoting: Annotated[bool | None, _reading("Whether quotes enclose a table's fields, or are text.")] = None,
    skip_lines: Annotated[
        int | None, _reading("How many lines, such as a title, stand above a table.")
    ] = None,
    documents: Annotated[
        str | None, _reading("A document of plain text: line (default), paragraph or file.")
    ] = None,
    member: Annotated[str | None, _reading("A glob for the files to read inside a zip.")] = None,
    strip: Annotated[bool | None, _reading("Remove white space around each document.", "--strip")] = None,
    detokenizer: Annotated[str | None, _reading("wikitext, ptb, lm1b, lambada or scientific-papers.")] = None,
    expected_records: Annotated[
        int | None, _reading("Refuse a source with another number of records.")
    ] = None,
    subset: Annotated[str | None, _reading("A hub data set's configuration.")] = None,
    split: Annotated[str | None, _reading("A split of a hub data set, or of a saved one.")] = None,
    revision: Annotated[str | None, _reading("A hub data set's commit.")] = None,
) -> None:
    """Declares the options as typer wants them, in a signature."""


def with_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options in place of its last parameter, `reading`, which gets their values."""
    options = inspect.signature(_options).parameters
    own = [
        parameter for name, parameter in inspect.signature(command).parameters.items() if name != "reading"
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in options}
        given = {name: value for name, value in values.items() if value not in (None, [], ())}
        command(**arguments, reading=given)

    parameters = [*own, *options.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def source_of(url: str | None, reading: Reading, flag: str = "--data") -> dict[str, Any] | None:
    """Returns the source that `flag` names, as a recipe would give it."""
    if url is not None:
        return {"url": url, **reading}
    if reading:
        name = next(iter(reading))
        raise UserError(
            f"--{name.replace('_', '-')} says how to read {flag}, which is not given. "
            f"For a source in a recipe, set its key `{name}`"
        )
    return None
