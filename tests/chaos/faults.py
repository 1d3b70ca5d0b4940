"""What can be done to a run, and how the run should take it."""

import atexit
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from duo_scale.storage.store import open_store
from tests.backends.clusters.cluster import processes_beside, ranks_among
from tests.workbench import PROGRAM

# In place of 20 and 3 minutes, so that outages and freezes outlast them.
STORE_PATIENCE, STALL_SECONDS = 10, 20


@dataclass(frozen=True)
class Fault:
    backend: str
    name: str
    # Gets the command's process and a random generator.
    strike: Callable
    # The command's exit status, or None if it should carry on by itself.
    status: int | None
    # Whether the run gets to save, so that no step may be redone.
    is_lossless: bool = False
    # Whether the workers start again, where the command carries on.
    restarts: bool = True


def running(word):
    return processes_beside(os.getpid(), word)


def shell(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def slurm_job():
    return shell("squeue", "-h", "-p", "main", "-t", "running", "-o", "%i").split()[0]


def signal_group(number):
    return lambda command, _: os.killpg(command.pid, number)


def kill_one(find):
    return lambda _, chance: chance.choice(find()).kill()


def cancel(command, _):
    shell(PROGRAM, "cancel")


def freeze_store(command, chance):
    (server,) = running("minio server")
    server.suspend()
    time.sleep(chance.uniform(2, 8))
    server.resume()


def lose_store(command, chance):
    """MinIO is killed, and comes back only after the workers have run out of patience."""
    (server,) = running("minio server")
    arguments, environment = server.cmdline(), server.environ()
    server.kill()
    time.sleep(STORE_PATIENCE + chance.uniform(15, 25))
    server = subprocess.Popen(
        arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    atexit.register(server.kill)
    open_store(os.environ["DUO_SCALE_ROOT"]).list("")


def freeze_one(find):
    return lambda _, chance: chance.choice(find()).suspend()


def reach_time_limit(command, _):
    """SLURM's own warning, which is due at once: it comes 300 s before the end."""
    job = slurm_job()
    # SLURM looks only every 30 s, in which the job would finish. It wakes the ranks before it warns them.
    for rank in slurm_ranks():
        rank.suspend()
    shell("scontrol", "update", f"job={job}", "TimeLimit=4")
    while shell("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "RUNNING":
        time.sleep(0.5)
    subprocess.run(["scontrol", "update", f"job={job}", "TimeLimit=600"], capture_output=True)


def pre_empt(command, _):
    shell("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")


def lose_slurm_node(command, chance):
    node = f"node={chance.choice(['n1', 'n2'])}"
    shell("scontrol", "update", node, "state=down", "reason=chaos")
    time.sleep(3)
    # It may have come back by itself.
    subprocess.run(["scontrol", "update", node, "state=resume"], capture_output=True)


def children():
    return running("spawn_main")


def slurm_ranks():
    return ranks_among(running("submitit.core") + running("slurm-job"))


FAULTS = [
    Fault("local", "worker killed", kill_one(children), 1),
    Fault("local", "worker frozen", freeze_one(children), 1),
    Fault("local", "command killed", lambda command, _: command.kill(), -signal.SIGKILL),
    Fault("local", "Ctrl-C", signal_group(signal.SIGINT), 130, is_lossless=True),
    Fault("local", "SIGTERM to all", signal_group(signal.SIGTERM), 130, is_lossless=True),
    Fault("local", "hang-up", signal_group(signal.SIGHUP), 130, is_lossless=True),
    Fault("local", "cancel", cancel, 130, is_lossless=True),
    Fault("local", "store frozen", freeze_store, None, is_lossless=True, restarts=False),
    Fault("ray", "worker killed", kill_one(lambda: running("RayTrainWorker")), None),
    Fault("ray", "worker frozen", freeze_one(lambda: running("RayTrainWorker")), None),
    Fault("ray", "store outage", lose_store, None),
    Fault("ray", "controller killed", kill_one(lambda: running("ray::TrainController")), None),
    Fault("ray", "Ray's driver killed", kill_one(children), None),
    Fault("ray", "command killed", lambda command, _: command.kill(), -signal.SIGKILL),
    Fault("ray", "Ctrl-C", signal_group(signal.SIGINT), 130, is_lossless=True),
    Fault("ray", "SIGTERM to all", signal_group(signal.SIGTERM), 130, is_lossless=True),
    Fault("slurm", "worker killed", kill_one(slurm_ranks), None),
    Fault("slurm", "worker frozen", freeze_one(slurm_ranks), None),
    Fault("slurm", "store outage", lose_store, None),
    Fault("slurm", "warning signal", lambda *_: shell("scancel", "-s", "USR2", slurm_job()), None, True),
    Fault("slurm", "time limit", reach_time_limit, None, is_lossless=True),
    Fault("slurm", "pre-emption", pre_empt, None, is_lossless=True),
    Fault("slurm", "node down", lose_slurm_node, None),
    Fault("slurm", "scancel", lambda *_: shell("scancel", slurm_job()), 130, is_lossless=True),
    Fault("slurm", "cancel", cancel, 130, is_lossless=True),
]
