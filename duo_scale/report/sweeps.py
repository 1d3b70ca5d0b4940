"""A sweep as the report shows it: the table of its ranking, and the histories that its figures draw."""

import pandas as pd

from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import Label, SweepFolder, Trial, format_label, format_labels
from duo_scale.report.formatting import format_count, format_fixed, runs_spans
from duo_scale.report.runs import history_of
from duo_scale.report.table import Cell, Span, Table, TableRow
from duo_scale.sweeps.ranking import Place, rank

_RANKED_ON = {
    "bound": "the validation bound at τ = 0 with no window, on the same held-out rows and noise",
    "bound-at-equal-compute": "the validation bound after the FLOPs of the cheapest whole trial",
    "generative-perplexity": "the generative perplexity of their samples at the entropy of real text",
    "metric": "a metric of their samples",
}


class ReportedSweep:
    """A sweep, with its ranking and what its trials logged."""

    def __init__(self, folder: SweepFolder, registry: Registry) -> None:
        self.name = folder.name
        self.ranking = rank(folder, registry)
        self.sweep = folder.record().sweep
        trials = folder.trials()
        # One trial stands for each setting.
        self.trials = {trial.setting: trial for trial in trials}
        self.axes = _values_by_key([trial.labels for trial in self.trials.values()])
        self.history_by_run = _read_histories(trials, registry)
        # Each seed's history, through all its rounds, for each setting that has started. The best is first.
        self.histories: dict[str, list[pd.DataFrame]] = {}
        for place in self.ranking.places:
            for trial in (trial for trial in trials if trial.setting == place.setting):
                rounds = [self.history_by_run[name] for name in trial.runs if name in self.history_by_run]
                if rounds:
                    self.histories.setdefault(place.setting, []).append(pd.concat(rounds))

    @property
    def score_heading(self) -> str:
        by = self.sweep.ranking
        heading = by.title[0].upper() + by.title[1:]
        return heading if by.needs_samples else f"{heading} (nats a token)"

    @property
    def table(self) -> Table:
        hours = sum(trial.worker_hours for place in self.ranking.places for trial in place.trials)
        return Table(
            ["", *self.axes, self.score_heading, "Each seed", "Step", "State"],
            [self._row(number, place) for number, place in enumerate(self.ranking.places, 1)],
            f"Sweep {self.name}",
            introduction=self.ranking.verdict,
            note=f"Settings are ranked on {_RANKED_ON[self.sweep.ranking.by]}. ± is one standard error "
            "across seeds. Leaders are told apart by a paired t-test at 5%. "
            f"The trials took {hours:.2f} worker hours of training.",
            style="ranking",
        )

    def _row(self, number: int, place: Place) -> TableRow:
        if place.setting == self.ranking.winner:
            state = Span("best", "strong")
        elif place.setting in self.ranking.tied:
            state = Span("not told apart from the best")
        else:
            state = Span(place.state)
        data = {
            "table": f"Sweep {self.name}",
            "model": format_labels(place.labels),
            "metric": self.ranking.ranked_by,
            "runs": " ".join(trial.run for trial in place.trials if trial.seed in place.seeds),
            "status": place.state,
            "ours": place.score,
            "stderr": place.stderr,
            "seeds": len(place.seeds),
        }
        by_seed = ", ".join(map(format_fixed, place.seeds.values()))
        return TableRow(
            str(number),
            *map(format_label, place.labels.values()),
            Cell([Span(format_fixed(place.score, place.stderr))], data=data),
            Cell([Span(by_seed), *runs_spans(trial.run for trial in place.trials if trial.step)]),
            format_count(place.step),
            state,
        )


def _values_by_key(settings: list[dict[str, Label]]) -> dict[str, list[Label]]:
    """Returns the values that each swept key takes, in the recipe's order."""
    if not settings:
        return {}
    return {key: list(dict.fromkeys(labels[key] for labels in settings)) for key in settings[0]}


def _read_histories(trials: list[Trial], registry: Registry) -> dict[str, pd.DataFrame]:
    """Returns the history of each of the trials' runs that has logged something, by the run's name."""
    histories = {}
    for name in dict.fromkeys(name for trial in trials for name in trial.runs):
        if run := registry.find(name):
            history = history_of(run)
            if not history.empty:
                histories[run.name] = history
    return histories
