"""The parts that describe the machine, and that run the tests which compare a GPU with the CPU."""

import re
import subprocess
import sys

import torch

from duo_scale.runtime.fallbacks import report_fallback
from duo_scale.runtime.hardware import driver_version, fastest_precision, require_recent_driver
from duo_scale.runtime.rates import peak_rate
from duo_scale.tools.gpu_check.experiment import visible_workers
from duo_scale.tools.gpu_check.parts import CheckFailedError, Job, NotTriedError
from duo_scale.tools.gpu_check.record import Machine
from duo_scale.version import PACKAGE

_TESTS = PACKAGE.parent / "tests" / "bare"
_KERNEL_TESTS = _TESTS / "test_kernels.py"


def describe(job: Job) -> str:
    """Records the devices, and fails if the machine has a GPU that torch cannot use."""
    spec = visible_workers()
    device = torch.device(spec.device)
    on_gpu = spec.device == "cuda"
    precision = fastest_precision(device)
    machine = Machine(
        device=torch.cuda.get_device_name(device) if on_gpu else "cpu",
        workers=spec.workers,
        gigabytes=torch.cuda.get_device_properties(device).total_memory / 1e9 if on_gpu else None,
        peak_tflops=peak_rate(device, getattr(torch, precision)) / 1e12,
        precision=precision,
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        driver=driver_version(),
    )
    job.send(machine)
    if machine.driver and not on_gpu:
        require_recent_driver()
        raise CheckFailedError(
            f"nvidia-smi sees a GPU, and torch {machine.torch} does not. Install a CUDA build of torch, "
            "and check CUDA_VISIBLE_DEVICES."
        )
    if not on_gpu:
        return f"There is no GPU, so {spec.workers} workers ran a small network on the CPU."
    if precision != "bfloat16":
        report_fallback("without bfloat16", "this GPU lacks it")
    return f"Driver {machine.driver}, CUDA {machine.cuda}."


def check_kernels(job: Job) -> str:
    """Holds the Triton kernels to their plain forms. Without a GPU, Triton's interpreter runs them."""
    return _pytest(job, str(_KERNEL_TESTS))


def check_steps(job: Job) -> str:
    """Runs all the other tests, which hold every objective and sampler to its result on the CPU."""
    marker = "gpu" if torch.cuda.is_available() else "not gpu"
    return _pytest(job, str(_TESTS), "--ignore", str(_KERNEL_TESTS), "-m", marker)


def _pytest(job: Job, *selection: str) -> str:
    if not _TESTS.is_dir():
        raise CheckFailedError("The tests are not installed with the package; run this in a checkout.")
    # The conftest.py above this folder needs Ray and botocore.
    isolated = "--confcutdir", str(_TESTS), "-p", "no:cacheprovider", "--basetemp", str(job.folder)
    command = sys.executable, "-m", "pytest", *isolated, "-v", "--tb=short", "--color=no", *selection
    status = subprocess.run(command, cwd=PACKAGE.parent).returncode
    lines = job.log.read_text("utf-8", "replace").strip().splitlines() or ["pytest printed nothing"]
    summary = re.sub(r" in [0-9.]+s.*|, [0-9]+ (deselected|warnings?)", "", lines[-1].strip("= "))
    if status:
        raise CheckFailedError(f"Tests: {summary}.")
    if "passed" not in summary:
        raise NotTriedError(f"Tests: {summary}, as Triton is not installed.")
    return f"Tests: {summary}."
