from unittest import mock

from duo_scale.tasks.validation import Validation
from tests.workbench import flip_a_byte, settings


def best_at(step):
    """The tiny run improves to its end, where the best would be the latest."""
    validations = iter(range(1, 13))
    return mock.patch.object(
        Validation, "_bound", lambda *_: {"validation_nll": abs(next(validations) - step) / 10}
    )


def kept(bench):
    run = bench.registry.get("tiny")
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    assert [int(folder.partition("-")[0]) for folder in run.store.list("checkpoints")] == steps
    return steps


def test_retention_and_prune_spare_the_latest_the_best_and_teachers(anywhere):
    every_step = settings(cadence="{validate_every: 1, keep: 3, keep_every: 7}")
    with best_at(2):
        anywhere.train("--until", 4, *every_step)
        with best_at(1):
            anywhere.distill("--teacher", "tiny@3", "--until", 1)
        anywhere.train(*every_step)
    assert kept(anywhere) == [2, 3, 7, 10, 11, 12]
    assert len(anywhere.registry.get("tiny").history) == 12

    planned = anywhere.json("registry", "prune", "--dry-run")["removed"]
    assert [each["ref"] for each in planned] == ["tiny@10", "tiny@11"] and planned[0]["bytes"] > 100_000
    assert kept(anywhere) == [2, 3, 7, 10, 11, 12]
    assert anywhere.json("registry", "prune")["removed"] == planned
    anywhere.json("registry", "prune", "tiny", "--no-milestones")
    assert kept(anywhere) == [2, 3, 12] and anywhere.json("registry", "verify")["damage"] == []
    assert anywhere.distill("--teacher", "tiny@3")["finished"]


def test_a_milestone_outlives_a_change_of_cadence_and_damage_stops_pruning(bench):
    bench.train("--until", 4, *settings(cadence__keep_every=3))
    bench.train(*settings(cadence__keep=2))
    assert kept(bench) == [3, 8, 12]
    entry = bench.registry.resolve("tiny")
    flip_a_byte(entry.run.store, entry.read_index().files[0].name)
    outcome = bench.run("registry", "prune", "--no-milestones")
    assert outcome.code == 1 and "Nothing of tiny was pruned" in outcome.err and kept(bench) == [3, 8, 12]


def test_prune_leaves_an_upload_in_progress_alone(bench):
    bench.train("--until", 4)
    bench.train("--until", 5)
    store = bench.registry.get("tiny").store
    for folder in ("000000008-0", "000000008-2"):
        store.write(f"checkpoints/{folder}/model-0-0.safetensors", b"part")
    bench.json("registry", "prune", "--keep", 2)
    assert store.list("checkpoints") == ["000000004-0", "000000005-2", "000000008-2"]
