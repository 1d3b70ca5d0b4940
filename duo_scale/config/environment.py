"""Settings that belong to a site and not to a recipe."""

import math
import os
import re

from duo_scale.errors import UserError

PATIENCE_VARIABLE = "DUO_SCALE_STORE_PATIENCE"
STALL_VARIABLE = "DUO_SCALE_STALL_SECONDS"
CHECKSUM_VARIABLE = "AWS_REQUEST_CHECKSUM_CALCULATION"
SECRET_NAME = re.compile(
    r"(SECRET|TOKEN|PASSWORD|ACCESS_KEY_ID|CONNECTION_STRING|(SECRET_ACCESS|SECRET|API|ACCOUNT|STORAGE)_KEY)$"
)
# Azure's keys and signatures, and Google's tokens and private keys. These may be a part of a variable, or
# come from a file or a service, so they are known by their form.
_SECRET_FORM = re.compile(
    r"((?<=AccountKey=)|(?<=\bsig=))[\w+/=%]{16,}|\bya29\.[\w.-]{16,}"
    r"|-----BEGIN PRIVATE KEY-----.*?-----END PRIVATE KEY-----",
    re.DOTALL,
)
# A secret in a component's settings is moved into a variable whose name begins so.
SECRET_PREFIX = "DUO_SCALE_SECRET_"
# Anything shorter would match ordinary words.
_SHORTEST_SECRET = 8
_NOTED_SECRETS: set[str] = set()


def number(variable: str, default: float, unit: str) -> float:
    """Reads a number that may not be negative from an environment variable."""
    try:
        value = float(os.environ.get(variable) or default)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise UserError(f"{variable} must be a number of {unit}")
    return value


def store_patience() -> float:
    """Returns for how many seconds a store may be unreachable before the work gives up."""
    return number(PATIENCE_VARIABLE, 1200, "seconds")


def stall_seconds() -> float:
    """Returns the least time that work must stand still before its workers are given up. 0 means never."""
    return number(STALL_VARIABLE, 180, "seconds")


def note_secret(value: str) -> None:
    """Has `redact` take this value out too, whatever its variable is called."""
    _NOTED_SECRETS.add(value)


def secret_values() -> list[str]:
    """Lists the secrets that this process knows. The longest come first, as one may hold another."""
    names = (name for name in os.environ if SECRET_NAME.search(name) or name.startswith(SECRET_PREFIX))
    secrets = _NOTED_SECRETS | {os.environ[name] for name in names}
    return sorted((value for value in secrets if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def redact(text: str) -> str:
    """Takes secrets out of text that is to be stored. A library's error may quote what it was given."""
    for value in secret_values():
        text = text.replace(value, "[secret]")
    return _SECRET_FORM.sub("[secret]", text)
