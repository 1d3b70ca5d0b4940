"""What every export's `generate` shares: its options, and the steps of the ancestral samplers.

An export's own code holds a copy of this, so it may import only torch and the standard library.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# These options of transformers' `generate` and `forward` change nothing here, whatever their values.
WITHOUT_EFFECT = {
    "use_cache",
    "cache_position",
    "token_type_ids",
    "tokenizer",
    "transformers_version",
    "_from_model_config",
}
# With these values, an option asks for what is done anyway.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "typical_p": 1, "top_k": 0, "logits_to_keep": 0}


def refuse_options(function: str, options: dict[str, Any]) -> None:
    """Raises TypeError if any of these options asks for something, as nothing is going to heed them."""
    for name, value in sorted(options.items()):
        is_off = value is None or value is False
        is_neutral = isinstance(value, int | float) and value == NEUTRAL.get(name)
        if not (is_off or is_neutral or name in WITHOUT_EFFECT):
            raise TypeError(f"this model's {function} has no option {name}")


class Request(NamedTuple):
    """What `generate` was asked to draw."""

    # Each sample's start, without padding.
    prompts: list[list[int]]
    steps: int
    temperature: float
    top_p: float
    # None stands for torch's own random numbers.
    seed: int | None
    length: int
    # How many tokens follow each prompt, or None to fill one row of `length`.
    new_tokens: int | None
    # What follows the first of these tokens is thrown away.
    ends: tuple[int, ...]
    padding: int


def with_generation_configs(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options, with what the model's own generation_config and then a given one add to them."""
    options = dict(options)
    merged = model.generation_config.to_diff_dict()
    # transformers copies this from config.json, and a row of packed text goes on after an EOS.
    if merged.get("eos_token_id") == model.config.eos_token_id:
        del merged["eos_token_id"]
    if given := options.pop("generation_config", None):
        # In transformers 4 this is false by default, and so is not among the differences.
        merged |= given.to_diff_dict() | {"do_sample": given.do_sample}
    asked = {name: value for name, value in options.items() if value is not None}
    if asked.keys() & {"max_length", "max_new_tokens"}:
        merged |= {"max_length": None, "max_new_tokens": None}
    return {name: value for name, value in (merged | asked).items() if value is not None}


def take_count(options: dict[str, Any], name: str, default: Any = None, least: int = 1) -> Any:
    """Removes an option that must be a whole number, and returns it."""
    count = options.pop(name, default)
    if count is not None and (not isinstance(count, int) or count < least):
        raise ValueError(f"{name} must be a whole number of at least {least}, and not {count!r}")
    return count


def unpadded(input_ids: Tensor, attention_mask: Tensor | None) -> list[list[int]]:
    if input_ids.dim() != 2:
        raise ValueError("input_ids must have the shape [rows, tokens]")
    present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return [ids[is_present.bool()].tolist() for ids, is_present in zip(input_ids, present, strict=True)]


def take_request(
    options: dict[str, Any], prompts: list[list[int]], config: Any, ends_at_eos: bool
) -> Request:
    """Removes the options that say what to draw and checks them, and then refuses any other."""
    temperature = options.pop("temperature", 1.0)
    top_p = options.pop("top_p", 1.0)
    if not (0 <= temperature < math.inf and 0 < top_p <= 1):
        raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1")
    seed = take_count(options, "seed", least=0)
    if not options.pop("do_sample", True):
        # Diffusion has noise whichever tokens it takes, and the same call must now give the same text.
        temperature = 0
        seed = seed or 0
    length = take_count(options, "max_length")
    new_tokens = take_count(options, "max_new_tokens")
    if length and new_tokens:
        raise ValueError("give max_new_tokens or max_length, and not both")
    length = length or config.model_length
    if new_tokens:
        prompts = [prompt or [config.bos_token_id] for prompt in prompts]
    elif (longest := max(map(len, prompts))) >= length:
        raise ValueError(
            f"a prompt of {longest} tokens leaves no room in a row of {length}; give max_new_tokens"
        )
    copies = take_count(options, "num_return_sequences", 1)
    prompts = [prompt for prompt in prompts for _ in range(copies)]
    steps = take_count(options, "steps", getattr(config, "blocks", {}).get("steps", 32))
    eos = options.pop("eos_token_id", config.eos_token_id if ends_at_eos else [])
    ends = tuple(torch.as_tensor(eos).reshape(-1).tolist())
    padding = options.pop("pad_token_id", ends[0] if ends else 0)
    if options.pop("bos_token_id", config.bos_token_id) != config.bos_token_id:
        raise ValueError(f"this model's rows begin with the bos_token_id {config.bos_token_id}")
    refuse_options("generate", options)
    return Request(prompts, steps, temperature, top_p, seed, length, new_tokens, ends, padding)


@torch.no_grad()
def generate_rows(
    model: Any,
    draw: Callable[[Request], list[list[int]]],
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Does the work of `generate` for a sampler that is not transformers'. `draw` returns whole texts."""
    config = model.config
    options = with_generation_configs(model, options)
    prompts = [[]] if input_ids is None else unpadded(input_ids, attention_mask)
    record = config.duo_scale
    gives_answers = record.get("trained_on_pairs") and "pair_share" not in record and all(prompts)
    continues_in_blocks = hasattr(config, "blocks") and all(len(prompt) > 1 for prompt in prompts)
    request = take_request(options, prompts, config, gives_answers or continues_in_blocks)

    starts = request.prompts
    if request.new_tokens and input_ids is not None and input_ids.numel():
        # As in transformers, the new tokens follow the input as it was given, with its padding.
        starts = input_ids.repeat_interleave(len(starts) // len(input_ids), 0).tolist()
    rows = []
    for start, prompt, text in zip(starts, request.prompts, draw(request), strict=True):
        new = text[len(prompt) :]
        kept = next((count for count, token in enumerate(new, 1) if token in request.ends), len(new))
        rows.append(start + new[:kept] + [request.padding] * (len(new) - kept))
    return torch.tensor(rows, device=model.device)


def distribution(logits: Tensor, request: Request) -> Tensor:
    """Returns the network's p at the request's temperature, and then cut to its nucleus."""
    if request.temperature == 0:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1)
    p = ((logits - logits.amax(-1, keepdim=True)) / request.temperature).softmax(-1)
    if request.top_p == 1:
        return p
    ranked, order = p.sort(dim=-1, descending=True, stable=True)
    ranked = ranked * (ranked.cumsum(-1) - ranked < request.top_p)
    return p.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))


def noised(fixed: Tensor, config: Any, generator: torch.Generator | None) -> Tensor:
    """Returns the tokens with pure noise in place of each −1."""
    if config.mask_token_id is not None:
        return fixed.masked_fill(fixed < 0, config.mask_token_id)
    noise = torch.randint(config.vocab_size, fixed.shape, generator=generator, device=fixed.device)
    return torch.where(fixed < 0, noise, fixed)


def ancestral_step(
    logits: Tensor,
    tokens: Tensor,
    alpha_t: float,
    alpha_s: float,
    request: Request,
    config: Any,
    generator: torch.Generator | None,
) -> Tensor:
    """Draws the tokens at the level α_s, given those at the noisier α_t and the network's logits for them."""
    posterior = resampling if config.mask_token_id is None else unmasking
    rows = []
    # A row at a time and in float64: less precision quietly lowers the temperature.
    for row_logits, current in zip(logits, tokens, strict=True):
        weights = posterior(row_logits.double(), current[:, None], alpha_t, alpha_s, request, config)
        weights.cumsum_(-1)
        draws = weights.new_empty(len(weights), 1).uniform_(generator=generator) * weights[:, -1:]
        rows.append(torch.searchsorted(weights, draws, right=True)[:, 0])
    return torch.stack(rows)


def unmasking(
    logits: Tensor, current: Tensor, alpha_t: float, alpha_s: float, request: Request, config: Any
) -> Tensor:
    """Returns the weights of each token's next value under masked diffusion."""
    mask = config.mask_token_id
    chance = (alpha_s - alpha_t) / (1 - alpha_t)
    logits[:, mask] = -torch.inf
    moving = (current == mask).double() * chance
    return (distribution(logits, request) * moving).scatter_add_(-1, current, 1 - moving)


def resampling(
    logits: Tensor, current: Tensor, alpha_t: float, alpha_s: float, request: Request, config: Any
) -> Tensor:
    """Returns the weights of each token's next value under uniform diffusion: the paper's Eq. 3."""
    size = logits.shape[-1]
    kept = alpha_t / alpha_s
    if config.output == "scores":
        p = (logits.scatter(-1, current, 0).softmax(-1) - (1 - alpha_t) / size) / alpha_t
        if (request.temperature, request.top_p) != (1, 1):
            p = distribution(p.clamp(min=0).log(), request)
    else:
        p = distribution(logits, request)
    weights = (alpha_s * p + (1 - alpha_s) / size).clamp_(min=0)
    return weights.scatter_(-1, current, weights.gather(-1, current) * (1 + size * kept / (1 - kept)))
