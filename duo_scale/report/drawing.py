"""What the report's figures share."""

import base64
import io
import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report.published import PAPER
from duo_scale.report.runs import SAMPLE_ENTROPY, SAMPLE_NLL
from duo_scale.report.variants import Variant

STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    # Users' text between dollar signs is not a formula.
    "text.parse_math": False,
    # With fixed ids, the same runs give the same page. Text as outlines would treble its size.
    "svg.hashsalt": "duo-scale",
    "svg.fonttype": "none",
}
AXIS_LABELS = {
    VALIDATION_METRIC: "validation bound (nats a token)",
    SAMPLE_NLL: "teacher's bound on samples (nats)",
    SAMPLE_ENTROPY: "pooled entropy of samples (nats)",
    "loss": "training loss",
    "loss_variance": "variance of the loss",
    "grad_variance": "variance of the gradient",
}
COLOURS = ("#1f5fa8", "#e08214", "#1b9e77", "#c51b7d", "#7570b3", "#8c510a")
CURRICULUM_COLOUR = "#eef3f9"
REFERENCE_COLOUR = "#666666"
REFERENCE_DASH = (0, (1, 2))
DASHES = ("-", "--", ":", "-.")
_PLUGIN_COLOURS = ("#d62728", "#6a1b9a", "#6b8e23", "#00696b")
_MARKERS = "osD^vP"
_MOST_POINTS = 400
# These sizes are in inches: those of a panel, and those of a legend entry's line and of each character.
_WIDTH = 5.2
_HEIGHT = 3.3
_LEGEND_LINE_WIDTH = 0.65
_CHARACTER_WIDTH = 0.062


class Picture(NamedTuple):
    """A finished figure. Its source is the SVG image as a data URL."""

    source: str
    caption: str
    is_wide: bool


def safe_label(text: str) -> str:
    """Makes a label safe: SVG cannot hold control characters, and a legend hides what starts with _."""
    label = "".join(character if character.isprintable() else " " for character in text)
    return f" {label}" if label.startswith("_") else label


def line_style(kind: str, number: int, variants: Iterable[Variant]) -> dict[str, Any]:
    """Gives each method a colour, and each `number` within it a dash and a marker."""
    if kind in PAPER.methods:
        colour = PAPER.methods[kind].colour
    else:
        plugins = sorted({variant.kind for variant in variants} - PAPER.methods.keys())
        colour = _PLUGIN_COLOURS[plugins.index(kind) % len(_PLUGIN_COLOURS)]
    # The markers shift each time that the dashes start again, so that the same pair comes back later.
    marker = _MARKERS[(number + number // len(DASHES) * 2) % len(_MARKERS)]
    return {"color": colour, "linestyle": DASHES[number % len(DASHES)], "marker": marker}


def new_panels(*labels: tuple[str, str]) -> list[Axes]:
    """Makes axes side by side, each with an x label and a y label."""
    figure = Figure(figsize=(_WIDTH * len(labels), _HEIGHT))
    panels = list(figure.subplots(1, len(labels), squeeze=False)[0])
    for axes, (x_label, y_label) in zip(panels, labels, strict=True):
        axes.set(xlabel=safe_label(x_label), ylabel=safe_label(y_label))
        axes.grid(axis="y", color="#e6e6e6")
        axes.tick_params(left=False)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return panels


def clear_panels(panels: list[Axes]) -> list[Axes]:
    """Removes what was plotted, and keeps the axes."""
    for axes in panels:
        for artist in (*axes.lines, *axes.patches, *axes.collections, *axes.figure.legends):
            artist.remove()
        axes.relim()
    return panels


def picture(panels: list[Axes], caption: str, fit: bool = False) -> Picture:
    """Renders the panels with one legend below. To `fit` the margins to the labels, it draws them twice."""
    figure = panels[0].get_figure(root=True)
    assert isinstance(figure, Figure)
    entries: dict[str, Artist] = {}
    for axes in panels:
        handles, _ = axes.get_legend_handles_labels()
        entries |= {str(handle.get_label()): handle for handle in handles}
    width = _WIDTH * len(panels)
    entry_width = _LEGEND_LINE_WIDTH + _CHARACTER_WIDTH * max(map(len, entries), default=0)
    columns = max(1, min(len(entries), int(width / entry_width)))
    characters_a_line = int((width - _LEGEND_LINE_WIDTH) / _CHARACTER_WIDTH)
    labels = [textwrap.fill(label, characters_a_line) for label in entries]
    lines = sum(label.count("\n") + 1 for label in labels)
    legend_height = 0.18 * math.ceil(lines / columns) + 0.1 if entries else 0
    height = _HEIGHT - 0.2 + legend_height
    figure.set_figheight(height)
    edges = {"left": 0.8 / width, "right": 1 - 0.2 / width, "top": 1 - 0.12 / height}
    figure.subplots_adjust(**edges, bottom=(0.52 + legend_height) / height, wspace=0.24)
    if fit:
        figure.tight_layout(pad=0.4)
    if entries:
        figure.legend(entries.values(), labels, frameon=False, fontsize=8, ncols=columns, loc="lower center")
    return Picture(svg_source(figure), caption, is_wide=len(panels) > 1)


def svg_source(figure: Figure) -> str:
    """Renders a figure as an SVG image in a data URL."""
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def reference_line(axes: Axes, level: float, label: str) -> None:
    """Draws a dotted horizontal line to read the curves against."""
    axes.axhline(level, color=REFERENCE_COLOUR, linestyle=REFERENCE_DASH, label=label)


def steps_axis(axes: Axes, steps: Iterable[int]) -> None:
    """Makes the x axis logarithmic, with a tick at each of these numbers of sampling steps."""
    ticks = sorted(set(steps) - {0})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def log_axis(axes: Axes) -> None:
    """Labels a log scale with plain numbers, which are easier to read and much quicker to set than powers."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    between = (1.0,) if high > 300 * low else (1.0, 2.0, 5.0)
    axes.yaxis.set_major_locator(LogLocator(subs=between) if high > 8 * low else MaxNLocator(6))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _thinned(logged: pd.DataFrame) -> pd.DataFrame:
    """Averages neighbouring steps, so that no more points remain than are worth drawing."""
    if len(logged) <= _MOST_POINTS:
        return logged
    points = logged.reset_index()
    return points.groupby(points.index * _MOST_POINTS // len(points)).mean().set_index("step")


def plot_seeds(axes: Axes, seeds: pd.DataFrame, label: str, **style: Any) -> None:
    """Plots the mean of the columns, in a band that spans them. A step that a seed skipped is left out."""
    has_gap = seeds.isna() & seeds.bfill().notna()
    points = _thinned(seeds[~has_gap.any(axis="columns")])
    plot_history(axes, points.mean(axis="columns"), label, **style)
    low = points.min(axis="columns")
    high = points.max(axis="columns")
    axes.fill_between(points.index, low, high, color=style["color"], alpha=0.13, linewidth=0)


def plot_history(axes: Axes, logged: pd.Series, label: str = "", **style: Any) -> None:
    """Plots against the step, averaging neighbours where there are too many points to draw."""
    points = _thinned(logged.dropna().to_frame())
    if len(points) == 1:
        style["marker"] = "o"
    if len(points):
        axes.plot(points.index.to_numpy(), points.to_numpy(), label=safe_label(label), **style)
