"""What every method owes: it learns, it resumes exactly, and its bound is a bound."""

import math
import random
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch

from duo_scale.methods.mdlm import MaskedBound
from duo_scale.registry.results import RESULT_KINDS, BoundResult, QualityResult
from tests.workbench import CROSS_ENTROPY, EVERY_METHOD, FAST, METHODS, assert_same_weights, settings

WORDS, LENGTH = ["a", "b", "c", "d"], 8
# A row is one of four words, six times over, inside a frame that costs nothing.
ENTROPY = math.log(len(WORDS)) / LENGTH
WITHOUT_CONTEXT = 6 * ENTROPY
# What it takes for a method's own parts to be used on such short rows, or to learn in so few steps.
SIZES = {
    "transformer-xl": settings(objective__segment=3),
    "omninet": settings(model__blocks=3),
    "diffusion-lm": settings(objective__embedding_width=4, train="{steps: 400, schedule: cosine}"),
}


def on_repeated_words(bench):
    chance, file = random.Random(0), bench.folder / "tokenizer.json"
    rows = [word for _ in range(200) for word in chance.sample(WORDS, len(WORDS))]
    bench.text.write_text(" ".join(word for word in rows for _ in range(LENGTH - 2)))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(file))
    return settings(
        data=f"{{tokenizer: {file}, length: {LENGTH}, validation: {bench.text}}}",
        model="{width: 32, blocks: 1, dropout: 0.02}",
        train="{steps: 120, batch: 32, lr: 0.01, warmup: 5}",
        cadence="{log_every: 60, checkpoint_every: 1000, validate_every: 1000, keep_every: 60}",
        resources__micro_batch=512,
    )


def fast(kind):
    parts = FAST + CROSS_ENTROPY * (kind in ("duo", "udlm"))
    marks = [] if kind in ("duo", "ar", "mdlm") else [pytest.mark.exhaustive]
    return pytest.param(kind, parts, id=f"{kind}-fast", marks=marks)


@pytest.mark.parametrize(
    ("kind", "parts"), [*(pytest.param(kind, (), id=kind) for kind in EVERY_METHOD), *map(fast, METHODS)]
)
def test_it_learns_resumes_exactly_and_stays_above_the_entropy(bench, kind, parts):
    recipe = [*on_repeated_words(bench), *settings(objective__kind=kind), *parts, *SIZES.get(kind, ())]
    bench.train(*recipe, "--until", 55)
    bench.train(*recipe)
    score = bench.json("evaluate", "tiny", "--protocol", "strict", "--draws", 8, "--on", "local")
    assert ENTROPY - 3 * score["stderr"] < score["nll"] < WITHOUT_CONTEXT - 3 * score["stderr"]
    resumed = bench.weights("tiny@60"), bench.weights("tiny@60", "model")

    bench.train(*recipe, "--name", "undisturbed", "--until", 60)
    undisturbed = bench.weights("undisturbed"), bench.weights("undisturbed", "model")
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)


@pytest.mark.parametrize("teacher", ["frozen", "ema"])
def test_sdtt_resumes_exactly_in_mid_round(bench, teacher):
    mdlm = settings(objective__kind="mdlm", distill__teacher_mode=teacher)
    bench.train(*mdlm)
    # The recipe is Duo's, and the teacher decides the method.
    whole = bench.distill("--teacher", "tiny", *mdlm[2:])
    bench.distill("--teacher", "tiny", *mdlm[2:], "--name", "again", "--until", 6)
    assert bench.distill("--teacher", "tiny", *mdlm[2:], "--name", "again") == {
        **whole,
        "ref": "again-sdtt2@8",
    }
    assert all(row["loss"] > 0 for row in bench.registry.get("tiny-sdtt2").history)


def test_a_baseline_that_diverges_holds_up_no_other(bench, monkeypatch):
    monkeypatch.setattr(MaskedBound, "_loss", staticmethod(lambda logits, *_: logits.sum(-1) * math.nan))
    small = settings(train__steps=2, distill="null", evaluate__sample_steps="[]")
    outcome = bench.run("reproduce", bench.recipe, "--on", "local", "--baselines", "mdlm,udlm", *small)
    assert outcome.code == 1 and "all is done but tiny-mdlm" in outcome.err
    assert [run.name for run in bench.registry.runs() if run.results(BoundResult)] == ["tiny", "tiny-udlm"]


def test_a_baseline_has_one_name_however_it_is_asked_for(bench):
    options = "--data", bench.text, "--scale", "tiny"
    alone, among = (
        bench.json("plan", "demo-mdlm", *options),
        bench.json("plan", "demo", "--baselines", "mdlm", *options),
    )
    assert (
        {task["baseline"] for task in among["tasks"]}
        == {None, alone["name"]}
        == {None, "demo-corpus-tiny-mdlm"}
    )


def test_a_judge_with_steps_of_its_own_does_not_stand_in_for_the_baseline(bench):
    tasks = bench.json("plan", "demo", "--baselines", "ar")["tasks"]
    steps = {task["name"]: task["steps"] for task in tasks if task["kind"] == "train"}
    assert steps == {"demo": 900, "demo-judge": 200, "demo-ar": 900}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_study_runs_whole_and_answers_its_questions(bench):
    brief = settings(
        model__width=8,
        model__heads=2,
        model__blocks=1,
        train__steps=4,
        objective__curriculum__steps=2,
        distill__rounds=2,
        distill__steps=1,
        evaluate__judge_steps=2,
        evaluate__samples=4,
        evaluate__sample_steps="[2]",
        cadence__log_every=2,
        cadence__validate_every=2,
        cadence__variance_batches=2,
        resources__compile="none",
    )
    bench.json("reproduce", "small", "--data", str(bench.text), "--on", "local", *brief)
    report = Path(bench.root, "report.md").read_text()
    questions = [line for line in report.splitlines() if line.startswith("#### ")]
    assert len(questions) == 7
    assert re.search(r"\| MDLM / [^|]+ \| Duo \(tau 0.001, window alpha 0.05 to 0.95\) / ", report)
    # Four neighbours in the order; only the Transformer has one seed.
    order = report.split("#### ")[1]
    assert order.count("| 3 |") == 3 and order.count("| 1 |") == 1


def test_variations_share_the_rows_and_the_judge_and_seeds_share_a_row(bench):
    varied = "variations={again: {seed: 1, distill: null}, masked: {objective: {kind: mdlm}}}"
    small = settings(train__steps=2, distill__rounds=1, evaluate="{sample_steps: [2], judge: 'builtin:ar'}")
    command = "reproduce", bench.recipe, "--on", "local", *small, "--set"
    assert bench.json(*command, varied)["refs"][3:] == [
        "tiny-again@2",
        "tiny-masked@2",
        "tiny-masked-sdtt1@4",
    ]
    assert {each.judge for run in bench.registry.runs() for each in run.results(QualityResult)} == {
        "tiny-ar@2"
    }
    assert "(2 seeds)" in Path(bench.root, "report.md").read_text()
    assert "may change only seed" in bench.run(*command, "variations={a: {data: {length: 9}}}").err
    assert "both be called tiny-ar" in bench.run(*command, "variations={ar: {seed: 1}}").err


def test_a_given_model_replaces_only_the_recipes_own(bench):
    small = settings(train__steps=6, distill__rounds=1, evaluate="{sample_steps: [2], judge: 'builtin:ar'}")
    bench.train(*small, *settings(objective__kind="mdlm"), "--name", "theirs")
    command = "reproduce", bench.recipe, "--on", "local", *small, "--baselines", "udlm", "--model"
    assert "may be pruned" in bench.run(*command, "theirs@4").err
    assert bench.json(*command, "theirs")["refs"] == ["tiny-ar@6", "theirs-sdtt1@4", "tiny-udlm@6"]
    assert [result.judge for result in bench.registry.get("theirs").results(QualityResult)] == ["tiny-ar@6"]


def results_in(bench):
    return {
        (run.name, kind.FORMAT, key): run.read_result(kind, key).model_dump(exclude={"code_version"})
        for run in bench.registry.runs()
        for kind in RESULT_KINDS
        for key in run.result_keys(kind)
    }


@pytest.mark.exhaustive
def test_every_baseline_trains_and_is_evaluated_alike_on_one_worker_and_two(bench):
    small = settings(
        model="{dropout: 0, blocks: 1}",
        train__steps=4,
        distill__rounds=1,
        evaluate="{judge: 'builtin:ar', sample_steps: [3]}",
        cadence="{sample_texts: 1, validate_every: 3}",
    )
    command = "reproduce", bench.recipe, "--on", "local", "--baselines", "all", *small
    refs = bench.json(*command, "--workers", 2)["refs"]
    assert refs[:5] == ["tiny@4", "tiny-ar@4", "tiny-dcd1@4", "tiny-mdlm@4", "tiny-mdlm-sdtt1@4"]
    on_two = results_in(bench)
    # Nine models have two bounds. They and two students have samples, and the Transformer has two sets.
    assert len(on_two) == 9 * 2 + 2 * (11 + 1)
    assert {task["state"] for task in bench.json("plan", bench.recipe, *command[4:])["tasks"]} == {"done"}

    for folder in ("bound", "samples", "quality"):
        for results in Path(bench.root).glob(f"runs/*/{folder}"):
            shutil.rmtree(results)
    bench.json(*command)
    assert results_in(bench) == on_two

    for kind in ("ar", "plaid", "mdlm"):
        bench.train(*small, *settings(objective__kind=kind), "--name", kind)
        assert_same_weights(bench.weights(kind), bench.weights(f"tiny-{kind}"))
    bench.distill(*small, "--teacher", "mdlm")
    assert_same_weights(bench.weights("mdlm-sdtt1"), bench.weights("tiny-mdlm-sdtt1"))
