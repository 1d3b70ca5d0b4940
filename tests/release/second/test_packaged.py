"""The recipes that the second release added mean what they meant. Never make packaged.* again.

packaged.tar.xz has a root for each command, with the release's record of every run that it trains.
"""

import shutil

import pytest

from duo_scale.registry.run import Run
from tests.release import probes
from tests.release.comparing import differences, recorded
from tests.release.second.probes import HERE

RELEASE = recorded("second/packaged.json")
# How often a run logs and saves is no part of what it is.
FREE = (r"cadence\..*",)


def begin(command):
    """Adds a command's runs to the root, as if the release had begun them."""
    probes.unpack(HERE / "packaged.tar.xz")
    shutil.copytree(command, probes.ROOT, dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def as_if_they_had_saved(monkeypatch):
    """The archive has only the runs' records, and a run that has saved nothing would give up its name."""
    monkeypatch.setattr(Run, "has_saved", True)


@pytest.mark.parametrize("command", RELEASE)
def test_a_recipe_keeps_its_settings_and_its_runs(study, command):
    begin(command)
    # A run whose identity had changed would be refused here.
    today = probes.resolve(command)
    if "moment-matching" in (today["recipe"].get("distill") or {}).get("also", {}):
        # These recipes have gained one run, and must keep all the others.
        today["runs"].remove(f"{today['recipe']['name']}-mm1")
    assert differences(today, RELEASE[command], FREE) == []


@pytest.mark.parametrize(
    ("command", "change"),
    [("reproduce owt-fast", "model.mixing=3"), ("sweep sweep-quick", "train.lr=0.1")],
)
def test_another_experiment_may_not_take_those_runs(study, command, change):
    begin(command)
    with probes.closed_slurm():
        status, _, err = probes.run(f"{command} --on slurm --dry-run --set {change}")
    assert status == 2 and change.partition("=")[0] in err, err
