"""`plan --pace`. No GPU is at hand, so the timings are made up, and what is tested is the arithmetic."""

import pytest

from duo_scale.recipes.load import load_recipe
from duo_scale.tools.gpu_check.record import CheckResult, GpuCheck, Speed, Timing
from tests.tools.gpu_check.parts import MACHINE

SECONDS = {8: 0.05, 16: 0.07, 64: 0.2}


def write_check(bench, workers=8, parts=(), **machine):
    timings = [
        Timing(
            **dict.fromkeys(("host_seconds", "device_seconds", "seconds"), seconds),
            **dict.fromkeys(("flop_utilisation", "peak_bytes", "estimated_bytes"), 0),
            rows=rows,
            micro_batch=rows,
            tokens_per_second=workers * rows * 1024 / seconds,
            kernels=[],
        )
        for rows, seconds in SECONDS.items()
    ]
    check = GpuCheck(
        created="2026-01-01T00:00:00+00:00",
        code_version="0",
        passed=not parts,
        seconds=1,
        machine=MACHINE.model_copy(update={"workers": workers, **machine}),
        parts=list(parts),
        speed=Speed(recipe=load_recipe("owt"), vocabulary=50258, workers=workers, timings=timings),
    )
    file = bench.folder / "gpu-check.json"
    file.write_bytes(check.encode())
    return file


def hours_by_workers(plan):
    return {count["workers"]: count["hours"] for count in plan["scaling"]}


@pytest.mark.parametrize("rows", SECONDS)
def test_a_run_of_the_timed_steps_takes_their_time(bench, rows):
    plan = bench.json("plan", "owt", "--pace", write_check(bench), "--set", f"train.batch={8 * rows}")
    assert hours_by_workers(plan)[8] == pytest.approx(10**6 * SECONDS[rows] / 3600)
    assert plan["cost"]["assumed_utilisation"] is None and plan["warnings"] == []


def test_many_gpus_are_priced_by_the_small_step_and_their_communication(bench):
    hours = hours_by_workers(bench.json("plan", "owt", "--pace", write_check(bench)))
    assert 1 < hours[64] / (10**6 * SECONDS[8] / 3600) < 1.2


@pytest.mark.parametrize(
    ("device", "name"), [("NVIDIA A100-SXM4-40GB", "A100"), ("NVIDIA A40", "NVIDIA A40")]
)
def test_the_card_and_its_memory_are_the_measured_ones(bench, device, name):
    file = write_check(bench, device=device, gigabytes=42.3, peak_tflops=140)
    plan = bench.json("plan", "owt", "--pace", file)
    assert (plan["hardware"]["gpu"]["name"], plan["hardware"]["gpu"]["gigabytes"]) == (name, 42)
    assert plan["memory"]["micro_batch"] == 32


def test_it_says_what_the_pace_does_not_cover(bench):
    failed = CheckResult(name="steps", outcome="timed out", seconds=1, detail="", fallbacks=[], log=[])
    plan = bench.json("plan", "owt-fast", "--pace", write_check(bench, workers=1, parts=[failed]))
    said = " ".join(plan["warnings"])
    assert "did not pass: steps" in said and "of one GPU" in said and "the paper's network" in said


def test_another_file_or_a_second_source_of_speed_is_refused(bench):
    for file in (bench.recipe, bench.folder / "missing.json"):
        outcome = bench.run("plan", "owt", "--pace", file)
        assert outcome.code == 2 and "make gpu-check" in outcome.err
    outcome = bench.run("plan", "owt", "--pace", write_check(bench), "--utilisation", 0.4)
    assert outcome.code == 2 and "leave out" in outcome.err
