"""A loss, a network, a sampler, an optimiser and a metric, for recipe.yaml to choose by name."""

from itertools import pairwise

import torch
from torch import nn

from duo_scale import ext


@ext.register("cross-entropy")
class CrossEntropy(ext.UniformDiffusion):
    """Trains on plain cross-entropy. It is scored on Duo's bound, and so can be compared with Duo."""

    title = "Cross-entropy"
    clean_weight: float = ext.setting(0.1, ge=0)

    def loss(self, model, batch):
        alpha = ext.linear_alpha(batch.time)
        noisy = ext.corrupt_uniform(batch.tokens, alpha, self.vocabulary.size, batch.noise)
        scale = torch.where(noisy == batch.tokens, self.clean_weight, 1.0)
        logits = model(noisy, alpha)
        return logits.row_losses(ext.cross_entropy, batch.tokens, scale, row_weights=batch.weights)


class Block(nn.Module):
    def __init__(self, width, kernel, causal):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        pad = nn.ZeroPad1d((kernel - 1, 0) if causal else (kernel // 2, (kernel - 1) // 2))
        self.mix = nn.Sequential(pad, nn.Conv1d(width, width, kernel), nn.GELU())

    def forward(self, stream):
        return self.out(self.mix(self.norm(stream).mT).mT)


class ConvNet(ext.Network):
    def __init__(self, shape, vocabulary, causal):
        super().__init__()
        self.embed = ext.TokenEmbedding(vocabulary, shape.width)
        self.time = None if causal else ext.TimeEmbedding(shape.width)
        self.blocks = nn.ModuleList(Block(shape.width, shape.kernel, causal) for _ in range(shape.blocks))
        self.output_layer = ext.OutputLayer(shape.width, vocabulary)

    def forward(self, tokens, alpha=None):
        stream = self.embed(tokens)
        if self.time:
            stream = stream + self.time(-alpha.log().float())[:, None]
        for block in self.blocks:
            stream = stream + block(stream)
        return self.logits(stream)

    def units(self):
        return list(self.blocks)

    def flops(self, length):
        return 2 * length * sum(weight.numel() for weight in self.blocks.parameters() if weight.dim() > 1)


@ext.register("conv")
class Conv(ext.Architecture):
    can_be_causal = True
    width: int = ext.setting(128, gt=0)
    blocks: int = ext.setting(4, gt=0)
    kernel: int = ext.setting(5, gt=0)

    def build(self, vocabulary, causal):
        return ConvNet(self, vocabulary, causal)


@ext.register("renoise")
class Renoise(ext.Sampler):
    """Guesses the whole clean text at each step, and adds fresh noise to the guess."""

    def sample(self, model, batch):
        tokens = batch.impose(batch.noise.integers("start", batch.vocabulary.size, batch.length))
        for step, (now, then) in enumerate(pairwise(batch.levels)):
            noise, logits = batch.noise.branch(f"{step}"), model(tokens, batch.alpha(now))
            guess = ext.draw_tokens(logits, noise.uniform("draw", batch.length), batch)
            tokens = batch.impose(ext.corrupt_uniform(guess, batch.alpha(then), batch.vocabulary.size, noise))
            yield tokens


class Signum(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.sub_(momentum.lerp_(weight.grad, 1 - group["beta"]).sign(), alpha=group["lr"])


@ext.register("signum")
class SignumForMatrices(ext.Optimizer):
    elementwise = ext.GROUPS
    beta: float = ext.setting(0.9, ge=0, lt=1)

    def build(self, groups, train):
        matrices = Signum(groups["matrices"], {"lr": train.lr / 3, "beta": self.beta})
        others = groups["embeddings"] + groups["output"] + groups["vectors"]
        return [matrices, torch.optim.AdamW(others, train.lr, train.betas, weight_decay=train.weight_decay)]


@ext.register("distinct")
class DistinctNgrams(ext.Metric):
    n: int = ext.setting(2, gt=0)

    def measure(self, samples):
        ngrams = (
            [tuple(row[at : at + self.n]) for at in range(len(row) - self.n + 1)] for row in samples.tokens
        )
        return [len(set(row)) / len(row) for row in ngrams]
