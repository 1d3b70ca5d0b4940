"""The DiT under a NetworkContext, against the same network called without one."""

import pytest
import torch

from duo_scale.ext import DiTShape, NetworkContext
from duo_scale.runtime.hardware import Numerics
from tests.oracles import doubles

K, LENGTH, BLOCK = 20, 12, 4
TOKENS = torch.randint(K, (2, LENGTH), generator=torch.Generator().manual_seed(0))
ALPHA = doubles(0.2, 0.9)
PLACES = torch.arange(LENGTH)
BLOCK_CAUSAL = PLACES[:, None] // BLOCK >= PLACES // BLOCK
either_network = pytest.mark.parametrize("causal", [False, True])


def network_with_random_weights(causal=False, mixing=0):
    torch.manual_seed(0)
    shape = DiTShape(width=16, blocks=2, heads=2, time_width=8, dropout=0, mixing=mixing)
    network = shape.build(K, causal).double().requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(std=0.3)
    return network


def hidden(network, tokens=TOKENS, alpha=ALPHA, **fields):
    inputs = [tokens] if network.is_causal else [tokens, alpha]
    return network(*inputs, context=NetworkContext(**fields) if fields else None).hidden


@either_network
def test_a_context_that_states_the_defaults_changes_nothing(causal):
    network = network_with_random_weights(causal)
    everything = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    stated = hidden(network, attention_mask=everything.tril() if causal else everything, positions=PLACES)
    torch.testing.assert_close(stated, hidden(network))


@either_network
def test_a_block_causal_mask_hides_later_blocks_and_opens_a_tokens_own(causal):
    network = network_with_random_weights(causal)
    changed = TOKENS.clone()
    changed[:, 2 * BLOCK - 1] = (changed[:, 2 * BLOCK - 1] + 1) % K
    before = hidden(network, attention_mask=BLOCK_CAUSAL)
    after = hidden(network, changed, attention_mask=BLOCK_CAUSAL)
    assert torch.equal(after[:, :BLOCK], before[:, :BLOCK])
    assert (after != before)[:, BLOCK:].all()


def test_each_row_may_have_a_mask_and_positions_of_its_own():
    network = network_with_random_weights()
    masks = torch.stack([BLOCK_CAUSAL, BLOCK_CAUSAL.T])
    positions = torch.stack([PLACES, 3 * PLACES])
    together = hidden(network, attention_mask=masks, positions=positions)
    for row in range(2):
        alone = hidden(network, attention_mask=masks[row], positions=positions[row])
        torch.testing.assert_close(together[row], alone[row])


def test_only_the_distances_between_positions_matter():
    network = network_with_random_weights()
    plain = hidden(network)
    torch.testing.assert_close(hidden(network, positions=PLACES + 100), plain)
    assert not torch.allclose(hidden(network, positions=2 * PLACES), plain)
    order = PLACES * 5 % LENGTH
    torch.testing.assert_close(hidden(network, TOKENS[:, order], positions=order), plain[:, order])


@pytest.mark.parametrize("mixing", [0, 3])
def test_a_constant_alpha_for_each_token_is_the_rows_alpha(mixing):
    network = network_with_random_weights(mixing=mixing)
    by_token = hidden(network, alpha=doubles(0.5, 0.5), token_alpha=ALPHA[:, None].expand(-1, LENGTH))
    torch.testing.assert_close(by_token, hidden(network))


def test_blocks_that_see_only_themselves_are_rows_with_an_alpha_each():
    network = network_with_random_weights()
    block_alpha = doubles(0.1, 0.3, 0.5, 0.6, 0.8, 0.9)
    token_alpha = block_alpha.repeat_interleave(BLOCK).view(2, LENGTH)
    packed = hidden(network, attention_mask=BLOCK_CAUSAL & BLOCK_CAUSAL.T, token_alpha=token_alpha)
    torch.testing.assert_close(packed, hidden(network, TOKENS.view(-1, BLOCK), block_alpha).view_as(packed))


@either_network
def test_block_wise_calls_with_caches_equal_one_call_and_keep_no_noisy_block(causal):
    network = network_with_random_weights(causal)
    caches = network.new_caches(LENGTH)
    for start in range(0, LENGTH, BLOCK):
        end = start + BLOCK
        # The DiT needs no mask for a block to see itself and the cached blocks.
        mask = BLOCK_CAUSAL[start:end, :end] if causal else None
        clean = TOKENS[:, start:end]
        for block in ((clean + 1) % K, (clean + 2) % K, clean):
            for cache in caches:
                cache.truncate(start)
            row = torch.cat([TOKENS[:, :start], block], 1)
            uncached = hidden(network, row, attention_mask=BLOCK_CAUSAL[:end, :end])
            cached = hidden(network, block, caches=caches, attention_mask=mask)
            torch.testing.assert_close(cached, uncached[:, start:])


def test_a_causal_networks_caches_stay_causal_in_a_context():
    network = network_with_random_weights(causal=True)
    caches = network.new_caches(LENGTH)
    parts = [hidden(network, part, caches=caches) for part in TOKENS.split([3, 1, 8], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), hidden(network))


def gradients_under_a_context(numerics, recomputed):
    network = network_with_random_weights().float().requires_grad_()
    network.tune(numerics, recomputed)
    token_alpha = torch.linspace(0.1, 0.9, 2 * LENGTH).view(2, LENGTH)
    states = hidden(network, attention_mask=BLOCK_CAUSAL, positions=PLACES // 2, token_alpha=token_alpha)
    states.square().mean().backward()
    return [parameter.grad for parameter in network.parameters()]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_recomputed_and_compiled_blocks_honour_the_context(compiled, caplog):
    tuned = gradients_under_a_context(Numerics(compile_blocks=compiled), recomputed=True)
    plain = gradients_under_a_context(Numerics(), recomputed=False)
    torch.testing.assert_close(tuned, plain, rtol=1e-3, atol=1e-5)
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"mixing": 3}, {"attention_mask": BLOCK_CAUSAL}, "does not honour the context's attention_mask"),
        ({"causal": True}, {"token_alpha": torch.ones(2, LENGTH)}, "not honour the context's token_alpha"),
        ({}, {"attention_mask": BLOCK_CAUSAL.float()}, "must hold truth values"),
        ({}, {"attention_mask": BLOCK_CAUSAL[:1]}, r"shape \(1, 12\), and must have \(12, 12\) or"),
        ({}, {"token_alpha": ALPHA}, r"token_alpha has the shape \(2,\)"),
    ],
)
def test_a_context_that_cannot_be_honoured_is_refused(options, fields, message):
    with pytest.raises(ValueError, match=message):
        hidden(network_with_random_weights(**options), **fields)


def test_a_cache_refuses_to_overflow_or_to_forget_what_it_cannot():
    network = network_with_random_weights()
    caches = network.new_caches(LENGTH - 1)
    with pytest.raises(ValueError, match="room for 11 tokens, not 12"):
        hidden(network, caches=caches)
    with pytest.raises(ValueError, match="of 0 tokens cannot be truncated to 1"):
        caches[0].truncate(1)

    mixing = network_with_random_weights(causal=True, mixing=3)
    caches = mixing.new_caches(LENGTH)
    with pytest.raises(ValueError, match="does not honour the context's caches"):
        hidden(mixing, caches=caches)
    mixing(TOKENS, caches)
    with pytest.raises(ValueError, match="keeps more than keys and values"):
        caches[0].truncate(BLOCK)
