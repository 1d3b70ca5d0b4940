"""The gradient moment against its definition and on text that it should condemn, and two counts."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from duo_scale.evaluation.metrics import DistinctNgrams, GradientMoment, PooledEntropy, Samples


def gradient_moment(of_samples, of_real):
    """Takes each text's gradient as a row."""
    real = Samples([""] * len(of_real), [], gradient=of_real.__getitem__)
    return GradientMoment().measure(Samples([""] * len(of_samples), [], None, real, of_samples.__getitem__))


def test_the_gradient_moment_has_no_bias():
    """The mean is exact: it is over every way to draw three samples and three real texts."""
    gradients = torch.tensor([[1.0, -2.0], [0.5, 3.0]]).double()
    of_samples = torch.tensor([0.8, 0.2]).double()
    of_real = torch.tensor([0.3, 0.7]).double()
    mean = 0
    for drawn, real in itertools.product(map(list, itertools.product((0, 1), repeat=3)), repeat=2):
        chance = of_samples[drawn].prod() * of_real[real].prod()
        mean += chance * gradient_moment(gradients[drawn], gradients[real])
    torch.testing.assert_close(mean, ((of_samples - of_real) @ gradients).square().sum())


def test_dull_text_wins_generative_perplexity_and_not_the_gradient_moment():
    """The text is a Markov chain, and the judge is that chain, with its logits as the weights."""
    torch.manual_seed(0)
    K, count, length = 12, 256, 48
    logits = (2 * torch.randn(K, K)).requires_grad_()

    def chain(temperature=1):
        tokens = [torch.randint(K, (count,))]
        for _ in range(length - 1):
            tokens.append(torch.multinomial((logits[tokens[-1]] / temperature).softmax(-1), 1)[:, 0])
        return torch.stack(tokens, 1)

    def judged(texts):
        losses = [F.cross_entropy(logits[text[:-1]], text[1:]) for text in texts]
        gradients = [torch.autograd.grad(loss, logits)[0].flatten() for loss in losses]
        return torch.stack(losses).mean(), torch.stack(gradients)

    real_loss, real_gradients = judged(chain())
    others = chain()
    likeliest = min(others, key=lambda text: F.cross_entropy(logits[text[:-1]], text[1:]).item())
    texts = {
        "real": others,
        "shuffled": others.gather(1, torch.rand(count, length).argsort()),
        "repeated": likeliest.expand(count, length),
        "cold": chain(temperature=0.5),
    }
    losses = {}
    moments = {}
    for name, rows in texts.items():
        losses[name], gradients = judged(rows)
        moments[name] = gradient_moment(gradients, real_gradients)
    assert losses["cold"] < real_loss and losses["repeated"] < real_loss
    assert 30 * abs(moments.pop("real")) < min(moments.values())


def test_pooled_entropy_and_distinct_ngrams_see_samples_that_repeat_each_other():
    varied = Samples([], [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]])
    alike = Samples([], [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4]])
    assert PooledEntropy().measure(varied) == pytest.approx(math.log(10))
    assert PooledEntropy().measure(alike) == pytest.approx(math.log(5))
    assert DistinctNgrams().measure(varied) == 1
    assert DistinctNgrams().measure(alike) == 0.5
    # No n-gram spans two samples.
    assert DistinctNgrams(n=2).measure(Samples([], [[0, 1, 0, 1], [1]])) == pytest.approx(2 / 3)
