import json
import math
from pathlib import Path

import torch
from scipy import stats

from duo_scale.diffusion.noise import Noise
from duo_scale.methods.base import Batch
from duo_scale.models.dit import DiT, DiTShape
from duo_scale.models.head import Logits, pad_vocabulary

REFERENCE = Path(__file__).parent / "reference"
GPT2 = 50258
# Every draw is seeded, so a test that passes once always does. A right answer fails one seed in 10,000.
SIGNIFICANCE = 1e-4


def reference(name):
    return [json.loads(line) for line in (REFERENCE / name).read_text().splitlines()]


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def noise_for(rows, seed=0):
    return Noise.for_rows(torch.arange(rows), seed)


def batch_of(tokens, step=0, seed=0):
    rows = len(tokens)
    noise = noise_for(rows, seed)
    weights = torch.full((rows,), 1 / rows, dtype=torch.float64)
    return Batch(tokens, noise.stratified(torch.arange(rows), rows), noise, weights, step)


def zipf(vocabulary):
    weights = 1 / torch.arange(1, vocabulary + 1, dtype=torch.float64)
    return weights / weights.sum()


class IgnoresItsInput:
    """A network that always outputs π, which makes the reverse process exact."""

    def __init__(self, pi):
        self.vocabulary = len(pi)
        self._layer = pad_vocabulary(pi.new_zeros(len(pi), 1), pi.log())
        self.inputs = []

    def __call__(self, tokens, alpha):
        self.inputs.append((tokens, alpha))
        shape = getattr(tokens, "tokens", tokens).shape
        return Logits(self._layer[0].new_zeros(*shape, 1), *self._layer, self.vocabulary)


def random_network(vocabulary, seed=0, dropout=0.0):
    """The paper's start outputs a constant, and would hide most mistakes."""
    torch.manual_seed(seed)
    network = DiT(DiTShape(width=16, blocks=2, heads=2, time_width=8, dropout=dropout), vocabulary)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network


def assert_rate(hits, expected):
    assert stats.binomtest(int(hits.sum()), hits.numel(), min(1.0, float(expected))).pvalue > SIGNIFICANCE


def assert_drawn_from(draws, probabilities):
    """A χ² test, with neighbouring ids pooled until every bin expects enough draws."""
    counts = torch.bincount(draws.flatten(), minlength=len(probabilities)).double()
    assert len(counts) == len(probabilities)
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * draws.numel()
    bins, filled, current = [], 0.0, 0
    for value in expected.tolist():
        if filled >= 20:
            current, filled = current + 1, 0.0
        bins.append(current)
        filled += value
    bins = torch.tensor(bins).clamp(max=max(0, current - (filled < 20)))
    seen, wanted = (torch.bincount(bins, weights=each) for each in (counts, expected))
    if len(seen) > 1:
        assert stats.chisquare(seen, wanted).pvalue > SIGNIFICANCE
    else:
        likeliest = probabilities.argmax()
        assert_rate(draws == likeliest, probabilities[likeliest])


def assert_same_distribution(first, second):
    assert stats.ks_2samp(first.flatten(), second.flatten(), method="asymp").pvalue > SIGNIFICANCE


def assert_mean(values, expected):
    assert abs(values.mean() - expected) < 4 * values.std() / math.sqrt(values.numel())
