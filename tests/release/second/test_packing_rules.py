"""Which runs keep the rules by which the second release packed its rows, and which get today's."""

import shutil
from pathlib import Path

import pytest

from duo_scale.config.source import Source
from duo_scale.data.encoding import ProcessPool
from duo_scale.data.prepare import Preparation, Text, named_tokenizer, prepare
from duo_scale.data.shards import Dataset
from duo_scale.old_formats.packing_v1 import sources_as_v1
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.progress import ignore_progress
from duo_scale.storage.store import open_store
from tests.release import probes
from tests.release.second.probes import PAUSED, answer

pytestmark = pytest.mark.usefixtures("study")

ON_FOLDER = "base.yaml --on local --set data.train=folder"
ONE_ROUND = "--teacher folder@3 --name pupil --set distill.rounds=1"


def record(run):
    return Registry(open_store(str(probes.ROOT))).get(run).record


def rows_of(run):
    return record(run).train_data.fingerprint, record(run).validation_data.fingerprint


@pytest.mark.parametrize(
    ("command", "run"),
    [
        (f"distill {ON_FOLDER} {ONE_ROUND}", "pupil-dcd1"),
        (f"train {ON_FOLDER} --name longer --set start_from=folder@3", "longer"),
    ],
)
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_child_keeps_its_parents_rules_only_on_the_same_text(command, run, is_edited):
    if is_edited:
        shutil.copy("other.txt", "folder/a.txt")
    answer(command)
    assert record(run).packing_version == (2 if is_edited else 1)
    assert (rows_of(run) == rows_of("folder")) is not is_edited
    # The second time, the run's own record decides.
    answer(command)


@pytest.mark.parametrize(
    ("command", "run"),
    [
        (f"distill {ON_FOLDER} {ONE_ROUND} --set data.length=8 --until 1", "pupil-dcd1"),
        (f"train {ON_FOLDER} --name tuned-again --set init_from=folder@3 --until 1", "tuned-again"),
    ],
)
def test_a_child_with_other_rows_of_the_same_text_keeps_the_split(command, run):
    answer(command)
    root = open_store(str(probes.ROOT))

    def held_out(name):
        data = Dataset.open(root, record(name).validation_data.ref)
        return data.read(0, data.rows)[:, 1:-1].ravel().tolist()

    shorter, longer = sorted([held_out(run), held_out("folder")], key=len)
    assert longer[: len(shorter)] == shorter


@pytest.mark.parametrize("is_text_gone", [False, True])
def test_a_new_child_may_not_leave_out_what_its_parent_did(is_text_gone):
    if is_text_gone:
        Path("pairs.jsonl").unlink()
    command = PAUSED["pairs"].replace("--name pairs", "--name longer") + " --set start_from=pairs@3"
    status, _, err = probes.run(command)
    assert status == 2 and "data.max_too_long" in err, err
    answer(f"{command} --set data.max_too_long=0.5 --until 4")
    assert rows_of("longer") == rows_of("pairs")


def test_a_new_baseline_shares_the_rows_and_a_new_run_does_not():
    quick = "--set distill=null --set evaluate.sample_steps=[]"
    answer(f"reproduce {ON_FOLDER} --name folder --set baselines=mdlm {quick}")
    assert rows_of("folder-mdlm") == rows_of("folder")
    answer(f"train {ON_FOLDER} --name fresh --until 1")
    assert record("fresh").packing_version == 2


def test_deleted_rows_are_packed_again_as_they_were():
    shutil.rmtree(probes.ROOT / "data")
    assert answer(PAUSED["folder"])[0]["finished"]
    (prepared,) = answer("prepare --recipe base.yaml --set name=folder --set data.train=folder")
    assert (prepared["train"]["fingerprint"], prepared["validation"]["fingerprint"]) == rows_of("folder")


@pytest.mark.parametrize("run", ["chats", "templated", "two-kinds", "marked", "masked-ids", "flat-ids"])
def test_records_that_the_release_misread_are_packed_again_as_they_were(run):
    shutil.rmtree(probes.ROOT / "data")
    recipe = PAUSED[run].replace("train base.yaml --on local --name ", "base.yaml --set name=")
    (prepared,) = answer(f"prepare --recipe {recipe}")
    assert (prepared["train"]["fingerprint"], prepared["validation"]["fingerprint"]) == rows_of(run)


def test_the_plan_finds_the_rows_of_a_run_on_the_old_rules():
    answer(f"train {ON_FOLDER} --name longer --set start_from=folder@3 --until 4")
    (plan,) = answer("plan base.yaml --name longer --set data.train=folder --set start_from=folder@3")
    assert not [warning for warning in plan["warnings"] if "other files" in warning]


def test_the_command_that_prepared_a_folder_still_finds_it():
    text = Text(sources_as_v1([Source(url="marked.txt")]))
    plan = Preparation(text, 12, *named_tokenizer("tokenizer.json"))
    old = prepare(plan, open_store("prepared"), ProcessPool(1), ignore_progress)
    command = "prepare marked.txt --out prepared --tokenizer tokenizer.json --length 12"
    assert answer(command)[0]["fingerprint"] == old.fingerprint
    Path("marked.txt").write_text("the noise leads . " * 20)
    status, _, err = probes.run(command)
    assert status == 2 and "never overwritten" in err
