"""Turn a path or URL into the files it stands for."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from duo_scale.config.source import HUB
from duo_scale.data.downloads import download
from duo_scale.errors import DownloadError, DuoScaleError, SourceMissingError, StoreError, UserError

_JUNK_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "_success"}
# What fsspec's file systems call a file's version.
_VERSION_KEYS = (
    "ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "Last-Modified", "last_modified",
    "created",
)  # fmt: skip


@dataclass(frozen=True)
class File:
    """One file of a source."""

    path: str
    url: str
    size: int | None
    version: str
    filesystem: Any = None  # An fsspec file system, or None for the local disk.
    in_folder: bool = False

    @property
    def on_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def label(self) -> str:
        """Returns the name by which messages refer to the file."""
        return self.url if self.filesystem else self.path

    @property
    def name(self) -> str:
        return os.path.basename(unquote(urlsplit(self.path).path) if self.on_web else self.path)

    def stamp(self) -> dict[str, Any]:
        """Returns what identifies this version of the file in a key."""
        return {"url": self.url, "size": self.size, "version": self.version}


def is_junk(relative_path: str) -> bool:
    """Returns whether a path is hidden, or is something that an operating system or editor left behind."""
    return any(
        part.startswith((".", "~$")) or part.endswith("~") or part.lower() in _JUNK_NAMES
        for part in relative_path.split("/")
        if part not in (".", "..")
    )


def locate(url: str) -> list[File]:
    """Returns the files of a file, folder or glob, sorted. A name that exists is never read as a pattern."""
    path = url.removeprefix("file://")
    try:
        if os.path.lexists(path) or "://" not in path:
            files = list(_local_files(path))
        elif url.startswith(("http://", "https://")):
            files = [_web_file(url)]
        else:
            files = list(_remote_files(url))
    except DuoScaleError:
        raise
    except FileNotFoundError as error:
        raise SourceMissingError(f"{error.filename or url} does not exist. Check the path.") from error
    except (PermissionError, ImportError, ValueError) as error:
        raise UserError(f"{url} cannot be opened: {error}") from error
    except Exception as error:  # Each file system has exceptions of its own.
        raise StoreError(f"{url} cannot be listed: {error}") from error
    if not files:
        raise SourceMissingError(f"{url} does not exist or matches no files. Check the path.{_hub_hint(url)}")
    return sorted(files, key=lambda file: file.path)


def beside(file: File, suffix: str) -> File | None:
    """Returns the file that differs from this one only in its extension, if there is one."""
    stem, old = os.path.splitext(file.path)
    if file.filesystem is None:
        return _local_file(stem + suffix, False) if os.path.isfile(stem + suffix) else None
    try:
        # The URL of a file inside an archive goes on with the archive's.
        return locate(suffix.join(file.url.rsplit(old, 1)))[0]
    except SourceMissingError as error:
        if isinstance(error.__cause__, DownloadError):  # A server that is down does not say what it lacks.
            raise
        return None


def _hub_hint(url: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", url) or re.search(r"\.[a-zA-Z]\w*$", url):
        return ""
    name = url if "/" in url else f"ORG/{url}"
    return f" For a data set on the Hugging Face hub, write `{HUB}{name}`."


def _local_files(path: str) -> Iterator[File]:
    if not os.path.lexists(path):
        path = os.path.expanduser(path)
    if os.path.lexists(path):
        matches = [path]
    else:
        root, pattern = _split_at_existing_folder(path)
        found = sorted(glob.glob(pattern, root_dir=root or None, recursive=True))
        matches = [os.path.join(root, name) for name in found if is_junk(pattern) or not is_junk(name)]
    # `**` matches a folder and its files too, so the same file can come up twice.
    files: dict[str, File] = {}
    for match in matches:
        in_folder = os.path.isdir(match)
        for name in _walk(match, ()) if in_folder else [match]:
            file = _local_file(name, in_folder)
            files[file.url] = file
    yield from files.values()


def _split_at_existing_folder(path: str) -> tuple[str, str]:
    """Splits off the deepest folder that exists, so that `notes [old]/*.txt` is a pattern only in `*.txt`."""
    root = os.path.dirname(path)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    return root, path[len(root) :].lstrip("/")


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree.
        return
    for name in os.listdir(folder):
        if not is_junk(name):
            path = os.path.join(folder, name)
            if os.path.isdir(path):
                yield from _walk(path, (*ancestors, real))
            else:
                yield path


def _local_file(path: str, in_folder: bool) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is a pipe or a device, which cannot be read again. Save the text to a file.")
    url = Path(os.path.abspath(path)).as_uri()
    return File(path, url, status.st_size, str(status.st_mtime_ns), in_folder=in_folder)


def _web_file(url: str) -> File:
    import aiohttp
    import fsspec

    # aiohttp's default ends any download after five minutes, and ignores proxy settings.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300)
    filesystem = fsspec.filesystem("http", client_kwargs={"timeout": timeout, "trust_env": True})
    try:
        info = download(url, lambda: filesystem.info(url))
    except DownloadError as error:
        # A run that has its shards goes on without its text.
        raise SourceMissingError(str(error)) from error
    except FileNotFoundError as error:
        raise SourceMissingError(f"{url} cannot be fetched: {error.__cause__}. Check the URL.") from error
    return File(url, url, info.get("size"), _version(info), filesystem)


def _remote_files(url: str) -> Iterator[File]:
    filesystem, path, container = _resolve(url)
    filesystem.invalidate_cache()
    if filesystem.isfile(path):
        in_folder = False
        found = {path: filesystem.info(path)}
    else:
        in_folder = filesystem.isdir(path)
        search = filesystem.find if in_folder else filesystem.glob
        found = search(path, detail=True)
        depth = next((i for i, part in enumerate(path.split("/")) if glob.has_magic(part)), 0)
        root = path if in_folder else "/".join(path.split("/")[:depth])
        found = {name: info for name, info in found.items() if not is_junk(name[len(root) :])}
    for name, info in found.items():
        if info["type"] != "directory" and not name.endswith("/"):
            absolute = filesystem.unstrip_protocol(name) + container
            yield File(name, absolute, info.get("size"), _version(info), filesystem, in_folder)


def _resolve(url: str) -> tuple[Any, str, str]:
    """Returns the file system, the path on it, and the `::URL` that a chained URL ends with."""
    import fsspec

    if "::" in url:
        with suppress(Exception):  # The first link of a real chain cannot be opened alone.
            filesystem = fsspec.filesystem(url.partition("://")[0])
            if filesystem.exists(url):
                return filesystem, filesystem._strip_protocol(url), ""
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem, path, "".join(url.partition("::")[1:])


def _version(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
