"""Scores of single items, and lm-eval. That runs in this process, and workers answer its requests."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.config.recipe import Form, FormChoice, HarnessSettings, ItemScoring, Resources, Sampling
from duo_scale.errors import UserError
from duo_scale.evaluation.items import Framing, Item
from duo_scale.pipeline.evaluation import ItemsRequest, SampleRequest
from duo_scale.pipeline.run import Pipeline
from duo_scale.registry.links import entry_sha256
from duo_scale.registry.records import HarnessResult, ItemScore
from duo_scale.runtime.extras import require_extra
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.storage.records import digest
from duo_scale.tasks.evaluation_specs import ItemsTask, SampleTask
from duo_scale.tasks.forms import FormChooser
from duo_scale.tasks.items import framing_of, require_few_cuts, require_scorable
from duo_scale.version import code_version


@dataclass
class Examiner:
    pipeline: Pipeline
    ref: str  # RUN@STEP
    resources: Resources
    form: FormChoice
    max_too_long: float
    # That of the latest answers.
    precision: str | None = None

    @property
    def is_causal(self) -> bool:
        return self.pipeline.registry.resolve(self.ref).run.record.method.is_causal

    @functools.cached_property
    def _forms(self) -> FormChooser:
        registry = self.pipeline.registry
        return FormChooser.of(registry.resolve(self.ref).run.record, registry.root, self.form)

    @property
    def usual_form(self) -> Form:
        return self._forms.usual

    @functools.cached_property
    def framing(self) -> Framing:
        """How `score` lays out items."""
        return self._framing(self._forms.for_scoring(ItemScoring()).form)

    def _framing(self, form: FormChoice | None) -> Framing:
        return framing_of(self.pipeline.registry.resolve(self.ref).run, form)

    def score(self, items: list[Item], settings: ItemScoring, subject: str) -> list[list[ItemScore]]:
        require_scorable(self.pipeline.registry.resolve(self.ref).run.record)
        require_few_cuts(self.framing, self.max_too_long, items, subject)
        return self._score(items, self._forms.for_scoring(settings))

    def _score(self, items: list[Item], settings: ItemScoring) -> list[list[ItemScore]]:
        if self.is_causal:
            # Its scores are exact, so draws, seeds and steps must not make new results of them.
            settings = ItemScoring(greedy_steps=settings.greedy_steps and 1, form=settings.form)
        request, scores = (
            ItemsRequest(ref=self.ref, items=items, settings=settings, resources=self.resources),
            [],
        )
        for task in self.pipeline.run(request).tasks:
            result = task.result(self.pipeline.registry) if isinstance(task, ItemsTask) else None
            assert result is not None
            scores += result.scores
            self.precision = result.precision
        return scores

    def answer(self, settings: Sampling) -> list[str]:
        settings = settings.model_copy(update={"steps": 1}) if self.is_causal else settings
        (task,) = self.pipeline.run(
            SampleRequest(ref=self.ref, settings=settings, resources=self.resources)
        ).tasks
        result = task.result(self.pipeline.registry) if isinstance(task, SampleTask) else None
        assert result is not None
        self.precision = result.precision
        return result.texts

    def run_harness(self, names: Sequence[str], settings: HarnessSettings) -> list[HarnessResult]:
        """Stores each task's metrics. If its file or data has changed, they replace the earlier ones."""
        if torchrun_rank() is not None:
            raise UserError("lm-eval starts its workers several times, so it cannot run under torchrun")
        require_extra("lm_eval")
        from duo_scale.evaluation.harness import Adapter, run_tasks

        if self.is_causal:
            settings = HarnessSettings(seed=settings.seed, shots=settings.shots, limit=settings.limit)
        forms = self._forms.fixed()
        settings = forms.for_harness(settings)
        adapter = Adapter(
            lambda items: self._score(items, forms.for_scoring(settings.scoring)),
            lambda sampling: self.answer(forms.for_sampling(sampling)),
            functools.partial(require_few_cuts, self._framing(settings.form), self.max_too_long),
            settings,
        )
        tasks, results = list(run_tasks(adapter, names, settings)), []
        entry = self.pipeline.registry.resolve(self.ref)
        step, sha256 = entry.checkpoint.step, entry_sha256(entry)
        for task in (each for each in tasks if each["metrics"]):
            result = HarnessResult(
                step=step,
                weights_sha256=sha256,
                code_version=code_version(),
                precision=self.precision,
                settings=settings,
                **task,
            )
            inputs = [sha256, result.task, settings.model_dump(exclude_defaults=True), self.precision]
            entry.run.add_result(f"{step:09d}-{digest(inputs)[:16]}", result, result.__eq__)
            results.append(result)
        return results
