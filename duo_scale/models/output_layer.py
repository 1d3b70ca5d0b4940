"""The last layer of every network."""

import torch
from torch import Tensor, nn

from duo_scale.models.head import pad_vocabulary
from duo_scale.models.layers import Norm, zeroed

# These take only an input, and want it in their weights' type.
_TORCH_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.Identity)


class OutputLayer(nn.Module):
    """A norm, and the linear layer to the vocabulary. With a `time_width`, the time modulates the norm.

    `norm` takes the place of the usual layer norm. To tie the embeddings, assign them to `linear.weight`.
    """

    # The type to multiply in, where tied weights have to stay in float32. None stands for the weights' own.
    product_dtype: torch.dtype | None = None

    def __init__(
        self,
        width: int,
        vocabulary: int,
        time_width: int = 0,
        *,
        norm: nn.Module | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self._frozen: tuple[Tensor, Tensor] | None = None
        self.norm_final = Norm(width) if norm is None else norm
        self.linear = nn.Linear(width, vocabulary, bias)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        if time_width:
            self.adaLN_modulation = zeroed(nn.Linear(time_width, 2 * width))

    def freeze(self) -> None:
        """Pads weights that no longer change once, so that no call has to."""
        weight, bias = self._padded()
        self._frozen = weight, bias
        if weight.dtype == self.linear.weight.dtype:
            self.linear.weight.data = weight[: self.linear.out_features]

    def forward(self, stream: Tensor, time: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the hidden states, and the padded weight and bias that turn them into logits."""
        modulation: tuple[Tensor, ...] = ()
        if time is not None:
            modulation = self.adaLN_modulation(time.to(self.linear.weight.dtype))[:, None].chunk(2, -1)
        # The padded copy has no gradient, which the gradient moment needs of a judge.
        is_differentiated = self.linear.weight.requires_grad and torch.is_grad_enabled()
        weight, bias = self._frozen if self._frozen and not is_differentiated else self._padded()
        return self._normalize(stream, modulation).to(weight.dtype), weight, bias

    def _padded(self) -> tuple[Tensor, Tensor]:
        weight = self.linear.weight.to(self.product_dtype or self.linear.weight.dtype)
        bias = weight.new_zeros(len(weight)) if self.linear.bias is None else self.linear.bias
        return pad_vocabulary(weight, bias.to(weight.dtype))

    def _normalize(self, stream: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
        if not isinstance(self.norm_final, _TORCH_NORMS):
            return self.norm_final(stream, *modulation)
        dtype = next(self.norm_final.parameters(), stream).dtype
        normed = self.norm_final(stream.to(dtype))
        if not modulation:
            return normed
        shift, scale = modulation
        return torch.addcmul(shift, normed, 1 + scale.to(stream.dtype))
