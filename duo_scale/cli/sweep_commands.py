"""The commands `sweep` and `tensorboard`."""

import dataclasses
import json
import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import Detach, DryRun, On, Site, finished_tasks
from duo_scale.cli.reading import Reading, source_of, with_reading_options
from duo_scale.errors import UserError

if TYPE_CHECKING:
    from duo_scale.sweeps.ranking import Ranking


@with_reading_options
def sweep(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    scale: o.Scale = None,
    name: Annotated[str | None, Option(help="The sweep's name.", show_default="the recipe's")] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Also save the winning recipe here.", show_default=False)
    ] = None,
    root: o.Root = None,
    workers: Annotated[int | None, Option(min=1, help="Workers for each trial.", show_default="1")] = None,
    on: On = None,
    site: Site = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Train a trial for each setting and seed, and rank them. Run again, it does only what is left."""
    if out is not None and (detach or dry_run or not os.path.basename(out) or os.path.isdir(out)):
        raise UserError(
            "--out names a file for the winning recipe, and needs the command to wait for the sweep"
        )
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.cli.winner_file import WinnerFile
    from duo_scale.pipeline.requests import SweepRequest
    from duo_scale.registry.sweeps import WINNER, SweepFolder
    from duo_scale.report.page import PAGE
    from duo_scale.sweeps.ranking import rank

    options = LaunchOptions(root, workers, on, site, overrides, detach, dry_run)
    resolved = options.recipe(recipe, name, source_of(data, reading), scale)
    with options.pipeline() as pipeline:
        copy = WinnerFile(out, pipeline.registry.root) if out else None
        outcome = pipeline.run(SweepRequest.of(pipeline.registry, resolved))
    finished_tasks(outcome, as_json)
    registry = pipeline.registry
    folder = SweepFolder(registry.root, resolved.name)
    ranking = rank(folder, registry)
    winner = None
    if ranking.winner:
        winner = folder.store.url_of(WINNER)
        if copy:
            copy.write(folder.store.read(WINNER))
            winner = copy.url
    page = registry.root.url_of(PAGE)
    lines = [_ranking_text(ranking), ""]
    if winner:
        lines.append(f"Winning recipe  {winner}")
    lines.append(f"Report          {page}")
    root_option = f" --root {shlex.quote(root)}" if root else ""
    lines.append(f"Curves          duo-scale tensorboard{root_option}")
    text = "\n".join(lines)
    o.emit(as_json, {**dataclasses.asdict(ranking), "winner_recipe": winner, "report": page}, text)
    states = {trial.state for place in ranking.places for trial in place.trials}
    # A trial that failed might have won, and the same command tries it again.
    raise typer.Exit(1 if "failed" in states or "finished" not in states else 0)


def _ranking_text(ranking: "Ranking") -> str:
    from duo_scale.registry.sweeps import format_label

    rows = [
        (
            number,
            *map(format_label, place.labels.values()),
            "-" if place.score is None else f"{place.score:#.5g}",
            "" if place.stderr is None else f"± {place.stderr:#.2g}",
            f"{len(place.seeds)} of {len(place.trials)}",
            place.step or "-",
            place.state,
        )
        for number, place in enumerate(ranking.places, 1)
    ]
    labels = list(ranking.places[0].labels) if ranking.places else []
    table = o.table(("", *labels, ranking.ranked_by, "", "seeds", "step", "state"), rows)
    trials = [trial for place in ranking.places for trial in place.trials]
    failures = [f"{trial.run} failed: {trial.message.splitlines()[0]}" for trial in trials if trial.message]
    return "\n".join([table, "", *failures, ranking.verdict])


def tensorboard(
    root: o.Root = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 6006,
) -> None:
    """Serve TensorBoard for the root, on loopback only. Reach another machine's through `ssh -L`."""
    from duo_scale.registry.catalog import TENSORBOARD

    logs = o.open_registry(root).root.child(TENSORBOARD)
    if logs.local_path is None:
        # fsspec would otherwise keep its first listing for ever, and no curve would grow.
        variable = f"FSSPEC_{logs.url.partition('://')[0].upper()}"
        options = json.loads(os.environ.get(variable) or "{}")
        os.environ[variable] = json.dumps(options | {"use_listings_cache": False})
    flags = [
        f"--logdir={logs.url}",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--reload_interval={5 if logs.local_path else 15}",
        # The fast loader reads few kinds of bucket, and listens on a port of its own.
        "--load_fast=false",
    ]
    os.execv(sys.executable, [sys.executable, "-m", "tensorboard.main", *flags])
