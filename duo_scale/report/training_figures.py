"""The figures on how a comparison's models trained, and on the operator T."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from duo_scale.diffusion.duality import discrete_level
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.errors import UserError
from duo_scale.registry.catalog import run_of
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report import drawing
from duo_scale.report.comparisons import Comparison
from duo_scale.report.compute import TIME_NOTE, ComputeCurve
from duo_scale.report.drawing import COLOURS, DASHES, REFERENCE_COLOUR, Picture, new_panels, picture
from duo_scale.report.published import PAPER
from duo_scale.report.runs import mean_history
from duo_scale.report.sections import Section
from duo_scale.report.settings import format_window
from duo_scale.report.variants import Variant

_VARIANCES = {"loss_variance": "a batch's loss", "grad_variance": "a batch's gradient at fixed weights"}
Histories = dict[Variant, pd.DataFrame]


def training_figures(section: Section) -> list[Picture]:
    """Draws the figures that set a comparison's undistilled models against each other."""
    comparison = section.comparison
    by_seed = {}
    for variant in comparison.undistilled:
        if histories := _histories(variant, comparison.text):
            by_seed[variant] = histories
    means = {variant: mean_history(histories) for variant, histories in by_seed.items()}

    pictures = [_compute_figure(section.compute)] if section.compute else []
    pictures += _validation_figure(section, means)
    pictures += _variance_figures(comparison, means, by_seed)
    if section.is_papers_task or any(model.curriculum_steps for model in comparison.models):
        pictures += _operator_figure(comparison)
    return pictures


def _validation_figure(section: Section, means: Histories) -> Iterator[Picture]:
    # A judge that trained longer than the autoregressive baseline would only stretch the axis.
    judges = {run_of(judge) for judge in section.judged if judge}
    others = {variant: history for variant, history in means.items() if variant.name not in judges}
    shown = others if any(variant.method.is_causal for variant in others) else means
    # One model's curves are in its own section.
    if len(_having(shown, VALIDATION_METRIC)) > 1:
        caption = (
            "The validation bound, on the same held-out rows and averaged over seeds. "
            "For an autoregressive model it is the exact loss."
        )
        yield picture(_plot(section.comparison, shown, VALIDATION_METRIC), caption)


def _variance_figures(
    comparison: Comparison, means: Histories, by_seed: dict[Variant, list[pd.DataFrame]]
) -> Iterator[Picture]:
    left_out = PAPER.methods.keys() - PAPER.variance_methods
    shown = {variant: history for variant, history in means.items() if variant.kind not in left_out}
    if len(shown) > 1:
        caption = (
            "As the paper's Figure 3: the training loss of one seed. A curriculum biases the loss, "
            "so compare how much the curves shake and not their levels."
        )
        first_seeds = {variant: by_seed[variant][0] for variant in shown}
        yield picture(_plot(comparison, first_seeds, "loss"), caption)
    if logged := [metric for metric in _VARIANCES if _having(shown, metric)]:
        caption = (
            f"Variance of {' and of '.join(_VARIANCES[metric] for metric in logged)}, averaged over seeds. "
            "A window lowers it in part by making the loss smaller."
        )
        yield picture(_plot(comparison, shown, *logged), caption)


def _compute_figure(curves: list[ComputeCurve]) -> Picture:
    (axes,) = new_panels(("training time (worker seconds)", "strict perplexity bound"))
    for curve, colour in zip(curves, itertools.cycle(COLOURS)):
        seconds = [point.seconds for point in curve.points]
        bounds = [point.perplexity for point in curve.points]
        axes.plot(seconds, bounds, "o-", color=colour, label=drawing.safe_label(curve.label))
        seeds = pd.concat(point.seeds for point in curve.points)
        axes.plot(seeds.seconds, np.exp(seeds.value), ".", color=colour, alpha=0.35)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())
    drawing.log_axis(axes)
    caption = f"Each point is the end of a run of its own, and a faint one is one seed. {TIME_NOTE}"
    return picture([axes], caption)


def _histories(variant: Variant, text: str | None) -> list[pd.DataFrame]:
    """Returns the history of each seed that was validated on `text` and has trained as far as any."""
    validated = [(run, run.record.validation_data) for run in variant.runs]
    runs = [run for run, held_out in validated if held_out and held_out.fingerprint == text]
    furthest = max((run.step for run in runs), default=0)
    by_seed = {run.seeds: run.history for run in reversed(runs) if run.step == furthest}
    return [by_seed[seeds] for seeds in sorted(by_seed) if not by_seed[seeds].empty]


def _having(histories: Histories, metric: str) -> Histories:
    """Keeps the histories in which this metric was logged, and is not always 0."""
    return {variant: history for variant, history in histories.items() if history[metric].abs().max() > 0}


def _plot(comparison: Comparison, histories: Histories, *metrics: str) -> list[Axes]:
    """Draws a panel for each metric, with a curve for each variant."""
    is_one_method = len({variant.kind for variant in histories}) == 1
    panels = new_panels(*(("step", drawing.AXIS_LABELS[metric]) for metric in metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        for variant, history in _having(histories, metric).items():
            style = drawing.line_style(variant.kind, variant.number, comparison.variants)
            if is_one_method:
                # With no other method to tell it from, colour is free to tell its variants apart.
                dash, colour = divmod(variant.number, len(COLOURS))
                style |= {"color": COLOURS[colour], "linestyle": DASHES[dash % len(DASHES)]}
            if metric == "loss" or (metric in _VARIANCES and history[metric].count() > 20):
                style["marker"] = ""
            drawing.plot_history(axes, history[metric], variant.label, **style)
        if metric != "loss":
            drawing.log_axis(axes)
    return panels


def _operator_figure(comparison: Comparison) -> Iterator[Picture]:
    """Draws the operator T and the curricula's windows, if any model has the paper's method."""
    models = [model for model in comparison.models if model.kind == PAPER.proposed]
    if not models:
        return
    vocabulary = models[0].record.tokenizer.size
    (axes,) = new_panels(("Gaussian signal level ᾱ", "discrete signal level α"))
    # T rises within the last few hundredths of ᾱ, so the points are spread evenly in μ = ᾱ/σ.
    mu = torch.linspace(0, 12, 150, dtype=torch.float64)
    gaussian = (mu / (1 + mu**2).sqrt()).tolist()
    discrete = discrete_level(mu, vocabulary)[0].tolist()
    axes.plot([*gaussian, 1], [*discrete, 1], color="#222222", label=f"α = T(ᾱ), K = {vocabulary:,}")
    axes.plot([0, 1], [0, 1], color=REFERENCE_COLOUR, linestyle=":", linewidth=0.8, label="α = ᾱ")
    curricula = (model.recipe.curriculum for model in models if model.curriculum_steps)
    windows = dict.fromkeys(curriculum.window for curriculum in curricula if curriculum)
    for window, colour in zip(windows, COLOURS[:4], strict=False):
        try:
            ends = GaussianWindow(window, vocabulary).at(torch.tensor([1.0, 0.0], dtype=torch.float64))
        except UserError:
            continue
        left, right = (ends.mu * ends.sigma).tolist()
        low, high = ends.alpha.tolist()
        label = f"window {format_window(window.model_dump())}"
        if not window.alpha:
            label += f": α {low:.2f} to {high:.2f}"
        axes.axvspan(left, right, color=colour, alpha=0.15, linewidth=0, label=label)
        axes.plot([left, right], [low, high], "o", color=colour, markersize=4)
    ticks = np.linspace(0, 1, 6)
    axes.set_xticks(ticks, [f"{tick:.1f}" for tick in ticks])
    caption = "As the paper's Figure 4: the operator T turns a Gaussian signal level into a discrete one."
    if windows:
        caption += " The curriculum trains only within its window."
    yield picture([axes], caption)
