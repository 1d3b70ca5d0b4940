"""BERT (Devlin et al., 2019) as a denoiser that starts from its published weights. It has no time input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from duo_scale.config.components import register, setting
from duo_scale.models.head import Logits
from duo_scale.models.layers import TokenEmbedding
from duo_scale.models.network import Network, Pretrained
from duo_scale.models.output_layer import OutputLayer

_EPSILON = 1e-12
# The entries of config.json that no setting can change.
_FIXED_CONFIG = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
# A block's layers as torch names them, and as transformers does.
_LAYERS = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class BertNetwork(Network):
    """BERT's encoder and masked-LM head, made of torch's own layers."""

    def __init__(self, shape: "Bert", vocabulary: int) -> None:
        super().__init__()
        width = shape.hidden_size
        self.tokens = TokenEmbedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(shape.max_position_embeddings, width))
        self.norm = nn.LayerNorm(width, _EPSILON)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(_block(shape) for _ in range(shape.num_hidden_layers))
        self.transform = nn.Linear(width, width)
        self.output_layer = OutputLayer(width, vocabulary)

    def forward(self, tokens: Tensor, alpha: Tensor) -> Logits:
        stream = self.tokens(tokens)
        stream = self.dropout(self.norm(stream + self.positions[: stream.shape[1]]))
        for block in self.blocks:
            stream = block(stream)
        return self.logits(nn.functional.gelu(self.transform(stream)))

    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def flops(self, length: int) -> int:
        linear = sum(weight.numel() for weight in (*self.matrices(), self.transform.weight))
        return 2 * length * (linear + 2 * length * self.width * len(self.blocks))


def _block(shape: "Bert") -> nn.Module:
    sizes = shape.hidden_size, shape.num_attention_heads, 4 * shape.hidden_size
    block = nn.TransformerEncoderLayer(*sizes, shape.dropout, "gelu", _EPSILON, batch_first=True)
    # BERT has no dropout inside its MLP.
    block.dropout.p = 0
    return block


@register("bert")
class Bert(Pretrained):
    """BERT's settings. The sizes are named as in the model's config.json, and must agree with it."""

    source: str = "google-bert/bert-base-uncased"
    hidden_size: int = setting(768, gt=0)
    num_hidden_layers: int = setting(12, gt=0)
    num_attention_heads: int = setting(12, gt=0)
    max_position_embeddings: int = setting(512, gt=0)
    dropout: float = setting(0.1, ge=0, lt=1)

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    def build(self, vocabulary: int, causal: bool) -> Network:
        return BertNetwork(self, vocabulary)

    def convert(self, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
        self._check_config(config)
        embeddings = "bert.embeddings"
        head = "cls.predictions"
        decoder = weights[f"{head}.decoder.weight"]
        ours = {
            "tokens.embedding": weights[f"{embeddings}.word_embeddings.weight"],
            # Every token is of the first sentence's type.
            "positions": weights[f"{embeddings}.position_embeddings.weight"]
            + weights[f"{embeddings}.token_type_embeddings.weight"][0],
            "output_layer.norm_final.weight": weights[f"{head}.transform.LayerNorm.weight"],
            "output_layer.linear.weight": decoder,
            # The output layer's norm has no bias, so the next layer takes it in.
            "output_layer.linear.bias": weights[f"{head}.decoder.bias"]
            + decoder @ weights[f"{head}.transform.LayerNorm.bias"],
        }
        for part in ("weight", "bias"):
            ours[f"norm.{part}"] = weights[f"{embeddings}.LayerNorm.{part}"]
            ours[f"transform.{part}"] = weights[f"{head}.transform.dense.{part}"]
        for number in range(self.num_hidden_layers):
            ours |= _convert_block(weights, number)
        return ours

    def _check_config(self, config: dict[str, Any]) -> None:
        for key, expected in (_FIXED_CONFIG | vars(self)).items():
            if config.get(key, expected) != expected:
                advice = "" if key in _FIXED_CONFIG else f"; set model.{key} to that"
                raise ValueError(f"its {key} is {config[key]}, not {expected}{advice}")


def _convert_block(weights: dict[str, Tensor], number: int) -> dict[str, Tensor]:
    """Returns one block's parameters under torch's names, from the weights that transformers has."""
    block = f"blocks.{number}"
    layer = f"bert.encoder.layer.{number}"
    converted = {}
    for part in ("weight", "bias"):
        for our_name, their_name in _LAYERS.items():
            converted[f"{block}.{our_name}.{part}"] = weights[f"{layer}.{their_name}.{part}"]
        projections = [weights[f"{layer}.attention.self.{name}.{part}"] for name in ("query", "key", "value")]
        converted[f"{block}.self_attn.in_proj_{part}"] = torch.cat(projections)
    return converted
