"""Discrete moment matching (Hoogeboom et al., arXiv 2603.20155).

A long step draws many tokens independently, so even a perfect denoiser writes badly in few steps. Here the
student takes one long step from z_t to z_s. A critic learns to denoise such z_s, and so tells how the
student's text differs from the text that the teacher knows. The student moves to close that difference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.diffusion import absorbing, uniform
from duo_scale.diffusion.categorical import is_at, pick
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import FIRST_TIME, linear_alpha
from duo_scale.methods.base import Batch, Method
from duo_scale.methods.distiller import Distiller
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits
from duo_scale.models.network import Cost
from duo_scale.sampling.draws import in_chunks, inverse_cdf, probabilities
from duo_scale.sampling.masked import unmask


def log_posterior(logits: Tensor, noisy: Tensor, evidence: Tensor) -> Tensor:
    """Returns log p(x | z). A network's logits ignore the token's own z, which adds `evidence` at z."""
    raised = logits + torch.where(is_at(logits, noisy), evidence.to(logits.dtype)[:, None], 0)
    return raised - raised.logsumexp(-1, keepdim=True)


def student_loss(
    student: Tensor,
    critic: Tensor,
    teacher: Tensor,
    z_t: Tensor,
    evidence_t: Tensor,
    z_s: Tensor,
    evidence_s: Tensor,
    is_open: Tensor,
) -> Tensor:
    """Returns Σ_j q_j·(log C_j − log T_j), for the student's posterior q at z_t and the others' at z_s."""
    q = log_posterior(student, z_t, evidence_t).exp()
    gap = log_posterior(critic, z_s, evidence_s) - log_posterior(teacher, z_s, evidence_s)
    return is_open * (q * gap).sum(-1)


def critic_loss(
    critic: Tensor, student: Tensor, teacher: Tensor, z_s: Tensor, evidence_s: Tensor, is_open: Tensor
) -> Tensor:
    """Returns −Σ_j (Q_j + T_j)·log C_j. The teacher's term keeps the critic near the teacher.

    The paper's first term is −log C at the clean token that the student drew on its way to z_s. Q is that
    token's distribution given z_t and z_s, so the loss has the same mean and less variance.
    """
    targets = log_posterior(student, z_s, evidence_s).exp() + log_posterior(teacher, z_s, evidence_s).exp()
    return is_open * -(targets * log_posterior(critic, z_s, evidence_s)).sum(-1)


@dataclass(frozen=True)
class _UniformProcess:
    vocabulary: int

    def corrupt(self, batch: Batch, alpha: Tensor) -> Tensor:
        return uniform.corrupt(batch.tokens, alpha, self.vocabulary, batch.noise)

    def predict(self, network: Denoiser, noisy: Tensor, alpha: Tensor) -> Logits:
        return network(noisy, alpha)

    def evidence(self, alpha: Tensor) -> Tensor:
        """Returns log q(z | x = z) − log q(z | x ≠ z)."""
        return torch.log1p(self.vocabulary * alpha / (1 - alpha))

    def is_open(self, noisy: Tensor) -> Tensor:
        """Marks the tokens whose clean value is still unknown."""
        return torch.ones_like(noisy, dtype=torch.bool)

    def may_move(self, batch: Batch, alpha_t: Tensor, alpha_s: Tensor) -> Tensor:
        """Marks the tokens that the step can change, whatever the student says."""
        return self._moves(batch.noise, batch.tokens) < uniform.most_movement(alpha_t, alpha_s)[:, None]

    def step(
        self, logits: Logits, z_t: Tensor, alpha_t: Tensor, alpha_s: Tensor, may_move: Tensor, noise: Noise
    ) -> Tensor:
        """Draws z_s from Eq. 3 as the ancestral sampler does, but with levels for each row."""
        length = z_t.shape[1]
        moves = self._moves(noise, z_t).flatten()
        draws = noise.uniform("draw", length).flatten()
        z_s = z_t.flatten().clone()
        for positions in in_chunks(logits, may_move):
            p = probabilities(logits.at(positions))
            rows = positions // length
            current = z_s[positions]
            from_p, from_uniform = uniform.posterior_moves(
                pick(p, current), alpha_t[rows], alpha_s[rows], self.vocabulary
            )
            anything = (draws[positions] * self.vocabulary).long()
            unpredicted = torch.where(moves[positions] < from_p + from_uniform, anything, current)
            predicted = inverse_cdf(p, draws[positions])
            z_s[positions] = torch.where(moves[positions] < from_p, predicted, unpredicted)
        return z_s.view_as(z_t)

    @staticmethod
    def _moves(noise: Noise, tokens: Tensor) -> Tensor:
        return noise.uniform("move", tokens.shape[1])


@dataclass(frozen=True)
class _MaskedProcess:
    mask: int

    def corrupt(self, batch: Batch, alpha: Tensor) -> Tensor:
        noisy, _ = absorbing.corrupt(batch.tokens, alpha, self.mask, batch.noise)
        return noisy

    def predict(self, network: Denoiser, noisy: Tensor, alpha: Tensor) -> Logits:
        return network(noisy, alpha).without(self.mask)

    def evidence(self, alpha: Tensor) -> Tensor:
        """A mask says nothing about the token under it."""
        return torch.zeros_like(alpha)

    def is_open(self, noisy: Tensor) -> Tensor:
        return noisy == self.mask

    def may_move(self, batch: Batch, alpha_t: Tensor, alpha_s: Tensor) -> Tensor:
        moves = batch.noise.uniform("move", batch.tokens.shape[1])
        is_lifted = moves < absorbing.unmasking(alpha_t, alpha_s)[:, None]
        return is_lifted & self.is_open(self.corrupt(batch, alpha_t))

    def step(
        self, logits: Logits, z_t: Tensor, alpha_t: Tensor, alpha_s: Tensor, may_move: Tensor, noise: Noise
    ) -> Tensor:
        return unmask(logits, z_t, may_move, noise)


@register("moment-matching")
class MomentMatching(Distiller):
    """Trains a student for the ordinary ancestral sampler at few steps, against a critic."""

    title = "moment matching"
    label = "mm"
    processes = ("uniform", "absorbing")
    auxiliary_networks = ("critic",)
    # Momentum makes two networks that chase each other overshoot.
    defaults = MappingProxyType({"rounds": 1, "betas": (0.0, 0.99)})

    # The student's step spans up to 1/sampling_steps of the whole time.
    sampling_steps: int = setting(1, ge=1)

    def __post_init__(self) -> None:
        if self.round > 1:
            raise ValueError("moment matching keeps one teacher, and so has one round; give it more steps")

    @classmethod
    def suits(cls, method: type[Method]) -> bool:
        """The other methods of these processes, such as D3PM, have noise schedules of their own."""
        return super().suits(method) and (method.distiller is not None or cls.kind in method.distillers)

    def losses(self, networks: Mapping[str, Denoiser], batch: Batch) -> dict[str, Tensor]:
        process = self._process()
        alpha_t, alpha_s = self._levels(batch)
        z_t = process.corrupt(batch, alpha_t)
        student = process.predict(networks["student"], z_t, alpha_t)
        with torch.no_grad():
            # Worked out on the host, which would otherwise wait to learn which tokens need logits.
            on_host = batch.on_host() if batch.on_host else batch
            may_move = process.may_move(on_host, *self._levels(on_host))
            z_s = process.step(student, z_t, alpha_t, alpha_s, may_move, batch.noise)
            teacher = process.predict(networks["teacher"], z_s, alpha_s)
        critic = process.predict(networks["critic"], z_s, alpha_s)

        # Only the logits on which `row_losses` is called get a gradient.
        at_t = (z_t, process.evidence(alpha_t))
        at_s = (z_s, process.evidence(alpha_s), process.is_open(z_s))
        weights = batch.weights
        of_student, _ = student.row_losses(student_loss, critic, teacher, *at_t, *at_s, row_weights=weights)
        of_critic, _ = critic.row_losses(critic_loss, student, teacher, *at_s, row_weights=weights)
        return {"student": of_student, "critic": of_critic}

    def cost(self) -> Cost:
        """Two networks are trained and one is read. Each loss makes all their logits, and the step some."""
        return Cost(7, 10.5 if self.method.has_mask_token else 11)

    def _levels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each row's α before and after the student's step."""
        s = FIRST_TIME + (1 - FIRST_TIME) * batch.time
        t = (s + batch.noise.uniform("step") / self.sampling_steps).clamp(max=1)
        return linear_alpha(t), linear_alpha(s)

    def _process(self) -> _UniformProcess | _MaskedProcess:
        vocabulary = self.method.vocabulary
        if self.method.has_mask_token:
            return _MaskedProcess(vocabulary.mask)
        return _UniformProcess(vocabulary.size)
