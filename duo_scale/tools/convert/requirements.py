"""The libraries that plug-ins import, as pip names them."""

import ast
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata

from duo_scale.registry.plugins import PluginCode

_ALWAYS = ("torch", "transformers")


def requirements_of(plugins: Iterable[PluginCode], also: Iterable[str] = ()) -> tuple[list[str], list[str]]:
    """Returns NAME==VERSION of each library that is installed here, and the names of the other imports."""
    modules = {module for code in plugins for module in _imports(code)}.union(also)
    modules -= {"duo_scale", *_ALWAYS, *sys.stdlib_module_names}
    # This reads the record of every installed package.
    providers = metadata.packages_distributions() if modules else {}
    libraries = {library for module in modules for library in providers.get(module, ())}
    # A local version, such as torch's +cpu, names a build that suits only some machines.
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted({*_ALWAYS, *libraries})]
    return pins, sorted(modules - providers.keys())


def _imports(code: PluginCode) -> Iterator[str]:
    """Yields the top-level modules that the code imports, other than its own package."""
    own = {name.partition("/")[0] for name in code.files}
    for source in code.files.values():
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            # A package may hold a file that nothing imports.
            continue
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names = [node.module]
            yield from {name.partition(".")[0] for name in names} - own
