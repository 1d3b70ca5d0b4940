"""Ray's own autoscalers, on a cluster that starts with no workers."""

import json
import shutil
import sys

import pytest

from tests.backends.clusters.cluster import CHECKOUT, RAY_WORKER, Cluster
from tests.backends.clusters.scenes import ENDLESS, assert_whole_graph, scaled_owt, wait_for_start
from tests.workbench import has_ended, settings, wait_until

pytestmark = pytest.mark.slow

SUBMIT = "ray", "job", "submit", "--runtime-env", "jobs/runtime-env.yaml", "--", "python", "reproduce.py"


def worker_nodes(cluster):
    return sum(process.name() == "raylet" for process in cluster.processes("raylet")) - 1


def test_ray_job_submit_grows_a_cluster_from_nothing_to_its_report(bench):
    with Cluster(bench, "minio", "ray", WITH_AUTOSCALER="2") as cluster:
        assert worker_nodes(cluster) == 0
        output = cluster.shell("env", "-C", CHECKOUT, *SUBMIT, *scaled_owt(bench, "auto"), "--workers", 2)
        assert "Using CPUs, as the Ray cluster has no GPUs and its autoscaler adds none" in output
        assert "All-reduce among 2 workers" in output and "Held-out perplexity bound" in output
        assert worker_nodes(cluster) == 2
        assert_whole_graph(cluster, workers=2)


@pytest.mark.exhaustive
def test_a_sweep_grows_a_cluster_to_its_limit(bench):
    with Cluster(bench, "minio", "ray", WITH_AUTOSCALER="2") as cluster:
        sweep = settings(sweep="{space: {train.lr: [0.01, 0.02, 0.03]}, seeds: [0]}")
        outcome = cluster.run("sweep", bench.recipe, *sweep, "--json")
        assert outcome.code == 0 and len(json.loads(outcome.out)["places"]) == 3, outcome.err
        assert worker_nodes(cluster) == 3


# The choice alone: these GPUs are only claimed, and no worker could use them.
CHOICE = """
import os
from duo_scale.config.recipe import Resources
from duo_scale.config.site import RaySite
from duo_scale.backends.ray.driver import Driver

print(Driver(os.environ["RAY_ADDRESS"]).call("scaling.scale_up", Resources(), 1, RaySite()))
"""


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.exhaustive
def test_auto_waits_for_gpus_that_have_not_started_and_too_many_are_refused(bench, version):
    with Cluster(bench, "ray", WITH_AUTOSCALER=version, NODE_GPUS="4") as cluster:
        assert cluster.shell(sys.executable, "-c", CHOICE) == "4 GPU workers"
        # A run asks for no more workers than its batch has rows.
        wide = settings(resources__device="cuda", train__batch=16)
        crowd = cluster.run("train", bench.recipe, "--workers", 16, *wide)
        assert crowd.code == 2 and "16 GPU workers cannot fit" in crowd.err
        assert "no autoscaler will add enough" in crowd.err


def drain_the_node_of(cluster, worker):
    """Runs a node's own script. As on a machine of its own, it sees no other node's workers."""
    pgrep = cluster.bench.folder / "bin/pgrep"
    pgrep.parent.mkdir()
    pgrep.write_text(f'#!/bin/sh\nexec {shutil.which("pgrep")} --parent {worker.ppid()} "$@"\n')
    pgrep.chmod(0o755)
    path = f"PATH={pgrep.parent}:{cluster.environment['PATH']}"
    node = worker.environ()["RAY_CLOUD_INSTANCE_ID"]
    cluster.shell("env", path, CHECKOUT / "infra/node/duo-scale-drain", f"--node-id={node}")


@pytest.mark.exhaustive
def test_an_elastic_run_starts_from_nothing_and_a_drained_node_is_replaced(bench):
    elastic = settings(resources__min_workers=1, site__ray__grow_after_minutes=0)
    with Cluster(bench, "ray", WITH_AUTOSCALER="2") as cluster:
        driver = cluster.start("train", bench.recipe, "--workers", 2, *ENDLESS, *elastic)
        wait_until(lambda: "Starting 2 CPU workers" in driver.log.read_text())
        wait_for_start(bench, driver.log.read_text().count("Starting "), driver)
        worker = cluster.processes(RAY_WORKER)[0]
        drain_the_node_of(cluster, worker)
        assert has_ended(worker)
        wait_until(lambda: "without a draining node" in driver.log.read_text())
        wait_until(lambda: "Starting 2" in driver.log.read_text().partition("without a draining node")[2])
        assert "Restarting" not in driver.log.read_text()
