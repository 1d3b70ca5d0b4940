"""evaluate."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site, open_pipeline
from duo_scale.cli.reading import Reading, source_of, with_reading_options


class ProtocolOption(StrEnum):
    paper = "paper"
    strict = "strict"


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
    protocol: Annotated[
        ProtocolOption, Option(help="paper leaves out both ends of time; strict is a true bound.")
    ] = ProtocolOption.paper,
    draws: Annotated[int, Option(min=1, help="Noise draws a row. More make the standard error smaller.")] = 1,
    rows: Annotated[int | None, Option(min=1, help="Score only this many rows of each source.")] = None,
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
    from duo_scale.config.recipe import Scoring
    from duo_scale.config.validation import validate
    from duo_scale.data.shards import Dataset
    from duo_scale.evaluation.bound import perplexity, spell_perplexity
    from duo_scale.pipeline.evaluation import scoring_request
    from duo_scale.recipes.options import resolve_resources
    from duo_scale.registry.records import BoundResult, spell_left_out
    from duo_scale.tasks.evaluation_specs import EvaluateTask, HfScoreTask

    resources = resolve_resources(overrides, workers)
    settings = validate(
        Scoring, {"protocol": protocol.value, "draws": draws, "rows": rows, "seed": seed}, "evaluate"
    )
    with open_pipeline(root, on, site, overrides) as pipeline:
        o.load_plugins(plugins)
        request = scoring_request(
            pipeline.registry, ref, source_of(data, reading), eos, rows_of, settings, resources, max_too_long
        )
        (task, *parts), registry = pipeline.run(request).tasks, pipeline.registry
    assert isinstance(task, EvaluateTask | HfScoreTask)
    result, what = task.result(registry), "perplexity"
    assert result is not None
    if isinstance(task, EvaluateTask):
        ref, method = task.ref, registry.resolve(task.ref).run.record.method
        what += " bound" * (not method.is_causal)
    ppl, figures = (
        perplexity(result.nll),
        result.model_dump(include={"nll", "stderr", "tokens", "unigram_nll"}),
    )
    precision, left_out = (
        (result.precision, result.tokens_left_out or 0) if isinstance(result, BoundResult) else ("float32", 0)
    )
    scored = Dataset.open(registry.root, task.data)
    has_eos = scored.manifest.eos_between_documents
    figures["examples_left_out"] = scored.examples_left_out
    figures |= {"tokens_left_out": left_out, "eos_between_documents": has_eos, "precision": precision}
    bits = result.bits_per_character if isinstance(result, BoundResult) else None
    sources = {
        source.name: own.model_dump(include={"nll", "stderr", "tokens", "bits_per_character"})
        | {"examples_left_out": text.examples_left_out}
        for source, part, text in zip(task.data.mixture, parts, scored.parts, strict=False)
        if isinstance(part, EvaluateTask) and (own := part.result(registry))
    }
    figures |= {"bits_per_character": bits} | ({"sources": sources} if sources else {})
    per_character = f", {bits:.3f} bits per character" if bits else ""
    by_source = "".join(
        f"\n  {name}: {spell_perplexity(perplexity(each['nll']), 2)}, "
        f"{each['nll']:.4f} ± {each['stderr']:.4f} nats a token"
        for name, each in sources.items()
    )
    losses = [f"{left_out:,} that spell the mask"] if left_out else []
    if scored.examples_left_out:
        losses.append(spell_left_out(scored.examples_left_out))
    leaving_out = f", leaving out {' and '.join(losses)}" if losses else ""
    o.emit(
        as_json,
        {"ref": ref, "protocol": protocol.value, **figures, "ppl": ppl},
        f"{ref}: {what} {spell_perplexity(ppl, 2)}{per_character}, {result.nll:.4f} ± {result.stderr:.4f} "
        f"nats a token over {result.tokens:,} tokens{leaving_out} ({protocol.value} protocol, "
        f"{'an' if has_eos else 'no'} EOS between documents, "
        f"{precision or 'precision not recorded'}){by_source}",
    )
