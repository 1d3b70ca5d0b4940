"""Sample metrics: figures computed from a set of samples."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from duo_scale.config.components import Component, register, setting
from duo_scale.evaluation.counts import entropies
from duo_scale.extras import require_extra


@dataclass(frozen=True)
class Samples:
    """The samples that a metric measures, as texts and as token ids."""

    texts: list[str]
    tokens: list[list[int]]
    # Only for a metric that `compares`: the judge's last hidden state of each text, and held-out rows.
    features: np.ndarray | None = None
    real: "Samples | None" = None
    # Also only for such a metric: from a sample's number to the gradient of the judge's mean loss on it.
    gradient: Callable[[int], Tensor] | None = None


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


@register("pooled-entropy")
class PooledEntropy(Metric):
    """The entropy of all the samples' tokens together, which falls if every sample uses the same words."""

    def measure(self, samples: Samples) -> float:
        return float(entropies([[token for row in samples.tokens for token in row]])[0])


def _ngrams(row: list[int], n: int) -> list[tuple[int, ...]]:
    return [tuple(row[start : start + n]) for start in range(len(row) - n + 1)]


@register("distinct-ngrams")
class DistinctNgrams(Metric):
    """The share of all the samples' n-grams that are distinct, which falls if samples repeat each other."""

    n: int = setting(4, gt=0)

    def measure(self, samples: Samples) -> float:
        ngrams = [ngram for row in samples.tokens for ngram in _ngrams(row, self.n)]
        return len(set(ngrams)) / len(ngrams) if ngrams else 1


@register("repetition")
class Repetition(Metric):
    """The share of a sample's n-grams that have come earlier in it."""

    n: int = setting(4, gt=0)

    def measure(self, samples: Samples) -> Sequence[float]:
        return [self._repeated_share(row) for row in samples.tokens]

    def _repeated_share(self, row: list[int]) -> float:
        ngrams = _ngrams(row, self.n)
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


@register("gradient-moment")
class GradientMoment(Metric):
    """‖E_samples ∇ log p − E_real ∇ log p‖², by the weights of the judge p (Hoogeboom et al., 2026).

    It is 0 when the judge could learn nothing from telling the samples from real text. Dull text has a low
    loss, and yet a gradient that real text lacks.
    """

    compares = True
    # With fewer, the estimate's noise is as large as the gap between a good model and a poor one.
    least_samples = 64

    def measure(self, samples: Samples) -> float:
        """Averages the inner products of all pairs of differences. It has no bias, and so may be negative."""
        real = samples.real
        assert real and real.gradient and samples.gradient
        count = min(len(samples.texts), len(real.texts))
        earlier = samples.gradient(0) - real.gradient(0)
        products = 0.0
        for number in range(1, count):
            difference = samples.gradient(number) - real.gradient(number)
            products += float((difference * earlier).sum(dtype=torch.float64))
            earlier += difference
        return products / math.comb(count, 2)


def mean_and_stderr(metric: Metric, samples: Samples) -> tuple[float, float | None]:
    values = np.array(metric.measure(samples), dtype=float, ndmin=1)
    stderr = float(values.std(ddof=1)) / math.sqrt(values.size) if values.size > 1 else None
    return float(values.mean()), stderr
