"""One command outlasts the faults of a Ray cluster, and goes on under SLURM when the cluster is lost.

The faults share one test, so that the clusters start once and the undisturbed twin is trained once.
"""

import os
import shutil
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.backends.clusters.cluster import RAY_WORKER, Cluster
from tests.backends.clusters.scenes import ENDLESS, assert_as_if_undisturbed, wait_for_start
from tests.plugin.copied import copy_example
from tests.workbench import settings, wait_until

pytestmark = pytest.mark.slow


def kill_a_worker(cluster, command):
    cluster.processes(RAY_WORKER)[-1].kill()
    wait_for_start(cluster.bench, 2, command)
    assert "Restarting from the last checkpoint (retry 1 of" in command.log.read_text()


def drain_the_joined_node(cluster, command):
    """Ends the node as Kubernetes ends a pod, and returns the step at which the run saved."""
    bench = cluster.bench
    earlier = len(command.log.read_text())
    os.kill(int(cluster.environment["JOINED_NODE_PID"]), signal.SIGTERM)
    wait_until(lambda: "Waiting up to" in command.log.read_text()[earlier:] or command.poll() is not None)
    log = command.log.read_text()[earlier:]
    assert "Saved, in order to go on without a draining node" in log and "Restarting" not in log, log
    saved = bench.registry.get("tiny").step
    logged = EventAccumulator(f"{bench.root}/tensorboard/tiny").Reload().Scalars("train/loss")
    assert logged[-1].step == saved
    return saved


def lose_the_head(cluster, command):
    (server,) = (each for each in cluster.processes("gcs_server") if each.name() == "gcs_server")
    for process in (server, *cluster.processes(RAY_WORKER)):
        process.kill()
    wait_for_start(cluster.bench, 4, command)
    assert "Falling back to SLURM" in command.log.read_text()
    assert cluster.shell("squeue", "-h", "-o", "%j %T") == "tiny-train RUNNING"


@pytest.mark.longest
def test_a_plug_ins_run_outlasts_a_killed_worker_a_drained_node_and_a_lost_head_bit_for_bit(bench):
    plugin = copy_example(bench)
    source = plugin.read_text()
    laptop, node = bench.folder / "laptop", bench.folder / "node"
    site = settings(site__slurm={"setup": [f"export XDG_DATA_HOME={node}"]})
    arguments = "train", bench.recipe, "--name", "tiny", "--on", "ray,slurm", "--workers", 2, *ENDLESS, *site
    # Ray ends a draining node after 30 s by default, which a busy machine could miss.
    environment = {"XDG_DATA_HOME": str(node), "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300"}
    with Cluster(bench, "ray", "slurm", **environment) as cluster:
        # With the head taken, both workers start on the joined node.
        with cluster.blocking("head"):
            command = cluster.start(*arguments, XDG_DATA_HOME=str(laptop))
            wait_for_start(bench, 1, command)
            # From here on, the root has the only copy of the plug-in that a new worker could load.
            plugin.unlink()
            shutil.rmtree(laptop)
            kill_a_worker(cluster, command)
            saved = drain_the_joined_node(cluster, command)
        wait_for_start(bench, 3, command)
        # A launch enters the journal before it loads its checkpoint and says so.
        wait_until(lambda: "Resuming tiny" in command.log.read_text().rpartition("Waiting up to")[2])
        assert f"Resuming tiny at step {saved}." in command.log.read_text()

        lose_the_head(cluster, command)
        os.killpg(command.pid, signal.SIGINT)
        outcome = bench.finish(command)
        assert outcome.code == 130, outcome.err
        assert f"saved at step {bench.registry.get('tiny').step}" in outcome.err
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    assert not node.exists()
    assert bench.registry.get("tiny").record.method.title == "Cross-entropy"
    plugin.write_text(source)
    assert_as_if_undisturbed(bench)
