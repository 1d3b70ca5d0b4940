"""The flags, Python names and Make targets of the second release stay. Never make interface.json again."""

import pytest

from tests.release import probes
from tests.release.comparing import differences, recorded
from tests.release.second.probes import public_names

RELEASE = recorded("second/interface.json")


@pytest.fixture(scope="module")
def flags():
    return probes.flags()


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_a_command_keeps_its_flags(flags, command):
    today, release = flags[command], RELEASE["flags"][command]
    assert today.keys() >= release.keys()
    for flag, facts in release.items():
        assert set(today[flag].get("choices", ())) >= set(facts.get("choices", ())), flag
        assert today[flag] | {"choices": None} == facts | {"choices": None}, flag
    assert [flag for flag in today if flag not in release and today[flag].get("required")] == []


def test_the_python_names_stay_and_their_calls_stay_valid():
    today = public_names()
    # No released page named this method. CHANGELOG.md says how a Distiller takes its place.
    release = {name: facts for name, facts in RELEASE["names"].items() if not name.endswith(".distillation")}
    assert differences(today, release) == []
    for name, parameters in release.items():
        added = [facts for parameter, facts in today[name].items() if parameter not in parameters]
        assert all(facts["default"] != "required" for facts in added), name


def test_the_make_targets_stay():
    assert set(probes.make_targets()) >= set(RELEASE["make_targets"])
