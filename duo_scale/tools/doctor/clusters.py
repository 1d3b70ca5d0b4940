"""What `doctor` finds out about Ray and SLURM."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from duo_scale.backends.ray import inspection, jobs
from duo_scale.backends.ray.capacity import capacity
from duo_scale.backends.ray.connect import is_job_server, require_ray
from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.backend import rehearse
from duo_scale.backends.slurm.layout import JobLayout, gpus_per_node
from duo_scale.config.recipe import Resources
from duo_scale.config.site import SlurmSite
from duo_scale.errors import DuoScaleError
from duo_scale.storage.store import Store
from duo_scale.tools.doctor.machine import Diagnosis

# This is about what a checkpoint of the paper's network needs on a slow store.
_SECONDS_TO_SAVE = 30


def check_ray(address: str | None, root: Store | None, resources: Resources) -> Iterator[Diagnosis]:
    """Checks the cluster at `address`, which may be a job server's or None for a private instance."""
    try:
        require_ray()
        if address is None:
            yield Diagnosis("Ray", "ok", "no cluster is named, so --on ray starts a private one here")
        elif is_job_server(address):
            yield from _check_job_server(address, root, resources)
        else:
            yield from _check_nodes(address, root)
            yield _check_capacity(address, resources)
    except DuoScaleError as error:
        yield Diagnosis.of_error("Ray", error)


def _check_capacity(address: str, resources: Resources) -> Diagnosis:
    spec = capacity(address).spec(resources)
    if spec.is_pending:
        text = f"its autoscaler will be asked for {spec}; those nodes are not running, and were not checked"
        return Diagnosis("Ray", "note", text, "rehearse with --scale tiny")
    return Diagnosis("Ray", "ok", f"it is large enough for {spec}")


def _check_job_server(address: str, root: Store | None, resources: Resources) -> Iterator[Diagnosis]:
    server = jobs.client(address)
    yield Diagnosis("Ray", "ok", f"the job server at {address} answers, and accepts us")
    if root is None:
        return
    # Only a node of the cluster can look at the others.
    wanted = f"--set=resources={resources.model_dump_json(exclude_defaults=True)}"
    answer = jobs.ask_head(server, ["doctor", "--on=ray", "--json", f"--root={root.url}", wanted])
    if answer is None:
        text = "duo-scale does not start on the head"
        yield Diagnosis("Ray", "problem", text, "install its dependencies on every node (infra/Dockerfile)")
        return
    for finding in answer["findings"]:
        if finding["check"] == "Ray":
            yield Diagnosis(**finding)
        elif finding["check"] in ("packages", "store"):
            yield replace(Diagnosis(**finding), check="Ray's head")


def _check_nodes(address: str, root: Store | None) -> Iterator[Diagnosis]:
    nodes = inspection.inspect_nodes(address, root)
    cpus = sum(node.resources.get("CPU", 0) for node in nodes)
    gpus = sum(node.resources.get("GPU", 0) for node in nodes)
    yield Diagnosis("Ray", "ok", f"{address} has {len(nodes)} nodes, {cpus:g} CPUs and {gpus:g} GPUs")
    working = [node for node in nodes if not node.failure]
    for node in nodes:
        if node.failure:
            fix = "give every node the same packages, and its own access to the root (docs/clusters.md)"
            yield Diagnosis("Ray", "problem", f"node {node.name}: {node.failure}", fix)
        elif node.resources.get("GPU") and not node.has_cuda:
            text = f"node {node.name} has GPUs, and its torch {node.torch} was built without CUDA"
            yield Diagnosis("Ray", "problem", text, "install a CUDA build of torch there")
    versions = {node.torch: node.name for node in working}
    if len(versions) > 1:
        text = ", ".join(f"{name} has torch {version}" for version, name in versions.items())
        yield Diagnosis("Ray", "problem", text, "install the same version on every node")
    elif root and len(working) == len(nodes):
        yield Diagnosis("Ray", "ok", f"every node has torch {working[0].torch} and sees the root")


def check_slurm(
    site: SlurmSite | None, resources: Resources, has_recipe: bool, is_wanted: bool
) -> Iterator[Diagnosis]:
    """Checks that SLURM answers and would accept a job. Its absence is a problem only if it `is_wanted`.

    Without a recipe, a partition that has GPUs is checked as the paper's recipes would use it.
    """
    state: Literal["problem", "note"] = "problem" if is_wanted else "note"
    if not commands.is_installed():
        yield Diagnosis(
            "SLURM", state, "its commands are not here", "to use it, run duo-scale at a login node"
        )
        return
    try:
        settings = commands.configuration()
    except DuoScaleError as error:
        yield Diagnosis("SLURM", state, str(error), "check that `scontrol ping` works, and SLURM_CONF")
        return
    accounting = "without" if settings["AccountingStorageType"].endswith(("none", "(null)")) else "with"
    yield Diagnosis("SLURM", "ok", f"cluster {settings['ClusterName']} answers, {accounting} accounting")
    try:
        site = site or SlurmSite()
        if not has_recipe and resources.device == "auto" and gpus_per_node(site):
            resources = resources.model_copy(update={"device": "cuda"})
        layout = JobLayout.choose(site, resources)
        rehearse(layout)
        layout.require_cuda_build()
    except commands.SlurmError as error:
        yield Diagnosis(
            "SLURM", "problem", str(error), "check the profile's partition, account, qos and sizes"
        )
    except DuoScaleError as error:
        yield replace(Diagnosis.of_error("SLURM", error), state=state)
    else:
        asked = layout.workers
        text = f"it would accept {layout.spec} on {asked['nodes']} node(s), for {asked['time']} min at a time"
        yield Diagnosis("SLURM", "ok", text)
    seconds = int(re.sub(r"\D", "", settings["KillWait"]))
    if seconds < _SECONDS_TO_SAVE:
        text = f"scancel and pre-emption leave a job only {seconds} s (KillWait), which a save may exceed"
        yield Diagnosis("SLURM", "note", text, "stop runs with `duo-scale cancel`, which waits for the save")
