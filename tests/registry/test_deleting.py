"""`registry delete`, and the name of a run that has saved nothing."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import duo_scale
from duo_scale.backends.ray.jobs import RayJobBackend
from duo_scale.backends.slurm.backend import SlurmBackend
from duo_scale.errors import DuoScaleError, RayUnavailableError, UserError
from duo_scale.pipeline import deletion, free_names
from duo_scale.registry.catalog import Registry
from duo_scale.registry.deletions import Deletion
from duo_scale.registry.launches import Launch, LaunchRecord
from duo_scale.registry.retention import find_damage
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.registry.tensorboard_logs import delete_log, log_store
from duo_scale.runtime.progress import ignore_progress
from duo_scale.storage.folder import FolderStore
from duo_scale.storage.records import digest, now
from duo_scale.storage.store import open_store
from duo_scale.training.state import TrainState
from tests.backends.clusters.scenes import latest_launch
from tests.sweeps.scenes import write_sweep
from tests.tools.convert.files import DUO
from tests.workbench import flip_a_byte, settings

FAMILY = ["tiny", "tiny-dcd1", "tiny-dcd2"]
SHORT = settings(train__steps=1)


@pytest.fixture
def copied(reproduced, bench):
    shutil.copytree(reproduced.root, bench.root)
    bench.recipe = reproduced.recipe
    return bench


def files(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


def refusal(bench, *names):
    outcome = bench.run("registry", "delete", *names)
    assert outcome.code == 2 and not Deletion.unfinished(bench.registry.root)
    return outcome.err


def train(bench, *arguments):
    return bench.run("train", bench.recipe, "--on", "local", *arguments)


def distill(bench):
    return bench.run("distill", bench.recipe, "--on", "local", "--teacher", "tiny-dcd2", "--name", "new")


def before_each_step(action):
    update = TrainState.update

    def act_and_update(state, *arguments):
        action(state.step)
        return update(state, *arguments)

    return mock.patch.object(TrainState, "update", act_and_update)


def crash_at_step_0(bench, *arguments):
    with mock.patch.object(TrainState, "update", side_effect=DuoScaleError("out of memory")):
        assert train(bench, *arguments).code == 1


def test_nothing_of_deleted_runs_is_left_and_their_names_are_free(copied):
    copied.json("status")
    before = files(copied.root)
    planned = copied.json("registry", "delete", *FAMILY, "--dry-run")
    assert files(copied.root) == before
    assert planned["deleted"][0]["bytes"] == sum(map(len, files(f"{copied.root}/runs/tiny").values()))
    assert copied.json("registry", "delete", *FAMILY) == planned | {"dry_run": False}
    left = {name: content for name, content in files(copied.root).items() if not name.startswith("report")}
    assert {name.partition("/")[0] for name in left} == {"data", "launches.json", "parents.json"}
    assert not any(b"tiny" in left[cache] for cache in ("launches.json", "parents.json"))
    assert copied.train(*SHORT)["step"] == 1


def test_a_run_is_deleted_from_a_bucket_and_one_with_a_longer_name_stays(bench, bucket):
    bench.root = bucket
    bench.train(*SHORT)
    root = bench.registry.root
    root.write("runs/tiny2/tokenizer-0.json", b"")
    assert list(duo_scale.delete("tiny", root=bucket)) == ["tiny"]
    assert [root.list(name) for name in ("runs", "tensorboard", "launches")] == [["tiny2"], [], []]


def test_a_kill_at_any_change_leaves_a_root_that_verifies_and_the_same_command_finishes(copied, monkeypatch):
    killed = []

    def keep_as_a_kill_would_leave_it():
        killed.append(shutil.copytree(copied.root, copied.folder / f"{len(killed)}", copy_function=os.link))

    def watched(change):
        def keep_and_change(store, name, *content):
            keep_as_a_kill_would_leave_it()
            # A folder goes a file at a time.
            if inside := [path for path in (store.local_path / name).rglob("*") if path.is_file()][::2]:
                for path in inside:
                    path.unlink()
                keep_as_a_kill_would_leave_it()
            return change(store, name, *content)

        return keep_and_change

    with monkeypatch.context() as patch:
        for name in ("write", "create", "delete"):
            patch.setattr(FolderStore, name, watched(getattr(FolderStore, name)))
        duo_scale.delete(FAMILY, root=copied.root)
    finished = files(copied.root)
    assert len(killed) > 20
    for root in killed:
        registry = Registry(open_store(str(root)))
        assert find_damage(registry, registry.names(), ignore_progress) == []
        duo_scale.delete(FAMILY, root=root)
        assert {name: data for name, data in files(root).items() if ".probe" not in name} == finished


def test_a_deletion_that_was_cut_short_holds_its_names_and_says_how_to_finish(copied):
    with mock.patch("duo_scale.registry.removal.delete_log", side_effect=DuoScaleError("the store is away")):
        assert copied.run("registry", "delete", *FAMILY).code == 1
    command = "duo-scale registry delete tiny tiny-dcd1 tiny-dcd2"
    held, verified = train(copied), copied.run("registry", "verify")
    assert (held.code, verified.code) == (2, 0) and command in held.err and command in verified.err
    assert copied.json("status")["runs"] == []
    copied.json("registry", "delete", "tiny")
    assert copied.train(*SHORT)["finished"]
    copied.json("registry", "delete", *FAMILY[1:])
    assert copied.registry.names() == ["tiny"]


def test_a_run_that_another_needs_is_refused_unless_that_is_named_too(copied):
    assert "tiny is the teacher of tiny-dcd1" in (message := refusal(copied, "tiny", "--dry-run"))
    assert message.endswith("also name: tiny-dcd1 tiny-dcd2\n")
    assert "tiny-dcd1 is the teacher of tiny-dcd2" in refusal(copied, "tiny", "tiny-dcd1")
    copied.train("--name", "tuned", *SHORT, *settings(init_from="tiny"))
    copied.train("--name", "longer", *settings(start_from="tiny@12", train__steps=13))
    causal = settings(objective="{kind: ar}", distill="null", data__tokenizer="run:tiny")
    copied.train("--name", "critic", *SHORT, *causal)
    copied.json("judge", "tuned", "--judge", "critic", "--steps", 2, "--count", 2)
    message = refusal(copied, *FAMILY)
    assert "tiny is the start of longer, tuned" in message and "the tokenizer of critic" in message
    assert "critic is the judge of tuned" in refusal(copied, "critic")

    flip_a_byte(copied.registry.store_of("tiny-dcd2"), "run.json")
    assert "tiny-dcd1 is the possible parent of tiny-dcd2" in refusal(copied, "tiny-dcd1")
    copied.json("registry", "delete", "critic", "tuned", "tiny-dcd1", "tiny-dcd2")
    assert copied.json("registry", "verify") == {"runs": ["longer", "tiny"], "damage": [], "repaired": []}


def test_a_sweep_keeps_its_judge_and_can_lose_a_trial_whose_steps_another_shares(bench):
    bench.train("--name", "critic", *SHORT, *settings(objective="{kind: ar}", distill="null"))
    sweep = write_sweep(bench, {"train.steps": [2, 3]})
    command = "sweep", sweep, "--on", "local", *settings(cadence__validate_every=2)
    bench.json(*command)
    follower, leader = "search.steps_2.seed0", "search.steps_3.seed0"
    assert bench.registry.get(follower).shared_steps == 2
    folder = SweepFolder(bench.registry.root, "search")
    folder.define(folder.record().model_copy(update={"judge": "critic@1"}))
    assert f"critic is the judge of {follower}, {leader}" in refusal(bench, "critic")

    folder.note_failure(leader, "a launch", DuoScaleError("it failed"))
    assert f"trains {leader} anew" in bench.run("registry", "delete", leader).err
    assert folder.failure(leader) is None and bench.json("registry", "verify")["damage"] == []
    assert bench.json("registry", "delete", follower, "critic")["sweeps"] == ["search"]
    assert folder.store.list("") == ["winner.yaml"]


def test_a_launch_keeps_the_runs_that_it_trains_will_train_or_reads(copied):
    messages = []

    def try_to_delete(step):
        if step == 0:
            with pytest.raises(UserError) as refused:
                duo_scale.delete(["tiny-dcd2", "new-dcd1"], root=copied.root)
            messages.append(str(refused.value))

    with before_each_step(try_to_delete):
        assert distill(copied).code == 0
    launch = latest_launch(copied)
    assert "is running, and uses tiny-dcd2, new-dcd1. Let it end, or stop it with " in messages[0]

    # A launch that waits for its turn has made no run yet.
    copied.json("registry", "delete", "new-dcd1", "new-dcd2")
    Launch.draft(launch.root, launch.record.model_copy(update={"created": now()})).commit()
    assert "uses tiny-dcd2" in refusal(copied, "tiny-dcd2")


def test_a_queued_launch_of_the_release_keeps_the_runs_that_it_reads(copied):
    launch = latest_launch(copied)
    request = {"teacher": "tiny-dcd2@8", "recipe": {"data": {"tokenizer": "run:tiny"}}}
    old = launch.record.model_dump(mode="json", exclude={"reads", "cap"})
    old |= {"format": LaunchRecord.FORMAT, "version": 2, "created": now()}
    old |= {"title": "distill new", "subject": "new", "runs": ["new-dcd1"], "request": request}
    queued = Launch.draft(launch.root, launch.record)
    queued.store.write(LaunchRecord.NAME, json.dumps({**old, "checksum": digest(old)}).encode())
    assert "uses tiny, tiny-dcd2." in refusal(copied, *FAMILY)


def test_a_launch_that_begins_just_before_the_mark_keeps_its_run(copied):
    record = latest_launch(copied).record.model_copy(update={"created": now()})
    mark = Deletion.mark

    def launch_and_mark(self, root):
        Launch.draft(root, record).commit()
        mark(self, root)

    with mock.patch.object(Deletion, "mark", launch_and_mark):
        assert "is running" in refusal(copied, *FAMILY)
    assert [run.name for run in copied.registry.runs()] == FAMILY


def test_a_launch_that_begins_after_the_mark_is_refused_and_leaves_no_orphan(copied):
    remove = deletion.remove
    outcomes = []

    def launch_and_remove(*arguments):
        outcomes.extend([distill(copied), copied.run("evaluate", "tiny-dcd2", "--seed", 5)])
        remove(*arguments)

    with mock.patch.object(deletion, "remove", launch_and_remove):
        duo_scale.delete("tiny-dcd2", root=copied.root)
    assert all(each.code == 2 and "tiny-dcd2 is being deleted" in each.err for each in outcomes), outcomes
    assert copied.json("registry", "verify") == {"runs": FAMILY[:2], "damage": [], "repaired": []}


def test_a_launch_whose_run_goes_while_it_starts_does_not_begin_again_unasked(bench):
    bench.train("--until", 1)
    commit = Launch.commit

    def delete_and_commit(launch):
        duo_scale.delete("tiny", root=bench.root)
        commit(launch)

    with mock.patch.object(Launch, "commit", delete_and_commit):
        outcome = train(bench)
    assert outcome.code == 2 and "was deleted while" in outcome.err and bench.registry.names() == []


def test_a_launch_that_was_taken_for_lost_cannot_add_to_a_deleted_run(bench):
    def delete_as_if_lost(step):
        if step == 1:
            latest_launch(bench).end(DuoScaleError("lost"))
            duo_scale.delete("tiny", root=bench.root)

    with before_each_step(delete_as_if_lost):
        outcome = train(bench, *settings(cadence="{checkpoint_every: 2}"))
    assert outcome.code == 1 and "run tiny has been deleted, so this launch stops" in outcome.err
    assert bench.registry.store_of("tiny").list("journal") == []


def test_work_that_has_lost_its_record_is_neither_adopted_nor_thrown_away(copied):
    Path(copied.root, "runs/tiny-dcd2/run.json").unlink()
    advice = "duo-scale registry delete tiny-dcd2"
    assert advice in copied.run("reproduce", copied.recipe, "--on", "local").err
    assert advice in copied.run("registry", "verify").out
    assert copied.run(*advice.split()[1:]).code == 0 and copied.registry.names() == FAMILY[:2]


def test_names_that_are_no_runs_delete_nothing(copied):
    Path(copied.root, "runs/linked").symlink_to(f"{copied.root}/runs/tiny")
    causes = {"tiny-dcd3": "did you mean", "tiny@12": "only whole runs", "..": "no run", "": "no run"}
    causes |= {"linked": "is a link", "tiny-*": "It matches tiny-dcd1 tiny-dcd2"}
    for name, cause in causes.items():
        assert cause in refusal(copied, "tiny-dcd2", name)
    assert copied.registry.names() == ["linked", *FAMILY]


def test_a_log_stays_whose_tag_is_the_name_of_a_deleted_run(bench):
    root = bench.registry.root
    long_name = "a-rather-long-name-for-short"
    tag = Path(log_store(root, long_name).url).parent.name
    for name in (tag, long_name):
        log_store(root, name).write("events.out.tfevents.1", b"")
    delete_log(root, tag)
    assert list(files(bench.root)) == [f"tensorboard/{tag}/{long_name}/events.out.tfevents.1"]
    delete_log(root, long_name)
    assert root.list("tensorboard") == []


@pytest.mark.parametrize("change", [{"train__lr": 0.02}, {"data__hold_out": 0.2}])
def test_the_name_of_a_run_that_crashed_at_step_0_is_free(bench, change):
    crash_at_step_0(bench, *SHORT)
    assert bench.train(*SHORT, *settings(**change))["finished"]
    assert len(bench.registry.get("tiny").launches) == 1
    # Once it has saved, the name is taken.
    assert "already exists" in train(bench, *SHORT).err


def test_a_run_that_saves_while_its_launch_is_looked_for_keeps_its_name(bench):
    crash_at_step_0(bench, *SHORT)
    registry = bench.registry

    def save_and_look(*arguments):
        bench.train(*SHORT)
        return deletion.obstacles(*arguments)

    with mock.patch.object(free_names, "obstacles", save_and_look):
        assert not free_names.is_free(registry.get("tiny"), registry)


def test_the_fall_back_goes_on_with_the_run_that_took_a_free_name_on_ray(bench):
    crash_at_step_0(bench, *SHORT)
    other = *SHORT, *settings(data__hold_out=0.2, data__length=8)

    def train_and_fail(backend, *_):
        backend.launch.end(RayUnavailableError("the head is gone"))
        bench.train(*other)

    with (
        mock.patch.object(RayJobBackend, "check"),
        mock.patch.object(RayJobBackend, "shares_files", True),
        mock.patch.object(RayJobBackend, "start", train_and_fail),
        mock.patch.object(SlurmBackend, "check"),
    ):
        site = settings(site__ray__address="http://127.0.0.1:1")
        outcome = bench.run("train", bench.recipe, "--on", "ray,slurm", *site, *other)
    assert outcome.code == 0 and "Falling back" in outcome.err, outcome.err


def test_an_import_may_take_such_a_name_too(bench):
    crash_at_step_0(bench)
    assert bench.json("import", DUO, "--name", "tiny")["ref"] == "tiny@0"


def test_a_run_at_step_0_stays_for_the_same_recipe_for_a_dry_run_and_while_it_is_live(bench):
    crash_at_step_0(bench, *SHORT)
    other = *SHORT, *settings(seed=1)
    # With SLURM's commands at hand, the dry run would ask them for the cluster.
    with mock.patch.dict(os.environ, PATH=str(bench.folder)):
        assert bench.run("train", bench.recipe, "--on", "slurm", "--dry-run", *other).code == 0
    refusals = []
    with before_each_step(lambda step: refusals.append(train(bench, *other))):
        bench.train(*SHORT)
    assert "already exists" in refusals[0].err and len(bench.registry.get("tiny").launches) == 2
