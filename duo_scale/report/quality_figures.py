"""The quality of samples against sampling steps. Generative perplexity always has entropy beside it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from duo_scale.evaluation.bound import perplexity
from duo_scale.report import drawing
from duo_scale.report.comparisons import Comparison
from duo_scale.report.drawing import Picture, picture
from duo_scale.report.formatting import format_steps
from duo_scale.report.frontiers import JudgedFrontiers
from duo_scale.report.published import PAPER
from duo_scale.report.quality_tables import QualityCurve
from duo_scale.report.results import ENTROPY, GENERATIVE_PERPLEXITY
from duo_scale.report.sections import Section
from duo_scale.report.stats import Estimate
from duo_scale.report.variants import Variant, without_earlier_rounds

_AXIS_LABELS = {GENERATIVE_PERPLEXITY: "generative perplexity", ENTROPY: "entropy of a sample (nats)"}
# A method's colour is mixed with this one for the students of a distiller that is not its own.
_OTHER_DISTILLER_TINT = "#e0007a"


def quality_figures(section: Section) -> list[Picture]:
    """Draws a comparison's judged samples, its frontiers and its other metrics of samples."""
    comparison = section.comparison
    judged = {judge: curves for judge, curves in section.judged.items() if judge}
    pictures: list[Picture] = []
    for judge, curves in judged.items():
        pictures += _judged_figures(comparison, judge, curves)
    is_distilled = any(_has_own_rounds(curves) for curves in judged.values())
    if is_distilled and section.is_papers_task and not comparison.is_lm1b:
        pictures.append(_published_figure())
    for frontiers in section.frontiers:
        pictures += _frontier_figures(frontiers, comparison.variants)
    # Other temperatures are only in the table, as their curves would look alike.
    curves = _main_curves([curve for curve in section.metric_curves if curve.temperature == 1])
    for metric in sorted({metric for curve in curves for metric in curve.points}):
        panels = _plot(curves, {metric: metric.partition(" (")[0]}, comparison.variants)
        pictures.append(picture(panels, f"The sample metric {metric}, with its standard error, if any."))
    return pictures


def _has_own_rounds(curves: list[QualityCurve]) -> bool:
    """Tells whether any curve is that of a student of its method's own distiller."""
    return any(curve.variant.round and not curve.variant.other_distiller for curve in curves)


def _main_curves(curves: list[QualityCurve]) -> list[QualityCurve]:
    """Leaves out what only the tables have room for: earlier rounds, and trials beside other students."""
    shown = without_earlier_rounds(curve.variant for curve in curves)
    if any(variant.round and not variant.is_trial for variant in shown):
        shown = [variant for variant in shown if not variant.is_trial]
    return [curve for curve in curves if curve.variant in shown]


def _round_curves(curves: list[QualityCurve]) -> list[list[QualityCurve]]:
    """Returns, for each figure, the curves of one teacher of each method and of its own distiller."""
    by_teacher: dict[Variant, list[QualityCurve]] = {}
    for curve in curves:
        if not curve.variant.other_distiller and not curve.variant.is_trial:
            by_teacher.setdefault(curve.variant.teacher or curve.variant, []).append(curve)
    figures: dict[int, list[QualityCurve]] = {}
    for teacher, family in by_teacher.items():
        if _has_own_rounds(family):
            figures.setdefault(teacher.number, []).extend(family)
    return [figures[number] for number in sorted(figures)]


def _judged_figures(comparison: Comparison, judge: str, curves: list[QualityCurve]) -> Iterator[Picture]:
    undistilled = [curve for curve in curves if not curve.variant.round]
    teachers = {curve.variant.teacher for curve in curves if not curve.variant.is_trial}
    # A lone teacher is drawn with its students.
    if len(undistilled) == 1 and undistilled[0].variant in teachers:
        undistilled = []
    figures = [("As the paper's Figure 7: the undistilled models.", undistilled)]
    for rounds in _round_curves(curves):
        figures.append(("As the paper's Figures 2 and 8: darker with each round of distillation.", rounds))
    note = f"Judged by {judge}, with one standard error. Repetition scores well, so read the entropy too."
    for caption, shown in figures:
        if not shown:
            continue
        panels = _plot(shown, _AXIS_LABELS, comparison.variants)
        entropy = comparison.held_out_entropy
        if entropy is not None:
            drawing.reference_line(panels[1], entropy, "held-out text")
        yield picture(panels, f"{caption} {note}")


def _frontier_figures(judged: JudgedFrontiers, variants: list[Variant]) -> Iterator[Picture]:
    """Draws a figure for each number of steps. An autoregressive model has no steps, and is in them all."""
    curves = _main_curves([frontier.curve for frontier in judged.frontiers])
    frontiers = [frontier for frontier in judged.frontiers if frontier.curve in curves]
    step_counts = sorted({frontier.steps for frontier in frontiers if frontier.steps})
    for steps in step_counts or [0]:
        (axes,) = drawing.new_panels((_AXIS_LABELS[ENTROPY], _AXIS_LABELS[GENERATIVE_PERPLEXITY]))
        for frontier in frontiers:
            if frontier.steps not in (0, steps):
                continue
            # Here nucleus sampling is shown by hollow markers, and not by a paler colour.
            style = _curve_style(replace(frontier.curve, top_p=1), curves, variants)
            style["label"] = drawing.safe_label(frontier.label)
            if frontier.varied == "top_p" or frontier.curve.top_p < 1:
                style["markerfacecolor"] = "white"
            for means in frontier.mean_curves():
                axes.plot(means.value_entropy, means.value.map(perplexity), **style)
                # The legend names a frontier once.
                style["label"] = None
        if judged.entropy is not None:
            axes.axvline(judged.entropy, color=drawing.REFERENCE_COLOUR, linestyle=drawing.REFERENCE_DASH)
            if judged.loss is not None:
                axes.plot(judged.entropy, perplexity(judged.loss), "k*", markersize=10, label="real text")
        axes.xaxis.set(major_locator=MaxNLocator(6), major_formatter="{x:g}")
        drawing.log_axis(axes)
        title = f"Frontiers at {format_steps(steps)}" if steps else "Frontiers"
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
    elif variant.other_distiller:
        style["color"] = LinearSegmentedColormap.from_list("", [style["color"], _OTHER_DISTILLER_TINT])(0.6)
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
            curve = QualityCurve(Variant.printed(kind, number))
            curves.append(curve)
            for metric, values in printed.items():
                curve.points[metric] = dict(zip(PAPER.steps, map(Estimate, values), strict=True))
    panels = _plot(curves, _AXIS_LABELS, [])
    for axes, height in zip(panels, (0.92, 0.04), strict=True):
        axes.set_facecolor("#f7f5ef")
        axes.text(0.98, height, "published", ha="right", transform=axes.transAxes)
    caption = "Published, not ours: the paper's Table 4, on OpenWebText and judged by gpt2-large."
    return picture(panels, caption)
