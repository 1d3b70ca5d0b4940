"""What a student's validation says of its samples, and how that ranks its checkpoints.

A student that writes well in few steps may have any bound, so it is judged by its samples. Its first teacher
scores them, and the teacher's own samples are the yardstick.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

# Samples are dull below this share of the usual entropy.
_DULL = 0.97
# Their entropy has collapsed below this share of it, if it has also lost this many nats.
_COLLAPSED = 2 / 3
_COLLAPSED_NATS = 0.5
# A healthy round may cost a third of a nat a token, which is 40% in perplexity.
_FAR_WORSE_NATS = 1.0
# Two standard errors of a difference of two estimates.
_STANDARD_ERRORS = 2 * math.sqrt(2)
# Samples are recovering if the figure that is at fault has improved by this share.
_RECOVERY = 0.01


@dataclass(frozen=True)
class SampleFigures:
    """Its fields are keys of a student's validated rows, in nats a token. Padding is not counted.

    An `nll` is the first teacher's bound. An entropy is that of all the samples' tokens together, which falls
    both if a sample repeats itself and if the samples repeat each other.
    """

    sample_nll: float
    sample_stderr: float
    sample_entropy: float
    teacher_sample_nll: float
    teacher_sample_entropy: float
    held_out_entropy: float

    @classmethod
    def find(cls, row: Mapping[str, float]) -> Self | None:
        """Returns a row's figures, or None if its validation drew no samples."""
        if not all(key in row for key in SAMPLE_KEYS):
            return None
        return cls(*(row[key] for key in SAMPLE_KEYS))

    def as_row(self) -> dict[str, float]:
        return asdict(self)

    @property
    def usual_entropy(self) -> float:
        """A weak teacher's samples are noise, and a student may well come down from that to real text."""
        return min(self.teacher_sample_entropy, self.held_out_entropy)

    @property
    def is_dull(self) -> bool:
        return self.sample_entropy < _DULL * self.usual_entropy

    @property
    def has_collapsed(self) -> bool:
        usual = self.usual_entropy
        return self.sample_entropy < min(_COLLAPSED * usual, usual - _COLLAPSED_NATS)

    @property
    def is_far_worse(self) -> bool:
        limit = self.teacher_sample_nll + _FAR_WORSE_NATS
        # The error grows with the loss, so a blow-up would hide in its own. Take that at the limit.
        stderr = self.sample_stderr * limit / max(self.sample_nll, limit)
        return self.sample_nll - _STANDARD_ERRORS * stderr > limit

    @property
    def has_blown_up(self) -> bool:
        return self.has_collapsed or self.is_far_worse

    def is_recovering_from(self, earlier: Self) -> bool:
        """Says whether samples that have blown up are clearly better than they were."""
        if self.has_collapsed:
            return self.sample_entropy > (1 + _RECOVERY) * earlier.sample_entropy
        return self.sample_nll < (1 - _RECOVERY) * earlier.sample_nll


SAMPLE_KEYS = [field.name for field in fields(SampleFigures)]
