"""Settings that belong to a site and not to a recipe."""

import math
import os

from duo_scale.errors import UserError

PATIENCE_VARIABLE = "DUO_SCALE_STORE_PATIENCE"


def number(variable: str, default: float, unit: str) -> float:
    try:
        value = float(os.environ.get(variable) or default)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise UserError(f"{variable} must be a number of {unit}")
    return value


def store_patience() -> float:
    """How many seconds a store may stay away before the work gives up."""
    return number(PATIENCE_VARIABLE, 1200, "seconds")
