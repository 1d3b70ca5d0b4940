"""Reading settings from YAML, within limits."""

from pathlib import Path
from typing import Any

import yaml

from duo_scale.errors import UserError

# These limit a recipe, a site profile or an override, with every alias written out.
MAX_BYTES = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 50

Tree = dict[str, Any]


def read_mapping(path: Path, kind: str, usual_keys: str) -> Tree:
    """Reads a YAML file that must hold a mapping. `kind` and `usual_keys` describe it in an error."""
    try:
        with path.open("rb") as file:
            tree = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not {kind}: it must be a YAML mapping with keys such as {usual_keys}")
    return tree


class _LimitError(yaml.MarkedYAMLError):
    """The YAML is valid, but there is too much of it."""


class _Loader(yaml.SafeLoader):
    """Keeps to the limits, and gives every mistake its line."""

    depth = 0
    values = 0
    characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        mark: Any = event.start_mark
        self.depth += 1
        self._count(getattr(event, "value", ""), self.depth, mark)
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if node.end_mark is None:
                raise _LimitError(problem="an alias is inside its own value", problem_mark=mark)
            self._count(node.value, self.depth, mark)
        self.depth -= 1
        return node

    def _count(self, value: Any, depth: int, mark: yaml.Mark) -> None:
        """Counts a node's value, with all that it holds, and refuses it if it is over a limit."""
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise _LimitError(
                problem=f"nested deeper than the limit of {MAX_DEPTH} levels", problem_mark=mark
            )
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            raise _LimitError(problem=f"over the limit of {limit}, counting aliases", problem_mark=mark)
        if not isinstance(value, list):
            return
        for item in value:
            # A mapping holds pairs of nodes, and a sequence single ones.
            nodes = item if isinstance(item, tuple) else [item]
            for node in nodes:
                self._count(node.value, depth + 1, mark)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):
            problem = f"this cannot be read as {node.tag.rpartition(':')[2]}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML lets the last of two equal keys win without a word.
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for key, _ in pairs:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# No setting is a date, but a run may be named after one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise UserError(f"{origin} is larger than the limit of {MAX_BYTES:,} bytes for settings")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "" if isinstance(error, _LimitError) else "not valid YAML: "
        raise UserError(f"{origin}{line}: {kind}{error.problem}") from None
    except (ValueError, OverflowError) as error:  # An escape such as "\UFFFFFFFF".
        raise UserError(f"{origin}: not valid YAML: {error}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
