"""What holds for every method of a built-in process. A method with a new process states its own traits."""

TRAITS_OF_PROCESS: dict[str, dict[str, bool]] = {
    "autoregressive": {"is_causal": True},
    "absorbing": {"has_mask_token": True, "keeps_unmasked_tokens": True},
    "uniform": {},
    "gaussian": {"has_continuous_latents": True},
}
# Each is false unless a process or a method says otherwise. `Method` explains them.
TRAITS = ("is_causal", "has_mask_token", "keeps_unmasked_tokens", "has_continuous_latents")
