"""Real text that every Python ships: the language reference and the standard library's docstrings."""

import ast
import hashlib
import re
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from duo_scale.config.source import BUILTIN, Source
from duo_scale.errors import SourceMissingError

PYTHON_DOCS = f"{BUILTIN}python-docs"

# Chosen for much prose per line of code. One that a Python lacks is passed over.
_MODULES = """
    _pyio _threading_local abc asyncio base64 bdb bz2 cmd code codecs collections concurrent configparser
    contextlib difflib doctest email fileinput fractions ftplib graphlib gzip heapq http imaplib importlib
    inspect ipaddress json logging lzma mimetypes numbers os pathlib pdb pkgutil platform poplib queue
    random sched selectors shelve shutil site smtplib socket socketserver ssl statistics subprocess tempfile
    textwrap threading timeit traceback turtle typing unittest urllib uuid wave wsgiref xmlrpc
"""
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_TABLE_RULE = re.compile(r"^[ \t]*[-=+*~^#_|][-=+*~^#_| \t]{2,}$", re.MULTILINE)


class BuiltinReader:
    """A corpus that needs no download."""

    def __init__(self, source: Source) -> None:
        if source.url != PYTHON_DOCS:
            raise SourceMissingError(f"There is no corpus {source.url}. The built-in one is {PYTHON_DOCS}.")
        self._fraction = 0.0

    def identity(self) -> dict[str, Any]:
        # Hashing the inputs and these rules takes a hundredth of the time that parsing them does.
        digest = hashlib.sha256("".join(_topics()).encode())
        for path in (Path(__file__), *_module_files()):
            digest.update(path.read_bytes())
        return {"url": PYTHON_DOCS, "sha256": digest.hexdigest()}

    def records(self) -> Iterator[str]:
        paragraphs = python_docs()
        for number, paragraph in enumerate(paragraphs, 1):
            self._fraction = number / len(paragraphs)
            yield paragraph
        self._fraction = 0.0

    def fraction_read(self) -> float:
        return self._fraction

    def size(self) -> int:
        return 1_200_000


@cache
def python_docs() -> tuple[str, ...]:
    """Distinct paragraphs in the order of their hashes, so that any slice is a fair held-out sample."""
    texts = _topics()
    for path in _module_files():
        texts.extend(_docstrings(ast.parse(path.read_bytes())))
    # Topics repeat whole passages of one another, so duplicates go paragraph by paragraph.
    paragraphs = {
        " ".join(paragraph.split())
        for text in texts
        for paragraph in _PARAGRAPH_BREAK.split(_TABLE_RULE.sub("", text))
    }
    usable = (paragraph for paragraph in paragraphs if paragraph and paragraph.isprintable())
    return tuple(sorted(usable, key=lambda paragraph: hashlib.sha256(paragraph.encode()).digest()))


def _topics() -> list[str]:
    from pydoc_data.topics import topics

    return list(topics.values())


def _module_files() -> Iterator[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    for name in _MODULES.split():
        for path in (library / f"{name}.py", *sorted((library / name).rglob("*.py"))):
            if path.is_file() and not {"test", "tests"} & set(path.relative_to(library).parts):
                yield path


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield ast.get_docstring(node, clean=False) or ""
    # Only statements hold definitions; `ast.walk` would spend seconds on expressions.
    for statement in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
        yield from _docstrings(statement)
