"""The command `prepare`."""

import logging
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.reading import Reading, with_reading_options
from duo_scale.errors import UserError
from duo_scale.runtime.display import display

if TYPE_CHECKING:
    from duo_scale.config.recipe import Recipe
    from duo_scale.data.encoding import Pool
    from duo_scale.data.shards import Dataset

log = logging.getLogger(__name__)


class PoolOption(StrEnum):
    local = "local"
    ray = "ray"


@with_reading_options
def prepare(
    sources: Annotated[
        list[str] | None, Argument(metavar="SOURCE...", help="Files, folders, globs, URLs or hub:ORG/NAME.")
    ] = None,
    out: Annotated[str | None, Option(metavar="URL", help="The folder or bucket's URL to write to.")] = None,
    tokenizer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A Hugging Face name or folder, a tokenizer.json, bpe:N, chars, bytes or run:RUN.",
        ),
    ] = None,
    length: Annotated[int | None, Option(min=3, help="Tokens in a row, with its BOS and EOS.")] = None,
    eos: o.Eos = True,
    max_too_long: o.MaxTooLong = 0.01,
    recipe: Annotated[
        str | None, Option(help="Instead of all the above: prepare this recipe's data and judge in the root.")
    ] = None,
    scale: o.Scale = None,
    root: o.Root = None,
    overrides: o.Overrides = None,
    on: Annotated[PoolOption | None, Option(help="Where tokenizing runs.", show_default="local")] = None,
    workers: Annotated[int | None, Option(min=1, help="How many workers.", show_default="one a core")] = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Tokenize text and pack it into shards. After a kill, the same command goes on where it was."""
    from duo_scale.backends.ray.tokenizing import RayPool
    from duo_scale.config.recipe import MAX_TOO_LONG
    from duo_scale.data.encoding import ProcessPool
    from duo_scale.recipes.options import resolve_recipe
    from duo_scale.runtime.processes import available_cores

    # On one machine, Ray would add only its start-up time.
    pool: Pool = RayPool(workers) if on == PoolOption.ray else ProcessPool(workers or available_cores())
    if recipe and max_too_long != MAX_TOO_LONG:
        raise UserError(f"with --recipe, write --max-too-long as --set data.max_too_long={max_too_long:g}")
    if recipe and not (sources or out or tokenizer or length or reading or not eos):
        _prepare_recipe(resolve_recipe(recipe, overrides, scale=scale, root=root), root, pool, as_json)
    elif sources and out and tokenizer and length and not (recipe or overrides or scale):
        read = [{"url": url, **reading} for url in sources]
        _prepare_sources(read, out, tokenizer, length, eos, max_too_long, root, pool, as_json)
    else:
        raise UserError(
            "give SOURCE... with --out, --tokenizer and --length, or else --recipe, with any --set or --scale"
        )


def _prepare_sources(
    sources: list[dict[str, Any]],
    out: str,
    tokenizer: str,
    length: int,
    eos: bool,
    max_too_long: float,
    root: str | None,
    pool: "Pool",
    as_json: bool,
) -> None:
    from duo_scale.config.source import Source
    from duo_scale.config.validation import validate
    from duo_scale.data import prepare as data
    from duo_scale.data.shard_format import MANIFEST, Manifest
    from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
    from duo_scale.data.too_long import require_few_too_long
    from duo_scale.old_formats.packing_v1 import sources_as_v1
    from duo_scale.storage.outputs import require_replaceable
    from duo_scale.storage.store import open_store

    with display() as report:
        read = [validate(Source, source, "prepare") for source in sources]
        stored = (
            o.open_registry(root).tokenizer_named(tokenizer)
            if tokenizer.startswith(RUN_TOKENIZER_PREFIX)
            else None
        )
        store = open_store(out)
        signature, load = data.named_tokenizer(tokenizer, stored)
        plan = data.Preparation(data.Text(read), length, signature, load, eos_between_documents=eos)
        store.check(writable=True)
        require_replaceable(store, MANIFEST, "a data set's", lambda start: Manifest.FORMAT.encode() in start)
        if (found := Manifest.find(store, MANIFEST)) and found.packing_version == 1:
            # Runs may be training on these rows, so the command that made them still finds them.
            plan = replace(plan, text=data.Text(sources_as_v1(read)))
            log.info("An earlier release packed %s. To read the files anew, choose another --out.", store.url)

        def check(rows: "Dataset") -> None:
            require_few_too_long([(rows, plan.text.corpus)], max_too_long, "--max-too-long ", pool)

        prepared = data.prepare(plan, store, pool, report, check=check)
    o.emit(as_json, *_describe(prepared))


def _prepare_recipe(recipe: "Recipe", root: str | None, pool: "Pool", as_json: bool) -> None:
    from duo_scale.data.shards import Dataset
    from duo_scale.pipeline.artifacts import Artifacts
    from duo_scale.pipeline.requests import ReproduceRequest

    with display() as report:
        registry = o.open_registry(root)
        artifacts = Artifacts(registry, pool, report)
        splits = artifacts.splits(recipe, recipe.name, [recipe.name])
        sets = artifacts.zero_shot(recipe, splits, [recipe.name])
        zero_shot = {f"zero_shot.{name}": ref for name, ref in sets.items()}
        if judge := ReproduceRequest(recipe=recipe).judge:
            artifacts.judge_if_any(judge, recipe)
        refs = {"train": splits.train, "validation": splits.validation, **zero_shot}
        described = {}
        for name, ref in refs.items():
            # A mixture is shown as its parts.
            parts = {f"{name}.{part.name}": part.ref for part in ref.mixture} or {name: ref}
            for label, part_ref in parts.items():
                described[label] = _describe(Dataset.open(registry.root, part_ref))
    o.emit(
        as_json,
        {name: value for name, (value, _) in described.items()},
        "\n".join(f"{name}  {text}" for name, (_, text) in described.items()),
    )


def _describe(data: "Dataset") -> tuple[dict[str, Any], str]:
    """Describes a prepared data set, as JSON and in words."""
    manifest = data.manifest
    url = data.store.url
    tokens = manifest.rows * manifest.length
    counts = manifest.model_dump(
        include={"documents", "rows", "fingerprint", "dropped_tokens", "blank_documents", "pairs", "too_long"}
    )
    if manifest.pairs:
        unit = "examples"
        lost = f"{manifest.too_long:,} examples were too long"
    else:
        unit = "documents"
        lost = f"{manifest.dropped_tokens:,} more did not fill a row"
    return (
        {"url": url, "tokens": tokens, **counts},
        f"{url}: {manifest.documents:,} {unit} in {manifest.rows:,} rows, {tokens:,} tokens "
        f"({lost}), fingerprint {manifest.fingerprint[:12]}",
    )
