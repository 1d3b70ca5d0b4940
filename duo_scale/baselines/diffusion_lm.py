"""Diffusion-LM (Li et al., 2022): Gaussian diffusion on learnt embeddings, which the network regresses.

z = √ᾱ·e + √(1 − ᾱ)·ε, with ᾱ = 1 − √(t + 1e-4). A rounding layer reads the token from z at t = 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from duo_scale import ext

# Where the authors' cap on the last step's noise leaves ᾱ.
_LEAST_SIGNAL = 2e-7
# The network is told t on this scale, as theirs is.
_TIME_SCALE = 1000

# From the table of embeddings: z at time t, and z at time 0.
Latents = Callable[[Tensor], tuple[Tensor, Tensor]]


def _signal(t: Tensor) -> Tensor:
    return (1 - (t + 1e-4).sqrt()).clamp(min=_LEAST_SIGNAL)


def _noised(embedded: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    signal = _signal(t).view(-1, 1, 1)
    return signal.sqrt() * embedded + (1 - signal).sqrt() * noise


class Regressor(ext.Transformer):
    def __init__(self, shape: ext.DiTShape, vocabulary: int, width: int) -> None:
        super().__init__(shape, vocabulary, causal=False)
        self.time = ext.TimeEmbedding(shape.time_width)
        self.up, self.down = (
            nn.Sequential(nn.Linear(given, shape.width), nn.Tanh(), nn.Linear(shape.width, made))
            for given, made in ((width, shape.width), (shape.width, width))
        )
        self.norm = nn.LayerNorm(shape.width)
        # Its weights are the embeddings too. Rounding then needs them large, so they cannot collapse.
        self.output_layer = ext.OutputLayer(width, vocabulary)
        nn.init.normal_(self.output_layer.linear.weight)

    def forward(self, latents: Latents, t: Tensor) -> tuple[Tensor, ext.Logits]:
        """The guess at e, and the rounding's logits. `latents` is called here, where FSDP has the table."""
        rounding = self.logits(t.new_zeros(1, 1, self.width, dtype=torch.float32))
        z_t, z_0 = latents(rounding.weight.float())
        stream, time = self.up(z_t.float()), self.time(_TIME_SCALE * t.float())
        for number in range(len(self.blocks)):
            stream = self.run_block(number, stream, time)
        return self.down(self.norm(stream)).double(), replace(rounding, hidden=z_0.to(rounding.weight.dtype))

    def flops(self, length: int) -> int:
        projections = (*self.up.parameters(), *self.down.parameters())
        return super().flops(length) + 2 * length * sum(each.numel() for each in projections)


@dataclass(frozen=True)
class Steps(ext.Bound):
    """The prior, one step's squared error and the rounding. Training gives every step the weight 1."""

    levels: int
    is_bound: bool

    def _step(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's t, and the weight of its error. Drawn evenly, the first steps would swamp the rest."""
        if not self.is_bound:
            return (u * self.levels).ceil() / self.levels, torch.ones_like(u)
        signal = _signal(torch.arange(self.levels + 1, device=u.device).double() / self.levels)
        chances, gains = torch.log1p(-signal).diff(), -(signal / (1 - signal)).diff()
        step = torch.searchsorted(chances.cumsum(0), u * chances.sum()).clamp(max=self.levels - 1)
        return (step + 1).double() / self.levels, gains[step] / 2 * chances.sum() / chances[step]

    def loss(self, model: Regressor, batch: ext.Batch) -> tuple[Tensor, Tensor]:
        (t, weight), found = self._step(batch.time), list[Tensor]()

        def latents(table: Tensor) -> tuple[Tensor, Tensor]:
            found.append(embedded := nn.functional.embedding(batch.tokens, table))
            at_t, at_0 = (batch.noise.normal(label, *embedded.shape[1:]) for label in ("t", "0"))
            return _noised(embedded, t, at_t), _noised(embedded, 0 * t, at_0)

        guess, rounding = model(latents, t)
        (embedded,), last = found, _signal(t.new_ones(()))
        error = (guess - embedded).square().sum(-1).mean(1) / (1 if self.is_bound else model.width)
        prior = (last * (embedded.square() - 1) - torch.log1p(-last)).sum(-1).mean(1) / 2
        total, rows = rounding.row_losses(
            ext.cross_entropy, batch.tokens, torch.ones_like(t), row_weights=batch.weights
        )
        others = weight * error + prior
        return total + others @ batch.weights, rows + others.detach()


class Ancestral(ext.Sampler):
    kind = "embedding-ancestral"

    def sample(self, model: Regressor, batch: ext.SampleBatch) -> Iterator[Tensor]:
        blank, tables = batch.masked(), list[Tensor]()
        z = batch.noise.normal("start", batch.length, model.width)

        def latents(table: Tensor) -> tuple[Tensor, Tensor]:
            tables[:] = [table]
            return z, z

        # Copied once, as each such copy waits for the device.
        levels = z.new_tensor(batch.levels)
        for step in range(len(levels) - 1):
            times = 1 - levels[step : step + 2]
            guess, (at_t, at_s) = model(latents, times[0].expand(len(z)))[0], _signal(times)
            # A given token is known, so its latents follow the true posterior.
            guess = torch.where(batch.fixed[..., None] < 0, guess, tables[0][batch.fixed])
            # q(z_s | z_t, e), where `news` is the share of the precision at s that t lacks.
            news = 1 - at_t / (1 - at_t) * (1 - at_s) / at_s
            z = at_s.sqrt() * ((1 - news) * z / at_t.sqrt() + news * guess)
            z += ((1 - at_s) * news).sqrt() * batch.noise.normal(f"{step}", *z.shape[1:])
            yield blank
        rounding, draws = model(latents, z.new_zeros(len(z)))[1], batch.noise.uniform("draw", batch.length)
        yield batch.impose(
            ext.draw_tokens(rounding, draws, replace(batch, temperature=0) if batch.greedy_tail else batch)
        )

    def calls(self, batch: ext.SampleBatch) -> int:
        return len(batch.levels)

    def cost(self, batch: ext.SampleBatch) -> ext.Cost:
        return ext.Cost(self.calls(batch), 1)


@ext.register("diffusion-lm")
class DiffusionLM(ext.Method):
    title, process, sampler, output = "Diffusion-LM", "gaussian", Ancestral, "embeddings"

    levels: int = ext.setting(2000, gt=0)
    embedding_width: int = ext.setting(128, gt=1)

    def network(self) -> ext.Network:
        return Regressor(self.dit, self.vocabulary.size, self.embedding_width)

    def bound(self, protocol: str) -> ext.Bound:
        return Steps(self.levels, is_bound=True)

    def loss(self, model: Regressor, batch: ext.Batch) -> tuple[Tensor, Tensor]:
        return Steps(self.levels, is_bound=False).loss(model, batch)

    def sampling_levels(self, steps: int) -> list[float]:
        """1 − t, and not ᾱ."""
        steps = min(steps, self.levels)
        return [round(step * self.levels / steps) / self.levels for step in range(steps + 1)]
