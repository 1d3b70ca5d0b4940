"""The stored records of a run: what it is, the events in its journal, and its checkpoints' indexes."""

import uuid
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from duo_scale.config.choice import omit_if_default
from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.tokenizer import TokenizerInfo
from duo_scale.old_formats import packing_v1, packing_v1_runs
from duo_scale.registry.traits import MethodTraits
from duo_scale.storage.records import Blob, InnerName, Part, Record

# The trained weights and their moving average, which evaluation and sampling use.
WeightSet = Literal["model", "ema"]


def format_left_out(examples: int) -> str:
    """Returns a phrase for so many examples that did not fit a row."""
    return "1 example that is too long" if examples == 1 else f"{examples:,} examples that are too long"


class DataPin(Part):
    """A reference to prepared data, with the fingerprint that its rows had when they were used."""

    ref: DataRef
    fingerprint: str
    sources: list[str]
    rows: int
    # The pairs that did not fit a row. A run or a bound before format version 3 does not count them.
    examples_left_out: int = omit_if_default(0)

    @classmethod
    def of(cls, ref: DataRef, data: Dataset) -> "DataPin":
        return cls(
            ref=ref,
            fingerprint=data.fingerprint,
            sources=data.sources,
            rows=data.rows,
            examples_left_out=data.examples_left_out,
        )

    @property
    def amount(self) -> str:
        """A phrase for how much data this is: its rows or a mixture's shares, and what was left out."""
        if mixture := self.ref.mixture:
            total = sum(part.weight for part in mixture)
            shares = " + ".join(f"{100 * part.weight / total:.3g}%" for part in mixture)
            amount = f"a mixture ({shares})"
        else:
            amount = f"{self.rows:,} rows"
        if self.examples_left_out:
            amount += f", without {format_left_out(self.examples_left_out)}"
        return amount


class Parent(Part):
    """The exact weights that a run starts from and, in distillation, is taught by."""

    run: str
    step: int
    weights: WeightSet
    weights_sha256: str

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


class Imported(Part):
    """The origin of a run's weights, if they were not trained here."""

    # The name of the file or folder.
    source: str
    layout: Literal["hub", "lightning"]
    # The hash of the file that held the weights.
    sha256: str


class RunRecord(Record):
    """What a run trains, on which data and from which weights. It is written once, and never changes."""

    FORMAT: ClassVar[str] = "duo-scale/run"
    VERSION: ClassVar[int] = 3

    name: str
    created: str
    code_version: str
    recipe: Recipe
    method: MethodTraits
    tokenizer: TokenizerInfo
    # These are None in an imported run, whose recipe has only the method, the network and the rows' length.
    train_data: DataPin | None
    validation_data: DataPin | None
    # Steps count on across the rounds of one distillation, as its optimiser does.
    first_step: int
    last_step: int
    round: int | None = None
    parent: Parent | None = None
    imported: Imported | None = None
    # A model that learnt pairs is given a prompt as its rows had it, and its answer ends at EOS.
    trained_on_pairs: bool = omit_if_default(False)
    # If it learnt both pairs and text, this is the share of its rows that were pairs.
    pair_share: float | None = omit_if_default(None)
    # How often each token id occurs in the training text, if the method needs to know.
    token_counts: tuple[int, ...] = omit_if_default(())
    # The rules by which its sources became its rows. It keeps them for as long as it goes on.
    packing_version: int = omit_if_default(1)

    @property
    def relation(self) -> str:
        """The word for how the run came from its parent."""
        if self.round:
            return "distilled"
        return "continued" if self.recipe.start_from else "fine-tuned"

    @property
    def held_out_sources(self) -> list[str]:
        """The sources that the validation rows came from."""
        recorded = self.validation_data.sources if self.validation_data else []
        if packing_v1.holds_out_only_the_end(self) and self.train_data:
            return packing_v1_runs.held_out_sources(self.recipe.data, self.train_data.sources, recorded)
        return recorded

    @property
    def validation_rows(self) -> int:
        """The number of rows that the run's first launch validated on."""
        available = self.validation_data.rows if self.validation_data else 0
        return min(self.recipe.cadence.validation_rows, available)


class Launched(Part):
    """The event by which a launch takes the run over. No earlier launch can commit after it."""

    kind: Literal["launched"] = "launched"
    # The launch's folder under launches/, or None if nothing was trained.
    launch: str | None
    # Two launches must never write the same bytes, or each could take the other's entry for its own.
    nonce: str = Field(default_factory=lambda: uuid.uuid4().hex)
    code_version: str
    workers: int
    device: str
    precision: str


class Checkpoint(Part):
    """The event that commits a checkpoint, once all of its files are whole."""

    kind: Literal["checkpoint"] = "checkpoint"
    step: int
    folder: InnerName
    index: Blob
    # A milestone is never pruned. That is decided on saving, as a later launch may have another cadence.
    milestone: bool
    # The rows logged since the previous checkpoint. Each has a "step".
    history: list[dict[str, float]]

    @property
    def metrics(self) -> dict[str, float]:
        """The last row that was logged since the previous checkpoint, or an empty one."""
        return self.history[-1] if self.history else {}


class Dropped(Part):
    """The event that withdraws a checkpoint."""

    kind: Literal["dropped"] = "dropped"
    folder: InnerName
    reason: Literal["pruned", "damaged"]


class Finished(Part):
    """The event that ends a run with the checkpoint in `folder`. Its hash and count cover frozen weights."""

    kind: Literal["finished"] = "finished"
    folder: InnerName
    # The EMA of the trained weights as one file. A network that is too large for one has only its checkpoint.
    weights: Blob | None
    frozen: tuple[Blob, ...] = omit_if_default(())
    weights_sha256: str
    parameters: int


Event = Launched | Checkpoint | Dropped | Finished


class JournalEntry(Record):
    """One event of a run, and when it happened."""

    FORMAT: ClassVar[str] = "duo-scale/journal-entry"
    VERSION: ClassVar[int] = 2

    time: str
    event: Annotated[Event, Field(discriminator="kind")]


class Piece(Part):
    """A rectangular part of a tensor. `file` is a position in the list of the checkpoint's files."""

    file: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class StoredTensor(Part):
    """A tensor's whole shape, and the pieces in which it is stored."""

    shape: tuple[int, ...]
    pieces: list[Piece]


class CheckpointIndex(Record):
    """The list of a checkpoint's files, which says where each piece of each tensor lies."""

    FORMAT: ClassVar[str] = "duo-scale/checkpoint"
    VERSION: ClassVar[int] = 2

    files: list[Blob]
    tensors: dict[str, StoredTensor]
    # The frozen weights, whole and in the order of their names. All of a run's checkpoints name the same
    # files. Format version 1 has frozen weights among the `tensors`.
    frozen: tuple[Blob, ...] = omit_if_default(())

    @property
    def has_ema(self) -> bool:
        return any(name.startswith("ema.") for name in self.tensors)
