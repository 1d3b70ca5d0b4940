"""What the registry stores."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.recipe import HarnessSettings, ItemScoring, Recipe, Sampling, Scoring
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.tokenizer import TokenizerInfo
from duo_scale.registry.traits import MethodTraits
from duo_scale.storage.records import Blob, InnerName, Part, Record

# The trained weights and their moving average, which evaluation and sampling use.
WeightSet = Literal["model", "ema"]


HELD_OUT = "held-out"


def format_left_out(examples: int) -> str:
    return "1 example that is too long" if examples == 1 else f"{examples:,} examples that are too long"


class DataPin(Part):
    ref: DataRef
    fingerprint: str
    sources: list[str]
    rows: int
    # Pairs that did not fit a row. A record of an earlier version does not count them.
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
        total = sum(each.weight for each in self.ref.mixture)
        shares = " + ".join(f"{100 * each.weight / total:.3g}%" for each in self.ref.mixture)
        amount = f"a mixture ({shares})" if shares else f"{self.rows:,} rows"
        return (
            f"{amount}, without {format_left_out(self.examples_left_out)}"
            if self.examples_left_out
            else amount
        )


class Parent(Part):
    """The exact weights that a run starts from and, in distillation, is taught by."""

    run: str
    step: int
    weights: WeightSet
    weights_sha256: str

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


class Imported(Part):
    """Where the weights of a run that was not trained here came from."""

    source: str  # the name of the file or folder
    layout: Literal["hub", "lightning"]
    sha256: str  # of the file that held the weights


# Version 1 of a run's record named only the kind, which was one of these.
_FIRST_METHODS = {
    "ar": ("Transformer", "autoregressive", None),
    "mdlm": ("MDLM", "absorbing", "sdtt"),
    "sedd-absorb": ("SEDD Absorb", "absorbing", None),
    "d3pm-absorb": ("D3PM Absorb", "absorbing", None),
    "duo": ("Duo", "uniform", "dcd"),
    "udlm": ("UDLM", "uniform", "dcd"),
    "sedd-uniform": ("SEDD Uniform", "uniform", None),
    "d3pm-uniform": ("D3PM Uniform", "uniform", None),
    "plaid": ("Plaid", "gaussian", None),
}


class RunRecord(Record):
    """Written once, when a run is created."""

    FORMAT: ClassVar[str] = "duo-scale/run"
    VERSION: ClassVar[int] = 3

    name: str
    created: str
    code_version: str
    recipe: Recipe
    method: MethodTraits
    tokenizer: TokenizerInfo
    # None in an imported run, whose recipe describes only the method, the network and the rows' length.
    train_data: DataPin | None
    validation_data: DataPin | None
    # Steps count on across the rounds of one distillation, as its optimiser does.
    first_step: int
    last_step: int
    round: int | None = None
    parent: Parent | None = None
    imported: Imported | None = None
    # Such a model is given a prompt as its rows had it, and its answer ends at EOS.
    trained_on_pairs: bool = omit_if_default(False)
    # For a model that learnt text too, the share of its rows that were pairs.
    pair_share: float | None = omit_if_default(None)
    # Of the training text, by id, for a method that needs them.
    token_counts: tuple[int, ...] = omit_if_default(())
    # The rules by which its sources became its rows. It keeps them for as long as it goes on.
    packing_version: int = omit_if_default(1)

    @classmethod
    def upgrade(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        if version > 1:
            return document
        traits = _FIRST_METHODS.get(document["recipe"]["objective"]["kind"], ())
        return {**document, "method": dict(zip(MethodTraits.model_fields, traits, strict=False))}

    @property
    def relation(self) -> str:
        """How it came from its parent."""
        return "distilled" if self.round else "continued" if self.recipe.start_from else "fine-tuned"

    @property
    def validation_rows(self) -> int:
        """How many rows its first launch validated on."""
        return min(
            self.recipe.cadence.validation_rows, self.validation_data.rows if self.validation_data else 0
        )


class Launched(Part):
    """A launch takes the run over. No earlier one can commit after this."""

    kind: Literal["launched"] = "launched"
    launch: str | None  # its folder under launches/; None for an import
    # Two launches must never write the same bytes, or each could take the other's entry for its own.
    nonce: str = Field(default_factory=lambda: uuid.uuid4().hex)
    code_version: str
    workers: int
    device: str
    precision: str


class Checkpoint(Part):
    """Commits a checkpoint, all of whose files are whole."""

    kind: Literal["checkpoint"] = "checkpoint"
    step: int
    folder: InnerName
    index: Blob
    # Decided when it is saved, so that a later launch with another cadence cannot prune it.
    milestone: bool
    # The rows logged since the previous checkpoint. Each has a "step".
    history: list[dict[str, float]]

    @property
    def metrics(self) -> dict[str, float]:
        return self.history[-1] if self.history else {}


class Dropped(Part):
    """Withdraws a checkpoint."""

    kind: Literal["dropped"] = "dropped"
    folder: InnerName
    reason: Literal["pruned", "damaged"]


class Finished(Part):
    """Ends a run with the checkpoint in `folder`. The hash and the count include frozen weights."""

    kind: Literal["finished"] = "finished"
    folder: InnerName
    # The EMA of the trained weights as one file. A network that is too large for one has only its checkpoint.
    weights: Blob | None
    frozen: tuple[Blob, ...] = omit_if_default(())
    weights_sha256: str
    parameters: int


Event = Launched | Checkpoint | Dropped | Finished


class JournalEntry(Record):
    FORMAT: ClassVar[str] = "duo-scale/journal-entry"
    VERSION: ClassVar[int] = 2

    time: str
    event: Annotated[Event, Field(discriminator="kind")]


class Piece(Part):
    """A box cut from a tensor, kept in one of the checkpoint's files."""

    file: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class StoredTensor(Part):
    shape: tuple[int, ...]
    pieces: list[Piece]


class CheckpointIndex(Record):
    """Says which file holds which piece of each tensor."""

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


class Result(Record):
    VERSION: ClassVar[int] = 2

    step: int
    weights_sha256: str
    code_version: str
    # What the network multiplied in. Version 1 did not record it.
    precision: str | None = None


class BoundResult(Result):
    FORMAT: ClassVar[str] = "duo-scale/bound"
    VERSION: ClassVar[int] = 3

    settings: Scoring
    data: DataPin
    # HELD_OUT, or the recipe's name for a zero-shot set. None for text that was named by its URL.
    label: str | None
    nll: float
    stderr: float
    tokens: int
    # Of the same rows: a unigram model fitted to the training data, and the mean entropy of a row.
    unigram_nll: float | None
    data_entropy: float
    # Masks in the text, which absorbing diffusion cannot score. None in version 1, whose `tokens` has them.
    tokens_left_out: int | None = 0
    eos_between_documents: bool | None = None
    # Only with a vocabulary of characters or bytes.
    bits_per_character: float | None = omit_if_default(None)
    # Before version 3, a mixture was scored and counted only until its first source ran out of rows.
    # Nor does the pin of such a result count the examples that were left out.
    weighs_sources: bool = True

    @classmethod
    def upgrade(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        document = {**document, "weighs_sources": False}
        return {**document, "tokens_left_out": None} if version == 1 else document


class SampleResult(Result):
    FORMAT: ClassVar[str] = "duo-scale/samples"
    VERSION: ClassVar[int] = 3
    # Otherwise each token would have a line.
    INDENT: ClassVar[None] = None

    settings: Sampling
    network_calls: int
    entropy: float
    entropy_stderr: float | None
    texts: list[str]
    tokens: list[list[int]]
    # The start of the first sample after some of the network calls, as the text of each token.
    frames: tuple[tuple[int, list[str]], ...] = omit_if_default(())


class DrawnRow(Part):
    """A sample's tokens so far, and the network calls that they took. Tokens still to be drawn are −1."""

    tokens: list[int]
    network_calls: int


class PartialSamples(Record):
    """Some of the samples of a request that has not finished, by their numbers."""

    FORMAT: ClassVar[str] = "duo-scale/partial-samples"
    INDENT: ClassVar[None] = None

    precision: str
    rows: dict[int, DrawnRow]


class QualityResult(Result):
    """Generative perplexity: a judge's loss on the samples that `settings` gives."""

    FORMAT: ClassVar[str] = "duo-scale/quality"

    settings: Sampling
    judge: str  # a model's name, or RUN@STEP
    judge_sha256: str
    nll: float
    stderr: float | None
    tokens: int


class MetricResult(Result):
    """A sample metric, measured on the samples that `settings` gives."""

    FORMAT: ClassVar[str] = "duo-scale/metric"
    VERSION: ClassVar[int] = 2

    settings: Sampling
    metric: Choice
    value: float
    stderr: float | None
    # For a metric that compares with real text: whose features it used, and that text.
    judge: str | None = omit_if_default(None)
    data: DataPin | None = omit_if_default(None)
    # Version 1 lacks it.
    judge_sha256: str | None = omit_if_default(None)


class RealTextResult(Result):
    """What real rows score when they are judged as samples are."""

    FORMAT: ClassVar[str] = "duo-scale/real-text"
    VERSION: ClassVar[int] = 1

    data: DataPin
    count: int
    entropy: float
    judge: str
    judge_sha256: str
    nll: float
    stderr: float | None
    tokens: int


class ItemScore(Part):
    """log p(response | prompt) in nats, or a lower bound on it."""

    log_likelihood: float
    stderr: float
    tokens: int
    # Those of the prompt's first tokens that did not fit in the row.
    tokens_cut: int
    is_greedy: bool | None


class ItemsResult(Result):
    FORMAT: ClassVar[str] = "duo-scale/item-scores"
    VERSION: ClassVar[int] = 2
    INDENT: ClassVar[None] = None

    settings: ItemScoring
    # For each prompt, those of its responses.
    scores: list[list[ItemScore]]


class HarnessResult(Result):
    """The metrics of one of lm-eval's tasks or groups."""

    FORMAT: ClassVar[str] = "duo-scale/lm-eval"
    VERSION: ClassVar[int] = 2

    settings: HarnessSettings
    task: str
    task_version: str | None
    lm_eval_version: str
    shots: int | None
    documents: int | None
    # Each with its standard error. None where lm-eval gives no finite number.
    metrics: dict[str, tuple[float | None, float | None]]
    # How many prompts lost their start. Version 1 did not count them.
    prompts_cut: int | None = None


RESULT_KINDS: tuple[type[Result], ...] = (
    BoundResult,
    SampleResult,
    QualityResult,
    MetricResult,
    RealTextResult,
    ItemsResult,
    HarnessResult,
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
    # As in BoundResult.
    weighs_sources: bool = True

    @classmethod
    def upgrade(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        return {**document, "weighs_sources": False}


class HfRecord(Record):
    """A Hugging Face model, copied into the root. Written last."""

    FORMAT: ClassVar[str] = "duo-scale/outside-model"

    name: str
    config: str  # transformers' config.json
    # How many tokens the model reads at most.
    context: int
    tokenizer: TokenizerInfo
    weights: list[Blob]
    files_sha256: str
    parameters: int
