"""The default backend: the real quick start and demo, and a run that is watched for every address it uses."""

import ipaddress
import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from duo_scale.data.sources.builtin import python_docs
from duo_scale.registry.results import QualityResult
from duo_scale.registry.weights import weights_sha256
from tests.workbench import LONG, PROGRAM, has_ended, isolation, settings, wait_until

pytestmark = pytest.mark.slow

MAKEFILE = Path(__file__).parents[2] / "Makefile"


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.mark.exhaustive
def test_the_demo_beats_a_unigram_model_without_a_network(bench):
    outcome = bench.finish(bench.start("reproduce", "demo", "--json", prefix=(*isolation(), PROGRAM)), 1200)
    assert outcome.code == 0, outcome.err
    result = json.loads(outcome.out)
    assert result["nll"] + 3 * result["stderr"] < result["unigram_nll"]
    assert "<b>better</b>" in Path(result["report"]).read_text()
    assert len(bench.json("registry", "show", "demo-dcd5")["lineage"]) == 6
    assert "Starting Ray" in outcome.err and "tokens/s" in outcome.err and "\x1b" not in outcome.err
    assert {row["tau"] for row in bench.registry.get("demo").history} == {0.001, 0}


@pytest.mark.skipif(not shutil.which("strace"), reason="watching sockets needs strace")
def test_ray_stays_on_loopback_and_ctrl_c_saves_and_leaves_nothing_running(two_workers, bench):
    trace = bench.folder / "trace"
    tracer = "strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-e", "trace=listen,connect", "-o", trace
    endless = "train", bench.recipe, *LONG, *settings(train__steps=10**6)
    process = bench.start(*endless, prefix=(*isolation(), *tracer, PROGRAM))
    bench.wait_for_step(process, "tiny", 4)
    children = psutil.Process(process.pid).children(recursive=True)
    workers = [child for child in children if "RayTrainWorker" in " ".join(child.cmdline())]
    assert [worker.nice() for worker in workers] == [os.nice(0)] * 2
    os.killpg(process.pid, signal.SIGINT)
    outcome, step = bench.finish(process), bench.registry.get("tiny").step
    assert outcome.code == 130 and f"saved at step {step};" in outcome.err, outcome.err
    wait_until(lambda: all(map(has_ended, children)))
    # Ray's workers compute what local ones do, and the checkpoint of the stop is whole.
    common = max(each for each in range(4, 29, 4) if each <= step)
    ours, theirs = (weights_sha256(each.weights(f"tiny@{common}")) for each in (bench, two_workers))
    assert ours == theirs and bench.json("registry", "verify")["damage"] == []

    calls = trace.read_text()
    contacted = set(re.findall(r'connect\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    # strace has the address of a bound socket; one that it cannot name counts against us.
    listening = {
        re.sub(r"^\[?(.*?)\]?:\d+$", r"\1", each)
        for each in re.findall(r"listen\(\d+<TCP(?:v6)?:\[(.*?)\]>", calls)
    }
    assert contacted and all(map(is_loopback, contacted)), contacted
    assert listening and all(map(is_loopback, listening)), listening


@pytest.mark.exhaustive
def test_a_stage_with_a_small_batch_gets_a_smaller_group(bench):
    small = settings(distill="{batch: 1, rounds: 1}", evaluate__sample_steps="[2]")
    process = bench.start("reproduce", bench.recipe, "--workers", 2, *small, prefix=(*isolation(), PROGRAM))
    outcome = bench.finish(process)
    assert outcome.code == 0, outcome.err
    assert re.findall(r"Starting Ray with (\d)", outcome.err) == ["2", "1", "2"]
    assert [run.launches[0].workers for run in bench.registry.runs()] == [2, 1]


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.longest), pytest.param(1, marks=pytest.mark.exhaustive)]
)
def test_the_quickstart_reaches_a_third_of_the_unigram_perplexity_without_a_network(bench, seed):
    """The README's first command, but for the installation."""
    make = "make", "--silent", "--file", MAKEFILE, "--assume-old", "install", f"BIN={Path(PROGRAM).parent}"
    arguments = "quickstart", f"ARGS=--json --set seed={seed}"
    # A make that runs the tests would pass its own variables on.
    process = bench.start(*arguments, prefix=(*isolation(), *make), MAKEFLAGS="")
    outcome = bench.finish(process, 2000)
    assert outcome.code == 0, outcome.err
    result = json.loads(outcome.out)
    assert result["ppl"] < math.exp(result["unigram_nll"]) / 3
    assert Path(result["report"]).is_file() and bench.registry.get("quickstart-dcd5").finished
    judged = {
        name: {each.settings.steps: each.nll for each in bench.registry.get(name).results(QualityResult)}
        for name in ("quickstart", "quickstart-mm1")
    }
    assert judged["quickstart-mm1"][4] < judged["quickstart"][4] - math.log(1.5)
    known = {word for paragraph in python_docs() for word in re.findall(r"[a-z]+", paragraph)}
    written = re.findall(r"[a-z]{3,}", " ".join(result["samples"]).replace("<|endoftext|>", " "))
    assert sum(word in known for word in written) > 0.75 * len(written) > 30
