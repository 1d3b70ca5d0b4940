"""Ranks a sweep's settings by their bound or another score, and says how far that order can be trusted."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from duo_scale.config.sweep import Rank
from duo_scale.evaluation.contrast import paired_margin
from duo_scale.registry.catalog import Registry
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.sweeps import Label, SweepFolder, Trial, format_labels, worker_hours
from duo_scale.sweeps.early_stopping import rungs_of
from duo_scale.sweeps.status import has_diverged, scores_of

# A setting takes the first of these states that any of its trials is in.
_STATES = ("diverged", "finished", "not scored", "stopped early", "failed", "unfinished", "not run")
_BY_BOUND = Rank(by="bound")
_WHY_UNSCORED = {
    "generative-perplexity": ": give evaluate.frontier temperatures that reach the entropy of real text",
    "bound-at-equal-compute": ": they were first validated after the cheapest trial's whole compute",
}


@dataclass(frozen=True)
class TrialResult:
    """How one seed of one setting has fared."""

    run: str
    seed: int
    # One of _STATES.
    state: str
    # The step and the bound of the last validation.
    step: int | None
    nll: float | None
    worker_hours: float
    # Why the trial failed, if it did.
    message: str
    # What the sweep ranks by.
    score: float | None


@dataclass(frozen=True)
class Place:
    """One setting's entry in a ranking, which sums up its trials."""

    setting: str
    labels: dict[str, Label]
    state: str
    step: int | None
    # `nll` and `score` are means over `seeds`. The standard error is that of the score.
    nll: float | None
    stderr: float | None
    # The score of each seed.
    seeds: dict[int, float]
    trials: list[TrialResult]
    score: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.state == "finished"


@dataclass(frozen=True)
class Ranking:
    """A sweep's settings, the best first. The fields are the keys of `duo-scale sweep --json`."""

    sweep: str
    places: list[Place]
    winner: str | None
    # The settings that the seeds cannot tell from the winner.
    tied: list[str]
    verdict: str
    ranked_by: str


def rank(folder: SweepFolder, registry: Registry) -> Ranking:
    """Reads a sweep's trials from the root, and ranks its settings."""
    record = folder.record()
    trials = folder.trials()
    scores = scores_of(folder, registry)
    rungs = record.rungs or rungs_of(record.sweep, record.trials)
    by = record.sweep.ranking

    trials_by_setting: dict[str, list[Trial]] = {}
    for trial in trials:
        trials_by_setting.setdefault(trial.setting, []).append(trial)
    places = []
    for setting, own_trials in trials_by_setting.items():
        is_stopped = folder.is_stopped_early(setting, rungs)
        results = [_trial_result(trial, is_stopped, scores, folder, registry) for trial in own_trials]
        if by == _BY_BOUND:
            # A bound can be read at any step, so it also orders the trials that have not finished.
            results = [replace(result, score=result.nll) for result in results]
        places.append(place(own_trials[0], results))
    return order(folder.name, places, _share_held_out_rows(trials, registry), by)


def _share_held_out_rows(trials: list[Trial], registry: Registry) -> bool:
    fingerprints = set()
    for trial in trials:
        run = registry.find(trial.run)
        if run and run.record.validation_data:
            fingerprints.add(run.record.validation_data.fingerprint)
    return len(fingerprints) <= 1


def _trial_result(
    trial: Trial, is_stopped: bool, scores: dict[str, float | None], folder: SweepFolder, registry: Registry
) -> TrialResult:
    # A trial that distils has a run for each round.
    runs = [run for run in map(registry.find, trial.runs) if run]
    score = scores.get(trial.run)
    message = ""
    if trial.run in scores:
        state = "not scored" if score is None else "finished"
    elif is_stopped:
        state = "stopped early" if runs else "not run"
    elif failure := folder.failure(trial.run):
        state = "diverged" if has_diverged(trial, folder, registry) else "failed"
        message = failure.message
    else:
        state = "unfinished" if runs else "not run"
    step, nll = _last_validation(runs[-1]) if runs else (None, None)
    hours = sum(map(worker_hours, runs))
    return TrialResult(trial.run, trial.recipe.seed, state, step, nll, hours, message, score)


def _last_validation(run: Run) -> tuple[int | None, float | None]:
    """Returns the step and the bound of a run's last validation."""
    for row in reversed(run.history):
        if VALIDATION_METRIC in row:
            return int(row["step"]), row[VALIDATION_METRIC]
    return None, None


def place(trial: Trial, results: list[TrialResult]) -> Place:
    """Sums up the trials of one setting.

    A diverged seed counts against the setting, whose other seeds would flatter it. A lost node does not.
    """
    state = min((result.state for result in results), key=_STATES.index)
    step = max((result.step for result in results if result.step), default=None)
    scores = {
        result.seed: result.score for result in results if result.score is not None and result.step == step
    }
    return _averaged(Place(trial.setting, trial.labels, state, step, None, None, scores, results), scores)


def _averaged(place: Place, seeds: Collection[int]) -> Place:
    """Returns the place with its means and its standard error taken over these seeds only."""
    scores = {seed: score for seed, score in place.seeds.items() if seed in seeds}
    bounds = [trial.nll for trial in place.trials if trial.seed in scores and trial.nll is not None]
    return replace(
        place,
        seeds=scores,
        score=statistics.fmean(scores.values()) if scores else None,
        stderr=statistics.stdev(scores.values()) / math.sqrt(len(scores)) if len(scores) > 1 else None,
        nll=statistics.fmean(bounds) if bounds else None,
    )


def _gaps_between(first: Place, second: Place) -> list[float]:
    """Subtracts scores seed by seed, as a seed gives every setting the same weights, batches and noise."""
    return [second.seeds[seed] - score for seed, score in first.seeds.items() if seed in second.seeds]


def is_clearly_better(first: Place, second: Place, sign: int = 1) -> bool:
    """Runs a paired t-test at 5%. The sign is 1 if a lower score is better, and -1 if a higher one is."""
    gaps = _gaps_between(first, second)
    return len(gaps) > 1 and sign * statistics.fmean(gaps) > paired_margin(gaps)


def typical_margin(ranking: Ranking) -> float | None:
    """Returns the median of the least gaps to the winner that the seeds could show, or None with one seed."""
    winner, *others = (place for place in ranking.places if place.is_finished)
    all_gaps = [_gaps_between(winner, other) for other in others]
    margins = [paired_margin(gaps) for gaps in all_gaps if len(gaps) > 1]
    return float(np.median(margins)) if margins else None


def order(sweep: str, places: list[Place], is_comparable: bool = True, by: Rank = _BY_BOUND) -> Ranking:
    """Sorts the finished settings by their score, then the rest by their progress, and the diverged last."""

    def sort_key(place: Place) -> tuple[bool, bool, int, float]:
        progress = 0 if place.is_finished else (place.step or 0)
        return not place.is_finished, place.state == "diverged", -progress, by.sign * (place.score or 0)

    if not is_comparable:
        verdict = (
            "The settings were scored on different tokens, so they are not ranked and there is no winner."
        )
        return Ranking(sweep, places, None, [], verdict, by.title)
    places = sorted(_on_shared_seeds(places), key=sort_key)
    finished = [place for place in places if place.is_finished]
    if not finished:
        verdict = "No setting has finished, so there is no winner." + _unscored_note(places, by)
        return Ranking(sweep, places, None, [], verdict, by.title)
    winner, *others = finished
    tied = [other for other in others if not is_clearly_better(winner, other, by.sign)]
    verdict = _verdict(places, tied, by) + _unscored_note(places, by) + _unfinished_note(places)
    return Ranking(sweep, places, winner.setting, [place.setting for place in tied], verdict, by.title)


def _on_shared_seeds(places: list[Place]) -> list[Place]:
    """Averages the finished settings over the seeds that they all have, as some seeds are harder."""
    seeds = [set(place.seeds) for place in places if place.is_finished]
    shared = set.intersection(*seeds) if seeds else set()
    if not shared:
        return places
    return [_averaged(place, shared) if place.is_finished else place for place in places]


def _verdict(places: list[Place], tied: list[Place], by: Rank) -> str:
    winner, *others = (place for place in places if place.is_finished)
    name = f"({format_labels(winner.labels)})"
    if not others:
        return f"Only {name} has finished."
    best = f"The {by.best} {by.title} is that of {name}"
    if len(winner.seeds) < 2:
        return f"{best}, but one seed cannot tell the leaders apart."
    if not tied:
        return f"{best}, clearly so against each other finished setting."
    noun = "places" if len(tied) > 1 else "place"
    numbers = ", ".join(str(places.index(place) + 1) for place in tied)
    return f"{best}, but the seeds cannot tell it apart from {noun} {numbers}."


def _unscored_note(places: list[Place], by: Rank) -> str:
    unscored = [place for place in places if place.state == "not scored"]
    return f" {len(unscored)} could not be scored{_WHY_UNSCORED.get(by.by, '')}." if unscored else ""


def _unfinished_note(places: list[Place]) -> str:
    unfinished = [place for place in places if place.state in ("failed", "unfinished", "not run")]
    return f" {len(unfinished)} of the {len(places)} settings did not finish." if unfinished else ""
