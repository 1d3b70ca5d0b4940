"""A site profile: how to reach a cluster, and what to ask of it. It is no part of any experiment."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    StrictInt,
    model_validator,
)

from duo_scale.config.base import Settings, Url
from duo_scale.config.environment import SECRET_NAME, redact
from duo_scale.config.overrides import apply_overrides
from duo_scale.config.validation import validate
from duo_scale.config.yaml_files import read_mapping

SITE_VARIABLE = "DUO_SCALE_SITE"
OVERRIDE_PREFIX = "site."

# The chain of jobs, their layout and their requeueing depend on these.
_RESERVED_OPTIONS = (
    "array", "chdir", "comment", "cpus-per-task", "dependency", "error", "export", "job-name",
    "kill-on-invalid-dep", "no-requeue", "nodes", "ntasks", "ntasks-per-node", "open-mode", "output",
    "signal", "time", "wait", "wrap",
)  # fmt: skip


def _directive(value: str) -> str:
    if not value.isprintable() or not value.strip() or "\\" in value:
        raise ValueError("an #SBATCH line takes one line of text, without backslashes")
    return value


def _option_name(name: str) -> str:
    name = name.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise ValueError("name a long option of sbatch, such as exclusive or mail-user")
    # sbatch takes any start of an option's name for the option.
    if reserved := next((option for option in _RESERVED_OPTIONS if option.startswith(name)), None):
        raise ValueError(
            f"duo-scale sets --{reserved} itself; see the profile's own keys in docs/clusters.md"
        )
    return name


def _without_secrets(line: str) -> str:
    assigned = re.findall(r"""\b(\w+)=["']?[^\s"'$`]""", line)
    if any(map(SECRET_NAME.search, assigned)) or redact(line) != line:
        raise ValueError(
            "this would write a secret into the job files; export it before submitting, as jobs inherit "
            "the environment, or `source` a private file"
        )
    return line


Directive = Annotated[
    str, Field(coerce_numbers_to_str=True), AfterValidator(_directive), AfterValidator(_without_secrets)
]
Options = dict[Annotated[str, AfterValidator(_option_name)], StrictBool | StrictInt | Directive]


class RaySite(Settings):
    """How to reach a Ray cluster, and how long to bear with it."""

    # HOST:PORT of the cluster that this machine is part of, or http://HOST:PORT of a job server.
    address: Url | None = None
    wait_minutes: NonNegativeFloat = 30
    # Restarts in a row that bring no new checkpoint.
    retries: NonNegativeInt = 3
    # How long spare room must last before an elastic run saves and grows into it.
    grow_after_minutes: NonNegativeFloat = 2


class Queue(Settings):
    """Where a job waits, and for how long it may run."""

    partition: Directive | None = None
    account: Directive | None = None
    qos: Directive | None = None
    constraint: Directive | None = None
    minutes: PositiveInt | None = None
    options: Options = Field(default_factory=dict)


class CpuJobs(Queue):
    """What the jobs that prepare the data and write the report ask for."""

    cpus: PositiveInt | None = None
    memory_gb: PositiveInt | None = None


class SlurmSite(Queue):
    """What the jobs that train and evaluate ask of SLURM."""

    gpus_per_node: NonNegativeInt | None = None
    gpu_type: Directive | None = None
    workers_per_node: PositiveInt | None = None
    cpus_per_worker: PositiveInt | None = None
    memory_gb_per_worker: PositiveInt | None = None
    # How long before its time limit a job starts to save.
    save_seconds: int = Field(default=300, ge=1, le=65_535)
    retries: NonNegativeInt = 3
    setup: tuple[Annotated[str, AfterValidator(_without_secrets)], ...] = ()
    folder: str | None = None
    cpu_jobs: CpuJobs = CpuJobs()

    @model_validator(mode="after")
    def _workers_have_gpus(self) -> Self:
        if self.gpus_per_node and (self.workers_per_node or 0) > self.gpus_per_node:
            raise ValueError("workers_per_node is above gpus_per_node, and each worker needs a GPU")
        return self


class Site(Settings):
    """A whole site profile."""

    version: Literal[1] = 1
    ray: RaySite | None = None
    slurm: SlurmSite | None = None


def load_site(path: str | None, overrides: Iterable[str] = ()) -> Site:
    """Reads the profile at `path` or DUO_SCALE_SITE, if any, and applies the overrides under `site.`."""
    path = path or os.environ.get(SITE_VARIABLE)
    tree = read_mapping(Path(path).expanduser(), "a site profile", "ray and slurm") if path else {}
    # A bare `slurm:` says that the site has one, and that the defaults will do.
    tree = {key: {} if value is None else value for key, value in tree.items()}
    ours = [override.strip().removeprefix(OVERRIDE_PREFIX) for override in overrides if is_for_site(override)]
    return validate(Site, apply_overrides(tree, ours), f"site {path}" if path else "--set site")


def is_for_site(override: str) -> bool:
    return override.strip().startswith(OVERRIDE_PREFIX)
