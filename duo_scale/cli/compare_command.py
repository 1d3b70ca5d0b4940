"""The command `compare`."""

import dataclasses
from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.evaluate_command import Protocol, ProtocolOption, Rows
from duo_scale.cli.launching import On, Site
from duo_scale.cli.reading import Reading, source_of, with_reading_options


@with_reading_options
def compare(
    refs: Annotated[
        list[str],
        Argument(
            metavar="REF...",
            help="The baseline, then its rivals: RUN, RUN@STEP, RUN@best or a pattern such as 'idea*'. "
            "Runs that differ only in their seed count as one model.",
        ),
    ],
    data: Annotated[
        str | None,
        Option(metavar="URL", help="Text or a prepared data set.", show_default="the runs' held-out data"),
    ] = None,
    protocol: Protocol = ProtocolOption.paper,
    draws: Annotated[
        int | None, Option(min=1, help="Noise draws a row.", show_default="the runs' evaluate.draws")
    ] = None,
    rows: Rows = None,
    eos: o.Eos = True,
    max_too_long: o.MaxTooLong = 0.01,
    seed: o.Seed = 0,
    plugins: o.Plugins = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    overrides: o.ResourceOverrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Say whether runs are better than a baseline, on the same rows and noise, with a 95% interval."""
    from duo_scale.api.comparing import run_comparison
    from duo_scale.api.launching import LaunchOptions

    found = run_comparison(
        LaunchOptions(root, workers, on, site, overrides),
        refs,
        data=source_of(data, reading),
        protocol=protocol.value,
        draws=draws,
        rows=rows,
        eos=eos,
        max_too_long=max_too_long,
        seed=seed,
        plugins=plugins or (),
    )
    o.emit(as_json, dataclasses.asdict(found), str(found))
