"""The figure of generative perplexity against network calls, for a teacher and its students."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from duo_scale.evaluation.bound import perplexity
from duo_scale.report import drawing
from duo_scale.report.drawing import REFERENCE_COLOUR, Picture, safe_label
from duo_scale.report.few_steps import FewSteps, ModelPoints
from duo_scale.report.results import ENTROPY
from duo_scale.report.stats import Estimate

_TEACHER_COLOUR = "#5a6572"
_OWN_DISTILLER_COLOURS = ("#1f5fa8", "#45b8d8", "#7570b3")
_OTHER_DISTILLER_COLOURS = ("#d1342f", "#1b9e77", "#e08214", "#c51b7d", "#8c510a")
_MARKERS = "osD^vP"
_SMALL_FONT = 8.5


class _Mark(NamedTuple):
    """A point as it is drawn."""

    calls: int
    perplexity: Estimate
    entropy: float
    # Whether it is at the entropy of real text, and not at temperature 1.
    is_matched: bool


class _Curve(NamedTuple):
    model: ModelPoints
    marks: list[_Mark]
    style: dict[str, Any]


def few_steps_figure(shown: FewSteps) -> Picture:
    """Draws a curve for each model. If any point is at temperature 1, a strip below gives the entropies."""
    curves = list(_curves(shown))
    marks = [mark for curve in curves for mark in curve.marks]
    matched = sum(mark.is_matched for mark in marks)
    is_mixed = 0 < matched < len(marks)
    heights = [3.6] if matched == len(marks) else [3.2, 1]
    figure = Figure(figsize=(6.8, sum(heights) + 1), layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    for axes in panels:
        axes.grid(axis="y", color="#eceff3")
        axes.set_axisbelow(True)
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
    drawing.steps_axis(panels[-1], (mark.calls for mark in marks))
    is_one_more = all(point.network_calls == point.steps + 1 for point in shown.points)
    panels[-1].set_xlabel("network calls (sampling steps + 1)" if is_one_more else "network calls")

    _plot_perplexities(panels[0], shown, curves, is_mixed)
    if len(panels) > 1:
        _plot_entropies(panels[1], shown, curves, is_mixed)

    if is_mixed:
        basis = "at the entropy of real text, or at temperature 1 where the point is hollow"
    else:
        basis = "at the entropy of real text" if matched else "at temperature 1"
    _add_titles(panels[0], shown.teacher.label, f"Samples {basis}. Lower is better.")
    handles = [Line2D([], [], **curve.style) for curve in curves]
    labels = [textwrap.fill(safe_label(curve.model.label), 60) for curve in curves]
    columns = 3 if max(map(len, labels)) < 25 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    caption = f"Generative perplexity by {shown.judge}, {basis}. {_describe_bands(marks)}"
    if matched < len(marks):
        caption += " Repetition scores well, so read the entropy too."
    return Picture(drawing.svg_source(figure), caption, is_wide=False)


def _curves(shown: FewSteps) -> Iterator[_Curve]:
    own_colours = itertools.cycle(_OWN_DISTILLER_COLOURS)
    other_colours = itertools.cycle(_OTHER_DISTILLER_COLOURS)
    for model, marker in zip(shown.models, itertools.cycle(_MARKERS)):
        if not model.variant.round:
            colour = _TEACHER_COLOUR
        else:
            colour = next(other_colours if model.variant.other_distiller else own_colours)
        marks = []
        for point in model.points:
            if point.matched and shown.real_entropy is not None:
                marks.append(_Mark(point.network_calls, point.matched, shown.real_entropy, True))
            elif point.perplexity:
                marks.append(_Mark(point.network_calls, point.perplexity, point.plain[ENTROPY].value, False))
        if marks:
            yield _Curve(model, marks, {"color": colour, "marker": marker, "linewidth": 2, "markersize": 5})


def _add_titles(axes: Axes, title: str, subtitle: str) -> None:
    """Titles the figure itself, so that it can be used without its caption."""
    axes.set_title(textwrap.fill(safe_label(title), 55), loc="left", fontweight="bold", pad=22)
    axes.annotate(
        subtitle,
        (0, 1),
        xycoords="axes fraction",
        xytext=(0, 8),
        textcoords="offset points",
        fontsize=_SMALL_FONT,
    )


def _plot(axes: Axes, curve: _Curve, values: list[float], is_mixed: bool) -> None:
    """Plots a value for each mark. Among points of both kinds, a line that joins the two is dotted."""
    calls = [mark.calls for mark in curve.marks]
    if not is_mixed:
        axes.plot(calls, values, **curve.style)
        return
    for start, (left, right) in enumerate(itertools.pairwise(curve.marks)):
        dash = "-" if left.is_matched == right.is_matched else ":"
        line: dict[str, Any] = curve.style | {"marker": "", "linestyle": dash}
        axes.plot(calls[start : start + 2], values[start : start + 2], **line)
    for mark, value in zip(curve.marks, values, strict=True):
        face = curve.style["color"] if mark.is_matched else "white"
        axes.plot(mark.calls, value, markerfacecolor=face, **curve.style)


def _plot_perplexities(axes: Axes, shown: FewSteps, curves: list[_Curve], is_mixed: bool) -> None:
    for curve in curves:
        _plot(axes, curve, [mark.perplexity.value for mark in curve.marks], is_mixed)
        lows, highs = zip(*(_band(mark.perplexity) for mark in curve.marks), strict=True)
        calls = [mark.calls for mark in curve.marks]
        axes.fill_between(calls, lows, highs, color=curve.style["color"], alpha=0.16, linewidth=0)
    _label_extremes(axes, curves)
    if not curves[0].model.variant.round:
        costliest = curves[0].marks[-1]
        _level(axes, costliest.perplexity.value, f"teacher at {costliest.calls} calls")
    if shown.real_loss is not None:
        real = perplexity(shown.real_loss)
        _level(axes, real, f"real text: {_rounded(real)}")
    axes.margins(x=0.06, y=0.1)
    drawing.log_axis(axes)
    axes.set_ylabel("generative perplexity")


def _plot_entropies(axes: Axes, shown: FewSteps, curves: list[_Curve], is_mixed: bool) -> None:
    for curve in curves:
        thinner = curve._replace(style=curve.style | {"linewidth": 1.2, "markersize": 4})
        _plot(axes, thinner, [mark.entropy for mark in curve.marks], is_mixed)
    if shown.real_entropy is not None:
        _level(axes, shown.real_entropy, "real text")
    axes.margins(x=0.06, y=0.25)
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.set_ylabel("entropy (nats)")


def _level(axes: Axes, value: float, label: str) -> None:
    """Draws a dotted line to read the curves against, with its label in the right margin."""
    drawing.reference_line(axes, value, label)
    axes.annotate(
        textwrap.fill(label, 10),
        (1, value),
        xycoords=axes.get_yaxis_transform(),
        xytext=(4, 0),
        textcoords="offset points",
        verticalalignment="center",
        color=REFERENCE_COLOUR,
        fontsize=_SMALL_FONT,
    )


def _label_extremes(axes: Axes, curves: list[_Curve]) -> None:
    """Writes the highest value at each number of calls above its point, and the lowest below its own."""
    by_calls: dict[int, list[tuple[float, str]]] = {}
    for curve in curves:
        for mark in curve.marks:
            by_calls.setdefault(mark.calls, []).append((mark.perplexity.value, curve.style["color"]))
    for calls, values in by_calls.items():
        # The curves fall to the right, which leaves room to the lower left and the upper right.
        offsets = {min(values): (-4, -14), max(values): (6, 8)}
        for (value, colour), offset in offsets.items():
            axes.annotate(
                _rounded(value),
                (calls, value),
                xytext=offset,
                textcoords="offset points",
                horizontalalignment="center",
                color=colour,
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5},
                fontsize=_SMALL_FONT,
            )


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _band(estimate: Estimate) -> tuple[float, float]:
    """Returns the lowest and the highest seed or, for one seed, a standard error each way."""
    if len(estimate.by_seed) > 1:
        return min(estimate.by_seed), max(estimate.by_seed)
    factor = perplexity(estimate.mean_stderr or 0)
    return estimate.value / factor, estimate.value * factor


def _describe_bands(marks: list[_Mark]) -> str:
    counts = {len(mark.perplexity.by_seed) for mark in marks}
    if counts == {1}:
        return "One seed, in a band of one standard error."
    if len(counts) == 1:
        return f"The mean of {min(counts)} seeds, in a band that spans them."
    return (
        f"The mean of {min(counts)} to {max(counts)} seeds, in a band that spans them; the table says which."
    )
