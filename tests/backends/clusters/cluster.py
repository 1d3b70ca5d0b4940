"""The clusters of infra/, in a network that has only loopback, and ways to act on them from outside it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.workbench import PROGRAM, isolation, wait_until

CHECKOUT = Path(__file__).parents[3]
NEEDS = {"minio": "minio", "ray": "ray", "slurm": "slurmctld"}
SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", str(CHECKOUT / ".tools/bin")]
)
# In the title of each process that Ray Train starts for a worker.
RAY_WORKER = "RayTrainWorker"

# Holds CPUs on one node until its input closes.
BLOCKER = """
import ray, sys
ray.init(logging_level="ERROR")
node = next(each for each in ray.nodes() if each["NodeName"] == sys.argv[1])
group = ray.util.placement_group([{"CPU": 2}], bundle_label_selector=[{"ray.io/node-id": node["NodeID"]}])
assert group.wait(100)
print("blocking", flush=True)
sys.stdin.read()
"""


def confinement():
    if os.geteuid() == 0 and isolation():
        return tuple(part for part in isolation() if part != "--map-root-user")
    return isolation() or pytest.skip("the cluster tests need a network namespace; see docs/testing.md")


def under(services):
    for service in services:
        if not shutil.which(NEEDS[service], path=SEARCH_PATH):
            pytest.skip(f"{NEEDS[service]} is not installed; see docs/testing.md")
    return *confinement(), *(CHECKOUT / f"infra/{service}.sh" for service in services)


class Cluster:
    def __init__(self, bench, *services, **switches):
        self.bench, saved, log = bench, bench.folder / "environment", bench.folder / "daemons.log"
        hold = 'PID=$$ env -0 >"$0.new" && mv "$0.new" "$0"; read _'
        # Ray gives a node a fixed 30 s to come up, which a busy machine can miss.
        for _ in range(3):
            with open(log, "w") as stream:
                self._process = subprocess.Popen(
                    [*under(services), "sh", "-c", hold, saved],
                    stdin=subprocess.PIPE,
                    stdout=stream,
                    stderr=stream,
                    cwd=bench.folder,
                    env={**os.environ, "PATH": SEARCH_PATH, **switches},
                    start_new_session=True,
                )
            wait_until(lambda: saved.exists() or self._process.poll() is not None)
            if "timed out during startup" not in log.read_text():
                break
        assert saved.exists(), log.read_text()
        self.environment = dict(line.split("=", 1) for line in saved.read_text().split("\0") if line)
        saved.unlink()
        as_user = () if os.geteuid() == 0 else ("--user", "--preserve-credentials")
        self.prefix = "nsenter", "--target", self.environment["PID"], "--net", *as_user

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def start(self, *arguments, program=PROGRAM, **environment):
        return self.bench.start(
            *arguments, prefix=(*self.prefix, program), **{**self.environment, **environment}
        )

    def run(self, *arguments, **options):
        return self.bench.finish(self.start(*arguments, **options))

    def json(self, *arguments, **options):
        outcome = self.run(*arguments, "--json", **options)
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    def shell(self, *command):
        outcome = self.run(*command[1:], program=command[0])
        assert outcome.code == 0, outcome.err
        return outcome.out.strip()

    def processes(self, word):
        """Those in this cluster's network with `word` in their command line."""
        return processes_beside(int(self.environment["PID"]), word)

    @contextlib.contextmanager
    def blocking(self, node):
        """Someone else's work, on all of a Ray node."""
        command = [*self.prefix, sys.executable, "-c", BLOCKER, node]
        with subprocess.Popen(
            command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as job:
            assert job.stdout.readline() == b"blocking\n"
            yield


def processes_beside(pid, word):
    network, found = os.readlink(f"/proc/{pid}/ns/net"), []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if word in " ".join(process.cmdline()) and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                found.append(process)
    return found


def ranks_among(processes):
    """Without the srun that started them, whose command line holds theirs."""
    return [process for process in processes if "python" in process.name()]
