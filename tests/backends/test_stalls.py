"""A worker that freezes is given up, and one that has a reason to be slow is not."""

import logging
import queue
import subprocess
import sys
import time

import psutil
import pytest
import torch

from duo_scale.runtime import watchdog
from duo_scale.runtime.world import World
from tests.backends.clusters.scenes import ENDLESS
from tests.workbench import has_ended, isolation, wait_until


@pytest.fixture
def watched(monkeypatch):
    """A watchdog whose second is a fiftieth of ours, its errors, and a way to let its time pass."""
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.01)
    monkeypatch.setenv("DUO_SCALE_STALL_SECONDS", "0.5")
    dog, errors, ticks = watchdog.Watchdog(), queue.Queue(), []

    def pass_ticks(count):
        due = len(ticks) + count
        wait_until(lambda: len(ticks) >= due)

    dog.store_wait = 0
    with dog.watching(World("cpu", alone=True), lambda: ticks.append(0) or dog.store_wait, errors.put):
        yield dog, errors, pass_ticks


def test_the_limit_follows_the_pace_of_each_kind_of_work(watched, caplog):
    dog, errors, pass_ticks = watched
    dog.expect("a step")
    dog.expect("a validation")
    pass_ticks(70)
    dog.expect("a validation")
    pass_ticks(140)
    assert errors.empty()
    dog.expect("a step")
    assert "a step was not done after" in str(errors.get(timeout=60))
    (report,) = (record.getMessage() for record in caplog.records if record.levelno == logging.ERROR)
    assert "Stack of worker 0" in report and "errors.get(timeout=60)" in report


def test_compiling_and_waiting_for_the_store_are_no_stall(watched):
    dog, errors, pass_ticks = watched
    compiled = torch.compile(lambda values: values + 1, backend=lambda graph, _: pass_ticks(100) or graph)
    values = torch.zeros(1)
    dog.expect("a step")
    dog.expect("a step")
    dog.store_wait = 5
    pass_ticks(100)
    dog.store_wait = 0
    compiled(values)
    dog.expect(None)
    assert errors.empty()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_peers_outwait_one_that_waits_for_the_store_and_name_one_that_froze(bench, bucket, relay):
    bench.root, held = bucket, []
    command = "train", bench.recipe, "--on", "local", "--workers", 2, *ENDLESS
    driver = bench.start(*command, DUO_SCALE_STALL_SECONDS="15")
    bench.wait_for_step(driver, "tiny", 20)

    def hold_a_commit(method, path):
        # Only the first worker writes the index, so the second knows of no reason to wait.
        if method == "PUT" and path.endswith("index.json") and not held:
            held.append("holding")
            time.sleep(25)
            held.append("done")

    relay.fault = hold_a_commit
    wait_until(lambda: "done" in held)
    bench.wait_for_step(driver, "tiny", bench.registry.get("tiny").step + 20)
    assert "Stack of" not in driver.log.read_text()

    frozen = [each for each in psutil.Process(driver.pid).children() if "spawn_main" in str(each.cmdline())][
        1
    ]
    frozen.suspend()
    wait_until(lambda: "Stalled" in bench.json("status")["launches"][0]["detail"])
    outcome = bench.finish(driver)
    assert outcome.code == 1 and "did not answer; run the same command to go on" in outcome.err
    log = bench.run("logs").out
    assert "and worker 1 on " in log and "Stack of worker 0:" in log and has_ended(frozen)


# Both workers spend twice the limit on their first step, and then the second one freezes in it.
FIRST_STEP = """
import os, queue, signal, sys, time, torch
from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.runtime import watchdog
from duo_scale.runtime.world import World

watchdog._TICK_SECONDS, watchdog._LEAST_SILENCE_SECONDS, watchdog._SECONDS_FOR_PEERS = 0.1, 0, 1
child = os.fork()
join_on_loopback(torch.distributed.FileStore(sys.argv[1], 2), int(not child), 2, "cpu")
dog, errors = watchdog.Watchdog(), queue.Queue()
with dog.watching(World("cpu"), lambda: 0, errors.put):
    dog.expect("a step")
    if not child:
        signal.pause()
    time.sleep(10)
    try:
        print(errors.empty(), flush=True)
        os.kill(child, signal.SIGSTOP)
        print(errors.get(timeout=100), flush=True)
    finally:
        os.kill(child, signal.SIGKILL)
        os._exit(0)
"""


@pytest.mark.slow
def test_a_first_step_may_be_slow_but_its_workers_may_not_freeze(tmp_path, monkeypatch):
    monkeypatch.setenv("DUO_SCALE_STALL_SECONDS", "5")
    program = [*isolation(), sys.executable, "-c", FIRST_STEP, tmp_path / "store"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=190)
    assert done.stdout.startswith("True\na worker was silent for 5 s"), done.stdout + done.stderr
