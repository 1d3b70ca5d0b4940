"""What a plug-in imports: the components to extend, and the pieces that they are built from.

See docs/extending.md. The names in `__all__` are public, and keep working in later releases.
"""

from duo_scale.config.components import register, setting
from duo_scale.config.training import Optimization
from duo_scale.diffusion.absorbing import corrupt as corrupt_absorbing
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import linear_alpha
from duo_scale.diffusion.uniform import corrupt as corrupt_uniform
from duo_scale.evaluation.metrics import Metric, Samples
from duo_scale.methods.autoregressive import Autoregressive
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.methods.distiller import Distiller
from duo_scale.methods.mdlm import MaskedDiffusion
from duo_scale.methods.udlm import UniformDiffusion
from duo_scale.models.context import NetworkContext
from duo_scale.models.dit import DiTShape, Transformer
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache, TimeEmbedding, TokenEmbedding
from duo_scale.models.network import Architecture, Cost, Network, Pretrained
from duo_scale.models.output_layer import OutputLayer
from duo_scale.sampling.base import SampleBatch, Sampler, Vocabulary
from duo_scale.sampling.draws import drawn as draw_tokens
from duo_scale.sampling.draws import token_probabilities
from duo_scale.training.callbacks import Callback, TrainingView
from duo_scale.training.optimizers import GROUPS, Optimizer
from duo_scale.training.schedules import Schedule

__all__ = [
    "GROUPS",
    "Architecture",
    "Autoregressive",
    "Batch",
    "Bound",
    "Callback",
    "Cost",
    "DiTShape",
    "Distiller",
    "KVCache",
    "Logits",
    "MaskedDiffusion",
    "Method",
    "Metric",
    "Network",
    "NetworkContext",
    "Noise",
    "Optimization",
    "Optimizer",
    "OutputLayer",
    "Pretrained",
    "SampleBatch",
    "Sampler",
    "Samples",
    "Schedule",
    "TimeEmbedding",
    "TokenEmbedding",
    "TrainingView",
    "Transformer",
    "UniformDiffusion",
    "Vocabulary",
    "corrupt_absorbing",
    "corrupt_uniform",
    "cross_entropy",
    "draw_tokens",
    "linear_alpha",
    "register",
    "setting",
    "token_probabilities",
]
