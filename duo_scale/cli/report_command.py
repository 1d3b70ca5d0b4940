"""The command `report`."""

import os
from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.errors import UserError
from duo_scale.runtime.display import display

_SELECTION = "selection.html"


def report(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Only these runs and sweeps, such as 'owt*'.", show_default="all"),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Save the page here, with the other files beside it.")
    ] = None,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Write the results in the root as a page, and as Markdown, LaTeX and CSV."""
    from duo_scale.registry.catalog import Registry
    from duo_scale.report.page import PAGE, files_of, require_free, write_report
    from duo_scale.storage.overlay import writable
    from duo_scale.storage.store import open_store

    parent, name = os.path.split(out or "")
    if out is not None and (
        not name or os.path.isdir(os.path.expanduser(out)) or name.lower().endswith((".md", ".csv", ".tex"))
    ):
        raise UserError("--out names the HTML page, such as results.html; the other files go beside it")
    with display():
        registry = o.open_registry(root)
        if out:
            folder = open_store(parent or ".")
            page = name
            require_free(folder, page)
            registry = Registry(writable(registry.root))
        else:
            folder = registry.root
            page = _SELECTION if names else PAGE
        if out and not names:
            # The root's own report is brought up to date too.
            write_report(registry)
            for source, copy in zip(files_of(PAGE).values(), files_of(page).values(), strict=True):
                if folder.url_of(copy) != registry.root.url_of(source):
                    folder.write(copy, registry.root.read(source))
        else:
            write_report(registry, names or (), folder, page)
    urls = {key: folder.url_of(file) for key, file in files_of(page).items()}
    o.emit(as_json, urls, "\n".join(urls.values()))
