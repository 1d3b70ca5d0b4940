"""The quality of samples against sampling steps. Generative perplexity always has entropy beside it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from duo_scale.evaluation.bound import perplexity
from duo_scale.report import drawing
from duo_scale.report.comparisons import Comparison, Variant
from duo_scale.report.drawing import Picture, picture
from duo_scale.report.frontiers import JudgedFrontiers
from duo_scale.report.published import PAPER
from duo_scale.report.quality_tables import QualityCurve
from duo_scale.report.results import ENTROPY, GENERATIVE_PERPLEXITY
from duo_scale.report.sections import Section
from duo_scale.report.stats import Estimate

_AXIS_LABELS = {GENERATIVE_PERPLEXITY: "generative perplexity", ENTROPY: "entropy of a sample (nats)"}


def quality_figures(section: Section) -> list[Picture]:
    """Draws a comparison's judged samples, its frontiers and its other metrics of samples."""
    comparison = section.comparison
    judged = {judge: curves for judge, curves in section.judged.items() if judge}
    pictures: list[Picture] = []
    for judge, curves in judged.items():
        pictures += _judged_figures(comparison, judge, curves)
    is_distilled = any(curve.variant.round for curves in judged.values() for curve in curves)
    if is_distilled and section.is_papers_task and not comparison.is_lm1b:
        pictures.append(_published_figure())
    for frontiers in section.frontiers:
        pictures += _frontier_figures(frontiers, comparison.variants)
    # Other temperatures are only in the table, as their curves would look alike.
    curves = [curve for curve in section.metric_curves if curve.temperature == 1]
    for metric in sorted({metric for curve in curves for metric in curve.points}):
        panels = _plot(curves, {metric: metric.partition(" (")[0]}, comparison.variants)
        pictures.append(picture(panels, f"The sample metric {metric}, with its standard error, if any."))
    return pictures


def _judged_figures(comparison: Comparison, judge: str, curves: list[QualityCurve]) -> Iterator[Picture]:
    students = [curve.variant for curve in curves if curve.variant.round]
    teachers = {run.base for student in students for run in student.runs}
    chains = [curve for curve in curves if any(run.base in teachers for run in curve.variant.runs)]
    undistilled = [curve for curve in curves if not curve.variant.round]
    # A lone teacher is drawn with its rounds.
    if len(undistilled) == 1 and undistilled[0] in chains:
        undistilled = []
    figures = {
        "As the paper's Figure 7: the undistilled models.": undistilled,
        "As the paper's Figures 2 and 8: darker with each round of distillation.": chains,
    }
    note = f"Judged by {judge}, with one standard error. Repetition scores well, so read the entropy too."
    for caption, shown in figures.items():
        if not shown:
            continue
        panels = _plot(shown, _AXIS_LABELS, comparison.variants)
        entropy = comparison.held_out_entropy
        if entropy is not None:
            drawing.reference_line(panels[1], entropy, "held-out text")
        yield picture(panels, f"{caption} {note}")


def _frontier_figures(judged: JudgedFrontiers, variants: list[Variant]) -> Iterator[Picture]:
    """Draws a figure for each number of steps. An autoregressive model has no steps, and is in them all."""
    curves = [frontier.curve for frontier in judged.frontiers]
    step_counts = sorted({frontier.steps for frontier in judged.frontiers if frontier.steps})
    for steps in step_counts or [0]:
        (axes,) = drawing.new_panels((_AXIS_LABELS[ENTROPY], _AXIS_LABELS[GENERATIVE_PERPLEXITY]))
        for frontier in judged.frontiers:
            if frontier.steps not in (0, steps):
                continue
            means = frontier.points.groupby(frontier.varied)[["value", "value_entropy"]].mean()
            # Here nucleus sampling is shown by hollow markers, and not by a paler colour.
            style = _curve_style(replace(frontier.curve, top_p=1), curves, variants)
            style["label"] = drawing.safe_label(frontier.label)
            if frontier.varied == "top_p" or frontier.curve.top_p < 1:
                style["markerfacecolor"] = "white"
            axes.plot(means.value_entropy, means.value.map(perplexity), **style)
        if judged.entropy is not None:
            axes.axvline(judged.entropy, color=drawing.REFERENCE_COLOUR, linestyle=drawing.REFERENCE_DASH)
            if judged.loss is not None:
                axes.plot(judged.entropy, perplexity(judged.loss), "k*", markersize=10, label="real text")
        axes.xaxis.set(major_locator=MaxNLocator(6), major_formatter="{x:g}")
        drawing.log_axis(axes)
        title = f"Frontiers at {steps} steps" if steps else "Frontiers"
        caption = (
            f"{title}, judged by {judged.judge}. "
            "Lower is better at equal entropy; the dotted line is that of real text."
        )
        yield picture([axes], caption)


def _curve_style(curve: QualityCurve, curves: list[QualityCurve], variants: list[Variant]) -> dict[str, Any]:
    """Gives a curve its variant's style, darker with each round, and pale for nucleus sampling."""
    variant = curve.variant
    number = variant.number
    if curve.sampler:
        # Another sampler takes a dash that no variant has.
        resampled = sorted({(other.variant.number, other.sampler) for other in curves if other.sampler})
        last_taken = max(other.number for other in variants if other.kind == variant.kind)
        number = last_taken + 1 + resampled.index((number, curve.sampler))
    style = drawing.line_style(variant.kind, number, variants)
    style["label"] = drawing.safe_label(curve.label)
    shades = LinearSegmentedColormap.from_list("", ["white", style["color"], "black"])
    last_round = max(other.variant.round for other in curves)
    if curve.top_p < 1:
        style["color"] = shades(0.18)
    elif last_round:
        style["color"] = shades(0.2 + 0.5 * variant.round / last_round)
    return style


def _plot(curves: list[QualityCurve], labels: dict[str, str], variants: list[Variant]) -> list[Axes]:
    """Draws a panel for each metric in `labels`, which maps it to the label of its y axis."""
    panels = drawing.new_panels(*(("sampling steps", label) for label in labels.values()))
    for axes, metric in zip(panels, labels, strict=True):
        drawn = {curve: curve.points[metric] for curve in curves if metric in curve.points}
        for curve, points in drawn.items():
            style = _curve_style(curve, curves, variants)
            values = [estimate.value for estimate in points.values()]
            if curve.variant.method.is_causal:
                axes.axhline(values[0], **style).set_marker("")
            else:
                errors = [estimate.stderr or 0 for estimate in points.values()]
                axes.errorbar(list(points), values, errors, elinewidth=0.7, **style)
        drawing.steps_axis(axes, (steps for points in drawn.values() for steps in points))
        if metric == GENERATIVE_PERPLEXITY:
            drawing.log_axis(axes)
    return panels


def _published_figure() -> Picture:
    """Draws the paper's Table 4, on a tinted background so that it is not taken for ours."""
    curves = []
    for kind, rounds in PAPER.quality.items():
        for number, printed in enumerate(rounds):
            curve = QualityCurve(Variant(kind, PAPER.methods[kind], number))
            curves.append(curve)
            for metric, values in printed.items():
                curve.points[metric] = dict(zip(PAPER.steps, map(Estimate, values), strict=True))
    panels = _plot(curves, _AXIS_LABELS, [])
    for axes, height in zip(panels, (0.92, 0.04), strict=True):
        axes.set_facecolor("#f7f5ef")
        axes.text(0.98, height, "published", ha="right", transform=axes.transAxes)
    caption = "Published, not ours: the paper's Table 4, on OpenWebText and judged by gpt2-large."
    return picture(panels, caption)
