"""Unpack a file, tell its format, and hand it to that format's reader."""

import codecs
import io
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import IO, NamedTuple, get_args

from duo_scale.config.source import Format, Source
from duo_scale.data.sources import compression
from duo_scale.data.sources.arrays import read_bin, read_npy
from duo_scale.data.sources.arrow import read_arrow, read_parquet
from duo_scale.data.sources.arrow_layout import ARROW_FILE
from duo_scale.data.sources.decoding import marked_encoding, read_lines, read_long_lines
from duo_scale.data.sources.errors import damaged, listing, option, refuse_bomb
from duo_scale.data.sources.fasta import read_fasta
from duo_scale.data.sources.json_records import read_json
from duo_scale.data.sources.locate import is_junk
from duo_scale.data.sources.megatron import OpenIndex, read_megatron
from duo_scale.data.sources.plain import read_plain
from duo_scale.data.sources.records import Record
from duo_scale.data.sources.tables import read_table
from duo_scale.errors import SourceMissingError, UserError

_FORMATS: dict[str, Format] = {
    ".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".raw": "text", ".tokens": "text",
    ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".csv": "csv", ".tsv": "tsv", ".tab": "tsv",
    ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow",
    ".npy": "npy", ".bin": "bin",
    ".fasta": "fasta", ".fa": "fasta", ".fas": "fasta", ".faa": "fasta", ".fna": "fasta", ".ffn": "fasta",
}  # fmt: skip


class SourceFile(NamedTuple):
    """A file, or a member of a zip."""

    label: str
    name: str
    discovered: bool  # Found in a folder or zip, rather than named by the user.
    alone: bool  # The only file of its source.
    size: int  # At most this many bytes on the disk hold it.
    in_zip: bool = False
    open_index: OpenIndex | None = None  # For a .bin that has Megatron's .idx beside it.
    on_member: Callable[[], None] = lambda: None  # Called before each member of a zip is read.


def has_known_suffix(name: str) -> bool:
    return _suffix(name) in (*_FORMATS, ".zip")


def needs_seeking(name: str, source: Source) -> bool:
    kind = source.format or _FORMATS.get(_suffix(name))
    return bool(source.member) or kind in ("parquet", "arrow") or _suffix(name) == ".zip"


def read_entry(stream: io.BufferedReader, entry: SourceFile, source: Source) -> Iterator[Record]:
    """Unpacks a file or a member of a zip, and returns its records as its format's reader gives them."""
    if not stream.peek() and entry.name.lower().endswith(compression.SUFFIXES):
        raise damaged(entry.label, "it is empty")
    # Bare ids may begin with any bytes, those of a compressed file too.
    is_bare = entry.name.lower().endswith(".bin") and source.format in (None, "bin")
    stream = stream if is_bare else compression.decompress(stream, entry.label, entry.size)
    head = stream.peek()
    suffix = _suffix(entry.name)
    # Office documents are zips too, so content alone decides only when there is no extension.
    is_zip = suffix == ".zip" or (head.startswith(b"PK\x03\x04") and (source.member or not suffix))
    if is_zip:
        return _read_zip(stream, entry, source)
    if source.member and entry.alone and not entry.in_zip:
        raise UserError(f"{entry.label} is not a zip. Leave out {option('member')}.")
    kind = _format_of(entry, head, source)
    if kind == "parquet":
        return _read_parquet(stream, entry, source)
    if kind == "arrow":
        return _read_arrow(stream, entry, source)
    if kind == "npy":
        return read_npy(stream, entry.label)
    if kind == "bin" and entry.open_index:
        return read_megatron(stream, entry.label, entry.open_index)
    if kind == "bin":
        size = entry.size if is_bare and not entry.in_zip else None
        return read_bin(stream, entry.label, source.dtype, size)
    _refuse_mixed_encodings(head, entry, source.encoding)
    if kind in ("json", "jsonl"):
        return read_json(stream, entry.label, source, by_lines=kind == "jsonl")
    if kind == "fasta":
        return read_fasta(stream, entry.label, source.encoding)
    # A de-tokeniser's rules need the whole document.
    has_no_limit = kind == "text" and source.documents == "line" and not source.detokenizer
    line_reader = read_long_lines if has_no_limit else read_lines
    lines = line_reader(stream, entry.label, source.encoding)
    if kind == "text":
        return read_plain(lines, entry.label, source)
    return read_table(lines, entry.label, source, tabs=kind == "tsv")


def _suffix(name: str) -> str:
    """Returns the file's extension, ignoring that of any compression."""
    stem, suffix = os.path.splitext(name.strip().lower())
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def _format_of(entry: SourceFile, head: bytes, source: Source) -> Format:
    suffix = _suffix(entry.name)
    if suffix in (".tar", ".tgz") or head[257:263] == b"ustar\0":
        raise UserError(f"{entry.label} is a tar archive. Unpack it, and name its folder instead.")
    if suffix == ".idx" and not source.format:
        raise UserError(
            f"{entry.label} is an index. Name the .bin that it belongs to, and keep both together."
        )
    if kind := source.format or _FORMATS.get(suffix):
        return kind
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if not suffix and not entry.discovered:
        return "text"
    fix = f"Set {option('format')} to one of {', '.join(get_args(Format))}"
    if entry.discovered:
        fix += f", or leave it out with {option('member', 'GLOB') if entry.in_zip else 'a glob'}"
    raise UserError(f"The format of {entry.label} is not known from its name. {fix}.")


def _refuse_mixed_encodings(head: bytes, entry: SourceFile, encoding: str | None) -> None:
    """Refuses a UTF-8 file that an encoding, given for the files beside it, would silently garble."""
    if not encoding or encoding.startswith("utf") or entry.alone or marked_encoding(head):
        return
    # Unlike `decode`, this lets the head end inside a character.
    with suppress(UnicodeDecodeError):
        if not codecs.utf_8_decode(head)[0].isascii():
            raise UserError(
                f"{entry.label} looks like UTF-8, but {option('encoding')} is {encoding}. "
                "Save all the files as UTF-8, or list this one as a source of its own."
            )


def _read_arrow(stream: io.BufferedReader, entry: SourceFile, source: Source) -> Iterator[Record]:
    is_file = stream.peek().startswith(ARROW_FILE)
    with _seekable(stream, entry) as file:
        size = min(file.seek(0, io.SEEK_END), entry.size)
        file.seek(0)
        yield from read_arrow(file, entry.label, source, size, is_file)


def _read_parquet(stream: IO[bytes], entry: SourceFile, source: Source) -> Iterator[Record]:
    with _seekable(stream, entry) as file:
        yield from read_parquet(file, entry.label, source, min(file.seek(0, io.SEEK_END), entry.size))


def _read_zip(stream: IO[bytes], entry: SourceFile, source: Source) -> Iterator[Record]:
    if entry.in_zip:
        raise UserError(f"{entry.label} is a zip inside a zip. Unpack the outer one.")
    label = entry.label
    try:
        with _seekable(stream, entry) as file, zipfile.ZipFile(file) as archive:
            members = _members(archive, label, source.member)
            packed = min(sum(member.compress_size for member in members), entry.size)
            refuse_bomb(label, sum(member.file_size for member in members), packed)
            alone = entry.alone and len(members) == 1
            names = set(archive.namelist())
            for member in members:
                label = f"{member.filename} in {entry.label}"
                if member.flag_bits & 1:
                    raise UserError(f"{label} is encrypted. Unpack the zip with its password.")
                if member.filename.endswith(".bin") and f"{member.filename[:-4]}.idx" in names:
                    raise UserError(f"{label} has an index, which is not read from a zip. Unpack the zip.")
                name = os.path.basename(member.filename)
                size = min(member.compress_size, packed)
                inner = SourceFile(label, name, not source.member, alone, size, in_zip=True)
                entry.on_member()
                with archive.open(member) as content:
                    yield from read_entry(io.BufferedReader(content), inner, source)  # type: ignore[arg-type]
    except NotImplementedError as error:
        raise UserError(f"{label} cannot be unpacked here ({error}). Unpack the zip first.") from error
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise damaged(label, error) from error


def _members(archive: zipfile.ZipFile, label: str, pattern: str | None) -> list[zipfile.ZipInfo]:
    """Returns the member that is named exactly `pattern`, or else those that it matches as a glob."""
    files = [member for member in archive.infolist() if not member.filename.endswith("/")]
    visible = [member for member in files if not is_junk(member.filename)]
    chosen = [member for member in files if member.filename == pattern]
    chosen = chosen or [member for member in visible if fnmatchcase(member.filename, pattern or "*")]
    if not visible and not chosen:
        raise SourceMissingError(f"{label} holds no files.")
    if not chosen:
        names = listing([member.filename for member in visible])
        raise SourceMissingError(f"{option('member', pattern or '')} matches none of {names} in {label}.")
    return sorted(chosen, key=lambda member: member.filename)


@contextmanager
def _seekable(stream: IO[bytes], entry: SourceFile) -> Iterator[IO[bytes]]:
    """Gives a stream that can seek, by a copy on the disk if need be. Zip, Parquet and Arrow need one."""
    if stream.seekable() and not entry.in_zip:
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy
