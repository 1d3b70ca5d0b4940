"""The requests that read a model and train nothing."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from duo_scale.config.base import Url
from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.recipe import MAX_TOO_LONG, ItemScoring, Resources, Sampling, Scoring, Share
from duo_scale.config.source import Source
from duo_scale.config.validation import validate
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.splits import find_prepared
from duo_scale.errors import UserError
from duo_scale.evaluation.hf_model import require_readable
from duo_scale.evaluation.items import Item
from duo_scale.pipeline.artifacts import Artifacts
from duo_scale.pipeline.graph import measurements
from duo_scale.recipes.components import compares
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.hf_model import HfModel, is_hf_model
from duo_scale.registry.results import HELD_OUT
from duo_scale.registry.run import Run
from duo_scale.storage.records import Part
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    HfScoreTask,
    ItemsTask,
    JudgeRealTask,
    JudgeTask,
    RealText,
    SampleTask,
)
from duo_scale.tasks.specs import Task, TrainTask

_PAPER_ROW_LENGTH = 1024
# Scores are stored for this many prompts at a time, so a long list goes on where it was stopped.
_PROMPTS_PER_TASK = 512


class EvaluationRequest(Part):
    """The base of the requests that read one model."""

    ref: str  # RUN@STEP
    resources: Resources

    @property
    def subject(self) -> str:
        return run_of(self.ref)

    @property
    def runs(self) -> dict[str, TrainTask]:
        return {}

    @property
    def inputs(self) -> list[str]:
        return []


class _RequestWithText(EvaluationRequest):
    """The base of the requests that also read text."""

    # If there are none, the run's own held-out data is read.
    sources: list[Source] = Field(default_factory=list)
    eos: bool = True
    max_too_long: Share = omit_if_default(MAX_TOO_LONG)

    @property
    def inputs(self) -> list[str]:
        return [source.url for source in self.sources]

    def _rows_for(self, run: Run, artifacts: Artifacts) -> DataRef:
        """Returns the sources packed into rows for this run, or else the rows that it held out."""
        record = run.record
        held_out = record.validation_data
        if self.sources:
            return artifacts.to_score(
                self.sources,
                run.store,
                record.tokenizer,
                record.recipe.data.length,
                self.eos,
                self.max_too_long,
            )
        if held_out is None:
            raise UserError(f"{record.name} was imported, so it has no held-out data; give --data")
        if Dataset.open(artifacts.registry.root, held_out.ref).fingerprint != held_out.fingerprint:
            raise UserError(
                f"{held_out.ref.url} is no longer the data that {record.name} held out; give --data"
            )
        return held_out.ref


class EvaluateRequest(_RequestWithText):
    """Asks for a run's likelihood on a data set, and on each source if that is a mixture."""

    kind: Literal["evaluate"] = "evaluate"
    settings: Scoring

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        data = self._rows_for(artifacts.registry.get(self.subject), artifacts)
        label = None if self.sources else HELD_OUT
        scored = [(data, label), *((part.ref, None) for part in data.mixture)]
        return [
            EvaluateTask(
                ref=self.ref, data=rows, label=name, settings=self.settings, resources=self.resources
            )
            for rows, name in scored
        ]


class CompareRequest(_RequestWithText):
    """Asks for the likelihoods of several checkpoints, all on the rows that `ref` would be scored on."""

    kind: Literal["compare"] = "compare"
    refs: list[str]
    settings: Scoring

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        data = self._rows_for(artifacts.registry.get(self.subject), artifacts)
        label = None if self.sources else HELD_OUT
        return [
            EvaluateTask(ref=ref, data=data, label=label, settings=self.settings, resources=self.resources)
            for ref in self.refs
        ]


class EvaluateHfRequest(_RequestWithText):
    """Asks for the likelihood of a causal Hugging Face model, whose name or folder is `ref`."""

    kind: Literal["evaluate-outside"] = "evaluate-outside"
    ref: Url
    settings: Scoring
    # The run whose rows are scored.
    rows_of: str | None

    @property
    def subject(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "-", self.ref).strip("-")[-60:] or "model"

    @property
    def inputs(self) -> list[str]:
        return [*super().inputs, self.ref]

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        root = artifacts.registry.root
        key = artifacts.hf_model(self.ref)
        model = HfModel.open(root, key)
        if self.rows_of:
            data = self._rows_for(artifacts.registry.get(self.rows_of), artifacts)
        elif prepared := find_prepared(self.sources):
            data = DataRef(url=prepared.store.url)
        else:
            length = min(model.record.context, _PAPER_ROW_LENGTH)
            data = artifacts.to_score(self.sources, model.store, model.record.tokenizer, length, self.eos)
        require_readable(model, Dataset.open(root, data))
        return [HfScoreTask(model=key, data=data, settings=self.settings)]


def text_to_score(data: str | dict[str, Any] | list[Any] | None, eos: bool) -> list[Source]:
    """Checks --data and --no-eos, and returns the sources to score. None stand for the held-out rows."""
    if data is None and not eos:
        raise UserError("--no-eos says how to pack --data; a run's held-out rows are packed already")
    given = data if isinstance(data, list) else [data]
    return [validate(Source, source, "--data") for source in given if source is not None]


def scoring_request(
    registry: Registry,
    ref: str,
    data: str | dict[str, Any] | list[Any] | None,
    eos: bool,
    rows_of: str | None,
    settings: Scoring,
    resources: Resources,
    max_too_long: float,
) -> EvaluateRequest | EvaluateHfRequest:
    """Checks the options of `evaluate`, and returns the request for a run or a Hugging Face model."""
    sources = text_to_score(data, eos)
    shared = {"sources": sources, "eos": eos, "max_too_long": max_too_long, "resources": resources}
    if not is_hf_model(ref):
        if rows_of:
            raise UserError("--rows-of is for a Hugging Face model, written as OWNER/NAME or ./FOLDER")
        return validate(
            EvaluateRequest, {"ref": registry.resolve(ref).ref, "settings": settings, **shared}, "evaluate"
        )
    if not (sources or rows_of):
        raise UserError(f"say what to score {ref} on: give --data, or --rows-of RUN")
    # A causal model's score is exact, so draws and seeds must not make a new result of it.
    exact = Scoring(protocol=settings.protocol, rows=settings.rows)
    run = registry.get(run_of(rows_of)).name if rows_of else None
    return validate(EvaluateHfRequest, {"ref": ref, "rows_of": run, "settings": exact, **shared}, "evaluate")


class SampleRequest(EvaluationRequest):
    """Asks for one set of samples."""

    kind: Literal["sample"] = "sample"
    settings: Sampling

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        return [SampleTask(ref=self.ref, settings=self.settings, resources=self.resources)]


class JudgeRequest(_RequestWithText):
    """Asks for a set of samples for each of `draws`, with the judge's score and the metrics of each."""

    kind: Literal["judge"] = "judge"
    draws: list[Sampling]
    judge: str
    metrics: tuple[Choice, ...] = omit_if_default(())
    is_frontier: bool = omit_if_default(False)

    @property
    def inputs(self) -> list[str]:
        return super().inputs + ([self.judge] if is_hf_model(self.judge) else [])

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        needs_text = self.is_frontier or any(map(compares, self.metrics))
        if self.sources and not needs_text:
            raise UserError("--data is the real text for a frontier, or for a metric such as mauve")
        text = None
        if needs_text:
            text = artifacts.text_in(self._rows_for(artifacts.registry.get(self.subject), artifacts))
            if text is None:
                raise UserError(
                    "samples cannot be compared with prompts and responses; give plain text as --data"
                )
        judge = artifacts.judge(self.judge)
        real = RealText(data=text, count=self.draws[0].count, judge=judge) if text else None
        samples = [SampleTask(ref=self.ref, settings=draw, resources=self.resources) for draw in self.draws]
        tasks: list[Task] = [*samples, *measurements(samples, self.metrics, real)]
        tasks += [JudgeTask(samples=task, judge=judge) for task in samples]
        if real and self.is_frontier:
            tasks.append(JudgeRealTask(ref=self.ref, real=real))
        return tasks


class ItemsRequest(EvaluationRequest):
    """Asks for the score of each response, given its prompt."""

    kind: Literal["score"] = "score"
    items: list[Item]
    settings: ItemScoring

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        starts = range(0, len(self.items), _PROMPTS_PER_TASK)
        chunks = [self.items[start : start + _PROMPTS_PER_TASK] for start in starts]
        return [
            ItemsTask(ref=self.ref, items=chunk, settings=self.settings, resources=self.resources)
            for chunk in chunks
        ]
