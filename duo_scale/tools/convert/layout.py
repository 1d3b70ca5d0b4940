"""What the authors' two layouts have in common, and what reading either of them gives."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from duo_scale.config.base import Settings
from duo_scale.config.choice import MethodChoice, NetworkChoice, omit_if_default
from duo_scale.config.training import Fraction
from duo_scale.data.chat_template import ChatTemplate
from duo_scale.models.dit import DiTShape
from duo_scale.storage.records import Blob

Weights = dict[str, Tensor]
# Each file's content, by its name in the export.
Files = dict[str, bytes]
# The same, with each file made as it is asked for.
FileStream = Iterator[tuple[str, bytes]]

PREFIX = "backbone."
EMBEDDING = "vocab_embed.embedding"
# The authors' network stores this buffer, and ours computes it.
ROTARY = "rotary_emb.inv_freq"


class ExportedTokenizer(Settings):
    """What an export records of its tokenizer, beside the definition in tokenizer.json."""

    name: str
    bos: int = Field(ge=0)
    eos: int = Field(ge=0)
    pad: NonNegativeInt | None = omit_if_default(None)
    chat_template: ChatTemplate | None = omit_if_default(None)


class ExportRecord(Settings):
    """What an export records beyond the authors' keys, so that importing it is exact."""

    # An export in the authors' layout uses nothing of version 4, and stays readable by earlier releases.
    version: Literal[1, 2, 3, 4] = 3
    objective: MethodChoice
    model: NetworkChoice
    vocabulary: PositiveInt
    tokenizer: ExportedTokenizer
    weights_sha256: str
    trained_on_pairs: bool = False
    pair_share: Fraction | None = omit_if_default(None)
    # A plug-in's network may need these two to be built.
    seed: NonNegativeInt = omit_if_default(0)
    token_counts: tuple[int, ...] = omit_if_default(())
    # The files of the network. With them, the next export knows what it may replace and must remove.
    files: tuple[Blob, ...] = omit_if_default(())

    @property
    def plugins(self) -> list[str]:
        """The plug-ins that the method and the network come from."""
        return sorted({choice.plugin for choice in (self.objective, self.model) if choice.plugin})


class StatedSettings(Settings):
    """The settings that a file states and tensors cannot show, named as in the authors' config.json."""

    method: MethodChoice | None = None
    n_heads: PositiveInt | None = None
    n_blocks: PositiveInt | None = None
    model_length: Annotated[int, Field(ge=3)] | None = None
    dropout: Fraction | None = None


@dataclass(frozen=True)
class ModelFiles:
    """The contents of a model's files, which have been read but not yet checked against each other."""

    layout: Literal["hub", "lightning"]
    sha256: str
    stated: StatedSettings
    tensors: Weights
    # Lightning's moving averages, which have an order and no names.
    averages: list[Tensor] | None = None
    exported: ExportRecord | None = None
    # The folder in which to look for a tokenizer.
    folder: Path | None = None
    # The noise schedule that it was trained under, if the file names one that is not ours.
    other_schedule: str | None = None


def rotary_frequencies(shape: DiTShape) -> Tensor:
    head_width = shape.width // shape.heads
    return 1 / 10_000 ** (torch.arange(0, head_width, 2) / head_width)


def uncompiled(name: str) -> str:
    """Returns a tensor's name without the `_orig_mod` under which torch.compile wraps any module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def prefix_of(names: Iterable[str]) -> str:
    """Returns the prefix that most of the names have.

    A hub model that Lightning trained on is wrapped twice, and a bare network is not wrapped at all.
    """
    names = list(names)
    for prefix in (2 * PREFIX, PREFIX):
        if 2 * sum(name.startswith(prefix) for name in names) > len(names):
            return prefix
    return ""


def sha256_of(files: Sequence[Path]) -> str:
    """Returns the SHA-256 of the files' bytes, one file after another."""
    digest = hashlib.sha256()
    for file in files:
        with open(file, "rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()
