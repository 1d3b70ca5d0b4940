"""What a run chooses for itself: its precision and its micro-batch."""

import pytest
import torch

from duo_scale.tasks import tuning
from duo_scale.training.state import TrainState
from tests.workbench import settings

AUTO = settings(resources__precision="auto")


@pytest.mark.parametrize(("is_native", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_a_run_keeps_the_precision_that_its_first_cpu_gave_it(bench, monkeypatch, is_native, precision):
    for until, has_it in ((2, is_native), (4, not is_native)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has_it=has_it: has_it)
        outcome = bench.run("train", bench.recipe, "--on", "local", "--until", until, *AUTO)
    assert [launch.precision for launch in bench.registry.get("tiny").launches] == [precision] * 2
    assert f"tiny trains in {precision}" in outcome.err
    assert (
        bench.json("evaluate", "tiny")["precision"] == bench.json("sample", "tiny")["precision"] == "float32"
    )


@pytest.mark.parametrize(
    ("usable", "given", "rows"), [(10**9, "null", [7]), (0, "null", [1] * 7), (10**9, 4, [4, 4])]
)
def test_a_gpus_memory_decides_the_micro_batch_unless_the_recipe_does(
    bench, monkeypatch, usable, given, rows
):
    seen, update = [], TrainState.update

    def watched(state, objective, batches):
        seen.append([len(batch.tokens) for batch in batches])
        return update(state, objective, batches)

    monkeypatch.setattr(TrainState, "update", watched)
    monkeypatch.setattr(tuning, "usable_bytes", lambda world: usable)
    bench.train("--until", 1, *settings(resources__micro_batch=given))
    assert seen == [rows]
