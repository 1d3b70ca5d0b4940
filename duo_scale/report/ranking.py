"""A sweep's settings in order of their bound or another score, and how far that order can be trusted."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace

from duo_scale.config.sweep import Rank
from duo_scale.config.trial import Label, Trial, describe, rungs_of
from duo_scale.registry.catalog import Registry
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.sweeps import SweepFolder, worker_hours
from duo_scale.tasks.standings import has_diverged, standings

_STATES = ("diverged", "finished", "not scored", "stopped early", "failed", "unfinished", "not run")
_BY_BOUND = Rank(by="bound")
_WHY_UNSCORED = {
    "generative-perplexity": ": give evaluate.frontier temperatures that reach the entropy of real text",
    "bound-at-equal-compute": ": they were first validated after the cheapest trial's whole compute",
}


@dataclass(frozen=True)
class TrialResult:
    run: str
    seed: int
    # One of _STATES.
    state: str
    # The last validation.
    step: int | None
    nll: float | None
    worker_hours: float
    message: str
    # What the sweep ranks by.
    score: float | None


@dataclass(frozen=True)
class Place:
    setting: str
    labels: dict[str, Label]
    state: str
    step: int | None
    # Means over `seeds`, which holds each one's score. The standard error is the score's.
    nll: float | None
    stderr: float | None
    seeds: dict[int, float]
    trials: list[TrialResult]
    score: float | None = None


@dataclass(frozen=True)
class Ranking:
    sweep: str
    places: list[Place]
    winner: str | None
    # The settings that the seeds cannot tell from the winner.
    tied: list[str]
    verdict: str
    ranked_by: str


def rank(folder: SweepFolder, registry: Registry) -> Ranking:
    record, everyone, scores = folder.record(), folder.trials(), standings(folder, registry)
    rungs, by_setting = record.rungs or rungs_of(record.sweep, record.trials), dict[str, list[Trial]]()
    for trial in everyone:
        by_setting.setdefault(trial.setting, []).append(trial)
    places, by = [], record.sweep.ranking
    for setting, trials in by_setting.items():
        is_cut = folder.cut_at(setting, rungs) is not None
        results = [_result(trial, is_cut, scores, folder, registry) for trial in trials]
        # A bound can be read at any step, so it also orders those that have not finished.
        places.append(
            place(
                trials[0], [replace(each, score=each.nll) for each in results] if by == _BY_BOUND else results
            )
        )
    runs = (registry.find(trial.run) for trial in everyone)
    held_out = {data.fingerprint for run in runs if run and (data := run.record.validation_data)}
    return order(folder.name, places, len(held_out) < 2, by)


def _result(
    trial: Trial, is_cut: bool, scores: dict[str, float | None], folder: SweepFolder, registry: Registry
) -> TrialResult:
    runs = list(filter(None, map(registry.find, trial.runs)))
    run = runs[-1] if runs else None
    score = scores.get(trial.run)
    failure = None if trial.run in scores else folder.failure(trial.run)
    if trial.run in scores:
        state = "not scored" if score is None else "finished"
    elif is_cut:
        state = "stopped early" if run else "not run"
    elif failure:
        state = "diverged" if has_diverged(trial, folder, registry) else "failed"
    else:
        state = "unfinished" if run else "not run"
    last = next((row for row in reversed(run.history if run else []) if VALIDATION_METRIC in row), None)
    step, nll = (int(last["step"]), last[VALIDATION_METRIC]) if last else (None, None)
    message = failure.message if failure and not is_cut else ""
    return TrialResult(
        trial.run, trial.recipe.seed, state, step, nll, sum(map(worker_hours, runs)), message, score
    )


def place(trial: Trial, results: list[TrialResult]) -> Place:
    """A diverged seed counts against a setting, whose other seeds would flatter it. A lost node does not."""
    states = {result.state for result in results}
    state = next(each for each in _STATES if each in states)
    step = max((result.step for result in results if result.step), default=None)
    seeds = {each.seed: each.score for each in results if each.score is not None and each.step == step}
    return _on_seeds(Place(trial.setting, trial.labels, state, step, None, None, seeds, results), seeds)


def _on_seeds(place: Place, wanted: Collection[int]) -> Place:
    seeds = {seed: score for seed, score in place.seeds.items() if seed in wanted}
    bounds = [each.nll for each in place.trials if each.seed in seeds and each.nll is not None]
    score, nll = (statistics.fmean(values) if values else None for values in (list(seeds.values()), bounds))
    stderr = statistics.stdev(seeds.values()) / math.sqrt(len(seeds)) if len(seeds) > 1 else None
    return replace(place, nll=nll, stderr=stderr, seeds=seeds, score=score)


def gaps_between(first: Place, second: Place) -> list[float]:
    """Seed by seed, as a seed gives every setting the same first weights, batches and noise."""
    return [second.seeds[seed] - score for seed, score in first.seeds.items() if seed in second.seeds]


def is_clearly_better(first: Place, second: Place, sign: int = 1) -> bool:
    """Runs a paired t-test."""
    # Commands that only start a sweep need neither scipy nor pandas.
    from duo_scale.report.stats import paired_margin

    gaps = gaps_between(first, second)
    return len(gaps) > 1 and sign * statistics.fmean(gaps) > paired_margin(gaps)


def order(sweep: str, places: list[Place], is_comparable: bool = True, by: Rank = _BY_BOUND) -> Ranking:
    def key(each: Place) -> tuple[bool, bool, int, float]:
        progress = 0 if each.state == "finished" else each.step or 0
        return each.state != "finished", each.state == "diverged", -progress, by.sign * (each.score or 0)

    if not is_comparable:
        verdict = (
            "The settings were scored on different tokens, so they are not ranked and there is no winner."
        )
        return Ranking(sweep, places, None, [], verdict, by.title)
    # Some seeds are harder than others, so means compare only over the same ones.
    seeds = [set(each.seeds) for each in places if each.state == "finished"]
    if shared := set.intersection(*seeds) if seeds else set():
        places = [_on_seeds(each, shared) if each.state == "finished" else each for each in places]
    places = sorted(places, key=key)
    finished = [each for each in places if each.state == "finished"]
    if not finished:
        verdict = "No setting has finished, so there is no winner."
        return Ranking(sweep, places, None, [], verdict + _unscored(places, by), by.title)
    leader, *others = finished
    tied = [each for each in others if not is_clearly_better(leader, each, by.sign)]
    name = f"({describe(leader.labels)})"
    best = f"The {by.best} {by.title} is that of {name}"
    if not others:
        verdict = f"Only {name} has finished."
    elif len(leader.seeds) < 2:
        verdict = f"{best}, but one seed cannot tell the leaders apart."
    elif tied:
        numbers = ", ".join(str(places.index(each) + 1) for each in tied)
        where = f"place{'s' * (len(tied) > 1)} {numbers}"
        verdict = f"{best}, but the seeds cannot tell it apart from {where}."
    else:
        verdict = f"{best}, clearly so against each other finished setting."
    verdict += _unscored(places, by)
    if waiting := sum(each.state in ("failed", "unfinished", "not run") for each in places):
        verdict += f" {waiting} of the {len(places)} settings did not finish."
    return Ranking(sweep, places, leader.setting, [each.setting for each in tied], verdict, by.title)


def _unscored(places: list[Place], by: Rank) -> str:
    count = sum(each.state == "not scored" for each in places)
    return f" {count} could not be scored{_WHY_UNSCORED.get(by.by, '')}." * bool(count)
