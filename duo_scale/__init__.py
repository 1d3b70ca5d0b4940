"""Train, distil and evaluate Duo diffusion language models.

The names in `__all__`, `duo_scale.ext` and the command line are the public interface. Every other
submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from duo_scale.errors import DuoScaleError
from duo_scale.version import VERSION as __version__

if TYPE_CHECKING:
    from duo_scale.api import Model, Sample, Score, compare, delete, distill, evaluate, history, load, train
    from duo_scale.cli.in_process import command

__all__ = [
    "DuoScaleError", "Model", "Sample", "Score", "__version__",
    "command", "compare", "delete", "distill", "evaluate", "history", "load", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # On first use, so that the command line can answer --help without importing torch.
    if name == "command":
        return importlib.import_module("duo_scale.cli.in_process").command
    if name in __all__:
        return getattr(importlib.import_module("duo_scale.api"), name)
    raise AttributeError(f"module 'duo_scale' has no attribute {name!r}")
