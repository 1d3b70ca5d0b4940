"""What only matters with many workers: their sockets, their time-outs, their drivers and their saves."""

import resource
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from duo_scale.errors import UserError, WorkerLostError
from duo_scale.runtime.hardware import choose_device
from duo_scale.runtime.world import join_process_group
from duo_scale.training import loop
from tests.workbench import isolation, settings

# One of several ranks that may open only a few more files than it has, as 340 ranks may under SLURM.
CROWD = """
import os, resource, socket, sys, torch
from duo_scale.backends.rendezvous import join_across_nodes
from duo_scale.runtime.world import World
from duo_scale.training.sharding import mesh_of

ours, theirs = socket.socketpair()
rank = 2 * (os.fork() > 0) + (os.fork() > 0)
socket.gethostname = lambda: f"node{rank // 2}"

def share(address):
    if address:
        ours.send(address.ljust(30).encode() * 3)
    return address or theirs.recv(30).decode().strip()

hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 4, hard))
join_across_nodes(lambda: "127.0.0.1", share, rank, 4, "cpu")
world = World("cpu")
groups = mesh_of(world).get_all_groups()
minutes = [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60 for group in groups]
found = world.gather(minutes)
if rank == 3:
    print(found)
"""


@pytest.mark.slow
def test_ranks_raise_their_limit_on_files_and_every_group_outwaits_the_store(monkeypatch):
    monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "3000")
    done = subprocess.run(
        [*isolation(), sys.executable, "-c", CROWD], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.strip() == str([[60.0, 60.0]] * 4), done.stderr


# Worker 1 stays away from step 1 until worker 0 is past it, and raises a flag at step 5.
AGREEING = """
import os, sys, torch
from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.runtime.world import World
from duo_scale.training import agreement

agreement._SLOW_STEP_SECONDS = float("inf")
rank = int(os.fork() > 0)
store = torch.distributed.FileStore(sys.argv[1], 2)
join_on_loopback(store, rank, 2, "cpu")
world = World("cpu")
polls = agreement.Agreement(world)
for step in range(1000):
    if (rank, step) == (1, 1):
        store.wait(["past 1"])
    if polls.poll([False, rank == 1 and step >= 5]) != [False, False]:
        break
    store.set(f"past {step}", "")
steps = world.gather(step)
if rank:
    print(*steps)
"""


@pytest.mark.slow
def test_no_step_waits_for_an_agreement_and_all_workers_act_at_the_same_step(tmp_path):
    program = [*isolation(), sys.executable, "-c", AGREEING, tmp_path / "store"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=200)
    first, second = map(int, done.stdout.split())
    assert 5 < first == second < 999, done.stderr


# The action ends only after three messages have reached the other worker, each of which renews its time-out.
WAITING = """
import os, sys, threading, torch.distributed as dist
from duo_scale.errors import UserError
from duo_scale.runtime import world

rank = int(os.fork() == 0)
world.join_process_group("cpu", dist.FileStore(sys.argv[1], 2), rank, 2)
workers = world.World("cpu")
world._KEEP_ALIVE_SECONDS = 0.01
sent = threading.Semaphore(0)
broadcast = dist.broadcast_object_list

def counted(*arguments, **options):
    broadcast(*arguments, **options)
    sent.release()

def fail():
    raise UserError("failed")

dist.broadcast_object_list = counted
result = workers.on_leader_without_timeout(lambda: all(sent.acquire(timeout=60) for _ in range(3)))
try:
    workers.on_leader_without_timeout(fail)
except UserError as error:
    outcomes = workers.gather(f"{result} {error}")
if rank == 0:
    print(outcomes)
    os.wait()
"""


@pytest.mark.slow
def test_a_long_action_of_the_first_worker_keeps_the_others_from_timing_out(tmp_path):
    program = [*isolation(), sys.executable, "-c", WAITING, tmp_path / "store"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=200)
    assert done.stdout.strip() == str(["True failed"] * 2), done.stderr


def test_a_hard_limit_on_files_that_is_too_low_is_named():
    workers = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with pytest.raises(UserError, match="ulimit -Hn"):
        join_process_group("cpu", torch.distributed.HashStore(), 0, workers)


@pytest.mark.parametrize(
    ("driver", "kind", "words"),
    [
        ("550.54.15", UserError, r"driver 550\.54\.15.* needs 580 or later; install torch [0-9.]+\+cu126"),
        ("470.82", UserError, "needs 580 or later; have the driver updated"),
        ("580.65.06", WorkerLostError, "sees no GPU"),
        ("NVIDIA-SMI has failed", WorkerLostError, "sees no GPU"),
    ],
)
def test_an_old_driver_is_no_lost_worker(tmp_path, monkeypatch, caplog, driver, kind, words):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}; echo {driver}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kind, match=words):
        join_process_group("cuda", torch.distributed.HashStore(), 0, 1)
    assert choose_device("auto") == "cpu" and ("Using the CPU" in caplog.text) == (kind is UserError)


def test_checkpoints_by_the_clock_replace_those_by_step_and_change_no_bit(bench, reproduced):
    # Each look at the clock takes 25 s, and there is one for each step.
    clock = mock.Mock(wraps=time, monotonic=mock.Mock(side_effect=range(0, 10**6, 25)))
    by_clock = settings(cadence__checkpoint_minutes=2, cadence__keep=100, cadence__validate_every=100)
    with mock.patch.object(loop, "time", clock):
        trained = bench.train(*by_clock)
    assert [checkpoint.step for checkpoint in bench.registry.get("tiny").checkpoints] == [5, 10, 12]
    assert [row["step"] for row in bench.registry.get("tiny").history] == [2, 4, 6, 8, 10, 12]
    assert trained["weights_sha256"] == reproduced.registry.get("tiny").finished.weights_sha256
    assert b"checkpoint_minutes" not in reproduced.registry.get("tiny").store.read("run.json")
