"""Given the exact denoiser of independent tokens from π, every bound is −log π and every sampler draws π."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from duo_scale.config.recipe import Sampling
from duo_scale.diffusion import uniform
from duo_scale.diffusion.schedule import Ladder
from duo_scale.methods.mdlm import MaskedDiffusion
from duo_scale.methods.sdtt import Sdtt
from duo_scale.models.dit import DiTShape
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.recipes.components import vocabulary_of
from duo_scale.sampling.base import FREE, Vocabulary
from duo_scale.tasks.drawing import sample_batch
from tests import dense
from tests.oracles import assert_drawn_from, assert_rate, batch_of, doubles, random_network, zipf
from tests.workbench import METHODS

K = 6
PI, IDS = zipf(K), SimpleNamespace(size=K, bos=0, eos=0, mask=K)
SHAPE = DiTShape(width=4, blocks=1, heads=1, time_width=2, dropout=0)
DISCRETE = [kind for kind in METHODS if kind != "plaid"]


def method(kind, **settings):
    return METHODS[kind](**{"architecture": SHAPE, **settings}, vocabulary=vocabulary_of(METHODS[kind], IDS))


def exact_scores(tokens, alpha):
    """Ratios of the noisy marginal. The score of the token itself means nothing, so it is set far off."""
    marginal = (alpha[:, None] * PI + (1 - alpha[:, None]) / K).log()
    scores = marginal[:, None] - marginal.gather(1, tokens)[..., None] + 9 * F.one_hot(tokens, K)
    return Logits(scores, *pad_vocabulary(torch.eye(K).double(), torch.zeros(K).double()), K)


exact_scores.vocabulary = K


def oracle(kind, pi=PI):
    """A new network ignores its input, and says what its last bias says. Much of that is on the mask."""
    if kind == "sedd-uniform":
        return exact_scores
    torch.manual_seed(0)
    network = method(kind).network().double().requires_grad_(False)
    # SEDD's scores are not normalised, and K is their unit.
    network.output_layer.linear.bias.copy_(F.pad((K * pi).log(), (0, network.vocabulary - K), value=3))
    return network


def estimate(objective, network, token, length=32):
    if isinstance(network, torch.nn.Module):
        # The output ignores them, and they would take most of the time.
        del network.blocks[:]
    with torch.no_grad():
        return objective.loss(network, batch_of(torch.full((2000, length), token)))[1]


@pytest.mark.parametrize("kind", DISCRETE)
def test_the_strict_bound_is_the_log_likelihood(kind):
    token = K - 1
    settings = {"levels": 10} if kind.startswith("d3pm") else {}
    rows = estimate(method(kind, **settings).bound("strict"), oracle(kind), token, 256)
    # The first token of a row is given to the autoregressive model.
    expected = -PI[token].log() * (255 / 256 if kind == "ar" else 1)
    stderr = rows.diff().square().mean().div(2 * len(rows)).sqrt()
    assert abs(rows.mean() - expected) <= 3.5 * stderr + 1e-9 < 0.05 * expected


@pytest.mark.parametrize(("kind", "share"), [("ar", 1), ("mdlm", 0.999), ("sedd-absorb", 0.999)])
def test_the_paper_protocol_reads_as_the_authors_do(kind, share):
    rows = estimate(method(kind).bound("paper"), oracle(kind), 2)
    assert rows.mean().item() == pytest.approx(-share * PI[2].log().item(), rel=0.02 if share < 1 else 1e-9)


def test_exact_scores_have_duos_loss_token_by_token():
    clean, noisy = torch.cartesian_prod(torch.arange(K), torch.arange(K)).T
    alpha, slope = torch.linspace(0.01, 0.99, K * K).double(), doubles(-0.9)
    scores = exact_scores(noisy[:, None], alpha).at(slice(None))
    expected = uniform.nelbo(PI.log().expand(K * K, -1), clean, noisy, alpha, slope)
    torch.testing.assert_close(uniform.score_entropy(scores, clean, noisy, alpha, slope), expected)


@pytest.mark.parametrize("rungs", [1, 7, 1000])
def test_d3pms_steps_add_up_to_the_log_likelihood_exactly(rungs):
    alpha_t, alpha_s = Ladder(rungs, cosine=True).step_at((torch.arange(rungs).double() + 0.5) / rungs)
    assert (alpha_s[0], alpha_t[-1]) == (1, 0)
    total = 0
    for noisy in range(K):
        ids = torch.full((rungs,), 3), torch.full((rungs,), noisy)
        steps = uniform.step_divergence(PI.log().expand(rungs, -1), *ids, alpha_t, alpha_s, doubles(0))
        total += steps @ (alpha_t * (noisy == 3) + (1 - alpha_t) / K)
    assert total.item() == pytest.approx(-PI[3].log().item(), abs=1e-9)


def test_d3pm_trains_on_its_bound_plus_a_cross_entropy():
    for kind, share in (("d3pm-absorb", 0.55), ("d3pm-uniform", 1)):
        d3pm = method(kind, levels=10, auxiliary=0.5)
        extra = estimate(d3pm, oracle(kind), 1) - estimate(d3pm.bound("paper"), oracle(kind), 1)
        assert extra.mean().item() == pytest.approx(-0.5 * share * PI[1].log().item(), rel=0.02)


def test_plaids_bound_is_the_log_likelihood():
    """Its output layer adds log q(z | x), so with log π it is the exact posterior."""
    rows = estimate(method("plaid").bound("strict"), oracle("plaid"), 2)
    assert rows.mean().item() == pytest.approx(-PI[2].log().item(), rel=0.03)


def test_plaids_schedule_has_the_slope_it_states_and_learns_to_lower_the_variance():
    network, bound = oracle("plaid"), method("plaid").bound("strict")
    t = torch.linspace(0, 1, 9).double().requires_grad_()
    share, slope = network.space().progress(t)
    torch.testing.assert_close(torch.autograd.grad(share.sum(), t)[0], slope)
    assert share[[0, -1]].tolist() == pytest.approx([0, 1])
    batch = batch_of(torch.full((64, 32), 2))
    network.space.units.requires_grad_()
    (ours,) = torch.autograd.grad(bound.loss(network, batch)[0], network.space.units)
    squares = []
    for sign in (1, -2):
        network.space.units.data += sign * 1e-4 * F.normalize(ours, dim=None)
        squares.append(bound.loss(network, batch)[1].square().mean())
    assert squares[1] < squares[0]


def sample(kind, settings, given=(), pi=PI, length=50, **changes):
    chosen = method(kind, **changes)
    sampler, batch = (
        chosen.sampler(),
        sample_batch(chosen, settings, torch.arange(settings.count), length, [given]),
    )
    states = list(sampler.sample(oracle(kind, pi), batch))
    assert len(states) == sampler.calls(batch)
    return states[-1]


@pytest.mark.parametrize("steps", [1, 3, 12])
@pytest.mark.parametrize("kind", DISCRETE)
def test_the_sampler_draws_from_pi_in_any_number_of_steps(kind, steps):
    settings = {"levels": 10} if kind.startswith("d3pm") else {}
    assert_drawn_from(sample(kind, Sampling(steps=steps, count=200), **settings)[:, 1:], PI)


def test_plaids_sampler_draws_from_pi_given_enough_steps():
    assert_drawn_from(sample("plaid", Sampling(steps=100, count=40)), PI)


@pytest.mark.parametrize("kind", DISCRETE)
def test_the_nucleus_cuts_p_and_not_the_posterior(kind):
    if kind == "sedd-uniform":
        # Its scores depend on the token, so only the last step is certain to respect the cut.
        assert sample(kind, Sampling(steps=4, count=50, top_p=0.7)).max() == 2
        return
    tokens = sample(kind, Sampling(steps=4, count=200, top_p=0.7))[:, 1:]
    assert_drawn_from(tokens, F.pad(zipf(3), (0, K - 3)))


@pytest.mark.parametrize("kind", [kind for kind in METHODS if kind != "ar"])
def test_given_tokens_stay_and_a_greedy_tail_draws_nothing(kind):
    given = torch.tensor([4, FREE, FREE, 5])
    plain, greedy = (
        sample(kind, Sampling(steps=1, count=100, greedy_tail=tail), given.tolist()) for tail in (False, True)
    )
    for tokens in (plain, greedy):
        assert (tokens[:, [0, 3]] == given[[0, 3]]).all() and 0 <= tokens.min() <= tokens.max() < K
    # Where the last call has little left to decide, the two agree nearly everywhere.
    if kind in ("duo", "udlm", "d3pm-uniform", "d3pm-absorb"):
        assert not greedy[:, 4:].any() and plain[:, 4:].any()
    elif kind == "plaid":
        assert (greedy == 0).sum() > (plain == 0).sum()
    else:
        assert (plain == greedy).double().mean() > 0.99


def test_sedds_scores_decide_how_soon_a_token_is_unmasked():
    sampler, tokens = method("sedd-absorb").sampler(), torch.full((100, 200), K)
    logits = oracle("sedd-absorb", PI / 2)(tokens, doubles(0.2).expand(100))
    batch = sample_batch(method("sedd-absorb"), Sampling(steps=1, count=100), torch.arange(100), 200)
    tokens, _ = sampler.step(logits, tokens, tokens == K, 0.2, 0.6, batch.noise, batch)
    assert_rate(tokens != K, 0.5 / 2)


def test_the_cache_gives_the_logits_of_a_whole_pass_which_never_looks_ahead():
    torch.manual_seed(0)
    network = (
        method("ar", architecture=DiTShape(width=16, blocks=2, heads=2, dropout=0))
        .network()
        .requires_grad_(False)
    )
    for parameter in network.parameters():
        parameter.normal_(std=0.3)
    tokens, caches = torch.randint(K, (3, 10)), network.new_caches(10)
    pieces = [network(piece, caches).hidden for piece in tokens.split([4, *[1] * 6], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), network(tokens).hidden)
    torch.testing.assert_close(network(tokens[:, :3]).hidden, network(tokens).hidden[:, :3])


@pytest.mark.parametrize("kl", ["student-teacher", "teacher-student"])
def test_sdtt_learns_each_masked_token_from_the_teachers_step_that_unmasked_it(kl):
    student, network, seen = random_network(K + 1).double(), random_network(K + 1, seed=1).double(), []

    def teacher(tokens, alpha):
        seen.append((tokens, alpha))
        return network(tokens, alpha)

    batch = batch_of(torch.arange(4000).view(200, 20) % K)
    sdtt = Sdtt(method=MaskedDiffusion(vocabulary=Vocabulary(K + 1, mask=K)), round=3, delta=0.1, kl=kl)
    total = sdtt.losses({"teacher": teacher, "student": student}, batch)["student"]
    (z_t, alpha_t), (z_half, alpha_half) = seen
    torch.testing.assert_close(alpha_half - alpha_t, torch.full_like(alpha_t, 0.999 * 0.2))
    assert_rate(z_t != z_half, 0.999 * 0.2)
    assert (z_half == z_t)[z_t != K].all()
    ours, first, second = (
        model(*inputs).at(slice(None))[:, :K]
        for model, inputs in ((student, seen[0]), (network, seen[0]), (network, seen[1]))
    )
    target = torch.where((z_half == K).view(-1, 1), second, first).detach()
    expected = (
        dense.kl(*((ours, target) if kl == "student-teacher" else (target, ours))) * (z_t == K).flatten()
    ).mean()
    torch.testing.assert_close(total, expected)
    weights = list(student.parameters())
    torch.testing.assert_close(torch.autograd.grad(total, weights), torch.autograd.grad(expected, weights))
