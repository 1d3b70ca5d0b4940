"""The models that the paper only quotes, against oracles and plain forms of their papers' equations."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from duo_scale.config.recipe import Sampling
from duo_scale.methods.base import Batch
from duo_scale.methods.prompts import Prompted
from duo_scale.models.dit import DiTShape
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.recipes.components import vocabulary_of
from duo_scale.sampling.base import FREE
from duo_scale.tasks.drawing import sample_batch
from tests.oracles import IgnoresItsInput, assert_drawn_from, assert_mean, assert_rate, batch_of, zipf
from tests.workbench import EVERY_METHOD

K = 6
PI, IDS, COUNTS = zipf(K), SimpleNamespace(size=K, bos=0, eos=1, mask=K), (9000, 900, 300, 20, 5, 0)
SHAPE = DiTShape(width=8, blocks=6, heads=2, time_width=2, dropout=0)
ABSORBING, CAUSAL = ["bert-mouth", "diffusion-bert"], {"omninet": {}, "transformer-xl": {"segment": 4}}


def method(kind, shape=SHAPE, **settings):
    chosen = EVERY_METHOD[kind]
    return chosen(architecture=shape, vocabulary=vocabulary_of(chosen, IDS, COUNTS), **settings)


def oracle():
    return IgnoresItsInput(F.pad(PI, (0, 1), value=3))


def states(chosen, network, length=50, given=(), **settings):
    settings = Sampling(**{"count": 200, **settings})
    batch = sample_batch(chosen, settings, torch.arange(settings.count), length, [given])
    found = list(chosen.own_sampler().sample(network, batch))
    assert len(found) == chosen.own_sampler().calls(batch)
    return found


@pytest.mark.parametrize("token", [0, K - 1])
@pytest.mark.parametrize(
    ("kind", "settings"), [("bert-mouth", {}), *(("diffusion-bert", {"levels": n}) for n in (1, 3, 40))]
)
def test_the_bound_is_the_log_likelihood_of_all_but_the_frame(kind, settings, token):
    rows = (
        method(kind, **settings).bound("strict").loss(oracle(), batch_of(torch.full((1200, 100), token)))[1]
    )
    expected, stderr = -0.98 * PI[token].log(), rows.diff().square().mean().div(2 * len(rows)).sqrt()
    assert abs(rows.mean() - expected) <= 3.5 * stderr + 1e-6 < 0.04 * expected


@pytest.mark.parametrize("kind", ABSORBING)
def test_a_response_is_bounded_by_its_own_log_likelihood(kind):
    batch, given = batch_of(torch.full((4000, 40), 2)), (torch.arange(40) < 29).expand(4000, -1)
    batch = Batch(batch.tokens, batch.time, batch.noise, batch.weights, given=given)
    bound = method(kind, **{"levels": 10} if kind == "diffusion-bert" else {}).bound("strict")
    assert_mean(40 * Prompted(bound).loss(oracle(), batch)[1], -10 * PI[2].log())


@pytest.mark.parametrize(("steps", "temperature"), [(1, 1), (7, 1), (7, 0.5), (70, 1)])
@pytest.mark.parametrize("kind", ABSORBING)
def test_the_sampler_draws_from_pi(kind, steps, temperature):
    tokens = states(method(kind), oracle(), given=(0, FREE, 4), steps=steps, temperature=temperature)[-1]
    assert (tokens[:, [0, 2, -1]] == torch.tensor([0, 4, 1])).all()
    assert_drawn_from(tokens[:, 3:-1], F.normalize(PI ** (1 / temperature), p=1, dim=0))


def test_the_spindle_hides_rare_tokens_first_and_the_sampler_shows_them_last():
    chosen, network = method("diffusion-bert", levels=2), oracle()
    logs = torch.tensor(COUNTS).add(1).log() / math.log(COUNTS[0] + 1)
    shown = 0.5 + 0.3 * (logs - logs @ torch.tensor(COUNTS).add(1).float() / (sum(COUNTS) + K + 1))
    halfway = states(chosen, network, steps=2, count=1000)[0][:, 1:-1]
    for token in (0, K - 1):
        assert_rate(halfway == token, PI[token] * shown[token])
        chosen.loss(network, batch_of(torch.full((200, 50), token)))
        assert_rate(network.inputs[-1][0][:100, 1:-1] == token, shown[token])


def test_bert_mouth_fills_the_row_and_then_redraws_one_position_a_call():
    network = oracle()
    states(method("bert-mouth"), network, length=6, steps=9)
    assert [(tokens == K).sum(1).unique().item() for tokens, _ in network.inputs] == [
        4,
        3,
        2,
        1,
        1,
        1,
        1,
        1,
        1,
    ]
    assert (sum(tokens == K for tokens, _ in network.inputs[4:8])[:, 1:-1] == 1).all()


def test_bert_mouths_bound_is_the_mean_over_all_orders():
    network, row = scrambled("bert-mouth", blocks=1), torch.tensor([0, 3, 2, 5, 1])

    def loss(hidden):
        noisy = row.index_fill(0, torch.tensor(hidden), K)
        logits = network(noisy[None], torch.tensor([1 - len(hidden) / 5])).at(slice(None))[:, :K]
        return F.cross_entropy(logits[hidden[0]], row[hidden[0]])

    exact = sum(loss(order[at:]) for order in itertools.permutations([1, 2, 3]) for at in range(3)) / 6
    assert_mean(
        5 * method("bert-mouth").bound("strict").loss(network, batch_of(row.expand(3000, -1)))[1], exact
    )


class ExactRegressor:
    """The mean embedding under the true posterior, and that posterior as the rounding."""

    width, table = 2, torch.tensor([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1.5, 1.5]]).double()

    def posterior(self, z, t):
        signal = (1 - (t + 1e-4).sqrt()).clamp(min=2e-7).view(-1, 1, 1)
        return PI.log() - (z[:, :, None] - signal[..., None].sqrt() * self.table).square().sum(-1) / (
            2 - 2 * signal
        )

    def __call__(self, latents, t):
        z_t, z_0 = latents(self.table)
        identity = pad_vocabulary(torch.eye(K).double(), torch.zeros(K).double())
        return self.posterior(z_t, t).softmax(-1) @ self.table, Logits(
            self.posterior(z_0, 0 * t), *identity, K
        )


def test_diffusion_lms_bound_nears_the_log_likelihood_from_above_and_its_sampler_draws_from_pi():
    batch = batch_of(torch.full((4000, 64), 2))
    coarse, fine = (
        method("diffusion-lm", levels=levels).bound("strict").loss(ExactRegressor(), batch)[1].mean().item()
        for levels in (20, 20_000)
    )
    assert fine == pytest.approx(-PI[2].log().item(), rel=0.02) and coarse > 1.1 * fine
    tokens = states(method("diffusion-lm"), ExactRegressor(), given=(FREE, 4), steps=300, count=60)[-1]
    assert (tokens[:, 1] == 4).all()
    assert_drawn_from(tokens[:, 2:], PI)


def scrambled(kind, blocks=6, mixing=0):
    torch.manual_seed(0)
    shape = DiTShape(width=8, blocks=blocks, heads=2, time_width=2, dropout=0, mixing=mixing)
    network = method(kind, shape, **CAUSAL.get(kind, {})).network().double().requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(std=0.4)
    return network


@pytest.mark.parametrize(("kind", "mixing"), [("omninet", 0), ("omninet", 3), ("transformer-xl", 0)])
@pytest.mark.parametrize("prompt", [1, 4, 9])
def test_a_causal_one_sees_no_later_token_and_its_cache_agrees(kind, mixing, prompt):
    network, tokens = scrambled(kind, mixing=mixing), torch.randint(K, (3, 14))
    whole, caches = network(tokens).hidden, network.new_caches(14)
    changed = network(torch.cat([tokens[:, :prompt], (tokens[:, prompt:] + 1) % K], 1)).hidden
    assert torch.equal(changed[:, :prompt], whole[:, :prompt]) and (changed != whole)[:, prompt:].all()
    pieces = [network(piece, caches).hidden for piece in tokens.split([prompt, *[1] * (14 - prompt)], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), whole)


def test_transformer_xls_scores_are_its_papers_four_terms():
    block, stream = scrambled("transformer-xl").blocks[0], torch.randn(1, 11, 8).double()
    normed, rates = block.norm1(stream[0]), 10_000 ** -(torch.arange(4) / 4)
    query, (key, value), attended = block.query(normed), block.pairs(normed).chunk(2, -1), []
    for i in range(11):
        seen = torch.arange(max(0, i // 4 - 1) * 4, i + 1)
        angles = (i - seen)[:, None] * rates
        r = block.distance(torch.cat([angles.sin(), angles.cos()], -1).double())
        terms = query[i] * key[seen] + query[i] * r + block.u * key[seen] + block.v * r
        weights = (terms.view(-1, 2, 4).sum(-1) / 2).softmax(0)
        attended.append((weights[..., None] * value[seen].view(-1, 2, 4)).sum(0).flatten())
    attended = block.out(torch.stack(attended))
    torch.testing.assert_close(block(stream)[0], attended + block.mlp(block.norm2(stream[0] + attended)))


def test_transformer_xl_remembers_a_segment_a_block_and_sends_it_no_gradient():
    network, tokens = scrambled("transformer-xl", blocks=2), torch.zeros(1, 16, dtype=torch.long)
    tokens[0, 3] = 5
    differs = (network(tokens).hidden != network(0 * tokens).hidden).any(-1)[0]
    assert differs.tolist() == [False] * 3 + [True] * 9 + [False] * 4
    network.requires_grad_()(tokens).hidden[:, 4:].square().sum().backward()
    assert network.embed.embedding.grad[0].any() and not network.embed.embedding.grad[5].any()


def test_omninets_third_block_pools_over_the_two_before_it():
    network, tokens = scrambled("omninet", blocks=3), torch.randint(K, (2, 5))
    first = network.run_block(0, network.embed(tokens))
    second = network.run_block(1, first)
    grid = network.run_block(2, torch.stack([each[:, at] for at in range(5) for each in (first, second)], 1))
    expected = network.logits(second + torch.maximum(grid[:, ::2], grid[:, 1::2]))
    torch.testing.assert_close(network(tokens).hidden, expected.hidden)
