"""The names under which TensorBoard and W&B show a run's figures."""

from collections.abc import Mapping

from duo_scale.registry.student_samples import SAMPLE_KEYS

# TensorBoard's HParams table shows the first few tags of the alphabet, and the bound must be among them.
_TAGS = {
    "loss": "train/loss",
    "loss_variance": "train/loss_variance",
    "grad_norm": "train/grad_norm",
    "grad_variance": "train/grad_variance",
    "grad_noise_ratio": "train/grad_noise_ratio",
    "lr": "train/lr",
    "tokens_per_second": "speed/tokens_per_second",
    "flop_utilisation": "speed/flop_utilisation",
    "data_wait_seconds": "speed/data_wait_seconds",
    "validation_nll": "bound/validation_nll",
    "validation_stderr": "bound/validation_stderr",
    "validation_padding": "bound/validation_padding",
    "validation_rows": "bound/validation_rows",
    **{name: f"schedule/{name}" for name in ("tau", "alpha_low", "alpha_high", "delta")},
    **{name: f"student/{name}" for name in SAMPLE_KEYS},
}


def tagged(row: Mapping[str, float]) -> dict[str, float]:
    """Returns a logged row's figures by their tags, without its step."""
    return {_tag(name): value for name, value in row.items() if name != "step"}


def _tag(name: str) -> str:
    # A mixture's source follows the slash.
    group = "bound" if name.startswith("validation_nll/") else "custom"
    return _TAGS.get(name, f"{group}/{name}")
