"""The wheel holds the whole package, and works away from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.workbench import isolation, settings

CHECKOUT = Path(__file__).parents[2]


def pip(*arguments):
    command = [
        sys.executable,
        "-m",
        "pip",
        "--disable-pip-version-check",
        *arguments,
        "--no-deps",
        "--no-index",
    ]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@pytest.mark.slow
def test_the_installed_wheel_reproduces_the_demo(bench, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        CHECKOUT / "duo_scale", source / "duo_scale", ignore=shutil.ignore_patterns("__pycache__")
    )
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    pip("wheel", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files
    pip("install", "--no-compile", "--target", site, wheel)

    short = "--scale", "tiny", "--on", "local", "--workers", 1, *settings(train__steps=4, distill__rounds=1)
    program = *isolation(), site / "bin/duo-scale"
    outcome = bench.finish(
        bench.start("reproduce", "demo", *short, "--json", prefix=program, PYTHONPATH=site)
    )
    assert outcome.code == 0 and Path(json.loads(outcome.out)["report"]).exists(), outcome.err
    # Only the checkout's code names a commit.
    assert ".git." not in bench.registry.get("demo-tiny").record.code_version
