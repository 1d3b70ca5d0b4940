"""A plug-in reaches every process of a launch through the root, and needs no shared disk."""

import pytest

from tests.backends.clusters.cluster import Cluster
from tests.plugin.copied import copy_example
from tests.workbench import settings

pytestmark = pytest.mark.slow

SWEEP = settings(sweep="{space: {train.optimizer.beta: [0.5, 0.9]}, seeds: [0]}")


def submit_and_take_the_code_away(cluster, *arguments, **environment):
    """The jobs get neither the plug-in's file nor the user's data folder, which keeps a copy."""
    bench = cluster.bench
    plugin = copy_example(bench)
    own = {"XDG_DATA_HOME": str(bench.folder / "laptop"), **environment}
    cluster.json(arguments[0], bench.recipe, *arguments[1:], "--detach", **own)
    plugin.unlink()
    log = cluster.run("logs", "--follow").out
    assert log.strip().endswith("finished."), log


@pytest.mark.exhaustive
def test_on_slurm_from_preparing_to_the_report(bench):
    elsewhere = settings(site__slurm={"setup": [f"export XDG_DATA_HOME={bench.folder / 'node'}"]})
    with Cluster(bench, "slurm") as cluster:
        command = "reproduce", "--on", "slurm", "--workers", 2, *settings(distill="null")
        submit_and_take_the_code_away(cluster, *command, *elsewhere)
    assert "Cross-entropy" in bench.registry.root.read("report.html").decode()


@pytest.mark.exhaustive
def test_in_a_sweep_through_rays_job_server(bench):
    with Cluster(bench, "ray", XDG_DATA_HOME=str(bench.folder / "node")) as cluster:
        server = cluster.environment["RAY_API_SERVER_ADDRESS"]
        submit_and_take_the_code_away(cluster, "sweep", *SWEEP, RAY_ADDRESS=server)
    assert [bool(run.finished) for run in bench.registry.runs()] == [True, True]
    assert b"cross-entropy" in bench.registry.root.read("sweeps/idea/winner.yaml")
