"""Profiles, scripts, refusals, and watching a local run from another terminal."""

import errno
import os
import shlex
import socket
import subprocess
from unittest import mock

import pytest
import torch

from duo_scale.backends.messages import explain
from duo_scale.backends.ray.backend import RayBackend
from duo_scale.backends.ray.capacity import Capacity
from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.backend import SlurmBackend
from duo_scale.config.recipe import Resources
from duo_scale.config.site import load_site
from duo_scale.errors import (
    DuoScaleError,
    NonFiniteError,
    RayRefusedError,
    RayUnavailableError,
    WorkerLostError,
)
from duo_scale.recipes.options import resolve_recipe
from tests.backends.clusters.cluster import CHECKOUT
from tests.backends.clusters.scenes import AWKWARD, ENDLESS, latest_launch, wait_for_start
from tests.workbench import settings


@pytest.fixture(autouse=True)
def far_from_slurm(monkeypatch):
    """A developer's machine may be a login node."""
    monkeypatch.setattr(commands, "is_installed", lambda: False)


def directives(script):
    words = (shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH"))
    return dict(word.removeprefix("--").partition("=")[::2] for word in words)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine could begin")
@pytest.mark.parametrize("recipe", ["owt", "lm1b"])
def test_without_a_gpu_the_plan_is_printed_and_nothing_is_fetched_or_written(bench, recipe):
    with mock.patch.object(socket.socket, "connect", side_effect=AssertionError("used the network")):
        outcome = bench.run("reproduce", recipe)
    assert outcome.code == 2 and not os.path.exists(bench.root)
    assert all(text in outcome.err for text in ("GPU hours", "5 rounds", "RAY_ADDRESS", "--on slurm"))


def test_make_passes_its_values_on_as_text(tmp_path):
    (tmp_path / "duo-scale").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "duo-scale").chmod(0o755)
    # The ARGS of an outer `make test` would otherwise be inherited.
    values = ["ARGS=", *(f"{name}={AWKWARD}" for name in ("ROOT", "SITE", "DATA"))]
    command = "make", "-s", "-o", "install", f"BIN={tmp_path}", "reproduce-lm1b", "SCALE=tiny", *values
    words = subprocess.run(
        command, cwd=CHECKOUT, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert words == [
        "reproduce",
        "lm1b",
        "--root",
        AWKWARD,
        "--site",
        AWKWARD,
        "--data",
        AWKWARD,
        "--scale",
        "tiny",
    ]


@pytest.mark.parametrize("scale", ["tiny", "small"])
def test_a_scaled_recipe_keeps_the_method_and_reads_little(scale):
    whole, small = (resolve_recipe("owt", [], None, None, None, each) for each in (None, scale))
    assert small.name == f"owt-{scale}" and small.scale == scale
    assert small.curriculum.steps * 2 == small.train.steps <= 2000
    assert (small.distill.rounds, small.distill.window) == (5, whole.distill.window)
    assert small.evaluate.zero_shot.keys() == whole.evaluate.zero_shot.keys()
    assert all(each[0].limit for each in (small.data.train, *small.evaluate.zero_shot.values()))
    assert (small.model == whole.model) == (scale == "small")


def test_a_dry_run_prints_the_chain_for_a_profile_and_writes_nothing(bench):
    site = "--site", CHECKOUT / "jobs/sites/slurm.yaml"
    scripts = bench.json("reproduce", "owt", *site, "--workers", 64, "--dry-run")["scripts"]
    assert list(scripts) == [
        f"owt-{stage}" for stage in ("prepare", "train", "distill", "evaluate", "report")
    ]
    prepare, train = (directives(scripts[name]) for name in ("owt-prepare", "owt-train"))
    expected = {
        "partition": "gpu",
        "account": "my-project",
        "qos": "normal",
        "constraint": "h100",
        "nodes": "8",
    }
    expected |= {"gres": "gpu:8", "ntasks": "64", "mem": "256G", "time": "1440", "signal": "USR2@300"}
    assert train.items() >= {**expected, "dependency": "afterok:ID_OF_PREPARE", "mail-type": "FAIL"}.items()
    assert (prepare["partition"], prepare["account"]) == ("cpu", "my-project")
    assert not prepare.keys() & {"gres", "constraint", "qos", "dependency"}
    assert "module load gcc" in scripts["owt-train"] and not os.path.exists(bench.root)
    for script in scripts.values():
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    typed = bench.json("reproduce", "owt", *site, "--set", "site.slurm.gpu_type=a100", "--dry-run")["scripts"]
    assert directives(typed["owt-train"])["gres"] == "gpu:a100:8"


def test_a_stage_asks_for_no_more_workers_than_its_batch_has_rows(bench):
    site = "--site", CHECKOUT / "jobs/sites/slurm.yaml"
    scripts = bench.json("reproduce", "owt", *site, "--workers", 256, "--dry-run")["scripts"]
    asked = [directives(scripts[f"owt-{stage}"]) for stage in ("train", "distill", "evaluate")]
    assert [(each["ntasks"], each["nodes"]) for each in asked] == [
        ("256", "32"),
        ("128", "16"),
        ("256", "32"),
    ]


def test_a_plan_takes_its_hardware_from_the_site_and_warns_of_frequent_saves(bench):
    site = "--site", CHECKOUT / "jobs/sites/slurm.yaml", *settings(site__slurm__gpus_per_node=4)
    hardware = bench.json("plan", "owt", *site, *settings(site__slurm__gpu_type="a100_40gb"))["hardware"]
    assert (hardware["workers"], hardware["nodes"], hardware["gpu"]["gigabytes"]) == (4, 1, 40)
    wide = bench.json("plan", "owt", *site, "--workers", 64, *settings(cadence__checkpoint_every=1000))
    assert wide["hardware"]["mesh"] == [16, 4] and "checkpoint_minutes" in " ".join(wide["warnings"])
    by_clock = bench.json("plan", "owt", *site, "--workers", 64)
    assert "checkpoint_minutes" not in " ".join(by_clock["warnings"])


def test_a_rehearsal_can_be_prepared_beforehand(bench):
    bench.json("prepare", "--recipe", bench.recipe, "--scale", "tiny")
    dry = "reproduce", bench.recipe, "--on", "slurm", "--dry-run"
    assert "tiny-tiny-prepare" not in bench.json(*dry, "--scale", "tiny")["scripts"]
    assert "tiny-prepare" in bench.json(*dry)["scripts"]


def test_only_what_is_left_is_submitted(reproduced):
    dry = "reproduce", reproduced.recipe, "--on", "slurm", "--dry-run"
    assert reproduced.json(*dry)["scripts"] == {}
    more = reproduced.json(*dry, *settings(evaluate__sample_steps="[77]"))["scripts"]
    assert list(more) == ["tiny-evaluate", "tiny-report"]


def test_every_shipped_profile_loads():
    sites = [load_site(str(path)) for path in (CHECKOUT / "jobs/sites").glob("*.yaml")]
    assert sites and all(site.slurm.partition for site in sites)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (settings(site__slurm__partiton="gpu"), "did you mean partition?"),
        (settings(site__slurm__partition=r'"a\n#SBATCH --uid=0"'), "one line of text"),
        (settings(site__slurm__options="{dep: 3}"), "sets --dependency itself"),
        (settings(site__slurm__options="{'a b': 3}"), "long option of sbatch"),
        (settings(site__slurm__setup="[export HF_TOKEN=hf_abcdefgh]"), "would write a secret"),
        (settings(site__slurm__setup="[aws configure set key test-secret]"), "would write a secret"),
        (settings(site__slurm__folder="100%j"), "set site.slurm.folder"),
        (settings(site__ray__address="http://me:hf_abcdefgh@head:8265"), "holds a password"),
        (settings(resources__workers=2, resources__min_workers=3), "min_workers (3) is above"),
        (["--name", "$(id)"], "cannot name a run"),
        (["--site", "absent.yaml"], "cannot read absent.yaml"),
        (["--on", "local"], "needs --on slurm"),
        (["--on", "ray,slurm"], "needs a Ray cluster"),
        (["--on", "ray", *settings(site__ray__address="ray://head:10001")], "Ray Client"),
    ],
)
def test_a_bad_request_is_refused_without_repeating_a_secret(bench, arguments, message):
    outcome = bench.run("train", bench.recipe, "--on", "slurm", "--dry-run", *arguments)
    assert outcome.code == 2 and message in outcome.err
    assert "hf_abcdefgh" not in outcome.err and "test-secret" not in outcome.err


@pytest.mark.parametrize(
    "now, wanted, spec",
    [
        ({"CPU": 64, "GPU": 16}, {}, "16 GPU workers"),
        ({"CPU": 64}, {}, "2 CPU workers"),
        ({"CPU": 4, "GPU": 8}, {"workers": 16, "min_workers": 8}, "8 to 16 GPU workers"),
        ({"CPU": 4, "GPU": 8}, {"workers": 16}, "has 8 GPUs"),
        ({"CPU": 64}, {"device": "cuda"}, "has 0 GPUs"),
    ],
)
def test_a_fixed_ray_cluster_gives_what_it_has(now, wanted, spec):
    try:
        answer = str(Capacity(now, may_grow=False).spec(Resources(**wanted)))
    except RayRefusedError as error:
        answer = str(error)
    assert spec in answer


@pytest.mark.parametrize(
    "error, is_curable",
    [
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), True),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("shapes cannot be multiplied"), False),
        (KeyError("gloo"), False),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (FileNotFoundError(errno.ENOENT, "No such file"), False),
    ],
)
def test_only_a_fault_of_the_cluster_is_worth_a_restart(error, is_curable):
    assert type(explain(error, "worker 0")) is (WorkerLostError if is_curable else DuoScaleError)


@pytest.mark.parametrize("error, falls_back", [(RayUnavailableError, True), (NonFiniteError, False)])
def test_only_rays_own_failure_falls_back(bench, monkeypatch, error, falls_back):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with (
        mock.patch.object(RayBackend, "connect", side_effect=error("no")),
        mock.patch.object(SlurmBackend, "check"),
        mock.patch.object(SlurmBackend, "start", side_effect=DuoScaleError("no")) as submit,
    ):
        assert bench.run("train", bench.recipe, "--on", "ray,slurm").code == 1
    assert submit.called == falls_back


def test_a_crash_is_kept_for_logs_without_the_secret_that_it_quotes(bench):
    crash = mock.patch("duo_scale.tasks.run.run_stage", side_effect=ValueError("bad key test-secret"))
    with crash, pytest.raises(ValueError):
        bench.run("train", bench.recipe, "--on", "local")
    assert "ValueError: bad key [secret]" in bench.run("logs", "tiny").out
    assert [each["state"] for each in bench.json("status")["launches"]] == ["failed"]
    assert (
        "failed  duo-scale crashed: ValueError: bad key [secret] (mock.py, line " in bench.run("status").out
    )
    bench.train()
    assert not bench.json("status")["launches"]
    assert bench.run("logs", "other").code == 2 and bench.json("cancel") == {"launches": []}


@pytest.mark.slow
def test_a_local_run_is_watched_and_cancelled_from_another_terminal(anywhere):
    bench = anywhere
    driver = bench.start("train", bench.recipe, "--on", "local", *ENDLESS)
    wait_for_start(bench, 1, driver)
    watcher = bench.start("logs", "--follow")
    (running,) = bench.json("status")["launches"]
    assert (running["state"], running["launch"]) == ("running", latest_launch(bench).id)
    assert [each["state"] for each in bench.json("cancel", "tiny")["launches"]] == ["cancelled"]
    saved = f"saved at step {bench.registry.get('tiny').step}"
    outcome = bench.finish(driver)
    assert outcome.code == 130 and saved in outcome.err
    assert f"cancelled. stopped and {saved}" in bench.finish(watcher).out


def test_doctor_names_a_fix_for_each_problem(bench):
    assert bench.json("doctor")["ok"]
    outcome = bench.run("doctor", "--root", bench.text, *settings(site__slurm="{}"))
    assert outcome.code == 1 and "a store needs a folder" in outcome.out and "at a login node" in outcome.out
    with mock.patch("importlib.metadata.version", return_value="0.1"):
        assert "fix: pip install 'torch>=2.11'" in bench.run("doctor").out
