"""Scoring single responses and running lm-eval, with a model in this process or on workers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from duo_scale.api.sampling import draw_on_workers, without_needless_steps
from duo_scale.config.recipe import Form, FormChoice, HarnessSettings, ItemScoring, Resources, Sampling
from duo_scale.errors import UserError
from duo_scale.evaluation.items import Item, form_of
from duo_scale.extras import require_extra
from duo_scale.pipeline.evaluation import ItemsRequest
from duo_scale.pipeline.run import Pipeline
from duo_scale.registry.links import entry_sha256
from duo_scale.registry.results import HarnessResult, ItemScore
from duo_scale.registry.run import Run
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.storage.records import digest
from duo_scale.tasks.evaluation_specs import ItemsTask
from duo_scale.tasks.forms import FormChooser
from duo_scale.tasks.items import framing_of, require_few_cuts, require_scorable
from duo_scale.version import code_version

if TYPE_CHECKING:
    from duo_scale.evaluation.harness import Adapter


@dataclass(frozen=True)
class Evaluator:
    """Puts prompts to a model in the form that suits it. `score` and `answer` run the network."""

    run: Run
    forms: FormChooser
    max_too_long: float
    score: Callable[[list[Item], ItemScoring], list[list[ItemScore]]]
    answer: Callable[[Sampling], list[str]]

    def score_pairs(
        self, pairs: Sequence[tuple[str, str]], settings: ItemScoring, subject: str
    ) -> list[tuple[ItemScore, Form]]:
        """Returns each response's score and the form it was scored in. Errors call the pairs `subject`."""
        settings = self.forms.for_scoring(settings)
        framing = framing_of(self.run, settings.form)
        grouping = framing.grouped_as_trained(pairs)
        require_scorable(self.run.record)
        require_few_cuts(framing, self.max_too_long, grouping.items, subject)
        scores = grouping.by_pair(self.score(grouping.items, settings))
        forms = [form_of(grouping.items[item], framing.form) for item, _ in grouping.places]
        return list(zip(scores, forms, strict=True))

    def lm_eval_adapter(self, settings: HarnessSettings) -> "Adapter":
        """Returns the model as lm-eval takes it. Call `require_extra` first."""
        from duo_scale.evaluation.harness import Adapter

        forms = self.forms.fixed()
        settings = forms.for_harness(settings)
        return Adapter(
            lambda items: self.score(items, forms.for_scoring(settings.scoring)),
            lambda sampling: self.answer(forms.for_sampling(sampling)),
            functools.partial(require_few_cuts, framing_of(self.run, settings.form), self.max_too_long),
            settings,
        )


class ModelOnWorkers:
    """A checkpoint whose scores and answers are computed by workers, and stored in the root."""

    def __init__(
        self, pipeline: Pipeline, ref: str, resources: Resources, form: FormChoice, max_too_long: float
    ) -> None:
        entry = pipeline.registry.resolve(ref)
        self._pipeline = pipeline
        self._resources = resources
        self._record = entry.run.record
        # The precision of the latest scores or answers.
        self._precision: str | None = None
        self.ref = entry.ref
        self.is_causal = self._record.method.is_causal
        forms = FormChooser.of(self._record, pipeline.registry.root, form)
        self.evaluator = Evaluator(entry.run, forms, max_too_long, self._score, self._answer)

    def _score(self, items: list[Item], settings: ItemScoring) -> list[list[ItemScore]]:
        if self.is_causal:
            # Its scores are exact, so draws, seeds and steps must not make new results of them.
            settings = ItemScoring(greedy_steps=1 if settings.greedy_steps else None, form=settings.form)
        request = ItemsRequest(ref=self.ref, items=items, settings=settings, resources=self._resources)
        scores = []
        for task in self._pipeline.run(request).tasks:
            assert isinstance(task, ItemsTask)
            result = task.result(self._pipeline.registry)
            assert result is not None
            scores += result.scores
            self._precision = result.precision
        return scores

    def _answer(self, settings: Sampling) -> list[str]:
        settings = without_needless_steps(settings, self._record)
        result = draw_on_workers(self._pipeline, self.ref, settings, self._resources)
        self._precision = result.precision
        return result.texts

    def run_harness(self, names: Sequence[str], settings: HarnessSettings) -> list[HarnessResult]:
        """Runs lm-eval in this process, and stores each task's metrics.

        If a task's file or data has changed, its metrics replace the earlier ones.
        """
        if torchrun_rank() is not None:
            raise UserError("lm-eval starts its workers several times, so it cannot run under torchrun")
        require_extra("lm_eval")
        from duo_scale.evaluation.harness import run_tasks

        if self.is_causal:
            settings = HarnessSettings(seed=settings.seed, shots=settings.shots, limit=settings.limit)
        adapter = self.evaluator.lm_eval_adapter(settings)
        settings = adapter.settings
        tasks = [task for task in run_tasks(adapter, names, settings) if task["metrics"]]
        # Looked up only now, as the pipeline may have replaced a read-only root by a writable view of it.
        entry = self._pipeline.registry.resolve(self.ref)
        step = entry.checkpoint.step
        sha256 = entry_sha256(entry)
        results = []
        for task in tasks:
            result = HarnessResult(
                step=step,
                weights_sha256=sha256,
                code_version=code_version(),
                precision=self._precision,
                settings=settings,
                **task,
            )
            inputs = [sha256, result.task, settings.model_dump(exclude_defaults=True), self._precision]
            entry.run.add_result(f"{step:09d}-{digest(inputs)[:16]}", result, result.__eq__)
            results.append(result)
        return results
