"""bench."""

import logging
from typing import Annotated

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.display import display

log = logging.getLogger(__name__)


def bench(
    megabytes: Annotated[
        int, Option(min=1, help="The smaller of two texts. The other is ten times it.")
    ] = 50,
    tokenizer: Annotated[
        str, Option(metavar="NAME", help="A Hugging Face name, folder or file.")
    ] = "openai-community/gpt2",
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Time preparing and streaming against the root's store. Takes several minutes."""
    from duo_scale.bench import data_cases
    from duo_scale.data.tokenizer import load_pretrained

    cases = {}
    with display():
        store = o.open_registry(root).root
        store.check(writable=True)
        for name, figures in data_cases.run(store, load_pretrained(tokenizer), megabytes):
            log.info("Measured %s.", name)
            cases[name] = figures
    rows = [
        (name, figure, f"{value:,.0f}" if abs(value) >= 500 else f"{value:.4g}")
        for name, figures in cases.items()
        for figure, value in figures.items()
    ]
    o.emit(as_json, {"cases": cases}, o.table(("case", "figure", "value"), rows))
