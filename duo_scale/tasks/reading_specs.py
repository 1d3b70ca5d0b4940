"""The tasks that read a model, as JSON, and the keys of their results."""

from typing import Literal

from duo_scale.config.recipe import Resources, Sampling, Scoring
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.outside import OutsideModel
from duo_scale.registry.records import BoundResult, OutsideResult, QualityResult, SampleResult
from duo_scale.storage.records import Part, digest


class Staged(Part):
    """On SLURM a stage is a job. The baselines share the last, so the main results do not wait for them."""

    # The run of the baseline that it belongs to.
    baseline: str | None = None

    @property
    def stage(self) -> str:
        return "baselines" if self.baseline else self._own_stage

    @property
    def _own_stage(self) -> str:
        return "evaluate"


def _given(settings: Sampling | Scoring) -> dict[str, object]:
    """Without the defaults, so that a setting added later leaves every stored result its key."""
    return settings.model_dump(mode="json", exclude_defaults=True)


def _result_key(entry: Entry, *inputs: object) -> str:
    return f"{entry.checkpoint.step:09d}-{digest([entry.checkpoint.index.sha256, *inputs])[:16]}"


class EvaluateTask(Staged):
    kind: Literal["evaluate"] = "evaluate"
    ref: str  # RUN@STEP
    data: DataRef
    settings: Scoring
    resources: Resources
    label: str | None = None

    def key(self, entry: Entry, data: Dataset) -> str:
        return _result_key(entry, _given(self.settings), data.fingerprint, self.label)

    def result(self, registry: Registry) -> BoundResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        return entry.run.find_result(BoundResult, self.key(entry, Dataset.open(registry.root, self.data)))

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class SampleTask(Staged):
    kind: Literal["sample"] = "sample"
    ref: str  # RUN@STEP
    settings: Sampling
    resources: Resources

    def key(self, entry: Entry) -> str:
        return _result_key(entry, _given(self.settings))

    def result(self, registry: Registry) -> SampleResult | None:
        if (entry := registry.find_entry(self.ref)) is None:
            return None
        return entry.run.find_result(SampleResult, self.key(entry))

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class JudgeTask(Staged):
    """Score the samples of an earlier SampleTask."""

    kind: Literal["judge"] = "judge"
    samples: SampleTask
    # RUN@STEP of an autoregressive run, or the key of an outside model.
    judge: str

    @property
    def judge_is_run(self) -> bool:
        return "@" in self.judge

    def key(self, entry: Entry, registry: Registry) -> str | None:
        """None while the judge does not exist."""
        if self.judge_is_run:
            judge = registry.find_entry(self.judge)
            weights = judge.checkpoint.index.sha256 if judge else None
        else:
            outside = OutsideModel.find(registry.root, self.judge)
            weights = outside.record.files_sha256 if outside else None
        return weights and _result_key(entry, self.samples.key(entry), weights)

    def result(self, registry: Registry) -> QualityResult | None:
        entry = registry.find_entry(self.samples.ref)
        key = entry and self.key(entry, registry)
        return entry.run.find_result(QualityResult, key) if entry and key else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class OutsideTask(Staged):
    """Score a Hugging Face causal model."""

    kind: Literal["outside"] = "outside"
    model: str  # its key in the root
    data: DataRef
    settings: Scoring

    def key(self, data: Dataset) -> str:
        return digest([_given(self.settings), data.fingerprint])[:16]

    def result(self, registry: Registry) -> OutsideResult | None:
        key = self.key(Dataset.open(registry.root, self.data))
        return OutsideModel.open(registry.root, self.model).find_result(OutsideResult, key)

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None
