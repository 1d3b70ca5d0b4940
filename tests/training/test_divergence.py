"""A run that stays worse than guessing is stopped, and one that only starts so is not."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest

from duo_scale.config.recipe import Cadence
from duo_scale.registry.student_samples import SampleFigures
from duo_scale.registry.traits import MethodTraits
from duo_scale.training.divergence import DivergenceWatch
from duo_scale.training.state import TrainState
from tests.workbench import settings

OFTEN = settings(train__steps=40, cadence__validate_every=2, objective__curriculum="null")


def stopped_at(
    bounds, start=10, is_whole=False, round=None, curriculum=0, process="uniform", loss=3, samples=()
):
    """Returns the step at which these validations stop a run for which guessing scores 10."""
    record = SimpleNamespace(
        name="run",
        round=round,
        last_step=len(bounds) if is_whole else 1000,
        tokenizer=SimpleNamespace(size=math.exp(10)),
        method=MethodTraits(title="Method", process=process, distiller=None),
        recipe=SimpleNamespace(curriculum=SimpleNamespace(steps=curriculum)),
    )
    watch = DivergenceWatch(record, Cadence(validate_every=1), [], lambda: start)
    for step, nll in enumerate(bounds, 1):
        of_samples = samples[step - 1] if samples else {}
        watch.add({"step": step, "loss": loss, "validation_nll": nll, **of_samples})
        if watch.fault():
            return step
    return None


@pytest.mark.parametrize(
    ("bounds", "run", "step"),
    [
        ([5, 30, 40, 50, 60], {}, 4),
        ([30, 30, 30, 30], {}, 3),
        ([5, 12, 30, 20, 11, 5], {}, None),
        ([5, 30, 5, 30, 5, 30], {}, None),
        ([30], {"is_whole": True}, 1),
        ([5, 30, 20], {"is_whole": True}, 3),
        # A student's bound says nothing.
        ([5, 30, 40, 50], {"round": 2, "is_whole": True}, None),
        # A slow average recovers in time, or does not.
        ([5, *(12 - 0.05 * step for step in range(60))], {}, None),
        ([5, *(12 - 0.001 * step for step in range(60))], {}, 4),
        # A pretrained network starts badly.
        ([19, 19.1, 18.99, 18.98, 18.97, 18.96, 18.95, 15], {"start": 19, "is_whole": True}, None),
        ([19] * 9, {"start": 19}, 7),
        ([25, 26, 27], {"start": 19}, 3),
        ([15, 5, 15, 15, 15], {"start": 19}, 5),
        # These bounds are loose.
        ([12] * 9, {"curriculum": 4}, 7),
        ([12] * 9, {"curriculum": 99, "loss": 11}, 3),
        ([12] * 9, {"curriculum": 99, "is_whole": True}, 9),
        ([900] * 9, {"start": 800, "process": "gaussian", "is_whole": True}, None),
    ],
)
def test_the_rule(bounds, run, step):
    assert stopped_at(bounds, **run) == step


def sampled(nll=6, entropy=6, stderr=0.05, teacher_entropy=6, held_out_entropy=6.2):
    """Returns the figures of a student whose teacher's own samples score 6."""
    return SampleFigures(nll, stderr, entropy, 6, teacher_entropy, held_out_entropy).as_row()


@pytest.mark.parametrize(
    ("samples", "step"),
    [
        ([sampled(nll=4.5)] * 4, None),
        ([sampled(nll=6 + math.log(1.4), entropy=5.2)] * 4, None),
        ([sampled(nll=9)] * 4, 3),
        ([sampled(nll=900, stderr=400)] * 4, 3),
        ([sampled(nll=1, entropy=2)] * 4, 3),
        ([sampled(), sampled(nll=9)], 2),
        # These recover.
        ([sampled(nll=nll) for nll in (11, 10, 9, 6)], None),
        ([sampled(nll=1, entropy=entropy) for entropy in (1, 2, 3, 6)], None),
        # Few samples give a noisy score.
        ([sampled(nll=7.5, stderr=0.4)] * 4, None),
        # A weak teacher's samples are noise, and short answers have little entropy to lose.
        ([sampled(entropy=3, teacher_entropy=7, held_out_entropy=3)] * 4, None),
        ([sampled(entropy=0.4, teacher_entropy=0.7)] * 4, None),
    ],
)
def test_the_rule_for_a_student(samples, step):
    assert stopped_at([30] * len(samples), is_whole=True, round=1, samples=samples) == step


def damaged_after(step):
    update = TrainState.update

    def update_and_damage(state, *arguments):
        figures = update(state, *arguments)
        if state.step > step:
            state.ema.output_layer.linear.bias.data[-2] += 20
        return figures

    return mock.patch.object(TrainState, "update", update_and_damage)


def test_a_run_is_stopped_names_its_last_good_checkpoint_and_stays_stopped(bench):
    command = "train", bench.recipe, "--on", "local", *OFTEN
    with damaged_after(6):
        first = bench.run(*command)
    for outcome in (first, bench.run(*command)):
        assert outcome.code == 1 and "duo-scale: tiny is worse than guessing at step 12" in outcome.err
        assert "The last good checkpoint is tiny@6." in outcome.err
    assert bench.registry.get("tiny").step == 12 and bench.json("evaluate", "tiny@6")["nll"] < 6
    assert bench.train(*OFTEN, *settings(cadence__patience="null"), "--until", 14)["step"] == 14


def test_a_run_that_ends_so_does_not_finish_and_one_that_improves_on_it_does(bench):
    for _ in range(2):
        outcome = bench.run("train", bench.recipe, "--on", "local", *settings(train__lr=100, train__steps=4))
        assert outcome.code == 1 and "No good checkpoint was saved" in outcome.err
    assert not bench.registry.get("tiny").finished
    tuning = settings(init_from="tiny@4", train__steps=8, train__lr=0.1, cadence__validate_every=2)
    assert bench.train("--name", "tuned", *tuning, *settings(objective__curriculum="null"))["finished"]
    assert "worse than guessing" in bench.json("status", "tuned")["runs"][0]["warnings"][0]


@pytest.mark.slow
def test_two_workers_measure_the_start_and_stop_together(bench):
    outcome = bench.run(
        "train", bench.recipe, "--on", "local", "--workers", 2, *OFTEN, *settings(train__lr=100)
    )
    assert outcome.code == 1 and outcome.err.count("No good checkpoint was saved") == 1
    assert bench.registry.get("tiny").step == 6


def test_a_round_and_a_trial_are_stopped_too(bench):
    short = settings(train__steps=4)
    bench.train(*short)
    command = "distill", bench.recipe, "--on", "local", "--teacher", "tiny", *short
    with damaged_after(0):
        outcome = bench.run(*command)
    assert outcome.code == 1 and "duo-scale: tiny-dcd1 has collapsed at step 4" in outcome.err
    assert "has collapsed" in bench.json("status", "tiny-dcd1")["runs"][0]["warnings"][0]
    refused = bench.run("distill", bench.recipe, "--on", "local", "--teacher", "tiny-dcd1")
    assert refused.code == 1 and "It is not distilled" in refused.err
    assert "cannot teach rows of 16" in bench.run(*command, "--name", "long", "--set", "data.length=16").err
    sweep = settings(sweep="{space: {train.lr: [0.01, 1000]}, seeds: [0]}")
    ranking = bench.json("sweep", bench.recipe, "--on", "local", "--name", "rates", *short, *sweep)
    assert [place["state"] for place in ranking["places"]] == ["finished", "diverged"]


def test_the_loose_bound_of_diffusion_lm_is_not_taken_for_divergence(bench):
    assert bench.train(*settings(objective="{kind: diffusion-lm}", train__steps=2))["finished"]
    assert "worse than guessing" in bench.json("status")["runs"][0]["warnings"][0]
