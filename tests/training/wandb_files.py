"""What W&B's real client wrote offline, and a stand-in for the few requests that it makes online."""

import gzip
import json
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK = 2**15
_HEADER = 7


def _records(file):
    """Reads a .wandb file, which is a LevelDB log after a header of its own."""
    content = file.read_bytes()
    position, pieces = _HEADER, b""
    while position + _HEADER <= len(content):
        if (left := -position % _BLOCK) and left < _HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + _HEADER : position + _HEADER + length]
        position += _HEADER + length
        # These are a whole record and the last piece of one.
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def offline_runs(folder):
    """Returns, by name, the ids and groups of the pieces of each run, and their rows in the order written."""
    runs = defaultdict(lambda: SimpleNamespace(ids=[], groups=set(), rows=[]))
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        for record in _records(file):
            if record.HasField("run"):
                run = runs[record.run.display_name]
                run.ids.append(record.run.run_id)
                run.groups.add((record.run.project, record.run.run_group))
            elif record.HasField("history"):
                items = record.history.item
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
                run.rows.append({"_step": record.history.step.num} | row)
    for run in runs.values():
        run.rows.sort(key=lambda row: row["_timestamp"])
    return dict(runs)


class Server(ThreadingHTTPServer):
    """Keeps the rows of one run. It shows what the client sends, and nothing about W&B's service."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False
        self.rows = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def answer(self, request):
        lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.rows += map(json.loads, lines)
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "entity"}}
        run = {"id": "r", "name": request.get("variables", {}).get("name") or "run", "project": project}
        so_far = {
            "summaryMetrics": json.dumps(self.rows[-1] if self.rows else {}),
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "historyLineCount": len(self.rows),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": {}}',
        }
        return {
            "RunResumeStatus": {"model": project | {"bucket": run | so_far if self.rows else None}},
            "UpsertBucket": {"upsertBucket": {"bucket": run}},
            "CreateRunFiles": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}},
        }.get(request.get("operationName"), {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.is_down:
            return self.send_error(503)
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        content = json.dumps({"data": self.server.answer(request)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)
