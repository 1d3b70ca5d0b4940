"""However a run is stopped, going on gives the weights of an undisturbed one, bit for bit."""

import json
import os
import signal
from unittest import mock

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from duo_scale.objectives.duo import DuoObjective
from duo_scale.registry.weights import weights_sha256
from tests.workbench import has_ended, settings, wait_until

LONG = settings(train__steps=40, resources__micro_batch=4, cadence__checkpoint_every=5)


def sha256(bench, ref):
    return weights_sha256(bench.weights(ref))


def test_pauses_before_at_and_after_the_switch_and_within_rounds(reproduced, bench):
    for step in (1, 5, 6, 7):
        assert bench.train("--until", step) | {"weights_sha256": ""} == {
            "ref": f"tiny@{step}",
            "step": step,
            "finished": False,
            "weights_sha256": "",
        }
    assert bench.train()["weights_sha256"] == sha256(reproduced, "tiny")
    for step in (2, 4, 5, 7):
        assert bench.distill("--teacher", "tiny", "--until", step)["step"] == step
    assert bench.distill("--teacher", "tiny")["weights_sha256"] == sha256(reproduced, "tiny-dcd2")


def test_an_ema_teacher_resumes_within_a_round(bench):
    bench.train()
    ema = "--teacher", "tiny", *settings(distill__teacher="ema")
    undisturbed = bench.distill(*ema, "--name", "whole")
    bench.distill(*ema, "--until", 6)
    assert bench.distill(*ema)["weights_sha256"] == undisturbed["weights_sha256"]


@pytest.mark.slow
def test_two_workers_survive_a_hang_up_a_killed_worker_and_a_killed_driver(bench):
    command = "reproduce", bench.recipe, "--on", "local", "--workers", 2, *LONG, *settings(distill__steps=25)
    bench.json(*command, "--name", "whole")

    def disturb(run, step, strike):
        process = bench.start(*command)
        bench.wait_for_step(process, run, step)
        children = psutil.Process(process.pid).children(recursive=True)
        strike(process, [child for child in children if "spawn_main" in " ".join(child.cmdline())])
        outcome = bench.finish(process)
        wait_until(lambda: all(map(has_ended, children)))
        assert "Traceback" not in outcome.err
        return outcome

    interrupted = disturb("tiny", 5, lambda driver, _: os.killpg(driver.pid, signal.SIGHUP))
    assert interrupted.code == 130
    assert f"saved at step {bench.registry.get('tiny').step};" in interrupted.err
    killed = disturb("tiny", bench.registry.get("tiny").step + 5, lambda _, workers: workers[-1].kill())
    assert killed.code == 1 and "killed by SIGKILL" in killed.err
    disturb("tiny-dcd2", 30, lambda driver, _: driver.kill())
    assert not bench.registry.get("tiny-dcd2").finished

    bench.json(*command)
    for suffix in ("", "-dcd1", "-dcd2"):
        assert sha256(bench, f"tiny{suffix}") == sha256(bench, f"whole{suffix}")


def poisoned_from(step):
    original = DuoObjective.loss

    def loss(self, model, batch):
        total, rows = original(self, model, batch)
        return total * (float("nan") if batch.step + 1 >= step else 1), rows

    return mock.patch.object(DuoObjective, "loss", loss)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(reproduced, bench):
    with poisoned_from(7):
        outcome = bench.run("train", bench.recipe, "--on", "local")
    assert outcome.code == 1
    assert "loss of run tiny is not finite at step 7. The last good checkpoint is tiny@4" in outcome.err
    assert bench.train()["weights_sha256"] == sha256(reproduced, "tiny")
    # Step 6 was logged twice, and counts once.
    assert [row["step"] for row in bench.registry.get("tiny").history] == [2, 4, 6, 8, 10, 12]
    board = EventAccumulator(f"{bench.root}/tensorboard/tiny").Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [2, 4, 6, 8, 10, 12]


@pytest.mark.slow
def test_a_real_divergence_on_two_workers_is_reported_once(bench):
    diverging = settings(train__lr="6.0e+37", cadence__checkpoint_every=1)
    outcome = bench.run("train", bench.recipe, "--on", "local", "--workers", 2, *diverging)
    assert outcome.code == 1 and outcome.err.count("is not finite") == 1
    assert all(tensor.isfinite().all() for tensor in bench.weights("tiny", "model").values())


@pytest.mark.slow
def test_without_a_compiler_it_runs_uncompiled_and_says_so(reproduced, bench):
    command = "train", bench.recipe, "--on", "local", "--json", *settings(resources__compile="all")
    outcome = bench.finish(bench.start(*command, PATH=str(bench.folder), CXX="g++"))
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("Running uncompiled, which is slower: no C++ compiler") == 1
    assert json.loads(outcome.out)["weights_sha256"] == sha256(reproduced, "tiny")
