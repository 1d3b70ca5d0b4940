"""Sweeps that the second release left after two trials go on. Never make begun.json or endings.json again."""

import pytest

from tests.release import probes
from tests.release.comparing import differences, recorded
from tests.release.second.probes import SWEEPS, answer

pytestmark = pytest.mark.usefixtures("study")

BEGUN, ENDINGS = recorded("second/begun.json"), recorded("second/endings.json")["sweeps"]
# Other CPUs round differently.
TOLERANCE = 1e-3
FREE = ("worker_hours", "message")


def trials_in(outcome):
    """Maps each trial to its figures and its setting. One that could not be judged promises nothing."""
    return {
        trial["run"]: trial | {"labels": place["labels"]}
        for place in outcome["places"]
        for trial in place["trials"]
        if trial["state"] != "failed"
    }


def go_on(sweep):
    """Takes a sweep to its end, and checks that none of its trials was trained again."""
    checkpoints = f"runs/{sweep}.*/checkpoints/*"
    begun = {path.parents[1] for path in probes.ROOT.glob(checkpoints)}
    before = set(probes.ROOT.glob(checkpoints))
    (outcome,) = answer(SWEEPS[sweep])
    assert {path for path in probes.ROOT.glob(checkpoints) if path.parents[1] in begun} <= before
    assert outcome.keys() >= ENDINGS[sweep].keys()
    return outcome


@pytest.mark.parametrize("sweep", ["halving", "sharing", "judged"])
def test_a_grid_ends_as_it_would_have(sweep):
    today, release = go_on(sweep), ENDINGS[sweep]
    assert differences(trials_in(today), trials_in(release), FREE, TOLERANCE) == []
    assert today["winner"] == release["winner"]
    # The release failed a judged trial whose coldest samples held nothing but end-of-text tokens.
    assert len(trials_in(today)) == sum(len(place["trials"]) for place in today["places"])


def test_a_search_keeps_the_points_that_it_had_chosen():
    # Which points it chooses next is Optuna's affair.
    today = trials_in(go_on("searched"))
    assert differences(today, trials_in(BEGUN["searched"]), FREE, TOLERANCE) == []
    assert [trial["state"] for trial in today.values()] == ["finished"] * 4
