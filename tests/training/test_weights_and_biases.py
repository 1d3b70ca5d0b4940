"""The callback `wandb`, with W&B's real client."""

import importlib.machinery
import importlib.util
from pathlib import Path

import pytest
import wandb

from duo_scale.training import weights_and_biases
from tests.sweeps.scenes import write_sweep
from tests.training.wandb_files import Server, offline_runs
from tests.workbench import settings

TRACKED = settings(cadence__callbacks="wandb")
KEY = "0123456789abcdef" * 2 + "01234567"

# It kills the first worker between two checkpoints, the first time that the client has written step 6.
KILLER = """
import os
import signal
from pathlib import Path

from duo_scale import ext
from tests.training.wandb_files import offline_runs
from tests.workbench import wait_until


@ext.register("killer")
class Killer(ext.Callback):
    def on_log(self, run, row):
        folder = Path(os.environ["WANDB_DIR"])
        if row["step"] == 6 and not (folder / "killed").exists():
            (folder / "killed").touch()
            wait_until(lambda: any(len(each.rows) == 3 for each in offline_runs(folder).values()), 100)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def _own_client(tmp_path, monkeypatch):
    """The client reads its variables once, and keeps a process of its own."""
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield
    wandb.teardown()


def assert_has_the_history(bench, name, rows):
    history = bench.registry.get(name).history
    assert history
    assert [(row["_step"], row["train/loss"]) for row in rows] == [
        (row["step"], row["loss"]) for row in history
    ]


def assert_key_is_nowhere(bench):
    files = [path for path in bench.folder.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def test_it_may_be_added_and_removed_and_each_run_has_one_of_its_own(bench):
    bench.train("--until", "3")
    bench.train("--until", "6", *TRACKED)
    bench.train("--until", "9")
    bench.train(*TRACKED)
    bench.distill("--teacher", "tiny", *settings(cadence__callbacks="{kind: wandb, project: students}"))
    runs = offline_runs(bench.folder)
    assert {name: (len(run.ids), run.groups) for name, run in runs.items()} == {
        "tiny": (2, {("duo-scale", "tiny")}),
        "tiny-dcd1": (1, {("students", "tiny")}),
        "tiny-dcd2": (1, {("students", "tiny")}),
    }
    assert len({id for run in runs.values() for id in run.ids}) == 3
    for name, run in runs.items():
        assert_has_the_history(bench, name, run.rows)
    assert "bound/validation_nll" in runs["tiny"].rows[-1]
    assert bench.run("registry", "verify").code == 0
    assert_key_is_nowhere(bench)


def test_a_trial_has_the_steps_that_another_trained_for_it(bench):
    bench.json("sweep", write_sweep(bench, {"train.steps": [8, 10]}), "--on", "local", *TRACKED)
    runs = offline_runs(bench.folder)
    assert len(runs) == 2 and any(bench.registry.get(name).shared_steps for name in runs)
    for name, run in runs.items():
        assert len(set(run.ids)) == 1 and run.groups == {("duo-scale", "search")}
        assert_has_the_history(bench, name, run.rows)


@pytest.mark.slow
def test_steps_that_two_workers_redo_after_a_kill_go_once(bench):
    plugin = bench.folder / "killer.py"
    plugin.write_text(KILLER)
    chosen = "--workers", "2", *settings(plugins=f"[{plugin}]", cadence__callbacks="[wandb, killer]")
    assert bench.run("train", bench.recipe, "--on", "local", *chosen).code == 1
    assert bench.registry.get("tiny").step < 6
    bench.train(*chosen)
    (run,) = offline_runs(bench.folder).values()
    assert len(run.ids) == 2 and len(set(run.ids)) == 1
    assert_has_the_history(bench, "tiny", run.rows)


def test_training_outlasts_an_outage_and_the_server_gets_each_step_once(bench, monkeypatch):
    with Server() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        bench.train("--until", "4", *TRACKED)
        server.is_down = True
        with monkeypatch.context() as impatient:
            impatient.setattr(weights_and_biases, "_SECONDS_FOR_AN_ANSWER", 0.5)
            outcome = bench.run("train", bench.recipe, "--on", "local", "--until", "8", *TRACKED)
        assert outcome.code == 0 and "W&B may lack steps of tiny" in outcome.err
        assert bench.registry.get("tiny").step == 8 and server.rows[-1]["_step"] == 4
        server.is_down = False
        bench.train(*TRACKED)
        server.shutdown()
    assert_has_the_history(bench, "tiny", server.rows)
    assert_key_is_nowhere(bench)


def test_what_is_missing_or_wrong_is_refused_before_anything_is_stored(bench, monkeypatch):
    def refusal(*chosen):
        outcome = bench.run("train", bench.recipe, "--on", "slurm", *chosen)
        assert outcome.code == 2 and not Path(bench.root).exists() and KEY not in outcome.err
        return outcome.err

    assert "api_key" in refusal(*settings(cadence__callbacks=f"{{kind: wandb, api_key: {KEY}}}"))
    assert "project takes" in refusal(*settings(cadence__callbacks="{kind: wandb, project: team/duo}"))
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY")
    assert "export WANDB_API_KEY" in refusal(*TRACKED)
    # The folder that the client leaves behind would pass for a package.
    folder = importlib.machinery.ModuleSpec("wandb", None, is_package=True)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: folder if name == "wandb" else find(name))
    assert "-m pip install 'wandb>=" in refusal(*TRACKED)
