"""A plug-in network with tied embeddings, a final RMSNorm, no output bias, a buffer and frozen weights."""

import multiprocessing
import os

import torch
from torch import nn

from duo_scale import ext
from duo_scale.runtime import scratch
from duo_scale.sizing import memory
from duo_scale.training import checkpoints

# A test's patches do not reach its workers, but its plug-ins do. These make every network count as large.
if multiprocessing.parent_process() and os.environ.get("EVERY_NETWORK_IS_LARGE"):
    memory._ASSUMED_USABLE_BYTES = 0
    scratch.MOST_HOST_BYTES = 0
    scratch._LEAST_FILE_BYTES = 256
    checkpoints._MOST_COPIED_BYTES = 0


class Block(nn.Module):
    """Two layers, and a low-rank adapter that is all that trains if they are frozen."""

    def __init__(self, shape):
        super().__init__()
        self.up = nn.Linear(shape.width, shape.hidden).requires_grad_(not shape.frozen)
        self.down = nn.Linear(shape.hidden, shape.width).requires_grad_(not shape.frozen)
        self.adapter = nn.Sequential(nn.Linear(shape.width, 2, False), nn.Linear(2, shape.width, False))

    def forward(self, stream):
        mixed = stream + stream.roll(1, 1) / 2
        return self.down(self.up(mixed).relu()) + self.adapter(mixed)


class AdaptedNetwork(ext.Network):
    def __init__(self, shape, vocabulary):
        super().__init__()
        self.embed = ext.TokenEmbedding(vocabulary, shape.width).requires_grad_(shape.frozen != "all")
        self.register_buffer("levels", torch.linspace(-1, 1, shape.width), persistent=False)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.blocks))
        self.output_layer = ext.OutputLayer(shape.width, vocabulary, norm=nn.RMSNorm(shape.width), bias=False)
        self.output_layer.linear.weight = self.embed.embedding

    def forward(self, tokens, alpha):
        stream = self.embed(tokens) + alpha.float()[:, None, None] * self.levels / 8
        for block in self.blocks:
            stream = stream + block(stream)
        return self.logits(stream)

    def units(self):
        return list(self.blocks)

    def flops(self, length):
        return 2 * length * sum(matrix.numel() for matrix in self.matrices())


@ext.register("adapted")
class Adapted(ext.Architecture):
    width: int = 16
    hidden: int = 512
    blocks: int = 2
    # Nothing, "blocks", or "all" for the embeddings too.
    frozen: str = ""

    def build(self, vocabulary, causal):
        return AdaptedNetwork(self, vocabulary)


@ext.register("critic")
class WithCritic(ext.Distiller):
    """The student learns from the teacher and a critic. The critic is called always, and trained at times."""

    auxiliary_networks = ("critic",)

    def losses(self, networks, batch):
        alpha = ext.linear_alpha(batch.time)
        noisy = ext.corrupt_uniform(batch.tokens, alpha, self.method.vocabulary.size, batch.noise)
        ones = torch.ones_like(alpha)
        with torch.no_grad():
            teacher = networks["teacher"](noisy, alpha)
        critic = networks["critic"](noisy, alpha)
        student = networks["student"](noisy, alpha)
        student_loss, _ = student.row_losses(_distance, teacher, critic, row_weights=batch.weights)
        critic_loss, _ = critic.row_losses(ext.cross_entropy, batch.tokens, ones, row_weights=batch.weights)
        return {"student": student_loss, "critic": critic_loss if batch.step % 2 else critic_loss.detach()}


def _distance(student, teacher, critic):
    return (student - 1.5 * teacher + critic.detach() / 4).square().mean(-1)
