"""A distiller that trains two networks. A critic learns what the student writes, and the student moves
towards the tokens that the teacher likes more than the critic does."""

import torch

from duo_scale import ext


def excess_over_teacher(student, critic, teacher, scale):
    return scale * (student.softmax(-1) * (critic.log_softmax(-1) - teacher.log_softmax(-1))).sum(-1)


@ext.register("critic")
class CriticDistiller(ext.Distiller):
    processes = ("absorbing",)
    auxiliary_networks = ("critic",)
    # The share of its masks that the student's step fills in.
    filled: float = ext.setting(0.5, gt=0, lt=1)

    def losses(self, networks, batch):
        mask = self.method.vocabulary.mask
        length = batch.tokens.shape[1]
        alpha = ext.linear_alpha(batch.time)
        noisy, hidden = ext.corrupt_absorbing(batch.tokens, alpha, mask, batch.noise)
        student = networks["student"](noisy, alpha).without(mask)

        cleaner_alpha = alpha + self.filled * (1 - alpha)
        is_filled = hidden & (batch.noise.uniform("fill", length) < self.filled)
        with torch.no_grad():
            guess = ext.draw_tokens(student, batch.noise.uniform("guess", length), None)
            cleaner = torch.where(is_filled, guess, noisy)
            teacher = networks["teacher"](cleaner, cleaner_alpha).without(mask)
        critic = networks["critic"](cleaner, cleaner_alpha).without(mask)

        # `row_losses` has a gradient only for the logits that it is called on.
        scale = (hidden & ~is_filled).double()
        weights = batch.weights
        student_loss, _ = student.row_losses(excess_over_teacher, critic, teacher, scale, row_weights=weights)
        critic_loss, _ = critic.row_losses(ext.cross_entropy, guess, scale, row_weights=weights)
        return {"student": student_loss, "critic": critic_loss}

    def cost(self):
        """Two networks are trained, at three passes each, and the teacher takes one."""
        return ext.Cost(7, 7)
