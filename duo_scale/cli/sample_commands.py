"""The commands `sample` and `judge`."""

import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site
from duo_scale.cli.reading import Reading, source_of, with_reading_options
from duo_scale.errors import UserError

if TYPE_CHECKING:
    from duo_scale.config.recipe import Sampling
    from duo_scale.data.sources.records import PromptRow
    from duo_scale.registry.catalog import Entry, Registry
    from duo_scale.registry.results import SampleResult
    from duo_scale.tasks.evaluation_specs import JudgeTask
    from duo_scale.tasks.specs import Task

log = logging.getLogger(__name__)

_TOP_P = "Keep only the likeliest tokens that hold this much of the mass."
_TEMPERATURE = "Below 1 sharpens the network's p, and 0 takes its likeliest token."
_SAMPLER = "A sampler such as psi or remdm, or '{kind: KIND, SETTING: VALUE}'."
_STEPS = "Sampling steps, after which one call removes the last noise. With blocks: the calls for each."
_GUIDANCE = "Above 1 follows the prompt more closely. The model needs objective.prompt_dropout."
GreedyTail = Annotated[bool, Option("--greedy-tail", help="Take the likeliest tokens in the last call.")]


def _describe_sampling(entry: "Entry", result: "SampleResult") -> tuple[dict[str, Any], str]:
    """Says how the samples were drawn, as JSON and in words."""
    from duo_scale.tasks.conditioning import asks_as_pair
    from duo_scale.tasks.drawing import tokens_per_call
    from duo_scale.tasks.networks import method_in

    settings = result.settings
    sampler = str(settings.sampler or method_in(entry.run.record).sampler.kind)
    value = {"sampler": sampler, **settings.model_dump(include={"top_p", "greedy_tail", "seed"})}
    value["temperature"] = settings.temperature
    if not settings.is_unconditioned:
        value["form"] = "pair" if asks_as_pair(settings, entry.run) else "text"
    value |= result.model_dump(include={"network_calls", "precision"})
    value["guidance"] = settings.guidance
    value["tokens_per_call"] = tokens_per_call(result.tokens, result.network_calls, settings, entry.run)

    words = f"{sampler} sampler"
    if settings.greedy_tail:
        words += " with a greedy tail"
    words += f", top-p {settings.top_p:g}"
    if settings.temperature != 1:
        words += f", temperature {settings.temperature:g}"
    if settings.guidance != 1:
        words += f", guidance {settings.guidance:g}"
    if entry.run.record.method.block or settings.sampler:
        words += f", {value['tokens_per_call']:.3g} tokens a call"
    return value, f"{words}, {result.precision or 'precision not recorded'}"


def _read_prompts(url: str | None, reading: Reading) -> "list[PromptRow]":
    from duo_scale.config.source import PromptSource
    from duo_scale.config.validation import validate
    from duo_scale.data.sources.prompts import read_prompts

    source = source_of(url, reading, "--prompts")
    return read_prompts(validate(PromptSource, source, "--prompts")) if source else []


@with_reading_options
def sample(
    ref: o.Ref,
    steps: Annotated[int, Option(min=1, help=_STEPS)] = 32,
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
    guidance: Annotated[float, Option(help=_GUIDANCE)] = 1.0,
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
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.api.sampling import draw_on_workers, has_cluster, sampling_settings
    from duo_scale.tasks.forms import FormChooser

    options = LaunchOptions(root, workers, on, site, overrides)
    resources = options.resources()
    can_be_watched = not (count > 1 or prompts or reading or workers or on or as_json)
    if watch and not can_be_watched:
        raise UserError(
            "--watch shows one sample here: leave out --count, --prompts, --workers, --on and --json"
        )
    rows = _read_prompts(prompts, reading)
    asked = [row.prompt for row in rows if not row.is_blank]

    def settings_for(entry: "Entry", forms: FormChooser) -> "Sampling":
        settings = sampling_settings(
            entry.run.record,
            sampler,
            o.load_plugins(plugins),
            steps=steps,
            count=count,
            prompt=prompt,
            prompts=asked,
            infill=infill,
            seed=seed,
            top_p=top_p,
            temperature=temperature,
            greedy_tail=greedy_tail,
            new_tokens=new_tokens,
            guidance=guidance,
        )
        if forms.usual == "pair" and not (prompt or asked or infill):
            log.warning("%s was trained to answer; give --prompt or --prompts.", entry.ref)
        return forms.for_sampling(settings)

    if can_be_watched and not watch and sys.stdout.isatty() and sys.stderr.isatty():
        # Someone who waits at a terminal sees the text of a model with blocks as it comes.
        watch = bool(o.open_registry(root).resolve(ref).run.record.method.block) and not has_cluster(options)
    if watch:
        from duo_scale.cli import watching

        registry = o.open_registry(root)
        entry = registry.resolve(ref)
        forms = FormChooser.of(entry.run.record, registry.root, form.value)
        o.emit(False, None, watching.watch(entry, settings_for(entry, forms), resources))
        return
    with options.pipeline() as pipeline:
        entry = pipeline.registry.resolve(ref)
        forms = FormChooser.of(entry.run.record, pipeline.registry.root, form.value)
        settings = settings_for(entry, forms)
        result = draw_on_workers(pipeline, entry.ref, settings, resources)
    _print_samples(entry, settings, result, rows, as_json)


def _print_samples(
    entry: "Entry", settings: "Sampling", result: "SampleResult", rows: "list[PromptRow]", as_json: bool
) -> None:
    """Prints the samples or, if `rows` has the prompts of a file, their answers as JSON Lines."""
    from duo_scale.cli.answers import answer_lines
    from duo_scale.tasks.drawing import cut_off

    details, words = _describe_sampling(entry, result)
    # Standard output holds only the samples.
    if not as_json:
        print(f"{entry.ref}: {result.network_calls} network calls ({words})", file=sys.stderr)
    are_cut = cut_off(result.tokens, settings, entry.run)
    samples = [
        {"text": text, "tokens": tokens, "cut_off": is_cut, **details}
        for text, tokens, is_cut in zip(result.texts, result.tokens, are_cut, strict=True)
    ]
    if rows:
        if as_json:
            answers = [{"response": drawn["text"], **drawn} for drawn in samples]
        else:
            answers = [{"response": drawn["text"], "cut_off": drawn["cut_off"]} for drawn in samples]
        for line in answer_lines(rows, answers, settings.count):
            o.emit(True, line, "")
    else:
        for number, drawn in enumerate(samples):
            o.emit(as_json, drawn, f"\n{drawn['text']}" if number else drawn["text"])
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
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.api.sampling import run_judging
    from duo_scale.evaluation.bound import perplexity
    from duo_scale.tasks.evaluation_specs import JudgeRealTask, JudgeTask

    registry, outcome = run_judging(
        LaunchOptions(root, workers, on, site, overrides),
        ref,
        steps=steps,
        count=count,
        judge=judge,
        metrics=metrics or (),
        frontier=frontier,
        data=source_of(data, reading),
        seed=seed,
        nuclei=top_p or (),
        temperatures=temperature or (),
        greedy_tail=greedy_tail,
        samplers=sampler or (),
        plugins=plugins or (),
    )
    for task in outcome.tasks:
        if isinstance(task, JudgeTask):
            _print_judgement(task, outcome.tasks, registry, as_json)
    for task in outcome.tasks:
        real = task.result(registry) if isinstance(task, JudgeRealTask) else None
        if real is None:
            continue
        o.emit(
            as_json,
            {"ref": None, "gen_ppl": perplexity(real.nll)}
            | real.model_dump(include={"nll", "stderr", "tokens", "judge", "entropy"}),
            f"Real text: generative perplexity {perplexity(real.nll):.1f}, entropy {real.entropy:.2f}. "
            "`duo-scale report` draws the frontiers, and compares them at that entropy.",
        )


def _print_judgement(task: "JudgeTask", tasks: "Sequence[Task]", registry: "Registry", as_json: bool) -> None:
    """Prints the judge's score of one set of samples, with the metrics that other tasks measured on it."""
    from duo_scale.evaluation.bound import format_perplexity, perplexity
    from duo_scale.evaluation.generative import EOS_RULE
    from duo_scale.tasks.evaluation_specs import MetricTask

    result = task.result(registry)
    samples = task.samples.result(registry)
    assert result is not None and samples is not None
    metrics = {}
    for other in tasks:
        if isinstance(other, MetricTask) and other.samples == task.samples:
            measured = other.result(registry)
            if measured:
                metrics[str(measured.metric)] = measured.value
    details, words = _describe_sampling(registry.resolve(task.samples.ref), samples)
    ppl = perplexity(result.nll)
    value = {
        "ref": task.samples.ref,
        "steps": samples.settings.steps,
        "gen_ppl": ppl,
        **result.model_dump(include={"nll", "stderr", "tokens", "judge"}),
        **details,
        "eos_rule": EOS_RULE,
        "metrics": metrics,
        **samples.model_dump(include={"entropy", "entropy_stderr"}),
    }
    error = "" if result.stderr is None else f" ± {result.stderr:.3f}"
    text = (
        f"{samples.network_calls} network calls: generative perplexity {format_perplexity(ppl)} "
        f"({result.nll:.3f}{error} nats a token by {result.judge}), entropy {samples.entropy:.2f}"
    )
    for name, figure in metrics.items():
        text += f", {name} {figure:.4g}"
    o.emit(as_json, value, f"{text} ({words}; {EOS_RULE})")
