"""A causal model that duo-scale taught to denoise a block of tokens at a time.

It is transformers' own class with another `generate`, and needs only torch and transformers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from duo_scale.tools.convert.generation import (
    Request,
    ancestral_step,
    noised,
    take_count,
    take_request,
    unpadded,
    with_generation_configs,
)

ATTENTION = "duo_scale_blocks"
IMPOSSIBLE_LOGIT = -1e6

# Each layer's keys and values for the clean tokens that it has seen.
Cache = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class BlockCall:
    """What the attention layers are told about a call that denoises a block."""

    cache: Cache
    # How many tokens the cache is left with.
    kept: int
    # This many layers, from the first, stay causal inside a block, and use this mask.
    causal_layers: int
    causal_mask: Tensor


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    block_call: BlockCall | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Is transformers' own `sdpa`, unless the call denoises a block."""
    if block_call:
        layer = module.layer_idx
        if layer in block_call.cache:
            earlier_keys, earlier_values = block_call.cache[layer]
            key = torch.cat([earlier_keys, key], 2)
            value = torch.cat([earlier_values, value], 2)
        block_call.cache[layer] = key[:, :, : block_call.kept], value[:, :, : block_call.kept]
        if layer < block_call.causal_layers:
            attention_mask = block_call.causal_mask.to(query.device)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


transformers.AttentionInterface.register(ATTENTION, attention)
transformers.AttentionMaskInterface.register(ATTENTION, sdpa_mask)


class BlockGenerationMixin:
    """Gives a causal model of transformers the block-wise ancestral sampler."""

    def block_logits(self: Any, clean: Tensor, noisy: Tensor, cache: Cache | None = None) -> Tensor:
        """Returns the logits [rows, block, vocabulary] of a noisy block that follows whole clean blocks.

        Each token is predicted at the position before it, which does not attend to it. So the last clean
        token counts as part of the block, and `cache` is left with those before it.
        """
        if self.config._attn_implementation != ATTENTION:
            self.set_attn_implementation(ATTENTION)
        cache = {} if cache is None else cache
        cached = cache[0][0].shape[2] if cache else 0
        start = clean.shape[1]
        tokens = torch.cat([clean, noisy], 1)
        keys = torch.arange(tokens.shape[1], device=tokens.device)
        queries = keys[cached:, None]
        causal_mask = (keys <= queries)[None, None]
        mask = torch.where(queries < start - 1, causal_mask, keys != queries + 1)
        hidden = self.base_model(
            input_ids=tokens[:, cached:],
            position_ids=queries.T,
            attention_mask=mask,
            use_cache=False,
            block_call=BlockCall(cache, max(0, start - 1), self.config.blocks["causal_layers"], causal_mask),
        ).last_hidden_state
        # Nothing predicts a row's first token, which is always given.
        places = (keys[start:] - 1).clamp(min=0) - cached
        return self.get_output_embeddings()(hidden[:, places.to(hidden.device)]).to(tokens.device)

    @torch.no_grad()
    def generate(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        streamer: Any = None,
        **options: Any,
    ) -> Tensor:
        """Returns `input_ids` and up to `max_new_tokens` more, in `steps` network calls for each block.

        A prompt that does not begin with BOS is read with one in front. It also takes `max_length`,
        `temperature`, `top_p`, `do_sample`, `seed`, `num_return_sequences`, `eos_token_id`, `pad_token_id`
        and `generation_config`.
        """
        if input_ids is None:
            input_ids = torch.tensor([[self.config.bos_token_id]], device=self.device)
        request = self._request(input_ids, attention_mask, with_generation_configs(self, options))
        result = [input_ids.repeat_interleave(len(request.prompts) // len(input_ids), 0)]
        if streamer:
            streamer.put(result[0].cpu())
        ends = input_ids.new_tensor(request.ends)
        has_ended = input_ids.new_zeros(len(request.prompts), dtype=torch.bool)
        for tokens in self._new_tokens(request):
            tokens = tokens.to(input_ids.device).masked_fill(has_ended, request.padding)
            result.append(tokens[:, None])
            if streamer:
                streamer.put(tokens.cpu())
            has_ended |= torch.isin(tokens, ends)
            if has_ended.all():
                break
        if streamer:
            streamer.end()
        return torch.cat(result, 1)

    def _request(
        self: Any, input_ids: Tensor, attention_mask: Tensor | None, options: dict[str, Any]
    ) -> Request:
        config = self.config
        bos = config.bos_token_id
        prompts = [ids if ids[:1] == [bos] else [bos, *ids] for ids in unpadded(input_ids, attention_mask)]
        padding = self.generation_config.pad_token_id
        if attention_mask is None and len(prompts) > 1 and any(padding in prompt[1:] for prompt in prompts):
            raise ValueError("these prompts may have padding, so give their attention_mask")
        if "max_new_tokens" not in options:
            # By default the text fits between the BOS and the EOS of a row in training.
            length = take_count(options, "max_length", config.model_length - 2)
            if length <= input_ids.shape[1]:
                raise ValueError(f"the prompt leaves no room in {length} tokens; give max_new_tokens")
            options["max_new_tokens"] = length - input_ids.shape[1]
        return take_request(options, prompts, config, ends_at_eos=True)

    def _new_tokens(self: Any, request: Request) -> Iterator[Tensor]:
        """Yields the next token of every prompt, and draws a block whenever one of them has none left."""
        size = self.config.blocks["size"]
        limit = self.config.blocks["max_positions"]
        lengths = [len(prompt) for prompt in request.prompts]
        new_tokens = request.new_tokens or 0
        total = max(lengths) + new_tokens
        if total >= limit:
            raise ValueError(f"the text would have {total} tokens with its BOS, and the most is {limit - 1}")
        # The last block is drawn whole.
        length = min(limit, size * math.ceil(total / size))
        padded = [prompt + [-1] * (length - len(prompt)) for prompt in request.prompts]
        tokens = torch.tensor(padded, device=self.device)
        firsts = tokens.new_tensor(lengths)[:, None]
        generator = None if request.seed is None else torch.Generator(self.device).manual_seed(request.seed)
        cache: Cache = {}
        start = min(lengths) // size * size
        for count in range(new_tokens):
            while start <= max(lengths) + count:
                tokens[:, start : start + size] = self._draw_block(tokens, start, cache, request, generator)
                start += size
            yield tokens.gather(1, firsts + count)[:, 0]

    def _draw_block(
        self: Any,
        tokens: Tensor,
        start: int,
        cache: Cache,
        request: Request,
        generator: torch.Generator | None,
    ) -> Tensor:
        """Returns the block at `start`, with a token in place of each −1."""
        config = self.config
        end = start + config.blocks["size"]
        fixed = tokens[:, start:end]
        # Every row in training ends in EOS, which says nothing of a longer text.
        longest = max(map(len, request.prompts)) + (request.new_tokens or 0)
        has_false_end = start < config.model_length <= min(end, longest)
        block = noised(fixed, config, generator)
        levels = 1 - 0.999 * torch.linspace(1, 0, request.steps + 1, dtype=torch.float64)
        for alpha_t, alpha_s in pairwise(levels.tolist()):
            logits = self.block_logits(tokens[:, :start], block, cache).float()
            if has_false_end:
                logits[..., config.eos_token_id] = IMPOSSIBLE_LOGIT
            drawn = ancestral_step(logits, block, alpha_t, alpha_s, request, config, generator)
            block = torch.where(fixed < 0, drawn, fixed)
        return block
