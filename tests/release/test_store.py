"""A root as release 0.1 wrote it, and what that release went on to compute. Never make these files again."""

import json
import shutil
from pathlib import Path

import pytest

HERE, LOCAL = Path(__file__).parent, ("--on", "local")
EXPECTED = json.loads((HERE / "expected.json").read_text())


@pytest.fixture
def old(bench, monkeypatch):
    shutil.copytree(HERE / "store", bench.root)
    bench.text.unlink()
    monkeypatch.chdir(bench.folder)
    return bench


def test_it_opens_whole_and_its_results_are_found_again(old):
    assert old.json("registry", "verify")["damage"] == []
    for command, *options in (("evaluate",), ("sample", "--steps", 3, "--prompt", "the")):
        outcome = old.run(command, "paused@6", *options, *LOCAL, "--json")
        assert "Nothing to do" in outcome.err and json.loads(outcome.out).items() >= EXPECTED[command].items()
    assert "paused" in Path(old.json("report")["report"]).read_text()


def test_it_resumes_on_the_same_data_and_noise(old):
    outcome = old.run("reproduce", HERE / "recipe.yaml", *LOCAL)
    assert outcome.code == 0 and "Resuming paused at step 6" in outcome.err, outcome.err
    for name, losses in EXPECTED["losses"].items():
        assert [row["loss"] for row in old.registry.get(name).history] == pytest.approx(losses, rel=1e-3)
