"""Blocks, for the DiT and for a causal model of transformers, against what must hold exactly."""

import itertools
from dataclasses import replace

import pytest
import torch

from duo_scale.config.training import Curriculum
from duo_scale.diffusion.noise import Noise
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.duo import Duo
from duo_scale.methods.mdlm import MaskedDiffusion
from duo_scale.methods.moment_matching import MomentMatching
from duo_scale.methods.prompts import Prompted, without_some_prompts
from duo_scale.methods.udlm import Udlm, UniformDiffusion
from duo_scale.models.dit import DiTShape
from duo_scale.models.hf_causal import HfCausal
from duo_scale.models.parameters import assign_parameters
from duo_scale.runtime.hardware import Numerics
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.psi import Psi
from tests.oracles import assert_mean, assert_rate, batch_of
from tests.sources import FAMILIES, source_model

DIT = DiTShape(width=16, blocks=2, heads=2, time_width=8, dropout=0)
VOCABULARY = Vocabulary(12, bos=0, mask=11, eos=0)
EITHER_PROCESS = pytest.mark.parametrize("kind", [Udlm, MaskedDiffusion])
EITHER_NETWORK = pytest.mark.parametrize("family", ["dit", "gpt2", "llama"])


def converted(kind, family, vocabulary=VOCABULARY, lora=0, **settings):
    """Returns a method, its network, and the source model of any but a DiT."""
    if family == "dit":
        method = kind(vocabulary=vocabulary, architecture=DIT, **settings)
        torch.manual_seed(0)
        network = method.network()
        for parameter in network.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        return method, network.eval(), None
    model_type, changes = FAMILIES[family]
    # A mask is a token that the source lacks.
    source = source_model(model_type, **changes | {"vocab_size": vocabulary.size - kind.has_mask_token})
    architecture = HfCausal(source=family, config=source.config.to_json_string(), lora=lora)
    method = kind(vocabulary=vocabulary, architecture=architecture, **settings)
    network = method.network()
    weights = network.starting_weights(iter(source.state_dict().items()), torch.Generator().manual_seed(0))
    assign_parameters(network, dict(weights))
    return method, network.eval(), source


def rows(count, length, seed=0):
    tokens = torch.randint(1, 11, (count, length), generator=torch.Generator().manual_seed(seed))
    tokens[:, 0] = 0
    return tokens


def sample(method, network, count=4, length=11, steps=3, sampler=None, **options):
    levels = method.sampling_levels(steps)
    batch = SampleBatch(torch.arange(count), length, method.vocabulary, levels, **options)
    with torch.no_grad():
        return list(method.row_sampler(sampler).sample(network, batch))


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_of_one_are_the_source_model(family):
    method, network, source = converted(Udlm, family, block=1, lora=2 if family == "qwen3" else 0)
    (row,) = tokens = rows(1, 7)
    exact = source(tokens, labels=tokens).loss * 6 / 7
    _, bounds = Prompted(method.bound("strict")).loss(network, batch_of(row.expand(3000, -1)))
    assert_mean(bounds, exact)
    assert bounds.std() / len(bounds) ** 0.5 < 0.05 * exact

    drawn = sample(method, network, steps=1, temperature=0, given=((0, 5, 3),))[-1]
    greedy = torch.tensor([[0, 5, 3]])
    while greedy.shape[1] < 11:
        greedy = torch.cat([greedy, source(greedy).logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(drawn, greedy.expand(4, -1))


@torch.no_grad()
def test_masked_blocks_of_one_are_the_source_model():
    method, network, source = converted(MaskedDiffusion, "llama", block=1)
    (row,) = tokens = rows(1, 7)
    _, bounds = Prompted(method.bound("strict")).loss(network, batch_of(row.expand(3000, -1)))
    assert_mean(bounds, source(tokens, labels=tokens).loss * 6 / 7)


@EITHER_PROCESS
@pytest.mark.parametrize("block", [9, 16])
def test_one_block_has_the_bound_of_the_whole_row(kind, block):
    whole, plain, _ = converted(kind, "dit")
    method, network, _ = converted(kind, "dit", block=block)
    batch = batch_of(rows(6, 9))
    for protocol in ("paper", "strict"):
        found = Prompted(method.bound(protocol)).loss(network, batch)
        torch.testing.assert_close(found, whole.bound(protocol).loss(plain, batch), rtol=1e-4, atol=1e-5)


def test_one_block_has_the_curriculum_of_the_whole_row():
    curriculum = Curriculum(steps=5, tau=0.05)
    whole, plain, _ = converted(Duo, "dit", curriculum=curriculum)
    method, network, _ = converted(Duo, "dit", curriculum=curriculum, block=9)
    batch = batch_of(rows(6, 9))
    torch.testing.assert_close(
        Prompted(method).loss(network, batch), whole.loss(plain, batch), rtol=1e-4, atol=1e-5
    )


@torch.no_grad()
@EITHER_PROCESS
@pytest.mark.parametrize("family", ["dit", "gpt2"])
def test_the_bound_is_a_true_one(kind, family):
    """Over all the rows that there are, the likelihoods that it vouches for add up to at most 1."""
    size = 2 + kind.has_mask_token
    method, network, _ = converted(
        kind, family, Vocabulary(size, bos=0, mask=2, eos=0), block=3 if family == "gpt2" else 2
    )
    starts = [0] if family != "dit" else [0, 1]
    total = 0.0
    for row in itertools.product(starts, *[[0, 1]] * 2):
        _, bounds = Prompted(method.bound("strict")).loss(network, batch_of(torch.tensor([row] * 2000)))
        error = bounds.std() / len(bounds) ** 0.5
        total += float(torch.exp(-3 * (bounds.mean() + 2 * error)))
    assert 0.2 < total < 1


def hidden(network, clean, noisy):
    return network.block_layout.predict(network, clean, noisy, torch.full(noisy.shape, 0.5)).hidden


@torch.no_grad()
@EITHER_NETWORK
def test_a_block_sees_the_clean_blocks_before_it_and_its_own_noise(family):
    _, network, _ = converted(Udlm, family, block=3)
    clean = rows(1, 11)
    noisy = rows(1, 11, seed=1)
    before = hidden(network, clean, noisy)
    blocks = torch.arange(11) // 3
    # The first token is given to a shifted layout, whose output there is never read.
    is_read = torch.arange(11) >= network.block_layout.shift
    for position in range(1, 11):
        change = torch.arange(11) == position

        def moved(after):
            return ((after - before)[0].abs().amax(-1) > 1e-6) & is_read

        assert torch.equal(moved(hidden(network, clean + change, noisy)), blocks > blocks[position])
        by_noise = moved(hidden(network, clean, noisy + change))
        assert not by_noise[blocks != blocks[position]].any()
        others = (blocks == blocks[position]) & ~change & is_read
        assert by_noise[others].all()


@EITHER_PROCESS
@EITHER_NETWORK
def test_a_later_block_never_changes_an_earlier_blocks_loss(kind, family):
    method, network, _ = converted(kind, family, block=3)
    bound = Prompted(method.bound("strict"))
    tokens = rows(5, 11)
    _, of_the_start = bound.loss(network, batch_of(tokens[:, :6]))
    given = (torch.arange(11) >= 6).expand(5, -1)
    for rest in (tokens[:, 6:], tokens[:, 6:].flip(1)):
        batch = replace(batch_of(torch.cat([tokens[:, :6], rest], 1)), given=given)
        torch.testing.assert_close(bound.loss(network, batch)[1] * 11, of_the_start * 6, rtol=1e-4, atol=1e-4)


def test_blocks_after_a_responses_end_cost_nothing():
    method, network, _ = converted(Udlm, "gpt2", block=3)
    bound = Prompted(method.bound("strict"))
    tokens = torch.tensor([[0, 4, 0, 5, 0, 0, 0, 0, 0, 0, 0]] * 8)
    given = (torch.arange(11) < 3).expand(8, -1)
    _, whole = bound.loss(network, replace(batch_of(tokens), given=given))
    _, start = bound.loss(network, replace(batch_of(tokens[:, :6]), given=given[:, :6]))
    assert start.abs().min() > 0
    torch.testing.assert_close(whole * 11, start * 6, rtol=1e-4, atol=1e-4)


@EITHER_PROCESS
@EITHER_NETWORK
def test_cached_and_uncached_samples_agree(kind, family, monkeypatch):
    method, network, _ = converted(kind, family, block=3)
    given = (0, 4), (0, 4, 5, 6, 7), (0,), (0, 2, 2, 2)
    cached = sample(method, network, given=given)
    assert len(cached) == 4 * 3 and len(cached[-1].unique()) > 3
    assert all(
        row[: len(start)] == list(start) for row, start in zip(cached[-1].tolist(), given, strict=True)
    )
    # A row's sample does not depend on the other rows' prompts.
    assert torch.equal(sample(method, network, given=given[1:2])[-1][1], cached[-1][1])
    monkeypatch.setattr(network, "new_caches", lambda length: [])
    assert torch.equal(torch.stack(sample(method, network, given=given)), torch.stack(cached))


def test_sampling_stops_after_the_block_in_which_every_row_has_ended():
    method, network, _ = converted(Udlm, "gpt2", block=3)
    whole = sample(method, network, count=1, length=30, sampler=Psi())
    stop = int(whole[-1][0, 4])
    stopped = sample(method, network, count=1, length=30, sampler=Psi(), stop=stop)
    assert len(stopped) <= 6 < len(whole)
    assert torch.equal(stopped[-1], whole[len(stopped) - 1])


def test_a_longer_sample_does_not_end_where_every_training_row_did():
    method, network, _ = converted(Udlm, "llama", block=2)
    network.output_layer.linear.bias = torch.nn.Parameter(100.0 * (torch.arange(12) == 0))
    (row,) = sample(method, network, count=1, length=10, steps=1, row_length=6)[-1]
    assert (row != 0).nonzero().flatten().tolist() == [4, 5]
    assert not sample(method, network, count=1, length=6, steps=1)[-1].any()


@EITHER_PROCESS
def test_a_student_that_is_its_teacher_and_its_critic_has_no_gradient(kind):
    method, student, _ = converted(kind, "llama", block=3)
    teacher, critic = (converted(kind, "llama", block=3)[1] for _ in range(2))
    batch = batch_of(rows(4, 11))
    batch = replace(batch, on_host=lambda: batch)
    losses, _ = DistillationLoss(MomentMatching(method=method), teacher, {"critic": critic}).loss(
        student, batch
    )
    losses.sum().backward()
    assert not any(weight.grad.any() for weight in student.parameters())
    assert all(weight.grad.any() for weight in critic.parameters())


def test_whole_prompts_are_dropped_at_the_rate_asked_for():
    method = Udlm(vocabulary=VOCABULARY, prompt_dropout=0.2)
    tokens = torch.tensor([[9, 4, 5, 6, 7]] * 4000)
    given = (torch.arange(5) < 3).expand(4000, -1)
    time = torch.rand(4000)
    batch = Batch(tokens, time, Noise.for_rows(torch.arange(4000), 0), time, given=given)
    trained = without_some_prompts(batch, method).tokens
    assert trained.unique(dim=0).tolist() == [[9, 0, 0, 6, 7], [9, 4, 5, 6, 7]]
    assert_rate(trained[:, 1] == 0, 0.2)


@torch.no_grad()
def test_tied_logits_with_a_large_offset_survive_bfloat16():
    """GPT-2's logits lie near -100."""
    _, network, _ = converted(Udlm, "gpt2", block=2)
    network.body.wte.weight[:, 0] = -10
    stream = torch.randn(1, 50, 16)
    stream[..., 0] = 10
    exact = network.logits(stream).at(slice(None)).log_softmax(-1)
    network.tune(Numerics(torch.bfloat16))
    rounded = network.logits(stream).at(slice(None)).float().log_softmax(-1)
    assert 0 < (rounded - exact).abs().max() < 0.05


def test_a_plugins_own_setting_called_block_keeps_its_meaning():
    class Own(UniformDiffusion):
        block: int = 4

    assert Own(vocabulary=VOCABULARY).block_layout is None
