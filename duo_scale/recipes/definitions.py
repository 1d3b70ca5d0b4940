"""Writing out the definition of a class that has no file, so that it can be hashed as a plug-in's file is.

A definition is the class with all that it reads of its notebook: functions, other classes and variables. The
text does not depend on comments, layout, the order of cells or the process. It is only ever read.
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# Objects that lie deeper than this in others count only by their type.
_DEEPEST = 200
# Functions' source by their code object's id. The object is kept too, so that its id is never used again.
_SOURCES: dict[int, tuple[CodeType, str]] = {}


def definition_of(classes: Sequence[type]) -> str:
    writer = _Writer(classes[0].__module__)
    for own_class in classes:
        writer.text_of(own_class)
    return "\n\n\n".join(writer.blocks) + "\n"


class _Writer:
    """Gives each of the module's own classes and functions a block of text, as it meets them."""

    def __init__(self, module: str) -> None:
        self.blocks: list[str] = []
        self._module = module
        self._names: dict[object, str] = {}
        # Each object that has been met, by its id, with its text. Objects may hold each other.
        self._objects: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def text_of(self, value: Any) -> str:
        """Returns a short text that changes whenever the value does."""
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if type(value) in (str, bytes):
            # A variable may hold a key, which must not reach the root.
            return _hashed("text", repr(value).encode())
        if isinstance(value, ModuleType):
            return f"<module {value.__name__}>"
        if isinstance(value, type):
            return self._block(value) if value.__module__ == self._module else _imported(value)
        if self._is_own_function(value):
            return self._block(value)
        if callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            # A library's decorator. The wrapped function's source shows it, with its arguments.
            return self.text_of(value.__func__ if isinstance(value, staticmethod) else wrapped)
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            return f"{self.text_of(value.__self__)}.{value.__name__}"
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return _imported(value)
        if id(value) not in self._objects:
            self._objects[id(value)] = value, "..."
            self._depth += 1
            text = self._object(value) if self._depth < _DEEPEST else type(value).__name__
            self._depth -= 1
            short = text if len(text) < 200 else _hashed(type(value).__name__, text.encode())
            self._objects[id(value)] = value, short
        return self._objects[id(value)][1]

    def _is_own_function(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and value.__globals__.get("__name__") == self._module

    def _object(self, value: Any) -> str:
        # `status` and `cancel` import this module, and must not wait for torch.
        import torch

        if type(value) in (list, tuple):
            return f"[{', '.join(map(self.text_of, value))}]"
        if type(value) is dict:
            return f"dict({self.text_of(list(value.items()))})"
        if type(value) in (set, frozenset):
            return f"{{{', '.join(sorted(map(self.text_of, value)))}}}"
        if isinstance(value, torch.Tensor):
            content = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()
            return _hashed(f"tensor {value.dtype} {list(value.shape)}", content)
        if isinstance(inspect.getattr_static(value, "weights_sha256", None), str):
            return f"<model {value.weights_sha256[:16]}>"
        return f"{self.text_of(type(value))}({self.text_of(_state_of(value))})"

    def _block(self, value: Any) -> str:
        """Writes a class or a function, once, and returns its name."""
        if value not in self._names:
            name = value.__qualname__
            if name in self._names.values():
                name += f" ({len(self._names)})"
            self._names[value] = name
            place = len(self.blocks)
            self.blocks.append("")
            lines = self._class_lines(value) if isinstance(value, type) else self._function_lines(value)
            self.blocks[place] = "\n".join([f"# {name}", *lines])
        return self._names[value]

    def _class_lines(self, own_class: type) -> Iterator[str]:
        yield f"class {own_class.__name__}({', '.join(map(self.text_of, own_class.__bases__))}):"
        for name, value in vars(own_class).items():
            if name in ("kind", "title", "process"):
                yield f"    {name} = {value!r}"
            elif not _is_generated(name, value):
                yield f"    {name} = {self.text_of(value)}"
        if dataclasses.is_dataclass(own_class):
            for field in dataclasses.fields(own_class):
                is_own = field.name in inspect.get_annotations(own_class)
                if is_own and field.default_factory is not dataclasses.MISSING:
                    yield f"    {field.name} = {self.text_of(field.default_factory)}()"

    def _function_lines(self, function: FunctionType) -> Iterator[str]:
        yield _source_of(function)
        names = _globals_read(function.__code__)
        read = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                read[name] = cell.cell_contents
            except ValueError:
                continue  # The enclosing function never gave it a value.
        if function.__defaults__ or function.__kwdefaults__:
            read["its defaults"] = function.__defaults__, function.__kwdefaults__
        for name in sorted(read):
            yield f"# {name}: {self.text_of(read[name])}"


def _hashed(what: str, content: Any) -> str:
    return f"<{what} {hashlib.sha256(content).hexdigest()[:16]}>"


def _imported(value: Any) -> str:
    """Names a library's class or function. One of ours keeps its name here if a later release moves it."""
    module = str(value.__module__)
    return f"{'duo_scale' if module.startswith('duo_scale.') else module}.{value.__qualname__}"


def _is_generated(name: str, value: Any) -> bool:
    """Says whether Python, `abc` or `dataclasses` put this attribute on a class."""
    if not (name.startswith("__") and name.endswith("__")):
        return name == "_abc_impl"
    function = inspect.unwrap(value) if callable(value) or isinstance(value, classmethod) else value
    if not isinstance(function, FunctionType) or name.startswith("__annotate"):
        return True
    return function.__module__ == "dataclasses" or function.__code__.co_qualname.startswith("__create_fn__")


def _state_of(value: Any) -> Any:
    """Returns what decides an object: for most, what pickling would keep. An open file or a lock has none."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, classmethod):
        return value.__func__
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Each library refuses with an error of its own.
        return getattr(value, "__dict__", None) or (repr(value) if " at 0x" not in repr(value) else None)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _code_within(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _globals_read(code: CodeType) -> set[str]:
    instructions = (found for inner in _code_within(code) for found in dis.get_instructions(inner))
    return {found.argval for found in instructions if found.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _source_of(function: FunctionType) -> str:
    """Returns a function's source without comments or docstrings or, if that is not at hand, its bytecode."""
    code = function.__code__
    if id(code) not in _SOURCES:
        try:
            source = _bytecode(code) if _script_was_edited(function) else _plain_source(code)
        except (OSError, SyntaxError):
            source = _bytecode(code)
        _SOURCES[id(code)] = code, source
    return _SOURCES[id(code)][1]


def _script_was_edited(function: FunctionType) -> bool:
    """Says whether the function is a script's, whose file no longer holds the code that is running."""
    code = function.__code__
    if function.__globals__.get("__file__") != code.co_filename:
        return False
    with open(code.co_filename, "rb") as script:
        return code not in _code_within(compile(script.read(), code.co_filename, "exec", dont_inherit=True))


def _plain_source(code: CodeType) -> str:
    if code.co_name == "<lambda>":
        return _lambda_source(code)
    # Unlike dedenting, this also suits a method with a string that goes on at the margin.
    tree = ast.parse(f"if True:\n{textwrap.indent(inspect.getsource(code), ' ')}")
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    assert isinstance(tree.body[0], ast.If)
    return ast.unparse(tree.body[0].body[0])


def _lambda_source(code: CodeType) -> str:
    lines, _ = inspect.findsource(code)
    nodes = ast.walk(ast.parse("".join(lines)))
    found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    # A line number cannot tell several on one line apart.
    return ast.unparse(found[0]) if len(found) == 1 else _bytecode(code)


def _bytecode(code: CodeType) -> str:
    parts: list[object] = []
    for inner in _code_within(code):
        parts += [inner.co_code, inner.co_names, inner.co_varnames, inner.co_exceptiontable]
        for constant in inner.co_consts:
            if isinstance(constant, frozenset):
                parts.append(sorted(map(repr, constant)))
            elif not isinstance(constant, CodeType):
                parts.append(constant)
    return _hashed("bytecode", repr(parts).encode())
