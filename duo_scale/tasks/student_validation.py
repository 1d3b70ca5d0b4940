"""The part of a student's validation that draws samples, and has its first teacher score them."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import torch

from duo_scale.config.recipe import Recipe, Sampling, Scoring
from duo_scale.data.pairs import is_counted
from duo_scale.data.shards import Dataset
from duo_scale.evaluation.bound import RowsInMemory, estimate_bound
from duo_scale.evaluation.counts import entropies
from duo_scale.methods.base import Method
from duo_scale.models.network import Network
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.links import BrokenLinkError, parent_of
from duo_scale.registry.student_samples import SampleFigures
from duo_scale.runtime.world import World
from duo_scale.tasks.drawing import sample_batch
from duo_scale.training.batches import Share
from duo_scale.training.sharding import release_gathered

log = logging.getLogger(__name__)

_SAMPLING_STEPS = 4
_DRAWS = 4
# A sample costs nine network calls and a validated row one, so there are fewer samples than rows.
_ROWS_A_SAMPLE = 16
_LEAST_SAMPLES = 32


def first_teacher(registry: Registry, teacher: Entry) -> Entry:
    """Follows a student's teacher back to the model that is no student, or as far as the root still can."""
    try:
        while teacher.run.record.round and (parent := parent_of(registry, teacher.run)):
            teacher = parent
    except BrokenLinkError as error:
        log.warning("%s, so %s scores the student's samples in its place.", error, teacher.ref)
    return teacher


def _held_out_rows(data: Dataset, validation_rows: int) -> np.ndarray:
    """Returns a held-out row for each sample, with a mixture's sources in their shares."""
    rows = min(validation_rows, max(part.rows for part in data.parts))
    count = min(rows, max(_LEAST_SAMPLES, rows // _ROWS_A_SAMPLE))
    parts = [
        part.sample(math.ceil(count * share)) for part, share in zip(data.parts, data.shares, strict=True)
    ]
    return np.concatenate([part.read(0, part.rows) for part in parts]).astype(np.int64)


def _pooled_entropy(marked: np.ndarray) -> float:
    return float(entropies([marked[is_counted(marked)]])[0])


def _as_answers(drawn: np.ndarray, held_out: np.ndarray, eos: int) -> np.ndarray:
    """Lays out the samples of prompts as pairs are: the prompt is marked, and the first EOS ends the rest."""
    is_prompt = held_out < 0
    has_ended = ((drawn == eos) & ~is_prompt).cumsum(1) > 0
    has_ended[:, -1] = True
    answers = np.where(is_prompt[:, :1] & has_ended, eos, drawn)
    return np.where(is_prompt, held_out, answers)


@dataclass(frozen=True)
class _Scored:
    nll: float
    stderr: float
    entropy: float


class StudentValidation:
    """Calling it returns the figures of a student's samples. Every worker must call it.

    The prompts and all the noise are fixed, so the figures compare across checkpoints and across rounds.
    """

    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        held_out: Dataset,
        teacher: Network,
        world: World,
        frees_gathered: bool,
    ) -> None:
        self._method = method
        self._held_out = _held_out_rows(held_out, recipe.cadence.validation_rows)
        self._rows_at_once = recipe.resources.rows_at_once(recipe.data.length)
        self._teacher = teacher
        self._world = world
        # Where every call of a network needs all workers, each draws all the samples, as a sampler may take
        # more calls for some than for others.
        self._drawing_world = World(world.device.type, alone=True) if frees_gathered else world
        self._of_teacher: _Scored | None = None

    def __call__(self, student: Network) -> SampleFigures:
        if self._of_teacher is None:
            self._of_teacher = self._score(self._draw(self._teacher))
        of_student = self._score(self._draw(student))
        release_gathered(self._teacher)
        return SampleFigures(
            sample_nll=of_student.nll,
            sample_stderr=of_student.stderr,
            sample_entropy=of_student.entropy,
            teacher_sample_nll=self._of_teacher.nll,
            teacher_sample_entropy=self._of_teacher.entropy,
            held_out_entropy=_pooled_entropy(self._held_out),
        )

    @torch.no_grad()
    def _draw(self, network: Network) -> np.ndarray:
        """Returns a sample for each held-out row, which it is given the prompt of, if that has one."""
        world = self._drawing_world
        count, length = self._held_out.shape
        settings = Sampling(steps=_SAMPLING_STEPS, count=1)
        share = Share.of(count, world.rank, world.size, self._rows_at_once)
        # All workers draw as many batches, of one shape. What lies beyond a worker's share is thrown away.
        numbers = (share.slots.start + torch.arange(share.micro_batches * share.micro_rows)) % count
        drawn = []
        for indices in numbers.split(share.micro_rows):
            prompts = [(~row[row < 0]).tolist() for row in self._held_out[indices.numpy()]]
            batch = sample_batch(self._method, settings, indices.to(world.device), length, prompts)
            *_, tokens = self._method.row_sampler().sample(network, batch)
            drawn.append(batch.impose(tokens).cpu().numpy())
        own = np.concatenate(drawn)[: len(share.slots)]
        return _as_answers(np.concatenate(world.gather(own)), self._held_out, self._method.vocabulary.eos)

    def _score(self, samples: np.ndarray) -> _Scored:
        """Scores the samples for each counted token, so that an answer gains nothing by ending early."""
        bound = self._method.bound("paper")
        rows = RowsInMemory(samples)
        settings = Scoring(draws=_DRAWS)
        score = estimate_bound(self._teacher, bound, rows, settings, self._rows_at_once, self._world)
        return _Scored(score.nll, score.stderr, _pooled_entropy(samples))
