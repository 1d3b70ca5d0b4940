"""Checking NVIDIA's driver, and choosing the device, the precision and what to compile."""

import logging
import socket
import subprocess
from dataclasses import dataclass

import torch

from duo_scale.errors import NoGpuError, UserError

log = logging.getLogger(__name__)

# The oldest driver that runs each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}


def driver_version() -> str | None:
    """Returns the version of NVIDIA's driver, or None if no driver sees a GPU."""
    command = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.split()[0] if answer[:1].isdecimal() else None


def require_recent_driver() -> None:
    """Raises UserError if the driver is too old for torch, since no restart would cure that."""
    if torch.version.cuda is None or torch.cuda.is_available() or (version := driver_version()) is None:
        return
    found = int(version.partition(".")[0])
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if found < needed:
        release = torch.__version__.partition("+")[0]
        older_build = f"install torch {release}+cu126, PyTorch's build for CUDA 12.6, or "
        build = older_build if found >= _OLDEST_DRIVER[12] else ""
        raise UserError(
            f"{socket.gethostname()} has NVIDIA driver {version}, and torch {release} for CUDA "
            f"{torch.version.cuda} needs {needed} or later; {build}have the driver updated"
        )


def choose_device(requested: str) -> str:
    """Returns `cpu` or `cuda`. `auto` is a GPU if torch sees one."""
    if requested not in ("auto", "cpu", "cuda"):
        raise UserError(f"unknown device {requested!r}: choose auto, cpu or cuda")
    if requested == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if requested == "cuda":
        require_recent_driver()
        raise NoGpuError("device cuda was asked for, but torch sees no GPU; set the device to auto or cpu")
    try:
        require_recent_driver()
    except UserError as error:
        log.warning("Using the CPU, as %s.", error)
    return "cpu"


def fastest_precision(device: torch.device) -> str:
    """Returns bfloat16 if the hardware multiplies in it, and else float32, which is faster than emulation."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_native else "float32"


@dataclass(frozen=True)
class Numerics:
    """The dtype of the matmuls, and which parts of the network are compiled."""

    dtype: torch.dtype = torch.float32
    compile_head: bool = False
    compile_blocks: bool = False
    # A narrower network's blocks stay uncompiled.
    least_compiled_width: int = 0

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @classmethod
    def choose(cls, device: torch.device, precision: str, compile: str) -> "Numerics":
        """Resolves the settings `precision` and `compile` for this device.

        For evaluating and sampling, `auto` is float32 on a CPU, so that figures agree between machines.
        """
        on_gpu = device.type == "cuda"
        if precision == "auto":
            precision = fastest_precision(device) if on_gpu else "float32"
        dtype = getattr(torch, precision)
        if compile == "auto" and not on_gpu:
            # Blocks take half a minute to compile. That pays only where matmuls leave much else to speed up.
            return cls(
                dtype, compile_head=True, compile_blocks=precision == "bfloat16", least_compiled_width=256
            )
        return cls(dtype, compile_head=compile != "none", compile_blocks=compile in ("auto", "all"))
