"""The check for a blow-up: a bound that is worse than guessing, or a student's ruined samples."""

import math

from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import VALIDATION_METRIC, VALIDATION_PADDING, Run
from duo_scale.registry.student_samples import SampleFigures

# A few rows give a noisy bound, and a network that has learnt nothing yet stands right at the limit.
_STANDARD_ERRORS = 2
MARGIN_NATS = 0.25


def guessing_nll(row: dict[str, float], record: RunRecord) -> float:
    """Returns what guessing uniformly would score in the row's validation."""
    return math.log(record.tokenizer.size) * row.get(VALIDATION_PADDING, 1)


def blow_up_in(row: dict[str, float], record: RunRecord) -> str | None:
    """Returns a warning if the row's validation shows a blow-up. A student's bound never does."""
    return _ruined_samples(row, record) if record.round else _worse_than_guessing(row, record)


def _ruined_samples(row: dict[str, float], record: RunRecord) -> str | None:
    samples = SampleFigures.find(row)
    if samples is None or not samples.has_blown_up:
        return None
    if samples.has_collapsed:
        return (
            f"{record.name} has collapsed at step {row['step']:.0f}: its samples have an entropy of "
            f"{samples.sample_entropy:.3g} nats, and its teacher's {samples.teacher_sample_entropy:.3g}"
        )
    return (
        f"{record.name} writes far worse than its teacher at step {row['step']:.0f}: the teacher scores its "
        f"samples at {samples.sample_nll:.3g} nats a token, and its own at {samples.teacher_sample_nll:.3g}"
    )


def _worse_than_guessing(row: dict[str, float], record: RunRecord) -> str | None:
    nll = row.get(VALIDATION_METRIC, 0)
    guessing = guessing_nll(row, record)
    # The error grows with the loss, so a blow-up would hide in its own. Take that of a network that guesses.
    stderr = row.get("validation_stderr", 0) * guessing / max(nll, guessing)
    if nll - _STANDARD_ERRORS * stderr <= guessing + MARGIN_NATS:
        return None
    return (
        f"{record.name} is worse than guessing at step {row['step']:.0f}: its validation gives {nll:.3g} "
        f"nats a token, and uniform guessing {guessing:.3g}"
    )


def blow_up(run: Run, step: int) -> str | None:
    """Returns a warning if the run's last validation up to that step shows a blow-up."""
    rows = [row for row in run.history if VALIDATION_METRIC in row and row["step"] <= step]
    return blow_up_in(rows[-1], run.record) if rows else None
