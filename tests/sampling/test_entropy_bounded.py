"""The entropy-bounded sampler, on a source that it can draw exactly."""

import pytest
import torch

from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.entropy_bounded import EntropyBounded
from tests.oracles import IgnoresItsInput, assert_drawn_from, assert_rate, doubles, zipf

MASK = 2


class Repeats:
    """The perfect denoiser of rows that are one coin's toss, repeated."""

    vocabulary = 3

    def __call__(self, tokens, alpha):
        seen = torch.stack([(tokens == side).any(1) for side in (0, 1)], -1).double()
        hidden = seen[:, None].expand(-1, tokens.shape[1], -1)
        weight = torch.stack([doubles(50, 0), doubles(0, 50), doubles(0, 0)])
        return Logits(hidden, *pad_vocabulary(weight, weight.new_zeros(3)), 3)


def draw(network, sampler, steps=8, is_masked=True, **options):
    vocabulary = Vocabulary(network.vocabulary, mask=MASK)
    batch = SampleBatch(
        torch.arange(2000), 6, vocabulary, [0.0] * steps + [1.0], is_masked=is_masked, **options
    )
    return list(sampler.sample(network, batch))


def test_it_spends_a_call_on_the_doubtful_token_and_one_on_all_the_rest():
    first, last = draw(Repeats(), EntropyBounded())
    assert ((first != MASK).sum(1) == 1).all()
    assert (last == last[:, :1]).all()
    assert_rate(last[:, 0] == 1, 0.5)
    (only,) = draw(Repeats(), EntropyBounded(), given=((1,),))
    assert (only == 1).all()


@pytest.mark.parametrize(("bound", "calls"), [(0, 6), (0.69, 6), (0.7, 3), (1.4, 2), (3.5, 1)])
def test_a_call_keeps_tokens_whose_entropies_less_the_largest_are_within_the_bound(bound, calls):
    coin = IgnoresItsInput(doubles(0.5, 0.5))
    assert len(draw(coin, EntropyBounded(bound=bound), is_masked=False)) == calls


def test_the_last_call_allowed_keeps_everything_and_the_marginals_hold():
    pi = zipf(7)
    states = draw(IgnoresItsInput(pi), EntropyBounded(), steps=2, is_masked=False)
    assert len(states) == 2
    assert_drawn_from(states[-1], pi)


def test_cooling_lowers_the_temperature_as_tokens_are_kept():
    pi = zipf(7)
    last = draw(IgnoresItsInput(pi), EntropyBounded(bound=0, cooling=0.4), is_masked=False)[-1]
    assert_drawn_from(last[:, 0], pi)
    assert_drawn_from(last[:, 5], pi.square() / pi.square().sum())
