"""SEDD's bounds: the same two processes, with a network that gives log scores in place of logits."""

from duo_scale.diffusion import absorbing, uniform
from duo_scale.models.head import TokenLoss
from duo_scale.objectives.duo import UniformBound
from duo_scale.objectives.mdlm import MaskedBound


class AbsorbingScoreBound(MaskedBound):
    _loss: TokenLoss = staticmethod(absorbing.score_entropy)


class UniformScoreBound(UniformBound):
    _loss: TokenLoss = staticmethod(uniform.score_entropy)
    _reconstruction: TokenLoss = staticmethod(uniform.score_reconstruction)
