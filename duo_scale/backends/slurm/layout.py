"""Working out what to ask of sbatch, from a site profile and a number of workers."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from duo_scale.backends.base import CPU_WORKERS, WorkerSpec
from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.commands import Partition
from duo_scale.config.recipe import Resources
from duo_scale.config.site import Queue, SlurmSite
from duo_scale.errors import UserError

# Where a partition has no limit, or a longer one: short jobs start sooner, and a requeue loses nothing.
_MINUTES = 2 * 24 * 60
_CPU_JOB_MINUTES = 12 * 60
_CPUS_PER_GPU = 4
_CPU_JOB_CPUS = 16


@dataclass(frozen=True)
class JobLayout:
    """The nodes, queue and time that each kind of job asks for."""

    site: SlurmSite
    spec: WorkerSpec
    # submitit's parameters for the jobs that train or evaluate, and for those that need no GPU.
    workers: dict[str, Any]
    alone: dict[str, Any]
    # The same as `workers`, for a stage that needs fewer.
    for_workers: Callable[[int], dict[str, Any]]

    @classmethod
    def choose(cls, site: SlurmSite, resources: Resources, is_dry_run: bool = False) -> Self:
        """Lays the jobs out, and asks sinfo for whatever the profile leaves open.

        A dry run on a machine without SLURM assumes nodes of eight GPUs.
        """
        import torch

        from_environment = {
            key: os.environ.get(f"SBATCH_{key.upper()}")
            for key in ("partition", "account", "qos", "constraint")
        }
        site = site.model_copy(
            update={key: getattr(site, key) or value for key, value in from_environment.items()}
        )
        missing = _missing_keys(site)
        is_offline = is_dry_run and (not missing or not commands.is_installed())
        find: Callable[[str | None], Partition] = commands.partition
        if is_offline:
            find = functools.partial(_assumed_partition, 8 if resources.device == "cuda" else 0)
        try:
            partition = find(site.partition)
        except commands.SlurmError as error:
            advice = f"; to do without SLURM, give the profile {', '.join(missing)}" if is_dry_run else ""
            raise commands.SlurmError(f"{error}{advice}") from None
        cpu_partition = find(site.cpu_jobs.partition) if site.cpu_jobs.partition else partition
        gpus = partition.gpus if site.gpus_per_node is None else site.gpus_per_node
        if resources.device == "cuda" and not gpus:
            raise UserError(
                f"the recipe needs GPUs, and partition {partition.name} has none; set site.slurm.partition, "
                "or site.slurm.gpus_per_node"
            )
        # Jobs run in this very environment, so a torch that was built without CUDA can use no GPU there.
        if resources.device == "cpu" or (resources.device == "auto" and torch.version.cuda is None):
            gpus = 0
        spec = WorkerSpec("cuda" if gpus else "cpu", resources.workers or gpus or CPU_WORKERS)

        def for_workers(count: int) -> dict[str, Any]:
            return _for_workers(site, replace(spec, workers=count), partition, gpus)

        return cls(site, spec, for_workers(spec.workers), _for_one_process(site, cpu_partition), for_workers)

    def require_cuda_build(self) -> None:
        """Refuses a torch without CUDA now, and not after hours in the queue."""
        import torch

        if self.spec.device == "cuda" and torch.version.cuda is None:
            raise UserError(
                f"the jobs need GPUs, and would run this torch {torch.__version__}, which was built without "
                "CUDA; install a CUDA build"
            )


def gpus_per_node(site: SlurmSite) -> int:
    if site.gpus_per_node is not None:
        return site.gpus_per_node
    return commands.partition(site.partition or os.environ.get("SBATCH_PARTITION")).gpus


def _missing_keys(site: SlurmSite) -> list[str]:
    """Returns the keys that the profile leaves open and whose defaults depend on the cluster."""
    values = {
        **site.model_dump(include={"gpus_per_node", "cpus_per_worker", "minutes"}),
        "workers_per_node": site.workers_per_node or site.gpus_per_node or None,
        "cpu_jobs.cpus": site.cpu_jobs.cpus,
        "cpu_jobs.minutes": site.cpu_jobs.minutes if site.cpu_jobs.partition else site.minutes,
    }
    return [key for key, value in values.items() if value is None]


def _assumed_partition(gpus: int, name: str | None) -> Partition:
    """Returns a partition without limits, for a dry run that does not ask SLURM."""
    return Partition(name or "", None, 10**6, 64, gpus, 10**6)


def _for_workers(site: SlurmSite, spec: WorkerSpec, partition: Partition, gpus: int) -> dict[str, Any]:
    """Returns submitit's parameters for a job that runs these workers, spread evenly over its nodes."""
    default_cpus = max(1, min(_CPUS_PER_GPU, partition.cpus // gpus)) if gpus else 1
    cpus = site.cpus_per_worker or default_cpus
    most_per_node = site.workers_per_node or gpus or max(1, partition.cpus // cpus)
    nodes = math.ceil(spec.workers / most_per_node)
    if nodes > partition.nodes:
        raise UserError(
            f"{spec} cannot fit: they need {nodes} nodes, and partition {partition.name} has "
            f"{partition.nodes}; lower --workers"
        )
    per_node = math.ceil(spec.workers / nodes)
    _require_cpus(per_node * cpus, partition, "cpus_per_worker or workers_per_node")
    return {
        "nodes": nodes,
        "ntasks_per_node": per_node,
        "cpus_per_task": cpus,
        "gres": ":".join(filter(None, ("gpu", site.gpu_type, str(per_node)))) if gpus else None,
        "mem": f"{site.memory_gb_per_worker * per_node}G" if site.memory_gb_per_worker else None,
        **_queue(site, partition, _MINUTES, site.save_seconds, ntasks=spec.workers),
    }


def _for_one_process(site: SlurmSite, partition: Partition) -> dict[str, Any]:
    """Returns submitit's parameters for a job that prepares or reports.

    In a partition of their own, such jobs inherit only the account from the workers' settings.
    """
    own = site.cpu_jobs
    inherited = site.model_dump(include={"account"} if own.partition else {"account", "partition", "qos"})
    queue = own.model_copy(update={key: getattr(own, key) or value for key, value in inherited.items()})
    _require_cpus(own.cpus or 1, partition, "cpu_jobs.cpus")
    longest = _CPU_JOB_MINUTES if own.partition else min(_CPU_JOB_MINUTES, site.minutes or _CPU_JOB_MINUTES)
    return {
        "cpus_per_task": own.cpus or max(1, min(_CPU_JOB_CPUS, partition.cpus // 2)),
        "mem": f"{own.memory_gb}G" if own.memory_gb else None,
        **_queue(queue, partition, longest, site.save_seconds, ntasks=1),
    }


def _require_cpus(cpus: int, partition: Partition, keys: str) -> None:
    if cpus > partition.most_cpus:
        raise UserError(
            f"a job needs {cpus} CPUs on one node, and those of partition {partition.name} have at most "
            f"{partition.most_cpus}; lower site.slurm.{keys}"
        )


def _queue(
    queue: Queue, partition: Partition, longest: int, save_seconds: int, ntasks: int
) -> dict[str, Any]:
    """Returns the parameters that all jobs have: the queue, the time limit and the signal before it."""
    minutes = queue.minutes or min(longest, partition.minutes or longest)
    # A QoS may lift its partition's limit.
    if minutes > (partition.minutes or minutes) and not queue.qos:
        raise UserError(
            f"partition {partition.name} allows {partition.minutes} min, not {minutes}; "
            "lower site.slurm.minutes"
        )
    return {
        **queue.model_dump(include={"partition", "account", "qos", "constraint"}),
        "time": minutes,
        # A short job must still spend most of its time working.
        "signal_delay_s": min(save_seconds, minutes * 60 // 3),
        "additional_parameters": {
            "ntasks": ntasks,
            "export": "ALL",
            "requeue": True,
            "kill-on-invalid-dep": "yes",
            **{name: value for name, value in queue.options.items() if value is not False},
        },
    }
