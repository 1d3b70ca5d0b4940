"""The example plug-in reaches workers through the root alone."""

import shutil

import pytest

from tests.clusters.cluster import Cluster
from tests.plugin.copied import copy_example

pytestmark = pytest.mark.exhaustive


def test_it_starts_on_ray_and_goes_on_under_slurm_with_its_file_gone(bench):
    plugin = copy_example(bench)
    source, command = plugin.read_text(), ("train", bench.recipe, "--workers", 2, "--detach")
    expected = bench.train("--workers", 2, "--name", "whole")["weights_sha256"]
    with Cluster(bench, "ray", "slurm", XDG_DATA_HOME=str(bench.folder / "nodes")) as cluster:
        job_server = {"RAY_ADDRESS": cluster.environment["RAY_API_SERVER_ADDRESS"]}
        for place, environment in ((("ray", "--until", 5), job_server), (("slurm",), {})):
            plugin.write_text(source)
            home = bench.folder / "laptop"
            cluster.json(*command, "--on", *place, XDG_DATA_HOME=str(home), **environment)
            plugin.unlink()
            shutil.rmtree(home)
            followed = cluster.run("logs", "--follow", **environment)
            assert followed.code == 0, followed.out + followed.err
    run = bench.registry.get("idea")
    assert len(run.launches) == 2 and run.finished.weights_sha256 == expected
