"""Which of a GPU's errors are worth a restart, for whole messages in the form that torch gives them.

The forms follow c10/cuda/CUDAException.cpp, CUDAMiscFunctions.cpp and c10d's NCCLUtils.cpp.
"""

import pytest
import torch
from torch.distributed import DistBackendError

from duo_scale.backends.messages import explain
from duo_scale.errors import DuoScaleError, WorkerLostError

HELP = (
    "\nSearch for `{name}' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for "
    "more information."
)
ASYNCHRONOUS = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
    "might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
LOG_FILE = "\nFor more detailed error information, run with CUDA_LOG_FILE=stderr"
# The heading is torch's. The entry stands for any earlier, harmless failure that the driver has noted.
DRIVER_LOG = (
    "\nThe CUDA driver logged these messages, which may provide useful details:\n"
    "Returning 801 (CUDA_ERROR_NOT_SUPPORTED) from cuMemCreate"
)
ASSERTIONS = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
ASSERTIONS_OMITTED = (
    "\nDevice-side assertions were explicitly omitted for this error check; the error probably arose while "
    "initializing the DSA handlers."
)
ENDINGS = {
    "torch 2.11 and 2.12": ASYNCHRONOUS + ASSERTIONS,
    "with launches that block": ASSERTIONS,
    "while starting": ASYNCHRONOUS + ASSERTIONS_OMITTED,
    "later, from a kernel": ASYNCHRONOUS + "\n",
    "later, from a call": LOG_FILE + "\n",
    "later, with the driver's log": LOG_FILE + DRIVER_LOG + "\n",
}
CUDA_ERRORS = [
    ("cudaErrorECCUncorrectable", "uncorrectable ECC error encountered", True),
    ("cudaErrorNvlinkUncorrectable", "uncorrectable NVLink error detected during the execution", True),
    ("cudaErrorLaunchFailure", "unspecified launch failure", True),
    ("cudaErrorDevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable", True),
    ("cudaErrorUnknown", "unknown error", True),
    ("cudaErrorAssert", "device-side assert triggered", False),
    ("cudaErrorMemoryAllocation", "out of memory", False),
    ("cudaErrorNoKernelImageForDevice", "no kernel image is available for execution on the device", False),
    ("cudaErrorInvalidConfiguration", "invalid configuration argument", False),
]
UNHANDLED = (
    "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "ncclUnhandledCudaError: Call to CUDA function failed.",
)
REMOTE = (
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
)
INVALID_USAGE = (
    "invalid usage (run with NCCL_DEBUG=WARN for details)",
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
)


def assert_explained(error, cause, is_curable):
    explained = explain(error, "worker 0")
    assert type(explained) is (WorkerLostError if is_curable else DuoScaleError)
    assert cause in str(explained)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("name", "cause", "is_curable"), CUDA_ERRORS)
def test_a_cuda_error_is_judged_by_its_cause_and_not_by_the_hints(name, cause, is_curable, ending):
    text = f"CUDA error: {cause}{HELP.format(name=name)}{ENDINGS[ending]}"
    assert_explained(torch.AcceleratorError(text), cause, is_curable)
    watchdog = (
        "[PG ID 0 PG GUID 0(default_pg) Rank 3] Process group watchdog thread terminated with exception"
    )
    assert_explained(DistBackendError(f"{watchdog}: {text}"), cause, is_curable)


@pytest.mark.parametrize(
    ("result", "cause", "is_curable"),
    [
        (UNHANDLED, "Cuda failure 214 'uncorrectable ECC error encountered'", True),
        (REMOTE, "socketProgress: Connection closed by remote peer node2<41234>", True),
        (UNHANDLED, "Cuda failure 710 'device-side assert triggered'", False),
        (UNHANDLED, "Cuda failure 2 'out of memory'", False),
        (INVALID_USAGE, "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1b000", False),
    ],
)
def test_an_error_of_nccl_is_judged_by_its_last_error(result, cause, is_curable):
    summary, detail = result
    place = "/pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:92"
    text = f"NCCL error in: {place}, {summary}, NCCL version 2.29.7\n{detail}\nLast error:\n{cause}"
    assert_explained(DistBackendError(text), cause, is_curable)


@pytest.mark.parametrize(
    ("text", "is_curable"),
    [
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb)`", True),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasSgemm( handle, opa, opb)`", False),
        ("Triton Error [CUDA]: uncorrectable ECC error encountered", True),
        ("Triton Error [CUDA]: device-side assert triggered", False),
    ],
)
def test_the_libraries_errors_are_judged_alike(text, is_curable):
    assert_explained(RuntimeError(text), text, is_curable)
