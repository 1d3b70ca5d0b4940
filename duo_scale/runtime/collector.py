"""Keeping Python's garbage collector from going over many objects that all stay."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector for a block of imports.

    Modules stay for good, so if the block imports any, all objects that exist at its end are left out of
    later collections.
    """
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
