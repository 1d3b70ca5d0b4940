"""Generative perplexity: the loss of an autoregressive judge on samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from duo_scale.data.tokenizer import Tokenizer
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.errors import UserError
from duo_scale.models.network import Network
from duo_scale.runtime.world import World

# The rule that `counted` applies, in the words that results use for it.
EOS_RULE = "only the first EOS is scored"


class NothingToJudgeError(UserError):
    """The samples hold no token that a judge scores."""


@dataclass(frozen=True)
class Judge:
    """An autoregressive model that scores samples."""

    name: str
    sha256: str
    tokenizer: Tokenizer
    context: int
    network: nn.Module
    # Maps tokens [n] to the loss of each after the first. It takes one text, so nothing is padded.
    losses: Callable[[Tensor], Tensor]
    # Maps tokens [n] to the hidden state of the last.
    features: Callable[[Tensor], Tensor]
    # Whether it was trained only on texts that begin with BOS, and so would misjudge any other.
    needs_bos: bool = False


@dataclass(frozen=True)
class JudgeScore:
    """The judge's mean loss in nats a token. A single sample gives no standard error."""

    nll: float
    stderr: float | None
    tokens: int


def next_token_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    return cross_entropy(logits[:-1].float(), tokens[1:], torch.ones_like(tokens[1:], dtype=torch.float64))


def network_losses(network: Network, tokens: Tensor) -> Tensor:
    return next_token_losses(network(tokens[None]).at(slice(None)), tokens)


def counted(tokens: Tensor, eos: int) -> Tensor:
    """Marks the predicted tokens that are scored: all but EOS, and the first EOS."""
    is_eos = tokens == eos
    return (~is_eos | (is_eos.cumsum(0) == 1))[1:]


def _encode_for_judge(text: str, judge: Judge) -> list[int]:
    """Encodes a sample with the judge's special tokens, unless the sample already begins with its BOS."""
    (ids,) = judge.tokenizer.encode([text])
    if ids[:1] == [judge.tokenizer.bos]:
        return ids[: judge.context]
    if judge.needs_bos:
        return [judge.tokenizer.bos, *ids][: judge.context]
    (ids,) = judge.tokenizer.encode([text], add_special_tokens=True)
    return ids[: judge.context]


@torch.no_grad()
def judge_texts(
    judge: Judge,
    texts: Sequence[str],
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> JudgeScore:
    """Returns the judge's mean loss a token. Each text is scored alone, whatever the number of workers."""
    # On every worker, so that a text that cannot be encoded fails them all alike.
    encoded = [_encode_for_judge(text, judge) for text in texts]
    sums = torch.zeros(2, len(texts), dtype=torch.float64)
    for turn in range(0, len(texts), world.size):
        number = turn + world.rank
        if number < len(texts) and len(encoded[number]) > 1:
            tokens = torch.tensor(encoded[number], device=world.device)
            losses = judge.losses(tokens)[counted(tokens, judge.tokenizer.eos)]
            sums[0, number] = losses.sum()
            sums[1, number] = len(losses)
        advance(min(len(texts), turn + world.size), len(texts))
    losses, counts = world.total(sums)
    if not counts.any():
        raise NothingToJudgeError(
            "the samples hold nothing but end-of-text tokens, so there is nothing to judge"
        )
    nll = losses.sum() / counts.sum()
    # The standard error of a ratio of two means, from one sample to another.
    stderr = None
    if len(texts) > 1:
        stderr = float((losses - nll * counts).std() / counts.mean()) / math.sqrt(len(texts))
    return JudgeScore(float(nll), stderr, int(counts.sum()))


@torch.no_grad()
def featurize(
    judge: Judge,
    texts: Sequence[str],
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> np.ndarray:
    """Returns the judge's hidden state at the end of each text, as MAUVE takes it."""
    encoded = [_encode_for_judge(text, judge) or [judge.tokenizer.bos] for text in texts]
    found: dict[int, np.ndarray] = {}

    def work() -> Iterator[None]:
        for number in range(world.rank, len(texts), world.size):
            found[number] = judge.features(torch.tensor(encoded[number], device=world.device)).cpu().numpy()
            yield

    world.in_step(work(), math.ceil(len(texts) / world.size), advance)
    shares = world.gather(found)
    return np.stack([shares[number % world.size][number] for number in range(len(texts))])


@torch.enable_grad()
def loss_gradient(judge: Judge, text: str, device: torch.device) -> Tensor:
    """Returns the gradient of the judge's mean loss on a text by all its weights, as one vector."""
    weights = list(judge.network.requires_grad_().parameters())
    tokens = torch.tensor(_encode_for_judge(text, judge), dtype=torch.long, device=device)
    if len(tokens) < 2:
        return torch.zeros(sum(weight.numel() for weight in weights), device=device)
    losses = judge.losses(tokens)[counted(tokens, judge.tokenizer.eos)]
    loss = losses.sum() / max(1, len(losses))
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
