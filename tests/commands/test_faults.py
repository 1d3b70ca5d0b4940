"""No fault loses a committed checkpoint or lets a run train on bad data."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import threading
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from duo_scale.errors import SupersededError
from duo_scale.registry.journal import Journal
from duo_scale.registry.records import Checkpoint, Dropped, Launched
from duo_scale.registry.weights import weights_sha256
from duo_scale.storage.s3 import S3Store
from duo_scale.storage.store import open_store
from duo_scale.training import tensorboard_logger
from tests.workbench import LONG, flip_a_byte, settings, wait_until


@pytest.fixture(scope="module")
def undisturbed(reproduced):
    return weights_sha256(reproduced.weights("tiny"))


def damage(bench):
    outcome = bench.run("registry", "verify", "--json")
    found = json.loads(outcome.out)["damage"]
    assert outcome.code == (1 if found else 0)
    return found


def steps(bench, name="tiny"):
    return [checkpoint.step for checkpoint in bench.registry.get(name).checkpoints]


def file_of(bench, ref, prefix):
    entry = bench.registry.resolve(ref)
    name = next(name for name in entry.run.store.list(entry.checkpoint.folder) if name.startswith(prefix))
    return entry.run.store, f"{entry.checkpoint.folder}/{name}"


def test_everything_works_on_s3_and_gives_what_a_folder_gives(reproduced, bench, bucket, monkeypatch):
    bench.root = f"{bucket}/root"
    monkeypatch.setattr(tensorboard_logger, "_REMOTE_FILE_BYTES", 800)
    monkeypatch.chdir(bench.folder)
    outcome = bench.json("reproduce", bench.recipe, "--on", "local")
    assert outcome["nll"] == reproduced.outcome["nll"] and outcome["report"] == f"{bench.root}/report.html"
    assert weights_sha256(bench.weights("tiny-dcd2")) == weights_sha256(reproduced.weights("tiny-dcd2"))
    assert len(bench.json("registry", "show", "tiny-dcd2")["lineage"]) == 3 and damage(bench) == []
    assert not (bench.folder / "s3:").exists() and not (bench.folder / "root").exists()

    logs, copy = open_store(outcome["tensorboard"]).child("tiny"), open_store(str(bench.folder / "logs"))
    for name in logs.list(""):
        copy.write(name, logs.read(name))
    assert len(logs.list("")) > 1
    assert [event.step for event in EventAccumulator(copy.url).Reload().Scalars("train/loss")] == [
        2,
        4,
        6,
        8,
        10,
        12,
    ]

    root = open_store(bench.root)
    for key in root._fs.find(root._key("")):
        content = root._fs.cat_file(key)
        assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in content


@pytest.mark.slow
def test_a_kill_in_mid_upload_leaves_the_last_checkpoint(bench, bucket, relay, undisturbed):
    bench.root = bucket
    process = bench.start("train", bench.recipe, "--on", "local")
    relay.fault = lambda method, path: (
        process.kill if method == "PUT" and "000000008-0/exp_avg" in path else None
    )
    assert bench.finish(process).code == -9
    assert steps(bench) == [4] and damage(bench) == []
    assert bench.registry.get("tiny").store.list("checkpoints") == ["000000004-0", "000000008-0"]
    assert bench.train()["weights_sha256"] == undisturbed
    assert "000000008-0" not in bench.registry.get("tiny").store.list("checkpoints")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_workers_with_no_cache_outlast_a_restart_of_minio(two_workers, bench, bucket, minio):
    expected, bench.root = weights_sha256(two_workers.weights("tiny")), bucket
    process = bench.start("train", bench.recipe, "--on", "local", "--json", *LONG, DUO_SCALE_CACHE_GB="0")
    bench.wait_for_step(process, "tiny", 4)
    minio.kill()
    try:
        wait_until(lambda: "not answering" in process.log.read_text())
    finally:
        minio.start()
    outcome = bench.finish(process)
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out)["weights_sha256"] == expected and damage(bench) == []


def test_training_goes_on_while_a_checkpoint_uploads(bench, bucket, undisturbed):
    bench.root, write, moved_on = bucket, S3Store.write, threading.Event()

    def slow_write(store, name, content):
        if "000000004-" in name:
            assert moved_on.wait(60)
        write(store, name, content)

    def notice(self, row, texts):
        if row["step"] == 6:
            moved_on.set()

    with (
        mock.patch.object(S3Store, "write", slow_write),
        mock.patch.object(tensorboard_logger.TensorBoardLogger, "add", notice),
    ):
        bench.train("--until", 7)
    # What arrived late must be the state of step 4, not whatever training had made of it since.
    bench.registry.get("tiny").journal.append(Dropped(folder="checkpoints/000000007-0", reason="pruned"))
    assert steps(bench) == [4] and bench.train()["weights_sha256"] == undisturbed


def test_a_flipped_byte_in_a_shard_stops_the_run(anywhere, undisturbed, monkeypatch):
    monkeypatch.setenv("DUO_SCALE_CACHE_GB", "0")
    anywhere.train("--until", 4)
    data = anywhere.registry.root.child(anywhere.registry.get("tiny").record.train_data.ref.url)
    shard = json.loads(data.read("manifest.json"))["shards"][0]["name"]
    whole = data.read(shard)
    # Every seventh row, so that the next steps are sure to meet one.
    data.write(shard, bytes(byte ^ (position % (7 * 28) == 3) for position, byte in enumerate(whole)))
    outcome = anywhere.run("train", anywhere.recipe, "--on", "local")
    assert outcome.code == 1 and f"{shard} is damaged within rows" in outcome.err and steps(anywhere) == [4]
    data.write(shard, whole)
    flip_a_byte(data, shard)
    assert [shard in fault for fault in damage(anywhere)] == [True]
    data.write(shard, whole)
    assert anywhere.train()["weights_sha256"] == undisturbed


@pytest.mark.parametrize(
    ("anywhere", "part"), [("s3", "exp_avg_sq"), ("folder", "index")], indirect=["anywhere"]
)
def test_a_damaged_newest_checkpoint_is_reported_and_the_previous_one_used(anywhere, undisturbed, part):
    anywhere.train("--until", 8)
    flip_a_byte(*file_of(anywhere, "tiny@8", part))
    assert [fault.startswith("tiny@8: ") for fault in damage(anywhere)] == [True]
    outcome = anywhere.run("train", anywhere.recipe, "--on", "local", "--json")
    assert "Checkpoint tiny@8 cannot be used" in outcome.err and "Resuming tiny at step 4" in outcome.err
    assert json.loads(outcome.out)["weights_sha256"] == undisturbed
    assert steps(anywhere) == [4, 8, 12] and damage(anywhere) == []


@pytest.mark.slow
def test_damage_that_only_one_worker_sees_turns_them_all_back(two_workers, bench):
    shutil.copytree(two_workers.root, bench.root, ignore=shutil.ignore_patterns("tiny-dcd*"))
    run = bench.registry.get("tiny")
    # Without the later entries of its journal, it is a run that was killed after step 8.
    for number, entry in reversed(run.journal.entries.items()):
        if isinstance(entry.event, Checkpoint) and entry.event.step == 8:
            break
        run.store.delete(f"journal/{number:08d}.json")
    store, name = file_of(bench, "tiny@8", "model-1")
    store.delete(name)
    outcome = bench.run("train", bench.recipe, "--on", "local", "--until", 12, "--json", *LONG)
    assert outcome.code == 0 and "is missing" in outcome.err and "Resuming tiny at step 4" in outcome.err
    assert json.loads(outcome.out)["weights_sha256"] == weights_sha256(two_workers.weights("tiny@12"))


def test_a_damaged_journal_entry_costs_one_checkpoint(bench, undisturbed):
    bench.train("--until", 8)
    flip_a_byte(bench.registry.get("tiny").store, "journal/00000002.json")
    assert steps(bench) == [4] and len(damage(bench)) == 1
    assert bench.train()["weights_sha256"] == undisturbed


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(bench):
    bench.train("--until", 4)
    flip_a_byte(*file_of(bench, "tiny@4", "ema"))
    outcome = bench.run("train", bench.recipe, "--on", "local")
    assert outcome.code == 1 and "every checkpoint of run tiny is damaged" in outcome.err
    assert steps(bench) == [4] and bench.run("sample", "tiny").code == 1


def test_a_round_whose_end_is_damaged_is_redone_before_the_next(reproduced, bench):
    shutil.copytree(reproduced.root, bench.root, ignore=shutil.ignore_patterns("tiny-dcd*"))
    often = "--teacher", "tiny", *settings(cadence__checkpoint_every=2)
    bench.distill(*often, "--until", 4)
    flip_a_byte(*file_of(bench, "tiny-dcd1@4", "exp_avg-"))
    assert "Run the command again" in bench.run("distill", bench.recipe, "--on", "local", *often).err
    assert bench.distill(*often)["weights_sha256"] == weights_sha256(reproduced.weights("tiny-dcd2"))


def test_damaged_finished_weights_are_read_from_their_checkpoint(reproduced, bench, undisturbed, caplog):
    shutil.copytree(reproduced.root, bench.root)
    flip_a_byte(*file_of(bench, "tiny", "model.safetensors"))
    assert weights_sha256(bench.weights("tiny")) == undisturbed
    assert "model.safetensors is damaged" in caplog.text and len(damage(bench)) == 1


def test_nothing_stored_is_unpickled(bench, undisturbed):
    bench.train("--until", 4)
    suffixes = {path.suffix for path in (bench.folder / "root").glob("[dr]*/**/*") if path.is_file()}
    assert suffixes == {".json", ".bin", ".safetensors"}
    with (
        mock.patch.object(pickle, "load", side_effect=AssertionError),
        mock.patch("torch.load", side_effect=AssertionError),
    ):
        assert bench.train()["weights_sha256"] == undisturbed


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("room", [20_000, 120_000])
def test_a_full_disk_stops_the_run_and_keeps_its_checkpoints(bench, undisturbed, room):
    with small_disk(bench.folder / "root"):
        bench.train("--until", 4)
        ballast = bench.folder / "root/ballast"
        ballast.write_bytes(bytes(shutil.disk_usage(bench.root).free - room))
        outcome = bench.run("train", bench.recipe, "--on", "local")
        assert (
            outcome.code == 1 and "No space left on device" in outcome.err and "Traceback" not in outcome.err
        )
        assert steps(bench) == [4] and damage(bench) == []
        ballast.unlink()
        assert bench.train()["weights_sha256"] == undisturbed


@pytest.mark.slow
def test_a_second_launch_takes_over_and_the_first_stops(bench, bucket):
    bench.root = bucket
    endless = "train", bench.recipe, "--on", "local", *settings(train__steps=10**6, cadence__keep=1000)
    first = bench.start(*endless)
    bench.wait_for_step(first, "tiny", 4)
    # It sleeps until the second has taken the run, as one that was cut off would, and then both train.
    first.send_signal(signal.SIGSTOP)
    last = bench.registry.get("tiny").step + 12
    with mock.patch.object(
        tensorboard_logger.TensorBoardLogger, "add", lambda *_: first.send_signal(signal.SIGCONT)
    ):
        assert bench.json(*endless, "--until", last)["step"] == last
    outcome = bench.finish(first)
    assert outcome.code == 1 and "a newer launch has taken over" in outcome.err
    assert "Traceback" not in outcome.err

    owner, saved = None, []
    for number, entry in bench.registry.get("tiny").journal.entries.items():
        if isinstance(entry.event, Launched):
            owner = number
        elif isinstance(entry.event, Checkpoint):
            assert entry.event.folder.endswith(f"-{owner}")
            saved.append(entry.event.step)
    assert saved == list(range(4, saved[-1] + 1, 4)) and damage(bench) == []


def test_racing_writers_never_interleave(anywhere):
    def write(name):
        journal = Journal(open_store(anywhere.root), "run")
        with contextlib.suppress(SupersededError):
            journal.append(Launched(launch=name, code_version="", workers=1, device="cpu", precision=""))
            for _ in range(8):
                journal.append(Dropped(folder=name, reason="pruned"))

    writers = [threading.Thread(target=write, args=(str(number),)) for number in range(5)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    events, owner = (
        [entry.event for entry in Journal(open_store(anywhere.root), "run").entries.values()],
        None,
    )
    for event in events:
        owner = event.launch if isinstance(event, Launched) else owner
        assert isinstance(event, Launched) or event.folder == owner
    assert sum(isinstance(event, Launched) for event in events) == 5
    assert [type(event) for event in events[-9:]] == [Launched] + [Dropped] * 8
