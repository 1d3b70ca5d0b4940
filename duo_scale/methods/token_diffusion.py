"""The settings that uniform and masked diffusion share: blocks, and dropping prompts for guidance."""

import torch

from duo_scale.config.components import added_setting
from duo_scale.diffusion.schedule import linear_alpha
from duo_scale.methods.base import Method
from duo_scale.models.block_layout import BlockLayout


class TokenDiffusion(Method):
    """Diffusion over tokens under the linear schedule."""

    # Denoise this many tokens at a time, from left to right. None denoises the whole row at once.
    block: int | None = added_setting(None, gt=0)
    # The chance that a row is trained without its prompt, which guidance needs.
    prompt_dropout: float = added_setting(0.0, ge=0, lt=1)

    def _is_ours(self, setting: str) -> bool:
        """A plug-in that declares a setting of the same name has a use of its own for it."""
        return self.__dataclass_fields__[setting] is TokenDiffusion.__dataclass_fields__[setting]

    @property
    def block_layout(self) -> BlockLayout | None:
        if self.block is None or not self._is_ours("block"):
            return None
        return BlockLayout(self.block, self.architecture.predicts_next_token, self.vocabulary.eos)

    @property
    def dropped_prompt_share(self) -> float:
        return self.prompt_dropout if self._is_ours("prompt_dropout") else 0.0

    def sampling_levels(self, steps: int) -> list[float]:
        """A block takes just `steps` calls. One more, for the last trace of noise, could double its cost.

        It takes no more than it has tokens, as a causal model would then be cheaper.
        """
        if self.block_layout is None:
            return super().sampling_levels(steps)
        steps = min(steps, self.block_layout.size)
        return linear_alpha(torch.linspace(1, 0, steps + 1, dtype=torch.float64)).tolist()
