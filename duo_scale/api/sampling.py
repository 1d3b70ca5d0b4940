"""Turning the options of `sample` and `judge` into settings, and drawing samples with them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from duo_scale.api.launching import GivenSource, LaunchOptions, LaunchResult
from duo_scale.backends.ray.connect import cluster_address
from duo_scale.config.recipe import Evaluation, Frontier, Resources, Sampling
from duo_scale.config.site import load_site
from duo_scale.config.source import Source
from duo_scale.config.validation import validate
from duo_scale.pipeline.evaluation import JudgeRequest, SampleRequest
from duo_scale.pipeline.run import Pipeline
from duo_scale.recipes.plugins import load_plugin
from duo_scale.recipes.resolve import choose_metric, choose_sampler
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import RunRecord
from duo_scale.registry.results import SampleResult
from duo_scale.runtime.hardware import Numerics, choose_device
from duo_scale.runtime.world import World
from duo_scale.tasks.drawing import Drawn, draw
from duo_scale.tasks.evaluation_specs import SampleTask
from duo_scale.tasks.networks import load_network


def sampling_settings(
    record: RunRecord, sampler: str | dict[str, Any] | None, plugins: Sequence[str], **options: Any
) -> Sampling:
    """Checks the sampling options against a run's method, and returns them as settings."""
    chosen = choose_sampler(sampler, record.recipe, plugins)
    return without_needless_steps(validate(Sampling, {**options, "sampler": chosen}, "sample"), record)


def without_needless_steps(settings: Sampling, record: RunRecord) -> Sampling:
    """Sets the steps that a left-to-right model really takes, so that all larger numbers share a result."""
    if record.method.is_causal:
        return settings.model_copy(update={"steps": 1})
    if record.method.block:
        return settings.model_copy(update={"steps": min(settings.steps, record.method.block)})
    return settings


def draw_on_workers(pipeline: Pipeline, ref: str, settings: Sampling, resources: Resources) -> SampleResult:
    """Returns the stored samples for these settings, and first has workers draw them if there are none."""
    (task,) = pipeline.run(SampleRequest(ref=ref, settings=settings, resources=resources)).tasks
    assert isinstance(task, SampleTask)
    result = task.result(pipeline.registry)
    assert result is not None
    return result


def has_cluster(options: LaunchOptions) -> bool:
    """Says whether the options or the site send work to other machines."""
    site = load_site(options.site, list(options.overrides or ()))
    return bool(site.slurm or cluster_address(site))


def draw_watched(
    entry: Entry, settings: Sampling, resources: Resources, watch: Callable[[Tensor], None]
) -> Drawn:
    """Draws one sample in this process, and gives `watch` its row after each network call."""
    world = World(choose_device(resources.device), alone=True)
    numerics = Numerics.choose(world.device, resources.precision, "none")
    network, _ = load_network(entry, world.device, numerics)
    return draw(network, entry.run, settings, 1, world, watch=watch)


def run_judging(
    options: LaunchOptions,
    ref: str,
    *,
    steps: Sequence[int] | None,
    count: int | None,
    judge: str | None,
    metrics: Sequence[str],
    frontier: bool,
    data: GivenSource | None,
    seed: int,
    nuclei: Sequence[float],
    temperatures: Sequence[float],
    greedy_tail: bool,
    samplers: Sequence[str | None],
    plugins: Sequence[str],
) -> LaunchResult:
    """Draws and judges samples for every combination of sampler, steps, nucleus and temperature."""
    resources = options.resources()
    wanted = {"sample_steps": steps, "samples": count, "judge": judge}
    plan = validate(Evaluation, {key: value for key, value in wanted.items() if value is not None}, "judge")
    if frontier:
        points = validate(Frontier, {"temperatures": temperatures, "nuclei": nuclei}, "judge").points
    else:
        grid = itertools.product(nuclei or [1], temperatures or [1])
        points = [{"temperature": temperature, "top_p": top_p} for top_p, temperature in grid]
    sources = [validate(Source, data, "--data")] if data else []
    common = {"count": plan.samples, "seed": seed, "greedy_tail": greedy_tail}

    def make_request(registry: Registry) -> JudgeRequest:
        entry = registry.resolve(ref)
        record = entry.run.record
        loaded = [load_plugin(plugin) for plugin in plugins]
        chosen_metrics = tuple(choose_metric(metric, record.recipe, loaded) for metric in metrics)
        draws = [
            sampling_settings(record, sampler, loaded, steps=step_count, **point, **common)
            for sampler, step_count, point in itertools.product(samplers or [None], plan.sample_steps, points)
        ]
        return JudgeRequest(
            ref=entry.ref,
            draws=list(dict.fromkeys(draws)),
            judge=str(plan.judge),
            metrics=chosen_metrics,
            sources=sources,
            is_frontier=frontier,
            resources=resources,
        )

    return options.run(make_request)
