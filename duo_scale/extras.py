"""Heavy packages that only some commands need."""

import importlib.util
import shlex
import sys

from duo_scale.errors import UserError

# As in the extras of pyproject.toml.
REQUIREMENTS = {
    "mauve": "mauve-text>=0.4",
    "lm_eval": "lm-eval>=0.4.13",
    "peft": "peft>=0.18",
    "gcsfs": "gcsfs>=2026.12",
    "adlfs": "adlfs>=2026.8",
    "wandb": "wandb>=0.32",
}


def require_extra(module: str) -> None:
    """Raises UserError, with the command that installs it, if this optional module is missing."""
    found = importlib.util.find_spec(module)
    # Any folder of that name passes for a package with no origin, and W&B leaves one where it runs.
    if found is None or found.origin is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", REQUIREMENTS[module]])
        raise UserError(f"this needs a package that is not installed; run: {command}")
