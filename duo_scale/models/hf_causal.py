"""A causal model from transformers as a network, built from that library's own classes."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from duo_scale.config.components import register, setting
from duo_scale.errors import UserError, first_line
from duo_scale.extras import require_extra
from duo_scale.models import hf_attention
from duo_scale.models.context import CONTEXT_FIELDS, NetworkContext
from duo_scale.models.head import Logits, pad_vocabulary
from duo_scale.models.layers import KVCache, SoftTokens
from duo_scale.models.network import FromSource, Network
from duo_scale.models.output_layer import OutputLayer
from duo_scale.models.parameters import WeightStream

# An adapter's output is multiplied by this, whatever its rank.
LORA_SCALE = 2
_HEAD = "output_layer.linear"


class _CentredOutputLayer(OutputLayer):
    """Takes the mean embedding off tied weights before it rounds them, which leaves the softmax as it is.

    GPT-2's logits all lie near −100, where bfloat16 has steps of 0.5.
    """

    def _padded(self) -> tuple[Tensor, Tensor]:
        if self.product_dtype in (None, self.linear.weight.dtype):
            return super()._padded()
        weight = (self.linear.weight - self.linear.weight.detach().mean(0)).to(self.product_dtype)
        bias = weight.new_zeros(len(weight)) if self.linear.bias is None else self.linear.bias
        return pad_vocabulary(weight, bias.to(weight.dtype))


class HfNetwork(Network):
    """The model's body, and its output weights in a layer of ours. Each position predicts the next token."""

    context_fields = CONTEXT_FIELDS - {"token_alpha"}

    def __init__(self, model: Any, lora: int, causal_share: float) -> None:
        super().__init__()
        config = model.config
        head = model.get_output_embeddings()
        self.body = model.base_model
        self.output_layer = _CentredOutputLayer(
            head.in_features, head.out_features, norm=nn.Identity(), bias=head.bias is not None
        )
        self.output_layer.linear = head
        self._config = config
        (self._layers_name,) = (
            name
            for name, module in self.body.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers
        )
        self._body_prefix = model.base_model_prefix
        self._head_name = next(name for name, module in model.named_modules() if module is head)
        layers = self.units()
        for layer in layers[: int(causal_share * len(layers))]:
            hf_attention.keep_causal(layer)
        if lora:
            self.requires_grad_(False)
            _add_adapters(self.body.get_submodule(self._layers_name), lora)
        self.train()

    def train(self, mode: bool = True) -> "HfNetwork":
        """Leaves the model's dropout off, as that of all recent models is."""
        super().train(mode)
        self.body.eval()
        return self

    def forward(
        self,
        tokens: Tensor | SoftTokens,
        alpha: Tensor | None = None,
        *,
        context: NetworkContext | None = None,
    ) -> Logits:
        """Returns logits for the token after each. It has no time input, and so ignores α."""
        embedding = self.body.get_input_embeddings()
        table = embedding.weight
        stream = F.embedding(tokens, table) if isinstance(tokens, Tensor) else tokens.embed(table)
        # Gemma's embedding layer scales its rows.
        stream = stream * getattr(embedding, "embed_scale", 1)
        context = context or NetworkContext()
        context.check(self, *stream.shape[:2])
        return self.logits(hf_attention.run_body(self.body, stream, context))

    def units(self) -> Sequence[nn.Module]:
        return list(self.body.get_submodule(self._layers_name))

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(length) for _ in self.units()]

    def flops(self, length: int) -> int:
        linear = sum(weight.numel() for weight in self.matrices())
        return 2 * length * (linear + 2 * length * self.width * len(self.units()))

    def activation_bytes(self, length: int, number: int, device: str) -> int:
        """A gated MLP keeps four times its inner width, where the usual one keeps eight widths."""
        inner = getattr(self._config, "intermediate_size", None) or 4 * self.width
        beyond = 4 * max(0, inner - 2 * self.width)
        return super().activation_bytes(length, number, device) + length * number * beyond

    def source_name(self, name: str) -> str | None:
        """Returns the name that transformers has for one of these parameters, or None for an adapter's."""
        if ".lora_" in name:
            return None
        if name.startswith(_HEAD):
            return self._head_name + name.removeprefix(_HEAD)
        return self._body_prefix + name.removeprefix("body").replace(".base_layer", "")

    def starting_weights(self, source: WeightStream, generator: torch.Generator) -> WeightStream:
        """Yields these parameters from the source model's, one at a time, and then new adapters."""
        parameters = dict(self.named_parameters())
        ours = {self.source_name(name): name for name in parameters}
        by_token = {self.body.get_input_embeddings().weight, *self.output_layer.parameters()}
        for source_name, weight in source:
            if name := ours.get(source_name):
                is_by_token = parameters[name] in by_token
                yield name, _resized(weight.float(), self.vocabulary) if is_by_token else weight.float()
        for name, parameter in parameters.items():
            if self.source_name(name) is None:
                yield name, _new_adapter_weight(name, parameter.shape, generator)


def _add_adapters(layers: nn.Module, rank: int) -> None:
    """Has peft put an adapter on every linear layer of the blocks."""
    require_extra("peft")
    import peft
    from transformers.pytorch_utils import Conv1D

    linear = {name: layer for name, layer in layers.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules=list(linear),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )
    peft.inject_adapter_in_model(config, layers)


def _new_adapter_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """As in peft, A is random and B is zero, so an adapter changes nothing at first."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    limit = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-limit, limit, generator=generator)


def _resized(weight: Tensor, vocabulary: int) -> Tensor:
    """Drops the rows that no token has. An added token gets the mean row, and so next to no probability."""
    if vocabulary <= len(weight):
        return weight[:vocabulary]
    added = weight.mean(0, keepdim=True).expand(vocabulary - len(weight), *weight.shape[1:])
    return torch.cat([weight, added])


@register("hf")
class HfCausal(FromSource):
    """A causal language model of transformers, such as GPT-2, Llama or Qwen."""

    loader = "AutoModelForCausalLM"
    can_be_causal = True
    predicts_next_token = True

    # The rank of the LoRA adapters, which are then all that is trained. With 0, every weight is.
    lora: int = setting(0, ge=0)
    # The share of the layers, from the first, that stay causal inside a block. Those layers find a token's
    # neighbours by their positions, and seeing later tokens there undoes much of the pretraining.
    causal_share: float = setting(0.5, ge=0, le=1)
    # The source's config.json, which is filled in as the recipe is loaded, so that workers need no hub.
    config: str = ""

    def transformers_config(self, vocabulary: int | None = None) -> Any:
        """Returns the source's configuration, for so many tokens if that is given."""
        import transformers

        settings = json.loads(self.config)
        model_type = settings.get("model_type")
        if model_type not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"{self.source} is of the type {model_type}, which transformers {transformers.__version__} "
                "does not have. A model's own code is never run"
            )
        if settings.get("quantization_config"):
            raise UserError(f"{self.source} is quantised, and cannot be trained; name its original")
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        if vocabulary:
            config.vocab_size = vocabulary
        return config

    @property
    def max_positions(self) -> int | None:
        """Our mask takes the place of a sliding window, so it is right only for a text that fits in one."""
        config = self.transformers_config()
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window"))
        return min(filter(None, limits), default=None)

    def build(self, vocabulary: int, causal: bool) -> Network:
        import transformers

        config = self.transformers_config(vocabulary)
        refusal = f"the network hf cannot take {self.source}, which is of the type {config.model_type}"
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.sub_configs:
            raise UserError(f"{refusal}: it is not a causal model of text alone")
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not model_class.is_backend_compatible():
            raise UserError(f"{refusal}: it cannot take our attention mask")
        # The embedding of a pad token is never trained, and many models pad with their EOS.
        config.pad_token_id = None
        try:
            model = model_class._from_config(
                config, attn_implementation=hf_attention.registered_name(), dtype=torch.float32
            )
            return HfNetwork(model, self.lora, self.causal_share)
        except ValueError as error:
            raise UserError(f"{refusal}: {first_line(error)}") from None
