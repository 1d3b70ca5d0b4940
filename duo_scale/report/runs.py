"""The runs that a report covers, each model grouped with the rounds that were distilled from it."""

import string
from collections.abc import Collection

import pandas as pd

from duo_scale.config.choice import Choice, shortened
from duo_scale.errors import DamagedError, UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.links import BrokenLinkError, parent_of
from duo_scale.registry.results import RESULT_KINDS
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.summary import summarize_run
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.report.settings import (
    PAPERS_DISTILLERS,
    distillation_settings,
    distiller_title,
    is_one_of_several_rounds,
    training_settings,
)
from duo_scale.storage.records import digest

# A student's validation scores its samples, and gives their entropy.
SAMPLE_NLL = "sample_nll"
SAMPLE_ENTROPY = "sample_entropy"
_VALIDATED = [VALIDATION_METRIC, "validation_stderr", SAMPLE_NLL, SAMPLE_ENTROPY]
_LOGGED = ["step", "loss", "loss_variance", "grad_variance", *_VALIDATED]


def history_of(run: Run) -> pd.DataFrame:
    """Returns a row for each logged step, with NaN for what was not measured at it."""
    logged = pd.DataFrame(run.history, dtype=float)
    return logged.reindex(columns=list(dict.fromkeys([*_LOGGED, *logged.columns]))).set_index("step")


def mean_history(histories: list[pd.DataFrame]) -> pd.DataFrame:
    """Averages the histories of several seeds, step by step."""
    return pd.concat(histories).groupby("step").mean()


class ReportedRun:
    """A run, with what the report reads from it more than once."""

    def __init__(
        self, run: Run, base: "ReportedRun | None", parents: dict[str, Run], trials: Collection[str] = ()
    ) -> None:
        self.stored = run
        self.name = run.name
        self.record = run.record
        self.recipe = run.record.recipe
        self.kind = self.recipe.objective.kind
        self.method = run.record.method
        self.round = run.record.round or 0
        # The title of the distiller that trained it. A teacher's record names one too, which did not.
        self.distiller = distiller_title(run.record) if self.round else ""
        self.is_numbered = bool(self.round) and is_one_of_several_rounds(run.record)
        # Such a student is ranked in its sweep, and would crowd the figures on its teacher.
        self.is_trial = run.name in trials
        # The model that this round descends from. A model is its own base, as is a round that lost its own.
        self.base: ReportedRun = base or self
        # A base lists itself and then its rounds.
        self.family = [self]
        summary = summarize_run(run)
        self.step = summary["step"]
        self.state = summary["state"]
        self.updated = summary["updated"]
        self.validation_nll = summary["validation_nll"] if self.is_denoiser else None
        self.warnings = summary["warnings"]
        self.has_checkpoint = bool(summary["checkpoints"])
        self.history = history_of(run)
        self.finished = run.finished
        self.launches = run.launches
        self.settings = training_settings(self.base.stored, parents) | distillation_settings(run, parents)
        # Runs that differ only in their seeds are one variant.
        self.variant = digest([self.settings, self.round])
        self.seeds = (self.base.recipe.seed, self.recipe.seed)
        # Perplexities compare only with one tokenizer and one length of row.
        self.tokenization = f"{run.record.tokenizer.fingerprint} {self.recipe.data.length}"

    @property
    def is_denoiser(self) -> bool:
        """Tells whether its bound means anything. Only the paper's distillers are known to keep it so."""
        return not self.round or self.distiller in PAPERS_DISTILLERS.values()

    @property
    def curriculum_steps(self) -> int:
        curriculum = None if self.record.imported else self.recipe.curriculum
        return curriculum.steps if curriculum else 0

    @property
    def plugins(self) -> list[str]:
        """Names each part that came from a plug-in, such as `model conv from idea.py@0123456789ab`."""
        parts: dict[str, Choice] = {"objective": self.recipe.objective, "model": self.recipe.model}
        stage = self.recipe.distill if self.round else self.recipe.train
        if stage:
            parts |= {"optimizer": stage.optimizer, "schedule": stage.schedule}
        if self.round and (distill := self.recipe.distill) and distill.kind:
            parts["distiller"] = Choice(kind=distill.kind, plugin=distill.plugin)
        return [
            f"{part} {choice.kind} from {shortened(choice.plugin)}"
            for part, choice in parts.items()
            if choice.plugin
        ]


def read_models(registry: Registry, stored: list[Run], chosen: set[str] | None) -> list[ReportedRun]:
    """Returns the base of each family, newest first. A round that is `chosen` brings its whole family."""
    runs = {run.name: run for run in stored}
    parents, broken = _parents(registry, runs)
    rounds = _rounds_by_base(stored, parents)
    trials: set[str] = set()
    for folder in SweepFolder.all(registry.root):
        trials.update(name for trial in folder.trials() for name in trial.runs)
    # A trial that was asked for by name is shown as any other run is.
    trials -= chosen or set()

    def is_shown(name: str) -> bool:
        if chosen is not None:
            return name in chosen or any(run.name in chosen for run in rounds[name])
        if name not in trials or rounds[name]:
            return True
        # A trial is shown only with its sweep, until it is distilled or has a result.
        return any(runs[name].result_keys(kind) for kind in RESULT_KINDS)

    # Runs that were created at the same time stay in the order of their names.
    newest_first = sorted(sorted(rounds), key=lambda name: runs[name].record.created, reverse=True)
    models = []
    for name in filter(is_shown, newest_first):
        model = ReportedRun(runs[name], None, parents)
        model.family += [ReportedRun(run, model, parents, trials) for run in rounds[name]]
        if name in broken:
            model.warnings.append(broken[name])
        models.append(model)
    return models


def _rounds_by_base(runs: list[Run], parents: dict[str, Run]) -> dict[str, list[Run]]:
    """Maps the name of each base to the rounds that descend from it, each distillation's in order."""
    rounds: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.name.rstrip(string.digits), run.record.round or 0)):
        base = run
        while base.record.round and base.name in parents:
            base = parents[base.name]
        descendants = rounds.setdefault(base.name, [])
        if run is not base:
            descendants.append(run)
    return rounds


def _parents(registry: Registry, runs: dict[str, Run]) -> tuple[dict[str, Run], dict[str, str]]:
    """Returns, by the child's name, each parent that is intact, and a warning for each that is not."""
    parents = {}
    broken = {}
    for name, run in runs.items():
        try:
            if parent := parent_of(registry, run):
                parents[name] = runs[parent.run.name]
        except BrokenLinkError as error:
            broken[name] = str(error)
        except (UserError, DamagedError):
            broken[name] = f"The parent of {name} cannot be read; `duo-scale registry verify` says why"
    return parents, broken
