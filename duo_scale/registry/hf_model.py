"""The root's copies of Hugging Face models.

With a copy, workers need no network, and every score names the weights that gave it.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Self

from duo_scale.config.recipe import Scoring
from duo_scale.data import tokenizer as tokenizers
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import Results
from duo_scale.storage.records import Blob, Record, digest
from duo_scale.storage.store import Store

if TYPE_CHECKING:
    from torch import Tensor

_FOLDER = "outside"
RECORD = "model.json"
# What MPT, Whisper's decoder, and most others call their number of positions.
_POSITIONS = ("max_seq_len", "max_target_positions", "max_position_embeddings")
# These model types number their positions from the pad token's id plus one.
_OFFSET_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    *("camembert", "data2vec-text", "xmod"),
)


class HfResult(Record):
    """The exact loss of a Hugging Face causal model on prepared rows."""

    FORMAT: ClassVar[str] = "duo-scale/outside-score"
    VERSION: ClassVar[int] = 2

    model: str
    files_sha256: str
    code_version: str
    settings: Scoring
    data: DataPin
    nll: float
    stderr: float
    tokens: int
    # Whether a mixture's loss is the weighted mean of its sources'. It is false in format version 1.
    weighs_sources: bool = True


class HfRecord(Record):
    """The description of a Hugging Face model's copy. It is written last, and so commits the files."""

    FORMAT: ClassVar[str] = "duo-scale/outside-model"

    name: str
    # The text of its config.json.
    config: str
    # How many tokens the model reads at most.
    context: int
    tokenizer: tokenizers.TokenizerInfo
    weights: list[Blob]
    files_sha256: str
    parameters: int


def context_in(config: str) -> int | None:
    """Returns a model's context length, if the top level of its config.json gives one."""
    settings = json.loads(config)
    stated = [settings.get(key) or 0 for key in _POSITIONS]
    positions = min((count for count in stated if count > 0), default=None)
    if positions and settings.get("model_type") in _OFFSET_POSITIONS:
        return positions - settings["pad_token_id"] - 1
    return positions


def is_hf_model(name: str) -> bool:
    """Tells a Hugging Face model from a run, whose name has no slash. A local folder is written ./NAME."""
    return "/" in name


def hf_key(name: str) -> str:
    """Returns the name of the folder that holds the model's copy."""
    return digest(tokenizers.signature(name))[:16]


def hf_store(root: Store, key: str) -> Store:
    return root.child(f"{_FOLDER}/{key}")


class HfModel(Results):
    """A Hugging Face model's copy in the root, and its results."""

    def __init__(self, store: Store, record: HfRecord) -> None:
        super().__init__(store)
        # A stored record may have a wrong context, so the model's own configuration comes first.
        self.record = record.model_copy(update={"context": context_in(record.config) or record.context})

    @classmethod
    def find(cls, root: Store, key: str) -> Self | None:
        store = hf_store(root, key)
        record = HfRecord.find(store, RECORD)
        return cls(store, record) if record else None

    @classmethod
    def open(cls, root: Store, key: str) -> Self:
        store = hf_store(root, key)
        return cls(store, HfRecord.read(store, RECORD))

    @classmethod
    def all(cls, root: Store) -> list[Self]:
        return [model for key in root.list(_FOLDER) if (model := cls.find(root, key))]

    def stream_weights(self) -> Iterator[tuple[str, "Tensor"]]:
        """Yields the weights, and holds one file at a time."""
        # Commands that only read records import this module, and should not wait for torch.
        import safetensors.torch

        for file in self.record.weights:
            yield from safetensors.torch.load(file.read(self.store)).items()

    def weights(self) -> dict[str, "Tensor"]:
        return dict(self.stream_weights())

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.load(self.store, self.record.tokenizer)
