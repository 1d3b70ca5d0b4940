"""What the report's figures share."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

CURRICULUM_COLOUR = "#eef3f9"
REFERENCE_COLOUR = "#666666"
DASHES = ("-", "--", ":", "-.")
_WIDTH, _HEIGHT = 5.2, 3.3
_MOST_POINTS = 400


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str
    is_wide: bool


def _dress(axes: Axes, x_label: str, y_label: str) -> Axes:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _encode(figure: Figure) -> str:
    content = io.BytesIO()
    # With no date and fixed ids, the same runs give the same page. Text as outlines would treble its size.
    with matplotlib.rc_context({"svg.hashsalt": "duo-scale", "svg.fonttype": "none"}):
        figure.savefig(content, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def new_panels(*labels: tuple[str, str]) -> list[Axes]:
    """Side by side, for `picture`. Each has an x label and a y label."""
    figure = Figure(figsize=(_WIDTH * len(labels), _HEIGHT))
    return [_dress(figure.add_subplot(1, len(labels), n), *each) for n, each in enumerate(labels, 1)]


def picture(panels: list[Axes], caption: str, fit: bool = False) -> Picture:
    """With one legend below. The margins are fixed unless told to `fit`, which draws everything twice."""
    figure = panels[0].get_figure(root=True)
    assert isinstance(figure, Figure)
    entries = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    width, longest = _WIDTH * len(panels), max(map(len, entries), default=0)
    columns = max(1, min(len(entries), int(width / (0.65 + 0.062 * longest))))
    legend = 0.18 * -(-len(entries) // columns) + 0.1 * bool(entries)
    height = _HEIGHT - 0.2 + legend
    figure.set_figheight(height)
    edges = {"left": 0.8 / width, "right": 1 - 0.2 / width, "top": 1 - 0.12 / height}
    figure.subplots_adjust(**edges, bottom=(0.52 + legend) / height, wspace=0.24)
    if fit:
        figure.tight_layout(pad=0.4)
    if entries:
        labels = list(map(plain, entries))
        figure.legend(entries.values(), labels, frameon=False, fontsize=8, ncols=columns, loc="lower center")
    return Picture(_encode(figure), caption, len(panels) > 1)


def plain(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")


def steps_axis(axes: Axes, steps: Iterable[int]) -> None:
    ticks = sorted(set(steps))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def log_axis(axes: Axes) -> None:
    """With plain numbers, which are easier to read and much quicker to set than powers."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    between = (1.0,) if high > 300 * low else (1.0, 2.0, 5.0)
    axes.yaxis.set_major_locator(LogLocator(subs=between) if high > 8 * low else MaxNLocator(6))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def series(history: list[dict[str, float]], metric: str) -> np.ndarray:
    """Steps and values, averaged in runs of neighbours where there are too many to draw."""
    points = np.array([(row["step"], row[metric]) for row in history if metric in row])
    return np.array([run.mean(0) for run in np.array_split(points, min(len(points), _MOST_POINTS))]).T
