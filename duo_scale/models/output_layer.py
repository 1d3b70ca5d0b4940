"""The last layer of every network."""

from torch import Tensor, nn

from duo_scale.models.head import pad_vocabulary
from duo_scale.models.layers import Norm, zeroed


class OutputLayer(nn.Module):
    """A norm, and the linear layer to the vocabulary. With a `time_width`, the time modulates the norm."""

    def __init__(self, width: int, vocabulary: int, time_width: int = 0) -> None:
        super().__init__()
        self._frozen: tuple[Tensor, Tensor] | None = None
        self.norm_final = Norm(width)
        self.linear = zeroed(nn.Linear(width, vocabulary))
        if time_width:
            self.adaLN_modulation = zeroed(nn.Linear(time_width, 2 * width))

    def freeze(self) -> None:
        """Weights that no longer change are padded once, and not in every call."""
        weight, bias = self._frozen = pad_vocabulary(self.linear.weight, self.linear.bias)
        vocabulary = self.linear.out_features
        self.linear.weight.data, self.linear.bias.data = weight[:vocabulary], bias[:vocabulary]

    def forward(self, stream: Tensor, time: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        modulation: tuple[Tensor, ...] = ()
        if time is not None:
            modulation = self.adaLN_modulation(time.to(self.linear.weight.dtype))[:, None].chunk(2, -1)
        padded = self._frozen or pad_vocabulary(self.linear.weight, self.linear.bias)
        return self.norm_final(stream, *modulation), *padded
