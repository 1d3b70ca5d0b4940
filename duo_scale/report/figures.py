"""The figures on one model and its rounds, as SVG."""

from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report.content import Family, Member
from duo_scale.report.drawing import (
    CURRICULUM_COLOUR,
    REFERENCE_COLOUR,
    Picture,
    new_panels,
    picture,
    series,
    steps_axis,
)

_BASE_COLOUR = "#1f5fa8"
# How to draw it, its x and y labels, and its caption.
_Panel = tuple[Callable[[Axes, Family], None], tuple[str, str], str]


def _style(member: Member) -> dict[str, Any]:
    if member["round"] is None:
        return {"color": _BASE_COLOUR, "label": "undistilled"}
    shade = matplotlib.colormaps["YlOrRd"](min(1.0, 0.2 + 0.16 * member["round"]))
    return {"color": shade, "label": f"round {member['round']}"}


def _mark_curriculum(axes: Axes, family: Family) -> None:
    if family["switch"]:
        end = min(family["switch"], family["members"][0]["step"])
        axes.axvspan(0, end, color=CURRICULUM_COLOUR, zorder=0, label="curriculum")


def _validation(axes: Axes, family: Family) -> None:
    history, headline = family["members"][0]["history"], family["headline"]
    _mark_curriculum(axes, family)
    (steps, nll), (_, stderr) = series(history, VALIDATION_METRIC), series(history, "validation_stderr")
    axes.plot(steps, nll, color=_BASE_COLOUR, marker="o", markersize=3, label=family["title"])
    axes.fill_between(steps, nll - stderr, nll + stderr, color=_BASE_COLOUR, alpha=0.15, linewidth=0)
    if headline and headline["unigram_nll"]:
        axes.axhline(headline["unigram_nll"], color=REFERENCE_COLOUR, linestyle="--", label="unigram")


def _training_loss(axes: Axes, family: Family) -> None:
    _mark_curriculum(axes, family)
    axes.plot(*series(family["members"][0]["history"], "loss"), color=_BASE_COLOUR, linewidth=1)


def _distillation_loss(axes: Axes, family: Family) -> None:
    for member in family["members"]:
        if member["round"] and member["history"]:
            axes.plot(*series(member["history"], "loss"), marker=".", markersize=4, **_style(member))
    axes.set_ylim(bottom=0)


def _entropy(axes: Axes, family: Family) -> None:
    sampled = [member for member in family["members"] if member["samples"]]
    for member in sampled:
        steps, entropy, stderr = zip(
            *((each["steps"], each["entropy"], each["entropy_stderr"] or 0) for each in member["samples"]),
            strict=True,
        )
        axes.errorbar(steps, entropy, stderr, marker="o", markersize=3, elinewidth=0.7, **_style(member))
    if family["headline"]:
        level = family["headline"]["data_entropy"]
        axes.axhline(level, color=REFERENCE_COLOUR, linestyle="--", label="held-out text")
    steps_axis(axes, (each["steps"] for member in sampled for each in member["samples"]))


def _training_panels(family: Family) -> list[_Panel]:
    base, what = family["members"][0], "loss" if family["exact"] else "bound"
    panels: list[_Panel] = []
    if base["validation_nll"] is not None:
        caption = (
            f"The {what} of the averaged weights{' at τ = 0' * bool(family['switch'])}, with one standard "
            f"error, on the same held-out rows{' and noise' * (not family['exact'])} at every step."
        )
        panels.append((_validation, ("step", f"validation {what} (nats a token)"), caption))
    if base["history"]:
        caption = "The training loss." + bool(family["switch"]) * (
            " During the curriculum it has soft inputs and covers only a window of noise levels, "
            "so it is not a bound and it steps when the curriculum ends."
        )
        panels.append((_training_loss, ("step", "training loss"), caption))
    return panels


def _sampling_panels(family: Family) -> list[_Panel]:
    members = family["members"]
    panels: list[_Panel] = []
    if any(member["round"] and member["history"] for member in members):
        caption = "Student against teacher. The gap in time between them doubles with each round."
        panels.append((_distillation_loss, ("distillation step", "KL (nats a token)"), caption))
    # Once samples are judged, the comparison draws their entropy beside their perplexity.
    is_drawn = family["exact"] or any(member["judged"] for member in members)
    if any(member["samples"] for member in members) and not is_drawn:
        caption = (
            "Entropy of a sample's token counts, with one standard error. It shows repetition, not quality."
        )
        panels.append((_entropy, ("sampling steps", "entropy of a sample (nats)"), caption))
    return panels


def _draw(family: Family, panels: list[_Panel]) -> list[Picture]:
    if not panels:
        return []
    drawers, labels, captions = zip(*panels, strict=True)
    for draw, axes in zip(drawers, all_axes := new_panels(*labels), strict=True):
        draw(axes, family)
    return [picture(all_axes, captions[0] if len(panels) == 1 else "Left: {} Right: {}".format(*captions))]


def draw_family(family: Family) -> dict[str, list[Picture]]:
    return {
        "training": _draw(family, _training_panels(family)),
        "sampling": _draw(family, _sampling_panels(family)),
    }
