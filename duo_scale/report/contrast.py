"""The difference between two models across seeds, and the tables that are made of such differences."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from duo_scale.report.cells import Measure, pool, seeds_of
from duo_scale.report.comparisons import Variant
from duo_scale.report.content import Member

INTERVALS = (
    "Brackets hold a 95% interval, and bold marks one that leaves out 0. It is Student's, on runs paired "
    "by seed, which gives them the same batches. With fewer than two seeds in common it covers the scoring "
    "error, and not what another seed would change. Nothing corrects for the number of intervals."
)
# Student's t for a two-sided 5%, by degrees of freedom. More of them take the last value, which errs wide.
_CRITICAL_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_CRITICAL_Z = 1.96


class Reading(NamedTuple):
    value: float
    stderr: float | None = None


BySeed = dict[tuple[int, int], Reading]


class Answer(NamedTuple):
    text: str
    is_clear: bool = False


@dataclass(frozen=True)
class Finding:
    question: str
    header: list[str]
    rows: list[list[Answer]]
    note: str


@dataclass(frozen=True)
class Contrast:
    gap: float
    # Half the width of the interval.
    margin: float | None
    seeds: int

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.gap) > self.margin


def finished(variant: Variant) -> dict[tuple[int, int], Member]:
    found = {seeds_of(family, each): each for family, each in variant.runs if each["state"] == "finished"}
    return dict(sorted(found.items()))


def by_seed(variant: Variant, read: Callable[[Member], Reading | None]) -> BySeed:
    return {seed: reading for seed, member in finished(variant).items() if (reading := read(member))}


def paired_margin(gaps: Sequence[float]) -> float | None:
    if len(gaps) < 2:
        return None
    critical = _CRITICAL_T[min(len(gaps) - 1, len(_CRITICAL_T)) - 1]
    return critical * statistics.stdev(gaps) / math.sqrt(len(gaps))


def contrast(first: BySeed, second: BySeed) -> Contrast | None:
    """`first` minus `second`."""
    gaps = [reading.value - second[seed].value for seed, reading in first.items() if seed in second]
    if len(gaps) > 1:
        return Contrast(statistics.fmean(gaps), paired_margin(gaps), len(gaps))
    ours, theirs = (pool([Measure(*each, [], []) for each in side.values()]) for side in (first, second))
    if ours is None or theirs is None:
        return None
    margin = _CRITICAL_Z * math.hypot(ours.stderr, theirs.stderr) if ours.stderr and theirs.stderr else None
    return Contrast(ours.nats - theirs.nats, margin, 1)


def as_difference(found: Contrast | None) -> Answer:
    return _answer(found, lambda gap: f"{gap:+.3f}", "")


def as_change(found: Contrast | None) -> Answer:
    """For a difference of logarithms."""
    return _answer(found, lambda gap: f"{100 * math.expm1(min(gap, 20)):+,.1f}", "%")


def _answer(found: Contrast | None, spell: Callable[[float], str], unit: str) -> Answer:
    if found is None:
        return Answer("–")
    text = spell(found.gap) + unit
    if found.margin is not None:
        text += f" ({spell(found.gap - found.margin)} to {spell(found.gap + found.margin)})"
    return Answer(text.replace("-", "−"), found.is_clear)
