"""The walk from noise to text that all discrete diffusions share."""

from collections.abc import Iterator
from itertools import pairwise

from duo_scale.diffusion.noise import Noise
from duo_scale.sampling.base import SampleBatch, Sampler


class Ancestral(Sampler):
    def moves(self, batch: SampleBatch) -> list[tuple[float, float]]:
        """α_t and α_s of each step."""
        return list(pairwise(batch.levels))

    def sigma(self, alpha_t: float, alpha_s: float) -> float:
        """The chance that a step puts noise back on a token."""
        return 0.0

    def walk(self, batch: SampleBatch) -> Iterator[tuple[float, float, Noise]]:
        """Yields α_t, α_s and the noise of each step. The noise is on the host."""
        noise = batch.on_host.noise
        for step, (alpha_t, alpha_s) in enumerate(self.moves(batch)):
            yield alpha_t, alpha_s, noise.branch(f"{step}")
