import fcntl
import functools
import gc
import inspect
import itertools
import os
import signal
import tempfile
import uuid

import botocore.session
import pytest
import torch
import typer.main

from duo_scale.backends import children
from tests.forking import Forker
from tests.minio import Minio, Relay
from tests.workbench import LONG, Workbench

# Nothing in the tests may reach a cloud, or borrow the developer's settings.
_OWN_SETTINGS = "AWS_", "AZURE_", "DUO_SCALE_", "FSSPEC_", "GCE_", "GOOGLE_", "RAY_", "WANDB_"
for name in [name for name in os.environ if name.startswith(_OWN_SETTINGS)]:
    del os.environ[name]
# Where the plug-ins that a user has named are remembered.
_DATA_HOME = tempfile.TemporaryDirectory()
os.environ.update(
    XDG_DATA_HOME=_DATA_HOME.name,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-user",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    CLOUDSDK_CONFIG=_DATA_HOME.name,
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    # Tests run side by side, and bit-identical results need one thread count everywhere.
    OMP_NUM_THREADS="1",
)
torch.set_num_threads(1)
# Under nohup, commands would ignore the tests' hang-ups too. A handler, unlike ignoring, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# Each command that runs in this process would parse botocore's description of S3 anew.
botocore.session.create_loader = functools.cache(botocore.session.create_loader)
# It would also build the whole command line anew from its annotations.
typer.main.get_command = functools.cache(typer.main.get_command)
children.Spawner = Forker

# These start MinIO, Ray or SLURM, or a network namespace.
SYSTEM_HELPERS = {"Minio", "minio_program", "Cluster", "confinement", "isolation"}


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Every training ends with a collection, which would go over all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def bench(tmp_path):
    with Workbench(tmp_path) as workbench:
        yield workbench


@pytest.fixture(scope="session")
def reproduced(tmp_path_factory):
    """The tiny recipe, run to its end on one worker. Tests must not change its runs."""
    with Workbench(tmp_path_factory.mktemp("reproduced")) as workbench:
        workbench.outcome = workbench.json("reproduce", workbench.recipe, "--on", "local")
        yield workbench


@pytest.fixture(scope="session")
def two_workers(tmp_path_factory):
    """The LONG recipe, undisturbed. It is run once, for all of xdist's processes; do not change its runs."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    with Workbench(tmp_path_factory.mktemp("two")) as workbench, open(shared / "two.lock", "w") as lock:
        workbench.root = str(shared / "two-workers")
        fcntl.flock(lock, fcntl.LOCK_EX)
        workbench.json("reproduce", workbench.recipe, "--on", "local", *LONG)
    return workbench


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.kill()


@pytest.fixture
def bucket(minio, tmp_path, monkeypatch):
    """The URL of an empty bucket, with the environment pointing at it."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    minio.make_bucket(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    monkeypatch.setenv("DUO_SCALE_CACHE", str(tmp_path / "cache"))
    return f"s3://{name}"


@pytest.fixture
def relay(minio, bucket, monkeypatch):
    server = Relay(minio)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["folder", "s3"])
def anywhere(request, bench):
    """A workbench with its root in each kind of store."""
    if request.param == "s3":
        bench.root = request.getfixturevalue("bucket") + "/a root"
    return bench


def needs_more_than_python(item):
    """Whether the test or a fixture of it names a daemon, or a helper that needs a system's program."""
    functions = [
        item.function,
        *(each.func for defined in item._fixtureinfo.name2fixturedefs.values() for each in defined),
    ]
    names = {name for function in functions for name in inspect.unwrap(function).__code__.co_names}
    on_s3 = hasattr(item, "callspec") and item.callspec.params.get("anywhere") == "s3"
    return on_s3 or not names.isdisjoint(SYSTEM_HELPERS)


def start_the_longest_first(items):
    """Puts each of the longest tests at the head of a process's share, so that none is left to run alone.

    With `--dist worksteal`, xdist cuts the list into equal shares, and a process steals from another's end.
    """
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    longest = [item for item in items if item.get_closest_marker("longest")]
    # The first share is the last to get one, as it begins with the cluster tests, which are long too.
    heads = [share * len(items) // processes for share in reversed(range(processes))]
    places = sorted(itertools.islice(itertools.cycle(heads), len(longest)))
    items[:] = [item for item in items if item not in longest]
    for place, item in zip(places, longest, strict=True):
        items.insert(place, item)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Marks the tests of `make test` as quick before `-m` selects, and orders the selected ones."""
    for item in items:
        if needs_more_than_python(item):
            item.add_marker("system")
        if not any(map(item.get_closest_marker, ("system", "slow", "exhaustive"))):
            item.add_marker("quick")
    yield
    start_the_longest_first(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs everything, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("CI") and "gpu" not in item.keywords:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
