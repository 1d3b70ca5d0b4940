"""The Python API, and the work that the command line shares with it.

Import the public names from `duo_scale` itself. The modules here are private.
"""

from duo_scale.api.commands import compare, distill, evaluate, history, train
from duo_scale.api.deleting import delete
from duo_scale.api.model import Model, Sample, load
from duo_scale.evaluation.bound import Score

__all__ = ["Model", "Sample", "Score", "compare", "delete", "distill", "evaluate", "history", "load", "train"]
