"""A sweep's folder in the root. Its trials are ordinary runs; this lists them, and what was decided."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar, Self

from duo_scale.config.base import Settings
from duo_scale.config.choice import omit_if_default
from duo_scale.config.environment import redact
from duo_scale.config.recipe import RUN_NAME, Recipe
from duo_scale.config.sweep import Sweep
from duo_scale.errors import DamagedError, DivergedError, DuoScaleError, UnknownFormatError
from duo_scale.registry.run import Run
from duo_scale.storage.records import Record, digest
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

_SWEEPS = "sweeps"
_RECORD = "sweep.json"
WINNER = "winner.yaml"

# What tables and run names call one value of a swept key.
Label = str | float
# What a search chose for each key of the space: a number in a range, or the label of a listed value.
Choices = dict[str, Label]
# The label of a key in a setting where it has no effect.
UNUSED = "n/a"


class Trial(Settings):
    """One setting of a sweep with one seed."""

    # The name of the setting, which all its seeds share.
    setting: str
    labels: dict[str, Label]
    recipe: Recipe
    # In a sweep of distillation, these are the teacher's RUN@STEP and the name that the rounds are given.
    teacher: str | None = omit_if_default(None)
    distiller: str | None = omit_if_default(None)
    # Whether the search has yet to choose it. Until then a random draw stands in, for checks and prices.
    is_open: bool = omit_if_default(False)

    @property
    def runs(self) -> list[str]:
        """The names of its runs. A trial that distils has one for each round."""
        if self.teacher and (distill := self.recipe.distill):
            return [f"{self.recipe.name}-{self.distiller}{number + 1}" for number in range(distill.rounds)]
        return [self.recipe.name]

    @property
    def run(self) -> str:
        """The name of its last run, by which the trial is known."""
        return self.runs[-1]

    def with_seed(self, seed: int) -> "Trial":
        name = f"{self.recipe.name.rpartition('.seed')[0]}.seed{seed}"
        return self.model_copy(update={"recipe": self.recipe.model_copy(update={"name": name, "seed": seed})})

    @property
    def curriculum_steps(self) -> int:
        curriculum = None if self.teacher else self.recipe.curriculum
        return curriculum.steps if curriculum else 0


def format_label(label: Label) -> str:
    return label if isinstance(label, str) else f"{label:.12g}"


def format_labels(labels: dict[str, Label]) -> str:
    return ", ".join(f"{name} {format_label(label)}" for name, label in labels.items() if label != UNUSED)


class SweepRecord(Record):
    """A sweep as it was last requested. It may gain or lose values and seeds under one name."""

    FORMAT: ClassVar[str] = "duo-scale/sweep"
    VERSION: ClassVar[int] = 3

    recipe: Recipe
    trials: list[Trial]
    # These are ASHA's rungs. Format version 1 lacks them, and they then follow from the trials.
    rungs: list[int] | None = None
    # The ranking's judge, if any: RUN@STEP or a Hugging Face model's key. Format versions 1 and 2 lack it.
    judge: str | None = None

    @property
    def sweep(self) -> Sweep:
        assert self.recipe.sweep is not None
        return self.recipe.sweep


def scoring_key(recipe: Recipe) -> str | None:
    """Returns a hash of the settings that decide a trial's score, or None if its last bound is the score."""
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

    # This is None if the trial's samples never reach the entropy of real text.
    value: float | None
    # A digest of the trial's weights, held-out rows and precision. Format version 1 lacks this and the judge.
    inputs: str | None = None
    judge_sha256: str | None = None


class Verdict(Record):
    """ASHA's decision on a setting at a rung. The first of its seeds to arrive decides for all of them."""

    FORMAT: ClassVar[str] = "duo-scale/verdict"

    run: str
    nll: float
    goes_on: bool


class TrialFailure(Record):
    """The error that ended a trial's latest attempt."""

    FORMAT: ClassVar[str] = "duo-scale/trial-failure"

    launch: str
    message: str
    # Whether running it again would only repeat the step that diverged.
    is_final: bool


class SweepFolder:
    """Reads and writes the records of one sweep."""

    def __init__(self, root: Store, name: str) -> None:
        self.name = name
        self.store = root.child(f"{_SWEEPS}/{name}")

    @classmethod
    def all(cls, root: Store) -> list[Self]:
        folders = (cls(root, name) for name in root.list(_SWEEPS) if RUN_NAME.fullmatch(name))
        return [folder for folder in folders if folder.store.exists(_RECORD)]

    @classmethod
    def readable(cls, root: Store) -> Iterator[tuple[Self, SweepRecord]]:
        """Yields each sweep with its record, or else warns that this cannot be read."""
        for folder in cls.all(root):
            try:
                yield folder, folder.record()
            except (DamagedError, UnknownFormatError) as error:
                log.warning("%s; going on without that sweep.", error)

    def define(self, record: SweepRecord) -> None:
        """Stores the sweep's record, unless it is unchanged."""
        if not self.store.exists(_RECORD) or self.store.read(_RECORD) != record.encode():
            self.store.write(_RECORD, record.encode())

    def record(self) -> SweepRecord:
        return SweepRecord.read(self.store, _RECORD)

    def find_record(self) -> SweepRecord | None:
        return SweepRecord.find(self.store, _RECORD)

    def trials(self) -> list[Trial]:
        """Lists the sweep's trials, without those that a search has yet to choose."""
        record = self.find_record()
        if record is None:
            return []
        points = self.points() if record.sweep.search == "optuna" else {}
        trials = []
        for trial in record.trials:
            if not trial.is_open:
                trials.append(trial)
            elif trial.setting in points:
                trials.append(points[trial.setting].trial.with_seed(trial.recipe.seed))
        return trials

    def points(self) -> dict[str, Point]:
        folder = self.store.child("points")
        return {name.removesuffix(".json"): Point.read(folder, name) for name in folder.list("")}

    def add_point(self, point: Point) -> None:
        """Stores a point, unless another worker has chosen its setting first."""
        self.store.create(f"points/{point.trial.setting}.json", point.encode())

    def forget_point(self, setting: str) -> None:
        self.store.delete(f"points/{setting}.json")

    def score(self, key: str, run: str) -> TrialScore | None:
        return TrialScore.find(self.store, f"scores/{key}/{run}.json")

    def save_score(self, key: str, run: str, score: TrialScore) -> None:
        self.store.write(f"scores/{key}/{run}.json", score.encode())

    def verdict(self, setting: str, rung: int) -> Verdict | None:
        return Verdict.find(self.store, f"verdicts/{rung}/{setting}.json")

    def verdicts(self, rung: int) -> dict[str, Verdict]:
        """Maps each setting that has reached the rung to its verdict."""
        folder = self.store.child(f"verdicts/{rung}")
        return {name.removesuffix(".json"): Verdict.read(folder, name) for name in folder.list("")}

    def add_verdict(self, setting: str, rung: int, verdict: Verdict) -> None:
        self.store.create(f"verdicts/{rung}/{setting}.json", verdict.encode())

    def replace_verdict(self, setting: str, rung: int, verdict: Verdict) -> None:
        self.store.write(f"verdicts/{rung}/{setting}.json", verdict.encode())

    def forget_verdict(self, setting: str, rung: int) -> None:
        self.store.delete(f"verdicts/{rung}/{setting}.json")

    def is_stopped_early(self, setting: str, rungs: Sequence[int]) -> bool:
        """Says whether ASHA has stopped the setting at one of these rungs."""
        verdicts = (self.verdict(setting, rung) for rung in rungs)
        return any(verdict and not verdict.goes_on for verdict in verdicts)

    def failure(self, run: str) -> TrialFailure | None:
        return TrialFailure.find(self.store, f"failures/{run}.json")

    def forget_failure(self, run: str) -> None:
        self.store.delete(f"failures/{run}.json")

    def forget_trials(self, runs: Collection[str]) -> None:
        """Removes the scores and failures of these trials. Their verdicts are revised by the next launch."""
        for folder in ["failures", *(f"scores/{key}" for key in self.store.list("scores"))]:
            for file in self.store.list(folder):
                if file.removesuffix(".json") in runs:
                    self.store.delete(f"{folder}/{file}")

    def delete_all_but_winner(self) -> None:
        """Removes the sweep. Its record goes last, so that a removal that is cut short is done again."""
        for name in self.store.list(""):
            if name not in (_RECORD, WINNER):
                self.store.delete(name)
        self.store.delete(_RECORD)

    def note_failure(self, run: str, launch: str, error: DuoScaleError) -> None:
        failure = TrialFailure(
            launch=launch, message=redact(str(error)), is_final=isinstance(error, DivergedError)
        )
        self.store.write(f"failures/{run}.json", failure.encode())


def worker_hours(run: Run) -> float:
    """Adds up the worker hours of the steps that were kept, from their logged speed."""
    return sum(steps * seconds for steps, seconds in step_times(run)) / 3600


def step_times(run: Run) -> Iterator[tuple[float, float]]:
    """Yields the steps of each logged stretch of training, and the worker seconds that one of them took."""
    recipe = run.record.recipe
    stage = recipe.distill if run.record.round and recipe.distill else recipe.train
    tokens = stage.batch * recipe.data.length
    workers = 0
    step = run.record.first_step
    for entry in run.journal.entries.values():
        if entry.event.kind == "launched":
            workers = entry.event.workers
        elif entry.event.kind == "checkpoint":
            for row in entry.event.history:
                yield max(0, row["step"] - step), workers * tokens / row["tokens_per_second"]
                step = int(row["step"])
