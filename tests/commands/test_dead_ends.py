"""Whatever goes wrong, there is a way on, and the way that a message names works."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from duo_scale.data.shards import DataRef, Dataset
from duo_scale.registry import retention
from duo_scale.registry.copies import replace_by_alias
from duo_scale.registry.launches import HeartbeatRecord
from duo_scale.report.comparability import public_manifest
from duo_scale.storage.records import now
from tests.backends.clusters.scenes import latest_launch
from tests.workbench import flip_a_byte, settings


def steps(bench, name="tiny"):
    return [checkpoint.step for checkpoint in bench.registry.get(name).checkpoints]


def final(reproduced):
    return reproduced.registry.get("tiny").finished.weights_sha256


def test_a_damaged_record_protects_only_what_that_run_may_have_started_from(bench):
    often = settings(cadence="{checkpoint_every: 1, keep: 1, validate_every: 100}")
    bench.train("--until", 2, *often)
    with mock.patch("duo_scale.registry.journal.now", return_value="2999-01-01T00:00:00+00:00"):
        bench.distill("--teacher", "tiny", "--until", 1)
    flip_a_byte(bench.registry.store_of("tiny-2-dcd1"), "run.json")
    with mock.patch("duo_scale.registry.journal.now", return_value="2999-01-02T00:00:00+00:00"):
        bench.train(*often, *settings(cadence__keep=3))
    assert steps(bench) == [2, 10, 11, 12]
    bench.json("registry", "prune")
    assert (
        steps(bench) == [2, 12] and "Restore it from a copy, or delete" in bench.run("registry", "verify").out
    )


@pytest.mark.parametrize("has_copy", [True, False])
def test_repair_mends_a_cut_off_journal_entry_and_loses_no_checkpoint(bench, reproduced, has_copy):
    bench.train("--until", 8)
    bench.json("evaluate", "tiny")
    journal = Path(bench.root, "runs/tiny/journal")
    for path in (journal / "00000001.json", *Path(bench.root).glob("runs/tiny/bound/*")):
        os.truncate(path, 40)
    for path in () if has_copy else journal.glob("snapshot*"):
        path.unlink()
    failed = bench.run("registry", "verify")
    assert failed.code == 1 and failed.out.count("`duo-scale registry verify --repair` repairs this") == 2
    assert bench.json("registry", "verify", "--repair")["damage"] == []
    assert steps(bench) == [4, 8] and bench.train()["weights_sha256"] == final(reproduced)
    assert bench.json("status")["runs"][0]["step"] == 12


def test_a_checkpoint_that_is_pruned_while_verify_reads_is_no_damage(bench):
    bench.train("--until", 8)
    check = retention.damage_in_checkpoint

    def prune_first(entry, *_):
        run = bench.registry.get("tiny")
        for removal in retention.removable(bench.registry, run, keep=1):
            retention.remove(run, removal)
        return check(entry)

    with mock.patch.object(retention, "damage_in_checkpoint", prune_first):
        assert bench.json("registry", "verify")["damage"] == []
    assert steps(bench) == [8]


def test_a_root_moves_with_the_prepared_data_inside_it(bench):
    old, out = bench.root, f"{bench.root}/mine/rows"
    bench.json("prepare", bench.text, "--out", out, "--tokenizer", "bpe:283", "--length", 12)
    bench.train("--until", 4, *settings(data__train=out))
    bench.root = shutil.move(old, f"{old}-moved")
    assert (
        bench.train(*settings(data__train=out))["finished"] and bench.json("evaluate", "tiny")["unigram_nll"]
    )
    assert bench.json("registry", "verify")["damage"] == []
    # A record of format version 1 names it by its whole path.
    assert Dataset.open(bench.registry.root, DataRef(url=out)).store.url == f"{bench.root}/mine/rows"


@contextlib.contextmanager
def read_only(folder):
    if subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], capture_output=True).returncode:
        pytest.skip("mounting a folder read-only needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_read_only_root_can_be_sampled_scored_and_reported(bench):
    bench.train()
    commands = ("sample", "tiny", "--steps", 2), ("evaluate", "tiny", "--data", bench.text, "--rows", 4)
    with read_only(bench.root):
        outcomes = [bench.run(*command) for command in commands]
        assert all(each.code == 0 and "shown and not stored" in each.err for each in outcomes), outcomes
        page = bench.json("report", "--out", bench.folder / "page.html")["report"]
        assert "tiny" in Path(page).read_text() and bench.run("report").code == 1
    assert [each.out for each in outcomes] == [bench.run(*command).out for command in commands]


def test_prune_removes_the_copy_that_a_touch_made_and_it_is_not_made_again(bench, reproduced):
    bench.train("--until", 4)
    os.utime(bench.text, (0, 0))
    bench.train("--until", 8)
    assert len(list(Path(bench.root).glob("data/*/shards-*"))) == 4
    assert len(bench.json("registry", "prune")["removed_data"]) == 2
    outcome = bench.run("train", bench.recipe, "--on", "local")
    assert "prepare" not in outcome.err and final(reproduced)[:12] in outcome.out
    assert len(list(Path(bench.root).glob("data/*/shards-*"))) == 2


def advice(outcome, start):
    assert outcome.code, outcome.err
    return shlex.split(re.search(f"{start} (.*?)(, or another rate|$)", outcome.err.strip())[1])


def copy_of(bench, url, name):
    shutil.copytree(f"{bench.root}/{url}", f"{bench.root}/data/{name * 16}")
    return f"data/{name * 16}"


def test_rows_behind_aliases_are_kept_found_and_named(bench, reproduced):
    bench.train("--until", 4)
    root, pin = bench.registry.root, bench.registry.get("tiny").record.train_data
    spare, middle, last = (copy_of(bench, pin.ref.url, name) for name in "0ef")
    replace_by_alias(root, pin.ref.url, middle)
    replace_by_alias(root, middle, last)
    (removed,) = bench.json("registry", "prune")["removed_data"]
    assert (removed["url"], removed["copy_of"]) == (spare, last)
    assert bench.json("registry", "show", "tiny")["train_data"]["url"] == root.url_of(last)
    assert public_manifest(root, pin.model_copy(update={"sources": ["hub:a/b"]})).documents == 180
    bench.text.write_text("A new first line.\n" + bench.text.read_text())
    flags = advice(bench.run("train", bench.recipe, "--on", "local"), "so far, add")
    assert bench.train(*flags)["weights_sha256"] == final(reproduced)
    replace_by_alias(root, last, middle)
    assert Dataset.find(root, pin.ref) is None


def test_the_way_on_after_an_edited_text_works(bench, reproduced):
    bench.root = f"{bench.root} of: mine"
    bench.train("--until", 4)
    bench.text.write_text("A new first line.\n" + bench.text.read_text())
    flags = advice(bench.run("train", bench.recipe, "--on", "local"), "so far, add")
    assert bench.train(*flags)["weights_sha256"] == final(reproduced)


def test_the_way_to_train_longer_works_even_without_the_text(bench):
    bench.train()
    bench.text.unlink()
    longer = settings(train__steps=14)
    flags = advice(bench.run("train", bench.recipe, "--on", "local", *longer), "and then add")
    assert bench.train(*longer, *flags)["ref"] == "NEW@14"


def test_the_way_on_after_a_round_diverges_keeps_the_teacher(bench, reproduced):
    shutil.copytree(reproduced.root, bench.root, ignore=shutil.ignore_patterns("tiny-dcd*"))
    outcome = bench.run("reproduce", reproduced.recipe, "--on", "local", *settings(distill__lr="6.0e+37"))
    assert "float32" not in outcome.err
    flags = shlex.split(re.search("`duo-scale distill RECIPE (.*)`", outcome.err)[1])
    assert flags[:2] == ["--teacher", "tiny@12"] and flags[-1] == "distill.lr=6e+36"
    assert bench.distill(*flags[:-1], "distill.lr=0.003")["ref"] == "NEW-dcd2@8"


@pytest.mark.parametrize(("live", "shown"), [(3, "4/12 "), (6, "6/12 (saved at 4)")])
def test_status_gives_a_run_one_step(bench, live, shown):
    bench.train("--until", 4)
    launch = latest_launch(bench)
    launch.store.delete("ending.json")
    bench.registry.root.delete("launches.json")
    launch.note(
        HeartbeatRecord(
            time=now(), host="h", process=None, activity=f"train tiny: 5%  step {live}/12  loss 3"
        )
    )
    text = bench.run("status").out
    assert shown in text and text.count("/12") == 1 and "train tiny: loss 3" in text
