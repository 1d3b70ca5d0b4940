"""The command `evaluate`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site
from duo_scale.cli.reading import Reading, source_of, with_reading_options

if TYPE_CHECKING:
    from duo_scale.api.likelihood import Likelihood


class ProtocolOption(StrEnum):
    paper = "paper"
    strict = "strict"


Protocol = Annotated[
    ProtocolOption, Option(help="paper leaves out both ends of time; strict is a true bound.")
]
Rows = Annotated[int | None, Option(min=1, help="Score only this many rows of each source.")]


@with_reading_options
def evaluate(
    ref: Annotated[
        str,
        Argument(
            metavar="REF", help="RUN, RUN@STEP or RUN@best; or a causal model, as OWNER/NAME or ./FOLDER."
        ),
    ],
    data: Annotated[
        str | None,
        Option(metavar="URL", help="Text or a prepared data set.", show_default="the run's held-out data"),
    ] = None,
    protocol: Protocol = ProtocolOption.paper,
    draws: Annotated[int, Option(min=1, help="Noise draws a row. More make the standard error smaller.")] = 1,
    rows: Rows = None,
    rows_of: Annotated[
        str | None,
        Option(metavar="RUN", help="Score a causal model on the very rows that this run is scored on."),
    ] = None,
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
    """Estimate a model's perplexity bound, or give an autoregressive model's perplexity."""
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.api.likelihood import run_evaluation

    options = LaunchOptions(root, workers, on, site, overrides)
    found = run_evaluation(
        options,
        ref,
        data=source_of(data, reading),
        protocol=protocol.value,
        draws=draws,
        rows=rows,
        rows_of=rows_of,
        eos=eos,
        max_too_long=max_too_long,
        seed=seed,
        plugins=plugins or (),
    )
    value = {
        "ref": found.ref,
        "protocol": protocol.value,
        **found.figures,
        "examples_left_out": found.score.examples_left_out,
        "tokens_left_out": found.score.tokens_left_out,
        "eos_between_documents": found.eos_between_documents,
        "precision": found.precision,
        "bits_per_character": found.bits_per_character,
    }
    if found.sources:
        value["sources"] = found.sources
    value["ppl"] = found.score.ppl
    o.emit(as_json, value, _likelihood_text(found, protocol.value))


def _likelihood_text(found: "Likelihood", protocol: str) -> str:
    from duo_scale.evaluation.bound import format_perplexity, perplexity
    from duo_scale.registry.records import format_left_out

    score = found.score
    measure = "perplexity bound" if found.is_bound else "perplexity"
    text = f"{found.ref}: {measure} {format_perplexity(score.ppl, 2)}"
    if found.bits_per_character:
        text += f", {found.bits_per_character:.3f} bits per character"
    text += f", {score.nll:.4f} ± {score.stderr:.4f} nats a token over {score.tokens:,} tokens"

    left_out = []
    if score.tokens_left_out:
        left_out.append(f"{score.tokens_left_out:,} that are the mask token")
    if score.examples_left_out:
        left_out.append(format_left_out(score.examples_left_out))
    if left_out:
        text += f", leaving out {' and '.join(left_out)}"

    eos = "an EOS" if found.eos_between_documents else "no EOS"
    text += f" ({protocol} protocol, {eos} between documents, {found.precision or 'precision not recorded'})"
    for name, source in found.sources.items():
        ppl = format_perplexity(perplexity(source["nll"]), 2)
        text += f"\n  {name}: {ppl}, {source['nll']:.4f} ± {source['stderr']:.4f} nats a token"
    return text
