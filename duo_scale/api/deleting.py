"""Deleting runs, for Python and for `registry delete`."""

import contextlib
import fnmatch
import os
from collections.abc import Sequence
from typing import NamedTuple

from duo_scale.errors import DamagedError, UserError
from duo_scale.pipeline.deletion import carry_out, require_deletable
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.deletions import Deletion
from duo_scale.registry.removal import deletion_of
from duo_scale.storage.store import open_root


class Deleted(NamedTuple):
    """What a deletion has removed, or would, with the bytes of each run."""

    deletion: Deletion
    sizes: dict[str, int]


def delete(
    runs: str | Sequence[str], *, dry_run: bool = False, root: str | os.PathLike[str] | None = None
) -> dict[str, int]:
    """Deletes these runs for good, and returns the bytes that each took. `dry_run` only checks and measures.

    If a launch is using one of them, or a run that is not named needs one, none is deleted.
    """
    names = [runs] if isinstance(runs, str) else runs
    return delete_runs(Registry(open_root(root)), names, dry_run).sizes


def delete_runs(registry: Registry, names: Sequence[str], dry_run: bool) -> Deleted:
    names = list(dict.fromkeys(names))
    _require_runs(registry, names)
    sizes = {name: registry.store_of(name).size("") for name in names}
    deletion = deletion_of(registry, names)
    if dry_run:
        require_deletable(registry, names)
    else:
        carry_out(deletion, registry)
    return Deleted(deletion, sizes)


def _require_runs(registry: Registry, names: list[str]) -> None:
    """Refuses a name that is neither a run's, nor that of one which is partly deleted."""
    if not names:
        raise UserError("name the runs to delete")
    known = set(registry.names())
    for deletion in Deletion.unfinished(registry.root).values():
        known.update(deletion.runs)
    for name in names:
        if "@" in name:
            raise UserError(
                f"{name} is one checkpoint, and only whole runs are deleted. Name the run as {run_of(name)}, "
                "or remove its old checkpoints with `duo-scale registry prune`"
            )
        if name not in known:
            if matches := fnmatch.filter(sorted(known), name):
                raise UserError(
                    f"runs are deleted by name, and {name!r} is a pattern. It matches {' '.join(matches)}"
                )
            raise registry.no_such_run(name)
        # This refuses a later release's run, which may have links that this one does not know of.
        with contextlib.suppress(DamagedError):
            registry.find(name)
