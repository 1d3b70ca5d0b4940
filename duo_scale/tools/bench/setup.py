"""What is measured: the paper's network and settings, on random tokens.

The settings are plain stand-ins for the `owt` recipe's, as tests/bare must run without pydantic. A test
holds them to the recipe.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from duo_scale.diffusion.schedule import linear_levels
from duo_scale.methods.base import Batch
from duo_scale.methods.dcd import Dcd
from duo_scale.methods.duo import Duo
from duo_scale.models.dit import DiT, DiTShape
from duo_scale.models.network import Cost
from duo_scale.runtime.hardware import Numerics, fastest_precision
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.training.batches import Share

# On a GPU these are few enough rows for the baseline's tensors of tokens × K to fit as well.
ROWS = {"cpu": 2, "cuda": 16}


def _window(*gamma: float) -> Any:
    return SimpleNamespace(alpha=None, t=None, gamma=gamma)


CURRICULUM: Any = SimpleNamespace(
    steps=500_000, schedule="constant", tau=0.001, final_tau=0.0, window=_window(-3.55, -1.85)
)
OPTIMIZATION: Any = SimpleNamespace(
    steps=1_000_000, lr=3e-4, warmup=2500, betas=(0.9, 0.999), weight_decay=0.0, clip=1.0, ema=0.9999
)
DISTILLATION: Any = SimpleNamespace(window=_window(-4, -1), kl="student-teacher", delta=1 / 512)
LEVELS = linear_levels(32)


@dataclass(frozen=True)
class Setup:
    """The device, the batch and the network that a case is measured on."""

    device_type: str
    rows: int
    repeats: int = 3
    length: int = 1024
    vocabulary: int = 50258
    width: int = 768
    blocks: int = 12
    heads: int = 12
    precision: str = "auto"
    compile: str = "auto"

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type)

    @property
    def numerics(self) -> Numerics:
        precision = fastest_precision(self.device) if self.precision == "auto" else self.precision
        return Numerics.choose(self.device, precision, self.compile)

    @property
    def shape(self) -> DiTShape:
        return DiTShape(width=self.width, blocks=self.blocks, heads=self.heads)

    @property
    def method(self) -> Duo:
        return Duo(curriculum=CURRICULUM, vocabulary=Vocabulary(self.vocabulary), architecture=self.shape)

    @property
    def distiller(self) -> Dcd:
        return Dcd(method=self.method, **vars(DISTILLATION))

    def flops_of(self, cost: Cost) -> float:
        with torch.device("meta"):
            return self.method.network().flops_of(cost, self.length)

    def sample_batch(self, levels: list[float]) -> SampleBatch:
        return SampleBatch(
            torch.arange(self.rows, device=self.device), self.length, self.method.vocabulary, levels
        )

    def network(self, seed: int = 0) -> DiT:
        """Returns a network with no tensor at zero, as in a run that is under way."""
        torch.manual_seed(seed)
        network = DiT(self.shape, self.vocabulary)
        for parameter in network.parameters():
            if not parameter.any():
                torch.nn.init.uniform_(parameter, -0.02, 0.02)
        return network

    def frozen_network(self, numerics: Numerics, seed: int = 0) -> DiT:
        network = self.network(seed)
        return network.for_inference(network.state_dict(), self.device, numerics)

    def batch(self, step: int) -> Batch:
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(self.vocabulary, (self.rows, self.length), generator=generator)
        return Share.of(self.rows, 0, 1, self.rows).split(tokens, 0, step, self.device)[0]
