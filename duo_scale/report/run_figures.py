"""The figures on one model and its rounds."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report import drawing
from duo_scale.report.drawing import COLOURS, DASHES, Picture, plot_history
from duo_scale.report.run_tables import ModelResults, with_sampler
from duo_scale.report.runs import ReportedRun

# A panel draws itself and returns its caption.
_Panel = Callable[[Axes, ModelResults], str]


def training_figure_of_each(models: list[ModelResults]) -> Iterator[list[Picture]]:
    """Draws them all on the same axes, since making axes and their ticks is half of a figure's time."""
    panels = functools.cache(_new_panels)
    for results in models:
        is_validated, is_logged = results.model.validation_nll is not None, not results.model.history.empty
        yield _draw(
            results, {_validation: is_validated, _loss: is_logged}, lambda count: drawing.wiped(panels(count))
        )


def sampling_figure(results: ModelResults) -> list[Picture]:
    is_distilled = any(run.round and not run.history.empty for run in results.model.family)
    # Once samples are judged, the comparison draws their entropy beside their perplexity.
    has_entropy = bool(results.samples) and not (results.is_judged or results.model.method.is_causal)
    rounds = _draw(results, {_distillation_loss: is_distilled, _distillation_bound: is_distilled})
    return [*rounds, *_draw(results, {_entropy: has_entropy})]


def _new_panels(count: int) -> list[Axes]:
    panels = drawing.new_panels(*[("step", "")] * count)
    for axes in panels:
        # Left to itself, matplotlib measures every tick's label again to find these places.
        axes.xaxis.set_label_coords(0.5, -0.11)
        axes.yaxis.set_label_coords(-0.13, 0.5)
    return panels


def _draw(
    results: ModelResults, has_data: dict[_Panel, bool], blank: Callable[[int], list[Axes]] = _new_panels
) -> list[Picture]:
    if not (shown := [panel for panel in has_data if has_data[panel]]):
        return []
    panels = blank(len(shown))
    captions = [draw(axes, results) for draw, axes in zip(shown, panels, strict=True)]
    return [drawing.picture(panels, "Left: {} Right: {}".format(*captions) if shown[1:] else captions[0])]


def _round_look(run: ReportedRun, sampler: str = "") -> dict[str, Any]:
    colour = matplotlib.colormaps["YlOrRd"](min(1.0, 0.2 + 0.16 * run.round)) if run.round else COLOURS[0]
    label = with_sampler(f"round {run.round}" if run.round else "undistilled", sampler)
    return {"color": colour, "label": drawing.plain(label)}


def _shade_curriculum(axes: Axes, model: ReportedRun) -> None:
    if end := min(model.curriculum_steps, model.step):
        axes.axvspan(0, end, color=drawing.CURRICULUM_COLOUR, zorder=0, label="curriculum")


def _validation(axes: Axes, results: ModelResults) -> str:
    model, is_exact = results.model, results.model.method.is_causal
    nll, stderr = model.history[VALIDATION_METRIC].dropna(), model.history.validation_stderr.dropna()
    _shade_curriculum(axes, model)
    plot_history(axes, nll, model.method.title, color=COLOURS[0], marker="o")
    axes.fill_between(nll.index, nll - stderr, nll + stderr, color=COLOURS[0], alpha=0.15, linewidth=0)
    if unigram := results.headline and results.headline.record.unigram_nll:
        drawing.reference(axes, unigram, "unigram")
    what, tau = "loss" if is_exact else "bound", " at τ = 0" if model.curriculum_steps else ""
    axes.set_ylabel(f"validation {what} (nats a token)")
    same = "the same held-out rows" if is_exact else "the same held-out rows and noise"
    return f"The {what} of the EMA weights{tau}, with one standard error, on {same} at every step."


def _loss(axes: Axes, results: ModelResults) -> str:
    _shade_curriculum(axes, results.model)
    plot_history(axes, results.model.history.loss, color=COLOURS[0], linewidth=1)
    axes.set_ylabel("training loss")
    return "The training loss." + bool(results.model.curriculum_steps) * (
        " During the curriculum it has soft inputs and covers only a window of noise levels, "
        "so it is not a bound and it steps when the curriculum ends."
    )


def _distillation_loss(axes: Axes, results: ModelResults) -> str:
    for run in (run for run in results.model.family if run.round):
        plot_history(axes, run.history.loss, marker=".", markersize=4, **_round_look(run))
    axes.set(xlabel="distillation step", ylabel="KL (nats a token)", ylim=(0, None))
    return "Student against teacher. The gap in time between them doubles with each round."


def _distillation_bound(axes: Axes, results: ModelResults) -> str:
    for run in (run for run in results.model.family if run.round):
        plot_history(axes, run.history[VALIDATION_METRIC], marker="o", **_round_look(run))
    if (before := results.model.validation_nll) is not None:
        drawing.reference(axes, before, "undistilled")
    axes.set(xlabel="distillation step", ylabel=drawing.AXIS_LABELS[VALIDATION_METRIC])
    return "The students' bound, which distillation need not lower."


def _entropy(axes: Axes, results: ModelResults) -> str:
    samplers = sorted({sampler for _, sampler in results.samples})
    for (run, sampler), draws in results.samples.items():
        steps, values, errors = zip(*((draw.steps, draw.value, draw.stderr) for draw in draws), strict=True)
        dash = DASHES[samplers.index(sampler) % len(DASHES)]
        axes.errorbar(steps, values, errors, marker="o", ls=dash, elinewidth=0.7, **_round_look(run, sampler))
    if headline := results.headline:
        drawing.reference(axes, headline.record.data_entropy, "held-out text")
    drawing.steps_axis(axes, [draw.steps for draw in results.draws])
    axes.set(xlabel="sampling steps", ylabel="entropy of a sample (nats)")
    return "Entropy of a sample's token counts, with one standard error. It shows repetition, not quality."
