"""What the authors' two layouts have in common, and what reading either of them gives."""

import hashlib
from collections.abc import Iterable, Sequence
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

Weights = dict[str, Tensor]

PREFIX = "backbone."
EMBEDDING = "vocab_embed.embedding"
# A buffer in the authors' network. Ours works it out.
ROTARY = "rotary_emb.inv_freq"


class OwnTokenizer(Settings):
    name: str
    bos: int = Field(ge=0)
    eos: int = Field(ge=0)
    pad: NonNegativeInt | None = omit_if_default(None)
    chat_template: ChatTemplate | None = omit_if_default(None)


class Own(Settings):
    """What an export records beyond the authors' keys, so that importing it is exact."""

    version: Literal[1, 2, 3] = 3
    objective: MethodChoice
    model: NetworkChoice
    vocabulary: PositiveInt
    tokenizer: OwnTokenizer
    weights_sha256: str
    trained_on_pairs: bool = False
    pair_share: Fraction | None = omit_if_default(None)


class Claims(Settings):
    """What a file, or the user, says that shapes cannot. The names are those of the authors' config.json."""

    method: MethodChoice | None = None
    n_heads: PositiveInt | None = None
    n_blocks: PositiveInt | None = None
    model_length: Annotated[int, Field(ge=3)] | None = None
    dropout: Fraction | None = None


@dataclass(frozen=True)
class Found:
    layout: Literal["hub", "lightning"]
    sha256: str
    claims: Claims
    tensors: Weights
    # Lightning's moving averages, which have an order and no names.
    averages: list[Tensor] | None = None
    own: Own | None = None
    # Where a tokenizer may lie.
    folder: Path | None = None
    # The noise schedule that it was trained under, if the file names one that is not ours.
    other_schedule: str | None = None


def rotary_frequencies(shape: DiTShape) -> Tensor:
    head_width = shape.width // shape.heads
    return 1 / 10_000 ** (torch.arange(0, head_width, 2) / head_width)


def uncompiled(name: str) -> str:
    """torch.compile wraps a module, which may be the whole model or any part, under `_orig_mod`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def prefix_of(names: Iterable[str]) -> str:
    """A hub model that Lightning trained on is wrapped twice, and a bare network is not wrapped at all."""
    names = list(names)
    for prefix in (2 * PREFIX, PREFIX):
        if 2 * sum(name.startswith(prefix) for name in names) > len(names):
            return prefix
    return ""


def sha256_of(files: Sequence[Path]) -> str:
    """Of their bytes, one file after another."""
    digest = hashlib.sha256()
    for file in files:
        with open(file, "rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()
