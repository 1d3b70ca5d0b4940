"""The example plug-ins compute what they claim to."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from duo_scale import ext
from duo_scale.config.recipe import Scoring
from duo_scale.evaluation.bound import estimate_bound
from duo_scale.methods.prompts import with_prompts
from duo_scale.runtime.world import World
from tests.ideas.blockwise import Blockwise
from tests.ideas.gidd import Gidd, HybridNoise
from tests.ideas.llama import Llama
from tests.oracles import IgnoresItsInput, assert_drawn_from, batch_of, doubles

# The mask is not the last id, as it is not in BERT's vocabulary.
MASK = 2
VOCABULARY = ext.Vocabulary(5, mask=MASK)
PI = doubles(0.5, 0.3, 0, 0.15, 0.05)
ORACLE_PI = PI.clamp(min=1e-30)
TOKENS = torch.tensor([[0, 1, 3, 4, 1, 0], [4, 4, 2, 0, 3, 1]])
ALPHA = doubles(0.3, 0.8)


class OneRow:
    def __init__(self, *tokens):
        self._tokens = np.array([tokens])
        self.rows, self.length = self._tokens.shape

    def read(self, start, stop):
        return self._tokens[start:stop]


def llama(causal=False):
    torch.manual_seed(0)
    return Llama(width=16, blocks=2, heads=2).build(VOCABULARY.size, causal).requires_grad_(False)


@pytest.mark.parametrize("name", ["llama", "gidd", "blockwise", "critic"])
def test_they_import_only_the_public_interface(name):
    tree = ast.parse(Path(__file__).with_name(f"{name}.py").read_text("utf-8"))
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "duo_scale" in line] == ["from duo_scale import ext"]


@pytest.mark.parametrize("uniform_share", [0.01, 0.5])
@pytest.mark.parametrize("token", [0, 4])
def test_the_hybrid_bound_is_the_likelihood_where_the_reverse_process_is_exact(uniform_share, token):
    bound = Gidd(vocabulary=VOCABULARY, uniform_share=uniform_share).bound("strict")
    row = OneRow(*[token] * 7, MASK)
    world = World(torch.device("cpu"), alone=True)
    score = estimate_bound(IgnoresItsInput(ORACLE_PI), bound, row, Scoring(draws=30_000), 10_000, world)
    expected = -PI[token].log().item()
    assert (score.tokens, score.tokens_left_out) == (7, 1)
    assert score.stderr < 0.015 * expected
    assert score.nll == pytest.approx(expected, abs=3 * score.stderr)


def test_the_hybrid_sampler_passes_through_the_forward_marginals():
    method = Gidd(vocabulary=VOCABULARY, uniform_share=0.3)
    batch = ext.SampleBatch(torch.arange(500), 40, VOCABULARY, method.sampling_levels(4))
    states = list(method.own_sampler().sample(IgnoresItsInput(ORACLE_PI), batch))
    for level, tokens in zip(batch.levels[1:], states, strict=True):
        # This is the paper's form of the marginal, with B = 2p/(1 − p).
        uniform = 2 * 0.3 / 0.7 * (level * (1 - level)) ** 0.5
        expected = level * PI + uniform / 4
        expected[MASK] = 1 - level
        assert_drawn_from(tokens, expected / (1 + uniform))
    _, _, replaced = HybridNoise(VOCABULARY, 0.3).chances(doubles(torch.pi / 4))
    assert 4 * replaced.item() == pytest.approx(0.3)


def test_the_block_sampler_sees_what_a_block_causal_mask_would_show():
    network = llama()
    calls = []
    hook = network.register_forward_hook(lambda _, inputs, logits: calls.append((inputs[0].clone(), logits)))
    batch = ext.SampleBatch(torch.arange(2), 6, VOCABULARY, [0, 0.5, 1], given=((0, 4),))
    sampler = Blockwise(block=4)
    states = list(sampler.sample(network, batch))
    hook.remove()
    assert len(states) == len(calls) == sampler.calls(batch) == 6
    text = states[-1]
    assert (text[:, :2] == torch.tensor([0, 4])).all() and (text != MASK).all()

    blocks = torch.arange(6) // 4
    context = ext.NetworkContext(attention_mask=blocks[:, None] >= blocks)
    whole = network(text, batch.alpha(1), context=context)
    last_block, cached = calls[-1]
    assert torch.equal(last_block, text[:, 4:])
    torch.testing.assert_close(cached.hidden, whole.hidden[:, 4:])


def test_the_causal_llama_samples_alike_with_and_without_its_caches():
    network = llama(causal=True)
    batch = ext.SampleBatch(torch.arange(8), 9, VOCABULARY, [0, 1], given=((0, 4, 1),))
    *_, cached = ext.Autoregressive.sampler().sample(network, batch)
    network.new_caches = lambda length: []
    *_, uncached = ext.Autoregressive.sampler().sample(network, batch)
    assert torch.equal(cached, uncached)


def test_a_further_argument_reaches_the_network_through_prompts():
    network = llama()
    given = (torch.arange(6) < 2).expand(2, 6)
    prompted = with_prompts(network, replace(batch_of(TOKENS), given=given))
    shallow = network(TOKENS, ALPHA, 1).hidden[:, 2:]
    assert torch.equal(prompted(TOKENS, ALPHA, 1).hidden[:, 2:], shallow)
    assert torch.equal(prompted(TOKENS, ALPHA, depth=1).hidden[:, 2:], shallow)
    assert not torch.equal(prompted(TOKENS, ALPHA).hidden[:, 2:], shallow)
