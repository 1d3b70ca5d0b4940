"""A run that cannot have its fastest code goes on with slower code, and says so in one recognisable form."""

import logging
import re

log = logging.getLogger(__name__)

# The second form is torch's own, for a function that it has given up compiling.
_NOTICE = re.compile(r"Running .+?, which is slower: .+|torch\._dynamo hit config\.\w*recompile_limit.*")


def report_fallback(how: str, cause: str) -> None:
    """Warns that slower code is running.

    `how` follows the word "Running", as in "uncompiled" or "without fused attention".
    """
    log.warning("Running %s, which is slower: %s.", how, cause)


def fallbacks_in(text: str) -> list[str]:
    """Returns the distinct fall-backs that a log names."""
    return list(dict.fromkeys(_NOTICE.findall(text)))
