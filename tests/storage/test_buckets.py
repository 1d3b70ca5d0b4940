"""Roots in Azure, GCS and other file systems. Azure's server is Azurite, and that of GCS only a stand-in."""

import importlib.util
import os
import re
import shutil
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from azure.storage.blob import generate_container_sas
from fsspec.implementations.local import LocalFileSystem

from duo_scale.config.environment import redact
from duo_scale.config.site import SlurmSite
from duo_scale.errors import CredentialsError, StoreOutageError, StoreRefusedError, UserError
from duo_scale.storage.store import open_root, open_store
from duo_scale.tools.doctor.machine import check_store
from duo_scale.training.tensorboard_logger import TensorBoardLogger
from tests.minio import Relay, free_port
from tests.storage import test_store
from tests.storage.azurite import ACCOUNT, KEY, Azurite, connection_string
from tests.storage.gcs_stand_in import GcsStandIn
from tests.workbench import settings, wait_until

UPLOAD = {"az": "PUT", "gs": "POST"}
on_azure = pytest.mark.parametrize("cloud", [pytest.param("az", marks=pytest.mark.system)], indirect=True)


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    server = Azurite(tmp_path_factory.mktemp("azurite"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def gcs():
    server = GcsStandIn()
    yield server
    server.kill()


@pytest.fixture(params=["gs", pytest.param("az", marks=pytest.mark.system)])
def cloud(request, tmp_path, monkeypatch):
    """An empty bucket behind a relay, with the environment pointing at it."""
    server = request.getfixturevalue({"az": "azurite", "gs": "gcs"}[request.param])
    name = f"test-{uuid.uuid4().hex[:8]}"
    server.make_bucket(name)
    relay = Relay(server)

    def point_at(url):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(url))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)

    point_at(relay.url)
    monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "10")
    monkeypatch.setenv("DUO_SCALE_CACHE", str(tmp_path / "cache"))
    root = f"{request.param}://{name}/a root"
    yield SimpleNamespace(scheme=request.param, name=name, root=root, relay=relay, point_at=point_at)
    relay.shutdown()
    relay.server_close()


def test_it_behaves_as_every_store_does(cloud):
    test_store.test_every_store_behaves_alike(cloud)
    test_store.test_racing_creates_have_one_winner(cloud)


def test_it_sees_what_another_client_writes_and_deletes(cloud):
    reader, writer = open_store(cloud.root), open_store(cloud.root)
    writer.write("run/a", b"")
    writer.write("run-2/a", b"")
    assert reader.list("run") == ["a"] and not reader.exists("run/b")
    writer.write("run/b", b"1")
    assert reader.list("run") == ["a", "b"] and reader.read("run/b") == b"1"
    writer.delete("run")
    assert reader.list("") == ["run-2"] and reader.list("run") == []


@on_azure
def test_large_racing_creates_are_one_request_each_and_do_not_mix(cloud):
    # Azure's client would cut an object of this size into blocks.
    contents = [bytes([number]) * (64 * 2**20 + 1) for number in range(2)]
    with ThreadPoolExecutor(2) as racers:
        won = list(racers.map(lambda content: open_store(cloud.root).create("large", content), contents))
    assert [method for method, *_ in cloud.relay.requests] == ["PUT", "PUT"]
    is_intact = open_store(cloud.root).read("large") == contents[won.index(True)]
    assert sum(won) == 1 and is_intact


@pytest.mark.parametrize("fault", [429, 502, "lose the answer"])
def test_an_outage_is_waited_out_and_a_lost_answer_loses_no_create(cloud, fault):
    store = open_store(cloud.root)
    cloud.relay.fault = test_store.failing(2, fault, UPLOAD[cloud.scheme])
    assert store.create("once", b"mine")
    cloud.relay.fault = test_store.failing(2, fault, "GET")
    assert store.read("once") == b"mine"
    cloud.relay.fault = test_store.failing(1, fault, UPLOAD[cloud.scheme])
    assert not store.create("once", b"someone else's")


def test_failures_are_told_apart_and_never_taken_for_a_missing_object(cloud, monkeypatch):
    monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "0.01")
    store = open_store(cloud.root)
    kinds = {503: StoreOutageError, 401: CredentialsError, 403: CredentialsError, 400: StoreRefusedError}
    for status, kind in kinds.items():
        cloud.relay.fault = lambda *_, status=status: status
        for action in (store.exists, store.list, store.delete, lambda name: store.create(name, b"")):
            with pytest.raises(kind, match="a root/name"):
                action("name")


def test_a_missing_bucket_and_a_silent_server_fail_at_the_start(cloud, monkeypatch):
    with pytest.raises(UserError, match="no-such-bucket does not exist"):
        open_root(f"{cloud.scheme}://no-such-bucket/runs")
    monkeypatch.setattr("duo_scale.storage.bucket.FIRST_CONTACT_SECONDS", 0.2)
    cloud.point_at(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match="check the network"):
        open_root(cloud.root)


@on_azure
def test_azures_credentials_are_checked_and_never_shown(cloud, monkeypatch):
    wrong = KEY[::-1].lstrip("=") + "=="
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(cloud.relay.url, wrong))
    with pytest.raises(CredentialsError, match="AZURE_STORAGE_CONNECTION_STRING") as refusal:
        open_root(cloud.root)
    assert wrong not in str(refusal.value)

    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, cloud.name, KEY, permission="racwdl", expiry=expiry)
    signed = f"BlobEndpoint={cloud.relay.url}/{ACCOUNT};SharedAccessSignature={token}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", signed)
    usable, note = check_store(cloud.root)
    assert usable.state == "ok" and "temporary" in note.text

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with pytest.raises(UserError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        open_root(cloud.root)


def test_a_run_resumes_with_its_text_recipe_and_root_in_the_bucket(cloud, bench):
    bench.train(*settings(train__steps=4))
    undisturbed = bench.weights("tiny")
    inputs = open_store(f"{cloud.scheme}://{cloud.name}/inputs")
    inputs.write("text/corpus.txt", bench.text.read_bytes())
    inputs.write("tiny.yaml", Path(bench.recipe).read_bytes())
    bench.root, bench.recipe = cloud.root, inputs.url_of("tiny.yaml")
    chosen = settings(train__steps=4, data__train=inputs.url_of("text"))
    # The text is read through fsspec's own client, which is kept from one test's relay to the next.
    fsspec.get_filesystem_class(cloud.scheme).clear_instance_cache()
    bench.train(*chosen, "--until", "2")
    bench.train(*chosen)
    resumed = bench.weights("tiny")
    assert all(resumed[name].equal(undisturbed[name]) for name in undisturbed)
    assert len(bench.registry.get("tiny").launches) == 2
    assert bench.run("registry", "verify").code == 0


@on_azure
@pytest.mark.exhaustive
def test_tensorboard_shows_curves_that_arrive_after_it_starts(cloud, bench):
    def publish(run):
        logger = TensorBoardLogger(open_store(cloud.root), run, 0, {"seed": 0})
        logger.add({"step": 1, "loss": 1.0})
        logger.publish()
        logger.close()

    def shown():
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/scalars/tags") as answer:
                return re.findall(r'"(\w+)": {"train/loss"', answer.read().decode())
        except OSError:
            assert board.poll() is None, board.log.read_text()
            return []

    port = free_port()
    publish("first")
    board = bench.start("tensorboard", "--root", cloud.root, "--port", port)
    wait_until(lambda: shown() == ["first"], 120)
    publish("second")
    wait_until(lambda: sorted(shown()) == ["first", "second"], 120)


class Shelf(LocalFileSystem):
    """Someone's file system, with a true conditional create."""

    protocol = "shelf"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("shelf://"))

    def pipe_file(self, path, value, mode="overwrite"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self.put_whole(Path(path), value, mode)

    def put_whole(self, path, value, mode):
        with open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def ls(self, path, detail=False, **options):
        # In a bucket, a folder goes with its last object.
        for folder in Path(path).glob("*/"):
            if not any(each.is_file() for each in folder.rglob("*")):
                shutil.rmtree(folder)
        return super().ls(path, detail, **options)


class Heedless(Shelf):
    def put_whole(self, path, value, mode):
        path.write_bytes(value)


class LooksFirst(Shelf):
    def put_whole(self, path, value, mode):
        if path.exists():
            raise FileExistsError(path)
        time.sleep(0.05)
        path.write_bytes(value)


def test_any_file_system_that_proves_its_create_can_be_a_root(tmp_path):
    fsspec.register_implementation("shelf", Shelf, clobber=True)
    test_store.test_every_store_behaves_alike(SimpleNamespace(root=f"shelf://{tmp_path}/root"))


@pytest.mark.parametrize("kind", [Heedless, LooksFirst])
def test_one_that_fails_the_proof_is_refused_before_any_work(bench, kind):
    fsspec.register_implementation("shelf", kind, clobber=True)
    outcome = bench.run("train", bench.recipe, "--on", "local", "--root", f"shelf://{bench.root}")
    assert outcome.code == 2 and "ignores conditional writes" in outcome.err
    assert not [path for path in Path(bench.root).rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("memory://runs", "one process's memory"),
        ("simplecache::memory://runs", "not one plain URL"),
        ("local:///tmp/runs", "no conditional create"),
        ("http://127.0.0.1/runs", "no conditional create"),
        ("nowhere://runs", "fsspec cannot open it"),
        ("gs://", "needs a bucket"),
        ("az://container/a#b", "only up to its #"),
    ],
)
def test_what_cannot_be_a_root_is_refused_with_no_request(url, cause):
    with pytest.raises(UserError, match=cause):
        open_store(url)


@pytest.mark.parametrize(("url", "package"), [("gs://bucket", "gcsfs"), ("az://container", "adlfs")])
def test_a_missing_extra_is_answered_with_the_command_that_installs_it(monkeypatch, url, package):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=f"-m pip install '{package}>="):
        open_store(url)


@pytest.mark.parametrize(
    "line",
    [
        f"az login 'AccountName=duo;AccountKey={KEY};EndpointSuffix=x'",
        f"curl 'https://duo.example/c?sv=2025&sig={KEY}'",
        f"curl -H 'Authorization: Bearer ya29.{KEY.rstrip('=')}'",
        f"echo '-----BEGIN PRIVATE KEY-----\\n{KEY}\\n-----END PRIVATE KEY-----'",
    ],
)
def test_azures_and_googles_secrets_reach_no_log_or_job_file(line):
    assert KEY[:20] not in redact(line)
    with pytest.raises(ValueError, match="would write a secret"):
        SlurmSite(setup=[line])


@pytest.mark.parametrize("name", ["ACCOUNT_KEY", "KEY", "CONNECTION_STRING", "SAS_TOKEN", "CLIENT_SECRET"])
def test_azures_variables_are_known_as_secrets(monkeypatch, name):
    monkeypatch.setitem(os.environ, f"AZURE_STORAGE_{name}", "hush-hush-hush")
    assert redact("it said hush-hush-hush") == "it said [secret]"
