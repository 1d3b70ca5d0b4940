import math

import pytest
import torch

from duo_scale.diffusion import latents
from duo_scale.diffusion.duality import discrete_level, gamma_for, sigma, signal
from duo_scale.diffusion.latents import DenseLatents, SparseLatents, Trajectory, draw_top_k
from duo_scale.diffusion.schedule import Level
from duo_scale.diffusion.truncation import NEGLECTED_MASS, neglected_mass_bound, top_k_needed
from tests import dense
from tests.oracles import (
    GPT2,
    assert_drawn_from,
    assert_rate,
    assert_same_distribution,
    doubles,
    noise_for,
)

CLEAN = 3
VOCABULARIES = [6, 300, GPT2]


def level_at(gamma, vocabulary, rows):
    gammas = doubles(gamma).expand(rows)
    alpha, _ = discrete_level(signal(gammas), vocabulary)
    return Level(signal(gammas), sigma(gammas), alpha, torch.ones_like(alpha))


def clean_tokens(rows, length):
    return torch.full((rows, length), CLEAN)


def marginal(alpha, vocabulary):
    probabilities = torch.full((vocabulary,), (1 - alpha) / vocabulary, dtype=torch.float64)
    probabilities[CLEAN] += alpha
    return probabilities


@pytest.fixture(scope="module", params=VOCABULARIES)
def epsilon(request):
    return torch.randn(1000, request.param, generator=torch.Generator().manual_seed(0))


def test_the_top_k_are_the_largest_of_a_dense_draw(epsilon):
    vocabulary = epsilon.shape[1]
    _, values = draw_top_k(clean_tokens(20, 1000), vocabulary, 5, noise_for(20))
    expected = epsilon[:, 1:].topk(5).values
    for rank in range(5):
        assert_same_distribution(values[..., rank], expected[:, rank])
    assert_same_distribution(values[..., 0] - values[..., 1], expected[:, 0] - expected[:, 1])


def test_every_ordering_of_distinct_ids_is_equally_likely():
    ids, _ = draw_top_k(clean_tokens(50, 1000), 6, 3, noise_for(50))
    triples = torch.cartesian_prod(*[torch.arange(6)] * 3).tolist()
    allowed = doubles(*(len({CLEAN, *triple}) == 4 for triple in triples))
    assert_drawn_from(ids[..., 0] * 36 + ids[..., 1] * 6 + ids[..., 2], allowed / allowed.sum())


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("alpha", [1e-4, 0.36, 0.9999])
def test_arg_max_follows_the_discrete_process(vocabulary, alpha):
    level, clean = level_at(gamma_for(alpha, vocabulary), vocabulary, 200), clean_tokens(200, 1000)
    on_trajectory = Trajectory.draw(clean, vocabulary, noise_for(200)).at(level.mu)
    in_curriculum = SparseLatents.draw(clean, level, 0.001, vocabulary, 3, noise_for(200, seed=1)).tokens
    for noisy in (on_trajectory, in_curriculum):
        assert_rate(noisy == CLEAN, marginal(alpha, vocabulary)[CLEAN])
        assert_drawn_from(noisy, marginal(alpha, vocabulary))


def test_being_among_the_top_k_is_not_winning():
    """The authors' fast curriculum gives 0.489 here."""
    drawn = SparseLatents.draw(
        clean_tokens(100, 1000), level_at(-2.7, 50257, 100), 0.001, 50257, 3, noise_for(100)
    )
    assert (drawn.tokens == CLEAN).double().mean() == pytest.approx(0.360, abs=0.006)
    assert torch.equal(drawn.tokens, drawn.ids.gather(-1, drawn.weights.argmax(-1, keepdim=True))[..., 0])


@pytest.mark.parametrize("alphas", [(0.9999, 0.5), (0.6, 0.3), (0.2, 1e-4)])
def test_pairs_on_a_trajectory_match_a_dense_one(epsilon, alphas):
    vocabulary = epsilon.shape[1]
    mus = [math.exp(-gamma_for(alpha, vocabulary) / 2) for alpha in alphas]
    trajectory = Trajectory.draw(clean_tokens(200, 1000), vocabulary, noise_for(200))

    def kind(cleaner, noisier):
        return (cleaner == CLEAN) * 4 + (noisier == CLEAN) * 2 + (cleaner == noisier)

    fast = kind(*(trajectory.at(doubles(mu).expand(200)) for mu in mus))
    slow = kind(*(dense.gaussian_latents(clean_tokens(1000, 1)[:, 0], mu, epsilon).argmax(-1) for mu in mus))
    for value in range(8):
        assert_rate(slow == value, (fast == value).double().mean())


@pytest.mark.parametrize("alpha", [1e-4, 0.36, 0.9999])
@pytest.mark.parametrize("tau", [0.001, 0.01, 0.1])
def test_soft_inputs_match_the_dense_softmax(epsilon, alpha, tau):
    vocabulary = epsilon.shape[1]
    level, clean = level_at(gamma_for(alpha, vocabulary), vocabulary, 4), clean_tokens(4, 100)
    table = torch.randn(vocabulary, 2, generator=torch.Generator().manual_seed(1))
    table[:, 0] = torch.arange(vocabulary) == CLEAN
    if top_k := top_k_needed(tau, level.sigma[0].item(), vocabulary):
        drawn = SparseLatents.draw(clean, level, tau, vocabulary, top_k, noise_for(4))
        largest = drawn.weights.amax(-1)
    else:
        drawn = DenseLatents(clean, level, tau, vocabulary, noise_for(4))
        largest = torch.cat([weights.amax(-1) for weights in drawn.weights()])
    w = dense.gaussian_latents(clean_tokens(1000, 1)[:, 0], level.mu[0].item(), epsilon)
    expected = (w * (level.sigma[0].item() / tau)).softmax(-1)
    # Rounded, or the test would tell float32 from float64 where a weight is all but 0 or 1.
    assert_same_distribution(largest.double().round(decimals=5), expected.amax(-1).double().round(decimals=5))
    for column in range(2):
        fast, slow = drawn.embed(table)[..., column], expected @ table[:, column]
        assert_same_distribution(fast.round(decimals=4), slow.round(decimals=4))


def test_dense_fall_back_has_the_value_and_gradient_of_one_softmax(monkeypatch):
    monkeypatch.setattr(latents, "DENSE_CHUNK", 7 * 40)
    drawn = DenseLatents(torch.arange(60).view(3, 20) % 40, level_at(-1, 40, 3), 0.1, 40, noise_for(3))
    weights = torch.cat(list(drawn.weights())).view(3, 20, 40)
    assert torch.equal(drawn.tokens, weights.argmax(-1))
    table, direction = torch.randn(40, 5, requires_grad=True), torch.randn(3, 20, 5)
    fast, slow = drawn.embed(table), weights @ table
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(each, table, direction) for each in (fast, slow)))


@pytest.mark.parametrize(("tau", "count"), [(0.001, 2), (0.01, 4), (0.01, 8)])
def test_the_bound_on_neglected_mass_holds_and_is_close(tau, count):
    _, values = draw_top_k(clean_tokens(100, 1000), 50257, 40, noise_for(100))
    neglected = (values * 0.25 / tau).softmax(-1)[..., count:].sum(-1).mean()
    assert neglected < neglected_mass_bound(count, 0.25 / tau, 50257) < 3 * neglected


def test_warmer_temperatures_keep_more_tokens_and_end_in_the_dense_softmax():
    cold, warm, hot = (top_k_needed(tau, 0.25, GPT2) for tau in (0.001, 0.01, 0.1))
    assert cold < warm and hot is None
    assert neglected_mass_bound(warm, 25, GPT2) <= NEGLECTED_MASS
    assert top_k_needed(1e-300, 0.25, GPT2) == 1
    assert top_k_needed(10, 0.25, 6) == 5
