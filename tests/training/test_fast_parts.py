"""Local mixing, the cross-entropy loss, Muon and the schedules, each against what it is meant to compute."""

import itertools

import pytest
import torch

from duo_scale.config.training import Optimization
from duo_scale.diffusion import uniform
from duo_scale.models.dit import CausalTransformer, DiT, DiTShape
from duo_scale.models.layers import LocalMixing
from duo_scale.training.muon import Muon, orthogonalized
from duo_scale.training.optimizers import GROUPS, groups_of
from duo_scale.training.schedules import Cosine, WarmupStableDecay

SHAPE = DiTShape(width=16, blocks=2, heads=2, time_width=8, dropout=0, mixing=5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 3, 9])
@pytest.mark.parametrize(("causal", "first"), [(False, -2), (True, -4)])
def test_mixing_adds_a_weighted_sum_of_the_neighbours(causal, first, length):
    layer, stream = LocalMixing(6, 5, causal, 1), torch.randn(2, length, 6)
    expected = stream.clone()
    for place, tap in itertools.product(range(length), range(5)):
        if 0 <= place + first + tap < length:
            expected[:, place] += layer.weight[:, tap] * stream[:, place + first + tap]
    torch.testing.assert_close(layer(stream), expected)


@pytest.mark.parametrize("prompt", [1, 3, 7])
def test_the_cache_gives_the_logits_of_the_whole_row_and_so_no_token_sees_a_later_one(prompt):
    network, tokens = CausalTransformer(SHAPE, 20).eval(), torch.randint(20, (2, 12))
    with torch.no_grad():
        caches = network.new_caches(12)
        parts = [network(part, caches).hidden for part in tokens.split([prompt] + [1] * (12 - prompt), 1)]
        torch.testing.assert_close(torch.cat(parts, 1), network(tokens).hidden)


def test_mixing_does_not_swell_the_stream_of_a_deep_network():
    network, stream = DiT(DiTShape(width=256, blocks=12, heads=2, mixing=5), 20), torch.randn(4, 256, 256)
    for block in network.blocks:
        stream = block.mixing(stream)
    assert 6 < stream.var() < 26


@pytest.mark.parametrize("alpha", [0.02, 0.5, 0.97])
def test_the_cross_entropy_and_the_bound_have_the_same_optimum(alpha):
    """Rows of two tokens from a random joint law. Each loss is summed exactly, and minimised over a table of
    logits for the first token. The optimum is its law given the other noisy token, whatever its own is."""
    size = 4
    joint = torch.rand(size, size, dtype=torch.float64).square().add(0.05)
    channel = alpha * torch.eye(size, dtype=torch.float64) + (1 - alpha) / size
    given_other = (joint @ channel).T
    clean, noisy, other = torch.cartesian_prod(*[torch.arange(size)] * 3).T
    chance, level = given_other[other, clean] * channel[clean, noisy], channel.new_full((size**3,), alpha)
    expected = (given_other / given_other.sum(1, keepdim=True)).expand(size, size, size)

    for loss, slope in ((uniform.nelbo, [-level.new_ones(1)]), (uniform.posterior_cross_entropy, [])):
        table = torch.zeros(size, size, size, dtype=torch.float64, requires_grad=True)
        search = torch.optim.LBFGS(
            [table], max_iter=2000, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def total(table=table, loss=loss, slope=slope):
            value = chance @ loss(table[noisy, other], clean, noisy, level, *slope)
            (table.grad,) = torch.autograd.grad(value, table)
            return value.detach()

        search.step(total)
        torch.testing.assert_close(table.softmax(-1).detach(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalized(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25
    assert not orthogonalized(torch.zeros(1, *shape)).any()


def test_muon_takes_the_steps_of_torchs():
    starts = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
    ours, theirs = ([each.clone() for each in starts] for _ in range(2))
    groups = {group: [torch.zeros(1)] for group in GROUPS} | {"matrices": ours}
    optimizers = (
        Muon(scale=0.2).build(groups, Optimization(lr=0.1, weight_decay=0.1))[0],
        torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for start, one, other in zip(starts, ours, theirs, strict=True):
        # torch's iterates in bfloat16.
        assert (one - other).norm() < 0.03 * (other - start).norm()


def test_muon_gets_only_the_matrices_of_attention_and_the_mlps():
    matrices = [name for name, group in groups_of(DiT(SHAPE, 20)).items() if group == "matrices"]
    layers = "attn_qkv", "attn_out", "mlp.0", "mlp.2"
    assert matrices == [f"blocks.{block}.{layer}.weight" for block in range(2) for layer in layers]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Cosine(), [1, 0.8536, 0.5, 0.1464, 0]),
        (Cosine(final=0.2), [1, 0.8828, 0.6, 0.3172, 0.2]),
        (WarmupStableDecay(), [1, 1, 1, 0.5, 0]),
        (WarmupStableDecay(decay=1, final=0.2), [1, 0.8, 0.6, 0.4, 0.2]),
    ],
)
def test_a_schedules_rate_at_each_quarter(schedule, factors):
    assert [schedule.factor(quarter / 4) for quarter in range(5)] == pytest.approx(factors, abs=1e-4)
