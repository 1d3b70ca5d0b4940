"""What `doctor` finds out about this machine and the root."""

import importlib.metadata
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement

from duo_scale.config.recipe import Recipe
from duo_scale.errors import DuoScaleError
from duo_scale.runtime.compiler import missing_tool
from duo_scale.storage.store import Store, open_root
from duo_scale.version import source_version


@dataclass(frozen=True)
class Diagnosis:
    """One line of `doctor`'s output: what was checked, what was found, and how to mend it."""

    check: str
    state: Literal["ok", "note", "problem"]
    text: str
    fix: str = ""

    @classmethod
    def of_error(cls, check: str, error: DuoScaleError) -> "Diagnosis":
        """Returns the problem that an error describes. Our errors name the cause, and then the fix."""
        cause, _, fix = str(error).partition("; ")
        return cls(check, "problem", cause, fix)


def check_packages() -> Iterator[Diagnosis]:
    try:
        listed = [Requirement(line) for line in importlib.metadata.requires("duo-scale") or ()]
    except importlib.metadata.PackageNotFoundError:
        yield Diagnosis(
            "packages", "note", "duo-scale is not installed, so its needs are unknown", "make install"
        )
        return
    # Those with a marker belong to optional extras.
    required = [requirement for requirement in listed if not requirement.marker]
    problems = [problem for problem in map(_unmet, required) if problem]
    yield from problems
    if not problems:
        versions = f"duo-scale {source_version()} on Python {sys.version.split()[0]}"
        yield Diagnosis("packages", "ok", f"{versions}, with all that it needs")


def _unmet(needed: Requirement) -> Diagnosis | None:
    """Returns the problem with a required package, or None if a suitable version is installed."""
    fix = f"pip install '{needed}'"
    try:
        found = importlib.metadata.version(needed.name)
    except importlib.metadata.PackageNotFoundError:
        return Diagnosis("packages", "problem", f"{needed.name} is not installed", fix)
    if needed.specifier.contains(found, prereleases=True):
        return None
    return Diagnosis("packages", "problem", f"{needed.name} is {found}, and must be {needed.specifier}", fix)


def check_store(url: str | None) -> Iterator[Diagnosis]:
    try:
        root = open_root(url)
        root.check(writable=True)
    except DuoScaleError as error:
        yield Diagnosis.of_error("store", error)
        return
    free = f", with {shutil.disk_usage(root.local_path).free / 1e9:,.0f} GB free" if root.local_path else ""
    yield Diagnosis("store", "ok", f"{root.url} can be read and written{free}")
    if root.local_path is None:
        yield from _check_bucket(root)


def _check_bucket(root: Store) -> Iterator[Diagnosis]:
    from duo_scale.storage.bucket import BucketStore

    assert isinstance(root, BucketStore)
    if root.has_expiring_keys():
        text = "its keys are temporary, and a run stops when they expire"
        yield Diagnosis("store", "note", text, root.RENEWAL_ADVICE)
    if root.keeps_deleted_objects():
        text = (
            "the bucket is versioned, so pruned checkpoints stay and are billed: 2.7 TB for the paper's run"
        )
        yield Diagnosis("store", "note", text, "add a lifecycle rule that expires noncurrent versions")


def check_tracker(recipe: Recipe) -> Iterator[Diagnosis]:
    from duo_scale.training.weights_and_biases import require_tracker

    try:
        require_tracker(recipe)
    except DuoScaleError as error:
        yield Diagnosis.of_error("tracker", error)


def check_gpus() -> Iterator[Diagnosis]:
    """Checks that torch can use this machine's GPUs, and can compile for the device that it will use."""
    import torch

    from duo_scale.runtime.hardware import driver_version, require_recent_driver

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count:
        card = torch.cuda.get_device_properties(0)
        yield Diagnosis("GPUs", "ok", f"{count} × {card.name}, {card.total_memory / 2**30:.0f} GiB each")
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            yield Diagnosis("GPUs", "note", "they lack bfloat16, so training is slow", "use Ampere or later")
    elif driver_version() is None:
        yield Diagnosis(
            "GPUs", "note", "this machine has none", "use --on ray or --on slurm, or --scale tiny"
        )
    elif torch.version.cuda is None:
        text = f"this machine has GPUs, and torch {torch.__version__} was built without CUDA"
        yield Diagnosis("GPUs", "problem", text, "install a CUDA build of torch")
    else:
        try:
            require_recent_driver()
        except DuoScaleError as error:
            yield Diagnosis.of_error("GPUs", error)
        else:
            text = f"this machine has GPUs, and torch (CUDA {torch.version.cuda}) cannot use them"
            yield Diagnosis("GPUs", "problem", text, "check CUDA_VISIBLE_DEVICES, and nvidia-smi")
    yield _check_compiler("cuda" if count else "cpu")


def _check_compiler(device_type: str) -> Diagnosis:
    if missing := missing_tool(device_type):
        cause, _, fix = missing.partition(" (")
        return Diagnosis("compiler", "note", f"{cause}, so training here is slower", fix.rstrip(")"))
    return Diagnosis("compiler", "ok", "torch.compile has its tools")
