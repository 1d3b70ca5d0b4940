"""Cutting distributions to their nucleus without sorting them.

The nucleus is the fewest likeliest tokens that hold `top_p` of p, and of equally likely tokens the lowest ids
come first. Its edge is found by a radix select: a histogram of p over the leading bits of the logits shows
which bits the edge has, and the next histogram does the same for the next bits. With GPT-2's vocabulary that
is one histogram for bfloat16 and two for float32. No shape or loop depends on the values, so flat and peaked
distributions cost the same, and nothing is read from the device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Probabilities cut at once: few enough for a CPU's cache, and enough to outlast a GPU's launches.
PIECE_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LEAST_DIGIT_BITS = 7


def cut_to_nucleus(p: Tensor, logits: Tensor, top_p: float) -> Tensor:
    """Overwrites `p` [n, K] with its nucleus, which adds up to 1. `logits` give the tokens' order."""
    rows = max(1, PIECE_ELEMENTS[p.device.type] // max(p.shape[1], 2**_LEAST_DIGIT_BITS))
    for piece, piece_logits in zip(p.split(rows), logits.split(rows), strict=True):
        piece.mul_(_is_in_nucleus(piece, _sort_keys(piece_logits), top_p))
        piece.mul_(piece.sum(-1, keepdim=True).reciprocal())
    return p


def _sort_keys(logits: Tensor) -> Tensor:
    """Returns integers of the logits' own width that rise as the logits fall. Both zeros get the key 0."""
    bits = logits.view(_INTEGERS[logits.element_size()])
    magnitude = bits & torch.iinfo(bits.dtype).max
    return magnitude.mul_(bits.sign()).neg_()


def _is_in_nucleus(p: Tensor, keys: Tensor, top_p: float) -> Tensor:
    """Overwrites `keys` with 1 in the nucleus and 0 outside it."""
    edge, share = _find_edge(p, keys, top_p)
    # Comparisons are made in place, as a CPU does not vectorise those that return booleans.
    ties_so_far = keys.clone().eq_(edge).cumsum(-1, dtype=torch.int32)
    # Rounding can put the edge at a key that holds no mass, and then its share is 0/0.
    ties_kept = (share.nan_to_num(1.0) * ties_so_far[:, -1:]).ceil().int()
    # After the last tie that is kept, a token must be strictly likelier than the edge.
    return keys.add_(ties_so_far.gt_(ties_kept).to(keys.dtype)).le_(edge)


def _find_edge(p: Tensor, keys: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns the key [n, 1] at which the mass reaches `top_p`, and the share of that key's mass it takes."""
    key_bits = 8 * keys.element_size()
    # A histogram with many more bins than there are tokens would cost more than another pass.
    passes = math.ceil(key_bits / max(p.shape[1].bit_length(), _LEAST_DIGIT_BITS))
    digit_bits = math.ceil(key_bits / passes)
    bins = 2**digit_bits
    group_size = 2 ** (digit_bits // 2)

    # The keys are signed, so the first histogram is centred on 0.
    first_bin = torch.full((len(p), 1), -bins // 2, device=p.device)
    missing = p.new_full((len(p), 1), top_p)
    for shift in reversed(range(0, key_bits, digit_bits)):
        leading = keys >> shift if shift else keys
        digits = leading - first_bin
        if shift + digit_bits < key_bits:
            # Tokens outside the last pass's bin weigh nothing. They stay spread over the bins, as a GPU's
            # additions to any one bin take turns.
            p = (digits >> digit_bits).eq_(0).double().mul_(p)
            digits &= bins - 1

        # A running sum cannot be vectorised, so the bins are searched in groups, and then within one group.
        histogram = p.new_zeros(len(p), bins).scatter_add_(-1, digits, p).unflatten(1, (-1, group_size))
        group, missing, _ = _reach(histogram.sum(-1), missing)
        within = histogram.gather(1, group[:, :, None].expand(-1, -1, group_size))[:, 0]
        place, missing, mass = _reach(within, missing)
        edge = first_bin + group * group_size + place
        first_bin = edge << digit_bits
    return edge.to(keys.dtype), missing / mass


def _reach(masses: Tensor, missing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the bin [n, 1] in which `masses` add up to `missing`, what it must add, and its whole mass."""
    mass_before = F.pad(masses.cumsum(-1), (1, 0))
    # Rounding may leave all the bins together just short of what is missing.
    missing = missing.minimum(mass_before[:, -1:])
    found = (torch.searchsorted(mass_before, missing) - 1).clamp_(0, masses.shape[1] - 1)
    below = mass_before.gather(-1, found)
    return found, missing - below, mass_before.gather(-1, found + 1) - below
