"""Each baseline's chunked loss has the values and gradients of its dense form."""

import pytest
import torch
import torch.nn.functional as F

from duo_scale.diffusion import absorbing, categorical, uniform
from duo_scale.methods import plaid
from duo_scale.models.gaussian import Prediction, Space
from tests import dense
from tests.models.test_head import (  # noqa: F401
    ALPHAS,
    LENGTH,
    ROW_WEIGHTS,
    ROWS,
    assert_matches,
    layer,
    lazy,
    multiplied_out,
    small_chunks,
    tokens,
)
from tests.oracles import GPT2, doubles

CASES = [(6, torch.float64, 1e-7), (GPT2, torch.float32, 1e-4), (GPT2, torch.bfloat16, 6e-2)]
SLOPES = -1 - ALPHAS
# The last row is the step that ends in clean text.
CLEANER = doubles(1e-3, 0.003, 0.401, 0.9999, 1)
MASK = 2

pytestmark = pytest.mark.parametrize(("vocabulary", "dtype", "tolerance"), CASES)


def each_token(*values):
    return [value.flatten() if value.dim() == 2 else value.repeat_interleave(LENGTH) for value in values]


def without_mask(logits, clean):
    return torch.cat([logits[:, :MASK], logits[:, MASK + 1 :]], -1), clean - (clean > MASK).long()


@pytest.mark.parametrize("loss", [categorical.cross_entropy, absorbing.score_entropy])
def test_the_losses_on_masked_tokens(loss, vocabulary, dtype, tolerance):
    tensors, (clean, other) = layer(vocabulary, dtype, 0), tokens(vocabulary)
    clean = torch.where(clean == MASK, 0, clean)
    hidden, scale = other != clean, -SLOPES / (1 - ALPHAS)
    fast = (
        lazy(tensors).without(MASK).row_losses(loss, clean, hidden * scale[:, None], row_weights=ROW_WEIGHTS)
    )
    logits, clean = without_mask(multiplied_out(tensors), clean.flatten())
    if loss is categorical.cross_entropy:
        expected = dense.cross_entropy(logits, clean) * each_token(scale)[0]
    else:
        expected = dense.absorbing_score_entropy(logits, clean, *each_token(ALPHAS, SLOPES))
    assert_matches(fast, expected * hidden.flatten(), tensors, tolerance)


def test_uniform_score_entropy(vocabulary, dtype, tolerance):
    tensors, arguments = layer(vocabulary, dtype, 0), (*tokens(vocabulary), ALPHAS, SLOPES)
    fast = lazy(tensors).row_losses(uniform.score_entropy, *arguments, row_weights=ROW_WEIGHTS)
    expected = dense.uniform_score_entropy(multiplied_out(tensors), *each_token(*arguments))
    assert_matches(fast, expected, tensors, tolerance)


@pytest.mark.parametrize("auxiliary", [0, 0.01])
def test_the_divergence_of_a_uniform_step(auxiliary, vocabulary, dtype, tolerance):
    tensors, arguments = layer(vocabulary, dtype, 0), (*tokens(vocabulary), ALPHAS, CLEANER)
    weight = torch.full_like(ALPHAS, auxiliary)
    fast = lazy(tensors).row_losses(uniform.step_divergence, *arguments, weight, row_weights=ROW_WEIGHTS)
    logits, flat = multiplied_out(tensors), each_token(*arguments)
    expected = dense.step_divergence(logits, *flat) + auxiliary * dense.cross_entropy(logits, flat[0])
    assert_matches(fast, expected, tensors, tolerance)


def test_plaids_errors(vocabulary, dtype, tolerance):
    generator, wide = torch.Generator().manual_seed(3), torch.promote_types(dtype, torch.float32)
    table, evidence = (
        torch.randn(shape, generator=generator, dtype=wide, requires_grad=True)
        for shape in ((vocabulary, 4), (ROWS, LENGTH, 4))
    )
    tensors, clean = layer(vocabulary, dtype, 0), tokens(vocabulary)[0]
    prediction = Prediction(**vars(lazy(tensors)), space=Space(table, None, None), evidence=evidence)
    surprise, distance = plaid.errors(prediction, clean)
    logits = multiplied_out(tensors) + evidence.double().flatten(0, 1) @ table.double().T
    error = (F.one_hot(clean.flatten(), vocabulary) - logits.softmax(-1)) @ table.double()
    expected = dense.cross_entropy(logits, clean.flatten()) + 3 * error.square().sum(-1)
    rows = surprise + 3 * distance
    # On some CPUs even the dense form's gradients are off by 1.4e-4 in float32.
    slack = 5 if dtype is torch.float32 else 1
    assert_matches(
        (rows @ ROW_WEIGHTS, rows.detach()), expected, [*tensors, table, evidence], tolerance, slack
    )
