import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import pytest

from duo_scale.errors import DamagedError, StoreError, UserError
from duo_scale.storage.records import Blob, Record
from duo_scale.storage.store import open_root, open_store
from tests.minio import SEARCH_PATH, free_port, minio_program
from tests.workbench import PROGRAM


class Note(Record):
    FORMAT: ClassVar[str] = "test/note"
    text: str


def test_every_store_behaves_alike(anywhere):
    store = open_store(anywhere.root)
    store.check(writable=True)
    assert store.list("") == [] and not store.exists("a")
    for name in ("a/b [1]*.bin", "a/c/d", "ab", "empty"):
        store.write(name, b"" if name == "empty" else b"0123456789")
    assert store.list("") == ["a", "ab", "empty"] and store.child("a").list("") == ["b [1]*.bin", "c"]
    assert [store.list_after("", name) for name in ("a", "ab", "f")] == [["ab", "empty"], ["empty"], []]
    assert [store.read("ab", span) for span in ((2, 5), (8, 20), (30, 40))] == [b"234", b"89", b""]
    assert store.exists("empty") and store.size("a") == 20
    assert not store.create("ab", b"other") and store.read("ab") == b"0123456789"
    for name in ("a", "a", "empty"):
        store.delete(name)
    assert store.list("") == ["ab"]
    with pytest.raises(FileNotFoundError):
        store.read("a/c/d")


def test_racing_creates_have_one_winner(anywhere):
    stores = [open_store(anywhere.root) for _ in range(6)]
    with ThreadPoolExecutor(6) as racers:
        for name in map(str, range(20)):
            won = list(
                racers.map(lambda number, name=name: stores[number].create(name, bytes([number])), range(6))
            )
            assert sum(won) == 1 and stores[0].read(name) == bytes([won.index(True)])


def test_any_flipped_bit_in_a_record_is_noticed():
    content = Note(text="naïve").encode()
    for position in range(len(content)):
        with pytest.raises(DamagedError):
            Note.decode(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :], "note")
    assert Note.decode(content, "note").text == "naïve"


def test_a_record_from_a_later_release_is_refused():
    class Later(Note):
        VERSION: ClassVar[int] = 2

    with pytest.raises(UserError, match=r"version 2 .* upgrade"):
        Note.decode(Later(text="").encode(), "note")


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "a/../../b"])
def test_a_record_cannot_point_outside_its_folder(name):
    with pytest.raises(ValueError, match="its own folder"):
        Blob(name=name, size=0, sha256="")


def failing(times, fault, method="PUT"):
    remaining = iter(range(times))
    return lambda seen, path: fault if seen == method and next(remaining, None) is not None else None


@pytest.mark.parametrize("fault", [500, 503, "lose the answer"])
def test_transient_errors_are_retried(bucket, relay, fault):
    store = open_store(bucket)
    relay.fault = failing(3, fault)
    assert store.create("once", b"mine")
    relay.fault = failing(3, fault, "GET")
    assert store.read("once") == b"mine"
    relay.fault = failing(2, fault)
    assert not store.create("once", b"someone else's")


def test_retrying_backs_off_and_ends(bucket, relay, monkeypatch):
    monkeypatch.setenv("DUO_SCALE_STORE_PATIENCE", "1.5")
    attempts = []
    relay.fault = lambda *request: attempts.append(request) or 500
    with pytest.raises(StoreError, match="after trying for"):
        open_store(bucket).write("name", b"")
    assert 2 <= len(attempts) <= 7


def test_a_missing_bucket_and_wrong_credentials_fail_at_once(bucket, relay, monkeypatch):
    with pytest.raises(UserError, match="the bucket no-such-bucket does not exist"):
        open_root("s3://no-such-bucket/runs")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(UserError, match=r"SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY") as refusal:
        open_root(bucket)
    assert "wrong-secret" not in str(refusal.value) and len(relay.requests) == 2
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(UserError, match="no credentials"):
        open_root(bucket)


def test_an_endpoint_that_does_not_answer_is_named(bucket, monkeypatch):
    port = free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    with pytest.raises(UserError, match=f"{port}.*AWS_ENDPOINT_URL"):
        open_root(bucket)


def test_the_minio_script_serves_a_bucket_for_one_command(tmp_path):
    minio_program()
    environment = {**os.environ, "PATH": SEARCH_PATH, "MINIO_PORT": str(free_port()), "MINIO_DATA": "my data"}
    script = Path(__file__).parents[2] / "infra/minio.sh"

    def run(*command):
        return subprocess.run(
            [script, *command], env=environment, cwd=tmp_path, capture_output=True, text=True
        )

    write = "from duo_scale.storage.store import *; open_root('s3://duo').write('runs/x/y', b''); exit(7)"
    assert run(sys.executable, "-c", write).returncode == 7
    # The same port again, so the first server has stopped; and its objects are still there.
    read = "from duo_scale.storage.store import *; print(open_root('s3://duo').list('runs'))"
    assert run(sys.executable, "-c", read).stdout == "['x']\n"
    assert json.loads(run(PROGRAM, "status", "--root", "s3://duo/new", "--json").stdout)["runs"] == []
