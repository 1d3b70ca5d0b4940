"""The pace that `make gpu-check` measured, in place of the plan's assumptions."""

import math
from dataclasses import dataclass
from typing import Self

from duo_scale.errors import DamagedError, UserError
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.storage.store import open_store
from duo_scale.tools.gpu_check.record import GpuCheck, Machine, Speed, Timing
from duo_scale.tools.plan import cluster
from duo_scale.tools.plan.throughput import MeasuredSpeed, compared_with_model


@dataclass(frozen=True)
class Pace:
    """The machine and the timed steps in the file of a check."""

    url: str
    machine: Machine
    speed: Speed
    # These include the parts that timed out.
    failed_parts: list[str]

    @classmethod
    def read(cls, url: str) -> Self:
        try:
            check = GpuCheck.decode(open_store(url).read(""), url)
        except (FileNotFoundError, DamagedError):
            raise UserError(
                f"--pace needs the unedited file that `make gpu-check` leaves; {url} is not"
            ) from None
        if check.machine is None or check.speed is None:
            raise UserError(f"{url} holds no timed step; run `make gpu-check` again")
        if check.machine.device == "cpu":
            raise UserError(f"{url} was measured on a CPU, and says nothing of a GPU's pace")
        failed_parts = [part.name for part in check.parts if part.outcome in ("failed", "timed out")]
        return cls(url, check.machine, check.speed, failed_parts)

    @property
    def gpu(self) -> Gpu:
        assert self.machine.gigabytes is not None
        return cluster.measured_gpu(self.machine.device, self.machine.gigabytes, self.machine.peak_tflops)

    def nearest(self, work: Workload, distilling: bool, gpu: Gpu) -> MeasuredSpeed:
        """Returns the timed step whose tokens a GPU are nearest to this work's, as small ones are slower."""
        tokens = math.ceil(work.batch(distilling) / work.layout.workers) * work.length
        length = self.speed.recipe.data.length
        timing = min(self.speed.timings, key=lambda timed: abs(math.log(timed.rows * length / tokens)))
        return self._measured(timing, gpu)

    def _measured(self, timing: Timing, gpu: Gpu) -> MeasuredSpeed:
        workers = self.speed.workers
        work = Workload(self.speed.recipe, self.speed.vocabulary, Layout(workers, workers))
        work = work.with_batch(timing.rows * workers, self.machine.precision, timing.micro_batch)
        source = f"{self.url} ({timing.rows} rows a GPU)"
        return compared_with_model(source, self.machine.device, timing.tokens_per_second, work, 1, False, gpu)

    def warnings(self, work: Workload) -> list[str]:
        """Says what this pace does not cover of the work."""
        warnings = []
        if self.failed_parts:
            warnings.append(
                f"These parts of the check in {self.url} did not pass: {', '.join(self.failed_parts)}."
            )
        if self.speed.workers == 1 and work.layout.workers > 1:
            warnings.append("The pace is of one GPU, so the time for communication is still an assumption.")
        if work.recipe.model != self.speed.recipe.model:
            warnings.append(
                "The pace is of the paper's network, and this one may reach another share of the peak."
            )
        return warnings
