import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from duo_scale.config.training import Curriculum, Window
from duo_scale.diffusion.duality import discrete_level, gamma_for, signal
from duo_scale.diffusion.noise import Noise, splitmix
from duo_scale.diffusion.schedule import GaussianWindow, temperature
from duo_scale.errors import UserError
from tests.oracles import GPT2, assert_same_distribution, doubles, noise_for, reference


@pytest.mark.parametrize("case", reference("duality.jsonl"), ids=lambda case: f"{case['K']}-{case['gamma']}")
def test_operator_matches_the_reference(case):
    alpha, slope = discrete_level(signal(doubles(case["gamma"])), case["K"])
    assert alpha.item() == pytest.approx(case["alpha"], abs=1e-12)
    assert slope.item() == pytest.approx(case["dalpha_dmu"], abs=1e-12)


def test_operator_for_two_tokens_has_a_closed_form():
    mu = torch.linspace(0, 9, 10_001, dtype=torch.float64)
    torch.testing.assert_close(discrete_level(mu, 2)[0], torch.erf(mu / 2), atol=1e-13, rtol=0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 2_000_000), st.floats(1e-4, 1 - 1e-6))
def test_operator_can_be_inverted_for_any_vocabulary(vocabulary, alpha):
    mu = signal(doubles(gamma_for(alpha, vocabulary)))
    assert discrete_level(mu, vocabulary)[0].item() == pytest.approx(alpha, abs=1e-11)
    assert discrete_level(doubles(0), vocabulary)[0].item() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (Window(alpha=(0.05, 0.95)), (0.05, 0.95)),
        (Window(t=(0.03, 0.15)), (0.037, 0.92)),
        (Window(t=(0.03, 0.15), linear_in="signal"), (0.006, 0.41)),
        (Window(gamma=(-3.55, -1.85)), (0.0493, 0.9455)),
    ],
)
def test_windows_span_the_known_levels_and_know_their_slope(window, expected):
    solved = GaussianWindow(window, 50257)
    assert solved.alpha_range == pytest.approx(expected, rel=0.01, abs=5e-4)
    u, step = doubles(0.1, 0.5, 0.9), 1e-6
    numerical = (solved.at(u + step).alpha - solved.at(u - step).alpha) / (2 * step)
    level = solved.at(u)
    torch.testing.assert_close(level.slope, numerical, rtol=1e-6, atol=0)
    torch.testing.assert_close((level.mu * level.sigma) ** 2 + level.sigma**2, torch.ones_like(u))


@pytest.mark.parametrize("window", [Window(gamma=(-30, -2)), Window(gamma=(-2, 90)), Window(t=(1e-5, 0.5))])
def test_a_window_that_reaches_an_end_is_refused(window):
    with pytest.raises(UserError, match="impossible"):
        GaussianWindow(window, GPT2)


@pytest.mark.parametrize(
    ("schedule", "final", "at_a_quarter"),
    [
        ("constant", 0, 0.1),
        ("linear", 0, 0.075),
        ("log-linear", 1e-5, 0.01),
        ("cosine", 0.02, 0.02 + 0.04 * (1 + math.sqrt(0.5))),
    ],
)
def test_temperature_schedules(schedule, final, at_a_quarter):
    curriculum = Curriculum(steps=100, schedule=schedule, tau=0.1, final_tau=final)
    values = [temperature(curriculum, step) for step in (0, 25, 100, 10**6)]
    assert values == pytest.approx([0.1, at_a_quarter, 0, 0])
    assert temperature(curriculum, 99) > 0


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [value % 2**64 for value in splitmix(1234567, torch.arange(3)).tolist()] == published


def test_noise_belongs_to_its_row_and_is_independent_of_all_other_noise():
    everything = noise_for(64).uniform("a", 1000)
    assert torch.equal(Noise.for_rows(torch.tensor([40, 7]), 0).uniform("a", 1000), everything[[40, 7]])
    assert_same_distribution(everything, torch.linspace(0, 1, 64_000))
    others = [
        noise_for(64).uniform("b", 1000),
        noise_for(64, seed=1).uniform("a", 1000),
        noise_for(64).branch("a").uniform("a", 1000),
        everything.roll(1, 0),
        everything.roll(1, 1),
    ]
    for other in others:
        assert abs(torch.corrcoef(torch.stack([everything.flatten(), other.flatten()]))[0, 1]) < 0.016
