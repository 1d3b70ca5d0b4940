"""prepare."""

from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.display import display


def _reading(help: str, *names: str) -> object:
    return Option(*names, help=help, rich_help_panel="Reading the sources", show_default=False)


def prepare(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Files, folders, globs, URLs or hub:ORG/NAME.")
    ],
    out: Annotated[str, Option(metavar="URL", help="The folder or s3:// URL to write to.")],
    tokenizer: Annotated[
        str, Option(metavar="NAME", help="A Hugging Face name or folder, a tokenizer.json, or bpe:N.")
    ],
    length: Annotated[int, Option(min=3, help="Tokens in a row, with its BOS and EOS.")],
    eos: Annotated[
        bool, Option(help="Put an EOS after each document. Zero-shot evaluation does not.")
    ] = True,
    format: Annotated[str | None, _reading("text, json, jsonl, csv, tsv or parquet.")] = None,
    column: Annotated[
        list[str] | None, _reading("The field with the text, by name or number. Repeatable.")
    ] = None,
    encoding: Annotated[str | None, _reading("For files that are not Unicode, such as cp1252.")] = None,
    delimiter: Annotated[str | None, _reading("What separates a table's columns.")] = None,
    header: Annotated[bool | None, _reading("Whether a table's first row names its columns.")] = None,
    documents: Annotated[
        str | None, _reading("A document of plain text: line (default), paragraph or file.")
    ] = None,
    member: Annotated[str | None, _reading("A glob for the files to read inside a zip.")] = None,
    strip: Annotated[bool | None, _reading("Remove white space around each document.", "--strip")] = None,
    detokenizer: Annotated[str | None, _reading("wikitext, ptb, lm1b, lambada or scientific-papers.")] = None,
    expected_rows: Annotated[int | None, _reading("Refuse a source with another number of records.")] = None,
    subset: Annotated[str | None, _reading("A hub data set's configuration.")] = None,
    split: Annotated[str | None, _reading("A hub data set's split.")] = None,
    revision: Annotated[str | None, _reading("A hub data set's commit.")] = None,
    on: Annotated[o.Backend | None, Option(help="Where tokenizing runs.", show_default="local")] = None,
    workers: Annotated[int | None, Option(min=1, help="How many workers.", show_default="one a core")] = None,
    as_json: o.Json = False,
) -> None:
    """Tokenize text and pack it into shards. After a kill, the same command goes on where it was."""
    from duo_scale.config.load import validate
    from duo_scale.config.source import Source
    from duo_scale.data import prepare as data
    from duo_scale.launch.pools import tokenizing_pool
    from duo_scale.storage.store import open_store

    given = {
        "format": format,
        "column": column,
        "encoding": encoding,
        "delimiter": delimiter,
        "header": header,
        "documents": documents,
        "member": member,
        "strip": strip,
        "detokenizer": detokenizer,
        "expected_rows": expected_rows,
        "subset": subset,
        "split": split,
        "revision": revision,
    }
    reading = {name: value for name, value in given.items() if value is not None}
    with display() as report:
        text = data.Text([validate(Source, {"url": url, **reading}, "prepare") for url in sources])
        plan = data.Preparation(text, length, *data.named_tokenizer(tokenizer), eos_between_documents=eos)
        store = open_store(out)
        store.check(writable=True)
        manifest = data.prepare(
            plan, store, tokenizing_pool(on.value if on else None, workers), report
        ).manifest
    tokens = manifest.rows * manifest.length
    counts = manifest.model_dump(
        include={"documents", "rows", "fingerprint", "dropped_tokens", "blank_documents"}
    )
    o.emit(
        as_json,
        {"url": store.url, "tokens": tokens, **counts},
        f"{store.url}: {manifest.documents:,} documents in {manifest.rows:,} rows, {tokens:,} tokens "
        f"({manifest.dropped_tokens:,} more did not fill a row), fingerprint {manifest.fingerprint[:12]}",
    )
