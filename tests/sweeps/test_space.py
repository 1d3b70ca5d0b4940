"""From a sweep recipe to trials, ASHA's rule, and the ranking's statistics."""

import math
import random
from types import SimpleNamespace

import pytest
import scipy.stats

from duo_scale.cli.options import ScaleName
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.errors import UserError
from duo_scale.recipes.load import PACKAGED, load_recipe
from duo_scale.recipes.options import resolve_recipe
from duo_scale.sweeps.early_stopping import goes_on, rungs_of
from duo_scale.sweeps.ranking import TrialResult, is_clearly_better, order, place
from duo_scale.sweeps.space import trials_of
from tests.sweeps.scenes import write_sweep
from tests.workbench import settings


def trials(bench, space, **sweep):
    return trials_of(load_recipe(str(write_sweep(bench, space, **sweep))))


@pytest.mark.parametrize("scale", [None, ScaleName.tiny])
@pytest.mark.parametrize("name", sorted(path.stem for path in PACKAGED.glob("sweep-*.yaml")))
def test_every_packaged_sweep_can_run_and_leaves_its_curriculum_before_it_ends(name, scale):
    recipe = resolve_recipe(name, [], None, None, None, scale)
    found = trials_of(recipe)
    assert len({trial.run for trial in found}) == len(found) >= 8
    rungs = rungs_of(recipe.sweep, found)
    for trial in found:
        assert trial.curriculum_steps < min(rungs, default=trial.recipe.train.steps)
        if trial.curriculum_steps and trial.recipe.seed == 0 and not scale:
            GaussianWindow(trial.recipe.curriculum.window, 30522)


def test_one_axis_changes_several_sections_and_the_other_axes_apply_after_it(bench):
    both = {"model": {"mixing": 3}, "train": {"optimizer": "muon", "lr": 0.5}}
    found = trials(bench, {"train.lr": [0.1], "recipe": {"named": {"plain": {}, "both": both}}}, seeds=[0])
    recipes = {trial.labels["recipe"]: trial.recipe for trial in found}
    assert {
        label: (each.model.settings.get("mixing"), each.train.optimizer.kind, each.train.lr)
        for label, each in recipes.items()
    } == {"plain": (None, "adamw", 0.1), "both": (3, "muon", 0.1)}
    for axis, cause in (
        ([1], "write recipe as"),
        ({"named": {"a": {"cadence": {"keep": 1}}}}, "cadence does not"),
    ):
        with pytest.raises(UserError, match=cause):
            trials(bench, {"recipe": axis})


def test_the_papers_ablation_and_the_window_apart_from_tau():
    curricula = [trial.recipe.curriculum for trial in trials_of(load_recipe("sweep-tau"))[:4]]
    assert [each and each.tau for each in curricula] == [None, 0.001, 0.01, 0.1]
    curricula = [trial.recipe.curriculum for trial in trials_of(load_recipe("sweep-tau-window"))]
    assert (0, (0.05, 0.95)) in {(each.tau, each.window.alpha) for each in curricula}


def test_a_grid_goes_seed_by_seed_and_a_budget_cuts_its_end(bench):
    space = {"train": {"lr": [0.1, "1e-2", 0.01]}, "model.blocks": [1, 3]}
    found = trials(bench, space, seeds=[4, 5], budget={"trials": 5})
    values = [(each.recipe.seed, each.recipe.train.lr, each.recipe.model.blocks) for each in found]
    assert values == [(4, 0.1, 1), (4, 0.1, 3), (4, 0.01, 1), (4, 0.01, 3), (5, 0.1, 1)]
    assert found[2].run == "search.lr_0.01.blocks_1.seed4"


def test_a_random_search_is_spread_as_asked_and_keeps_its_draws_when_extended(bench):
    space = {"train.lr": {"log_uniform": [1e-5, 1e-1]}, "model.blocks": {"integers": [1, 3]}}
    space |= {"model.dropout": {"uniform": [0.1, 0.3]}, "train.warmup": [1, 2]}
    few, many = (trials(bench, space, search="random", points=count) for count in (5, 200))
    assert few == many[:5]
    shares = [(math.log10(each.recipe.train.lr) + 5) / 4 for each in many]
    assert scipy.stats.kstest(shares, "uniform").pvalue > 0.01
    assert (
        scipy.stats.kstest([each.recipe.model.dropout for each in many], "uniform", (0.1, 0.2)).pvalue > 0.01
    )
    assert len({(each.recipe.model.blocks, each.recipe.train.warmup) for each in many}) == 6


def test_awkward_and_long_labels_give_distinct_names_that_are_safe(bench):
    labels = {"../$(x) <b>": 0.1, "a" * 200 + "1": 0.2, "a" * 200 + "2": 0.3}
    runs = {trial.run for trial in trials(bench, {"train.lr": {"named": labels}})}
    assert len(runs) == 3 and all(len(run) <= 100 and not set(run) & set("/$(< ") for run in runs)


@pytest.mark.parametrize(
    "space, sweep, message",
    [
        ({}, {}, "the space is empty"),
        ({"train.lr": []}, {}, "no values to try"),
        ({"train.lr": 0.1}, {}, "give a list of values"),
        ({"train.rl": [0.1]}, {}, "unknown key train.rl"),
        ({"train.lr": [0.1, -1]}, {}, "setting lr -1 is impossible"),
        ({"objective.curriculum.tau": [0.01, 0]}, {}, "log-linear schedule needs tau"),
        ({"objective.curriculum.window.alpha": [[0.9, 0.1]]}, {}, "is empty"),
        ({"objective.curriculum.window.gamma": [[-3, -1], [-900, -800]]}, {}, "is impossible"),
        ({"train.lr": {"uniform": [0.1, 0.2]}}, {}, "a grid cannot list"),
        ({"train.lr": {"uniform": [0.2, 0.1]}}, {"search": "random", "points": 2}, "lower end first"),
        ({"train.lr": [0.1]}, {"search": "random"}, "go together"),
        ({"train.lr": [0.1]}, {"seeds": []}, "sweep.seeds"),
        ({"seed": [1, 2]}, {}, "use sweep.seeds"),
        ({"resources.workers": [1, 2]}, {}, "does not tell one trained model from another"),
        ({"train.lr": [0.1, 0.2]}, {"asha": {"rungs": [3, 12]}}, "could never stop a trial"),
        ({"data.length": [8, 12]}, {"asha": {}}, "different tokenizers or row lengths"),
        ({"data.tokenizer": ["bpe:283", "bpe:290"]}, {}, "different tokenizers or row lengths"),
        ({"train.lr": {"named": {"a b": 0.1, "a/b": 0.2}}}, {}, "would both be called"),
        ({"train.warmup": list(range(40)), "train.batch": list(range(1, 40))}, {}, "over 1000 trials"),
    ],
)
def test_an_empty_or_impossible_space_is_refused_before_any_trial(bench, space, sweep, message):
    outcome = bench.run("sweep", write_sweep(bench, space, **sweep), "--on", "local")
    assert outcome.code == 2 and message in outcome.err, outcome.err
    assert not bench.registry.names()


def test_a_sweep_and_a_plain_recipe_are_not_mistaken_for_each_other(bench):
    assert "has no sweep section" in bench.run("sweep", bench.recipe).err
    assert "run `duo-scale sweep`" in bench.run("train", "sweep-demo").err
    changed = resolve_recipe(
        "sweep-demo", settings(sweep__space__objective__curriculum__tau="[0.1]")[1:], *[None] * 3
    )
    assert {trial.labels["tau"] for trial in trials_of(changed)} == {0.1}


@pytest.mark.parametrize("reduction", [2, 3, 4])
def test_the_rule_decides_as_ray_tunes_asha_does(reduction):
    from ray.tune.schedulers.async_hyperband import _Bracket

    chance, bracket, earlier = random.Random(reduction), _Bracket(10, 11, reduction, 0), []
    ours, theirs = [], []
    for number in range(60):
        nll = chance.gauss(3, 1)
        ours.append(goes_on(nll, earlier, reduction))
        theirs.append(bracket.on_result(SimpleNamespace(trial_id=number), 10, -nll) == "CONTINUE")
        earlier.append(nll)
    assert ours == theirs and 5 < sum(ours) < 45


def setting(name, bounds, step=100, states=()):
    states = [*states, *["finished"] * len(bounds)]
    results = [
        TrialResult(name, seed, states[seed], step, nll, 0, "", nll) for seed, nll in enumerate(bounds)
    ]
    return place(SimpleNamespace(setting=name, labels={"lr": name}), results)


@pytest.mark.parametrize("seeds", [2, 3, 5, 11])
def test_leaders_are_told_apart_as_by_a_paired_t_test(seeds):
    chance, outcomes = random.Random(seeds), set()
    for _ in range(200):
        first = [chance.gauss(3, 1) for _ in range(seeds)]
        second = [nll + chance.gauss(0.1, 0.15) for nll in first]
        test = scipy.stats.ttest_rel(second, first)
        expected = bool(test.pvalue < 0.05 and test.statistic > 0)
        assert is_clearly_better(setting("a", first), setting("b", second)) == expected
        assert setting("a", first).stderr == pytest.approx(scipy.stats.sem(first))
        outcomes.add(expected)
    assert outcomes == {True, False}


def test_the_verdict_says_what_the_seeds_can_and_cannot_show():
    best, close = setting("best", [3.0, 3.2, 3.1]), setting("close", [3.1, 3.15, 3.1])
    clear = setting("clear", [3.5, 3.71, 3.6])
    lucky = setting("lucky", [1.0, None, 1.0], states=["finished", "diverged"])
    cut = setting("cut", [2.0], step=50, states=["stopped early"])
    ranking = order("s", [lucky, cut, clear, close, best])
    assert [each.setting for each in ranking.places] == ["best", "close", "clear", "cut", "lucky"]
    assert (ranking.winner, ranking.tied) == ("best", ["close"]) and "apart from place 2." in ranking.verdict
    # Its third seed, a hard one for everybody, was lost with its node.
    unlucky = setting("unlucky", [3.05, 3.25, None], states=["finished", "finished", "failed"])
    assert order("s", [unlucky, setting("whole", [3.0, 3.2, 9.0])]).winner == "whole"
    assert order("s", [unlucky, clear]).winner == "unlucky"
    assert "clearly" in order("s", [clear, best]).verdict
    assert "one seed cannot" in order("s", [setting("a", [1.0]), setting("b", [9.0])]).verdict
    assert order("s", [cut, lucky]).winner is order("s", [best, clear], is_comparable=False).winner is None
