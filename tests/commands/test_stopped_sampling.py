"""Sampling that was stopped goes on, to the samples that it would have given."""

import itertools
import shutil
from pathlib import Path
from unittest import mock

import pytest

from duo_scale.errors import StoppedError
from duo_scale.tasks.context import Context
from tests.workbench import Workbench, sentences, settings


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("trained"))
    for kind in ("duo", "ar"):
        bench.train("--name", kind, *settings(objective=f"{{kind: {kind}}}", train__steps=2))
    return bench


def run_counting(bench, command, fatal_call=None, error=None):
    """Returns the outcome, and how often the command asked whether to stop: once for each network call."""
    counter = itertools.count(1)

    def stop_if_asked(context):
        if next(counter) == fatal_call:
            raise error

    with mock.patch.object(Context, "stop_if_asked", stop_if_asked):
        return bench.run(*command), next(counter)


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("ref", ["duo", "ar"])
@pytest.mark.parametrize("asked", [("--prompts", "prompts.txt"), ("--count", 21), ("--new-tokens", 70)])
def test_it_goes_on_to_the_same_samples(trained, bench, monkeypatch, asked, ref, is_killed):
    monkeypatch.chdir(bench.folder)
    Path("prompts.txt").write_text("\n".join(each[:8] for each in sentences(21)))
    command = "sample", ref, *asked, "--steps", 4, "--json", *settings(resources__micro_batch=2)
    for root in ("undisturbed", bench.root):
        shutil.copytree(trained.root, root)
    whole, calls = run_counting(bench, (*command, "--root", "undisturbed"))
    if is_killed:
        # A kill leaves no time to save, so only what the clock saved is there.
        monkeypatch.setattr("duo_scale.registry.partial_samples._SECONDS_BETWEEN_SAVES", 0)
    error = KeyboardInterrupt() if is_killed else StoppedError("stopped")
    assert run_counting(bench, command, calls * 3 // 4, error)[0].code == 130
    resumed, later_calls = run_counting(bench, command)
    assert resumed.code == 0 and resumed.out == whole.out and later_calls < 0.6 * calls
    stored = [next(Path(root).glob("runs/*/samples/*")).read_bytes() for root in ("undisturbed", bench.root)]
    assert stored[0] == stored[1] and not list(Path(bench.root).glob("runs/*/partial-samples/*"))
