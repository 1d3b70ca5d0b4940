"""A file server that is away, and keys that lapse."""

import datetime
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import botocore.session
import pytest

from duo_scale.errors import CredentialsError, StoreOutageError
from duo_scale.storage.retries import retry_through_outage
from duo_scale.storage.store import open_root, open_store

OPERATIONS = {
    "read": ("openat", "assert store.read('a') == b'1'"),
    "exists": ("%%stat", "assert store.exists('a')"),
    "list": ("openat", "assert store.list('') == ['a']"),
    "create": ("link,linkat", "assert store.create('b', b'2') and not store.create('b', b'3')"),
    "delete": ("unlink,unlinkat", "store.delete('a'); assert store.list('') == []"),
}


def with_failing_calls(folder, operation, injection, **environment):
    """The kernel's own answers are replaced, for the calls that touch the store."""
    strace = shutil.which("strace") or pytest.skip("strace is not installed")
    (folder / "a").write_text("1")
    calls, code = OPERATIONS[operation]
    paths = [part for name in ("", "a", "b") for part in ("-P", folder / name)]
    code = f"from duo_scale.storage.store import *; store = open_store({str(folder)!r}); {code}"
    command = strace, "-e", f"inject={calls}:{injection}", *paths, sys.executable, "-c", code
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


@pytest.mark.system
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_file_server_that_is_away_is_waited_for(tmp_path, operation):
    error = "EIO" if operation in ("read", "delete") else "ESTALE"
    done = with_failing_calls(tmp_path, operation, f"error={error}:when=1..4")
    assert done.returncode == 0 and done.stderr.count("(INJECTED)") == 4, done.stderr


@pytest.mark.system
def test_only_an_outage_is_waited_for_and_not_for_ever(tmp_path):
    away = with_failing_calls(tmp_path, "exists", "error=EIO", DUO_SCALE_STORE_PATIENCE="0.5")
    assert "StoreOutageError: cannot read" in away.stderr and "Input/output error" in away.stderr
    full = with_failing_calls(tmp_path, "create", "error=ENOSPC")
    assert "StoreError: cannot write" in full.stderr and full.stderr.count("(INJECTED)") == 1


def test_an_outage_does_not_quote_the_signature_in_a_requests_url():
    def time_out():
        # aiohttp words it so.
        raise TimeoutError("Connection timeout to host https://store.invalid/a?sig=kQ7vXw2LmZp9TfYc%3D")

    with pytest.raises(StoreOutageError, match=r"/a\?sig=\[secret\]$"):
        retry_through_outage(time_out, lambda _: True, "read a", patience=1e-9)


def test_a_garbled_listing_is_asked_for_again(bucket, relay):
    store = open_store(bucket)
    store.write("folder/a", b"")
    faults = iter(["cut the answer"] * 2)
    relay.fault = lambda *_: next(faults, None)
    assert store.list("folder") == ["a"] and next(faults, None) is None


def client(service):
    return botocore.session.Session().create_client(service, region_name="us-east-1")


@pytest.fixture
def session_keys(bucket, monkeypatch):
    """Temporary keys from MinIO. The environment is left with none."""
    keys = client("sts").assume_role(RoleArn="arn:minio:iam:::role/tests", RoleSessionName="tests")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    keys = keys["Credentials"]
    return {
        "aws_access_key_id": keys["AccessKeyId"],
        "aws_secret_access_key": keys["SecretAccessKey"],
        "aws_session_token": keys["SessionToken"],
    }


def test_keys_that_are_renewed_in_their_file_are_picked_up(
    bucket, relay, session_keys, tmp_path, monkeypatch
):
    def save(keys):
        (tmp_path / "keys").write_text("[default]\n" + "".join(f"{key} = {keys[key]}\n" for key in keys))

    save({**session_keys, "aws_session_token": "lapsed"})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    relay.requests.clear()
    relay.fault = lambda *_: save(session_keys) if relay.requests else None
    open_store(bucket).write("a", b"1")
    assert len(relay.requests) == 3


def test_lapsed_keys_in_the_environment_stop_at_once_with_the_way_on(
    bucket, relay, session_keys, monkeypatch
):
    for name, value in {**session_keys, "aws_session_token": "lapsed"}.items():
        monkeypatch.setenv(name.upper(), value)
    with pytest.raises(CredentialsError, match=r"have expired or are not valid .* run the same command"):
        open_store(bucket).write("a", b"1")
    assert [method for method, *_ in relay.requests].count("PUT") == 1


def test_a_missed_reply_from_the_instances_credential_service_is_asked_for_again(
    bench, bucket, session_keys, monkeypatch
):
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    role = dict(zip(("AccessKeyId", "SecretAccessKey", "Token"), session_keys.values(), strict=True))
    missed = []

    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            is_role = self.path.endswith("/role")
            if is_role and not missed:
                return missed.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({**role, "Expiration": later.isoformat()}).encode() if is_role else b"role"
            )
            return None

        do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), Service) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{service.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        store = open_store(bucket)
        store.write("a", b"1")
        service.shutdown()
    # A role's keys are temporary too, but they renew themselves.
    assert missed and store.read("a") == b"1" and not store.has_expiring_keys()


def notes(bench, root):
    findings = bench.json("doctor", "--on", "local", "--root", root)["findings"]
    return " ".join(each["text"] for each in findings if (each["check"], each["state"]) == ("store", "note"))


def test_doctor_warns_of_temporary_keys(bench, bucket, session_keys, monkeypatch):
    for name, value in session_keys.items():
        monkeypatch.setenv(name.upper(), value)
    assert notes(bench, bucket) == "its keys are temporary, and a run stops when they expire"


def test_doctor_warns_of_a_versioned_bucket_until_old_versions_expire(bench, bucket):
    s3, name = client("s3"), bucket.removeprefix("s3://")
    assert not notes(bench, bucket)
    s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    assert "the bucket is versioned" in notes(bench, bucket)

    def add_md5(request, **_):
        # This MinIO knows no other checksum of a rule.
        request.headers["Content-MD5"] = botocore.utils.calculate_md5(request.body)

    s3.meta.events.register("before-sign.s3.PutBucketLifecycleConfiguration", add_md5)
    rule = {
        "Status": "Enabled",
        "Filter": {"Prefix": "duo/"},
        "NoncurrentVersionExpiration": {"NoncurrentDays": 1},
    }
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [rule]})
    assert not open_root(f"{bucket}/duo").keeps_deleted_objects()
    assert open_root(f"{bucket}/other").keeps_deleted_objects()
