"""`make gpu-check` in its CPU form, with no network and without the packages that a GPU machine may lack."""

import os
import sys
from pathlib import Path

import pytest

from duo_scale.tools.gpu_check.record import GpuCheck
from tests.workbench import isolation, sentences

CHECKOUT = Path(__file__).parents[3]
ABSENT = ["ray", "submitit", "datasets", "s3fs", "botocore", "aiobotocore", "optuna", "transformers", "ijson"]


def make(bench, absent, *variables):
    (bench.folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    process = bench.start(
        *("-C", CHECKOUT, "gpu-check", f"PYTHON={sys.executable}", *variables),
        prefix=(*isolation(), "make", "--silent"),
        PYTHONPATH=os.pathsep.join(map(str, (bench.folder, CHECKOUT))),
        CUDA_VISIBLE_DEVICES="",
        MAKEFLAGS="",
        # The suite runs all of tests/bare itself.
        PYTEST_ADDOPTS="-k 'wrong_or_broken_kernel or attention_has_a_fused_kernel or hosts_copy'",
    )
    return bench.finish(process, 1500)


@pytest.mark.slow
def test_it_runs_every_part_to_its_table(bench):
    text, file = bench.folder / "it's $mine.txt", bench.folder / "check.json"
    text.write_text("\n".join(sentences(1000)), "utf-8")
    outcome = make(bench, ABSENT, f"DATA={text}", f"ARGS=--out {file} --patience 5 --rows 8")
    check = GpuCheck.decode(file.read_bytes(), str(file))
    assert outcome.code == 0 and check.passed, (outcome.out, [part.log for part in check.parts])

    names = ["machine", "kernels", "steps", "reproduce", "ranks", "speed"]
    assert [(part.name, part.outcome) for part in check.parts] == [(name, "passed") for name in names]
    assert [part.detail for part in check.parts[1:3]] == ["Tests: 2 passed."] * 2
    assert [timing.rows for timing in check.speed.timings] == [8]
    for timing in check.speed.timings:
        assert len(timing.kernels) == 10 and timing.device_seconds > sum(k.seconds for k in timing.kernels)
        assert timing.tokens_per_second == pytest.approx(2 * timing.rows * 32 / timing.seconds)
        assert timing.host_seconds > 0 and timing.peak_bytes > 0 and timing.estimated_bytes > 0
    assert "NO GPU" in outcome.out and "killed and resumed" in outcome.out
    assert len(outcome.out.splitlines()) < 30

    refusal = bench.run("plan", "owt", "--pace", file)
    assert refusal.code == 2 and "measured on a CPU" in refusal.err


def test_it_names_the_packages_that_are_missing(bench):
    outcome = make(bench, ["pydantic", "yaml", "backports"])
    assert outcome.code != 0 and "lacks pydantic pyyaml" in outcome.err
