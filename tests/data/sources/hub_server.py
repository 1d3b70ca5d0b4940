"""Enough of the Hugging Face hub's protocol for its real clients, served from a folder on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_API = re.compile(r"/api/(?:datasets|models)/(org/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/(org/[^/]+)/resolve/[^/]+/(.+)")


class Hub(ThreadingHTTPServer):
    """`faults` maps a pattern of "METHOD path" to the answers that come first: statuses, or "cut"."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fetched, self.faults = set(), {}
        # Files with this ending are offered through Xet, whose requests get nothing but their faults.
        self.in_xet = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        faults = (
            left for key, left in self.server.faults.items() if re.search(key, f"{self.command} {path}")
        )
        self.fault = next(next(faults, iter([])), None)
        if isinstance(self.fault, int):
            return self.send(self.fault)
        if path == "/xet-token":
            access = {"X-Xet-Cas-Url": self.server.url, "X-Xet-Access-Token": "token"}
            return self.send(200, **access, **{"X-Xet-Token-Expiration": 2**32})
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or not (repository := self.server.folder / match[1]).is_dir():
            return self.send(404, **{"X-Error-Code": "RepoNotFound"})
        if not (target := repository / (match.groups()[-1] or "")).exists():
            return self.send(404, **{"X-Error-Code": "EntryNotFound"})
        if match.re is _FILE:
            return self.send_file(target)
        entries = [
            {
                "type": "file" if each.is_file() else "directory",
                "path": str(each.relative_to(repository)),
                "size": each.stat().st_size,
                "oid": COMMIT,
            }
            for each in sorted(target.glob("**/*" if "recursive=true" in self.path.lower() else "*"))
        ]
        files = [{"rfilename": each["path"]} for each in entries if each["type"] == "file"]
        about = {"id": match[1], "sha": COMMIT, "siblings": files}
        return self.send(200, json.dumps(entries if match[2] in ("tree", "paths-info") else about).encode())

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, file):
        content = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.server.in_xet and file.name.endswith(self.server.in_xet):
            headers["X-Xet-Hash"] = hashlib.sha256(content).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet-token"
        if self.command == "GET":
            self.server.fetched.add(file.name)
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, content, **headers)
        start = int(wanted[1])
        part = content[start : int(wanted[2] or len(content)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.send(206, part, **headers)

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass
