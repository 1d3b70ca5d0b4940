"""The acceptance test's findings, as a short page of text."""

from duo_scale.runtime.display import printable, table
from duo_scale.runtime.gpus import GPUS, gpu_by_name
from duo_scale.tools.gpu_check.record import GpuCheck, Machine, Timing

# The share of an H100's peak rate that a step with this many rows should reach.
_H100_AIMS = {8: 0.35, 64: 0.45}
_LONGEST_KERNEL_NAME = 70


def summarise(check: GpuCheck, file: str) -> str:
    parts = [(part.name, part.outcome, f"{part.seconds:.0f} s", part.detail) for part in check.parts]
    sections = [_heading(check.machine), table(("Part", "Result", "Time", ""), parts)]
    if fallbacks := [f"{part.name}: {notice}" for part in check.parts for notice in part.fallbacks]:
        sections.append("\n".join(["Fall-backs, each of which is a failure:", *fallbacks]))
    if check.speed:
        sections.append(_timings(check.speed.timings, check.machine))
        sections.append(_kernels(check.speed.timings[-1]))
    sections.append(_verdict(check, file))
    return printable("\n\n".join(sections))


def _heading(machine: Machine | None) -> str:
    if machine is None:
        return "The devices could not be read."
    devices = "NO GPU: the CPU form" if machine.device == "cpu" else f"{machine.workers} × {machine.device}"
    return f"{devices}, in {machine.precision}, with torch {machine.torch}"


def _timings(timings: list[Timing], machine: Machine | None) -> str:
    aims = _H100_AIMS if machine and gpu_by_name(machine.device) == GPUS["h100"] else {}
    on_cpu = machine is not None and machine.device == "cpu"
    peak = "Process's peak" if on_cpu else "Peak memory"
    header = "Rows a worker", "Step", "Host", "Device", "Tokens/s", "MFU", peak, "Plan's estimate"
    return table(header, (_timing_row(timing, aims.get(timing.rows)) for timing in timings))


def _timing_row(timing: Timing, aim: float | None) -> list[str]:
    rows = str(timing.rows)
    if timing.micro_batch < timing.rows:
        rows += f", {timing.micro_batch} at once"
    utilisation = f"{timing.flop_utilisation:.1%}"
    if aim:
        utilisation += f" (aim {aim:.0%})"
    times = timing.seconds, timing.host_seconds, timing.device_seconds
    return [
        rows,
        *map(_milliseconds, times),
        f"{timing.tokens_per_second:,.0f}",
        utilisation,
        *(f"{size / 1e9:.2f} GB" for size in (timing.peak_bytes, timing.estimated_bytes)),
    ]


def _kernels(timing: Timing) -> str:
    rows = (
        (kernel.name[:_LONGEST_KERNEL_NAME], kernel.calls, _milliseconds(kernel.seconds))
        for kernel in timing.kernels
    )
    return table((f"Costliest kernels at {timing.rows} rows", "Calls", "Time"), rows)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


def _verdict(check: GpuCheck, file: str) -> str:
    if check.passed:
        text = f"Passed in {check.seconds:.0f} s. The figures are in {file}."
    else:
        text = f"FAILED in {check.seconds:.0f} s. The end of each failed part's log is in {file}."
    if check.speed and check.machine and check.machine.device != "cpu":
        text += f"\nTo price the full run at this pace: duo-scale plan owt --pace {file}"
    return text
