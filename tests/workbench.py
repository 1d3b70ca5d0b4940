"""A folder with a small corpus and recipe, and ways to run duo-scale in it as a user would."""

import contextlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import yaml

from duo_scale.cli.main import main
from duo_scale.config.recipe import QUOTED
from duo_scale.methods.base import Method
from duo_scale.recipes.components import kinds_of
from duo_scale.registry.catalog import Registry
from duo_scale.registry.weights import read_weights
from duo_scale.storage.store import open_store

PROGRAM = str(Path(sys.executable).with_name("duo-scale"))
WORDS = ["noise", "signal", "token", "teacher", "student", "the", "a", "follows", "leads", "<b>&", "über"]

EVERY_METHOD = {method.kind: method for method in kinds_of(Method)}
# Those that the paper trains, which share one network.
METHODS = {kind: method for kind, method in EVERY_METHOD.items() if kind not in QUOTED}

TINY = {
    "data": {"tokenizer": "bpe:283", "length": 12, "hold_out": 0.1},
    "model": {"width": 16, "blocks": 2, "heads": 2, "time_width": 8, "dropout": 0.1},
    "objective": {"curriculum": {"steps": 6, "schedule": "log-linear", "tau": 0.05, "final_tau": 0.001}},
    # Seven rows divide among neither two workers nor three.
    "train": {"steps": 12, "batch": 7, "lr": 0.01, "warmup": 3, "ema": 0.9, "clip": 0.5},
    "distill": {"rounds": 2, "steps": 4, "batch": 5, "lr": 0.003, "warmup": 6, "delta": 0.125, "ema": 0.9},
    "evaluate": {"sample_steps": [2, 4], "samples": 5, "judge": None},
    "cadence": {"log_every": 2, "checkpoint_every": 4, "validate_every": 8, "validation_rows": 9},
    "resources": {"workers": 1, "micro_batch": 4, "compile": "none", "device": "cpu", "precision": "float32"},
}
# The fast recipes' parts that suit every method, and the loss of the uniform ones.
FAST = ("--set", "model.mixing=5", "--set", "train={optimizer: muon, schedule: wsd}")
CROSS_ENTROPY = ("--set", "objective.training_loss=cross-entropy")
# For runs that are struck from outside after step 4: each stage is long enough for that.
LONG = (
    *("--workers", "2", "--set", "train.steps=28"),
    *("--set", "distill={rounds: 1, steps: 24}", "--set", "cadence={keep: 1000, validate_every: 1000}"),
)


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 20))) + "." for _ in range(count)]


def settings(**changes):
    """settings(train__steps=3) is ["--set", "train.steps=3"]."""
    return [part for key, value in changes.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def isolation():
    """A network with nothing but loopback, where the system allows one, so a mistake reaches nobody."""
    prefix = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    allowed = (
        shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if allowed else ()


def flip_a_byte(store, name, position=None):
    content = bytearray(store.read(name))
    content[len(content) // 2 if position is None else position] ^= 1
    store.write(name, bytes(content))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Workbench:
    def __init__(self, folder):
        self.folder, self.root = folder, str(folder / "root")
        self.text, self.recipe = folder / "corpus.txt", str(folder / "tiny.yaml")
        self.text.write_text("\n".join(sentences(200)), "utf-8")
        Path(self.recipe).write_text(
            yaml.safe_dump({**TINY, "data": {**TINY["data"], "train": str(self.text)}})
        )
        self._started, self._stores = [], {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def registry(self):
        # Connecting to S3 costs more than most things that a test then asks of it.
        place = self.root, os.environ.get("AWS_ENDPOINT_URL")
        if place not in self._stores:
            self._stores[place] = open_store(self.root)
        return Registry(self._stores[place])

    def weights(self, ref, which="ema"):
        return read_weights(self.registry.resolve(ref), which)

    def run(self, *arguments, terminal=None):
        """The command line, in this process. A `terminal` gets all that it prints."""
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["duo-scale", *map(str, arguments)]),
            mock.patch.dict(os.environ, DUO_SCALE_ROOT=self.root),
            contextlib.redirect_stdout(terminal or out),
            contextlib.redirect_stderr(terminal or err),
        ):
            try:
                main()
            except SystemExit as exit:
                code = exit.code
        return Outcome(code, out.getvalue(), err.getvalue())

    def json(self, *arguments):
        outcome = self.run(*arguments, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    def train(self, *arguments):
        return self.json("train", self.recipe, "--on", "local", *arguments)

    def distill(self, *arguments):
        return self.json("distill", self.recipe, "--on", "local", *arguments)

    def start(self, *arguments, prefix=(PROGRAM,), **environment):
        """The installed program, in a process group of its own as a shell would start it."""
        log = self.folder / f"process-{len(self._started)}.log"
        with open(log, "w") as stream:
            process = subprocess.Popen(
                [*prefix, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=stream,
                text=True,
                cwd=self.folder,
                env={**os.environ, "DUO_SCALE_ROOT": self.root, **environment},
                start_new_session=True,
            )
        process.log = log
        self._started.append(process)
        return process

    def finish(self, process, seconds=600):
        out, _ = process.communicate(timeout=seconds)
        return Outcome(process.returncode, out, process.log.read_text())

    def wait_for_step(self, process, name, step):
        # One registry, so that each look reads only the journal's new entries.
        registry = self.registry

        def reached():
            assert process.poll() is None, process.log.read_text()
            run = registry.find(name)
            return run is not None and run.step >= step

        wait_until(reached)


def assert_same_weights(first, second):
    """Adam magnifies rounding in a rare, tiny gradient, so the mean is held tighter than the worst case."""
    assert first.keys() == second.keys()
    for name in first:
        error = (first[name] - second[name]).abs()
        assert error.mean() < 3e-6 and error.max() < 1e-3, name
