"""The report's figures, as SVG."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from duo_scale.registry.run import VALIDATION_METRIC

_BASE_COLOUR, _REFERENCE_COLOUR = "#1f5fa8", "#666666"
_MOST_POINTS = 400

Family = dict[str, Any]


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.3), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _data_url(axes: Axes) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8, ncols=2 if len(axes.get_legend_handles_labels()[0]) > 4 else 1)
    content = io.BytesIO()
    # With no date and fixed ids, the same runs give the same page.
    with matplotlib.rc_context({"svg.hashsalt": "duo-scale"}):
        figure = axes.get_figure(root=True)
        assert figure is not None
        figure.savefig(content, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def _style(member: dict[str, Any]) -> dict[str, Any]:
    if member["round"] is None:
        return {"color": _BASE_COLOUR, "label": "undistilled"}
    shade = matplotlib.colormaps["YlOrRd"](min(1.0, 0.2 + 0.16 * member["round"]))
    return {"color": shade, "label": f"round {member['round']}"}


def _series(member: dict[str, Any], metric: str) -> np.ndarray:
    """Steps and values, averaged in runs of neighbours where there are too many to draw."""
    points = np.array([(row["step"], row[metric]) for row in member["history"] if metric in row])
    return np.array([run.mean(0) for run in np.array_split(points, min(len(points), _MOST_POINTS))]).T


def _mark_curriculum(axes: Axes, family: Family) -> None:
    if family["switch"]:
        end = min(family["switch"], family["members"][0]["step"])
        axes.axvspan(0, end, color="#eef3f9", zorder=0, label="curriculum")


def validation_bound(family: Family) -> str | None:
    base, headline = family["members"][0], family["headline"]
    if base["validation_nll"] is None:
        return None
    axes = _axes("step", "validation bound (nats a token)")
    _mark_curriculum(axes, family)
    (steps, nll), (_, stderr) = _series(base, VALIDATION_METRIC), _series(base, "validation_stderr")
    axes.plot(steps, nll, color=_BASE_COLOUR, marker="o", markersize=3, label="Duo")
    axes.fill_between(steps, nll - stderr, nll + stderr, color=_BASE_COLOUR, alpha=0.15, linewidth=0)
    if headline and headline["unigram_nll"]:
        axes.axhline(headline["unigram_nll"], color=_REFERENCE_COLOUR, linestyle="--", label="unigram")
    return _data_url(axes)


def training_loss(family: Family) -> str | None:
    base = family["members"][0]
    if not base["history"]:
        return None
    axes = _axes("step", "training loss")
    _mark_curriculum(axes, family)
    axes.plot(*_series(base, "loss"), color=_BASE_COLOUR, linewidth=1)
    return _data_url(axes)


def distillation_loss(family: Family) -> str | None:
    students = [member for member in family["members"] if member["round"] and member["history"]]
    if not students:
        return None
    axes = _axes("distillation step", "KL (nats a token)")
    for member in students:
        axes.plot(*_series(member, "loss"), marker=".", markersize=4, **_style(member))
    axes.set_ylim(bottom=0)
    return _data_url(axes)


def sample_entropy(family: Family) -> str | None:
    sampled = [member for member in family["members"] if member["samples"]]
    if not sampled:
        return None
    axes = _axes("sampling steps", "entropy of a sample (nats)")
    for member in sampled:
        steps, entropy, stderr = zip(
            *((each["steps"], each["entropy"], each["entropy_stderr"] or 0) for each in member["samples"]),
            strict=True,
        )
        axes.errorbar(steps, entropy, stderr, marker="o", markersize=3, elinewidth=0.7, **_style(member))
    if family["headline"]:
        level = family["headline"]["data_entropy"]
        axes.axhline(level, color=_REFERENCE_COLOUR, linestyle="--", label="held-out text")
    ticks = sorted({each["steps"] for member in sampled for each in member["samples"]})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    # Room for the legend.
    axes.margins(y=0.45)
    return _data_url(axes)


def draw_all(family: Family) -> dict[str, str | None]:
    figures = (validation_bound, training_loss, distillation_loss, sample_entropy)
    return {figure.__name__: figure(family) for figure in figures}
