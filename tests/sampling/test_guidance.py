"""Classifier-free guidance, against Eq. 3 written out."""

import pytest
import torch

from duo_scale.methods.mdlm import MaskedDiffusion
from duo_scale.methods.udlm import Udlm
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.guidance import GuidedSteps, WithAndWithoutPrompt
from tests.oracles import assert_drawn_from, doubles

VOCABULARY = Vocabulary(5, bos=0, mask=4, eos=0)
PROMPTED = doubles(0.1, 0.5, 0.3, 0.1, 1e-9)
UNPROMPTED = doubles(0.3, 0.5, 0.1, 0.1, 1e-9)


class ReadsOnlyThePrompt:
    vocabulary = 5

    def __call__(self, tokens, alpha):
        has_prompt = (tokens[:, 1:2] != 0).expand(tokens.shape)
        hidden = torch.stack([has_prompt, ~has_prompt], -1).double()
        weight = torch.stack([PROMPTED, UNPROMPTED], -1).log()
        return Logits(hidden, *pad_vocabulary(weight, weight.new_zeros(5)), 5)


def step(p, alpha_t, alpha_s, is_masked):
    """q(z_s | z_t) as a matrix whose rows are z_t."""
    if is_masked:
        matrix = torch.eye(5, dtype=torch.float64)
        matrix[4] = p * (alpha_s - alpha_t) / (1 - alpha_t)
        matrix[4, 4] = (1 - alpha_s) / (1 - alpha_t)
        return matrix
    kept = alpha_t / alpha_s
    odds = (kept * torch.eye(5) + (1 - kept) / 5) * (alpha_s * p + (1 - alpha_s) / 5)
    return odds / odds.sum(1, keepdim=True)


def draw(sampler, is_masked, levels=(0.001, 0.4, 0.8, 1.0), **options):
    batch = SampleBatch(
        torch.arange(40), 502, VOCABULARY, list(levels), ((0, 3),), is_masked=is_masked, **options
    )
    return [tokens[:, 2:] for tokens in sampler.sample(ReadsOnlyThePrompt(), batch)]


@pytest.mark.parametrize("kind", [Udlm, MaskedDiffusion])
@pytest.mark.parametrize("guidance", [0, 1, 2.5])
def test_each_step_is_drawn_from_the_weighted_product(kind, guidance):
    is_masked = kind.has_mask_token
    states = draw(WithAndWithoutPrompt(of_both=GuidedSteps(guidance=guidance)), is_masked)
    expected = doubles(0, 0, 0, 0, 1) if is_masked else doubles(*[0.2] * 5)
    for tokens, levels in zip(states, [(0.001, 0.4), (0.4, 0.8), (0.8, 1)], strict=True):
        prompted, unprompted = (step(p, *levels, is_masked) for p in (PROMPTED, UNPROMPTED))
        odds = (prompted**guidance * unprompted ** (1 - guidance)).nan_to_num(0)
        expected = expected @ (odds / odds.sum(1, keepdim=True))
        assert_drawn_from(tokens, expected)


@pytest.mark.parametrize("kind", [Udlm, MaskedDiffusion])
def test_guidance_of_one_is_the_plain_sampler(kind):
    method = kind(vocabulary=VOCABULARY)
    assert method.row_sampler(guidance=1) == method.own_sampler()


@pytest.mark.parametrize("kind", [Udlm, MaskedDiffusion])
def test_greedy_and_nucleus_follow_the_guided_prediction(kind):
    """Token 1 is the likeliest with the prompt, and token 2 the one that the prompt raises."""
    sampler = kind(vocabulary=VOCABULARY).row_sampler(guidance=3)
    assert draw(sampler, kind.has_mask_token, (0.001, 1.0), temperature=0)[-1].unique().tolist() == [2]
    assert draw(sampler, kind.has_mask_token, (0.001, 1.0), top_p=0.9)[-1].unique().tolist() == [1, 2]
