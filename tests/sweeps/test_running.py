"""Sweeps that really train: in this process, on Ray Tune, and as a SLURM array."""

import json
import os
import re
import signal
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.tensorboard_logs import board_name
from duo_scale.registry.weights import weights_sha256
from duo_scale.training.state import TrainState
from tests.backends.clusters.cluster import Cluster
from tests.sweeps.scenes import assert_eventful_outcome, eventful_sweep, events, scalars, write_sweep
from tests.workbench import PROGRAM, Workbench, has_ended, isolation, settings, wait_until


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("swept")) as bench:
        bench.command = "sweep", eventful_sweep(bench, seeds=[0, 1]), "--on", "local"
        bench.outcome = bench.json(*bench.command)
        yield bench


def test_one_trial_is_stopped_early_and_one_fails_without_stopping_the_others(swept):
    assert_eventful_outcome(swept, swept.outcome)
    good, idle, _ = swept.outcome["places"]
    assert good["stderr"] > 0 and [trial["state"] for trial in idle["trials"]] == ["stopped early", "not run"]
    # As many rows at once as in the trial: on some CPUs the rounding depends on it.
    alone = swept.json("evaluate", "search.lr_good.seed1", "--rows", 9, *settings(resources__micro_batch=4))
    assert good["seeds"]["1"] == alone["nll"]
    again = swept.run(*swept.command, "--json")
    assert "Nothing to do" in again.err and json.loads(again.out) == swept.outcome


def test_the_winner_is_a_recipe_and_watching_a_trial_did_not_change_it(swept):
    trained = swept.json("train", swept.outcome["winner_recipe"], "--on", "local")
    assert trained["ref"] == "search-winner@12"
    assert trained["weights_sha256"] == weights_sha256(swept.weights("search.lr_good.seed0"))


def test_the_winner_keeps_its_method(bench):
    sweep = settings(objective__kind="mdlm", train__steps=1, sweep="{space: {train.lr: [0.01]}, seeds: [0]}")
    outcome = bench.json("sweep", bench.recipe, "--on", "local", *sweep, "--out", bench.folder / "best.yaml")
    assert load_recipe(outcome["winner_recipe"]).objective.kind == "mdlm"


def test_the_event_files_hold_all_that_a_trial_logs(swept):
    run = "search.lr_good.seed0"
    rows = swept.registry.get(run).history
    names = (
        "tau alpha_low alpha_high loss loss_variance grad_norm grad_variance tokens_per_second validation_nll"
    )
    tags = {tag.partition("/")[2]: tag for tag in events(swept, run).Tags()["tensors"]}
    for name in names.split():
        expected = [(row["step"], pytest.approx(row[name])) for row in rows if name in row]
        assert expected and scalars(swept, run, tags[name]) == expected, name
    logged = events(swept, run)
    assert [event.step for event in logged.Tensors("samples/2/text_summary")] == [8, 9, 12]
    start = parse_session_start_info_plugin_data(
        logged.SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
    )
    assert (start.hparams["lr"].string_value, start.hparams["tau"].number_value) == ("good", 0.05)


def test_the_logged_gradient_variance_is_that_of_the_batches(bench):
    seen, original = [], TrainState.peek_gradients

    def spy(*arguments):
        gradients = original(*arguments)
        seen.append(torch.cat([each.flatten() for each in gradients]).double())
        return gradients

    with mock.patch.object(TrainState, "peek_gradients", spy):
        bench.train("--until", 4, *settings(cadence__variance_batches=6, cadence__log_every=4))
    (row,), gradients = bench.registry.get("tiny").history, torch.stack(seen)
    variance = float(gradients.var(0).sum())
    assert len(gradients.unique(dim=0)) == 6 and row["grad_variance"] == pytest.approx(variance, rel=1e-4)
    signal = float(gradients.mean(0).square().sum()) - variance / 6
    assert row["grad_noise_ratio"] == pytest.approx(variance / signal, rel=1e-3)
    bench.train("--until", 4, "--name", "each", *settings(cadence__log_every=1))
    losses = torch.tensor([each["loss"] for each in bench.registry.get("each").history])
    assert row["loss_variance"] == pytest.approx(float(losses.diff().square().mean()) / 2, rel=1e-4)


def test_asha_spares_a_trial_that_is_still_in_its_curriculum(bench):
    hopeless = {"train.lr": [0.01, 1.0e-7], "objective.curriculum.steps": [6, 9]}
    outcome = bench.json("sweep", write_sweep(bench, hopeless, asha={"rungs": [9]}), "--on", "local")
    states = {tuple(each["labels"].values()): each["state"] for each in outcome["places"]}
    assert states[1.0e-7, 6] == "stopped early" and states[1.0e-7, 9] == "finished"
    page = Path(outcome["report"]).read_text()
    assert page.count("data:image/svg") == 6 and "The final bound" in page


def test_a_budget_stops_the_sweep_and_a_larger_one_goes_on(bench):
    recipe = write_sweep(bench, {"train.lr": {"named": {"<script>$x$": 0.01, "second": 0.02}}})
    spent = bench.run(
        "sweep", recipe, "--on", "local", "--json", *settings(sweep__budget__worker_hours="1.0e-9")
    )
    places = [(each["state"], each["step"]) for each in json.loads(spent.out)["places"]]
    assert spent.code == 1 and places == [("unfinished", 8), ("not run", None)]
    out = bench.folder / "best.yaml"
    whole = bench.json("sweep", recipe, "--on", "local", "--out", out)
    assert [each["state"] for each in whole["places"]] == ["finished"] * 2 and out.exists()
    assert "<script>" not in Path(whole["report"]).read_text()


@pytest.mark.slow
def test_tensorboard_serves_an_s3_root_live_with_hparams_and_no_doubled_curve(bench, bucket):
    bench.root, run = f"{bucket}/root", "search.lr_0.01.seed0"
    command = "sweep", write_sweep(bench, {"train.lr": [0.01]}), "--on", "local"
    # The run gets to step 10, and then its checkpoints after step 4 are lost.
    trial = "--name", run, *settings(cadence__keep=9)
    bench.train(*trial, "--until", 10)
    for checkpoint in bench.registry.get(run).checkpoints[1:]:
        bench.registry.get(run).store.delete(checkpoint.folder)

    server = bench.start("tensorboard", "--port", 0)
    url = wait_until(lambda: re.search(r"http://\S+", server.log.read_text()) or server.poll())[0]
    listening = [
        each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]

    def get(path, body=None):
        request = urllib.request.Request(url + path, body, {"Content-Type": "text/plain"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def steps():
        return board_name(run) in get("data/runs") and [
            row[1] for row in get(f"data/plugin/scalars/scalars?run={board_name(run)}&tag=train/loss")
        ]

    wait_until(lambda: board_name(run) in get("data/plugin/scalars/tags") and steps() == [2, 4, 6, 8, 10])
    outcome = bench.json(*command)
    wait_until(lambda: steps()[-1] == 12)
    assert steps() == [2, 4, 6, 8, 10, 12]
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    (group,) = get("data/plugin/hparams/session_groups", json.dumps(query).encode())["sessionGroups"]
    assert group["name"] == run and group["hparams"]["lr"] == 0.01
    first = min(group["metricValues"], key=lambda metric: metric["name"]["tag"])
    assert first["value"] == pytest.approx(outcome["places"][0]["nll"])
    assert bench.json("plan", outcome["winner_recipe"])["name"] == "search-winner"


@pytest.mark.slow
def test_on_ray_tune_a_killed_sweep_is_restored_and_a_stopped_trial_frees_its_workers(bench):
    # There is room for one trial, so the last can start only if the one before it lets go.
    rates = {"good": 0.01, "idle": 1.0e-7, "diverges": 6.0e37}
    recipe = write_sweep(bench, {"train.lr": {"named": rates}}, asha={"rungs": [60]}, concurrency=1)
    longer = settings(train__steps=61, cadence__validate_every=100)
    command, prefix, run = ("sweep", recipe, *longer), (*isolation(), PROGRAM), "search.lr_idle.seed0"
    bench.json(*command, "--on", "local", *settings(sweep__budget__trials=1))

    killed = bench.start(*command, prefix=prefix)
    bench.wait_for_step(killed, run, 4)
    children = psutil.Process(killed.pid).children(recursive=True)
    assert any("RayTrainWorker" in " ".join(child.cmdline()) for child in children)
    os.killpg(killed.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, children)))

    outcome = bench.finish(bench.start(*command, "--json", prefix=prefix))
    assert outcome.code == 0 and "Ray Tune: 2 trials" in outcome.err and f"Resuming {run}" in outcome.err, (
        outcome.err
    )
    assert [each["state"] for each in json.loads(outcome.out)["places"]] == [
        "finished",
        "stopped early",
        "diverged",
    ]
    twin = bench.train(*longer, *settings(train__lr="1.0e-7"), "--until", 60)
    assert twin["weights_sha256"] == weights_sha256(bench.weights(run))
    assert [step for step, _ in scalars(bench, run, "train/loss")][-1] == 60


@pytest.mark.slow
def test_on_slurm_it_is_a_job_array_with_the_same_outputs(bench, swept):
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, "slurm") as cluster:
        outcome = cluster.json(
            "sweep", eventful_sweep(bench), "--on", "slurm", *settings(resources__device="cpu")
        )
        assert (
            cluster.shell("squeue", "-h", "-r", "-t", "all", "-n", "search-trials", "-o", "%K")
            .split()
            .count("2")
        )
    (script,) = {path.resolve() for path in Path(bench.root).glob("launches/*/slurm/1_submission.sh")}
    assert "#SBATCH --array=0-2%1" in script.read_text()
    assert_eventful_outcome(bench, outcome)
    for run in ("search.lr_good.seed0", "search.lr_idle.seed0"):
        assert weights_sha256(bench.weights(run)) == weights_sha256(swept.weights(run))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["slurm", "ray"])
def test_on_a_cluster_shared_steps_come_first_and_groups_of_two_are_reused(bench, backend):
    command = (
        "sweep",
        write_sweep(bench, {"train.steps": [8, 12]}),
        "--workers",
        2,
        *settings(resources__device="cpu"),
    )
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, backend) as cluster:
        outcome = cluster.json(*command, "--on", backend)
    assert [each["state"] for each in outcome["places"]] == ["finished"] * 2
    assert [run.shared_steps for run in bench.registry.runs()] == [0, 8]
