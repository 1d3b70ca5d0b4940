"""The nucleus that is found without a sort is the sorted one, token for token."""

from dataclasses import replace

import pytest
import torch

from duo_scale.sampling import nucleus
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.draws import inverse_cdf, probabilities
from duo_scale.tools.bench import dense

GPT2 = 50258
BATCH = SampleBatch(torch.arange(1), 1, Vocabulary(0), [1])
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def cut(logits, top_p, temperature=1.0):
    return probabilities(logits, replace(BATCH, top_p=top_p, temperature=temperature))


def awkward_logits(vocabulary, dtype):
    """Rows that are flat, peaked, tied, of either sign, and apart only in their last bits."""
    normal = torch.randn(11, vocabulary, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ranks = normal[0].argsort() + 1.0
    rows = [
        0.01 * normal[1],
        normal[2],
        10 * normal[3],
        normal[4] + 100,
        normal[5] - 100,
        -1.1 * ranks.log(),
        normal[6].round(),
        64 * (1 + 4 * torch.finfo(dtype).eps * normal[7]),
        # These are 0.0 and -0.0, which are equally likely.
        0 * normal[8],
        normal[9].masked_fill(ranks % 2 == 0, -torch.inf),
        normal[10].masked_fill(ranks == 1, 60),
    ]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocabulary", [1, 7, 259, 4099, GPT2])
def test_the_nucleus_and_its_draws_are_those_of_a_sort(vocabulary, dtype, device):
    logits = awkward_logits(vocabulary, dtype)
    draws = torch.rand(len(logits), dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    for top_p, temperature in [(0.9, 1), (0.31, 0.7), (0.999, 1.5), (1e-9, 1)]:
        whole = cut(logits, 1, temperature)
        expected = dense.nucleus(whole, top_p)
        found = cut(logits.to(device), top_p, temperature)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-10, atol=0)
        assert torch.equal(inverse_cdf(found, draws.to(device)).cpu(), inverse_cdf(expected, draws))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_of_equally_likely_tokens_the_fewest_and_lowest_are_kept(dtype, device):
    logits = torch.zeros(1, 8, dtype=dtype, device=device)
    assert cut(logits, 0.5).tolist() == [[0.25] * 4 + [0] * 4]
    assert cut(logits, 0.51).tolist() == [[0.2] * 5 + [0] * 3]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_top_p_within_rounding_of_1_loses_nothing(dtype, device):
    logits = awkward_logits(GPT2, dtype).to(device)
    assert (cut(logits, 1 - 2**-53) - cut(logits, 1)).abs().sum(-1).max() < 1e-9


def test_a_row_is_cut_alike_in_any_piece_and_beside_a_row_that_is_not_finite(device, monkeypatch):
    logits = awkward_logits(259, torch.float32).to(device)
    expected = cut(logits, 0.9)
    monkeypatch.setitem(nucleus.PIECE_ELEMENTS, device, 4 * 259)
    logits[0, 0] = torch.nan
    found = cut(logits, 0.9)
    assert found[0].isnan().all()
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-12, atol=0)
    assert cut(logits[:0], 0.9).shape == (0, 259)
