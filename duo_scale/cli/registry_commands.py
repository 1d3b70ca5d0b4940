"""The registry's commands."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.errors import DamagedError
from duo_scale.runtime.display import display

if TYPE_CHECKING:
    from duo_scale.registry.catalog import Registry
    from duo_scale.registry.run import Run

log = logging.getLogger(__name__)

registry_app = typer.Typer(
    help="Look at, check, tidy and delete runs and their checkpoints.", no_args_is_help=True
)


def _chosen_runs(registry: "Registry", names: list[str] | None) -> "Sequence[Run]":
    """Returns the runs of these names or, with no names, every run that can be read."""
    return registry.runs(names) if names else registry.readable_runs()


@registry_app.command("list")
def list_runs(runs: o.Runs = None, root: o.Root = None, as_json: o.Json = False) -> None:
    """List the runs and their checkpoints."""
    from duo_scale.registry.summary import summarize_run

    with display():
        registry = o.open_registry(root)
        summaries = [summarize_run(run) for run in _chosen_runs(registry, runs)]
    empty = f"There are no runs in {registry.root.url}."
    rows = [
        (
            summary["run"],
            summary["parent"] or "-",
            summary["best_step"] or "-",
            " ".join(map(str, summary["checkpoints"])),
        )
        for summary in summaries
    ]
    o.emit(
        as_json,
        {"runs": summaries},
        o.table(("run", "parent", "best", "checkpoints"), rows) if rows else empty,
    )


@registry_app.command()
def show(ref: o.Ref, root: o.Root = None, as_json: o.Json = False) -> None:
    """Show a checkpoint and its lineage, back to the data. --json adds each resolved recipe."""
    from duo_scale.registry import links
    from duo_scale.registry.summary import describe_entry

    with display():
        registry = o.open_registry(root)
        lineage = [
            describe_entry(entry, registry.root) for entry in links.lineage(registry, registry.resolve(ref))
        ]
    o.emit(as_json, {**lineage[0], "lineage": lineage}, _lineage_text(lineage))


def _origin(entry: dict[str, Any]) -> str:
    if entry["imported"]:
        return f"imported from {entry['imported']['source']}"
    if entry["round"]:
        return f"distillation round {entry['round']}"
    return entry["relation"] or "trained from scratch"


def _facts(entry: dict[str, Any], parent: dict[str, Any] | None) -> dict[str, str]:
    """Returns the lines under a checkpoint's heading, by their labels."""
    from duo_scale.registry.student_samples import SampleFigures

    facts = {}
    if metrics := entry["metrics"]:
        facts["metrics"] = (
            f"loss {o.figure(metrics.get('loss'))}, bound {o.figure(metrics.get('validation_nll'))}"
        )
    if samples := SampleFigures.find(metrics):
        facts["samples"] = (
            f"score {o.figure(samples.sample_nll)} (teacher's {o.figure(samples.teacher_sample_nll)}), "
            f"entropy {o.figure(samples.sample_entropy)} "
            f"(teacher's {o.figure(samples.teacher_sample_entropy)})"
        )
    if entry["weights_sha256"]:
        facts["weights"] = f"{entry['weights_sha256'][:12]}  {entry['safetensors']}"
    facts["code"] = ", ".join(dict.fromkeys(launch["code_version"] for launch in entry["launches"]))
    # Rounds usually share their teacher's data, which is then named once, at the end.
    for label, key in (("data", "train_data"), ("held out", "validation_data")):
        data = entry[key]
        parent_data = parent[key] if parent else None
        if data and not (parent_data and parent_data["fingerprint"] == data["fingerprint"]):
            sources = ", ".join(data["sources"])
            facts[label] = f"{data['fingerprint'][:12]}  {data['amount']} of {sources}  {data['url']}"
    if parent is None:
        tokenizer = entry["tokenizer"]
        facts["tokenizer"] = f"{tokenizer['name']}, {tokenizer['size']} tokens  {tokenizer['url']}"
    return facts


def _lineage_text(lineage: list[dict[str, Any]]) -> str:
    lines = []
    link = ""
    for entry, older in zip(lineage, [*lineage[1:], None], strict=True):
        lines.append(
            f"{link}{entry['ref']}  ({entry['method']}, {_origin(entry)}, created {entry['created']})"
        )
        lines += [f"    {label:<10}{fact}" for label, fact in _facts(entry, older).items() if fact]
        link = "taught by " if entry["round"] else "from "
    if parent := lineage[-1]["parent"]:
        sha256 = lineage[-1]["parent_weights"]["weights_sha256"][:12]
        lines.append(f"from an earlier {parent} with the weights {sha256}, which is no longer in the root")
    return "\n".join(lines)


@registry_app.command()
def verify(
    runs: o.Runs = None,
    repair: Annotated[
        bool, Option("--repair", help="First mend damaged journal entries and results.")
    ] = False,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Read every byte of the runs and their data against its checksum. Exits 1 on damage."""
    from duo_scale.registry import repair as repairs
    from duo_scale.registry.retention import find_damage

    with display() as report:
        registry = o.open_registry(root)
        names = runs or registry.names()
        chosen = _chosen_runs(registry, runs) if repair else []
        repaired = [line for run in chosen for line in repairs.repair(registry, run)]
        damage = find_damage(o.open_registry(root), names, report)
    runs_read = "1 run" if len(names) == 1 else f"{len(names)} runs"
    lines = [*repaired, *(damage or [f"No damage in {runs_read}."])]
    o.emit(as_json, {"runs": names, "damage": damage, "repaired": repaired}, "\n".join(lines))
    raise typer.Exit(1 if damage else 0)


@registry_app.command()
def prune(
    runs: o.Runs = None,
    keep: Annotated[int, Option(min=1, help="How many of the latest checkpoints stay.")] = 1,
    milestones: Annotated[bool, Option(help="Keep those at multiples of cadence.keep_every.")] = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Remove old checkpoints, dead uploads and repeated data. The latest, the best and every parent stay."""
    from duo_scale.registry import retention

    removed: list[dict[str, Any]] = []
    faults: list[DamagedError] = []
    with display():
        registry = o.open_registry(root)
        for run in _chosen_runs(registry, runs):
            removals = retention.removable(registry, run, keep, milestones)
            try:
                if any(removal.committed for removal in removals):
                    retention.require_whole_latest(run)
            except DamagedError as error:
                faults.append(error)
                continue
            for removal in removals:
                size = run.store.size(removal.folder)
                if not dry_run:
                    retention.remove(run, removal)
                removed.append(
                    {"ref": f"{run.name}@{removal.step}", "committed": removal.committed, "bytes": size}
                )
        data = [] if runs else _prune_data(registry, dry_run)
    verb = "Would remove" if dry_run else "Removed"
    lines = []
    for checkpoint in removed:
        remark = "" if checkpoint["committed"] else " (unusable)"
        lines.append(f"{verb} {checkpoint['ref']}{remark}, {checkpoint['bytes'] / 1e6:,.1f} MB")
    for copy in data:
        lines.append(f"{verb} {copy['url']} (a copy of {copy['copy_of']}), {copy['bytes'] / 1e6:,.1f} MB")
    value = {"dry_run": dry_run, "removed": removed, "removed_data": data}
    o.emit(as_json, value, "\n".join(lines) or "Nothing to remove.")
    if faults:
        raise DamagedError("\n".join(map(str, faults)))


@registry_app.command()
def delete(
    runs: Annotated[list[str], Argument(metavar="RUN", help="Each run by its whole name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go, or why it cannot.")] = False,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Delete runs for good, with their results and logs. One that is in use or needed is refused."""
    from duo_scale.api.deleting import delete_runs

    with display():
        deletion, sizes = delete_runs(o.open_registry(root), runs, dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    lines = [f"{verb} {name}, {size / 1e6:,.1f} MB" for name, size in sizes.items()]
    lines += [f"{verb} the sweep {name}, except any winner.yaml" for name in deletion.sweeps]
    if deletion.launches:
        launches = "1 launch" if len(deletion.launches) == 1 else f"{len(deletion.launches)} launches"
        lines.append(f"{verb} the logs of {launches}")
    deleted = [{"run": name, "bytes": size} for name, size in sizes.items()]
    value = {"dry_run": dry_run, "deleted": deleted, "sweeps": deletion.sweeps, "launches": deletion.launches}
    o.emit(as_json, value, "\n".join(lines))


def _prune_data(registry: "Registry", dry_run: bool) -> list[dict[str, Any]]:
    """Replaces each repeated data set by an alias of its original, and returns what was removed."""
    from duo_scale.backends.watching import current_launches
    from duo_scale.registry.copies import needless_copies, replace_by_alias

    copies = list(needless_copies(registry))
    if copies and not all(status.is_over for _, status in current_launches(registry.root)):
        log.warning("%d repeated data set(s) stay for now, as a launch may be reading them.", len(copies))
        return []
    removed = []
    for copy, original in copies:
        removed.append({"url": copy, "copy_of": original, "bytes": registry.root.size(copy)})
        if not dry_run:
            replace_by_alias(registry.root, copy, original)
    return removed
