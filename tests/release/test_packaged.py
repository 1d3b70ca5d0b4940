"""The packaged recipes mean what they meant in release 0.1. Never make packaged.* again.

packaged.tar.xz has a root for each command, with the release's record of every run that it trains.
"""

import shutil
from pathlib import Path

import pytest

from duo_scale.registry.run import Run
from tests.release import probes
from tests.release.comparing import differences, recorded

RELEASE = recorded("packaged.json")


@pytest.fixture
def begun(study):
    """Returns a function that fills the root with a command's runs, as if the release had begun them."""

    def begin(command):
        shutil.rmtree(probes.ROOT)
        probes.unpack("packaged.tar.xz")
        Path(command).rename(probes.ROOT)

    return begin


@pytest.fixture(autouse=True)
def as_if_they_had_saved(monkeypatch):
    """The archive has only the runs' records, and a run that has saved nothing would give up its name."""
    monkeypatch.setattr(Run, "has_saved", True)


@pytest.mark.parametrize("command", RELEASE)
def test_a_recipe_keeps_its_settings_and_its_runs(begun, command):
    begun(command)
    # A run whose identity had changed would be refused here.
    assert differences(probes.resolve(command), RELEASE[command]) == []


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("reproduce owt", "train.lr=0.1"),
        ("reproduce owt", "distill.delta=0.01"),
        ("sweep sweep-tau", "model.dropout=0"),
    ],
)
def test_another_experiment_may_not_take_those_runs(begun, command, change):
    begun(command)
    with probes.closed_slurm():
        status, _, err = probes.run(f"{command} --on slurm --dry-run --set {change}")
    assert status == 2 and change.partition("=")[0] in err, err
