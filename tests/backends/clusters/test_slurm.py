"""A real two-node SLURM."""

import contextlib
import signal
import time

import psutil
import pytest
import torch

from tests.backends.clusters.cluster import CHECKOUT, Cluster, ranks_among
from tests.backends.clusters.scenes import (
    AWKWARD,
    ENDLESS,
    assert_as_if_undisturbed,
    assert_whole_graph,
    latest_launch,
    scaled_owt,
    wait_for_start,
)
from tests.workbench import has_ended, settings, wait_until

pytestmark = pytest.mark.slow

TWO_NODES = "--on", "slurm", "--workers", 2, *settings(site__slurm__workers_per_node=1)


@pytest.mark.exhaustive
def test_sbatch_takes_the_scaled_experiment_to_its_report_after_the_user_has_logged_out(bench):
    # Neither the command nor its jobs can import Ray.
    (bench.folder / "no-ray").mkdir()
    (bench.folder / "no-ray/ray.py").write_text("raise ImportError('Ray is not installed')")
    site = bench.folder / "site.yaml"
    site.write_text(f"slurm:\n  folder: |-\n    {AWKWARD}\n  setup: ['echo \"$SLURM_JOB_NAME\" >> set-up']\n")
    with Cluster(bench, "minio", "slurm", WITH_ACCOUNTING="1") as cluster:
        further = settings(distill__also="moment-matching")
        command = "reproduce", *scaled_owt(bench), *further, *TWO_NODES, "--site", site
        user = cluster.start(*command, PYTHONPATH=str(bench.folder / "no-ray"))
        wait_until(lambda: "logging out" in user.log.read_text() or user.poll() is not None)
        user.send_signal(signal.SIGHUP)
        assert "which goes on" in bench.finish(user).err

        back = cluster.run(*command)
        assert back.code == 0 and "submitted already" in back.err and "Held-out" in back.out, back.err
        assert_whole_graph(cluster, workers=2, further=["owt-web-tiny-mm1"])
        stages = [f"owt-web-tiny-{stage}" for stage in ("prepare", "train", "distill", "evaluate", "report")]
        assert (bench.folder / "set-up").read_text().split() == stages
        nodes = wait_until(lambda: cluster.shell("sacct", "-nPX", "-o", "NNodes").split()[:4])
        assert nodes == ["1", "2", "2", "2"]


def reach_the_time_limit(cluster, job):
    """Has SLURM warn the job of its limit. That is lowered only now, as a job may be slow to start."""
    # SLURM looks at the limits every 30 s, and wakes a job before it warns it. Until then it needs no CPU.
    for rank in ranks_among(cluster.processes("submitit.core")):
        rank.suspend()
    # The warning is due an hour ahead, so nothing else can end the job while the test waits.
    cluster.shell("scontrol", "update", f"job={job}", "TimeLimit=60")
    wait_until(lambda: "Restarts=1" in cluster.shell("scontrol", "show", "job", job))
    cluster.shell("scontrol", "update", f"job={job}", "TimeLimit=600")


def test_a_real_time_limit_a_pre_emption_and_a_killed_worker_requeue_and_a_cancel_does_not(bench):
    with Cluster(bench, "slurm") as cluster:
        bench.json("prepare", "--recipe", bench.recipe)
        command = (
            "train",
            bench.recipe,
            *TWO_NODES,
            *ENDLESS,
            *settings(
                site__slurm="{minutes: 600, save_seconds: 3600, retries: 1, setup: [set -euo pipefail]}"
            ),
        )
        (job,) = cluster.json(*command, "--detach", SBATCH_EXPORT="NONE", SBATCH_NO_REQUEUE="1")[
            "jobs"
        ].values()
        wait_for_start(bench, 1)
        wait_until(lambda: f"job {job}: train tiny: 0%" in cluster.json("status")["launches"][0]["detail"])
        other = cluster.run("train", bench.recipe, "--on", "local", *ENDLESS)
        assert other.code == 2 and "duo-scale cancel tiny" in other.err

        reach_the_time_limit(cluster, job)
        wait_for_start(bench, 2)
        cluster.shell("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_for_start(bench, 3)
        ranks_among(cluster.processes("submitit.core"))[-1].kill()
        wait_for_start(bench, 4)
        cluster.shell("scancel", job)
        wait_until(lambda: not cluster.shell("squeue", "-h"))

        assert [each["state"] for each in cluster.json("status")["launches"]] == ["cancelled"]
        log = cluster.run("logs").out
    assert (
        log.count("stopped and saved at step") == 3
        and f"saved at step {bench.registry.get('tiny').step}." in log
    )
    assert log.count("reached its time limit") == 1 and "retry 1 of 1" in log and "stays so" in log
    assert_as_if_undisturbed(bench)


@pytest.mark.exhaustive
def test_a_real_time_limit_requeues_even_a_job_that_hangs(bench):
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, "slurm", WITH_PREEMPT_SIGNAL="1") as cluster:
        cluster.json(
            "train", bench.recipe, *TWO_NODES, *ENDLESS, *settings(site__slurm__minutes=2), "--detach"
        )
        wait_for_start(bench, 1)
        ranks = ranks_among(cluster.processes("submitit.core"))
        hanging = next(rank for rank in ranks if rank.environ()["SLURM_PROCID"] == "1")
        # SLURM wakes a job before it warns it.
        with contextlib.suppress(psutil.NoSuchProcess):
            while not has_ended(hanging):
                hanging.suspend()
                time.sleep(0.003)
        wait_for_start(bench, 2)
        cluster.shell("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_for_start(bench, 3)
        cluster.json("cancel")
        log = cluster.run("logs").out
    assert (
        "reached its time limit" in log and "retry" not in log and log.count("Job 1 stopped and saved") == 2
    )
    assert_as_if_undisturbed(bench)


def test_failures_end_the_chain_and_say_why(bench):
    with Cluster(bench, "slurm") as cluster:
        slurm = bench.recipe, "--on", "slurm"
        bench.json("prepare", "--recipe", bench.recipe)

        # Ray is not there, so this also falls back.
        diverging = "reproduce", bench.recipe, "--on", "ray,slurm", *settings(train__lr="6.0e+37")
        outcome = cluster.run(*diverging, RAY_ADDRESS="127.0.0.1:1")
        assert "Falling back to SLURM" in outcome.err and "unreachable at 127.0.0.1:1" in outcome.err
        assert outcome.code == 1 and "is not finite" in outcome.err.splitlines()[-1]
        wait_until(lambda: not cluster.shell("squeue", "-h"))
        assert len(bench.registry.get("tiny").launches) == 1

        broken = settings(site__slurm__setup="['echo no such module; exit 7']")
        outcome = cluster.run("train", *slurm, "--name", "broken", *broken)
        assert outcome.code == 1 and "ended as FAILED" in outcome.err and "no such module" in outcome.err

        outcome = cluster.run(
            "reproduce", *slurm, "--name", "big", *settings(site__slurm__cpu_jobs__constraint="absent")
        )
        assert outcome.code == 2 and "SLURM refused job big-report" in outcome.err
        wait_until(lambda: not cluster.shell("squeue", "-h"))

        held = settings(site__slurm__options="{hold: true}")
        cluster.json("reproduce", *slurm, "--name", "held", "--detach", *held)
        (waiting,) = cluster.json("status", "held-dcd2")["launches"]
        assert waiting["state"] == "queued" and "JobHeld" in waiting["detail"]
        cluster.json("cancel", "held")
        assert latest_launch(bench).ending().state == "cancelled" and not cluster.shell("squeue", "-h")


@pytest.mark.exhaustive
def test_what_the_profile_leaves_open_comes_from_the_cluster(bench):
    with Cluster(bench, "slurm") as cluster:
        script = cluster.json("reproduce", "owt", "--on", "slurm", "--workers", 4, "--dry-run")["scripts"][
            "owt-train"
        ]
        assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:2"} < set(script.splitlines())
        crowd = cluster.run("reproduce", "owt", "--on", "slurm", "--workers", 8)
        assert crowd.code == 2 and "need 4 nodes, and partition main has 2" in crowd.err

        # It is the paper's workers that must fit, and not as many on CPUs.
        for recipe in ((), ("owt",)):
            crowd = cluster.run("doctor", *recipe, "--on", "slurm", "--workers", 16)
            assert crowd.code == 1 and "16 GPU workers cannot fit" in crowd.out
        assert (
            "accept 16 CPU workers"
            in cluster.run("doctor", bench.recipe, "--on", "slurm", "--workers", 16).out
        )
        if torch.version.cuda is None:
            for command in ("doctor", "reproduce"):
                refused = cluster.run(command, "owt", "--on", "slurm", "--workers", 4)
                assert refused.code and "built without CUDA" in refused.out + refused.err
        # This cluster has no such partition, and is not asked.
        site = "--site", CHECKOUT / "jobs/sites/slurm.yaml"
        scripts = cluster.json("reproduce", "owt", *site, "--workers", 64, "--dry-run")["scripts"]
        assert "#SBATCH --nodes=8" in scripts["owt-train"]
        ill = cluster.run("doctor", "--on", "slurm", *settings(site__slurm__constraint="h100"))
        assert ill.code == 1 and "Invalid feature" in ill.out
