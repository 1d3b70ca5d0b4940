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


def training_figures_by_model(models: list[ModelResults]) -> Iterator[list[Picture]]:
    """Yields, for each model, a list that holds the figure of its training if it has logged any."""
    # All are drawn on the same axes, since making axes and their ticks is half of a figure's time.
    cached_panels = functools.cache(_new_panels)
    for results in models:
        shown: list[_Panel] = []
        if results.model.validation_nll is not None:
            shown.append(_validation)
        if not results.model.history.empty:
            shown.append(_loss)
        if shown:
            yield [_draw(results, shown, drawing.clear_panels(cached_panels(len(shown))))]
        else:
            yield []


def sampling_figures(results: ModelResults) -> list[Picture]:
    """Draws a model's rounds of distillation, and the entropy of its samples."""
    pictures = []
    if any(not run.history.empty for run in _rounds(results)):
        pictures.append(_draw(results, [_distillation_loss, _distillation_bound], _new_panels(2)))
    # Once samples are judged, the comparison draws their entropy beside their perplexity.
    if results.samples and not results.is_judged and not results.model.method.is_causal:
        pictures.append(_draw(results, [_entropy], _new_panels(1)))
    return pictures


def _new_panels(count: int) -> list[Axes]:
    panels = drawing.new_panels(*[("step", "")] * count)
    for axes in panels:
        # Left to itself, matplotlib measures every tick's label again to find these places.
        axes.xaxis.set_label_coords(0.5, -0.11)
        axes.yaxis.set_label_coords(-0.13, 0.5)
    return panels


def _draw(results: ModelResults, shown: list[_Panel], panels: list[Axes]) -> Picture:
    """Draws one or two panels side by side, under one caption."""
    captions = [draw(axes, results) for draw, axes in zip(shown, panels, strict=True)]
    caption = captions[0] if len(captions) == 1 else f"Left: {captions[0]} Right: {captions[1]}"
    return drawing.picture(panels, caption)


def _rounds(results: ModelResults) -> list[ReportedRun]:
    return [run for run in results.model.family if run.round]


def _round_style(run: ReportedRun, sampler: str = "") -> dict[str, Any]:
    """Returns the label and the colour of a run's curve, which gets redder with each round."""
    colour = matplotlib.colormaps["YlOrRd"](min(1.0, 0.2 + 0.16 * run.round)) if run.round else COLOURS[0]
    label = with_sampler(f"round {run.round}" if run.round else "undistilled", sampler)
    return {"color": colour, "label": drawing.safe_label(label)}


def _shade_curriculum(axes: Axes, model: ReportedRun) -> None:
    if end := min(model.curriculum_steps, model.step):
        axes.axvspan(0, end, color=drawing.CURRICULUM_COLOUR, zorder=0, label="curriculum")


def _validation(axes: Axes, results: ModelResults) -> str:
    model = results.model
    is_exact = model.method.is_causal
    nll = model.history[VALIDATION_METRIC].dropna()
    stderr = model.history.validation_stderr.dropna()
    _shade_curriculum(axes, model)
    plot_history(axes, nll, model.method.title, color=COLOURS[0], marker="o")
    axes.fill_between(nll.index, nll - stderr, nll + stderr, color=COLOURS[0], alpha=0.15, linewidth=0)
    if results.headline and results.headline.record.unigram_nll:
        drawing.reference_line(axes, results.headline.record.unigram_nll, "unigram")
    what = "loss" if is_exact else "bound"
    tau = " at τ = 0" if model.curriculum_steps else ""
    axes.set_ylabel(f"validation {what} (nats a token)")
    same = "the same held-out rows" if is_exact else "the same held-out rows and noise"
    return f"The {what} of the EMA weights{tau}, with one standard error, on {same} at every step."


def _loss(axes: Axes, results: ModelResults) -> str:
    _shade_curriculum(axes, results.model)
    plot_history(axes, results.model.history.loss, color=COLOURS[0], linewidth=1)
    axes.set_ylabel("training loss")
    if not results.model.curriculum_steps:
        return "The training loss."
    return (
        "The training loss. During the curriculum it has soft inputs and covers only a window of noise "
        "levels, so it is not a bound and it steps when the curriculum ends."
    )


def _distillation_loss(axes: Axes, results: ModelResults) -> str:
    for run in _rounds(results):
        plot_history(axes, run.history.loss, marker=".", markersize=4, **_round_style(run))
    axes.set(xlabel="distillation step", ylabel="KL (nats a token)", ylim=(0, None))
    return "Student against teacher. The gap in time between them doubles with each round."


def _distillation_bound(axes: Axes, results: ModelResults) -> str:
    for run in _rounds(results):
        plot_history(axes, run.history[VALIDATION_METRIC], marker="o", **_round_style(run))
    if results.model.validation_nll is not None:
        drawing.reference_line(axes, results.model.validation_nll, "undistilled")
    axes.set(xlabel="distillation step", ylabel=drawing.AXIS_LABELS[VALIDATION_METRIC])
    return "The students' bound, which distillation need not lower."


def _entropy(axes: Axes, results: ModelResults) -> str:
    samplers = sorted({sampler for _, sampler in results.samples})
    for (run, sampler), draws in results.samples.items():
        steps = [draw.steps for draw in draws]
        values = [draw.value for draw in draws]
        errors: list[Any] = [draw.stderr for draw in draws]
        dash = DASHES[samplers.index(sampler) % len(DASHES)]
        axes.errorbar(
            steps, values, errors, marker="o", ls=dash, elinewidth=0.7, **_round_style(run, sampler)
        )
    if headline := results.headline:
        drawing.reference_line(axes, headline.record.data_entropy, "held-out text")
    drawing.steps_axis(axes, [draw.steps for draw in results.draws])
    axes.set(xlabel="sampling steps", ylabel="entropy of a sample (nats)")
    return "Entropy of a sample's token counts, with one standard error. It shows repetition, not quality."
