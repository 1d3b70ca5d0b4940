"""A network that ignores its input and outputs π makes the reverse process exact."""

import numpy as np
import pytest
import torch

from duo_scale.config.recipe import Sampling, Scoring
from duo_scale.config.training import Curriculum, Window
from duo_scale.diffusion import uniform
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.evaluation.bound import RowsInMemory, estimate_bound
from duo_scale.evaluation.counts import entropies, unigram_nll
from duo_scale.methods.dcd import Dcd
from duo_scale.methods.duo import Duo
from duo_scale.methods.udlm import Udlm, UniformBound
from duo_scale.models import head
from duo_scale.runtime.world import World
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tasks.drawing import sample_batch
from tests import dense
from tests.oracles import (
    GPT2,
    IgnoresItsInput,
    assert_drawn_from,
    assert_rate,
    batch_of,
    doubles,
    noise_for,
    random_network,
    zipf,
)

# A single step reads only its nucleus.
PLAIN = SampleBatch(torch.arange(1), 1, Vocabulary(0), [1])


@torch.no_grad()
def sample(network, settings, indices, length, given=()):
    return list(
        UniformSampler().sample(
            network,
            sample_batch(Duo(vocabulary=Vocabulary(network.vocabulary)), settings, indices, length, [given]),
        )
    )[-1]


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks that fit the CPU's cache. With no product to speed up, large ones only cost page faults."""
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 2**19)


def exact_integral(pi, token, low, high):
    """The loss between two levels is the change in KL(q(z | x) ‖ q(z)), which runs from 0 to −log π(x)."""

    def divergence(alpha):
        given_x = alpha * (torch.arange(len(pi)) == token).double() + (1 - alpha) / len(pi)
        return torch.xlogy(given_x, given_x / (alpha * pi + (1 - alpha) / len(pi))).sum().item()

    return divergence(high) - divergence(low)


@pytest.mark.parametrize("vocabulary", [2, 6, GPT2])
@pytest.mark.parametrize("token", [0, 1])
def test_the_loss_integrates_to_the_log_likelihood(vocabulary, token):
    """By quadrature over logit α and an exact sum over z. π has three values, so z has three kinds."""
    pi = doubles(0.5, 0.1, *[0.4 / max(1, vocabulary - 2)] * (vocabulary - 2))
    pi, kinds = pi / pi.sum(), min(3, vocabulary)
    alpha = torch.arange(-26, 24, 0.4, dtype=torch.float64).sigmoid()
    total = 0
    for noisy, copies in enumerate([1, 1, vocabulary - 2][:kinds]):
        ids = torch.full((len(alpha),), token), torch.full((len(alpha),), noisy)
        loss = uniform.nelbo(pi.log().expand(len(alpha), -1), *ids, alpha, -alpha * (1 - alpha))
        total += 0.4 * copies * (loss * (alpha * (noisy == token) + (1 - alpha) / vocabulary)).sum()
    assert total.item() == pytest.approx(-pi[token].log().item(), abs=1e-6)


@pytest.mark.parametrize(
    "window",
    [
        Window(alpha=(0.05, 0.95)),
        Window(t=(0.1, 0.6)),
        Window(t=(0.1, 0.6), linear_in="signal"),
        Window(gamma=(-2, 1)),
    ],
)
@pytest.mark.parametrize("tau", [0, 0.001, 1.0])
def test_the_curriculum_loss_is_the_integral_over_its_window(window, tau):
    vocabulary = 300 if tau == 1 else 20
    pi, objective = (
        zipf(vocabulary),
        Duo(curriculum=Curriculum(steps=1, tau=tau, window=window), vocabulary=Vocabulary(vocabulary)),
    )
    network = IgnoresItsInput(pi)
    total, _ = objective.loss(network, batch_of(torch.full((500, 100 if tau == 1 else 400), 2)))
    expected = exact_integral(pi, 2, *GaussianWindow(window, vocabulary).alpha_range)
    assert total.item() == pytest.approx(expected, rel=0.025 if tau == 1 else 0.012)
    kinds = {0: "Tensor", 0.001: "SparseLatents", 1.0: "DenseLatents"}
    assert type(network.inputs[0][0]).__name__ == kinds[tau]


def test_after_the_curriculum_the_loss_is_the_plain_bound():
    objective, network = Duo(curriculum=Curriculum(steps=5), vocabulary=Vocabulary(20)), random_network(20)
    tokens = torch.arange(40).view(4, 10) % 20
    plain = UniformBound().loss(network, batch_of(tokens))[0]
    assert objective.loss(network, batch_of(tokens, step=5))[0] == plain
    assert objective.loss(network, batch_of(tokens, step=4))[0] != plain
    assert (objective.describe(4)["tau"], objective.describe(5)["tau"]) == (0.001, 0)


@pytest.mark.parametrize("protocol", ["paper", "strict"])
def test_the_estimate_of_the_bound_is_unbiased_and_its_error_is_honest(protocol):
    """The data is sorted, so strata that followed the rows' order would show."""
    pi, tokens = zipf(8), np.arange(8).repeat(64 * 64).reshape(-1, 64)
    network, bound = IgnoresItsInput(pi), UniformBound(protocol)
    scores = [
        estimate_bound(network, bound, RowsInMemory(tokens), Scoring(seed=seed), 200, World("cpu"))
        for seed in range(150)
    ]
    expected = -pi.log().mean().item()
    if protocol == "paper":
        expected = np.mean([exact_integral(pi, token, 0.001, 0.999001) for token in range(8)]) / 0.999
    estimates, stated = (
        np.array([score.nll for score in scores]),
        np.mean([score.stderr**2 for score in scores]),
    )
    assert abs(estimates.mean() - expected) < 3.5 * estimates.std() / np.sqrt(150)
    assert 0.8 < np.sqrt(stated) / estimates.std() < 1.5


def test_the_strict_protocol_adds_exactly_the_missing_ends():
    pi = zipf(300)
    _, ends = UniformBound("strict")._end_terms(IgnoresItsInput(pi), batch_of(torch.full((100, 2000), 250)))
    missing = -pi[250].log().item() - exact_integral(pi, 250, 0.001, 0.999001)
    assert ends.mean().item() == pytest.approx(missing, rel=0.25)
    alpha = doubles(0.3)
    expected = exact_integral(torch.full((300,), 1 / 300, dtype=torch.float64), 0, 0, 0.3)
    assert uniform.prior_divergence(alpha, 300).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("vocabulary", "steps", "count"), [(6, 1, 200), (6, 2, 200), (6, 64, 200), (GPT2, 4, 6)]
)
def test_the_sampler_draws_from_pi_in_any_number_of_steps(vocabulary, steps, count, small_chunks):
    network, settings = IgnoresItsInput(zipf(vocabulary)), Sampling(steps=steps, count=count)
    tokens = sample(network, settings, torch.arange(count), 250)
    assert_drawn_from(tokens, zipf(vocabulary))
    assert len(network.inputs) == steps + 1


@pytest.mark.parametrize(("vocabulary", "count"), [(6, 200_000), (GPT2, 2000)])
@pytest.mark.parametrize(
    ("alpha_t", "alpha_s"), [(1e-4, 0.01), (0.001, 0.6), (0.4, 0.6), (0.999, 0.9995), (0.99999, 1.0)]
)
def test_a_step_that_skips_the_head_draws_from_the_dense_posterior(
    vocabulary, count, alpha_t, alpha_s, small_chunks
):
    p = zipf(vocabulary) ** 2 / (zipf(vocabulary) ** 2).sum()
    for current in (0, vocabulary - 1):
        tokens = torch.full((4, count // 4), current)
        drawn = UniformSampler().step(
            IgnoresItsInput(p)(tokens, None), tokens, alpha_t, alpha_s, noise_for(4), PLAIN
        )
        expected = dense.posterior(p, torch.tensor(current), alpha_t, alpha_s)
        assert_rate(drawn == current, expected[current])
        assert_drawn_from(drawn, expected)


def test_each_token_is_drawn_from_its_own_logits():
    network, tokens = random_network(6), torch.tensor([[0, 1, 2, 3]]).expand(20_000, -1)
    with torch.no_grad():
        logits = network(tokens, doubles(0.3).expand(len(tokens)))
        drawn = UniformSampler().step(logits, tokens, 0.3, 0.7, noise_for(len(tokens)), PLAIN)
        expected = dense.posterior(logits.at(slice(4)).double().softmax(-1), tokens[0], 0.3, 0.7)
    for position in range(4):
        assert_drawn_from(drawn[:, position], expected[position])


def test_most_tokens_need_no_logits(monkeypatch):
    network, asked = IgnoresItsInput(zipf(6)), []
    logits_type = type(network(torch.zeros(1, 1), None))
    original = logits_type.at
    monkeypatch.setattr(
        logits_type, "at", lambda self, where: asked.append(len(where)) or original(self, where)
    )
    sample(network, Sampling(steps=32, count=8), torch.arange(8), 1000)
    assert np.mean(asked[:32]) / 8000 == pytest.approx(0.24, abs=0.01)


def test_nucleus_greedy_tail_and_prompt():
    network, indices = IgnoresItsInput(doubles(0.1, 0.5, 0.1, 0.3)), torch.arange(50)
    cut = sample(network, Sampling(steps=8, count=50, top_p=0.7), indices, 100)
    assert_drawn_from(cut, doubles(0, 0.625, 0, 0.375))
    greedy = sample(network, Sampling(steps=2, count=50, greedy_tail=True), indices, 4, torch.tensor([2, 0]))
    assert greedy.tolist() == [[2, 0, 1, 1]] * 50
    assert all(tokens[:, :2].tolist() == [[2, 0]] * 50 for tokens, _ in network.inputs[-3:])


@pytest.mark.parametrize(("round_number", "delta"), [(1, 1 / 512), (5, 1 / 32)])
@pytest.mark.parametrize("kl", ["student-teacher", "teacher-student"])
def test_distillation_pairs_two_levels_of_one_trajectory(round_number, delta, kl):
    student, teacher = IgnoresItsInput(zipf(20)), IgnoresItsInput(zipf(20).roll(3))
    dcd = Dcd(method=Udlm(vocabulary=Vocabulary(20)), round=round_number, kl=kl, window=Window(gamma=(-2, 1)))
    batch = batch_of(torch.full((1000, 100), 7))
    total = dcd.losses({"teacher": teacher, "student": student}, batch)["student"]
    pair = zipf(20).log(), zipf(20).roll(3).log()
    assert total.item() == pytest.approx(dense.kl(*(pair if kl == "student-teacher" else pair[::-1])).item())
    (z_t, alpha_t), (z_s, alpha_s) = student.inputs[0], teacher.inputs[0]
    t, window = (batch.time + delta).clamp(max=1), GaussianWindow(dcd.window, 20)
    torch.testing.assert_close((alpha_t, alpha_s), (window.at(t).alpha, window.at(t - delta).alpha))
    assert (z_s[z_s != z_t] == 7).all()
    assert_rate(z_s != z_t, (alpha_s - alpha_t).mean() * 19 / 20)


def test_entropy_and_the_unigram_baseline():
    assert entropies(np.array([[1, 1, 1, 1], [1, 2, 2, 1], [1, 2, 3, 4]])) == pytest.approx(np.log([1, 2, 4]))
    train = RowsInMemory(np.array([[0, 1, 1, 1, 0], [0, 1, 2, 2, 0]]))
    held_out = RowsInMemory(np.array([[0, 1, 2, 0, 0]]))
    assert unigram_nll(train, held_out, 1, 3) == pytest.approx(-np.log(4.5 * 2.5 * 0.5 / 7.5**3) / 5)
