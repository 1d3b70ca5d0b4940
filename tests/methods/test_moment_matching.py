"""Moment matching against its equations written densely, and on sources whose perfect teacher is known."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from duo_scale.diffusion.schedule import LINEAR_SLOPE, linear_levels
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.mdlm import MaskedDiffusion
from duo_scale.methods.moment_matching import MomentMatching
from duo_scale.methods.udlm import Udlm
from duo_scale.models import head
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.sampling.base import SampleBatch, Vocabulary
from tests import dense
from tests.oracles import SIGNIFICANCE, IgnoresItsInput, batch_of, doubles, random_network

PROCESSES = ["uniform", "masked"]


def distiller_for(process, vocabulary, sampling_steps=2):
    """With masked diffusion, the last id is the mask."""
    method = Udlm if process == "uniform" else MaskedDiffusion
    ids = Vocabulary(vocabulary, mask=vocabulary - 1)
    return MomentMatching(method=method(vocabulary=ids), sampling_steps=sampling_steps)


def corruption(process, noisy, alpha, K):
    """Returns q(z | x) for each token's z, and every x."""
    kept = alpha[:, None] * F.one_hot(noisy, K)
    if process == "uniform":
        return kept + (1 - alpha[:, None]) / K
    is_text = torch.arange(K) != K - 1
    return (kept + (1 - alpha[:, None]) * (noisy == K - 1)[:, None]) * is_text


def reverse_steps(process, z_t, alpha_t, alpha_s, K):
    """Returns q(z_s | z_t, x) as [tokens, x, z_s]."""
    every_x = torch.eye(K).double()[:, None].expand(K, len(z_t), K)
    return torch.stack([reverse_step(process, x, z_t, alpha_t, alpha_s) for x in every_x], 1)


def reverse_step(process, x, z_t, alpha_t, alpha_s):
    alpha_t = alpha_t[:, None]
    alpha_s = alpha_s[:, None]
    if process == "uniform":
        return dense.posterior(x, z_t, alpha_t, alpha_s)
    K = x.shape[-1]
    stays = F.one_hot(z_t, K).double()
    unmasked = ((alpha_s - alpha_t) * x + (1 - alpha_s) * stays) / (1 - alpha_t)
    return torch.where((z_t == K - 1)[:, None], unmasked, stays)


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


class Watched:
    """Remembers a network's last call, token by token."""

    def __init__(self, network):
        self.network = network

    def __call__(self, tokens, alpha):
        self.tokens = tokens
        self.alpha = alpha
        return self.network(tokens, alpha)

    @property
    def inputs(self):
        return self.tokens.flatten(), self.alpha.repeat_interleave(self.tokens.shape[1])

    def posterior(self, process):
        """Returns the distribution of x given all of z, by Bayes' rule."""
        p = self.network(self.tokens, self.alpha).at(slice(None)).softmax(-1)
        return normalised(p * corruption(process, *self.inputs, p.shape[-1]))


@pytest.mark.parametrize("prompt", [0, 3])
@pytest.mark.parametrize("process", PROCESSES)
def test_the_chunked_losses_and_gradients_are_the_dense_ones(process, prompt, monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 16 * head.VOCABULARY_MULTIPLE)
    K, rows, length = 7, 9, 8
    student, critic, teacher = (Watched(random_network(K, seed).double()) for seed in range(3))
    given = (torch.arange(length) < prompt).expand(rows, length)
    batch = batch_of(torch.randint(K - 1, (rows, length)))
    batch = replace(batch, weights=torch.rand(rows).double(), given=given if prompt else None)
    losses, _ = DistillationLoss(distiller_for(process, K), teacher, {"critic": critic}).loss(student, batch)

    for network in (student, critic, teacher):
        assert torch.equal(network.tokens[given], batch.tokens[given])
    assert torch.equal(critic.tokens, teacher.tokens) and torch.equal(critic.alpha, teacher.alpha)
    z_t, alpha_t = student.inputs
    z_s, alpha_s = critic.inputs
    q, C, T = (network.posterior(process) for network in (student, critic, teacher))
    log_C, log_T = (posterior.clamp(min=1e-300).log() for posterior in (C, T))
    of_student = (q * (log_C - log_T).detach()).sum(-1)
    # The paper's target is the x that was drawn from q. This is its chance of being each id, given z_s.
    steps = reverse_steps(process, z_t, alpha_t, alpha_s, K)
    drawn = normalised(q.detach() * steps[torch.arange(len(z_s)), :, z_s])
    of_critic = -((drawn + T.detach()) * log_C).sum(-1)
    weights = (batch.weights[:, None] * ~given / length).flatten()
    expected = torch.stack([of_student @ weights, of_critic @ weights])
    torch.testing.assert_close(losses, expected)

    trained = [*student.network.parameters(), *critic.network.parameters()]
    losses.sum().backward()
    found = [weight.grad for weight in trained]
    torch.testing.assert_close(found, list(torch.autograd.grad(expected.sum(), trained)))
    assert all(weight.grad is None for weight in teacher.network.parameters())


@pytest.mark.parametrize("process", PROCESSES)
def test_the_step_is_the_samplers_and_no_longer_than_was_asked_for(process):
    K = 4
    pi = doubles(0.6, 0.25, 0.1, 0.05)
    student, critic = (Watched(IgnoresItsInput(pi)) for _ in range(2))
    batch = batch_of(torch.arange(8).repeat(4000, 1) % (K - 1))
    distiller = distiller_for(process, K, sampling_steps=2)
    distiller.losses({"student": student, "critic": critic, "teacher": IgnoresItsInput(pi)}, batch)

    z_t, alpha_t = student.inputs
    z_s, alpha_s = critic.inputs
    spans = (alpha_t - alpha_s) / LINEAR_SLOPE
    assert spans.min() > 0 and 0.49 < spans.max() <= 0.5
    q = student.posterior(process)
    chances = (q[:, :, None] * reverse_steps(process, z_t, alpha_t, alpha_s, K)).sum(1)
    # The moves from each id to each are counted apart for tokens with much noise and with little.
    groups = z_t + K * (alpha_t > 0.5)
    expected = torch.zeros(2 * K, K).double().index_add(0, groups, chances)
    seen = torch.zeros(2 * K, K).double().index_add(0, groups, F.one_hot(z_s, K).double())
    is_possible = expected > 0
    assert not seen[~is_possible].any()
    assert stats.chisquare(seen[is_possible], expected[is_possible], ddof=2 * K - 1).pvalue > SIGNIFICANCE


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("process", PROCESSES)
def test_no_tensor_of_tokens_by_vocabulary_is_made_or_kept(process, monkeypatch):
    K = 8192
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 32 * K)
    student, critic, teacher = (random_network(K, seed) for seed in range(3))
    batch = batch_of(torch.randint(K - 1, (16, 16)))
    with LargestTensor() as largest:
        objective = DistillationLoss(distiller_for(process, K), teacher, {"critic": critic})
        losses, _ = objective.loss(student, batch)
        saved = saved_for_backward(losses.grad_fn)
        losses.sum().backward()
    assert largest.elements == 32 * K
    assert 0 < saved < batch.tokens.numel() * K / 2


def saved_for_backward(last):
    """Returns the number of elements that an autograd graph holds on to."""
    nodes = {last}
    waiting = [last]
    while waiting:
        earlier = {node for node, _ in waiting.pop().next_functions if node} - nodes
        nodes |= earlier
        waiting += earlier
    held = [
        getattr(node, name)
        for node in nodes
        for name in dir(node)
        if name.startswith(("_saved", "saved_tensors"))
    ]
    return sum(leaf.numel() for leaf in tree_leaves(held) if isinstance(leaf, torch.Tensor))


class PerfectTeacher(torch.nn.Module):
    """The exact denoiser of rows of two tokens, plus a correction that starts at 0 and can be trained."""

    def __init__(self, process, marginals, is_paired):
        super().__init__()
        self.process = process
        self.is_paired = is_paired
        self.prior = marginals if process == "uniform" else F.pad(marginals, (0, 1))
        self.K = len(self.prior)
        # The size of a random sign that the correction is given beside its input.
        self.noise = 0
        self.correction = torch.nn.Sequential(
            torch.nn.Linear(2 * self.K + 2, 64), torch.nn.SiLU(), torch.nn.Linear(64, 2 * self.K)
        )
        torch.nn.init.zeros_(self.correction[-1].weight)
        torch.nn.init.zeros_(self.correction[-1].bias)

    def forward(self, tokens, alpha):
        rows = len(tokens)
        p = self.prior.expand(2 * rows, self.K)
        if self.is_paired:
            partners = tokens.flip(1).flatten()
            p = p * corruption(self.process, partners, alpha.repeat_interleave(2), self.K).float()
        noise = self.noise * torch.randn(rows, 1).sign()
        inputs = torch.cat([F.one_hot(tokens, self.K).flatten(1), 4 * alpha[:, None] - 2, noise], 1)
        logits = p.clamp(min=1e-9).log().view(rows, -1) + self.correction(inputs.float())
        output_layer = pad_vocabulary(torch.eye(self.K), torch.zeros(self.K))
        return Logits(logits.view(rows, 2, self.K), *output_layer, self.K)


def two_step_samples(process, marginals, is_paired, updates, noise=0, seed=0):
    """Distils a perfect teacher, and returns its samples and its student's, at the same network calls."""
    torch.manual_seed(seed)
    teacher = PerfectTeacher(process, marginals, is_paired)
    critic = copy.deepcopy(teacher)
    student = copy.deepcopy(teacher)
    student.noise = noise
    average = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.97))
    distiller = distiller_for(process, teacher.K)
    objective = DistillationLoss(distiller, teacher, {"critic": critic})
    groups = [{"params": student.parameters(), "lr": 0.005}, {"params": critic.parameters(), "lr": 0.02}]
    optimizer = torch.optim.Adam(groups, betas=distiller.defaults["betas"])
    # With no momentum, Adam jitters by about its rate even where the gradient is only rounding.
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: min(1, 2 - 2 * update / updates))
    for update in range(updates):
        tokens = torch.multinomial(marginals, 512, replacement=True).view(256, 2)
        if is_paired:
            tokens[:, 1] = tokens[:, 0]
        optimizer.zero_grad()
        losses, _ = objective.loss(student, batch_of(tokens, seed=update))
        losses.sum().backward()
        optimizer.step()
        decay.step()
        average.update_parameters(student)
    batch = SampleBatch(torch.arange(20_000), 2, distiller.method.vocabulary, linear_levels(2))
    with torch.no_grad():
        sampler = distiller.method.own_sampler()
        return [list(sampler.sample(network, batch))[-1] for network in (teacher, average)]


def broken_pairs(samples):
    return (samples[:, 0] != samples[:, 1]).double().mean().item()


def shares(ids, count):
    return ids.flatten().bincount(minlength=count) / ids.numel()


@pytest.mark.parametrize(("process", "K", "noise"), [("uniform", 4, 0), ("masked", 2, 3)])
def test_the_student_keeps_the_pairs_that_a_perfect_teacher_breaks(process, K, noise):
    """A student ties two tokens together through what is random in its input.

    Two masks have nothing random. Without noise of its own, a masked student could keep such a pair only by
    always writing the same one.
    """
    marginals = torch.full((K,), 1 / K)
    of_teacher, of_student = two_step_samples(process, marginals, True, updates=500, noise=noise)
    assert broken_pairs(of_teacher) > 0.24
    assert broken_pairs(of_student) < broken_pairs(of_teacher) / 4
    torch.testing.assert_close(shares(of_student, K), marginals, rtol=0.15, atol=0)


@pytest.mark.parametrize("process", PROCESSES)
def test_with_an_independent_source_the_student_stays_the_teacher(process):
    marginals = torch.tensor([0.5, 0.3, 0.2])
    of_teacher, of_student = two_step_samples(process, marginals, False, updates=150)
    assert (of_student == of_teacher).double().mean() > 0.98
    pairs = shares(3 * of_student[:, 0] + of_student[:, 1], 9)
    torch.testing.assert_close(pairs, torch.outer(marginals, marginals).flatten(), rtol=0, atol=0.015)
