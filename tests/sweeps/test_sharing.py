"""A trial that shares steps is the run that it would have been alone."""

import pytest

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.weights import weights_sha256
from duo_scale.sweeps.shared_steps import followers_of
from duo_scale.sweeps.space import trials_of
from duo_scale.tasks.validation import Validation
from tests.sweeps.scenes import scalars, write_sweep
from tests.workbench import settings

LOCAL = "--on", "local"
CADENCE = settings(
    cadence="{validate_every: 3, checkpoint_every: 2, keep: 1, keep_every: 5, variance_batches: 0, "
    "sample_texts: 0}"
)
CONSTANT = settings(objective__curriculum="{schedule: constant, tau: 0.001, final_tau: 0}")
SPEEDS = {"tokens_per_second", "flop_utilisation", "data_wait_seconds"}

PLUGIN = """
import torch

from duo_scale import ext


@ext.register("by-length")
class ByLength(ext.Optimizer):
    def build(self, groups, train):
        weights = [weight for group in groups.values() for weight in group]
        return [torch.optim.AdamW(weights, train.lr / train.steps / getattr(train, "rounds", 1))]


@ext.register("watcher")
class Watcher(ext.Callback):
    pass
"""


@pytest.fixture
def overfitting(monkeypatch):
    """Makes the bound rise after step 3, as it does on a short text."""
    bound = Validation._bound

    def rising(self, network):
        figures = bound(self, network)
        figures[VALIDATION_METRIC] = figures[VALIDATION_METRIC] / 100 + self.state.step / 10
        return figures

    monkeypatch.setattr(Validation, "_bound", rising)


def all_about(bench, name):
    run = bench.registry.get(name)
    return {
        "history": [{key: row[key] for key in row.keys() - SPEEDS} for row in run.history],
        "checkpoints": [
            (each.step, each.milestone, weights_sha256(bench.weights(f"{name}@{each.step}", "model")))
            for each in run.checkpoints
        ],
        "best": run.best.step,
        "weights": run.finished.weights_sha256,
        "parent": run.record.parent,
        "curve": scalars(bench, name, "train/loss"),
    }


@pytest.mark.parametrize(
    ("key", "values", "more", "steps"),
    [
        ("objective.curriculum.steps", [4, 9, 7], CONSTANT, 12 + 9 + 6),
        ("train.steps", [9, 10, 12], (), 12 + 0 + 1),
        ("train.steps", [13, 14], settings(train__schedule="wsd"), 14 + 7),
    ],
)
def test_trials_that_begin_alike_share_those_steps_and_equal_their_lone_runs(
    bench, updates, overfitting, key, values, more, steps
):
    command = write_sweep(bench, {key: values}), *more, *CADENCE
    plan = bench.json("plan", *command)
    whole = sum(values) if key == "train.steps" else 36
    assert plan["saving"]["steps"] == whole - steps and plan["tokens"]["train"] == steps * 7 * 12
    bench.json("sweep", *command, *LOCAL)
    assert len(updates.taken) == steps and bench.json("registry", "verify")["damage"] == []
    assert sum(run.shared_steps for run in bench.registry.runs()) == whole - steps
    for value in values:
        bench.train(*more, *CADENCE, "--set", f"{key}={value}", "--name", value)
        alone = all_about(bench, str(value))
        assert alone["best"] == 3 and all_about(bench, f"search.steps_{value}.seed0") == alone


def test_a_trial_added_later_shares_only_if_all_that_it_would_keep_is_still_there(bench):
    # Step 6 is a milestone, but the leader has pruned step 3, the other of the follower's last two.
    cadence = *CADENCE, *settings(cadence="{keep_every: 6, keep: 2, checkpoint_every: 3}")
    bench.json("sweep", write_sweep(bench, {"train.steps": [12]}), *cadence, *LOCAL)
    bench.json("sweep", write_sweep(bench, {"train.steps": [6, 9, 12]}), *cadence, *LOCAL)
    assert [bench.registry.get(f"search.steps_{steps}.seed0").shared_steps for steps in (6, 9)] == [0, 9]
    assert [each.step for each in bench.registry.get("search.steps_6.seed0").checkpoints] == [3, 6]


@pytest.mark.parametrize(
    ("space", "change", "is_shared"),
    [
        ({"train.steps": [8, 12]}, "train.schedule=constant", True),
        ({"train.steps": [8, 12]}, "train.schedule=cosine", False),
        ({"train.steps": [8, 12]}, "train.optimizer=by-length", False),
        ({"train.steps": [8, 12]}, "cadence.callbacks=[watcher]", False),
        ({"objective.curriculum.steps": [8, 10]}, "objective.curriculum.schedule=log-linear", False),
    ],
)
def test_trials_share_nothing_if_a_component_can_tell_them_apart(bench, space, change, is_shared):
    (plugin := bench.folder / "mine.py").write_text(PLUGIN)
    recipe = load_recipe(str(write_sweep(bench, space)), [f"plugins=[{plugin}]", change])
    assert bool(followers_of(trials_of(recipe))) == is_shared


def test_a_round_is_the_same_however_many_follow_it(bench):
    (plugin := bench.folder / "mine.py").write_text(PLUGIN)
    bench.train(*settings(train__steps=2))
    optimizer = settings(plugins=f"[{plugin}]", distill__optimizer="by-length")
    for rounds in (1, 2):
        bench.distill("--teacher", "tiny", "--name", rounds, *optimizer, *settings(distill__rounds=rounds))
    assert weights_sha256(bench.weights("1-dcd1")) == weights_sha256(bench.weights("2-dcd1"))
