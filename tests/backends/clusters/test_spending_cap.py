"""No backend starts again what the spending cap has stopped."""

import pytest

from duo_scale.registry.spending import spending_of
from tests.backends.clusters.cluster import Cluster
from tests.backends.clusters.scenes import ENDLESS, latest_launch, wait_for_start
from tests.sweeps.scenes import write_sweep
from tests.workbench import settings, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def cap_of(seconds):
    return settings(resources__max_gpu_hours=seconds / 3600)


def test_slurm_counts_over_a_requeue_and_does_not_requeue_at_the_cap(bench):
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, "slurm") as cluster:
        command = cluster.start("train", bench.recipe, "--on", "slurm", *ENDLESS, *cap_of(40))
        wait_for_start(bench, 1, command)
        cluster.shell("scancel", "--signal=USR2", "1")
        outcome = bench.finish(command)
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    assert outcome.code == 3 and "spending cap is reached" in outcome.err, outcome.err
    run = bench.registry.get("tiny")
    first, second = (part.seconds for part in spending_of(run))
    assert len(run.launches) == 2 and max(first, second) < 40 <= first + second
    assert latest_launch(bench).ending().state == "stopped"


def test_ray_ends_a_whole_sweep_at_the_cap(bench):
    sweep = write_sweep(bench, {"train.lr": [0.01, 0.02]}, concurrency=1)
    with Cluster(bench) as isolated:
        outcome = isolated.run("sweep", sweep, "--on", "ray", *ENDLESS, *cap_of(10))
    assert outcome.code == 3 and "spending cap is reached" in outcome.err, outcome.err
    (run,) = bench.registry.runs()
    assert len(run.launches) == 1 and bench.registry.root.list("sweeps/search/failures") == []
