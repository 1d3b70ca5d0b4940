"""Snapshots and the other caches: they save requests, and the records that they repeat stay the truth."""

import shutil
from pathlib import Path

import pytest

from duo_scale.cli import bench_command
from duo_scale.config.site import RaySite
from duo_scale.errors import StoppedError, SupersededError
from duo_scale.registry.launches import Launch, LaunchRecord
from duo_scale.registry.records import Dropped, Launched, Parent, RunRecord
from duo_scale.registry.snapshots import Snapshot
from duo_scale.storage.store import open_store
from duo_scale.tools.bench.measure import isolated
from duo_scale.tools.bench.request_case import count_requests, fill
from tests.workbench import flip_a_byte, settings

RELEASE = Path(__file__).parents[1] / "release/store"
RECORD = RunRecord.read(open_store(str(RELEASE)), "runs/paused/run.json")
SNAPSHOTS = "journal/snapshot-older.json", "journal/snapshot-recent.json"


def launch():
    return Launched(launch=None, code_version="", workers=1, device="cpu", precision="")


def grow(run, count, label="x"):
    for number in range(count):
        run.journal.append(Dropped(folder=f"{label}{number}", reason="pruned"))
    return run


def make(bench, entries=20, label="x", **changes):
    run = bench.registry.create(RECORD.model_copy(update={"name": "a", **changes}))
    run.journal.append(launch())
    return grow(run, entries - 1, label)


def opened(bench):
    return bench.registry.get("a").journal


def cost(relay, action):
    """Less the launch's heartbeat, its count of hours and TensorBoard's log, which go by the clock."""
    relay.requests.clear()
    action()
    timed = "/cancel", "/pulse.json", "/log/", "/spending/", "/tensorboard/"
    return [(method, path) for method, path, _ in relay.requests if not any(part in path for part in timed)]


def test_status_and_resuming_cost_the_same_at_ten_times_the_size(bench, bucket, relay):
    counts, often = [], settings(cadence__keep=1, cadence__log_every=100)
    for scale in (1, 10):
        bench.root = f"{bucket}/{scale} times"
        bench.train("--until", 1, *often)
        fill(bench.registry, "tiny", runs=4, entries=60 * scale, launches=3 * scale)
        first, shown = bench.json("status"), []
        status = cost(relay, lambda shown=shown: shown.append(bench.json("status")))
        assert shown == [first] and {method for method, _ in status} == {"GET"}
        resume = cost(relay, lambda: bench.train("--until", 2, *often))
        assert not [path for _, path in resume if "other-" in path]
        # The older snapshot is rewritten only now and then.
        counts.append((len(status), len([each for each in resume if "snapshot-older" not in each[1]])))
    assert counts[0] == counts[1] and counts[0][0] == 5 + 5 * 4 and counts[0][1] <= 80


def test_the_benchmark_counts_what_the_server_sees(bench, bucket, relay):
    outcome = bench.run("bench", "--case", "requests")
    assert outcome.code == 2 and "needs an s3:// --root" in outcome.err
    bench.root = bucket
    make(bench, 3)
    relay.requests.clear()
    figures = isolated(count_requests, bench_command._command, ["status", "--root", bucket])
    assert figures["requests"] == len(relay.requests) > 5


def test_a_reader_that_fell_behind_catches_up_from_the_snapshots(bench, bucket, relay):
    bench.root = bucket
    writer, reader = make(bench, 2), bench.registry
    assert len(reader.get("a").journal.entries) == 2
    grow(writer, 30)
    assert len(cost(relay, lambda: reader.get("a").journal)) == 5
    assert reader.get("a").journal.entries == writer.journal.entries


def test_a_root_that_cannot_be_written_is_read_from_its_entries(bench, bucket, relay):
    bench.root = bucket
    run = make(bench, 8)
    expected = bench.json("status")
    for name in (*(f"runs/a/{name}" for name in SNAPSHOTS), "parents.json"):
        bench.registry.root.delete(name)
    relay.fault = lambda method, path: None if method in ("GET", "HEAD") else 403
    outcome = bench.run("status")
    assert outcome.code == 0 and not outcome.err and bench.json("status") == expected
    assert not run.store.exists(SNAPSHOTS[1])


def test_appends_do_not_rewrite_the_whole_history(bench, monkeypatch):
    copies = []
    monkeypatch.setattr(Snapshot, "try_write", lambda snapshot, *_: copies.append(len(snapshot.entries)))
    make(bench, 400)
    assert sum(copies) < 400**1.5 * 1.1


@pytest.mark.parametrize("name", SNAPSHOTS)
@pytest.mark.parametrize("fault", ["stale", "damaged", "missing", "newer"])
def test_a_bad_snapshot_is_passed_over_and_mended(bench, monkeypatch, name, fault):
    run = make(bench, 6)
    stale = run.store.read(name)
    whole = grow(run, 16).store.read(name)
    if fault == "newer":
        snapshot = Snapshot.read(run.store, name)
        with monkeypatch.context() as patch:
            patch.setattr(Snapshot, "VERSION", 2)
            snapshot.try_write(run.store, name)
    elif fault == "stale":
        run.store.write(name, stale)
    else:
        flip_a_byte(run.store, name) if fault == "damaged" else run.store.delete(name)
    assert opened(bench).entries == run.journal.entries and run.store.read(name) == whole


def test_a_snapshot_that_was_copied_after_its_entries_does_not_count(bench):
    run = make(bench)
    for number in range(12, 20):
        run.store.delete(f"journal/{number:08d}.json")
    ahead = {name: run.store.read(name) for name in SNAPSHOTS}
    assert list(opened(bench).entries) == list(range(12))
    # Nor once the copy has gone its own way as far.
    copy = grow(bench.registry.get("a"), 10, "y")
    for name, content in ahead.items():
        run.store.write(name, content)
    assert opened(bench).entries == copy.journal.entries


def test_a_gap_beyond_the_snapshot_is_seen_and_heals(anywhere):
    run = make(anywhere, 5)
    behind = run.store.read(SNAPSHOTS[1])
    late = grow(run, 4).store.read("journal/00000005.json")
    run.store.write(SNAPSHOTS[1], behind)
    run.store.delete("journal/00000005.json")
    for _ in range(2):
        journal = opened(anywhere)
        assert max(journal.entries) == 8 and [
            "05.json is missing" in each for each in journal.unreadable.values()
        ] == [True]
    run.store.write("journal/00000005.json", late)
    assert opened(anywhere).entries == run.journal.entries


def test_the_launch_of_a_deleted_run_cannot_pass_its_history_to_the_new_one(bench):
    old = make(bench, 16)
    old.store.delete("")
    new = make(bench, 3, "y", created="2030-01-01T00:00:00+00:00")
    grow(old, 1)
    assert opened(bench).entries == new.journal.entries | {16: old.journal.entries[16]}


def test_a_superseded_launch_stays_out_whatever_the_snapshots_say(bench):
    first = make(bench, 5)
    behind = first.store.read(SNAPSHOTS[1])
    opened(bench).append(launch())
    first.store.write(SNAPSHOTS[1], behind)
    for _ in range(2):
        with pytest.raises(SupersededError):
            grow(first, 1)
    assert max(opened(bench).entries) == opened(bench).newest_launch == 5


def test_verify_reads_the_entries_that_a_snapshot_covers(bench):
    shutil.copytree(RELEASE, bench.root)
    run = grow(bench.registry.get("paused"), 8)
    flip_a_byte(run.store, "journal/00000001.json")
    run.store.delete("journal/00000002.json")
    run.store.write("journal/00000006.json", run.store.read("journal/00000007.json"))
    assert bench.registry.get("paused").journal.entries == run.journal.entries
    outcome = bench.run("registry", "verify", "paused")
    assert outcome.code == 1
    for fault in ("00000001.json is damaged", "00000002.json is missing", "differ from the entries"):
        assert fault in outcome.out


def test_pruning_spares_the_parent_of_a_run_that_was_made_again_or_copied_in(bench):
    def child(name, step):
        parent = Parent(run="a", step=step, weights="ema", weights_sha256="")
        return RECORD.model_copy(update={"name": name, "parent": parent})

    trainer = bench.registry
    make(bench, 1)
    other = trainer.create(RECORD.model_copy(update={"name": "b"}))
    assert trainer.steps_with_children("a") == set()
    noted = trainer.root.read("parents.json")
    other.store.delete("")
    bench.registry.create(child("b", 3))
    # As if a slower writer had come last.
    trainer.root.write("parents.json", noted)
    trainer.root.write("runs/c/run.json", child("c", 5).encode())
    for _ in range(2):
        assert trainer.steps_with_children("a") == {3, 5}
    other.store.delete("")
    assert trainer.steps_with_children("a") == {5}


def test_status_follows_launches_that_end_or_are_deleted(bench):
    root, about = bench.registry.root, {"title": "train a", "runs": ["a"], "subject": "a", "request": {}}
    record = LaunchRecord(created=RECORD.created, code_version="", backend="local", ray=RaySite(), **about)

    def states():
        return [each["state"] for each in bench.json("status")["launches"]]

    first, second = (Launch(root, f"20300101-000000-00000{number}", record) for number in (1, 2))
    first.commit()
    assert states() == ["lost"]
    first.end(StoppedError("stopped"))
    assert states() == ["stopped"]
    second.commit()
    second.end(None)
    assert states() == []
    second.store.delete("")
    assert states() == ["stopped"]
