"""`resources.max_gpu_hours`. Most of these tests have a clock on which each step takes an hour."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from duo_scale.registry.spending import Spending, spending_of
from duo_scale.tasks import metering
from duo_scale.tasks import run as stage_runner
from duo_scale.tasks.evaluation_specs import EvaluateTask
from duo_scale.training.state import TrainState
from tests.backends.clusters.scenes import ENDLESS
from tests.sweeps.scenes import write_sweep
from tests.workbench import settings, wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(hours=0, before_step=lambda step: None)
    update = TrainState.update

    def slow_update(state, *arguments):
        clock.before_step(state.step)
        clock.hours += 1
        return update(state, *arguments)

    monkeypatch.setattr(TrainState, "update", slow_update)
    monkeypatch.setattr(metering, "monotonic", lambda: 3600 * clock.hours)
    return clock


def capped(bench, command, hours, *more, recipe=None):
    cap = settings(resources__max_gpu_hours=hours)
    return bench.run(command, recipe or bench.recipe, "--on", "local", *cap, *more)


def steps(bench):
    return {run.name: run.step for run in bench.registry.runs()}


def hours_of(bench, name="tiny"):
    return sum(part.gpu_hours for part in spending_of(bench.registry.get(name)))


def test_one_cap_covers_every_launch_and_run_and_raising_it_changes_no_bit(bench, clock, reproduced):
    bench.train("--until", 2)
    stopped = capped(bench, "reproduce", 4.5)
    assert stopped.code == 3 and steps(bench) == {"tiny": 5}
    assert "saved at step 5, as the spending cap is reached" in stopped.err and "5 of 4.5 GPU" in stopped.err
    assert [launch["state"] for launch in bench.json("status")["launches"]] == ["stopped"]

    launches = bench.registry.root.list("launches")
    again = capped(bench, "reproduce", 5)
    assert again.code == 3 and "nothing was started" in again.err
    assert bench.registry.root.list("launches") == launches
    plan = bench.json("plan", bench.recipe, *settings(resources__max_gpu_hours=5))["cap"]
    assert (plan["spent"], plan["stops_in"], plan["steps_done"]) == (5, "train tiny", 5)

    assert capped(bench, "reproduce", 14).code == 3 and steps(bench) == {"tiny": 12, "tiny-dcd1": 2}
    assert capped(bench, "reproduce", 21).code == 0
    for run in reproduced.registry.runs():
        assert bench.registry.get(run.name).finished.weights_sha256 == run.finished.weights_sha256
    # Finished work is not held up by a cap, and a given teacher's training is not the command's.
    assert capped(bench, "reproduce", 1).code == 0
    assert capped(bench, "distill", 3, "--teacher", "tiny", "--name", "other").code == 3
    assert steps(bench)["other-dcd1"] == 3


def test_evaluation_counts_and_is_stopped_too(bench, clock, monkeypatch):
    evaluate = stage_runner._RESULT_RUNNERS[EvaluateTask]

    def slow_evaluation(task, context):
        evaluate(task, context)
        clock.hours += 10

    monkeypatch.setitem(stage_runner._RESULT_RUNNERS, EvaluateTask, slow_evaluation)
    short = settings(train__steps=2, distill="null")
    assert capped(bench, "reproduce", 11, *short).code == 3
    assert hours_of(bench) == 12 and len(bench.registry.store_of("tiny").list("bound")) == 1
    given = capped(bench, "reproduce", 10, *short, "--model", "tiny")
    assert given.code == 3 and "10 of 10 GPU hours" in given.err

    alone = bench.run("evaluate", "tiny", *settings(resources__max_gpu_hours=1))
    assert alone.code == 2 and "would not stop this command" in alone.err


def test_a_killed_launch_counts_as_far_as_it_was_recorded(bench, clock, monkeypatch):
    monkeypatch.setattr(metering, "_SECONDS_BETWEEN_RECORDS", 0.01)
    left_by_a_kill = bench.folder / "killed"

    def copy_before_the_first_checkpoint(step):
        if step == 3:
            wait_until(lambda: hours_of(bench) == 3)
            shutil.copytree(
                f"{bench.root}/runs", left_by_a_kill / "runs", ignore=shutil.ignore_patterns(".*")
            )

    clock.before_step = copy_before_the_first_checkpoint
    bench.train("--until", 4)
    clock.before_step = lambda step: None
    bench.root = str(left_by_a_kill)
    assert steps(bench) == {"tiny": 0}
    assert capped(bench, "train", 5).code == 3 and steps(bench) == {"tiny": 2}


def test_a_launch_with_no_record_counts_up_to_its_last_checkpoint(bench):
    times = (f"2030-01-01T{hour:02}:00:00+00:00" for hour in (1, 3, 8))
    with mock.patch("duo_scale.registry.journal.now", side_effect=times):
        bench.train("--until", 8)
    shutil.rmtree(Path(bench.root, "runs/tiny/spending"))
    assert hours_of(bench) == 7


def test_a_sweeps_trials_share_the_cap_and_none_counts_as_failed(bench, clock):
    sweep = write_sweep(bench, {"train.lr": [0.01, 0.02, 0.03]})
    assert capped(bench, "sweep", 6, *settings(train__steps=4), recipe=sweep).code == 3
    assert sorted(steps(bench).values()) == [2, 4]
    assert bench.registry.root.list("sweeps/search/failures") == []


def test_a_trial_stops_for_what_the_trials_beside_it_spend(bench, clock, monkeypatch):
    monkeypatch.setattr(metering, "_SECONDS_BETWEEN_RECORDS", 0.01)
    sweep = write_sweep(bench, {"train.lr": [0.01, 0.02]})
    count = metering.Meter._count
    counted = []

    def noting_count(meter, until):
        count(meter, until)
        counted.append(until)

    def spend_elsewhere(step):
        if step == 1:
            (run,) = bench.registry.runs()
            spent = Spending(
                run_created=run.record.created, launch="other", activity="training", workers=5, seconds=3600
            )
            run.store.write("spending/other.json", spent.encode())
        elif step == 4:
            wait_until(lambda: len(counted) > 1)

    monkeypatch.setattr(metering.Meter, "_count", noting_count)
    clock.before_step = spend_elsewhere
    assert capped(bench, "sweep", 10, recipe=sweep).code == 3 and list(steps(bench).values()) == [5]


def test_kuberay_is_given_no_reason_to_rent_another_cluster(bench, clock, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    for _ in range(2):
        outcome = capped(bench, "train", 1)
        assert outcome.code == 0 and "spending cap is reached" in outcome.err


@pytest.mark.slow
def test_two_workers_stop_together_and_both_are_counted(bench):
    outcome = capped(bench, "train", 0.0005, *ENDLESS, "--workers", 2)
    assert outcome.code == 3 and "spending cap is reached" in outcome.err, outcome.err
    (spent,) = spending_of(bench.registry.get("tiny"))
    assert spent.workers == 2 and spent.gpu_hours >= 0.0005


def test_plan_says_whether_and_where_the_cap_is_reached(bench):
    def planned(hours, form=bench.json):
        return form("plan", "owt", *settings(resources__max_gpu_hours=hours))

    free = planned("null")
    training = next(task for task in free["tasks"] if task["kind"] == "train")
    assert free["cap"] is None
    half = planned(training["gpu_hours"] / 2)["cap"]
    assert half["will_be_reached"] and half["needed"] == pytest.approx(free["cost"]["gpu_hours_left"])
    assert (half["stops_in"], half["steps_done"]) == ("train owt", pytest.approx(500_000, abs=1))
    assert "WILL BE REACHED during distill owt-dcd1" in planned(training["gpu_hours"] + 1, bench.run).out
    assert not planned(half["needed"] + 1)["cap"]["will_be_reached"]
