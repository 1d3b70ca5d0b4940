"""sample and judge."""

import itertools
import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site, open_pipeline
from duo_scale.cli.reading import Reading, source_of, with_reading_options
from duo_scale.errors import UserError

if TYPE_CHECKING:
    from duo_scale.config.recipe import Sampling
    from duo_scale.data.sources.records import PromptRow
    from duo_scale.registry.catalog import Entry
    from duo_scale.registry.records import SampleResult

log = logging.getLogger(__name__)

_TOP_P = "Keep only the likeliest tokens that hold this much of the mass."
_TEMPERATURE = "Below 1 sharpens the network's p, and 0 takes its likeliest token."
_SAMPLER = "A sampler such as psi or remdm, or '{kind: KIND, SETTING: VALUE}'."
GreedyTail = Annotated[bool, Option("--greedy-tail", help="Take the likeliest tokens in the last call.")]


def _sampling(entry: "Entry", sampler: str | None, plugins: list[str], **wanted: Any) -> "Sampling":
    from duo_scale.config.recipe import Sampling
    from duo_scale.config.validation import validate
    from duo_scale.recipes.resolve import choose_sampler

    wanted["sampler"] = choose_sampler(sampler, entry.run.record.recipe, plugins)
    # A left-to-right model has no steps to choose, so all numbers of them share one result.
    if entry.run.record.method.is_causal:
        wanted["steps"] = 1
    return validate(Sampling, wanted, "sample")


def _manner(entry: "Entry", result: "SampleResult") -> tuple[dict[str, Any], str]:
    """How the samples were drawn, as JSON and in words."""
    from duo_scale.tasks.conditioning import asks_as_pair
    from duo_scale.tasks.networks import method_in

    settings = result.settings
    sampler = str(settings.sampler or method_in(entry.run.record).sampler.kind)
    value = {"sampler": sampler, **settings.model_dump(include={"top_p", "greedy_tail", "seed"})}
    value["temperature"] = settings.temperature
    if not settings.is_unconditioned:
        value["form"] = "pair" if asks_as_pair(settings, entry.run) else "text"
    return (
        value | result.model_dump(include={"network_calls", "precision"}),
        f"{sampler} sampler{' with a greedy tail' * settings.greedy_tail}, top-p {settings.top_p:g}, "
        f"{f'temperature {settings.temperature:g}, ' * (settings.temperature != 1)}"
        f"{result.precision or 'precision not recorded'}",
    )


def _read_prompts(url: str | None, reading: Reading) -> "list[PromptRow]":
    from duo_scale.config.source import PromptSource
    from duo_scale.config.validation import validate
    from duo_scale.data.sources.prompts import read_prompts

    source = source_of(url, reading, "--prompts")
    return read_prompts(validate(PromptSource, source, "--prompts")) if source else []


@with_reading_options
def sample(
    ref: o.Ref,
    steps: Annotated[int, Option(min=1, help="Sampling steps. One more call removes the last noise.")] = 32,
    count: Annotated[int, Option(min=1, help="How many samples.")] = 1,
    prompt: Annotated[str, Option(help="Text that every sample begins with.")] = "",
    infill: Annotated[
        str, Option(metavar="TEXT", help="A beginning with gaps: {5} is five tokens to draw.")
    ] = "",
    prompts: Annotated[
        str | None, Option(metavar="URL", help="A file of prompts. The answers are printed as JSON Lines.")
    ] = None,
    new_tokens: Annotated[
        int | None,
        Option(min=1, help="Tokens to draw after the prompt, by a sliding window.", show_default="one row"),
    ] = None,
    form: o.Form = o.FormOption.auto,
    watch: Annotated[
        bool, Option("--watch", help="Show one sample being denoised. It is not stored.")
    ] = False,
    seed: o.Seed = 0,
    top_p: Annotated[float, Option(help=_TOP_P)] = 1.0,
    temperature: Annotated[float, Option(help=_TEMPERATURE)] = 1.0,
    greedy_tail: GreedyTail = False,
    sampler: Annotated[
        str | None, Option(metavar="KIND", help=_SAMPLER, show_default="the method's own")
    ] = None,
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
    """Generate text, or answer prompts."""
    from duo_scale.cli.answers import answer_lines
    from duo_scale.pipeline.evaluation import SampleRequest
    from duo_scale.recipes.options import resolve_resources
    from duo_scale.tasks.drawing import cut_off
    from duo_scale.tasks.evaluation_specs import SampleTask
    from duo_scale.tasks.forms import FormChooser

    resources = resolve_resources(overrides, workers)
    wanted = {"count": count, "prompt": prompt, "infill": infill, "seed": seed, "top_p": top_p}
    wanted |= {
        "steps": steps,
        "temperature": temperature,
        "greedy_tail": greedy_tail,
        "new_tokens": new_tokens,
    }
    if watch:
        from duo_scale.cli import watching

        if count > 1 or prompts or reading or workers or on or as_json:
            raise UserError(
                "--watch shows one sample here: leave out --count, --prompts, --workers, --on and --json"
            )
        registry = o.open_registry(root)
        entry, loaded = registry.resolve(ref), o.load_plugins(plugins)
        forms = FormChooser.of(entry.run.record, registry.root, form.value)
        settings = forms.for_sampling(_sampling(entry, sampler, loaded, **wanted))
        o.emit(False, None, watching.watch(entry, settings, resources))
        return
    rows = _read_prompts(prompts, reading)
    wanted["prompts"] = asked = [row.prompt for row in rows if not row.is_blank]
    with open_pipeline(root, on, site, overrides) as pipeline:
        entry, loaded = pipeline.registry.resolve(ref), o.load_plugins(plugins)
        forms = FormChooser.of(entry.run.record, pipeline.registry.root, form.value)
        settings = forms.for_sampling(_sampling(entry, sampler, loaded, **wanted))
        if forms.usual == "pair" and not (prompt or asked or infill):
            log.warning("%s was trained to answer; give --prompt or --prompts.", entry.ref)
        outcome = pipeline.run(SampleRequest(ref=entry.ref, settings=settings, resources=resources))
    registry, (task,) = pipeline.registry, outcome.tasks
    assert isinstance(task, SampleTask)
    result = task.result(registry)
    assert result is not None
    manner, words = _manner(registry.resolve(task.ref), result)
    # Standard output holds only the samples.
    if not as_json:
        print(f"{task.ref}: {result.network_calls} network calls ({words})", file=sys.stderr)
    are_cut = cut_off(result.tokens, settings, entry.run)
    samples = [
        {"text": text, "tokens": tokens, "cut_off": is_cut, **manner}
        for text, tokens, is_cut in zip(result.texts, result.tokens, are_cut, strict=True)
    ]
    if rows:
        answers = [
            {"response": each["text"], **(each if as_json else {"cut_off": each["cut_off"]})}
            for each in samples
        ]
        for line in answer_lines(rows, answers, count):
            o.emit(True, line, "")
    else:
        for number, each in enumerate(samples):
            o.emit(as_json, each, f"\n{each['text']}" if number else each["text"])
    if any(are_cut):
        print(
            f"{sum(are_cut):,} of {len(are_cut):,} answers ran out of room, and are cut off.", file=sys.stderr
        )


@with_reading_options
def judge(
    ref: o.Ref,
    steps: Annotated[
        list[int] | None, Option(min=1, help="Sampling steps. Repeatable.", show_default="8, 16, … 1024")
    ] = None,
    count: Annotated[int | None, Option(min=1, help="Samples for each.", show_default="800")] = None,
    judge: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="A causal model, as OWNER/NAME or ./FOLDER, or an autoregressive run.",
            show_default="openai-community/gpt2-large",
        ),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric", metavar="KIND", help="Also give this metric, such as mauve or repetition. Repeatable."
        ),
    ] = None,
    frontier: Annotated[
        bool, Option("--frontier", help="Draw at several temperatures or nuclei, and judge real text too.")
    ] = False,
    data: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="The real text for --frontier and mauve.",
            show_default="the run's held-out data",
        ),
    ] = None,
    seed: o.Seed = 0,
    top_p: Annotated[list[float] | None, Option(help=f"{_TOP_P} Repeatable.", show_default="1")] = None,
    temperature: Annotated[
        list[float] | None,
        Option(help=f"{_TEMPERATURE} Repeatable.", show_default="1, or 0.7 to 1.1 with --frontier"),
    ] = None,
    greedy_tail: GreedyTail = False,
    sampler: Annotated[
        list[str] | None,
        Option(metavar="KIND", help=f"{_SAMPLER} Repeatable.", show_default="the method's own"),
    ] = None,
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
    """Draw samples, and give their generative perplexity and entropy."""
    from duo_scale.config.recipe import Evaluation, Frontier
    from duo_scale.config.source import Source
    from duo_scale.config.validation import validate
    from duo_scale.evaluation.bound import perplexity, spell_perplexity
    from duo_scale.evaluation.generative import EOS_RULE
    from duo_scale.pipeline.evaluation import JudgeRequest
    from duo_scale.recipes.options import resolve_resources
    from duo_scale.recipes.resolve import choose_metric
    from duo_scale.tasks.evaluation_specs import JudgeRealTask, JudgeTask, MetricTask

    resources = resolve_resources(overrides, workers)
    asked = {"sample_steps": steps, "samples": count, "judge": judge}
    plan = validate(Evaluation, {key: value for key, value in asked.items() if value is not None}, "judge")
    wanted = {"count": plan.samples, "seed": seed, "greedy_tail": greedy_tail}
    points = [{"temperature": each, "top_p": cut} for cut in top_p or [1] for each in temperature or [1]]
    if frontier:
        points = validate(
            Frontier, {"temperatures": temperature or (), "nuclei": top_p or ()}, "judge"
        ).points
    samplers: Sequence[str | None] = sampler if sampler else [None]
    real_text = source_of(data, reading)
    sources = [validate(Source, real_text, "--data")] if real_text else []
    with open_pipeline(root, on, site, overrides) as pipeline:
        entry, loaded = pipeline.registry.resolve(ref), o.load_plugins(plugins)
        chosen = tuple(choose_metric(each, entry.run.record.recipe, loaded) for each in metrics or ())
        draws = {
            _sampling(entry, kind, loaded, steps=each, **point, **wanted): None
            for kind, each, point in itertools.product(samplers, plan.sample_steps, points)
        }
        request = JudgeRequest(
            ref=entry.ref,
            draws=list(draws),
            judge=str(plan.judge),
            metrics=chosen,
            sources=sources,
            is_frontier=frontier,
            resources=resources,
        )
        outcome = pipeline.run(request)
    registry, tasks = pipeline.registry, outcome.tasks
    for task in (task for task in tasks if isinstance(task, JudgeTask)):
        result, samples = task.result(registry), task.samples.result(registry)
        assert result is not None and samples is not None
        ppl, error = perplexity(result.nll), "" if result.stderr is None else f" ± {result.stderr:.3f}"
        value = {"ref": task.samples.ref, "steps": samples.settings.steps, "gen_ppl": ppl}
        value |= result.model_dump(include={"nll", "stderr", "tokens", "judge"})
        manner, words = _manner(registry.resolve(task.samples.ref), samples)
        measured = [
            each.result(registry)
            for each in tasks
            if isinstance(each, MetricTask) and each.samples == task.samples
        ]
        figures = {str(each.metric): each.value for each in measured if each}
        value |= {**manner, "eos_rule": EOS_RULE, "metrics": figures}
        o.emit(
            as_json,
            value | samples.model_dump(include={"entropy", "entropy_stderr"}),
            f"{samples.network_calls} network calls: generative perplexity {spell_perplexity(ppl)} "
            f"({result.nll:.3f}{error} nats a token by {result.judge}), entropy {samples.entropy:.2f}"
            + "".join(f", {name} {figure:.4g}" for name, figure in figures.items())
            + f" ({words}; {EOS_RULE})",
        )
    for real in filter(None, (task.result(registry) for task in tasks if isinstance(task, JudgeRealTask))):
        o.emit(
            as_json,
            {"ref": None, "gen_ppl": perplexity(real.nll)}
            | real.model_dump(include={"nll", "stderr", "tokens", "judge", "entropy"}),
            f"Real text: generative perplexity {perplexity(real.nll):.1f}, entropy {real.entropy:.2f}. "
            "`duo-scale report` draws the frontiers, and compares them at that entropy.",
        )
