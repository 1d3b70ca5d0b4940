"""A real MinIO on loopback, and a relay in front of it that can fail on cue."""

import contextlib
import http.client
import os
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import s3fs

from tests.workbench import wait_until

SEARCH_PATH = f"{os.environ['PATH']}{os.pathsep}{Path(__file__).parents[1] / '.tools/bin'}"


def minio_program():
    return shutil.which("minio", path=SEARCH_PATH) or pytest.skip(
        "minio is not installed; see docs/storage.md"
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Minio:
    def __init__(self, folder):
        self._program, self.folder, self.port = minio_program(), folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        environment = {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "HOME": str(self.folder),
        }
        command = self._program, "server", self.folder / "data", "--address", f"127.0.0.1:{self.port}"
        self._process = subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(self._is_ready, 60)

    def _is_ready(self):
        assert self._process.poll() is None, "minio did not start"
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link,
        ):
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200
        return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def make_bucket(self, name):
        s3fs.S3FileSystem(endpoint_url=self.url, skip_instance_cache=True).mkdir(name)


class Relay(ThreadingHTTPServer):
    """Stands in front of MinIO, and speaks TLS if it is given a certificate.

    `fault(method, path)` may give an HTTP status, a status with an S3 error code, "lose/cut the answer",
    "damage the body", or what to call in mid-body.
    """

    daemon_threads = True

    def __init__(self, minio, certificate=None):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.url = minio.port, f"http://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
            self.url = f"https://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.requests = []
        self.uploads = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def shard_bytes(self):
        return sum(size for method, path, size in self.requests if method == "GET" and path.endswith(".bin"))


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _forward(self):
        fault = self.server.fault(self.command, self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            self.server.uploads.append((self.path, self.headers))
        if "X-Amz-Trailer" in self.headers:
            # As many S3-compatible servers do. The body is in chunks, and stays unread.
            self.close_connection = True
            fault = 501, "NotImplemented"
        if fault == "damage the body":
            body = body[::-1]
        if isinstance(fault, tuple):
            status, code = fault
            error = f"<Error><Code>{code}</Code><Message>The server's reason.</Message></Error>"
            return self._answer(status, [], error.encode())
        if isinstance(fault, int):
            return self._answer(fault, [], b"<Error><Code>InternalError</Code></Error>")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as link:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            link.request(
                self.command, self.path, body[: len(body) // 2] if callable(fault) else body, headers
            )
            if callable(fault):
                self.close_connection = True
                return fault()
            response = link.getresponse()
            content = response.read()
        self.server.requests.append((self.command, self.path, len(content)))
        if fault == "lose the answer":
            self.close_connection = True
            return None
        if fault == "cut the answer":
            return self._answer(response.status, [], content[: len(content) // 2])
        return self._answer(response.status, response.getheaders(), content)

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers if name != "Transfer-Encoding"}
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = _forward
