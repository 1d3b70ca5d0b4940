"""Reading what `torch.save` wrote, without running any of it.

A pickle acts only through the globals it names. Here every one of them, torch's own included, becomes a class
that notes what was asked of it. `torch.load` will not do: with `weights_only` it refuses the authors'
configurations, and with an unpickler of ours it still hands TorchScript archives to the JIT.
"""

import pickle
import zipfile
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}


class Placeholder:
    """Stands in for an object: the name of its class or function, and the data that was meant for it."""

    origin = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    members: list[Any]
    state: Any

    # Unpickling may skip __init__, but always calls this.
    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        self.entries = {}
        self.members = []
        self.state = None
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


@dataclass(frozen=True)
class _TorchStorage:
    """The type of a torch storage, and the name of its file in the archive."""

    kind: str
    key: str


class _Unpickler(pickle.Unpickler):
    """Makes a Placeholder of every class and function that the pickle names."""

    def find_class(self, module: str, name: str) -> type[Placeholder]:
        return type("Inert", (Placeholder,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> _TorchStorage:
        return _TorchStorage(identity[1].origin, identity[2])


def mapping(node: Any) -> dict[Any, Any]:
    """Returns the entries of a dict, a subclass of dict or an OmegaConf DictConfig. Others have none."""
    if isinstance(node, Placeholder):
        node = node.state.get("_content", node.entries) if isinstance(node.state, dict) else node.entries
    return node if isinstance(node, dict) else {}


def look_up(node: Any, path: str) -> Any:
    """Returns the value at a dotted path, or None. OmegaConf's interpolations can be code, so are None."""
    for key in path.split("."):
        node = mapping(node).get(key)
    if isinstance(node, Placeholder) and isinstance(node.state, dict):
        node = node.state.get("_val", node)
    return None if isinstance(node, str) and ("${" in node or node == "???") else node


class Archive:
    """A zip file that torch.save wrote. If it is damaged, reading it may raise any kind of error.

    Tensors are read on demand, so the optimiser's state never is.
    """

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        pickles = [name for name in file.namelist() if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive that torch.save did not write; unpack it")
        self._folder = pickles[0].partition("/")[0]
        order = f"{self._folder}/byteorder"
        if order in file.namelist() and file.read(order) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        with file.open(pickles[0]) as stream:
            self.content = _Unpickler(stream).load()

    def tensor(self, node: Any) -> Tensor | None:
        """Reads the tensor of floating-point numbers that the node stands for, or returns None."""
        if isinstance(node, Placeholder) and node.origin == "torch._utils._rebuild_parameter":
            node = node.arguments[0]
        if not isinstance(node, Placeholder) or node.origin != "torch._utils._rebuild_tensor_v2":
            return None
        storage, offset, shape, strides = node.arguments[:4]
        if storage.kind not in _TYPES:
            return None
        content = bytearray(self._file.read(f"{self._folder}/data/{storage.key}"))
        values = torch.frombuffer(content, dtype=_TYPES[storage.kind]) if content else torch.empty(0)
        tensor = values.as_strided(shape, strides, offset)
        # Strides of 0 would let a few bytes claim any amount of memory.
        if tensor.numel() > values.numel():
            raise ValueError("a tensor is larger than its storage")
        # A view would keep the whole of a shared storage alive.
        return tensor if tensor.numel() == values.numel() else tensor.clone()
