"""Ψ-samplers, ReMDM, the temperature and the sliding window, against the oracle and their dense forms."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from duo_scale.diffusion.schedule import Ladder, linear_levels
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.sampling.base import FREE, SampleBatch, Vocabulary
from duo_scale.sampling.draws import drawn, probabilities
from duo_scale.sampling.masked import MaskedSampler, MaskedScoreSampler
from duo_scale.sampling.psi import Psi, Remdm
from duo_scale.sampling.uniform import UniformSampler, UniformScoreSampler
from duo_scale.sampling.windows import SlidingWindows, window_starts
from tests import dense
from tests.oracles import IgnoresItsInput, assert_drawn_from, doubles, noise_for, zipf

SCHEDULES = [
    {"eta": 0.2},
    {"eta": 1.0},
    {"schedule": "rescale", "eta": 0.5},
    {"schedule": "loop", "eta": 0.05},
    {"schedule": "loop", "eta": 0.9, "hold": 0.6, "during": (0.2, 0.7)},
    {"schedule": "constant", "kappa": 0.6},
    {"schedule": "constant", "kappa": 0.0},
]
PI, MASK = zipf(6), 6
WITH_MASK = F.pad(PI, (0, 1))


def batch_for(sampler, levels, rows=40, **options):
    size = 6 + isinstance(sampler, MaskedSampler)
    return SampleBatch(torch.arange(rows), 500, Vocabulary(size, 0, MASK), levels, **options)


def oracle_for(sampler):
    return IgnoresItsInput(WITH_MASK + 1e-30 if isinstance(sampler, MaskedSampler) else PI)


@pytest.mark.parametrize("kind", [Psi, Remdm])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("levels", [linear_levels(1), linear_levels(12), Ladder(1000, True).levels(5)])
def test_every_state_has_the_marginal_of_the_forward_process(kind, schedule, levels):
    sampler = kind(**schedule)
    batch, network = batch_for(sampler, levels), oracle_for(sampler)
    clean, noise = (PI, torch.full_like(PI, 1 / 6)) if kind is Psi else (WITH_MASK, torch.eye(7)[MASK])
    # The walk starts from pure noise at α = 0.001, a gap that these draws cannot see.
    for (_, alpha), state in zip(sampler.moves(batch), sampler.sample(network, batch), strict=True):
        assert_drawn_from(state, alpha * clean + (1 - alpha) * noise.double())
    assert alpha == 1 and len(network.inputs) == sampler.calls(batch)


def authors_sigma(schedule, alpha_t, alpha_s):
    eta, room = schedule.get("eta"), (1 - alpha_s) / alpha_t
    match schedule.get("schedule", "cap"):
        case "cap":
            return min(eta, room)
        case "rescale":
            return eta * min(1, room)
        case "loop":
            return eta * (alpha_t == alpha_s)
    return (1 - schedule["kappa"]) * (1 - alpha_s)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(
    ("alpha_t", "alpha_s"), [(0.001, 0.3), (0.4, 0.6), (0.6, 0.6), (0.9, 0.99), (0.99, 1.0)]
)
def test_a_step_draws_from_its_dense_form(schedule, alpha_t, alpha_s):
    def step(sampler, current):
        tokens = torch.full((40, 1000), current)
        logits = oracle_for(sampler)(tokens, None)
        rest = alpha_t, alpha_s, noise_for(40), batch_for(sampler, [])
        if isinstance(sampler, Psi):
            return sampler.step(logits, tokens, *rest)
        tokens, masked = sampler.step(logits, tokens, tokens == MASK, *rest)
        assert torch.equal(masked, tokens == MASK)
        return tokens

    sigma = authors_sigma(schedule, alpha_t, alpha_s)
    kappa = 1 if alpha_s == 1 else max(0, 1 - sigma / (1 - alpha_s))
    for current in (0, 5):
        posterior, clean = (
            dense.posterior(PI, torch.tensor(current), alpha_t, each) for each in (alpha_s, 1)
        )
        expected = kappa * posterior + (1 - kappa) * (alpha_s * clean + (1 - alpha_s) / 6)
        assert_drawn_from(step(Psi(**schedule), current), expected.clamp(min=0))

    sigma, one_hot = min(sigma, (1 - alpha_s) / alpha_t), torch.eye(7, dtype=torch.float64)
    assert_drawn_from(step(Remdm(**schedule), 2), (1 - sigma) * one_hot[2] + sigma * one_hot[MASK])
    lifted = min(1, (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t))
    assert_drawn_from(step(Remdm(**schedule), MASK), lifted * WITH_MASK + (1 - lifted) * one_hot[MASK])


def test_the_loop_holds_alpha_from_45_to_95_percent_of_the_steps():
    sampler = Psi(schedule="loop")
    moves = sampler.moves(batch_for(sampler, linear_levels(1000)))
    renoised = [step for step, move in enumerate(moves) if sampler.sigma(*move)]
    assert (
        renoised[0] in (450, 451)
        and renoised[-1] in (948, 949)
        and {moves[each] for each in renoised} == {(0.9, 0.9)}
    )
    assert all(now <= then for now, then in moves)


@pytest.mark.parametrize(("kind", "plain"), [(Psi, UniformSampler()), (Remdm, MaskedSampler())])
def test_without_new_noise_it_is_the_ancestral_sampler(kind, plain):
    batch, network = batch_for(plain, linear_levels(6), rows=2), oracle_for(plain)
    assert all(map(torch.equal, kind(eta=0).sample(network, batch), plain.sample(network, batch)))


@pytest.mark.parametrize("sampler", [Psi(), Psi(schedule="loop"), Remdm(eta=0.05)], ids=repr)
def test_the_output_layer_sees_only_the_tokens_that_are_priced(sampler, monkeypatch):
    seen, at = [], Logits.at
    monkeypatch.setattr(Logits, "at", lambda self, where: seen.append(len(where)) or at(self, where))
    batch = batch_for(sampler, linear_levels(128), rows=4)
    list(sampler.sample(oracle_for(sampler), batch))
    assert sum(seen) / (4 * 500) == pytest.approx(sampler.cost(batch).head, rel=0.03)
    assert sampler.cost(batch).head < 0.15 * sampler.calls(batch)


@pytest.mark.parametrize("wrong", [{"kappa": 0.5}, {"hold": 0.5}, {"schedule": "constant", "eta": 0.1}])
def test_a_setting_that_the_schedule_ignores_is_refused(wrong):
    with pytest.raises(ValueError, match="has an effect only with"):
        Psi(**wrong)


def true_scores(tokens, alpha):
    marginal = alpha[0] * PI + (1 - alpha[0]) / 6
    return Logits(
        F.one_hot(tokens, 6).double(), *pad_vocabulary((marginal[:, None] / marginal).log(), 0 * PI), 6
    )


@pytest.mark.parametrize("temperature", [0.5, 2])
@pytest.mark.parametrize(
    "sampler",
    [
        UniformSampler(),
        Psi(eta=0.2),
        UniformScoreSampler(),
        MaskedSampler(),
        Remdm(eta=0.2),
        MaskedScoreSampler(),
    ],
    ids=lambda each: each.kind,
)
def test_at_a_temperature_the_oracle_gives_a_power_of_pi(sampler, temperature):
    network = true_scores if isinstance(sampler, UniformScoreSampler) else oracle_for(sampler)
    *_, tokens = sampler.sample(network, batch_for(sampler, linear_levels(6), temperature=temperature))
    assert_drawn_from(tokens, F.normalize(PI ** (1 / temperature), p=1, dim=0))


def test_the_nucleus_is_cut_after_the_temperature_and_zero_is_greedy():
    logits, batch = doubles(0.5, 0.3, 0.2).log()[None], batch_for(None, [])
    assert probabilities(logits, replace(batch, temperature=0.5, top_p=0.85))[0].tolist() == pytest.approx(
        [25 / 34, 9 / 34, 0]
    )
    assert probabilities(logits, replace(batch, temperature=1e-300)).tolist() == [[1, 0, 0]]
    every = IgnoresItsInput(PI.flip(0))(torch.zeros(4, 9), None)
    assert (drawn(every, noise_for(4).uniform("draw", 9), replace(batch, temperature=0)) == 5).all()


@pytest.mark.parametrize(("length", "is_causal"), [*itertools.product([3, 4, 9, 16], [False, True])])
def test_windows_fill_every_gap_from_the_text_before_it(length, is_causal):
    """The stand-in for a sampler counts on from the token before, so any slip in a position shows."""
    chance = random.Random(length)
    for _ in range(30):
        texts = [
            (0, *range(1, prompt + 1), *[FREE] * chance.randint(1, 40))
            for prompt in (chance.randint(0, 40) for _ in range(3))
        ]
        windows, seeds = (
            SlidingWindows(SampleBatch(torch.arange(3), length, Vocabulary(99), [], tuple(texts)), is_causal),
            [],
        )
        for batch in windows:
            rows = batch.fixed.clone()
            for place in range(1, batch.length):
                rows[:, place] = torch.where(rows[:, place] == FREE, rows[:, place - 1] + 1, rows[:, place])
            assert batch.length <= length and not rows[:, 0].any()
            windows.write_back(rows)
            seeds.append(batch.seed)
        assert seeds[0] == 0 and len(set(seeds)) == len(seeds)
        # A row of 3 has no room for context.
        for text, filled in zip(texts, windows.texts, strict=True):
            assert filled == list(range(len(text))) or (length == 3 and FREE not in filled)


def test_each_window_draws_half_a_row():
    assert len(window_starts([0, *[FREE] * 5000], 1024)) == 1 + math.ceil((5000 - 1022) / 511)
