"""Deleting runs: what stands in the way, and the order of steps that makes a kill or a race harmless."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from duo_scale.backends.watching import status_of
from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.deletions import Deletion, unmark
from duo_scale.registry.launch_summaries import launch_summaries
from duo_scale.registry.launches import Launch
from duo_scale.registry.needs import needs_of
from duo_scale.registry.removal import remove


def obstacles(registry: Registry, names: Sequence[str], own_launch: str | None = None) -> list[str]:
    """Returns a sentence for each reason why these runs must stay. `own_launch` is no such reason."""
    return [*_links(registry, names), *_launches(registry, names, own_launch), *_users(registry, names)]


def require_deletable(registry: Registry, names: Sequence[str], own_launch: str | None = None) -> None:
    if found := obstacles(registry, names, own_launch):
        raise UserError("\n  ".join(["nothing was deleted:", *found]))


def carry_out(deletion: Deletion, registry: Registry, own_launch: str | None = None) -> None:
    """Deletes the runs, unless something needs them. Their names are free only once all of them is gone."""
    root = registry.root
    names = deletion.runs
    try:
        # This look comes before the mark, so that a deletion which is refused holds up no launch.
        require_deletable(registry, names, own_launch)
        root.check(writable=True)
        deletion.mark(root)
        require_deletable(Registry(root), names, own_launch)
    except (UserError, KeyboardInterrupt):
        unmark(root, [name for name in names if registry.has_record(name)])
        raise
    remove(registry, deletion)
    unmark(root, names)


def _links(registry: Registry, names: Collection[str]) -> Iterator[str]:
    for name in names:
        folder = registry.store_of(name).local_path
        if folder and folder.is_symlink():
            yield f"{folder} is a link, perhaps into another root. Remove the link yourself."


def _launches(registry: Registry, names: Collection[str], own_launch: str | None) -> Iterator[str]:
    for id, summary in launch_summaries(registry.root).items():
        launch = None if summary.ending or id == own_launch else Launch.find(registry.root, id)
        if launch is None:
            continue
        used = [name for name in names if name in launch.record.runs_used]
        if used and not (status := status_of(launch)).is_over:
            state = status.state if status.is_active else "perhaps still queued"
            yield (
                f"Launch {id} ({summary.title}) is {state}, and uses {', '.join(used)}. Let it end, or stop "
                f"it with `duo-scale cancel {id}`."
            )


def _users(registry: Registry, names: Sequence[str]) -> Iterator[str]:
    needs = needs_of(registry, names)
    users = defaultdict(list)
    for need in needs:
        users[need.needed, need.role].append(need.user)
    for (name, role), those in users.items():
        yield f"{name} is the {role} of {', '.join(those)}."
    # The runs that need those would be refused next.
    further: list[str] = []
    while needs:
        further += dict.fromkeys(need.user for need in needs)
        needs = needs_of(registry, [*names, *further])
    if further:
        yield f"To delete all that depends on {', '.join(names)}, also name: {' '.join(further)}"
