"""The nominal memory and FLOP/s of known GPUs."""

import re
from dataclasses import dataclass

# Tensors cannot have all of a card: CUDA and NCCL keep some, and the allocator leaves gaps.
_DRIVER_BYTES = 2 * 10**9
_PACKING = 0.9


def usable_bytes_of(available: float) -> int:
    """Returns how many of a GPU's available bytes tensors can have."""
    return max(0, int((available - _DRIVER_BYTES) * _PACKING))


@dataclass(frozen=True)
class Gpu:
    """A GPU's nominal figures. Rates are without sparsity, and float32 is without TF32, which stays off."""

    name: str
    gigabytes: float
    bfloat16_tflops: float
    float32_tflops: float

    @property
    def usable_bytes(self) -> int:
        return usable_bytes_of(self.gigabytes * 1e9)

    def peak(self, precision: str) -> float:
        """Returns the peak FLOP/s in that precision."""
        return 1e12 * (self.float32_tflops if precision == "float32" else self.bfloat16_tflops)


GPUS = {
    "b200": Gpu("B200", 180, 2250, 75),
    "h200": Gpu("H200", 141, 989, 67),
    "h100": Gpu("H100", 80, 989, 67),
    "a100": Gpu("A100", 80, 312, 19.5),
    "a100-40": Gpu("A100", 40, 312, 19.5),
    "l40s": Gpu("L40S", 48, 362, 91.6),
    "l4": Gpu("L4", 24, 121, 30.3),
    "rtx4090": Gpu("RTX 4090", 24, 165, 82.6),
}


def gpu_by_name(device_name: str) -> Gpu | None:
    """Looks a GPU up by CUDA's name for it. The slower PCIe and NVL H100 and H200 count as unknown."""
    words = set(re.split(r"[ -]", device_name))
    if words & {"H100", "H200"} and words & {"PCIe", "NVL"}:
        return None
    return next((gpu for gpu in GPUS.values() if set(gpu.name.split()) <= words), None)
