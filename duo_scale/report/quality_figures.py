"""Generative perplexity against sampling steps, always with entropy beside it."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes

from duo_scale.report.cells import Cell
from duo_scale.report.comparisons import Variant
from duo_scale.report.drawing import REFERENCE_COLOUR, Picture, log_axis, new_panels, picture, steps_axis
from duo_scale.report.published import published
from duo_scale.report.quality_table import Curve
from duo_scale.report.sections import Section
from duo_scale.report.styles import round_style, style

_LABELS = ("sampling steps", "generative perplexity"), ("sampling steps", "entropy of a sample (nats)")
_NUCLEUS_LOOK = {"color": "#b0b0b0"}


def draw_quality(section: Section) -> Iterator[Picture]:
    headlines = [family["headline"] for family in section.comparison.families if family["headline"]]
    text_entropy = headlines[0]["data_entropy"] if headlines else None
    has_rounds = False
    for judge, curves in ((judge, curves) for judge, curves in section.curves.items() if judge):
        note = f"Judged by {judge}, with one standard error. Repetition scores well, so read the entropy too."
        plain = [curve for curve in curves if not curve.variant.round]
        rounds = [curve for curve in curves if curve.variant.round]
        teachers = {family["name"] for curve in rounds for family, _ in curve.variant.runs}
        starts = [
            curve for curve in plain if any(family["name"] in teachers for family, _ in curve.variant.runs)
        ]
        # A lone teacher is drawn with its rounds.
        if plain and (len(plain) > 1 or not starts):
            looks = [
                style(each.variant.kind, each.variant.number) | (_NUCLEUS_LOOK if each.top_p < 1 else {})
                for each in plain
            ]
            caption = f"As the paper's Figure 7: the undistilled models. {note}"
            yield _ours(plain, looks, text_entropy, caption)
        if rounds:
            has_rounds, most = True, max(curve.variant.round for curve in rounds)
            shown = [curve for curve in curves if curve in starts or curve.variant.round]
            looks = [
                round_style(each.variant.kind, each.variant.number, each.variant.round, most)
                for each in shown
            ]
            caption = f"As the paper's Figures 2 and 8: darker with each round of distillation. {note}"
            yield _ours(shown, looks, text_entropy, caption)
    if has_rounds and section.comparison.paper == "owt":
        yield _published()


def _ours(
    curves: list[Curve], looks: list[dict[str, Any]], text_entropy: float | None, caption: str
) -> Picture:
    panels = new_panels(*_LABELS)
    for curve, look in zip(curves, looks, strict=True):
        cells = [
            (Cell("", "generative perplexity", loss, None), Cell("", "entropy", entropy, None))
            for loss, entropy in curve.points.values()
        ]
        for axes, column in zip(panels, zip(*cells, strict=True), strict=True):
            values, errors = [cell.ours for cell in column], [cell.stderr or 0 for cell in column]
            if None in curve.points:
                axes.axhline(values[0], color=look["color"], ls=look["linestyle"], lw=1.1, label=curve.label)
                continue
            steps = [each for each in curve.points if each]
            axes.plot(steps, values, **look, linewidth=1.2, label=curve.label)
            ends = [
                [value + side * error for value, error in zip(values, errors, strict=True)]
                for side in (-1, 1)
            ]
            axes.vlines(steps, ends[0], ends[1], color=look["color"], linewidth=0.7)
    if text_entropy is not None:
        panels[1].axhline(text_entropy, color=REFERENCE_COLOUR, linestyle=(0, (1, 3)), label="held-out text")
    return _finish(panels, [steps for curve in curves for steps in curve.points if steps], caption)


def _published() -> Picture:
    panels, steps = new_panels(*_LABELS), published().steps
    for kind, rounds in published().quality.items():
        for number, values in enumerate(rounds):
            look = round_style(kind, 0, number, len(rounds) - 1)
            for axes, metric in zip(panels, ("perplexity", "entropy"), strict=True):
                axes.plot(steps, values[metric], **look, linewidth=1.2, label=Variant(kind, number, {}).label)
    for axes in panels:
        axes.set_facecolor("#f7f5ef")
        axes.text(
            0.98, 0.04 if axes is panels[1] else 0.92, "published", ha="right", transform=axes.transAxes
        )
    return _finish(
        panels, steps, "Published, not ours: the paper's Table 4, on OpenWebText and judged by gpt2-large."
    )


def _finish(panels: list[Axes], steps: list[int], caption: str) -> Picture:
    for axes in panels:
        steps_axis(axes, steps)
    log_axis(panels[0])
    return picture(panels, caption)
