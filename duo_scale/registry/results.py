"""What has been measured on a model, kept beside it under a key that stands for the inputs."""

import logging
from collections.abc import Callable
from typing import ClassVar, TypeVar

from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.recipe import HarnessSettings, ItemScoring, Sampling, Scoring
from duo_scale.errors import DamagedError
from duo_scale.registry.records import DataPin
from duo_scale.storage.records import Part, Record
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

# The label of a bound on the run's own validation data.
HELD_OUT = "held-out"


class Result(Record):
    """Something that was measured on the weights of one checkpoint."""

    VERSION: ClassVar[int] = 2

    step: int
    weights_sha256: str
    code_version: str
    # The precision that the network ran in. Format version 1 lacks it.
    precision: str | None = None


class BoundResult(Result):
    """The negative log-likelihood of a data set in nats a token or, for diffusion, a bound on it."""

    FORMAT: ClassVar[str] = "duo-scale/bound"
    VERSION: ClassVar[int] = 4

    settings: Scoring
    data: DataPin
    # This is HELD_OUT, the recipe's name for a zero-shot set, or None for text that was named by its URL.
    label: str | None
    nll: float
    stderr: float
    tokens: int
    # For comparison: the loss of a unigram model of the training data, and a row's mean entropy.
    unigram_nll: float | None
    data_entropy: float
    # The mask tokens in the text, which absorbing diffusion cannot score. It is None in format version 1.
    tokens_left_out: int | None = 0
    eos_between_documents: bool | None = None
    # This is set only with a vocabulary of characters or bytes.
    bits_per_character: float | None = omit_if_default(None)
    # Whether a mixture's bound is the weighted mean of its sources'. It is false before format version 3.
    weighs_sources: bool = True
    # These pair it with another model's bound (evaluation/contrast.py). They came with format version 4.
    error_terms: tuple[float, ...] = omit_if_default(())


class SampleResult(Result):
    """Samples that were drawn from a checkpoint, and their mean entropy."""

    FORMAT: ClassVar[str] = "duo-scale/samples"
    VERSION: ClassVar[int] = 3
    # With indentation, each token would have a line of its own.
    INDENT: ClassVar[None] = None

    settings: Sampling
    network_calls: int
    entropy: float
    entropy_stderr: float | None
    texts: list[str]
    tokens: list[list[int]]
    # The start of the first sample after some of the network calls, as the text of each token.
    frames: tuple[tuple[int, list[str]], ...] = omit_if_default(())


class QualityResult(Result):
    """Generative perplexity: a judge's loss on the samples that `settings` gives."""

    FORMAT: ClassVar[str] = "duo-scale/quality"

    settings: Sampling
    # The name of a Hugging Face model, or RUN@STEP.
    judge: str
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
    # A metric that compares samples with real text names the model whose features it used, and that text.
    judge: str | None = omit_if_default(None)
    data: DataPin | None = omit_if_default(None)
    # The hash of the judge's weights. Format version 1 lacks it.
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
    """The score of one response: log p(response | prompt) in nats, or a lower bound on it."""

    log_likelihood: float
    stderr: float
    tokens: int
    # How many of the prompt's first tokens did not fit in the row.
    tokens_cut: int
    is_greedy: bool | None


class ItemsResult(Result):
    """The scores of some responses, given their prompts."""

    FORMAT: ClassVar[str] = "duo-scale/item-scores"
    VERSION: ClassVar[int] = 2
    INDENT: ClassVar[None] = None

    settings: ItemScoring
    # Each prompt has a list, with a score for each of its responses.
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
    # Each metric's value and standard error. Either is None where lm-eval gives no finite number.
    metrics: dict[str, tuple[float | None, float | None]]
    # How many prompts lost their start. Format version 1 did not count them.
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


def _folder(kind: type[Record]) -> str:
    """Returns the folder for one kind of result, which is named after its format."""
    return kind.FORMAT.rpartition("/")[2]


class Results:
    """The results in one model's folder, which has a subfolder for each kind."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read_result(self, kind: type[R], key: str) -> R | None:
        """Returns a stored result, or None if there is none. Raises DamagedError if it is damaged."""
        return kind.find(self.store, f"{_folder(kind)}/{key}.json")

    def find_result(self, kind: type[R], key: str) -> R | None:
        """Returns a stored result. A damaged one counts as absent, since it can be computed again."""
        try:
            return self.read_result(kind, key)
        except DamagedError as error:
            log.warning("%s; going on without it.", error)
            return None

    def add_result(self, key: str, result: R, is_right: Callable[[R], bool] = lambda stored: True) -> None:
        """Stores a result. An existing one stays, unless it is damaged or fails `is_right`."""
        name = f"{_folder(type(result))}/{key}.json"
        content = result.encode()
        if self.store.create(name, content):
            return
        if (stored := self.find_result(type(result), key)) is None or not is_right(stored):
            self.store.write(name, content)

    def delete_result(self, kind: type[Record], key: str) -> None:
        self.store.delete(f"{_folder(kind)}/{key}.json")

    def result_keys(self, kind: type[Record]) -> list[str]:
        names = self.store.list(_folder(kind))
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def results(self, kind: type[R]) -> list[R]:
        """Returns all the stored results of one kind, except damaged ones."""
        return [result for key in self.result_keys(kind) if (result := self.find_result(kind, key))]
