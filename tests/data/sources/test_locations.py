import gzip
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from duo_scale.errors import SourceMissingError, StoreError
from tests.data.sources.reading import corpus, refusal, texts, write
from tests.data.sources.test_archives import write_zip
from tests.data.sources.test_arrow import write_parquet

TREE = {
    "b.jsonl": '{"text": "b"}',
    "a.txt": "a",
    "sub/c.txt": "c",
    "a.txt~": "old",
    "Thumbs.db": "\0",
    ".git/d.txt": "hidden",
    "sub/.e.txt": "hidden",
}


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    """A folder, itself hidden, on the disk or on a remote file system."""
    url = f"{tmp_path}/.root" if request.param == "local" else f"memory://{tmp_path}/.root"
    yield url
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.rm(path, recursive=True)


def put(root, name, content):
    if root.startswith("memory://"):
        fsspec.filesystem("memory").pipe_file(f"{root}/{name}", content.encode())
    else:
        os.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
        with open(f"{root}/{name}", "w") as file:
            file.write(content)


def test_folders_and_globs(root):
    for name, content in TREE.items():
        put(root, name, content)
    assert texts(root) == texts(f"{root}/") == texts(f"{root}/**") == ["a", "b", "c"]
    assert texts(f"{root}/**/*.txt") == ["a", "c"]
    assert texts(f"{root}/sub/.e.txt") == ["hidden"]
    for missing in ("z.txt", "*.csv", "nowhere/*"):
        with pytest.raises(SourceMissingError):
            corpus(f"{root}/{missing}")
    put(root, "LICENSE", "terms")
    assert "LICENSE is not known" in refusal(root)
    assert texts(f"{root}/LICENSE") == ["terms"]


@pytest.mark.parametrize("name", ["a[1].txt", "a*.txt", "a?.txt", "a::b.txt", "é 100% #1.txt"])
def test_a_name_that_exists_is_literal(root, name):
    put(root, "a1.txt", "decoy")
    put(root, name, "meant")
    assert texts(f"{root}/{name}") == ["meant"]


def test_odd_local_paths(tmp_path):
    folder = write(tmp_path / "notes [old]/a.txt", "a").parent
    assert texts(folder / "*.txt") == texts(f"file://{folder}") == ["a"]
    (folder / "linked").symlink_to(write(tmp_path / "elsewhere/b.txt", "b").parent)
    (folder / "loop").symlink_to(folder)
    assert texts(folder) == ["a", "b"]
    os.mkfifo(tmp_path / "pipe.txt")
    assert "pipe or a device" in refusal(tmp_path / "pipe.txt")
    assert "nosuch" in refusal("nosuch://a.txt")


def test_a_data_sets_name_points_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "`hub:ORG/wikitext`" in refusal("wikitext")
    assert "`hub:Salesforce/wikitext`" in refusal("Salesforce/wikitext")
    assert "hub:" not in refusal("notes/a.txt")


def test_chained_url(tmp_path):
    url = f"zip://*.txt::{write_zip(tmp_path / 'a.zip', {'a.txt': 'a', 'b.csv': ''})}"
    assert texts(url) == ["a"]


class Handler(SimpleHTTPRequestHandler):
    """Serves no ranges, and breaks off `cut.txt`."""

    def copyfile(self, source, destination):
        destination.write(source.read(5 if self.path == "/cut.txt" else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_web(tmp_path, site):
    write(tmp_path / "a b.jsonl.gz", gzip.compress(b'{"text": "a"}'))
    write_zip(tmp_path / "a.zip", {"a.txt": "a"})
    write_parquet(tmp_path / "a.parquet", text=["a"])
    for name in ("a%20b.jsonl.gz?download=1", "a.zip", "a.parquet"):
        assert texts(f"{site}/{name}") == ["a"]
    with pytest.raises(SourceMissingError, match="404"):
        corpus(f"{site}/missing.txt")
    before = corpus(f"{site}/a.zip").signature()
    os.utime(tmp_path / "a.zip", (1e9, 1e9))
    assert corpus(f"{site}/a.zip").signature() != before


def test_a_broken_download_is_not_a_short_file(tmp_path, site, monkeypatch):
    monkeypatch.setattr("duo_scale.data.downloads.PAUSES", [0])
    write(tmp_path / "cut.txt", "one\ntwo\nthree\n")
    with pytest.raises(StoreError, match=r"cut\.txt"):
        texts(f"{site}/cut.txt")
