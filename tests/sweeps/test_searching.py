"""Sweeps that learn, share steps, distil, and rank by more than the bound."""

import json
import math
import statistics
from pathlib import Path

import pytest
import scipy.stats

from duo_scale.config.sweep import Axis
from duo_scale.models.network import Cost
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.results import MetricResult
from duo_scale.registry.sweeps import SweepFolder, scoring_key
from duo_scale.registry.tensorboard_logs import board_name
from duo_scale.registry.weights import weights_sha256
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.sweeps.search import Tried, proposals
from duo_scale.sweeps.space import trials_of
from tests.sweeps.scenes import write_sweep
from tests.workbench import PROGRAM, isolation, settings

LOCAL = "--on", "local"


def test_the_search_beats_random_draws_of_the_same_budget():
    """On Branin's function, whose least value is 0.398."""

    def branin(point):
        x, y = point["x"], point["y"]
        valley = y - 5.1 * (x / 2 / math.pi) ** 2 + 5 * x / math.pi - 6
        return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10

    space, gains = {"x": Axis(uniform=(-5, 10)), "y": Axis(uniform=(0, 15))}, []
    for seed in range(20):
        tried = []
        for number in range(50):
            point = next(proposals(space, tried, 50, 100 * seed + number))
            tried.append(Tried(point, branin(point)))
        # With nothing tried, a proposal is a random draw. Both sides so begin with the same ten.
        draws = [next(proposals(space, [], 50, 100 * seed + number)) for number in range(50)]
        gains.append(math.log((min(map(branin, draws)) - 0.397) / (min(each.loss for each in tried) - 0.397)))
    assert statistics.fmean(gains) > 0 and scipy.stats.wilcoxon(gains).pvalue < 0.05


def test_a_search_that_is_cut_off_goes_on_to_the_same_end_with_nothing_redone(bench, updates):
    space = {"train.lr": {"log_uniform": [1.0e-6, 0.1]}, "train.optimizer": ["adamw", "muon"]}
    command = "sweep", write_sweep(bench, space, search="optuna", points=6), *LOCAL, *settings(train__steps=8)
    # Both are just after a checkpoint: one in mid-trial, and one with a setting chosen and not begun.
    updates.kills |= {12, 32}
    assert [bench.run(*command).code for _ in range(2)] == [130, 130]
    assert len(SweepFolder(bench.registry.root, "search").points()) == 5
    resumed = bench.json(*command)
    assert len(updates.taken) == 6 * 8
    assert {task["state"] for task in bench.json("plan", command[1], *command[4:])["tasks"]} == {"done"}
    assert load_recipe(resumed["winner_recipe"]).train.lr == resumed["places"][0]["labels"]["lr"]
    fewer = bench.run(*command, "--set", "sweep.space={train.optimizer: null}")
    assert fewer.code == 2 and "no longer has" in fewer.err

    bench.root += "-undisturbed"
    whole = bench.json(*command)
    assert [(each["labels"], each["nll"]) for each in whole["places"]] == [
        (each["labels"], each["nll"]) for each in resumed["places"]
    ]


def test_a_key_is_dropped_where_it_has_no_effect(bench):
    def labels(space):
        return [
            tuple(each.labels.values()) for each in trials_of(load_recipe(str(write_sweep(bench, space))))
        ]

    schedules = {"objective.curriculum.schedule": ["constant", "log-linear", "cosine"]}
    assert labels(schedules | {"objective.curriculum.final_tau": [0.001, 0.01]}) == [
        ("constant", "n/a"), ("log-linear", 0.001), ("log-linear", 0.01), ("cosine", 0.001), ("cosine", 0.01),
    ]  # fmt: skip
    assert len(labels(schedules)) == 3
    taus = {"objective.curriculum.tau": [0.1, 0.2]}
    assert labels({"objective.kind": ["udlm", "duo"], **taus}) == [
        ("udlm", "n/a"),
        ("duo", 0.1),
        ("duo", 0.2),
    ]
    assert labels({"objective.curriculum": {"named": {"off": None, "on": {}}}, **taus})[0] == ("off", "n/a")
    assert labels({"train.optimizer": ["adamw", "muon"], "train.optimizer.scale": [0.1]}) == [
        ("adamw", "n/a"),
        ("muon", 0.1),
    ]
    typo = bench.run("sweep", write_sweep(bench, {"objective.curiculum.tau": [0.1]}))
    assert typo.code == 2 and "curiculum.tau is unknown" in typo.err


def test_distillation_is_swept_from_one_teacher_and_ranked_at_equal_entropy(bench, updates):
    recipe = write_sweep(bench, {"distill.rounds": [1, 2], "distill.delta": [0.125, 0.25]})
    judged = settings(
        evaluate="{judge: 'builtin:ar', judge_steps: 3, frontier: {temperatures: [0.3, 0.4, 3]}}"
    )
    assert "needs evaluate.judge" in bench.run("sweep", recipe, *LOCAL).err
    assert {task["kind"] for task in bench.json("plan", recipe, *judged)["tasks"]} >= {
        "train",
        "distill",
        "judge",
    }
    outcome = bench.json("sweep", recipe, *LOCAL, *judged)
    # The teacher, the judge, and two rounds for each gap.
    assert len(updates.taken) == 12 + 3 + 2 * 2 * 4 and outcome["ranked_by"].startswith(
        "generative perplexity"
    )
    scores = [each["score"] for each in outcome["places"]]
    assert scores == sorted(set(scores)) and len(scores) == 4
    assert load_recipe(outcome["winner_recipe"]).distill.rounds == outcome["places"][0]["labels"]["rounds"]
    assert "Nothing to do" in bench.run("sweep", recipe, *LOCAL, *judged).err
    twin = bench.distill("--teacher", "search-teacher", "--name", "twin")
    assert twin["weights_sha256"] == weights_sha256(bench.weights("search.delta_0.125.seed0-dcd2"))

    narrow = bench.run("sweep", recipe, *LOCAL, *judged, "--set", "evaluate.frontier.temperatures=[3, 4, 5]")
    assert narrow.code == 1 and "4 could not be scored" in narrow.out
    given = (
        "--name",
        "other",
        *settings(sweep="{teacher: search-teacher, rank: {metric: entropy, best: highest}}"),
    )
    assert "train" not in {task["kind"] for task in bench.json("plan", recipe, *given)["tasks"]}
    first, *_, last = bench.json("sweep", recipe, *LOCAL, *given)["places"]
    (measured,) = bench.registry.get(first["trials"][0]["run"]).results(MetricResult)
    assert first["score"] == measured.value >= last["score"]


def test_at_equal_compute_a_larger_batch_is_read_at_an_earlier_step(bench):
    recipe = write_sweep(bench, {"train.batch": [4, 8]}, rank="bound-at-equal-compute")
    places = bench.json("sweep", recipe, *LOCAL, *settings(cadence__validate_every=6))["places"]
    for place in places:
        history = bench.registry.get(place["trials"][0]["run"]).history
        (row,) = (each for each in history if each["step"] == 48 / place["labels"]["batch"])
        assert place["score"] == row["validation_nll"] and place["nll"] == history[-1]["validation_nll"]


def test_tensorboard_names_differ_within_what_its_list_shows():
    for name in ("sweep-demo", "sweep-quick", "sweep-schedule"):
        runs = [trial.run for trial in trials_of(load_recipe(name))]
        assert len({board_name(run)[:20] for run in runs}) == len(runs)
    assert board_name("owt-dcd5") == "owt-dcd5" and board_name("study-claims-sedd-uniform-s3").startswith(
        "sedd-uniform-s3/"
    )


@pytest.mark.exhaustive
def test_tune_runs_a_search_on_workers_that_are_started_once(bench):
    recipe = write_sweep(bench, {"train.lr": {"log_uniform": [1.0e-4, 0.1]}}, search="optuna", points=4)
    outcome = bench.finish(bench.start("sweep", recipe, "--json", prefix=(*isolation(), PROGRAM)))
    assert outcome.code == 0 and "Ray Tune: 4 trials, 1 at a time" in outcome.err, outcome.err
    # The name of an event file ends in its process's id, and a count.
    assert len({file.name.split(".")[-2] for file in Path(bench.root).glob("tensorboard/**/events.*")}) == 1
    bench.root += "-local"
    local = bench.json("sweep", recipe, *LOCAL)["places"]
    assert [(each["labels"], each["nll"]) for each in json.loads(outcome.out)["places"]] == [
        (each["labels"], each["nll"]) for each in local
    ]


def test_a_search_can_distil_a_given_teacher(bench):
    bench.train()
    options = {"search": "optuna", "points": 2, "teacher": "tiny", "rank": "bound"}
    outcome = bench.json(
        "sweep", write_sweep(bench, {"distill.lr": {"uniform": [0.001, 0.01]}}, **options), *LOCAL
    )
    assert [each["state"] for each in outcome["places"]] == ["finished"] * 2
    assert (
        "cannot vary distill.rounds"
        in bench.run("sweep", write_sweep(bench, {"distill.rounds": [1, 2]}, **options)).err
    )


def test_a_round_is_priced_by_its_distiller(bench):
    bench.train(*settings(objective="mdlm", train__steps=1))
    recipe = write_sweep(bench, {"distill.lr": [0.001]}, teacher="tiny", rank="bound-at-equal-compute")
    bench.json("sweep", recipe, *LOCAL, *settings(distill__rounds=1))
    folder = SweepFolder(bench.registry.root, "search")
    (trial,) = folder.trials()
    record = bench.registry.get(trial.run).record
    # SDTT calls its teacher's body twice, where a method's own estimate has one call.
    flops = Workload(record.recipe, record.tokenizer.size, Layout(1, 1)).flops_of(Cost(5, 4))
    score = folder.score(scoring_key(folder.record().recipe), trial.run)
    assert score.value == record.recipe.distill.batch * flops
