"""The two left-to-right models that the paper only quotes. Each differs from `ar` in its network alone."""

from duo_scale.config.components import register, setting
from duo_scale.methods.autoregressive import Autoregressive
from duo_scale.models.network import Network
from duo_scale.models.omninet import OmniNetNetwork
from duo_scale.models.transformer_xl import TransformerXLNetwork


@register("omninet")
class OmniNet(Autoregressive):
    """OmniNet (Tay et al., 2021), at the sizes of the recipe's DiT."""

    title = "OmniNet"

    # The last block of every so many is omnidirectional.
    partition: int = setting(3, gt=1)

    def network(self) -> Network:
        return OmniNetNetwork(self.dit, self.vocabulary.size, self.partition)


@register("transformer-xl")
class TransformerXL(Autoregressive):
    """Transformer-XL (Dai et al., 2019), at the sizes of the recipe's DiT."""

    title = "Transformer-XL"

    # The tokens in a segment.
    segment: int = setting(32, gt=0)

    def network(self) -> Network:
        return TransformerXLNetwork(self.dit, self.vocabulary.size, self.segment)
