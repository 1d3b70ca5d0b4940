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

from duo_scale.tools.convert.generation import Request, ancestral_step, generate_rows, noised, refuse_options

LEAST_ALPHA = 0.001
TIME_FEATURES = 256

# transformers ignores these unless it is also told to sample.
FOR_SAMPLING = "temperature", "top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"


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

    def forward(
        self, tokens: Tensor, sigma: Tensor | None, present: Tensor | None, states: list[Tensor] | None = None
    ) -> Tensor:
        """`sigma` is each row's −ln α, or None for a causal model. `present` is false on padding.

        Each block's input is added to `states`, and then the normalised stream that makes the logits.
        """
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
            if states is not None:
                states.append(stream)
            stream = block(stream, time, rotary_angles, allowed)
        head = self.output_layer
        modulation = () if time is None else head.adaLN_modulation(time)[:, None].chunk(2, -1)
        stream = norm(head.norm_final, stream, *modulation)
        if states is not None:
            states.append(stream)
        return head.linear(stream)


class DuoScaleModel(PreTrainedModel):
    """What the causal model and the diffusion model share."""

    config_class = DuoScaleConfig
    base_model_prefix = "backbone"
    causal = False
    # The loss is a mean over one batch, which Trainer must know when it accumulates gradients.
    accepts_loss_kwargs = False
    _keys_to_ignore_on_load_unexpected: ClassVar = ["rotary_emb.inv_freq"]

    def __init__(self, config: DuoScaleConfig) -> None:
        super().__init__(config)
        self.backbone = self._new_backbone()
        self.post_init()

    def _new_backbone(self) -> Any:
        return DuoScaleBackbone(self.config, self.causal)

    def _logits(
        self, tokens: Tensor, sigma: Tensor | None, present: Tensor | None, states: list[Tensor] | None
    ) -> Tensor:
        return self.backbone(tokens, sigma, present, states)

    def _gives_token_logits(self) -> bool:
        return self.config.output == "logits"

    def _output(
        self,
        tokens: Tensor,
        sigma: Tensor | None,
        present: Tensor | None,
        labels: Tensor | None,
        options: dict[str, Any],
    ) -> Any:
        """Does the work of `forward`. A label of −100 is left out of the loss."""

        def is_asked(name: str) -> bool:
            asked = options.pop(name, None)
            return getattr(self.config, name, False) if asked is None else asked

        states: list[Tensor] | None = [] if is_asked("output_hidden_states") else None
        as_dict = is_asked("return_dict")
        options["output_attentions"] = is_asked("output_attentions")
        refuse_options("forward", options)
        if labels is not None and not self._gives_token_logits():
            raise TypeError("this model's network does not give the logits of tokens, so it takes no labels")
        logits = self._logits(tokens, sigma, present, states)
        loss = None
        if labels is not None:
            predictions, targets = (logits[:, :-1], labels[:, 1:]) if self.causal else (logits, labels)
            loss = F.cross_entropy(predictions.mT.float(), targets.to(logits.device))
        kind = CausalLMOutput if self.causal else MaskedLMOutput
        output = kind(loss=loss, logits=logits, hidden_states=None if states is None else tuple(states))
        return output if as_dict else output.to_tuple()


class DuoScaleForCausalLM(DuoScaleModel, GenerationMixin):
    """The autoregressive Transformer."""

    causal = True

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        return self._output(input_ids, None, attention_mask, labels, options)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Generates without a cache, whose interface changes between releases of transformers."""
        refuse_options("generate", {name: options.get(name) for name in ("cache_implementation", "labels")})
        if options.get("temperature") == 0:
            options |= {"do_sample": False, "temperature": 1.0}
        elif options.get("do_sample") is None and any(options.get(name) is not None for name in FOR_SAMPLING):
            options["do_sample"] = True
        return super().generate(*arguments, **options | {"use_cache": False})


class DuoScaleForMaskedLM(DuoScaleModel, GenerationMixin):
    """The denoiser of masked or uniform diffusion."""

    def forward(
        self,
        input_ids: Tensor,
        timesteps: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Returns logits of the clean tokens, or SEDD's log scores. `timesteps` is each row's −ln α.

        With the clean tokens as `labels`, the loss is their plain cross-entropy, and not a bound.
        """
        if timesteps is None or not getattr(self.config, "time_conditioning", True):
            timesteps = torch.zeros(len(input_ids), device=input_ids.device)
        sigma = timesteps.reshape(-1).expand(len(input_ids))
        return self._output(input_ids, sigma, attention_mask, labels, options)

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        steps: int | None = None,
        num_return_sequences: int | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> Tensor:
        """Samples by 32 or `steps` ancestral steps.

        It returns `input_ids` and `max_new_tokens` more or, without those, whole rows that each begin with a
        prompt less its padding. It also takes `temperature`, `top_p`, `do_sample`, `seed`, `eos_token_id`,
        `pad_token_id` and `generation_config`.
        """
        options |= {"steps": steps, "num_return_sequences": num_return_sequences, "max_length": max_length}
        return generate_rows(self, self._draw, input_ids, attention_mask, options)

    def _draw(self, request: Request) -> list[list[int]]:
        """Returns whole texts. The network always reads a full row, which slides along a longer text."""
        generator = None if request.seed is None else torch.Generator(self.device).manual_seed(request.seed)
        if request.new_tokens is None:
            return self._fill(request.prompts, request, generator)
        # A row holds the text's BOS and this many tokens. Its last is thrown away, as it is always an EOS.
        room = request.length - 2
        texts = [list(prompt) for prompt in request.prompts]
        sizes = [len(text) + request.new_tokens for text in texts]
        while unfinished := [
            (text, size) for text, size in zip(texts, sizes, strict=True) if len(text) < size
        ]:
            windows = []
            for text, size in unfinished:
                start = 1 if len(text) <= room else min(len(text) - room // 2, size - room)
                windows.append([text[0], *text[start:]])
            rows = self._fill(windows, request, generator)
            for (text, size), window, row in zip(unfinished, windows, rows, strict=True):
                text += row[len(window) : -1][: size - len(text)]
        return texts

    def _fill(
        self, starts: list[list[int]], request: Request, generator: torch.Generator | None
    ) -> list[list[int]]:
        """Returns a whole row for each start."""
        # This holds the starts, and −1 wherever a token is to be drawn.
        padded = [start + [-1] * (request.length - len(start)) for start in starts]
        fixed = torch.tensor(padded, device=self.device)
        tokens = noised(fixed, self.config, generator)
        times = torch.linspace(1, 1e-5, request.steps + 1, dtype=torch.float64)
        for alpha_t, alpha_s in pairwise([*(1 - 0.999 * times).tolist(), 1.0]):
            sigma = -torch.full((len(tokens),), max(alpha_t, LEAST_ALPHA), device=self.device).log()
            logits = self(tokens, sigma, return_dict=True).logits
            drawn = ancestral_step(logits, tokens, alpha_t, alpha_s, request, self.config, generator)
            tokens = torch.where(fixed < 0, drawn, fixed)
        return tokens.tolist()
