"""Settings that belong to a site and not to a recipe."""

import math
import os
import re

from duo_scale.errors import UserError

PATIENCE_VARIABLE = "DUO_SCALE_STORE_PATIENCE"
STALL_VARIABLE = "DUO_SCALE_STALL_SECONDS"
CHECKSUM_VARIABLE = "AWS_REQUEST_CHECKSUM_CALCULATION"
SECRET_NAME = re.compile(r"(SECRET|SECRET_ACCESS_KEY|SECRET_KEY|TOKEN|PASSWORD|API_KEY|ACCESS_KEY_ID)$")
# Anything shorter would match ordinary words.
_SHORTEST_SECRET = 8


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


def stall_seconds() -> float:
    """How long work must stand still, at the least, before its workers are given up. 0 never gives up."""
    return number(STALL_VARIABLE, 180, "seconds")


def secret_values() -> list[str]:
    secrets = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
    return [value for value in secrets if len(value) >= _SHORTEST_SECRET]


def redact(text: str) -> str:
    """For text that is stored: a library's error message may quote what it was given."""
    for value in secret_values():
        text = text.replace(value, "[secret]")
    return text
