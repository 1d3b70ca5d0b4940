"""SEDD's bounds: the same two processes, with a network that gives log scores in place of logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from duo_scale.config.components import register
from duo_scale.diffusion import absorbing, uniform
from duo_scale.methods.base import Bound, Method
from duo_scale.methods.mdlm import MaskedBound
from duo_scale.methods.udlm import UniformBound, UniformDiffusion
from duo_scale.models.head import TokenLoss
from duo_scale.models.network import Cost
from duo_scale.sampling.masked import MaskedScoreSampler
from duo_scale.sampling.uniform import UniformScoreSampler

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


class AbsorbingScoreBound(MaskedBound):
    """The masked bound, with the score entropy in place of the cross-entropy."""

    _loss: TokenLoss = staticmethod(absorbing.score_entropy)


class UniformScoreBound(UniformBound):
    """The uniform bound, with the score entropy in place of Eq. 5."""

    _loss: TokenLoss = staticmethod(uniform.score_entropy)
    _reconstruction: TokenLoss = staticmethod(uniform.score_reconstruction)


@register("sedd-absorb")
class SeddAbsorb(Method):
    """SEDD with a mask token."""

    title = "SEDD Absorb"
    process = "absorbing"
    output = "scores"
    sampler = MaskedScoreSampler

    def bound(self, protocol: Protocol) -> Bound:
        return AbsorbingScoreBound(self.vocabulary.mask, protocol)

    def scoring_cost(self, protocol: Protocol) -> Cost:
        return Cost(2, 2) if protocol == "strict" else Cost(1, 1)


@register("sedd-uniform")
class SeddUniform(UniformDiffusion):
    """SEDD with uniform noise. DCD needs logits, so it cannot distil this method."""

    title = "SEDD Uniform"
    output = "scores"
    sampler = UniformScoreSampler
    distiller = None

    def bound(self, protocol: Protocol) -> Bound:
        return UniformScoreBound(protocol)
