"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from azure.storage.blob import BlobServiceClient

from tests.minio import free_port
from tests.workbench import wait_until

_INSTALLED = Path(__file__).parents[2] / ".tools/azurite/node_modules/.bin"
ACCOUNT = "duo"
KEY = base64.b64encode(b"a key that only the tests' Azurite knows").decode()


def connection_string(url, key=KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={url}/{ACCOUNT}"


class Azurite:
    def __init__(self, folder):
        program = shutil.which("azurite-blob", path=f"{os.environ['PATH']}{os.pathsep}{_INSTALLED}")
        if program is None:
            pytest.skip("Azurite is not installed; .ci/run has the command")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"
        self._process = subprocess.Popen(
            [program, "--blobHost", "127.0.0.1", "--blobPort", str(self.port), *flags],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            stdout=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, 120)

    def _is_ready(self):
        assert self._process.poll() is None, "Azurite did not start"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def make_bucket(self, name):
        with BlobServiceClient.from_connection_string(connection_string(self.url)) as client:
            client.create_container(name)
