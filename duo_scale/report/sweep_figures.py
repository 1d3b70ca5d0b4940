"""A sweep's figures."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

from duo_scale.diffusion.schedule import temperature
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.sweeps import Trial, format_label, format_labels
from duo_scale.report import drawing
from duo_scale.report.drawing import COLOURS, DASHES, Picture, new_panels, picture, safe_label
from duo_scale.report.formatting import format_fixed
from duo_scale.report.runs import SAMPLE_ENTROPY, SAMPLE_NLL
from duo_scale.report.sweeps import ReportedSweep
from duo_scale.sweeps.ranking import typical_margin

_MOST_CURVES = 12
_MOST_CELLS_A_SIDE = 12
_CAPTIONS = {
    VALIDATION_METRIC: "The bound as training goes. In all these curves a line is the mean over seeds, "
    "in a band that spans them. Settings beyond the best 12 are grey. Shading marks a common curriculum.",
    "loss": "The training loss is biased by τ and scaled by the window, so it does not rank the settings.",
    "loss_variance": "Variance of a batch's loss. A narrow window lowers it in part by shrinking the loss.",
    "grad_variance": "Variance of a batch's gradient at fixed weights, summed over the weights.",
}
_ROUND_CAPTIONS = {
    SAMPLE_NLL: "The teacher's bound on the samples of each validation. A band spans the seeds.",
    SAMPLE_ENTROPY: "Their entropy. Dull samples score well, so read the two together.",
    VALIDATION_METRIC: "The students' bound, which distillation need not lower. A band spans the seeds.",
    "loss": "The students' loss. Its scale depends on the distiller's settings, so it does not rank them.",
}
# The colour scale spans at least so many times the least difference that the seeds could show.
_SCALE_IN_MARGINS = 4


def sweep_figures(sweep: ReportedSweep) -> list[Picture]:
    """Draws a sweep's ranking if it has a winner, and the schedules and curves of its best settings."""
    best = [sweep.trials[setting] for setting in sweep.histories][:_MOST_CURVES]
    trials = sorted(best, key=lambda trial: (_tau(trial), format_labels(trial.labels)))
    rankings = [*_heat_map(sweep), *_search_progress(sweep)] if sweep.ranking.winner else []
    return [*rankings, *_schedules(trials), *_curves(sweep, trials)]


def _search_progress(sweep: ReportedSweep) -> Iterator[Picture]:
    """Draws the scores in the order in which a search tried them. A grid has no such order."""
    scores = {place.setting: place.score for place in sweep.ranking.places if place.is_finished}
    if sweep.sweep.search == "grid" or len(scores) < 2:
        return
    (axes,) = new_panels(("setting, in the order tried", sweep.score_heading))
    in_order = [scores.get(setting) for setting in sweep.trials]
    tried = pd.Series(in_order, index=range(1, len(in_order) + 1), dtype=float).dropna()
    best = tried.cummin() if sweep.sweep.ranking.sign > 0 else tried.cummax()
    axes.plot(tried, "o", color=COLOURS[0], label="a finished setting")
    axes.step(best.index, best, where="post", color=COLOURS[1], label="the best so far")
    yield picture([axes], "How the search went.")


def _schedules(trials: list[Trial]) -> Iterator[Picture]:
    """Draws τ against the step, if any of the trials has a curriculum with τ above 0."""
    if not any(trial.curriculum_steps and _tau(trial) for trial in trials):
        return
    (axes,) = new_panels(("step", "τ"))
    for trial, style in zip(trials, _line_styles(trials), strict=True):
        curriculum = trial.recipe.curriculum
        end = trial.recipe.train.steps
        switch = min(trial.curriculum_steps, end)
        steps = np.linspace(0, max(0, switch - 1), 60).astype(int).tolist()
        if switch < end:
            steps += [switch, end]
        taus = [temperature(curriculum, step) if curriculum else 0 for step in steps]
        axes.plot(steps, taus, label=safe_label(format_labels(trial.labels)), **style)
    yield picture([axes], "τ against the step. Settings with the same schedule lie on one another.")


def _tau(trial: Trial) -> float:
    return trial.recipe.curriculum.tau if trial.recipe.curriculum else 0


def _line_styles(trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """Gives each τ a colour, where τ varies, and each other setting of that τ a dash."""
    taus = sorted({_tau(trial) for trial in trials})
    uses: Counter[int] = Counter()
    for number, trial in enumerate(trials):
        colour = (taus.index(_tau(trial)) if len(taus) > 1 else number) % len(COLOURS)
        yield {"color": COLOURS[colour], "linestyle": DASHES[uses[colour] % len(DASHES)]}
        uses[colour] += 1


def _curves(sweep: ReportedSweep, trials: list[Trial]) -> Iterator[Picture]:
    """Draws each logged metric against the step: these trials' settings in colour, and the rest in grey."""
    captions = dict(_ROUND_CAPTIONS if sweep.sweep.distils else _CAPTIONS)
    if any(history[SAMPLE_NLL].count() for history in sweep.history_by_run.values()):
        del captions[VALIDATION_METRIC]
    curriculum_ends = {trial.curriculum_steps for trial in trials if trial.curriculum_steps}
    for metric, caption in captions.items():
        # Each setting has a table with a column for each seed.
        curves = {
            setting: pd.concat([history[metric].dropna() for history in seeds], axis="columns").sort_index()
            for setting, seeds in sweep.histories.items()
        }
        if not any((curve.abs() > 0).any(axis=None) for curve in curves.values()):
            continue
        (axes,) = new_panels(("step", drawing.AXIS_LABELS[metric]))
        for trial, style in zip(trials, _line_styles(trials), strict=True):
            drawing.plot_seeds(axes, curves.pop(trial.setting), format_labels(trial.labels), **style)
        for curve in curves.values():
            drawing.plot_history(axes, curve.mean(axis="columns").rename(metric), color="#d0d4d9", zorder=1)
        if len(curriculum_ends) == 1:
            end = min(*curriculum_ends, axes.get_xlim()[1])
            axes.axvspan(0, end, color=drawing.CURRICULUM_COLOUR, zorder=0)
        if metric.endswith("variance"):
            drawing.log_axis(axes)
        yield picture([axes], caption)


def colour_limits(sweep: ReportedSweep, low: float, high: float) -> tuple[float, float]:
    """Widens the heat map's colour scale, so that differences within the seeds' noise look faint."""
    margin = typical_margin(sweep.ranking)
    if margin is None:
        # One seed shows no noise, and seeds commonly differ by a per cent or so.
        margin = 0.02 * abs(low)
    spare = max(0, _SCALE_IN_MARGINS * margin - (high - low)) / 2
    return low - spare, high + spare


def _heat_map(sweep: ReportedSweep) -> Iterator[Picture]:
    """Maps τ against the window where both vary, and otherwise the first two keys."""
    keys = sorted(sweep.axes, key=lambda key: (key != "tau", key != "window"))[:2]
    sides = [sweep.axes[key] for key in keys]
    places = sweep.ranking.places
    is_grid = len(sides) == 2 and all(1 < len(side) <= _MOST_CELLS_A_SIDE for side in sides)
    if not is_grid or sweep.sweep.search != "grid" or not places[0].is_finished:
        return
    cells = {}
    # The worst come first, so that a cell is left with the best of its settings.
    for place in reversed(places):
        row, column = (sweep.axes[key].index(place.labels[key]) for key in keys)
        cells[row, column] = place
    values = np.full([len(side) for side in sides], np.nan)
    for (row, column), place in cells.items():
        if place.is_finished:
            values[row, column] = place.score
    (axes,) = new_panels((keys[1], "τ" if keys[0] == "tau" else keys[0]))
    colour_map = matplotlib.colormaps["Blues_r" if sweep.sweep.ranking.sign > 0 else "Blues"]
    low, high = colour_limits(sweep, np.nanmin(values), np.nanmax(values))
    image = axes.imshow(
        values, cmap=colour_map.with_extremes(bad="#f0f0f0"), aspect="auto", vmin=low, vmax=high
    )
    backgrounds = image.to_rgba(values)
    for (row, column), place in cells.items():
        score = format_fixed(place.score, place.stderr).replace(" ±", "\n±")
        text = score if place.is_finished else place.state
        is_dark = sum(backgrounds[row, column, :3]) < 1.45
        axes.text(
            column, row, text, ha="center", va="center", fontsize=8, color="white" if is_dark else "black"
        )
    for axis, side in zip((axes.yaxis, axes.xaxis), sides, strict=True):
        axis.set_ticks(range(len(side)), [safe_label(format_label(label)) for label in side])
    axes.grid(False)
    axes.figure.colorbar(image, label=safe_label(sweep.score_heading))
    caption = (
        f"The final {sweep.ranking.ranked_by}; darker is better, and differences within the seeds' noise "
        "are faint. Where more keys vary, a cell shows its best setting."
    )
    # Its tick labels are the user's, and may be of any length.
    yield picture([axes], caption, fit=True)
