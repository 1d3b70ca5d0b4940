"""No figure is shown beside weights that it does not belong to, or without the warning that it needs."""

import json
import shutil
from pathlib import Path
from unittest import mock

from duo_scale.registry.records import Dropped
from duo_scale.report.results import BOUND, JUDGED, select
from duo_scale.report.sections import Report
from duo_scale.tasks import validation
from tests.workbench import settings


def test_rounds_are_never_set_beside_a_teacher_that_was_trained_anew(reproduced, bench):
    shutil.copytree(reproduced.root, bench.root)
    bench.recipe, other = reproduced.recipe, settings(train__lr=0.02)
    shutil.rmtree(f"{bench.root}/runs/tiny")
    again = "reproduce", bench.recipe, "--on", "local", *other
    early = bench.run(*again)
    assert early.code == 2 and "tiny-dcd1 was distilled from tiny@12" in early.err and "is gone" in early.err
    assert bench.registry.find("tiny") is None

    new = bench.train(*other)["weights_sha256"]
    refusal = bench.run(*again)
    assert refusal.code == 2 and "has other weights now" in refusal.err
    assert bench.run("distill", bench.recipe, "--on", "local", "--teacher", "tiny").code == 2
    shown = bench.run("registry", "show", "tiny-dcd2").out
    assert new[:12] not in shown and reproduced.registry.get("tiny").finished.weights_sha256[:12] in shown
    (fault,) = json.loads(bench.run("registry", "verify", "--json").out)["damage"]
    assert "the parent of tiny-dcd1" in fault
    models = Report(bench.registry).models
    assert {model.name: len(model.family) for model in models} == {"tiny": 1, "tiny-dcd1": 2}
    assert "has other weights now" in Path(bench.json("report")["report"]).read_text()

    # The new run of that name is not what they need.
    bench.json("registry", "delete", "tiny", "--dry-run")
    bench.json(*refusal.err.rpartition("made from it: duo-scale ")[2].split())
    assert bench.json(*again)["refs"] == reproduced.outcome["refs"]
    assert bench.json("registry", "verify")["damage"] == []


def test_a_result_does_not_outlive_its_weights_and_a_replaced_judge_is_told_apart(bench):
    judge = "--name", "judge", *settings(objective="{kind: ar}", distill="null")
    bench.train(*judge)
    bench.train("--until", 8)
    bench.json("evaluate", "tiny")
    bench.json("judge", "tiny", "--judge", "judge", "--steps", 2, "--count", 2)
    shutil.rmtree(f"{bench.root}/runs/judge")
    bench.train(*judge, *settings(seed=1))
    results = select(Report(bench.registry).results, run="tiny")
    (judge_name,) = set(select(results, kind=JUDGED).judge)
    assert len(select(results, kind=BOUND)) == 1 and judge_name.startswith("an earlier judge@12")

    # Redone with other dropout, as a GPU redoes it with other rounding.
    bench.registry.get("tiny").journal.append(Dropped(folder="checkpoints/000000008-0", reason="damaged"))
    bench.train("--until", 8, *settings(resources__micro_batch=2))
    assert select(Report(bench.registry).results, run="tiny").empty


def test_best_compares_only_bounds_of_the_same_rows_and_pruning_keeps_each_best(bench):
    estimate, nlls = validation.estimate_bound, iter([2, 1, 3, 4.5, 4, 5])

    def scored(*arguments):
        return mock.Mock(nll=next(nlls), stderr=estimate(*arguments).stderr)

    often = settings(cadence="{validate_every: 2, keep: 1, validation_rows: 2}")
    with mock.patch.object(validation, "estimate_bound", scored):
        bench.train("--until", 6, *often)
        assert bench.registry.resolve("tiny@best").ref == "tiny@4"
        bench.train(*often, *settings(cadence__validation_rows=9))
    shown = bench.run("registry", "show", "tiny@best")
    assert shown.out.startswith("tiny@10") and "On other rows it is tiny@4" in shown.err
    assert [checkpoint.step for checkpoint in bench.registry.get("tiny").checkpoints] == [4, 10, 12]
    assert "validated on 2, then 9 rows" in bench.run("status").out


def test_a_run_that_is_worse_than_guessing_says_so_everywhere_and_is_not_distilled(bench, reproduced):
    outcome = bench.run("reproduce", bench.recipe, "--on", "local", *settings(train__lr=1000))
    words = "tiny is worse than guessing at step 12"
    assert outcome.code == 1 and "uniform guessing 5.65. No good checkpoint was saved" in outcome.err
    assert (
        "It is not distilled" in bench.run("distill", bench.recipe, "--teacher", "tiny", "--on", "local").err
    )
    assert bench.registry.names() == ["tiny"] and "--set train.lr=100," in outcome.err
    assert words in bench.run("logs").out and words in bench.json("status")["runs"][0]["warnings"][0]
    bench.json("evaluate", "tiny")
    page, markdown = (Path(bench.json("report")[kind]).read_text() for kind in ("report", "markdown"))
    assert words in markdown and words in page.partition('id="run-tiny"')[2]
    assert "worse than guessing" in page.partition("<section")[0]
    assert not any(run["warnings"] for run in reproduced.json("status", "tiny", "tiny-dcd2")["runs"])
