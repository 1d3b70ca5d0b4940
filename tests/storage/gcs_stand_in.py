"""The four requests of GCS's JSON API that a store makes, written from its reference.

It shows what gcsfs sends and how its errors are taken, and nothing about GCS itself.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class GcsStandIn(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_port
        self.buckets = {}
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def kill(self):
        self.shutdown()
        self.server_close()

    def make_bucket(self, name):
        self.buckets[name] = {}


def _described(name, content):
    return {"kind": "storage#object", "name": name, "size": str(len(content)), "generation": "1"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        bucket, _, name = url.path.partition("/b/")[2].partition("/o")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, answer = self._act(bucket, unquote(name[1:]), dict(parse_qsl(url.query)), body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _act(self, bucket, name, query, body):
        objects = self.server.buckets.get(bucket)
        if objects is None or (name and name not in objects):
            return 404, b""
        if self.command == "POST":
            return self._upload(objects, query, body)
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        if not name:
            return 200, self._listing(objects, query)
        if query.get("alt") != "media":
            return 200, _described(name, objects[name])
        if "Range" not in self.headers:
            return 200, objects[name]
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = objects[name][int(first) : int(last) + 1 if last else None]
        return 206 if part else 416, part

    def _upload(self, objects, query, body):
        boundary = body.partition(b"\n")[0]
        description, content = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
        name = json.loads(description)["name"]
        if query.get("ifGenerationMatch") == "0" and name in objects:
            return 412, b""
        objects[name] = content
        return 200, _described(name, content)

    def _listing(self, objects, query):
        prefix = query.get("prefix", "")
        items, folders = [], set()
        for name in sorted(name for name in objects if name.startswith(prefix)):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            else:
                items.append(_described(name, objects[name]))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    do_GET = do_POST = do_DELETE = _serve
