"""Finding and importing plug-ins.

Code runs only if the user has named it on this machine, now or earlier, or if a launch that this process
works for lists it. A ref, NAME@SHA256, stands for one version of a plug-in. Several can be loaded at once.

- `load_plugin` takes a file, folder or module that the user names, and keeps its code in their data folder.
- `with_notebook_components` adds the components of this process that a recipe chooses, which have no file.
- `publish` copies the code of some refs into a root, when a launch begins.
- `load_published` loads it from there. Only a process that works for that launch may call it, or an
  exported model, whose code the user has told transformers to trust.
"""

import atexit
import codecs
import contextlib
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from duo_scale.config.choice import PLUGIN_REF, shortened
from duo_scale.config.components import REGISTERED, Component
from duo_scale.errors import DuoScaleError, UserError
from duo_scale.recipes import notebook
from duo_scale.registry.plugins import PluginCode, folder_of
from duo_scale.storage.store import Store, open_store

log = logging.getLogger(__name__)

_MOST_FILES = 1000
_MOST_BYTES = 10 * 2**20


class _Loaded(NamedTuple):
    """A plug-in that has been imported, with the components that it registered."""

    code: PluginCode
    components: list[type[Component]]


# The key is the code's hash and, in a package, the submodule that was asked for.
_LOADED: dict[tuple[str, str], _Loaded] = {}
# All that was registered while plug-ins were imported, by those that failed too.
_FROM_FILES: set[type[Component]] = set()


def load_plugin(plugin: str | os.PathLike[str]) -> str:
    """Loads a file, a package's folder, an installed module or a ref that is at hand, and returns its ref."""
    plugin = os.fspath(plugin)
    if not PLUGIN_REF.fullmatch(plugin):
        name, code = _find(plugin)
        plugin = f"{name.replace('@', '_')}@{code.sha256}"
        _load(plugin, code)
        try:
            code.save(_users_copies())
        except DuoScaleError as error:
            log.warning("The plug-in %s will have to be named again next time: %s.", name, error)
    if not components_in(plugin):
        raise UserError(
            f"the plug-in {shortened(plugin)} registers nothing; mark its classes with @register(KIND)"
        )
    return plugin


def with_notebook_components(plugins: Sequence[str], kinds: Collection[str]) -> list[str]:
    """Returns the refs of these plug-ins, and of this process's components of those kinds that they lack."""
    refs = [load_plugin(plugin) for plugin in plugins]
    defined = notebook.current(filter(notebook.has_no_file, registered_here()))
    # A method comes first, as it may bring its distiller.
    for component in sorted(defined, key=lambda component: component.role != "method"):
        if component.kind not in kinds:
            continue
        key = component.role, component.kind
        owners = [ref for ref in refs if any((own.role, own.kind) == key for own in components_in(ref))]
        if not owners:
            refs.append(notebook.ref_of(component, defined))
        elif not notebook.is_from_notebook(owners[0]):
            log.warning(
                "Using %s from %s, and not the one defined here.", component.kind, shortened(owners[0])
            )
    return refs


def registered_here() -> list[type[Component]]:
    """Returns the components that this process has defined or imported by itself, and not as plug-ins."""
    return [found for found in REGISTERED if found not in _FROM_FILES and not notebook.is_built_in(found)]


def components_in(ref: str) -> list[type[Component]]:
    return _at_hand(ref).components


def code_of(ref: str) -> PluginCode:
    return _at_hand(ref).code


def publish(refs: Iterable[str], root: Store) -> None:
    for ref in refs:
        _at_hand(ref).code.save(root)


def load_published(refs: Iterable[str], root: Store) -> None:
    for ref in refs:
        if _key(ref) not in _LOADED and not notebook.is_from_notebook(ref):
            _load(ref, PluginCode.read(root, ref))


def _key(ref: str) -> tuple[str, str]:
    name, _, sha256 = ref.partition("@")
    return sha256, "" if name.endswith(".py") else name.partition(".")[2]


def _users_copies() -> Store:
    """Opens the folder that keeps the code of each plug-in that this user has named."""
    return open_store(
        os.path.join(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "duo-scale")
    )


def _at_hand(ref: str) -> _Loaded | notebook.Defined:
    """Returns a plug-in that is loaded already, or else loads the user's own copy of it."""
    if notebook.is_from_notebook(ref):
        return notebook.defined_as(ref)
    if _key(ref) not in _LOADED:
        try:
            code = PluginCode.read(_users_copies(), ref)
        except DuoScaleError:
            raise UserError(
                f"this needs the plug-in {shortened(ref)}, which has not been named on this machine. Code "
                f"in a root never runs by itself: read the copy in the root's {folder_of(ref)}, and if you "
                "trust it, name it with --plugin, under `plugins` in the recipe, or with plugins= in Python"
            ) from None
        _load(ref, code)
    return _LOADED[_key(ref)]


def _find(plugin: str) -> tuple[str, PluginCode]:
    """Returns a plug-in's name and code. A module's whole package is taken, as it may import any part."""
    path = Path(plugin).expanduser()
    module = None
    if not plugin.endswith(".py") and all(part.isidentifier() for part in plugin.split(".")):
        module = plugin
        package = plugin.partition(".")[0]
        with _set_aside(package):
            spec = importlib.util.find_spec(package)
        if spec is None or not str(spec.origin).endswith(".py"):
            raise UserError(
                f"there is no Python module {package}; write a file as NAME.py, a folder as ./NAME"
            )
        path = Path(str(spec.origin))
    path = Path(os.path.abspath(path.parent if path.name == "__init__.py" else path))
    if path.is_dir() and not (path.name.isidentifier() and (path / "__init__.py").is_file()):
        raise UserError(
            f"the plug-in {path} is not a Python package: it needs __init__.py, and a name to import"
        )
    if not path.is_dir() and path.suffix != ".py":
        raise UserError(f"the plug-in {path} is neither a .py file nor a package's folder")
    try:
        files = [path]
        if path.is_dir():
            files = [file for file in path.rglob("*.py") if _is_importable(file, path)]
        if len(files) > _MOST_FILES or sum(file.stat().st_size for file in files) > _MOST_BYTES:
            raise UserError(
                f"the plug-in {path} is over the limit of {_MOST_FILES:,} files or {_MOST_BYTES:,} bytes"
            )
        sources = {
            file.relative_to(path.parent).as_posix(): _as_saved_on_unix(file.read_bytes()) for file in files
        }
    except OSError as error:
        raise UserError(f"cannot read the plug-in {error.filename}: {error.strerror}") from None
    name = module if module and path.is_dir() else path.name
    return name, PluginCode(sources)


def _is_importable(file: Path, package: Path) -> bool:
    """Says whether Python could import the file. Editors' and notebooks' hidden copies fail this."""
    return all(part.isidentifier() for part in file.relative_to(package).with_suffix("").parts)


def _as_saved_on_unix(source: bytes) -> bytes:
    """Removes carriage returns and a byte-order mark, which must not change the hash."""
    return source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def _load(ref: str, code: PluginCode) -> None:
    """Imports a private copy, so that what runs is what was hashed, even if the user edits the file."""
    if _key(ref) in _LOADED:
        return
    sha256, submodule = _key(ref)
    registered_before = len(REGISTERED)
    folder = Path(tempfile.mkdtemp(prefix="duo-scale-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, source in code.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    top = folder / min(code.files).partition("/")[0]
    # A file gets a name that can hide no other module. A package keeps its own, by which it imports itself.
    if top.is_dir():
        module = top.name
        file = top / "__init__.py"
    else:
        module = f"duo_scale_plugin_{sha256[:16]}"
        file = top
    try:
        with _set_aside(module):
            spec = importlib.util.spec_from_file_location(module, file)
            assert spec is not None and spec.loader is not None
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
            importlib.import_module(f"{module}.{submodule}".rstrip("."))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(str(folder))]
        place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        raise UserError(
            f"the plug-in {ref.partition('@')[0]} failed{place}: {type(error).__name__}: {error}"
        ) from error
    finally:
        _FROM_FILES.update(REGISTERED[registered_before:])
    added = REGISTERED[registered_before:]
    components = [component for component in added if component.__module__.partition(".")[0] == module]
    _LOADED[_key(ref)] = _Loaded(code, components)


@contextlib.contextmanager
def _set_aside(package: str) -> Iterator[None]:
    """Hides a version of the package that is imported already, as it is in a notebook, and puts it back."""
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
    try:
        yield
    finally:
        sys.modules.update(hidden)
