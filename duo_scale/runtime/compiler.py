"""torch.compile where it works, and the plain function, with a notice, where it does not."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from duo_scale.runtime.fallbacks import report_fallback

# One graph for each objective, chunk shape and gradient mode; torch's default of 8 is soon reached.
GRAPHS_PER_FUNCTION = 64


@functools.cache
def can_compile(device_type: str) -> bool:
    """Says whether torch.compile can work here, and warns once if it cannot."""
    missing = missing_tool(device_type)
    if missing:
        report_fallback("uncompiled", missing)
    return not missing


def missing_tool(device_type: str) -> str | None:
    """Describes what torch.compile lacks on this machine, or returns None if it lacks nothing."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if device_type == "cuda":
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            return "no C compiler was found for triton (install gcc, or point CC at one)"
    elif not shutil.which(compiler):
        return f"no C++ compiler was found (install {compiler}, or point CXX at one)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers are missing (install python3-dev)"
    if device_type == "cuda" and not importlib.util.find_spec("triton"):
        return "triton is not installed"
    return None


@functools.cache
def compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """Returns `function` compiled for each shape it meets, or unchanged if compiling is impossible.

    Shapes stay static because a dynamic kernel is tuned to the first shape seen, and a resumed run could
    then round differently from an undisturbed one.
    """
    if not can_compile(device_type):
        return function
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, GRAPHS_PER_FUNCTION)
    # A backward graph would otherwise be compiled inside `backward`, where there is nothing to fall back on.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    current = torch.compile(function, dynamic=False)

    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments, **options)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            inner = error.inner_exception
            cause = f"{type(inner).__name__}: {inner}".splitlines()[0]
            report_fallback("uncompiled", f"the compiler failed ({cause})")
            current = function
            return function(*arguments, **options)

    return call
