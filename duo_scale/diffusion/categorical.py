"""Losses on logits [tokens, K] that belong to no one process."""

import torch
from torch import Tensor

from duo_scale.runtime.fusion import fused_as


def is_at(values: Tensor, ids: Tensor) -> Tensor:
    """Returns a mask of the shape of `values` [n, K] that is true at each row's id."""
    return torch.arange(values.shape[-1], device=ids.device) == ids[:, None]


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """Returns each row's entry of `values` [n, K] at its id."""
    if torch.compiler.is_compiling():
        # A mask fuses with its neighbours, where the gradient of a gather is a K-wide tensor of its own.
        return torch.where(is_at(values, ids), values, 0).sum(-1)
    return values.gather(-1, ids[:, None])[:, 0]


@fused_as("duo_scale.diffusion.kernels:cross_entropy")
def cross_entropy(logits: Tensor, clean: Tensor, scale: Tensor) -> Tensor:
    """Returns −log p(clean) times `scale`, for each token."""
    return scale * (logits.logsumexp(-1) - pick(logits, clean))


def _total(terms: Tensor) -> Tensor:
    """Sums over K. A compiled CPU loop does not add pairwise as the others do, so it adds in float64."""
    adds_sequentially = torch.compiler.is_compiling() and terms.device.type == "cpu"
    return terms.sum(-1, dtype=torch.float64 if adds_sequentially else None)


@fused_as("duo_scale.diffusion.kernels:divergence", STUDENT_FIRST=True)
def kl_student_teacher(student: Tensor, teacher: Tensor, scale: Tensor) -> Tensor:
    """Returns KL(student ‖ teacher) from their logits, normalising after the sums.

    On a CPU `log_softmax` adds one term after another, so at GPT-2's vocabulary its normaliser is off by 1e-5
    in float32. That shows in the gradient, and in the divergence of a student that is close to its teacher.
    """
    student, teacher = (logits - logits.detach().amax(-1, keepdim=True) for logits in (student, teacher))
    gap = student - teacher
    odds = student.exp_()
    teacher_total = _total(teacher.exp_())
    total = _total(odds)
    return scale * (_total(odds * gap) / total + torch.log(teacher_total / total))


@fused_as("duo_scale.diffusion.kernels:divergence", STUDENT_FIRST=False)
def kl_teacher_student(student: Tensor, teacher: Tensor, scale: Tensor) -> Tensor:
    """Returns KL(teacher ‖ student) from their logits."""
    return kl_student_teacher(teacher, student, scale)


DIVERGENCES = {"student-teacher": kl_student_teacher, "teacher-student": kl_teacher_student}
