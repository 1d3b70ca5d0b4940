"""Running any command from Python, in the caller's process."""

import contextlib
import io
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import typer
import typer.main

from duo_scale.api.commands import leaving_the_process_unchanged, overrides_as_text
from duo_scale.api.texts import Sources
from duo_scale.cli.main import app
from duo_scale.config.source import PromptSource, ScoredSource, Source
from duo_scale.errors import UserError

# These print a line of JSON for each item.
_LISTS = ("sample", "judge", "score", "logs")
_COLUMN_OPTIONS = ("column", "prompt_column", "response_column")
_PRIVATE = ("attend", "slurm-job", "tensorboard")


def command(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Runs a command of the command line, and returns what its --json prints.

    `command("judge", "mine", steps=[4, 8], top_p=0.9)` is `duo-scale judge mine --steps 4 --steps 8 --top-p
    0.9`. With `json=False`, the command prints its text and None is returned.
    """
    found = _find(name)
    as_json = options.pop("json", True)
    options = {key: value for key, value in options.items() if value is not None}
    sources = Sources(options.get("root"), may_write=name != "plan")
    columns = {key: options[key] for key in _COLUMN_OPTIONS if key in options}
    for key, kind in (("data", ScoredSource if name == "score" else Source), ("prompts", PromptSource)):
        if key in options:
            options |= _as_options(sources.of(options[key], kind, **columns), key)
    if name == "prepare" and len(arguments) == 1:
        options |= _as_options(sources.of(arguments[0], **columns), "sources")
        arguments = (options.pop("sources"),)
    for key in options.keys() & {"overrides", "set"}:
        options[key] = overrides_as_text(options[key], sources)

    # No text can stand for a recipe that is a dictionary, so that goes round the parser.
    recipe = None
    if arguments and isinstance(arguments[0], Mapping) and found.params[0].name == "recipe":
        recipe = arguments[0]
        arguments = ("-", *arguments[1:])
    elif isinstance(options.get("recipe"), Mapping):
        recipe = options["recipe"]
        options["recipe"] = "-"

    if as_json and any(parameter.name == "as_json" for parameter in found.params):
        options["json"] = True
    words = [word for key, value in options.items() for word in _flags(found, name, key, value)]
    try:
        context = found.make_context(name, [*words, "--", *map(_word, arguments)])
    except Exception as error:  # The parser's errors have no public base class in every release of typer.
        if not hasattr(error, "format_message"):
            raise
        raise UserError(f"{name}: {error.format_message()}") from None
    if recipe is not None:
        context.params["recipe"] = sources.in_settings(recipe)

    printed = io.StringIO()
    capture = contextlib.redirect_stdout(printed) if as_json else contextlib.nullcontext()
    try:
        with leaving_the_process_unchanged(), capture, context:
            found.invoke(context)
    except typer.Exit as stop:
        if stop.exit_code:
            warnings.warn(f"`{name}` found a fault or a failure; see what it gave", stacklevel=2)
    if not as_json:
        return None
    values = [json.loads(line) for line in printed.getvalue().splitlines()]
    return values if name in _LISTS else values[0]


def _find(name: str) -> Any:
    """Returns the parser's object for a command, such as `plan` or `registry list`."""
    group: Any = typer.main.get_command(app)
    commands: dict[str, Any] = {}
    for word, found in group.commands.items():
        inner = getattr(found, "commands", {"": found})
        commands |= {f"{word} {last}".strip(): inner[last] for last in inner if word not in _PRIVATE}
    if name == "tensorboard":
        raise UserError("in a notebook, run %load_ext tensorboard and %tensorboard --logdir ROOT/tensorboard")
    if name not in commands:
        raise UserError(
            f"there is no command {name!r}: choose one of {', '.join(commands)}, and give its arguments apart"
        )
    return commands[name]


def _as_options(sources: list[Any], key: str) -> dict[str, Any]:
    """Returns data as the command line takes it: one URL, and its reading options."""
    source, *others = sources
    if others:
        raise UserError(f"a command takes one source as {key}=; give a folder, or list them in the recipe")
    if isinstance(source, str):
        return {key: source}
    return {key if option == "url" else option: value for option, value in source.items()}


def _flags(found: Any, name: str, key: str, value: Any) -> list[str]:
    """Returns a keyword as words of the command line. It is named after its flag, or as in `train`."""
    flag = f"--{key.replace('_', '-')}"
    options = [parameter for parameter in found.params if parameter.param_type_name == "option"]
    option = next((option for option in options if flag in option.opts or key == option.name), None)
    if option is None:
        keys = ", ".join(option.opts[0].removeprefix("--").replace("-", "_") for option in options)
        raise UserError(f"{name} has no option {key}; it has {keys}")
    flag = option.opts[0]
    if option.is_flag:
        if not isinstance(value, bool):
            raise UserError(f"{name}: {key} is True or False")
        return [flag] if value else option.secondary_opts[:1]
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [f"{flag}={_word(value)}"]
    if key == "baselines":
        return [f"{flag}={','.join(value)}"]
    if not option.multiple:
        raise UserError(f"{name}: {key} takes one value, and got several")
    return [f"{flag}={_word(item)}" for item in value]


def _word(value: Any) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
