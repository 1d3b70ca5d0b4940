"""The tasks that read a model, as JSON, and the keys of their results."""

import abc
from typing import Any, ClassVar, Generic, Literal, TypeVar

from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.recipe import ItemScoring, Resources, Sampling, Scoring
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.evaluation.items import Item
from duo_scale.old_formats import bounds_v1_v2
from duo_scale.registry.catalog import Entry, Registry, judge_sha256
from duo_scale.registry.hf_model import HfModel, HfResult
from duo_scale.registry.results import (
    BoundResult,
    ItemsResult,
    MetricResult,
    QualityResult,
    RealTextResult,
    Result,
    SampleResult,
)
from duo_scale.sampling.base import FREE
from duo_scale.storage.records import Part, Record, digest
from duo_scale.tasks.conditioning import conditioning_rows

R = TypeVar("R", bound=Record)


class StagedTask(Part):
    """A task that belongs to a stage, which on SLURM is a job.

    The baselines share the last stage, so that the main results do not wait for them.
    """

    # If the task belongs to a baseline, this is the baseline's run.
    baseline: str | None = None

    @property
    def stage(self) -> str:
        return "baselines" if self.baseline else self._own_stage

    @property
    def _own_stage(self) -> str:
        return "evaluate"


class ResultTask(StagedTask, Generic[R]):
    """A task that stores one result, and is done once that is in the root."""

    @abc.abstractmethod
    def result(self, registry: Registry) -> R | None:
        """Returns the stored result, or None if it has yet to be computed."""

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class JudgedTask(ResultTask[R]):
    """A task that may use a judge. Its key holds the judge's weights, so it has none until those exist."""

    RESULT: ClassVar[type[Any]]

    @property
    @abc.abstractmethod
    def _filed_under(self) -> str:
        """The RUN@STEP beside which the result is stored."""

    @abc.abstractmethod
    def key(self, entry: Entry, registry: Registry) -> str | None:
        """Returns the result's key, or None while the judge does not exist."""

    def result(self, registry: Registry) -> R | None:
        if (entry := registry.find_entry(self._filed_under)) is None:
            return None
        key = self.key(entry, registry)
        return entry.run.find_result(self.RESULT, key) if key else None


def _given(settings: Sampling | Scoring | ItemScoring) -> dict[str, object]:
    """Returns the settings without their defaults, so that adding a setting changes no stored key."""
    return settings.model_dump(mode="json", exclude_defaults=True)


def _row_choice(data: Dataset, settings: Scoring) -> list[str]:
    """Returns the part of a key which says that the rows to score are not simply the first."""
    return ["spread"] if settings.rows and any(part.has_several_files for part in data.parts) else []


def _result_key(entry: Entry, *inputs: object) -> str:
    return f"{entry.checkpoint.step:09d}-{digest([entry.checkpoint.index.sha256, *inputs])[:16]}"


def _key_in_precision(entry: Entry, kind: type[Result], resources: Resources, *inputs: object) -> str:
    """Returns a key that depends on the precision. It needs no device, so a login node can work it out.

    What `auto` computes goes under a key that names no precision, as do results of format version 1.
    Such a result also serves a request whose precision is known, if it is recorded to be in that one.
    """
    automatic = _result_key(entry, *inputs)
    is_auto = resources.precision == "auto"
    if is_auto and resources.device != "cpu":
        return automatic
    wanted = "float32" if is_auto else resources.precision
    stored = entry.run.find_result(kind, automatic)
    recorded = stored.precision if stored else None
    if recorded == wanted or (is_auto and recorded is None):
        return automatic
    return _result_key(entry, *inputs, {"precision": wanted})


class EvaluateTask(ResultTask[BoundResult]):
    """Scores a checkpoint on a prepared data set."""

    kind: Literal["evaluate"] = "evaluate"
    ref: str  # RUN@STEP
    data: DataRef
    settings: Scoring
    resources: Resources
    label: str | None = None

    def key(self, entry: Entry, data: Dataset) -> str:
        inputs = _given(self.settings), data.fingerprint, self.label, *_row_choice(data, self.settings)
        return _key_in_precision(entry, BoundResult, self.resources, *inputs)

    @staticmethod
    def is_right(result: BoundResult, entry: Entry, data: Dataset) -> bool:
        """Says whether a stored result can be trusted, as its key does not show how it was counted."""
        # Two files can give the same rows, and differ in the examples that gave none.
        if result.weighs_sources and result.data.examples_left_out != data.examples_left_out:
            return False
        return not bounds_v1_v2.is_miscounted(result, entry.run.record, data)

    def stored(self, entry: Entry, data: Dataset) -> BoundResult | None:
        result = entry.run.find_result(BoundResult, self.key(entry, data))
        return result if result and self.is_right(result, entry, data) else None

    def result(self, registry: Registry) -> BoundResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        return self.stored(entry, Dataset.open(registry.root, self.data))


class SampleTask(ResultTask[SampleResult]):
    """Draws samples from a checkpoint."""

    kind: Literal["sample"] = "sample"
    ref: str  # RUN@STEP
    settings: Sampling
    resources: Resources

    @property
    def title(self) -> str:
        settings = self.settings
        details = [f"{settings.steps} steps" if settings.steps > 1 else f"{settings.steps} step"]
        if settings.sampler:
            details.append(str(settings.sampler))
        if settings.temperature != 1:
            details.append(f"temperature {settings.temperature:g}")
        if settings.top_p != 1:
            details.append(f"top-p {settings.top_p:g}")
        return f"{self.ref} ({', '.join(details)})"

    def key(self, entry: Entry) -> str:
        return _key_in_precision(entry, SampleResult, self.resources, _given(self.settings))

    def is_right(self, result: SampleResult, entry: Entry) -> bool:
        """Says whether stored samples hold the given tokens. In format version 1, some were misencoded."""
        rows = zip(conditioning_rows(self.settings, entry.run), result.tokens, strict=False)
        return all(token in (FREE, row[place]) for given, row in rows for place, token in enumerate(given))

    def result(self, registry: Registry) -> SampleResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        result = entry.run.find_result(SampleResult, self.key(entry))
        return result if result and self.is_right(result, entry) else None


class RealText(Part):
    """Held-out rows, for a judge to read as it reads samples."""

    data: DataRef
    count: int
    judge: str

    def inputs(self, registry: Registry) -> list[object] | None:
        """Returns what decides a result on these rows, or None while the judge does not exist."""
        weights = judge_sha256(self.judge, registry)
        return [weights, Dataset.open(registry.root, self.data).fingerprint, self.count] if weights else None


class JudgeTask(JudgedTask[QualityResult]):
    """Has a judge score the samples of an earlier SampleTask."""

    RESULT = QualityResult

    kind: Literal["judge"] = "judge"
    samples: SampleTask
    # RUN@STEP of an autoregressive run, or the key of an outside model.
    judge: str
    # If the samples hold no text, it leaves no result and does not fail. A sweep can do without that point.
    is_optional: bool = omit_if_default(False)

    @property
    def _filed_under(self) -> str:
        return self.samples.ref

    def key(self, entry: Entry, registry: Registry) -> str | None:
        weights = judge_sha256(self.judge, registry)
        return _result_key(entry, self.samples.key(entry), weights) if weights else None


class MetricTask(JudgedTask[MetricResult]):
    """Applies a metric to the samples of an earlier SampleTask."""

    RESULT = MetricResult

    kind: Literal["metric"] = "metric"
    samples: SampleTask
    metric: Choice
    # Only a metric that compares samples with real text has this.
    real: RealText | None = omit_if_default(None)

    @property
    def _filed_under(self) -> str:
        return self.samples.ref

    def key(self, entry: Entry, registry: Registry) -> str | None:
        real = self.real.inputs(registry) if self.real else []
        if real is None:
            return None
        return _result_key(entry, self.samples.key(entry), self.metric.model_dump(mode="json"), *real)


class JudgeRealTask(JudgedTask[RealTextResult]):
    """Has a judge score real text, to mark it beside the frontiers of `ref` and of similar models."""

    RESULT = RealTextResult

    kind: Literal["judge-real"] = "judge-real"
    ref: str  # RUN@STEP
    real: RealText

    @property
    def _filed_under(self) -> str:
        return self.ref

    def key(self, entry: Entry, registry: Registry) -> str | None:
        inputs = self.real.inputs(registry)
        return _result_key(entry, *inputs) if inputs else None


class ItemsTask(ResultTask[ItemsResult]):
    """Scores responses, given their prompts."""

    kind: Literal["items"] = "items"
    ref: str  # RUN@STEP
    items: list[Item]
    settings: ItemScoring
    resources: Resources

    def key(self, entry: Entry) -> str:
        items = self.model_dump(mode="json", include={"items"})["items"]
        return _key_in_precision(entry, ItemsResult, self.resources, _given(self.settings), items)

    def result(self, registry: Registry) -> ItemsResult | None:
        entry = registry.find_entry(self.ref)
        return entry.run.find_result(ItemsResult, self.key(entry)) if entry else None


class HfScoreTask(ResultTask[HfResult]):
    """Scores a Hugging Face causal model, always in float32."""

    kind: Literal["outside"] = "outside"
    model: str  # its key in the root
    data: DataRef
    settings: Scoring

    def key(self, data: Dataset) -> str:
        weighing = ["weighed"] if self.data.mixture else []
        inputs = [_given(self.settings), data.fingerprint, *_row_choice(data, self.settings), *weighing]
        return digest(inputs)[:16]

    def result(self, registry: Registry) -> HfResult | None:
        key = self.key(Dataset.open(registry.root, self.data))
        return HfModel.open(registry.root, self.model).find_result(HfResult, key)
