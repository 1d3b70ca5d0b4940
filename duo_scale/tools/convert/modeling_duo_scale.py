"""A model exported by duo-scale, for transformers. It needs only torch and transformers.

Tensors have the names that the authors of "The Diffusion Duality" gave them.
"""

from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput, MaskedLMOutput

LEAST_ALPHA = 0.001
TIME_FEATURES = 256


class DuoScaleConfig(PretrainedConfig):
    """The authors' config.json, with the names that transformers expects as aliases."""

    model_type = "DUO"
    attribute_map: ClassVar = {
        "hidden_size": "hidden_dim",
        "num_hidden_layers": "n_blocks",
        "num_attention_heads": "n_heads",
        "max_position_embeddings": "model_length",
    }


def angles(positions: Tensor, count: int) -> Tensor:
    """Returns `count` sinusoidal angles for each position, in a new last dimension."""
    return positions.float()[..., None] * 10_000.0 ** -(torch.arange(count, device=positions.device) / count)


class NamedParts(nn.Module):
    """Holds tensors and layers under given names."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, Tensor) else part)


def norm(layer: Any, stream: Tensor, shift: Tensor | float = 0, scale: Tensor | float = 0) -> Tensor:
    return F.layer_norm(stream, stream.shape[-1:], layer.weight) * (1 + scale) + shift


class DuoScaleBlock(nn.Module):
    """Attention with rotary positions, and an MLP. Unless the block is causal, the time modulates both."""

    def __init__(self, config: Any, causal: bool) -> None:
        super().__init__()
        width = config.hidden_dim
        self.causal = causal
        self.heads = config.n_heads
        self.dropout = nn.Dropout(config.dropout)
        taps = config.duo_scale["model"].get("mixing", 0)
        self.mixing: Any = NamedParts(weight=torch.zeros(width, taps)) if taps else None
        self.norm1 = NamedParts(weight=torch.ones(width))
        self.norm2 = NamedParts(weight=torch.ones(width))
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        if not causal:
            self.adaLN_modulation = nn.Linear(config.cond_dim, 6 * width)

    def forward(
        self, stream: Tensor, time: Tensor | None, rotary_angles: Tensor, allowed: Tensor | None
    ) -> Tensor:
        if self.mixing:
            width, taps = self.mixing.weight.shape
            padded = F.pad(stream.mT, (taps - 1, 0) if self.causal else (taps // 2, taps // 2))
            stream = stream + F.conv1d(padded, self.mixing.weight[:, None], groups=width).mT
        modulation = (0, 0, 1) * 2 if time is None else self.adaLN_modulation(time)[:, None].chunk(6, -1)
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation

        def rotate(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, -1)
            cos = rotary_angles.cos()
            sin = rotary_angles.sin()
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(vectors.dtype)

        projected = self.attn_qkv(norm(self.norm1, stream, shift1, scale1))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(query), rotate(key), value, allowed)
        stream = stream + gate1 * self.dropout(self.attn_out(attended.transpose(1, 2).flatten(2)))
        return stream + gate2 * self.dropout(self.mlp(norm(self.norm2, stream, shift2, scale2)))


class DuoScaleBackbone(nn.Module):
    """The whole network, from tokens to logits."""

    def __init__(self, config: Any, causal: bool) -> None:
        super().__init__()
        width = config.hidden_dim
        time_width = config.cond_dim
        self.pairs = width // config.n_heads // 2
        self.vocab_embed: Any = NamedParts(embedding=torch.zeros(config.vocab_size, width))
        self.blocks = nn.ModuleList(DuoScaleBlock(config, causal) for _ in range(config.n_blocks))
        self.output_layer: Any = NamedParts(
            norm_final=NamedParts(weight=torch.ones(width)), linear=nn.Linear(width, config.vocab_size)
        )
        if not causal:
            layers = nn.Linear(TIME_FEATURES, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
            self.sigma_map: Any = NamedParts(mlp=nn.Sequential(*layers))
            self.output_layer.adaLN_modulation = nn.Linear(time_width, 2 * width)

    def forward(self, tokens: Tensor, sigma: Tensor | None, present: Tensor | None) -> Tensor:
        """`sigma` is each row's −ln α, or None for a causal model. `present` is false on padding."""
        stream = F.embedding(tokens, self.vocab_embed.embedding)
        time = None
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        allowed = None if present is None else present.bool()[:, None, None]
        if sigma is None:
            earlier = positions[:, None] >= positions
            # Padding attends to itself, or it would attend to nothing.
            allowed = earlier if allowed is None else (allowed & earlier) | (positions[:, None] == positions)
        else:
            features = angles(sigma, TIME_FEATURES // 2)
            time = F.silu(
                self.sigma_map.mlp(torch.cat([features.cos(), features.sin()], -1).to(stream.dtype))
            )
        rotary_angles = angles(positions, self.pairs)
        for block in self.blocks:
            if present is not None:
                stream = stream * present[..., None]
            stream = block(stream, time, rotary_angles, allowed)
        head = self.output_layer
        modulation = () if time is None else head.adaLN_modulation(time)[:, None].chunk(2, -1)
        return head.linear(norm(head.norm_final, stream, *modulation))


class DuoScaleModel(PreTrainedModel):
    """What the causal model and the diffusion model share."""

    config_class = DuoScaleConfig
    base_model_prefix = "backbone"
    causal = False
    _keys_to_ignore_on_load_unexpected: ClassVar = ["rotary_emb.inv_freq"]

    def __init__(self, config: DuoScaleConfig) -> None:
        super().__init__(config)
        self.backbone = DuoScaleBackbone(config, self.causal)
        self.post_init()


class DuoScaleForCausalLM(DuoScaleModel, GenerationMixin):
    """The autoregressive Transformer."""

    causal = True

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> CausalLMOutput:
        logits = self.backbone(input_ids, None, attention_mask)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Generates without a cache, whose interface changes between releases of transformers."""
        return super().generate(*arguments, **options | {"use_cache": False})


class DuoScaleForMaskedLM(DuoScaleModel):
    """The denoiser of masked or uniform diffusion."""

    def forward(
        self,
        input_ids: Tensor,
        timesteps: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **_: Any,
    ) -> MaskedLMOutput:
        """Returns logits of the clean tokens, or SEDD's log scores. `timesteps` is each row's −ln α."""
        if timesteps is None or not getattr(self.config, "time_conditioning", True):
            timesteps = torch.zeros(len(input_ids), device=input_ids.device)
        return MaskedLMOutput(logits=self.backbone(input_ids, timesteps.reshape(-1), attention_mask))

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        steps: int = 32,
        num_return_sequences: int = 1,
        max_length: int | None = None,
        **tokenized: Any,
    ) -> Tensor:
        """Samples whole rows by ancestral steps. Each begins with its `input_ids`, less any padding."""
        if unknown := tokenized.keys() - {"token_type_ids"}:
            raise TypeError(f"a diffusion model's generate has no option {min(unknown)}")
        config = self.config
        length = max_length or config.model_length
        # This holds the prompts, and −1 wherever a token is to be drawn.
        fixed = torch.full((1 if input_ids is None else len(input_ids), length), -1, device=self.device)
        for row, ids in enumerate(() if input_ids is None else input_ids):
            prompt = ids if attention_mask is None else ids[attention_mask[row].bool()]
            if len(prompt) >= length:
                raise ValueError(f"a prompt of {len(prompt)} tokens leaves no room in a row of {length}")
            fixed[row, : len(prompt)] = prompt
        fixed = fixed.repeat_interleave(num_return_sequences, 0)
        is_masked = config.mask_token_id is not None
        noise = (
            torch.full_like(fixed, config.mask_token_id)
            if is_masked
            else torch.randint_like(fixed, config.vocab_size)
        )
        tokens = torch.where(fixed < 0, noise, fixed)
        levels = [*(1 - 0.999 * torch.linspace(1, 1e-5, steps + 1, dtype=torch.float64)).tolist(), 1.0]
        for alpha_t, alpha_s in pairwise(levels):
            sigma = -torch.full((len(tokens),), max(alpha_t, LEAST_ALPHA), device=self.device).log()
            # A row at a time and in float64: less precision quietly lowers the temperature.
            for row, logits in enumerate(self(tokens, sigma).logits):
                posterior = self._unmasking if is_masked else self._resampling
                weights = posterior(logits.double(), tokens[row, :, None], alpha_t, alpha_s).cumsum_(-1)
                draws = torch.rand_like(weights[:, -1:]) * weights[:, -1:]
                drawn = torch.searchsorted(weights, draws, right=True)[:, 0]
                tokens[row] = torch.where(fixed[row] < 0, drawn, fixed[row])
        return tokens

    def _unmasking(self, logits: Tensor, current: Tensor, alpha_t: float, alpha_s: float) -> Tensor:
        """Returns the weights of each token's next value under masked diffusion."""
        mask = self.config.mask_token_id
        chance = (alpha_s - alpha_t) / (1 - alpha_t)
        logits[:, mask] = -torch.inf
        moving = (current == mask).double() * chance
        return (logits.softmax(-1) * moving).scatter_add_(-1, current, 1 - moving)

    def _resampling(self, logits: Tensor, current: Tensor, alpha_t: float, alpha_s: float) -> Tensor:
        """Returns the weights of each token's next value under uniform diffusion: the paper's Eq. 3."""
        size = logits.shape[-1]
        kept = alpha_t / alpha_s
        if self.config.output == "scores":
            p = (logits.scatter(-1, current, 0).softmax(-1) - (1 - alpha_t) / size) / alpha_t
        else:
            p = logits.softmax(-1)
        weights = (alpha_s * p + (1 - alpha_s) / size).clamp_(min=0)
        return weights.scatter_(-1, current, weights.gather(-1, current) * (1 + size * kept / (1 - kept)))
