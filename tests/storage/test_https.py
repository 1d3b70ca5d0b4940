"""MinIO behind TLS: what is sent to it, which failures end at once, and which are waited out."""

import re
import socket
import threading

import pytest
import s3fs
import trustme

from duo_scale.errors import StoreOutageError, StoreRefusedError, UserError
from duo_scale.storage.store import open_root, open_store
from tests.minio import Relay


@pytest.fixture
def serve(minio, bucket, tmp_path, monkeypatch):
    """Returns a function that puts TLS in front of MinIO, with a certificate of a trusted authority."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
    # A refusal that is taken for an outage then fails its test soon.
    monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "30")
    relays = []

    def start(host="127.0.0.1"):
        relays.append(Relay(minio, authority.issue_cert(host)))
        monkeypatch.setenv("AWS_ENDPOINT_URL", relays[-1].url)
        return relays[-1]

    yield start
    for relay in relays:
        relay.shutdown()
        relay.server_close()


def test_no_upload_of_a_run_has_a_checksum_trailer_and_each_is_signed_whole(bench, bucket, serve):
    relay = serve()
    bench.root = bucket
    assert bench.train()["finished"]
    for kind in ("/data/", "/checkpoints/", "/journal/", "/tensorboard/"):
        assert any(kind in path for path, _ in relay.uploads), kind
    for _, headers in relay.uploads:
        assert "X-Amz-Trailer" not in headers and "Content-Encoding" not in headers
        assert re.fullmatch("[0-9a-f]{64}", headers["X-Amz-Content-SHA256"])


def test_an_upload_in_parts_has_no_trailer_either(bucket, serve, monkeypatch):
    relay = serve()
    monkeypatch.setattr("duo_scale.storage.s3._PART_BYTES", 5 * 2**20)
    content = bytes(11 * 2**20)
    open_store(bucket).write("a", content)
    assert len(relay.uploads) == 3 and open_store(bucket).read("a") == content


def test_the_trailer_is_botocores_default_and_can_still_be_asked_for(bucket, serve, monkeypatch):
    relay = serve()
    with pytest.raises(OSError):
        s3fs.S3FileSystem(skip_instance_cache=True).pipe_file(f"{bucket}/a", b"1")
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(StoreRefusedError, match="HTTP 501, NotImplemented"):
        open_store(bucket).write("a", b"1")
    assert all("X-Amz-Trailer" in headers for _, headers in relay.uploads)


@pytest.mark.parametrize(
    ("status", "code", "attempts"),
    [
        (501, "NotImplemented", 1),
        (411, "MissingContentLength", 1),
        (400, "InvalidArgument", 1),
        (400, "IncompleteBody", 5),
        (409, "InvalidBucketState", 5),
    ],
)
def test_a_refusal_ends_with_the_servers_answer(bucket, serve, status, code, attempts):
    relay = serve()
    relay.fault = lambda *_: (status, code)
    with pytest.raises(StoreRefusedError, match=f"HTTP {status}, {code}.*The server's reason"):
        open_store(bucket).write("a", b"1")
    assert len(relay.uploads) == attempts


def test_minio_notices_a_damaged_upload_which_is_sent_again_but_not_for_ever(bucket, serve):
    relay = serve()
    store = open_store(bucket)
    faults = iter(["damage the body"] * 2)
    relay.fault = lambda *_: next(faults, None)
    store.write("a", b"12")
    assert store.read("a") == b"12" and len(relay.uploads) == 3
    relay.fault = lambda *_: "damage the body"
    with pytest.raises(StoreRefusedError, match="XAmzContentSHA256Mismatch"):
        store.write("a", b"34")


def test_an_outage_is_waited_out(bucket, serve, monkeypatch):
    relay = serve()
    monkeypatch.setattr("duo_scale.storage.retries._LONGEST_PAUSE_SECONDS", 0.01)
    answers = [(503, "SlowDown"), 502, "lose the answer", (409, "ConditionalRequestConflict")]
    faults = iter(answers * 6)
    relay.fault = lambda *_: next(faults, None)
    open_store(bucket).write("a", b"1")
    assert len(relay.uploads) == 25


def test_a_handshake_that_breaks_off_is_an_outage(bucket, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def hang_up():
            connection, _ = server.accept()
            server.close()
            with connection:
                connection.recv(4096)

        threading.Thread(target=hang_up, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "0.5")
        with pytest.raises(StoreOutageError):
            open_store(bucket).write("a", b"1")


def assert_refused(bucket, words):
    with pytest.raises(StoreRefusedError, match=words):
        open_store(bucket).exists("a")
    with pytest.raises(UserError, match=words):
        open_root(bucket)


def test_a_certificate_of_an_unknown_authority_is_refused(bucket, serve, monkeypatch):
    serve()
    monkeypatch.delenv("AWS_CA_BUNDLE")
    assert_refused(bucket, "certificate is not trusted .*local issuer.* AWS_CA_BUNDLE")


def test_a_certificate_for_another_host_is_refused(bucket, serve):
    serve("store.invalid")
    assert_refused(bucket, "certificate is not trusted .*mismatch")


@pytest.mark.parametrize("content", [None, "no certificate"])
def test_a_bundle_of_authorities_that_cannot_be_read_is_named(bucket, serve, tmp_path, monkeypatch, content):
    serve()
    if content:
        (tmp_path / "other.pem").write_text(content)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "other.pem"))
    assert_refused(bucket, "AWS_CA_BUNDLE")


def test_a_server_without_tls_is_named(bucket, serve, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url.replace("http:", "https:"))
    assert_refused(bucket, "does not speak this client's TLS")


def test_a_proxy_that_refuses_is_named(bucket, serve, relay, monkeypatch):
    serve()
    # This relay knows no CONNECT.
    monkeypatch.setenv("https_proxy", relay.url)
    monkeypatch.setenv("no_proxy", "")
    assert_refused(bucket, "the proxy refused")


@pytest.mark.parametrize("name", ["runs--usw2-az1--x-s3", "runs--usw2-az1--xa-s3"])
def test_a_directory_bucket_is_refused_by_its_name(name):
    with pytest.raises(UserError, match=f"{name} is a directory bucket"):
        open_store(f"s3://{name}/duo")
