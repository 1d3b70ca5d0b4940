"""The tasks that read a model, as JSON, and the keys of their results."""

from typing import Literal

from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.recipe import ItemScoring, Resources, Sampling, Scoring
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.evaluation.items import Item
from duo_scale.registry.bounds import miscounted
from duo_scale.registry.catalog import Entry, Registry, judge_sha256
from duo_scale.registry.hf_model import HfModel
from duo_scale.registry.records import (
    BoundResult,
    HfResult,
    ItemsResult,
    MetricResult,
    QualityResult,
    RealTextResult,
    Result,
    SampleResult,
)
from duo_scale.sampling.base import FREE
from duo_scale.storage.records import Part, digest
from duo_scale.tasks.conditioning import conditioning_rows


class StagedTask(Part):
    """On SLURM a stage is a job. The baselines share the last, so the main results do not wait for them."""

    # The run of the baseline that it belongs to.
    baseline: str | None = None

    @property
    def stage(self) -> str:
        return "baselines" if self.baseline else self._own_stage

    @property
    def _own_stage(self) -> str:
        return "evaluate"


def _given(settings: Sampling | Scoring | ItemScoring) -> dict[str, object]:
    """Without the defaults, so that a setting added later leaves every stored result its key."""
    return settings.model_dump(mode="json", exclude_defaults=True)


def _row_choice(data: Dataset, settings: Scoring) -> list[str]:
    """Says in a key that the rows to score are not simply the first."""
    return ["spread"] if settings.rows and any(part.has_several_files for part in data.parts) else []


def _result_key(entry: Entry, *inputs: object) -> str:
    return f"{entry.checkpoint.step:09d}-{digest([entry.checkpoint.index.sha256, *inputs])[:16]}"


def _key_in_precision(entry: Entry, kind: type[Result], resources: Resources, *inputs: object) -> str:
    """Where the result is, or is to go. It needs no device, so a login node and a worker agree on it.

    What `auto` computes goes under a key that names no precision, as did all that the first release stored.
    That result also serves a request whose precision is known, if it is recorded to be in that one.
    """
    automatic, is_auto = _result_key(entry, *inputs), resources.precision == "auto"
    if is_auto and resources.device != "cpu":
        return automatic
    wanted = "float32" if is_auto else resources.precision
    stored = entry.run.find_result(kind, automatic)
    recorded = stored.precision if stored else None
    if recorded == wanted or (is_auto and recorded is None):
        return automatic
    return _result_key(entry, *inputs, {"precision": wanted})


class EvaluateTask(StagedTask):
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
        record = entry.run.record
        has_mixture = result.data.ref.mixture or (record.train_data and record.train_data.ref.mixture)
        if not result.weighs_sources:
            return not has_mixture and not miscounted(result, record, data)
        # Two files can give the same rows, and differ in the examples that gave none.
        return result.data.examples_left_out == data.examples_left_out and not miscounted(
            result, record, data
        )

    def stored(self, entry: Entry, data: Dataset) -> BoundResult | None:
        result = entry.run.find_result(BoundResult, self.key(entry, data))
        return result if result and self.is_right(result, entry, data) else None

    def result(self, registry: Registry) -> BoundResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        return self.stored(entry, Dataset.open(registry.root, self.data))

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class SampleTask(StagedTask):
    kind: Literal["sample"] = "sample"
    ref: str  # RUN@STEP
    settings: Sampling
    resources: Resources

    @property
    def title(self) -> str:
        settings = self.settings
        manner = f", {settings.sampler}" if settings.sampler else ""
        manner += f", temperature {settings.temperature:g}" * (settings.temperature != 1)
        manner += f", top-p {settings.top_p:g}" * (settings.top_p != 1)
        return f"{self.ref} ({settings.steps} step{'s' * (settings.steps > 1)}{manner})"

    def key(self, entry: Entry) -> str:
        return _key_in_precision(entry, SampleResult, self.resources, _given(self.settings))

    def is_right(self, result: SampleResult, entry: Entry) -> bool:
        """The first release encoded some given texts wrongly."""
        rows = zip(conditioning_rows(self.settings, entry.run), result.tokens, strict=False)
        return all(token in (FREE, row[place]) for given, row in rows for place, token in enumerate(given))

    def result(self, registry: Registry) -> SampleResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        result = entry.run.find_result(SampleResult, self.key(entry))
        return result if result and self.is_right(result, entry) else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class RealText(Part):
    """Held-out rows, for a judge to read as it reads samples."""

    data: DataRef
    count: int
    judge: str

    def inputs(self, registry: Registry) -> list[object] | None:
        """What decides a result on them, or None while the judge does not exist."""
        weights = judge_sha256(self.judge, registry)
        return [weights, Dataset.open(registry.root, self.data).fingerprint, self.count] if weights else None


class JudgeTask(StagedTask):
    """Score the samples of an earlier SampleTask."""

    kind: Literal["judge"] = "judge"
    samples: SampleTask
    # RUN@STEP of an autoregressive run, or the key of an outside model.
    judge: str
    # If the samples hold no text, it leaves no result and does not fail. A sweep can do without that point.
    is_optional: bool = omit_if_default(False)

    def key(self, entry: Entry, registry: Registry) -> str | None:
        """None while the judge does not exist."""
        weights = judge_sha256(self.judge, registry)
        return weights and _result_key(entry, self.samples.key(entry), weights)

    def result(self, registry: Registry) -> QualityResult | None:
        entry = registry.find_entry(self.samples.ref)
        key = entry and self.key(entry, registry)
        return entry.run.find_result(QualityResult, key) if entry and key else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class MetricTask(StagedTask):
    """Measure the samples of an earlier SampleTask."""

    kind: Literal["metric"] = "metric"
    samples: SampleTask
    metric: Choice
    # For a metric that compares.
    real: RealText | None = omit_if_default(None)

    def key(self, entry: Entry, registry: Registry) -> str | None:
        if (real := self.real.inputs(registry) if self.real else []) is None:
            return None
        return _result_key(entry, self.samples.key(entry), self.metric.model_dump(mode="json"), *real)

    def result(self, registry: Registry) -> MetricResult | None:
        entry = registry.find_entry(self.samples.ref)
        key = entry and self.key(entry, registry)
        return entry.run.find_result(MetricResult, key) if entry and key else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class JudgeRealTask(StagedTask):
    """Judge real text, to mark it beside the frontiers of `ref` and its like."""

    kind: Literal["judge-real"] = "judge-real"
    ref: str  # RUN@STEP
    real: RealText

    def key(self, entry: Entry, registry: Registry) -> str | None:
        inputs = self.real.inputs(registry)
        return _result_key(entry, *inputs) if inputs else None

    def result(self, registry: Registry) -> RealTextResult | None:
        entry = registry.find_entry(self.ref)
        key = entry and self.key(entry, registry)
        return entry.run.find_result(RealTextResult, key) if entry and key else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class ItemsTask(StagedTask):
    """Score responses, given their prompts."""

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

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class HfScoreTask(StagedTask):
    """Score a Hugging Face causal model, always in float32."""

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

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None
