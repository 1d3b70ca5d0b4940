"""A sweep's figures."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

from duo_scale.config.trial import Trial, describe, spell
from duo_scale.diffusion.schedule import temperature
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report import drawing
from duo_scale.report.drawing import COLOURS, DASHES, Picture, new_panels, picture, plain
from duo_scale.report.ranking import gaps_between
from duo_scale.report.stats import paired_margin
from duo_scale.report.sweeps import ReportedSweep
from duo_scale.report.table import fixed

_MOST_CURVES = _MOST_CELLS_A_SIDE = 12
_CAPTIONS = {
    VALIDATION_METRIC: "The bound as training goes. In all these curves a line is the mean over seeds, "
    "in a band that spans them. Settings beyond the best 12 are grey. Shading marks a common curriculum.",
    "loss": "The training loss is biased by τ and scaled by the window, so it does not rank the settings.",
    "loss_variance": "Variance of a batch's loss. A narrow window lowers it in part by shrinking the loss.",
    "grad_variance": "Variance of a batch's gradient at fixed weights, summed over the weights.",
}
_ROUND_CAPTIONS = {
    VALIDATION_METRIC: "The students' bound, which distillation need not lower. A band spans the seeds.",
    "loss": "Student against teacher. It grows with the gap in time, so it does not rank the settings.",
}
# The colour scale spans at least so many times the least difference that the seeds could show.
_SCALE_IN_MARGINS = 4


def sweep_figures(sweep: ReportedSweep) -> list[Picture]:
    best = [sweep.trials[setting] for setting in sweep.histories][:_MOST_CURVES]
    trials = sorted(best, key=lambda trial: (_tau(trial), describe(trial.labels)))
    rankings = [*_heat_map(sweep), *_progress(sweep)] if sweep.ranking.winner else []
    return [*rankings, *_schedules(trials), *_curves(sweep, trials)]


def _progress(sweep: ReportedSweep) -> Iterator[Picture]:
    scores = {each.setting: each.score for each in sweep.ranking.places if each.state == "finished"}
    if sweep.sweep.search != "grid" and len(scores) > 1:
        (axes,) = new_panels(("setting, in the order tried", sweep.heading))
        tried = pd.Series(
            [scores.get(setting) for setting in sweep.trials], range(1, len(sweep.trials) + 1), float
        ).dropna()
        best = tried.cummin() if sweep.sweep.ranking.sign > 0 else tried.cummax()
        axes.plot(tried, "o", color=COLOURS[0], label="a finished setting")
        axes.step(best.index, best, where="post", color=COLOURS[1], label="the best so far")
        yield picture([axes], "How the search went.")


def _schedules(trials: list[Trial]) -> Iterator[Picture]:
    if not any(trial.curriculum_steps and _tau(trial) for trial in trials):
        return
    (axes,) = new_panels(("step", "τ"))
    for trial, look in zip(trials, _looks(trials), strict=True):
        curriculum, end = trial.recipe.curriculum, trial.recipe.train.steps
        switch = min(trial.curriculum_steps, end)
        steps = [
            *np.linspace(0, max(0, switch - 1), 60).astype(int).tolist(),
            *([switch, end] if switch < end else []),
        ]
        axes.plot(
            steps,
            [temperature(curriculum, step) if curriculum else 0 for step in steps],
            label=plain(describe(trial.labels)),
            **look,
        )
    yield picture([axes], "τ against the step. Settings with the same schedule lie on one another.")


def _tau(trial: Trial) -> float:
    return trial.recipe.curriculum.tau if trial.recipe.curriculum else 0


def _looks(trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """Gives each τ a colour, where τ varies, and each other setting of that τ a dash."""
    taus, uses = sorted(set(map(_tau, trials))), Counter[int]()
    for number, trial in enumerate(trials):
        colour = (taus.index(_tau(trial)) if len(taus) > 1 else number) % len(COLOURS)
        yield {"color": COLOURS[colour], "linestyle": DASHES[uses[colour] % len(DASHES)]}
        uses[colour] += 1


def _curves(sweep: ReportedSweep, trials: list[Trial]) -> Iterator[Picture]:
    for metric, caption in (_ROUND_CAPTIONS if sweep.sweep.distils else _CAPTIONS).items():
        # For each setting, a column a seed.
        curves = {
            setting: pd.concat([each[metric].dropna() for each in seeds], axis="columns").sort_index()
            for setting, seeds in sweep.histories.items()
        }
        if not any((curve > 0).any(axis=None) for curve in curves.values()):
            continue
        (axes,) = new_panels(("step", drawing.AXIS_LABELS[metric]))
        for trial, look in zip(trials, _looks(trials), strict=True):
            drawing.plot_seeds(axes, curves.pop(trial.setting), describe(trial.labels), **look)
        for curve in curves.values():
            drawing.plot_history(axes, curve.mean(axis="columns").rename(metric), color="#d0d4d9", zorder=1)
        if len(ends := {trial.curriculum_steps for trial in trials} - {0}) == 1:
            axes.axvspan(0, min(*ends, axes.get_xlim()[1]), color=drawing.CURRICULUM_COLOUR, zorder=0)
        if metric.endswith("variance"):
            drawing.log_axis(axes)
        yield picture([axes], caption)


def colour_limits(sweep: ReportedSweep, low: float, high: float) -> tuple[float, float]:
    leader, *others = (each for each in sweep.ranking.places if each.state == "finished")
    margins = [paired_margin(gaps) for each in others if len(gaps := gaps_between(leader, each)) > 1]
    # One seed shows no noise, and seeds commonly differ by a per cent or so.
    margin = float(np.median(margins)) if margins else 0.02 * abs(low)
    spare = max(0, _SCALE_IN_MARGINS * margin - (high - low)) / 2
    return low - spare, high + spare


def _heat_map(sweep: ReportedSweep) -> Iterator[Picture]:
    """Maps τ against the window where both vary, and otherwise the first two keys."""
    keys = sorted(sweep.axes, key=lambda key: (key != "tau", key != "window"))[:2]
    sides, places = [sweep.axes[key] for key in keys], sweep.ranking.places
    is_grid = len(sides) == 2 and all(1 < len(side) <= _MOST_CELLS_A_SIDE for side in sides)
    if not is_grid or sweep.sweep.search != "grid" or places[0].state != "finished":
        return
    # Worst first, so that a cell is left with the best of its settings.
    cells = {tuple(sweep.axes[key].index(each.labels[key]) for key in keys): each for each in places[::-1]}
    values = np.full([len(side) for side in sides], np.nan)
    for where, place in cells.items():
        values[where] = place.score if place.state == "finished" else np.nan
    (axes,) = new_panels((keys[1], "τ" if keys[0] == "tau" else keys[0]))
    colours = matplotlib.colormaps["Blues_r" if sweep.sweep.ranking.sign > 0 else "Blues"].with_extremes(
        bad="#f0f0f0"
    )
    low, high = colour_limits(sweep, np.nanmin(values), np.nanmax(values))
    image = axes.imshow(values, cmap=colours, aspect="auto", vmin=low, vmax=high)
    for (row, column), place in cells.items():
        bound = fixed(place.score, place.stderr).replace(" ±", "\n±")
        text = bound if place.state == "finished" else place.state
        colour = "white" if sum(image.to_rgba(values[row, column : column + 1])[0, :3]) < 1.45 else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    for axis, side in zip((axes.yaxis, axes.xaxis), sides, strict=True):
        axis.set_ticks(range(len(side)), [plain(spell(label)) for label in side])
    axes.grid(False)
    axes.figure.colorbar(image, label=plain(sweep.heading))
    caption = (
        f"The final {sweep.ranking.ranked_by}; darker is better, and differences within the seeds' noise "
        "are faint. Where more keys vary, a cell shows its best setting."
    )
    # Its tick labels are the user's, and may be of any length.
    yield picture([axes], caption, fit=True)
