"""Supervising workers, with stand-ins that need no torch and so start at once."""

import multiprocessing
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from duo_scale.backends import children
from duo_scale.backends.stop import Stop
from duo_scale.errors import WorkerLostError
from duo_scale.runtime.progress import ignore_progress


def hang(*_):
    threading.Event().wait()


def lose_a_peer(*_):
    raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_named_and_takes_the_others_with_it(monkeypatch, capfd):
    monkeypatch.setattr(children, "_GRACE_SECONDS", 0.5)
    works = {"worker 0": lose_a_peer, "worker 1": hang, "worker 2": die}
    with pytest.raises(WorkerLostError, match="worker 2 was killed by SIGKILL"):
        children.run_children(works, ignore_progress, Stop())
    assert not set(works) & {each.name for each in multiprocessing.active_children()}
    assert "Traceback" not in capfd.readouterr().err


def appear_and_hang(mark, *_):
    Path(mark).touch()
    hang()


def drive(mark):
    children.run_children({"worker": partial(appear_and_hang, mark)}, ignore_progress, Stop())


def test_workers_do_not_outlive_a_killed_driver(bench):
    # The workbench imports torch, and the children import this module.
    from tests.workbench import has_ended, wait_until

    mark, script = bench.folder / "up", f"import sys, {__name__} as this; this.drive(sys.argv[1])"
    driver = bench.start(
        mark, prefix=(sys.executable, "-c", script), PYTHONPATH=str(Path(__file__).parents[2])
    )
    wait_until(lambda: mark.exists() or driver.poll() is not None)
    workers = psutil.Process(driver.pid).children()
    driver.kill()
    wait_until(lambda: all(map(has_ended, workers)), 60)
    assert workers and mark.exists()
