"""The real demo on Ray, watched for every address it listens on or contacts."""

import contextlib
import ipaddress
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.workbench import PROGRAM, has_ended, wait_until


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def isolation():
    """A network with nothing but loopback, where the system allows one, so a mistake reaches nobody."""
    prefix = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    allowed = (
        shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    )
    return prefix if allowed else ()


@pytest.mark.slow
def test_the_demo_beats_a_unigram_model_and_stays_on_loopback(bench):
    trace, watched = bench.folder / "trace", shutil.which("strace") is not None
    tracer = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=bind,listen,connect",
        "-e",
        "signal=none",
        "-yy",
    )
    prefix = *isolation(), *((*tracer, "-o", trace) if watched else ()), PROGRAM
    process, children = bench.start("reproduce", "demo", "--json", prefix=prefix), set()
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            children |= set(psutil.Process(process.pid).children(recursive=True))
        time.sleep(1)
    outcome = bench.finish(process)
    assert outcome.code == 0, outcome.err
    wait_until(lambda: all(map(has_ended, children)))

    result = json.loads(outcome.out)
    assert result["nll"] + 3 * result["stderr"] < result["unigram_nll"]
    assert "<b>better</b>" in Path(result["report"]).read_text()
    assert len(bench.json("registry", "show", "demo-dcd5")["lineage"]) == 6
    assert "Starting Ray" in outcome.err and "tokens/s" in outcome.err and "\x1b" not in outcome.err
    assert {row["tau"] for row in bench.registry.get("demo").history} == {0.001, 0}

    if not watched:
        pytest.skip("the demo passed, but checking its sockets needs strace")
    calls = trace.read_text()
    contacted = set(re.findall(r'connect\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    listening = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?([0-9a-f.:]+?)\]?:\d+\]>", calls))
    assert contacted and all(map(is_loopback, contacted)), contacted
    assert all(map(is_loopback, listening)), listening
    assert listening
