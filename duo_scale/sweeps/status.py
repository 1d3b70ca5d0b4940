"""The figure by which each of a sweep's trials is ranked, and whether what is stored of a trial still holds.

Scores and failures are filed under a trial's name. A name proves nothing, as a run can be deleted and trained
anew, and a judge's folder can get other weights.
"""

import numpy as np

from duo_scale.recipes.components import is_meaningful
from duo_scale.registry.catalog import Registry, judge_sha256
from duo_scale.registry.results import QualityResult
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.sweeps import SweepFolder, SweepRecord, Trial, TrialScore, scoring_key
from duo_scale.storage.records import digest


def score_inputs(trial: Trial, run: Run) -> str:
    """Returns a hash of what decides a score, besides its key and its judge."""
    finished = run.finished
    held_out = run.record.validation_data
    weights = finished.weights_sha256 if finished else None
    fingerprint = held_out.fingerprint if held_out else None
    return digest([weights, fingerprint, trial.recipe.resources.precision])


def has_diverged(trial: Trial, folder: SweepFolder, registry: Registry) -> bool:
    """Says whether training the trial again would only repeat the step that diverged."""
    failure = folder.failure(trial.run)
    if failure is None or not failure.is_final:
        return False
    runs = list(filter(None, map(registry.find, trial.runs)))
    # If it has finished, then it was its judge or its metric that was not finite.
    if not runs or runs[-1].finished or not runs[-1].launches:
        return False
    return trial.recipe.resources.precision in ("auto", runs[-1].launches[-1].precision)


def scores_of(folder: SweepFolder, registry: Registry) -> dict[str, float | None]:
    """Maps each trial that has finished and been measured to its score, or to None if it can have none."""
    record = folder.record()
    finished = [
        (trial, run) for trial in folder.trials() if (run := registry.find(trial.run)) and run.finished
    ]
    curves = {run.name: _validation_curve(run) for _, run in finished}
    if record.sweep.ranking.by == "bound":
        return {name: curve[max(curve)] if curve else None for name, curve in curves.items()}
    scores = _current_scores(folder, record, finished, registry)
    if record.sweep.ranking.needs_samples:
        return scores
    return _bounds_at_equal_compute(curves, {name: flops for name, flops in scores.items() if flops})


def _validation_curve(run: Run) -> dict[float, float]:
    """Maps each step at which the run was validated to its bound."""
    return {row["step"]: row[VALIDATION_METRIC] for row in run.history if VALIDATION_METRIC in row}


def _current_scores(
    folder: SweepFolder, record: SweepRecord, finished: list[tuple[Trial, Run]], registry: Registry
) -> dict[str, float | None]:
    """Returns the stored scores whose inputs are unchanged, or none if their judges differ."""
    # The scores of a judge that has since been deleted still stand, if it gave them all.
    judge = judge_sha256(record.judge, registry) if record.judge else None
    scores: dict[str, float | None] = {}
    judges: list[set[str | None]] = []
    for trial, run in finished:
        score = folder.score(str(scoring_key(record.recipe)), run.name)
        if score is None or (judge and score.judge_sha256 != judge):
            continue
        if score.inputs in (None, score_inputs(trial, run)) and _has_enough_samples(record, run):
            scores[run.name] = score.value
            judges.append(_possible_judges(score, record, run))
    return scores if judges and set.intersection(*judges) else {}


def _possible_judges(score: TrialScore, record: SweepRecord, run: Run) -> set[str | None]:
    """Returns the judges that may have given a score. Version 1 names one only in its results."""
    if score.inputs is None and record.sweep.ranking.by == "generative-perplexity":
        return {result.judge_sha256 for result in run.results(QualityResult)}
    return {score.judge_sha256}


def _has_enough_samples(record: SweepRecord, run: Run) -> bool:
    metric = record.sweep.ranking.metric
    return metric is None or is_meaningful(metric, record.recipe.evaluate.samples, run.record.validation_data)


def _bounds_at_equal_compute(
    curves: dict[str, dict[float, float]], step_flops: dict[str, float]
) -> dict[str, float | None]:
    """Reads each run's bound at the step where it has used the FLOPs of the cheapest whole run."""
    budget = min((flops * max(curves[name]) for name, flops in step_flops.items()), default=0)
    bounds: dict[str, float | None] = {}
    for name, flops in step_flops.items():
        step = round(budget / flops)
        curve = curves[name]
        # Before its first validation, nothing is known of a run.
        is_known = step >= min(curve)
        bounds[name] = float(np.interp(step, list(curve), list(curve.values()))) if is_known else None
    return bounds
