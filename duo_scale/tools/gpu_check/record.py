"""The file that `make gpu-check` leaves, and that `plan --pace` reads."""

from typing import ClassVar, Literal

from duo_scale.config.recipe import Recipe
from duo_scale.storage.records import Part, Record

CheckOutcome = Literal["passed", "failed", "timed out", "not tried"]


class Machine(Part):
    """The devices that were checked."""

    # This is CUDA's name for the first GPU, or "cpu".
    device: str
    workers: int
    # The memory of one GPU. It is None for a CPU.
    gigabytes: float | None
    # The nominal rate of a known GPU, and the best measured rate of any other device.
    peak_tflops: float
    precision: str
    torch: str
    cuda: str | None
    driver: str | None


class CheckResult(Part):
    """How one part of the acceptance test ended."""

    name: str
    outcome: CheckOutcome
    seconds: float
    detail: str
    fallbacks: list[str]
    # The last lines that the part printed. They are kept only if it failed or timed out.
    log: list[str]


class Kernel(Part):
    """A GPU kernel, or on a CPU an operator, with its calls and its time in one step."""

    name: str
    calls: int
    seconds: float


class Timing(Part):
    """A training step with `rows` rows on each worker."""

    rows: int
    micro_batch: int
    seconds: float
    # The time that Python takes to queue a step on an idle device.
    host_seconds: float
    # The sum of the kernels' times. Communication that overlaps computing is counted in full.
    device_seconds: float
    tokens_per_second: float
    flop_utilisation: float
    peak_bytes: int
    estimated_bytes: int
    kernels: list[Kernel]


class Speed(Part):
    """The timed steps, with all that `plan` needs to work out what it would have predicted for them."""

    recipe: Recipe
    vocabulary: int
    workers: int
    timings: list[Timing]


class GpuCheck(Record):
    """The findings of one acceptance test."""

    FORMAT: ClassVar[str] = "duo-scale/gpu-check"

    created: str
    code_version: str
    passed: bool
    seconds: float
    machine: Machine | None
    parts: list[CheckResult]
    speed: Speed | None
