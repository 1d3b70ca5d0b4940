"""What `export` asks of a kind of export. The tokenizer, the card and the destination are shared."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import safetensors.torch

from duo_scale.models.parameters import WeightStream
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store
from duo_scale.tools.convert.hub import CODE
from duo_scale.tools.convert.layout import PREFIX, FileStream, Weights


class ExportKind(ABC):
    """A way to write one run's network for transformers. `exporting.KINDS` lists them."""

    # That of the record in config.json. From 4 on it lists `files`, which may then have any names.
    version: ClassVar[Literal[3, 4]] = 4

    def __init__(self, run: Run, root: Store, plugins: Sequence[str] = ()) -> None:
        self.record = run.record
        self.tokenizer = run.tokenizer()
        self.root = root
        # The refs of the plug-ins that the user has named in the command.
        self.named_plugins = plugins

    @staticmethod
    @abstractmethod
    def suits(record: RunRecord) -> bool: ...

    @abstractmethod
    def files(self, weights: WeightStream) -> FileStream:
        """Yields the weights and the code that runs them. A name may have folders in it."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Returns the keys of config.json, except our own record."""

    @abstractmethod
    def describe_network(self) -> str:
        """Returns plain text for the card's table."""

    @abstractmethod
    def usage(self) -> str:
        """Returns the card's Markdown on what to install, and on how to load and sample the model."""

    def parameters(self, in_checkpoint: int) -> int:
        """Returns how many parameters the export has."""
        return in_checkpoint

    @property
    def vocabulary(self) -> int:
        """The number of the network's token ids."""
        tokenizer = self.record.tokenizer
        return (
            max(tokenizer.size, tokenizer.mask + 1) if self.record.method.has_mask_token else tokenizer.size
        )

    @property
    def auto_kind(self) -> str:
        """The end of the name of transformers' class that loads the model."""
        return "CausalLM" if self.record.method.is_causal else "MaskedLM"

    def remote_code_keys(self) -> dict[str, Any]:
        """Returns the keys that lead transformers to the exported code, and the special ids."""
        model = f"DuoScaleFor{self.auto_kind}"
        classes = {"AutoConfig": "DuoScaleConfig", f"AutoModelFor{self.auto_kind}": model}
        tokenizer = self.record.tokenizer
        return {
            "architectures": [model],
            "auto_map": {auto: f"{CODE.removesuffix('.py')}.{name}" for auto, name in classes.items()},
            "process": self.record.method.process,
            "bos_token_id": tokenizer.bos,
            "eos_token_id": tokenizer.eos,
            "mask_token_id": tokenizer.mask if self.record.method.has_mask_token else None,
            "use_cache": False,
        }


def standalone_code(file: str) -> str:
    """Returns the source of a module of this package's parent, with generation.py in place of its import."""
    folder = Path(__file__).parents[1]
    source = (folder / file).read_text("utf-8")
    before, after = re.split(r"from duo_scale\S+\.generation import (?:\([^)]*\)|.*)\n", source)
    *_, shared = (folder / "generation.py").read_text("utf-8").split('"""\n', 1)
    imported = {line for line in before.splitlines() if line.startswith(("import ", "from "))}
    lines = [line for line in shared.splitlines() if line not in imported]
    return before + "\n".join(lines).strip() + "\n\n" + after


def backbone_file(weights: Weights) -> bytes:
    """Returns a safetensors file of the weights, named as those of a model's `backbone`."""
    return safetensors.torch.save(
        {PREFIX + name: weight for name, weight in weights.items()}, {"format": "pt"}
    )
