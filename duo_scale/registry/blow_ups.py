"""The check for a blow-up: a network whose validation is clearly worse than guessing."""

import math

from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import VALIDATION_METRIC, VALIDATION_PADDING, Run

# A few rows give a noisy bound, and a network that has learnt nothing yet stands right at the limit.
_STANDARD_ERRORS = 2
MARGIN_NATS = 0.25


def guessing_nll(row: dict[str, float], record: RunRecord) -> float:
    """Returns what guessing uniformly would score in the row's validation."""
    return math.log(record.tokenizer.size) * row.get(VALIDATION_PADDING, 1)


def blow_up_in(row: dict[str, float], record: RunRecord) -> str | None:
    """Returns a warning if the row's validation is clearly worse than guessing uniformly."""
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
    """Returns a warning if the run's last validation up to that step is clearly worse than guessing."""
    rows = [row for row in run.history if VALIDATION_METRIC in row and row["step"] <= step]
    return blow_up_in(rows[-1], run.record) if rows else None
