import json
from pathlib import Path

import pytest

from duo_scale.recipes.options import resolve_recipe
from tests.workbench import CROSS_ENTROPY, FAST, assert_same_weights, sentences, settings

QUICK = settings(train__steps=6, train__batch=5, resources="{workers: 1, compile: none, precision: float32}")


@pytest.fixture
def other(bench):
    (bench.folder / "other.txt").write_text(
        "\n".join(each.upper() for each in sentences(100, seed=1)), "utf-8"
    )
    return bench.folder / "other.txt"


def finetune(bench, text, parent, *more):
    return bench.json(
        "train", "finetune", "--data", text, "--on", "local", *settings(init_from=parent), *QUICK, *more
    )


def test_it_starts_from_the_ema_with_a_fresh_optimiser_and_a_warm_up(bench, other):
    bench.train()
    assert (
        finetune(bench, other, "tiny", *settings(train__lr=1e-12, cadence__log_every=1))["ref"]
        == "finetune-other@6"
    )
    run, parent = bench.registry.get("finetune-other"), bench.registry.get("tiny")
    assert_same_weights(bench.weights("finetune-other", "model"), bench.weights("tiny"))
    assert [row["step"] for row in run.history] == [1, 2, 3, 4, 5, 6]
    assert [row["lr"] * 1e12 for row in run.history[:3]] == pytest.approx([1 / 50, 2 / 50, 3 / 50])
    assert run.record.tokenizer.fingerprint == parent.record.tokenizer.fingerprint
    assert (run.record.recipe.model, run.record.recipe.data.length) == (parent.record.recipe.model, 12)
    assert run.record.recipe.curriculum is None
    assert (
        "fine-tuned" in (shown := bench.run("registry", "show", "finetune-other").out)
        and "from tiny@12" in shown
    )


def test_an_import_is_fine_tuned_resumed_and_distilled(bench, other):
    bench.train(*settings(objective="{kind: mdlm}"))
    bench.json("export", "tiny", "--out", bench.folder / "out")
    bench.json("import", bench.folder / "out", "--name", "theirs")
    whole = finetune(bench, other, "theirs", "--name", "whole")
    finetune(bench, other, "theirs", "--until", 3)
    assert finetune(bench, other, "theirs")["weights_sha256"] == whole["weights_sha256"]
    other.unlink()
    rounds = settings(distill="{rounds: 1, steps: 2, batch: 2}")
    student = bench.json(
        "distill", "finetune", "--teacher", "whole", "--data", other, "--on", "local", *QUICK, *rounds
    )
    lineage = bench.json("registry", "show", student["ref"])["lineage"]
    assert [each["ref"] for each in lineage] == ["whole-sdtt1@2", "whole@6", "theirs@0"]


def test_it_resumes_although_its_parent_has_trained_on(bench, other):
    bench.train("--until", 4)
    finetune(bench, other, "tiny", "--until", 2)
    bench.train(*settings(cadence__keep=1))
    assert finetune(bench, other, "tiny")["finished"]
    assert bench.registry.get("finetune-other").record.recipe.train.lr == 0.01
    assert str(bench.registry.get("finetune-other").record.parent) == "tiny@4"


def test_a_recipe_for_training_from_scratch_takes_the_parents_network_unless_it_insists(bench, other):
    bench.train()
    plan = bench.json("plan", "demo", "--data", other, *settings(init_from="tiny"))
    assert (plan["length"], plan["vocabulary"]) == (12, 283)
    assert (
        bench.json("plan", "finetune", "--data", other, "--scale", "tiny", *settings(init_from="tiny"))[
            "length"
        ]
        == 12
    )
    copy = bench.folder / "copy.yaml"
    copy.write_text(Path(bench.recipe).read_text() + "init_from: tiny\n")
    assert bench.json("train", copy, "--data", other, "--on", "local", "--until", 1)["step"] == 1
    wider = bench.run("train", copy, "--on", "local", *settings(model__width=32))
    assert wider.code == 2 and "init_from needs the same network" in wider.err
    assert "--set init_from=REF" in bench.run("train", "finetune", "--data", other).err


def test_a_sweeps_winner_keeps_settings_that_differ_from_its_parents(bench, other, caplog):
    bench.train(*FAST, *CROSS_ENTROPY, "--until", 4)
    space = "{train.lr: [0.0003], train.optimizer: [adamw], objective.training_loss: [bound]}"
    chosen = settings(init_from="tiny", sweep=f"{{space: {space}, seeds: [0]}}", cadence__variance_batches=0)
    command = "sweep", "finetune", "--data", other, "--on", "local", *QUICK, *chosen
    winner = resolve_recipe(bench.json(*command)["winner_recipe"], [], root=bench.root)
    (trial,) = (run.record.recipe for run in bench.registry.runs() if run.name != "tiny")
    assert (winner.train, winner.objective) == (trial.train, trial.objective)
    bench.train(*FAST, *CROSS_ENTROPY)
    assert bench.run(*command).code == 0 and "began from tiny@4" in caplog.text


def test_start_from_names_the_settings_that_are_already_over(bench):
    bench.train()
    more = settings(start_from="tiny@12", train__steps=14)
    outcome = bench.run("train", bench.recipe, "--on", "local", "--name", "more", *more, "--json")
    assert "train.warmup (3 steps) and objective.curriculum (6 steps) will have no effect" in outcome.err
    assert json.loads(outcome.out)["step"] == 14
