"""However a run is stopped, going on gives the weights of an undisturbed one, bit for bit."""

import functools
import json
import os
import shutil
import signal
from unittest import mock

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from duo_scale.methods.duo import Duo
from duo_scale.registry.weights import weights_sha256
from duo_scale.runtime import compiler
from duo_scale.training import checkpoint_io
from tests.workbench import LONG, has_ended, settings, wait_until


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


def test_a_group_of_tensors_may_span_several_files(reproduced, bench, monkeypatch):
    """As the paper's network does."""
    monkeypatch.setattr(checkpoint_io, "FILE_BYTES", 20_000)
    bench.train("--until", 9)
    files = [file.name for file in bench.registry.resolve("tiny").read_index().files]
    assert sum("/ema-" in name for name in files) > 2
    assert bench.train()["weights_sha256"] == sha256(reproduced, "tiny")


def test_an_ema_teacher_resumes_within_a_round(reproduced, bench):
    shutil.copytree(reproduced.root, bench.root)
    ema = "--teacher", "tiny", *settings(distill__teacher_mode="ema")
    undisturbed = bench.distill(*ema, "--name", "whole")
    assert bench.distill(*ema, "--name", "paused", "--until", 6)["ref"] == "paused-dcd2@6"
    assert bench.distill(*ema, "--name", "paused")["weights_sha256"] == undisturbed["weights_sha256"]


@pytest.mark.slow
def test_two_workers_save_on_a_hang_up_and_go_on_within_a_round(two_workers, bench):
    shutil.copytree(two_workers.root, bench.root, ignore=shutil.ignore_patterns("tiny-dcd1"))
    command = "distill", bench.recipe, "--on", "local", "--teacher", "tiny", *LONG
    process = bench.start(*command)
    bench.wait_for_step(process, "tiny-dcd1", 4)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGHUP)
    outcome, run = bench.finish(process), bench.registry.get("tiny-dcd1")
    wait_until(lambda: all(map(has_ended, children)))
    assert outcome.code == 130 and f"saved at step {run.step};" in outcome.err, outcome.err
    assert "Traceback" not in outcome.err and not run.finished
    assert bench.json(*command)["weights_sha256"] == sha256(two_workers, "tiny-dcd1")


def poisoned_from(step):
    original = Duo.loss

    def loss(self, model, batch):
        total, rows = original(self, model, batch)
        return total * (float("nan") if batch.step + 1 >= step else 1), rows

    return mock.patch.object(Duo, "loss", loss)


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


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", "g++")
    for cached in (caches := (compiler.can_compile, compiler.compiled)):
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_without_a_compiler_it_runs_uncompiled_and_says_so(reproduced, bench, no_compiler):
    outcome = bench.run("train", bench.recipe, "--on", "local", "--json", *settings(resources__compile="all"))
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("Running uncompiled, which is slower: no C++ compiler") == 1
    assert json.loads(outcome.out)["weights_sha256"] == sha256(reproduced, "tiny")


def test_a_compiler_that_fails_is_replaced_and_its_error_named(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no room for the cache\nand more detail")

    monkeypatch.setattr(compiler, "can_compile", lambda _: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=broken))
    doubled = compiler.compiled(lambda x: 2 * x, "cpu")
    assert [doubled(torch.tensor(x)).item() for x in (1, 2)] == [2, 4]
    assert caplog.text.count("the compiler failed (OSError: no room for the cache).") == 1
