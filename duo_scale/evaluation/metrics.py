"""Sample metrics: figures computed from a set of samples."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from duo_scale.config.components import Component, register, setting
from duo_scale.evaluation.counts import entropies
from duo_scale.runtime.extras import require_extra


@dataclass(frozen=True)
class Samples:
    """The samples that a metric measures, as texts and as token ids."""

    texts: list[str]
    tokens: list[list[int]]
    # Only for a metric that `compares`: the judge's last hidden state of each text, and held-out rows.
    features: np.ndarray | None = None
    real: "Samples | None" = None


class Metric(Component):
    """A measure of samples, which `evaluate.metrics` or `--metric` chooses."""

    role = "metric"
    compares: ClassVar[bool] = False
    # With fewer samples than this, or fewer real rows if it compares, its figure means nothing.
    least_samples: ClassVar[int] = 1

    @abstractmethod
    def measure(self, samples: Samples) -> float | Sequence[float]:
        """Returns one figure for the whole set, or one for each sample, which also gives a standard error."""


@register("entropy")
class Entropy(Metric):
    """The entropy of a sample's token counts, in nats."""

    def measure(self, samples: Samples) -> Sequence[float]:
        return list(entropies(samples.tokens))


@register("repetition")
class Repetition(Metric):
    """The share of a sample's n-grams that have come earlier in it."""

    n: int = setting(4, gt=0)

    def measure(self, samples: Samples) -> Sequence[float]:
        return [self._repeated_share(row) for row in samples.tokens]

    def _repeated_share(self, row: list[int]) -> float:
        ngrams = [tuple(row[start : start + self.n]) for start in range(len(row) - self.n + 1)]
        return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0


@register("mauve")
class Mauve(Metric):
    """MAUVE, which says how alike the samples and real text are, from 0 to 1."""

    compares = True
    # It compares histograms of one bucket for every ten samples. With fewer buckets, unlike texts score high.
    least_samples = 200

    def __post_init__(self) -> None:
        require_extra("mauve")

    def measure(self, samples: Samples) -> float:
        import mauve

        assert samples.real is not None
        return mauve.compute_mauve(p_features=samples.real.features, q_features=samples.features).mauve


def mean_and_stderr(metric: Metric, samples: Samples) -> tuple[float, float | None]:
    values = np.array(metric.measure(samples), dtype=float, ndmin=1)
    stderr = float(values.std(ddof=1)) / math.sqrt(values.size) if values.size > 1 else None
    return float(values.mean()), stderr
