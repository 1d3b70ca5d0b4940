"""The command `doctor`."""

import dataclasses
from typing import Annotated

import typer

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site
from duo_scale.runtime.display import display


def doctor(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="Check for the workers that it will ask for.")
    ] = None,
    scale: o.Scale = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
) -> None:
    """Check the packages, the store, the GPUs, Ray and SLURM. Exits 1 if something needs fixing."""
    from duo_scale.config.site import load_site
    from duo_scale.recipes.options import resolve_recipe, resolve_resources
    from duo_scale.tools.doctor import machine

    profile = load_site(site, overrides or [])
    resolved = resolve_recipe(recipe, overrides, workers, scale=scale, root=root) if recipe else None
    resources = resolved.resources if resolved else resolve_resources(overrides, workers)
    backends = on.value.split(",") if on else ["ray", "slurm"]
    findings = list(machine.check_packages())
    # The other checks import those packages.
    if all(finding.state != "problem" for finding in findings):
        from duo_scale.backends.ray.connect import cluster_address
        from duo_scale.storage.store import open_root
        from duo_scale.tools.doctor.clusters import check_ray, check_slurm

        with display():
            findings += machine.check_store(root)
            store = open_root(root) if findings[-1].state != "problem" else None
            if resolved:
                findings += machine.check_tracker(resolved)
            findings += machine.check_gpus()
            if "ray" in backends:
                findings += check_ray(cluster_address(profile), store, resources)
            if "slurm" in backends:
                findings += check_slurm(
                    profile.slurm, resources, bool(recipe), is_wanted=bool(on or profile.slurm)
                )
    lines = []
    for finding in findings:
        lines.append(f"{finding.state:<9}{finding.check:<12}{finding.text}")
        if finding.fix:
            lines.append(f"{'':<21}fix: {finding.fix}")
    is_ok = all(finding.state != "problem" for finding in findings)
    o.emit(as_json, {"ok": is_ok, "findings": list(map(dataclasses.asdict, findings))}, "\n".join(lines))
    raise typer.Exit(0 if is_ok else 1)
