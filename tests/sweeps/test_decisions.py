"""What a sweep has stored holds only for as long as what it rests on, and unlike trials are not compared."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.sweeps import SweepFolder, SweepRecord
from duo_scale.sweeps import search
from duo_scale.sweeps.space import trials_of
from duo_scale.tasks.specs import TrialTask
from duo_scale.tasks.trial import choose_trial
from duo_scale.tasks.trial_scores import save_score
from tests.sweeps.scenes import write_sweep
from tests.workbench import sentences, settings

QUICK = (
    *("--on", "local"),
    *settings(train__steps=4, objective__curriculum="null", cadence="{variance_batches: 0, sample_texts: 0}"),
)
RATES = {"good": 0.01, "idle": 1.0e-7}


def states(outcome):
    return {place["labels"]["lr"]: place["state"] for place in outcome["places"]}


def scores(outcome):
    return {place["labels"]["lr"]: place["score"] for place in outcome["places"]}


def halve(bench, rates, **asha):
    recipe = write_sweep(bench, {"train.lr": {"named": rates}}, asha={"rungs": [2], **asha})
    return states(bench.json("sweep", recipe, *QUICK))


def other_text(bench):
    (path := bench.folder / "other.txt").write_text("\n".join(sentences(200, seed=1)), "utf-8")
    return str(path)


def save_judge(bench, seed):
    tokenizer = bench.registry.get("tiny").tokenizer()
    (file := bench.folder / "tokenizer.json").write_text(tokenizer.definition)
    folder = bench.folder / "judge"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="<|endoftext|>")
    wrapped.save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=tokenizer.size, n_positions=16, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def test_new_weights_in_the_judges_folder_score_every_trial_anew(bench, updates):
    bench.train(*settings(train__steps=1))
    judge = save_judge(bench, seed=0)
    judged = settings(
        train__steps=12, evaluate=f"{{judge: {judge}, frontier: {{temperatures: [0, 0.3, 3]}}}}"
    )

    def sweep(rates):
        recipe = write_sweep(bench, {"train.lr": rates}, rank="generative-perplexity")
        return scores(bench.json("sweep", recipe, *QUICK, *judged))

    before = sweep([0.02])
    save_judge(bench, seed=1)
    after = sweep([0.02, 0.03])
    assert len(updates.taken) == 1 + 2 * 12 and after[0.02] != before[0.02]
    shutil.rmtree(Path(bench.root, "sweeps"))
    assert sweep([0.02, 0.03]) == after


def test_a_trial_that_is_trained_anew_is_scored_anew(bench):
    command = "sweep", write_sweep(bench, {"train.lr": [0.01]}, rank={"metric": "entropy"}), *QUICK
    before = scores(bench.json(*command))
    shutil.rmtree(Path(bench.root, "runs"))
    # The run is there, finished, before the sweep looks at its score.
    longer = settings(data__length=20)
    bench.json("train", bench.recipe, "--name", "search.lr_0.01.seed0", *QUICK, *longer)
    assert scores(bench.json(*command, *longer))[0.01] > before[0.01]


def test_a_verdict_goes_with_the_run_that_it_rests_on(bench):
    assert halve(bench, RATES) == {"good": "finished", "idle": "stopped early"}
    bench.text.write_text(Path(other_text(bench)).read_text("utf-8"), "utf-8")
    folder = SweepFolder(bench.registry.root, "search")
    verdicts = folder.verdicts(2)
    refused = bench.run(
        "sweep", write_sweep(bench, {"train.lr": {"named": RATES}}, asha={"rungs": [2]}), *QUICK
    )
    assert refused.code == 2 and folder.verdicts(2) == verdicts

    # Alone on the new text, a poor setting has nothing to lose to.
    assert halve(bench, {"poor": 2.0e-7}) == {"poor": "finished"}
    shutil.rmtree(Path(bench.root, "runs"))
    assert halve(bench, {"idle": 1.0e-7, "good": 0.01}) == {"idle": "finished", "good": "finished"}


def test_a_stopped_setting_goes_on_once_its_rival_or_the_rule_has_gone(bench):
    assert halve(bench, RATES)["idle"] == "stopped early"
    assert halve(bench, {"idle": 1.0e-7}) == {"idle": "finished"}

    bench.root += "-reduced"
    rates = {"idle": 1.0e-7, "good": 0.01, "middling": 0.003}
    assert halve(bench, rates, reduction=8)["middling"] == "stopped early"
    assert halve(bench, rates, reduction=1.01)["middling"] == "finished"


def test_a_divergence_goes_with_its_run(bench):
    def sweep(rate):
        recipe = write_sweep(bench, {"train.lr": {"named": {"mine": rate}}})
        return states(json.loads(bench.run("sweep", recipe, *QUICK, "--json").out))

    assert sweep(6.0e37) == {"mine": "diverged"}
    shutil.rmtree(Path(bench.root, "runs"))
    assert sweep(0.01) == {"mine": "finished"}


def test_a_sweep_with_a_failed_trial_exits_with_1_until_that_has_run(bench, monkeypatch):
    def crash(task, registry):
        if task.trial.labels["lr"] == "good":
            raise RuntimeError("a bug")
        save_score(task, registry)

    command = "sweep", write_sweep(bench, {"train.lr": {"named": RATES}}, rank={"metric": "entropy"}), *QUICK
    with monkeypatch.context() as patched:
        patched.setattr("duo_scale.tasks.trial.save_score", crash)
        outcome = bench.run(*command, "--json")
    assert outcome.code == 1 and states(json.loads(outcome.out)) == {"good": "failed", "idle": "finished"}
    assert set(states(bench.json(*command)).values()) == {"finished"}


def test_settings_on_different_held_out_text_are_refused_before_any_trial(bench):
    texts = {"named": {"first": str(bench.text), "second": other_text(bench)}}
    for asha in (None, {"rungs": [2]}):
        outcome = bench.run("sweep", write_sweep(bench, {"data.train": texts}, asha=asha), *QUICK)
        assert outcome.code == 2 and "different held-out tokens" in outcome.err, outcome.err
    assert not bench.registry.names()
    bench.train(*settings(train__steps=1))
    same = settings(data__validation=bench.text, data__tokenizer="run:tiny")
    assert bench.json("sweep", write_sweep(bench, {"data.train": texts}), *QUICK, *same)["winner"]


def test_such_a_sweep_that_has_begun_goes_on_unranked(bench):
    path = write_sweep(bench, {"data.length": [8, 12]})
    recipe = load_recipe(str(path))
    SweepFolder(bench.registry.root, "search").define(SweepRecord(recipe=recipe, trials=trials_of(recipe)))
    assert bench.run("sweep", path, *QUICK, *settings(sweep__asha="{rungs: [2]}")).code == 2
    outcome = bench.json("sweep", path, *QUICK)
    assert outcome["winner"] is None and "not ranked" in outcome["verdict"]
    assert [(each["labels"]["length"], each["state"]) for each in outcome["places"]] == [
        (8, "finished"),
        (12, "finished"),
    ]


NINE = {"train.lr": [0.001, 0.003, 0.01], "train.warmup": [1, 2, 3]}


@pytest.mark.parametrize(("points", "expected"), [(8, 8), (9, 9), (12, 9)])
def test_a_random_search_draws_until_it_has_its_points(bench, points, expected):
    trials = trials_of(load_recipe(str(write_sweep(bench, NINE, search="random", points=points))))
    assert len({tuple(each.labels.values()) for each in trials}) == len(trials) == expected


def test_optuna_runs_as_many_distinct_settings_as_it_has_points(bench):
    recipe = write_sweep(bench, NINE, search="optuna", points=8)
    places = bench.json("sweep", recipe, *QUICK, *settings(train__steps=1))["places"]
    assert [each["state"] for each in places] == ["finished"] * 8
    assert len({tuple(each["labels"].values()) for each in places}) == 8

    # With their runs, the scores that the points were chosen from are gone.
    shutil.rmtree(Path(bench.root, "runs"))
    bench.json("sweep", recipe, *QUICK, *settings(train__steps=1, sweep__budget__trials=1))
    assert SweepFolder(bench.registry.root, "search").record().trials[0].is_open


def test_a_worker_settles_the_points_before_its_own_and_none_twice(bench, monkeypatch):
    # TPE proposes nothing of use here, as it may not in a space that is nearly used up.
    monkeypatch.setattr(search, "_MOST_PROPOSALS", 0)
    recipe = load_recipe(str(write_sweep(bench, NINE, search="optuna", points=4)))
    trials = trials_of(recipe)
    folder = SweepFolder(bench.registry.root, "search")
    folder.define(SweepRecord(recipe=recipe, trials=trials))
    data = {"train": {"url": "train"}, "validation": {"url": "validation"}}
    task = TrialTask(sweep="search", trial=trials[-1], data=data, rungs=[], reduction=2, worker_hours=None)
    choose_trial(task, bench.registry)
    assert len({str(point.choices) for point in folder.points().values()}) == 4
