"""The commands `import` and `export`."""

from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.errors import UserError
from duo_scale.runtime.display import display

_FROM_FILES = "what the files say"


def import_(
    path: Annotated[
        str,
        Argument(metavar="PATH", help="A hub folder or name, or a .safetensors or Lightning .ckpt file."),
    ],
    name: Annotated[str, Option(metavar="RUN", help="The new run's name.")],
    tokenizer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A Hugging Face name, a folder or a tokenizer.json.",
            show_default="the folder's, or the paper's for that vocabulary",
        ),
    ] = None,
    method: Annotated[
        str | None, Option(metavar="KIND", help="duo, mdlm, udlm, ar, …", show_default=_FROM_FILES)
    ] = None,
    time_conditioning: Annotated[
        bool | None, Option(help="Whether an MDLM reads the time.", show_default=_FROM_FILES)
    ] = None,
    heads: Annotated[int | None, Option(min=1, help="Attention heads.", show_default=_FROM_FILES)] = None,
    length: Annotated[int | None, Option(min=3, help="Tokens in a row.", show_default=_FROM_FILES)] = None,
    ema: Annotated[bool, Option(help="Use a checkpoint's moving average, as the authors do.")] = True,
    plugins: o.Plugins = None,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Enter a published model in the registry. None of its code or pickled objects is run."""
    from duo_scale.tools.convert.importing import ImportOptions, import_model

    with display():
        choices = ImportOptions(
            tokenizer, method, time_conditioning, heads, length, ema, o.load_plugins(plugins)
        )
        entry = import_model(o.open_registry(root), path, name, choices)
    record = entry.run.record
    finished = entry.finished
    assert finished is not None
    o.emit(
        as_json,
        {
            "ref": entry.ref,
            "weights_sha256": finished.weights_sha256,
            "method": record.recipe.objective.kind,
            "parameters": finished.parameters,
            "tokenizer": record.tokenizer.name,
            "length": record.recipe.data.length,
        },
        f"{entry.ref}: {record.method.title}, {finished.parameters:,} parameters, "
        f"length {record.recipe.data.length}, tokenizer {record.tokenizer}",
    )


def export(
    ref: o.Ref,
    out: Annotated[str, Option(metavar="DIR", help="A new or empty folder, an earlier export, or a URL.")],
    root: o.Root = None,
    as_json: o.Json = False,
    plugins: o.Plugins = None,
) -> None:
    """Write a model for transformers, with its tokenizer, a model card and any plug-in that it needs."""
    if not out:
        raise UserError("--out needs a folder")
    from duo_scale.storage.store import open_store
    from duo_scale.tools.convert.exporting import export_model

    with display():
        registry = o.open_registry(root)
        entry = registry.resolve(ref)
        store = open_store(out)
        weights_sha256 = export_model(registry, entry, store, o.load_plugins(plugins))
    o.emit(
        as_json,
        {
            "ref": entry.ref,
            "out": store.url,
            "weights_sha256": weights_sha256,
            "method": entry.run.record.recipe.objective.kind,
        },
        f"Exported {entry.ref} to {store.url}",
    )
