"""The benchmark and what a run logs about its speed. No test here depends on how fast anything is."""

import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from duo_scale.config.training import Window
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.gpus import gpu_by_name
from duo_scale.sampling import draws
from duo_scale.tools.bench import dense, host_case, model_cases, sampler_cases, setup, timing
from duo_scale.training import throughput
from tests.bare.test_steps import SMALL
from tests.workbench import settings


def test_the_benchmarks_settings_are_the_papers():
    owt = load_recipe("owt")
    bench = setup.Setup("cpu", 2)
    pairs = [
        (setup.OPTIMIZATION, owt.train),
        (setup.CURRICULUM, owt.curriculum),
        (setup.CURRICULUM.window, owt.curriculum.window),
        (setup.DISTILLATION, owt.distill),
        (setup.DISTILLATION.window, Window(**owt.distill.window)),
    ]
    for ours, theirs in pairs:
        for key in vars(ours).keys() - {"window"}:
            assert getattr(ours, key) == getattr(theirs, key), key
    assert bench.shape == type(bench.shape)(**owt.model.settings)
    assert bench.length == owt.data.length


def test_the_benchmark_gives_its_figures(bench, monkeypatch):
    # Small, and in this process: each process of its own would take longer to start than all of this.
    monkeypatch.setattr(setup, "Setup", lambda device, rows, repeats: replace(SMALL, rows=rows))
    monkeypatch.setattr(model_cases, "isolated", lambda case, *arguments: case(*arguments))
    monkeypatch.setattr(timing, "_SHORTEST_TIMING", 0)
    names = ["curriculum_step", "dcd_step", "sampling", "latents"]
    try:
        cases = bench.json("bench", "--rows", 3, *(part for name in names for part in ("--case", name)))[
            "cases"
        ]
    finally:
        torch.distributed.destroy_process_group()
    assert list(cases) == names
    for name, figures in cases.items():
        assert (
            figures["speedup"] == figures["dense_seconds"] / figures["seconds"] and figures["peak_bytes"] > 0
        )
        assert (figures["matmul_share"] > 0) == (name != "latents")


def test_the_psi_case_sets_each_schedule_against_the_ancestral_step():
    small = setup.Setup("cpu", 1, 1, length=16, vocabulary=64, width=16, blocks=1, heads=2, compile="none")
    figures = sampler_cases.psi_costs(small)
    assert [name for name, value in figures.items() if value > 0] == [
        "network_seconds", "cap_to_ancestral", "rescale_to_ancestral", "loop_to_ancestral",
    ]  # fmt: skip


def test_the_nucleus_case_times_the_search_and_the_sort_on_the_same_tokens(monkeypatch):
    rows = {"searched": 0, "sorted": 0}

    def counting(name, cut):
        def counted(p, *rest):
            rows[name] += len(p)
            return cut(p, *rest)

        return counted

    monkeypatch.setattr(draws, "cut_to_nucleus", counting("searched", draws.cut_to_nucleus))
    monkeypatch.setattr(dense, "nucleus", counting("sorted", dense.nucleus))
    figures = sampler_cases.nucleus_costs(SMALL)
    assert rows["searched"] == rows["sorted"] > 0
    assert [name for name, value in figures.items() if value > 0] == [
        f"{figure}_{steps}_steps"
        for steps in (8, 32)
        for figure in ("plain_seconds", "nucleus_to_plain", "sorted_to_plain")
    ]


def test_a_step_on_64_ranks_takes_three_collectives_for_each_of_four_groups_and_one_to_clip(monkeypatch):
    monkeypatch.setattr(host_case, "_STEPS", 2)
    assert host_case.host_time()["collectives"] == 13


@pytest.mark.slow
def test_the_bare_tests_need_no_compiled_package_but_torch():
    absent = (
        "pydantic numpy yaml safetensors tokenizers fsspec ray datasets transformers tensorboard scipy psutil"
    )
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "import pytest\n"
        "sys.exit(pytest.main('-q --confcutdir tests/bare tests/bare -k same_loss'.split()))"
    )
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    outcome = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 0 and " passed" in outcome.stdout, outcome.stdout + outcome.stderr


def test_the_throughput_separates_waiting_from_working(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(throughput.time, "monotonic", lambda: clock[0])

    def slow_rows():
        for step in range(4):
            clock[0] += 0.5
            yield step

    measured = throughput.Throughput(tokens_per_step=100, flops_per_step=6e9, peak_rate=1e10)
    for _ in measured.timed(slow_rows()):
        clock[0] += 1.5
    expected = {"tokens_per_second": 50, "flop_utilisation": 0.3, "data_wait_seconds": 0.5}
    assert measured.figures(4, measured.waited) == pytest.approx(expected)


@pytest.mark.parametrize(("steps", "recorded"), [(2, 2), (100, 9)])
def test_a_run_logs_its_speed_and_a_trace_changes_nothing(bench, reproduced, steps, recorded):
    outcome = bench.train(*settings(cadence__trace_steps=steps))
    run = bench.registry.get("tiny")
    assert outcome["weights_sha256"] == reproduced.registry.get("tiny").finished.weights_sha256
    assert all(row["flop_utilisation"] > 0 and row["data_wait_seconds"] > 0 for row in run.history)
    events = json.loads(gzip.decompress(run.store.read("traces/000000004.json.gz")))["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events) == recorded


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_card_is_known_by_its_name(name, tflops):
    gpu = gpu_by_name(name)
    assert (gpu and gpu.bfloat16_tflops) == tflops
