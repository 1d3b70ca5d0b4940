"""Runs that the second release paused go on, on the rows and to the losses that it would have had.

Never make study.tar.xz or endings.json again. Several of these runs are of files that the release misread.
They keep the rows that they began on, however a new run would read those files.
"""

import shutil
from pathlib import Path

import pytest

from tests.release import probes
from tests.release.comparing import differences, recorded
from tests.release.second.probes import PAUSED, go_on

pytestmark = pytest.mark.usefixtures("study")

RELEASE = recorded("second/endings.json")["runs"]
# Other CPUs round differently.
TOLERANCE = 1e-3
# The release took a mixture's whole bound from too few of its rows. Each source's own bound is held.
FREE = {"mixture": (r"validation_nll\.\d+",)}


def check_it_goes_on(run):
    data_sets = set(probes.ROOT.glob("data/*/shards-*/*.bin"))
    assert differences(go_on(run), RELEASE[run], FREE.get(run, ()), TOLERANCE) == []
    assert all(shard.exists() for shard in data_sets)


@pytest.mark.parametrize("run", PAUSED)
def test_the_same_command_goes_on_while_the_files_are_there(run):
    check_it_goes_on(run)


@pytest.mark.parametrize("run", ["pairs", "templated", "mixture", "folder", "masked-ids", "tuned"])
def test_the_same_command_goes_on_once_the_files_are_gone(run):
    shutil.rmtree("folder")
    for file in (*Path().glob("*.txt"), *Path().glob("*.jsonl")):
        file.unlink()
    check_it_goes_on(run)


@pytest.mark.parametrize(("run", "file"), [("chats", "chats.jsonl"), ("folder", "folder/a.txt")])
def test_a_file_that_was_edited_is_still_noticed(run, file):
    lines = Path(file).read_text().splitlines(keepends=True)
    Path(file).write_text("".join(lines[3:]))
    status, _, err = probes.run(PAUSED[run])
    assert status == 2 and run in err, err


def test_a_key_that_the_release_stored_is_neither_shown_nor_copied():
    def holders():
        files = (path for path in probes.ROOT.rglob("*") if path.is_file())
        return {path for path in files if b"a-made-up-key" in path.read_bytes()}

    before = holders()
    for command in (PAUSED["plugged"], "registry show plugged --json", "status --json", "report plugged"):
        status, out, err = probes.run(command)
        assert status == 0 and "a-made-up-key" not in out + err, command
    assert before and holders() <= before
