"""Gives a model of transformers our attention masks, positions and caches."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from duo_scale.errors import first_line
from duo_scale.models.context import NetworkContext
from duo_scale.models.layers import KVCache

_NAME = "duo_scale"
_PROBE_TOKENS = 12
# Of the spread of a row's logits. bfloat16 stays well inside it, and a wrong mask far outside.
_PROBE_TOLERANCE = 0.05


def registered_name() -> str:
    """Returns the `attn_implementation` under which transformers calls our attention."""
    import transformers

    transformers.AttentionInterface.register(_NAME, _attention)
    return _NAME


def keep_causal(layer: nn.Module) -> None:
    """Keeps the tokens of a layer from attending to later positions, whatever a mask allows."""
    for module in layer.modules():
        vars(module)["stays_causal"] = True


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    causal_mask: Tensor | None = None,
    kv_caches: Sequence[KVCache] = (),
    **options: Any,
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if getattr(module, "stays_causal", False) and attention_mask is not None:
        if causal_mask is None:
            raise ValueError("its layers do not hand their arguments on to their attention")
        attention_mask = causal_mask
    if not kv_caches:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    cache = kv_caches[module.layer_idx]
    attended = cache.attend(query, key, value, attention_mask, scale=options.get("scaling"))
    return attended.transpose(1, 2), None


def run_body(body: nn.Module, stream: Tensor, context: NetworkContext) -> Tensor:
    """Returns the last hidden states of a model without its output layer, given its embedded tokens."""
    positions = context.positions
    if positions is None:
        positions = torch.arange(stream.shape[1], device=stream.device) + context.cached_tokens
    positions = torch.atleast_2d(positions)
    # transformers hands these on to `_attention` as they are. With no mask, attention is causal.
    options: dict[str, Any] = {"kv_caches": context.caches} if context.caches else {}
    if (mask := context.attention_mask) is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask[:, None]
        is_earlier = F.pad(
            positions[:, :, None] >= positions[:, None], (context.cached_tokens, 0), value=True
        )
        options |= {"attention_mask": mask, "causal_mask": mask & is_earlier[:, None]}
    return body(inputs_embeds=stream, position_ids=positions, use_cache=False, **options).last_hidden_state


@torch.no_grad()
def require_same_predictions(model: Any) -> None:
    """Raises ValueError unless a loaded model, run in our way, predicts what it does in its own.

    The tokens are given in reverse, with the mask and positions that undo that. A model in which anything but
    masked attention carries them along the row then differs. So does one that changes its logits afterwards.
    """
    tokens = torch.linspace(1, model.config.vocab_size // 2, _PROBE_TOKENS).long()[None]
    expected = model(tokens, use_cache=False).logits.float()
    positions = torch.arange(_PROBE_TOKENS).flip(0)
    context = NetworkContext(attention_mask=positions[:, None] >= positions, positions=positions)
    model.set_attn_implementation(registered_name())
    keep_causal(model)
    try:
        hidden = run_body(model.base_model, model.get_input_embeddings()(tokens.flip(1)), context)
    # Each model fails in its own way.
    except Exception as error:
        raise ValueError(f"it cannot take our attention mask ({first_line(error)})") from None
    found = model.get_output_embeddings()(hidden.flip(1)).float()
    difference = (found - expected).std(-1) / expected.std(-1)
    if not difference.max() <= _PROBE_TOLERANCE:
        raise ValueError("it predicts otherwise under our attention mask and output layer")
