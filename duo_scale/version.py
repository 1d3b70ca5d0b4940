"""Which code is running, for the record that every run keeps."""

import functools
import hashlib
import subprocess
from pathlib import Path

VERSION = "0.1.0"
PACKAGE = Path(__file__).parent


@functools.cache
def source_version() -> str:
    """Returns the release's number with a digest of the source files."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.relative_to(PACKAGE).as_posix().encode() + path.read_bytes())
    return f"{VERSION}+source.{digest.hexdigest()[:10]}"


@functools.cache
def code_version() -> str:
    """Returns the source version, followed in a git checkout by the commit."""
    commit = _commit(PACKAGE.parent)
    return f"{source_version()}.git.{commit}" if commit else source_version()


def _commit(checkout: Path) -> str:
    if not (checkout / ".git").exists():
        return ""
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
