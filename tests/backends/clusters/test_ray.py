"""A real two-node Ray cluster."""

import json
import os
import signal

import pytest

from tests.backends.clusters.cluster import RAY_WORKER, Cluster
from tests.backends.clusters.scenes import (
    AWKWARD,
    ENDLESS,
    assert_as_if_undisturbed,
    undisturbed,
    wait_for_start,
)
from tests.workbench import settings, wait_until

pytestmark = pytest.mark.slow


def test_a_fixed_cluster_refuses_too_many_workers_and_a_wrong_token(bench):
    with Cluster(bench, "ray") as cluster:
        wrong = cluster.run("doctor", "--on", "ray", "--json", RAY_AUTH_TOKEN="not-the-token")
        problems = [each for each in json.loads(wrong.out)["findings"] if each["state"] == "problem"]
        assert wrong.code == 1 and [each["check"] for each in problems] == ["Ray"]
        assert "RAY_AUTH_TOKEN" in problems[0]["fix"]
        crowd = cluster.run("train", bench.recipe, "--workers", 5)
        assert crowd.code == 2 and "5 CPU workers cannot fit: the Ray cluster has 4 CPUs" in crowd.err
        paper = cluster.run("doctor", "owt", "--on", "ray")
        assert paper.code == 1 and "1 GPU worker cannot fit" in paper.out


@pytest.mark.exhaustive
def test_a_killed_worker_and_a_killed_driver_change_no_bit(bench):
    command = "train", bench.recipe, "--workers", 2, *ENDLESS
    with Cluster(bench, "ray") as cluster:
        driver = cluster.start(*command)
        wait_for_start(bench, 1, driver)
        cluster.processes(RAY_WORKER)[-1].kill()
        wait_for_start(bench, 2, driver)
        assert "Restarting from the last checkpoint" in driver.log.read_text()
        driver.kill()
        wait_until(lambda: not cluster.processes(RAY_WORKER))
        assert [each["state"] for each in bench.json("status")["launches"]] == ["lost"]

        # This time through the job server, as from a laptop.
        cluster.json(*command, "--detach", RAY_ADDRESS=cluster.environment["RAY_API_SERVER_ADDRESS"])
        wait_for_start(bench, 3)
        assert [each["state"] for each in bench.json("cancel")["launches"]] == ["cancelled"]
        assert f"saved at step {bench.registry.get('tiny').step}" in bench.run("logs").out
        wait_until(lambda: not cluster.processes(RAY_WORKER))
    assert_as_if_undisturbed(bench)


@pytest.mark.exhaustive
def test_a_lost_node_and_ray_job_stop_change_no_bit_and_a_lost_head_falls_back(bench):
    bench.root = str(bench.folder / AWKWARD)
    command = "train", bench.recipe, "--workers", 2, *ENDLESS
    with Cluster(bench, "ray", "slurm") as cluster:
        server = cluster.environment["RAY_API_SERVER_ADDRESS"]
        with cluster.blocking("head"):
            (job,) = cluster.json(*command, "--detach", RAY_ADDRESS=server)["jobs"].values()
            wait_for_start(bench, 1)
            os.kill(int(cluster.environment["JOINED_NODE_PID"]), signal.SIGKILL)
            wait_until(lambda: "Waiting up to 30 min for 2 CPU workers" in bench.run("logs").out)
        wait_for_start(bench, 2)
        cluster.shell("ray", "job", "stop", job)
        assert (
            f"stopped. stopped and saved at step {bench.registry.get('tiny').step}" in bench.run("logs").out
        )

        driver = cluster.start(*command, "--on", "ray,slurm")
        wait_for_start(bench, 3, driver)
        (head,) = (each for each in cluster.processes("gcs_server") if each.name() == "gcs_server")
        head.kill()
        wait_for_start(bench, 4, driver)
        assert "Falling back to SLURM" in driver.log.read_text()
        cluster.json("cancel")
    assert not list(bench.folder.rglob("hacked"))
    assert_as_if_undisturbed(bench)


def assert_saw_each_batch_once(bench, *arguments):
    """On other workers only the rounding differs, and a step's loss is that of its own batch and noise."""
    ours, theirs = (bench.registry.get(name).history for name in ("tiny", undisturbed(bench, *arguments)))
    assert [row["step"] for row in ours] == list(range(1, len(theirs) + 1))
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], rel=1e-3)
    assert len({round(row["loss"], 1) for row in ours}) > 5


GENTLE = settings(model__dropout=0, train__lr="1.0e-4")


@pytest.mark.exhaustive
def test_a_run_begun_on_ray_with_two_workers_falls_back_to_slurm_with_three(bench):
    site = settings(site__ray__retries=0, site__slurm__workers_per_node=2, resources__min_workers=2)
    with Cluster(bench, "ray", "slurm") as cluster, cluster.blocking("joined"):
        driver = cluster.start("train", bench.recipe, "--workers", 3, *ENDLESS, *GENTLE, *site)
        assert wait_for_start(bench, 1, driver) == 2
        cluster.processes(RAY_WORKER)[0].kill()
        assert wait_for_start(bench, 2, driver) == 3
        assert cluster.shell("squeue", "-h", "-o", "%D") == "2"
        os.killpg(driver.pid, signal.SIGINT)
        outcome = bench.finish(driver)
        assert outcome.code == 130 and f"saved at step {bench.registry.get('tiny').step}" in outcome.err
        assert "Falling back to SLURM" in outcome.err and "used up its 0 retries" in outcome.err
        wait_until(lambda: not cluster.shell("squeue", "-h"))

        end = bench.registry.get("tiny").step + 3
        last = cluster.json(
            "train", bench.recipe, "--workers", 3, "--on", "slurm", *ENDLESS, *GENTLE, "--until", end
        )
        assert last["step"] == end
    assert_saw_each_batch_once(bench, *GENTLE)


@pytest.mark.exhaustive
def test_an_elastic_run_grows_without_redoing_a_step_and_an_error_does_not_fall_back(bench):
    site = settings(site__ray__grow_after_minutes=0, site__slurm="{}", resources__min_workers=1)
    with Cluster(bench, "ray", "slurm") as cluster:
        with cluster.blocking("joined"):
            with cluster.blocking("head"):
                no_room = settings(site__ray__wait_minutes=0, site__slurm="{}")
                outcome = cluster.run("train", bench.recipe, "--name", "moved", *no_room)
                assert outcome.code == 0 and "no room for 1 CPU worker" in outcome.err, outcome.err
            driver = cluster.start("train", bench.recipe, "--workers", 3, *ENDLESS, *GENTLE, *site)
            assert wait_for_start(bench, 1, driver) == 2
        wait_until(lambda: "Starting 3 CPU workers" in driver.log.read_text())
        run = bench.registry.get("tiny")
        assert "Saved, in order to go on" in driver.log.read_text()
        assert "Restarting" not in driver.log.read_text()
        # The new workers will find nothing to resume from, which no other backend would either.
        run.store.delete("checkpoints")
        outcome = bench.finish(driver)
        assert outcome.code == 1 and "every checkpoint of run tiny is damaged" in outcome.err
        assert "Falling back" not in outcome.err and "Restarting" not in outcome.err
