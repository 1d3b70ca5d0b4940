"""A sweep's folder in the root. Its trials are ordinary runs; this holds what was decided about them."""

from collections.abc import Iterator
from typing import ClassVar, Self

from duo_scale.config.environment import redact
from duo_scale.config.recipe import RUN_NAME, Recipe
from duo_scale.config.sweep import Sweep
from duo_scale.config.trial import Choices, Trial
from duo_scale.errors import DivergedError, DuoScaleError
from duo_scale.registry.run import Run
from duo_scale.storage.records import Record, digest
from duo_scale.storage.store import Store

_SWEEPS = "sweeps"
_RECORD = "sweep.json"
WINNER = "winner.yaml"


class SweepRecord(Record):
    """A sweep as it was last requested. It may gain or lose values and seeds under one name."""

    FORMAT: ClassVar[str] = "duo-scale/sweep"
    VERSION: ClassVar[int] = 3

    recipe: Recipe
    trials: list[Trial]
    # ASHA's. Version 1 lacks them, and they then follow from the trials.
    rungs: list[int] | None = None
    # RUN@STEP or the key of an outside model, if the ranking needs a judge. Earlier versions lack it.
    judge: str | None = None

    @property
    def sweep(self) -> Sweep:
        assert self.recipe.sweep is not None
        return self.recipe.sweep


def scoring_key(recipe: Recipe) -> str | None:
    """Stands for the settings that decide a trial's score. None if that is the bound in its history."""
    if recipe.sweep is None or (rank := recipe.sweep.ranking).by == "bound":
        return None
    used = {"sample_steps", "samples", "judge", "judge_steps", "frontier"} if rank.needs_samples else set()
    return digest([rank.model_dump(mode="json"), recipe.evaluate.model_dump(mode="json", include=used)])[:16]


class Point(Record):
    """A setting that a search has chosen."""

    FORMAT: ClassVar[str] = "duo-scale/sweep-point"

    choices: Choices
    trial: Trial


class TrialScore(Record):
    """What a finished trial is ranked by or, for the bound at equal compute, the FLOPs of one step."""

    FORMAT: ClassVar[str] = "duo-scale/trial-score"
    VERSION: ClassVar[int] = 2

    # None if its samples never reach the entropy of real text.
    value: float | None
    # A digest of the trial's weights, held-out rows and precision. Version 1 lacks this and the judge.
    inputs: str | None = None
    judge_sha256: str | None = None


class Verdict(Record):
    """ASHA's decision on a setting at a rung. The first of its seeds to arrive decides for all of them."""

    FORMAT: ClassVar[str] = "duo-scale/verdict"

    run: str
    nll: float
    goes_on: bool


class TrialFailure(Record):
    FORMAT: ClassVar[str] = "duo-scale/trial-failure"

    launch: str
    message: str
    # Running it again would only repeat the step that diverged.
    is_final: bool


class SweepFolder:
    def __init__(self, root: Store, name: str) -> None:
        self.name, self.store = name, root.child(f"{_SWEEPS}/{name}")

    @classmethod
    def all(cls, root: Store) -> list[Self]:
        folders = (cls(root, name) for name in root.list(_SWEEPS) if RUN_NAME.fullmatch(name))
        return [folder for folder in folders if folder.store.exists(_RECORD)]

    def define(self, record: SweepRecord) -> None:
        if not self.store.exists(_RECORD) or self.store.read(_RECORD) != record.encode():
            self.store.write(_RECORD, record.encode())

    def record(self) -> SweepRecord:
        return SweepRecord.read(self.store, _RECORD)

    def find_record(self) -> SweepRecord | None:
        return SweepRecord.find(self.store, _RECORD)

    def trials(self) -> list[Trial]:
        """Without those that a search has yet to choose."""
        record = self.find_record()
        points = self.points() if record and record.sweep.search == "optuna" else {}
        return [
            points[each.setting].trial.with_seed(each.recipe.seed) if each.is_open else each
            for each in (record.trials if record else [])
            if not each.is_open or each.setting in points
        ]

    def points(self) -> dict[str, Point]:
        folder = self.store.child("points")
        return {name.removesuffix(".json"): Point.read(folder, name) for name in folder.list("")}

    def choose(self, point: Point) -> None:
        """The first to choose a setting decides it."""
        self.store.create(f"points/{point.trial.setting}.json", point.encode())

    def forget_point(self, setting: str) -> None:
        self.store.delete(f"points/{setting}.json")

    def score(self, key: str, run: str) -> TrialScore | None:
        return TrialScore.find(self.store, f"scores/{key}/{run}.json")

    def note_score(self, key: str, run: str, score: TrialScore) -> None:
        self.store.write(f"scores/{key}/{run}.json", score.encode())

    def verdict(self, setting: str, rung: int) -> Verdict | None:
        return Verdict.find(self.store, f"verdicts/{rung}/{setting}.json")

    def verdicts(self, rung: int) -> dict[str, Verdict]:
        """Maps each setting that has reached the rung to its verdict."""
        folder = self.store.child(f"verdicts/{rung}")
        return {name.removesuffix(".json"): Verdict.read(folder, name) for name in folder.list("")}

    def pass_verdict(self, setting: str, rung: int, verdict: Verdict) -> None:
        self.store.create(f"verdicts/{rung}/{setting}.json", verdict.encode())

    def replace_verdict(self, setting: str, rung: int, verdict: Verdict) -> None:
        self.store.write(f"verdicts/{rung}/{setting}.json", verdict.encode())

    def forget_verdict(self, setting: str, rung: int) -> None:
        self.store.delete(f"verdicts/{rung}/{setting}.json")

    def cut_at(self, setting: str, rungs: list[int]) -> int | None:
        return next(
            (rung for rung in rungs if (found := self.verdict(setting, rung)) and not found.goes_on), None
        )

    def failure(self, run: str) -> TrialFailure | None:
        return TrialFailure.find(self.store, f"failures/{run}.json")

    def forget_failure(self, run: str) -> None:
        self.store.delete(f"failures/{run}.json")

    def note_failure(self, run: str, launch: str, error: DuoScaleError) -> None:
        failure = TrialFailure(
            launch=launch, message=redact(str(error)), is_final=isinstance(error, DivergedError)
        )
        self.store.write(f"failures/{run}.json", failure.encode())


def worker_hours(run: Run) -> float:
    """Adds up the worker hours of the steps that were kept, from their logged speed."""
    return sum(steps * seconds for steps, seconds in paces(run)) / 3600


def paces(run: Run) -> Iterator[tuple[float, float]]:
    """For each logged stretch of training: its steps, and the worker seconds that one of them took."""
    recipe, workers, step = run.record.recipe, 0, run.record.first_step
    tokens = (
        recipe.distill if run.record.round and recipe.distill else recipe.train
    ).batch * recipe.data.length
    for entry in run.journal.entries.values():
        if entry.event.kind == "launched":
            workers = entry.event.workers
        elif entry.event.kind == "checkpoint":
            for row in entry.event.history:
                yield max(0, row["step"] - step), workers * tokens / row["tokens_per_second"]
                step = int(row["step"])
