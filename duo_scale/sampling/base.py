"""What evaluation asks of a sampler."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from duo_scale.config.components import Component
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import LEAST_ALPHA
from duo_scale.models.network import Cost

# Marks a position of a given text that is still to be drawn.
FREE = -1

# Most networks give logits of the clean token. SEDD's give log scores, and Diffusion-LM's an embedding.
Output = Literal["logits", "scores", "embeddings"]


class Vocabulary(NamedTuple):
    """The number of token ids that a network has, and the special ones among them."""

    size: int
    bos: int = 0
    mask: int = 0
    eos: int = 0
    # How often the training text has each token, for a method that `needs_counts`.
    counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class SampleBatch:
    """A batch of samples to draw."""

    indices: Tensor  # each sample's number, which with the seed decides its noise
    length: int
    vocabulary: Vocabulary
    # The values of α to pass through, ending in 1.
    levels: list[float]
    # The start of each sample, or one start for them all, with FREE in the gaps.
    given: tuple[tuple[int, ...], ...] = ((),)
    seed: int = 0
    top_p: float = 1.0
    greedy_tail: bool = False
    # What a sample holds after it has drawn this token is thrown away.
    stop: int | None = None
    # Like `top_p` it applies to the network's p. At 0, p is its likeliest token.
    temperature: float = 1.0
    # Whether the method's noise is `vocabulary.mask`.
    is_masked: bool = False
    # The length of the rows that the network was trained on, if the sample is to go on beyond that.
    row_length: int | None = None

    @property
    def noise(self) -> Noise:
        return Noise.for_rows(self.indices, self.seed, "sample")

    @functools.cached_property
    def on_host(self) -> "SampleBatch":
        """The same batch on the CPU. Its noise tells which tokens need logits, with no wait for a GPU."""
        return replace(self, indices=self.indices.cpu())

    @functools.cached_property
    def fixed(self) -> Tensor:
        """The given tokens, [rows or 1, length], with FREE wherever a token is to be drawn."""
        padded = [(*start, *[FREE] * (self.length - len(start))) for start in self.given]
        return self.indices.new_tensor(padded)

    def impose(self, tokens: Tensor) -> Tensor:
        """Returns `tokens` with the prompt or the text to infill put in its place."""
        return torch.where(self.fixed == FREE, tokens, self.fixed)

    def masked(self) -> Tensor:
        """Returns rows of masks between BOS and EOS, with the given text in its place."""
        tokens = self.indices.new_full((len(self.indices), self.length), self.vocabulary.mask)
        tokens[:, 0] = self.vocabulary.bos
        tokens[:, -1] = self.vocabulary.eos
        return self.impose(tokens)

    def has_stopped(self, tokens: Tensor) -> Tensor:
        """Marks each row from its first drawn `stop` on. `tokens` may be only the start of the rows."""
        if self.stop is None:
            return torch.zeros_like(tokens, dtype=torch.bool)
        is_drawn = self.fixed[:, : tokens.shape[1]] == FREE
        return (is_drawn & (tokens == self.stop)).cumsum(1) > 0

    def alpha(self, level: float) -> Tensor:
        """Returns a noise level as a network takes it: once for each row."""
        return torch.full_like(self.indices, max(level, LEAST_ALPHA), dtype=torch.float64)


class Sampler(Component):
    """A way to draw text, which `--sampler` or `evaluate.samplers` chooses."""

    role = "sampler"
    # The processes that it is made for. A method of another process may still ask for it.
    processes: ClassVar[tuple[str, ...]] = ("uniform",)
    # What the network must give, or None if logits and scores both do.
    reads: ClassVar[Output | None] = "logits"

    @property
    def needs_context(self) -> Collection[str]:
        """The fields of a NetworkContext that `sample` gives the network. A subclass may assign a tuple."""
        return ()

    @abstractmethod
    def sample(self, model: Any, batch: SampleBatch) -> Iterator[Tensor]:
        """Yields tokens [rows, length] after each network call."""

    def calls(self, batch: SampleBatch) -> int:
        """Returns how often `sample` yields."""
        return len(batch.levels) - 1

    def cost(self, batch: SampleBatch) -> Cost:
        """Returns the work of drawing one row, for `plan`."""
        return Cost(self.calls(batch), self.calls(batch))


class AncestralSampler(Sampler):
    """The steps from noise to text that the samplers of discrete diffusion share."""

    def moves(self, batch: SampleBatch) -> list[tuple[float, float]]:
        """Returns α_t and α_s of each step."""
        return list(pairwise(batch.levels))

    def sigma(self, alpha_t: float, alpha_s: float) -> float:
        """Returns the chance that a step puts noise back on a token."""
        return 0.0

    def walk(self, batch: SampleBatch) -> Iterator[tuple[float, float, Noise]]:
        """Yields α_t, α_s and the noise of each step. The noise is on the host."""
        noise = batch.on_host.noise
        for step, (alpha_t, alpha_s) in enumerate(self.moves(batch)):
            yield alpha_t, alpha_s, noise.branch(f"{step}")
