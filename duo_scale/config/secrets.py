"""Keeps the secrets in components' settings out of everything that is stored or shown.

A setting of the form env:NAME stands for that environment variable, and is read only when its component is
built. A secret that is written out is moved into a variable as soon as it is read, so no recipe holds one.
"""

import os
import re
from typing import Any

from pydantic import BeforeValidator, ValidationInfo

from duo_scale.config.base import has_credentials, is_stored
from duo_scale.config.environment import SECRET_PREFIX, note_secret, secret_values
from duo_scale.errors import UserError

_REFERENCE = re.compile(r"env:([A-Za-z_][A-Za-z0-9_]*)")
_ALWAYS_SECRET = re.compile(
    r"(api|access|secret|private|auth|license|licence|subscription|account|wandb)_?key(_?id)?$"
    r"|(api|access|auth|bearer|bot|refresh|session|secret|hf|hub|github|slack|wandb|sas)_?token$"
    r"|connection_?string$"
    r"|(secret|password|passwd|passphrase|credential|authorization|webhook(_?url)?|dsn)s?$|^auth$",
    re.IGNORECASE,
)
# A token may also be one of a vocabulary, and a key may be a figure's. So these go by their value too.
_SOMETIMES_SECRET = re.compile(r"(token|key|auth)s?$", re.IGNORECASE)
# This is a service's prefix, or a long stretch that is no word.
_OPAQUE = re.compile(
    r"^(hf_|sk-|xox.-|gh._|glpat-)|(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}|[A-Za-z]{24}"
)
_SHORTEST_KEY = 16
# A smaller number under a secret's name is a count.
_LEAST_SECRET_NUMBER = 1000

# The secrets that were found written out in stored records, by variable. They stay in this process.
_FOUND_IN_RECORDS: dict[str, str] = {}


def is_reference(value: Any) -> bool:
    """Says whether a setting has the form env:NAME."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def _is_secret(name: str, value: str, path: tuple[str, ...], info: ValidationInfo) -> bool:
    """Says whether a setting is a secret. Where a wrong guess would do harm, it refuses a doubtful one."""
    if not value or is_reference(value):
        return False
    if _ALWAYS_SECRET.search(name) or has_credentials(value):
        return True
    if len(value) >= _SHORTEST_KEY and value in secret_values():
        return True
    if not (_SOMETIMES_SECRET.search(name) and _OPAQUE.search(value)):
        return False
    # A secret is no part of a run's identity or a result's key, so a wrong guess is safe only in a callback.
    is_in_callback = path[0] == "callbacks"
    if not (is_in_callback or is_stored(info)):
        raise ValueError(
            f"{name} looks like a secret. If it is one, write env:NAME; if not, rename the setting"
        )
    return is_in_callback


def without_secrets(tree: Any, path: tuple[str, ...], info: ValidationInfo, name: str = "") -> Any:
    """Returns the settings with a reference in place of each secret. Its variable is named by its path."""
    is_under_secret = _ALWAYS_SECRET.search(name) is not None
    if isinstance(tree, dict):
        # A sweep lists the values of a setting one level down.
        names = {key: name if is_under_secret or key == "values" else str(key) for key in tree}
        return {key: without_secrets(tree[key], (*path, str(key)), info, names[key]) for key in tree}
    if isinstance(tree, list | tuple):
        items = (without_secrets(item, (*path, str(index)), info, name) for index, item in enumerate(tree))
        return type(tree)(items)
    # YAML reads a password of digits as a number.
    if is_under_secret and isinstance(tree, int) and tree >= _LEAST_SECRET_NUMBER:
        tree = str(tree)
    if not (isinstance(tree, str) and _is_secret(name, tree, path, info)):
        return tree
    variable = SECRET_PREFIX + re.sub(r"[^A-Za-z0-9]+", "_", "_".join(path)).upper()
    note_secret(tree)
    if is_stored(info):
        _FOUND_IN_RECORDS[variable] = tree
    else:
        # Local workers and SLURM's jobs inherit it.
        os.environ[variable] = tree
    return f"env:{variable}"


def _field_without_secrets(tree: Any, info: ValidationInfo) -> Any:
    return without_secrets(tree, (str(info.field_name),), info)


# This marks a field that holds the settings of several components, or changes to them.
WITHOUT_SECRETS = BeforeValidator(_field_without_secrets)


def with_secrets(tree: Any) -> Any:
    """Returns the settings with the value of each variable that they refer to."""
    if isinstance(tree, dict):
        return {key: with_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(with_secrets, tree))
    if not is_reference(tree):
        return tree
    variable = tree.removeprefix("env:")
    if not (value := os.environ.get(variable) or _FOUND_IN_RECORDS.get(variable)):
        raise UserError(
            f"a plug-in's setting is {tree}, and that variable is not set. Export it before the command "
            "and, on a Ray cluster, before `ray start` on every node"
        )
    note_secret(value)
    return value
