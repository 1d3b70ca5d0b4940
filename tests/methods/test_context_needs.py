"""Methods and samplers get the context that they ask for, through every wrapper, or are refused."""

from dataclasses import replace

import pytest
import torch

from duo_scale import ext
from duo_scale.errors import UserError
from duo_scale.methods.prompts import with_prompts
from duo_scale.models.dit import CausalTransformer, DiT
from duo_scale.models.transformer_xl import TransformerXLNetwork
from tests.oracles import batch_of, doubles
from tests.workbench import settings

SHAPE = ext.DiTShape(width=8, blocks=1, heads=2, time_width=4, dropout=0)
VOCABULARY = ext.Vocabulary(6, mask=5)
CLEAN = torch.tensor([[0, 1, 2, 3, 4, 0]])
IS_PROMPT = torch.tensor([[True, True, True, False, False, False]])
PROMPTED = replace(batch_of(CLEAN), given=IS_PROMPT)

PLUGIN = """
import torch

from duo_scale import ext


@ext.register("masking")
class Masking(ext.UniformDiffusion):
    needs_context = ("attention_mask",)

    def loss(self, model, batch):
        places = torch.arange(batch.tokens.shape[1])
        alpha = ext.linear_alpha(batch.time)
        context = ext.NetworkContext(
            attention_mask=places[:, None] // 4 >= places // 4,
            token_alpha=alpha[:, None].expand(batch.tokens.shape),
        )
        logits = model(batch.tokens, alpha, context=context)
        return logits.row_losses(ext.cross_entropy, batch.tokens, alpha, row_weights=batch.weights)


@ext.register("caching")
class Caching(ext.Sampler):
    needs_context = ("caches",)

    def sample(self, model, batch):
        context = ext.NetworkContext(caches=model.new_caches(batch.length))
        tokens = batch.impose(batch.noise.integers("start", batch.vocabulary.size, batch.length))
        for block in tokens.chunk(2, 1):
            model(block, batch.alpha(1), context=context)
            yield tokens
        assert context.cached_tokens == batch.length
"""


def test_prompts_and_mdlm_pass_on_every_further_argument():
    calls = []

    class Recording(DiT):
        def forward(self, tokens, alpha, *arguments, **options):
            calls.append((tokens, alpha, arguments, options))
            return super().forward(tokens, alpha)

    class RecordingShape(ext.DiTShape):
        def build(self, vocabulary, causal):
            return Recording(SHAPE, vocabulary)

    network = ext.MaskedDiffusion(vocabulary=VOCABULARY, architecture=RecordingShape()).network()
    context = ext.NetworkContext(positions=torch.arange(6))
    logits = with_prompts(network, PROMPTED)(0 * CLEAN + 5, doubles(0.3), "more", context=context, label=7)
    ((tokens, alpha, arguments, options),) = calls
    assert tokens.tolist() == [[0, 1, 2, 5, 5, 5]] and alpha.tolist() == [1]
    assert arguments == ("more",) and options["context"] is context and options["label"] == 7
    assert torch.equal(logits.scored, ~IS_PROMPT)


def test_prompts_know_a_causal_network_by_its_method_and_not_by_its_arguments():
    class OwnNetwork(ext.Autoregressive):
        def network(self):
            return TransformerXLNetwork(SHAPE, 6, segment=4)

    next_is_response = [[False, False, True, True, True, False]]
    for network in (OwnNetwork().network(), CausalTransformer(SHAPE, 6)):
        with torch.no_grad():
            logits = with_prompts(network, PROMPTED)(CLEAN, network.new_caches(6))
        assert logits.scored.tolist() == next_is_response
    by_keyword = with_prompts(DiT(SHAPE, 6), PROMPTED)(CLEAN, alpha=doubles(0.3))
    assert torch.equal(by_keyword.scored, ~IS_PROMPT)


def test_a_method_that_brings_its_own_network_is_checked_too():
    class Positioned(ext.Autoregressive):
        needs_context = ("positions", "caches")

        def network(self):
            return TransformerXLNetwork(SHAPE, 6, segment=4)

    with pytest.raises(UserError, match=r"the method Positioned needs .* caches and positions"):
        Positioned().network()


@pytest.mark.parametrize("needed", ["positions", ("mask",)])
def test_needs_that_name_no_field_are_refused(needed):
    class Mistaken(ext.UniformDiffusion):
        needs_context = needed

    with pytest.raises(UserError, match="must be a tuple of names from attention_mask, caches"):
        Mistaken(vocabulary=VOCABULARY, architecture=SHAPE).network()


@pytest.fixture
def plugin(bench):
    path = bench.folder / "needy.py"
    path.write_text(PLUGIN)
    return path


@pytest.mark.parametrize(
    ("chosen", "needed_by", "field"),
    [
        ({"objective__kind": "masking"}, "the method masking", "attention_mask"),
        ({"evaluate__samplers": "[caching]"}, "the sampler caching", "caches"),
    ],
)
def test_a_network_that_lacks_a_field_is_refused_before_training(bench, plugin, chosen, needed_by, field):
    options = settings(plugins=plugin, model__mixing=3, **chosen)
    error = bench.run("reproduce", bench.recipe, "--on", "local", *options).err
    assert f"{needed_by} needs a network that honours the context's {field}, and the network dit" in error
    assert not bench.registry.names()


def test_a_plugin_trains_and_samples_with_a_context_and_its_calls_are_counted(bench, plugin):
    bench.json("train", bench.recipe, "--on", "local", *settings(plugins=plugin, objective__kind="masking"))
    result = bench.json("sample", "tiny", "--sampler", "caching", "--count", 1, "--on", "local")
    assert result["network_calls"] == 2
