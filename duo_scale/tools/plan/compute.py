"""The matrix products that tasks need, and the GPU time that they take. Rows of padding count too."""

import math
from dataclasses import dataclass

import torch

from duo_scale.config.recipe import Sampling, Scoring
from duo_scale.evaluation.bound import without_repeats
from duo_scale.recipes.components import sampler_of
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.memory import training_share
from duo_scale.sizing.workload import Workload
from duo_scale.tasks.drawing import sample_batch
from duo_scale.training.batches import Share


@dataclass(frozen=True)
class Flops:
    """A count of floating-point operations, divided by the precision that they run in."""

    network: float = 0  # in the run's precision
    float32: float = 0  # the dense curriculum's embedding and the judge, which stay in float32

    @property
    def total(self) -> float:
        return self.network + self.float32

    def seconds_at_peak(self, gpu: Gpu, precision: str) -> float:
        return self.network / gpu.peak(precision) + self.float32 / gpu.peak("float32")


def rows_a_step(work: Workload, distilling: bool) -> int:
    """Returns the rows that all the workers compute in a step: the batch and its padding."""
    share = training_share(work, distilling)
    return work.layout.workers * share.micro_batches * share.micro_rows


def _rows_scored(work: Workload, count: int) -> int:
    """Returns `count` with its padding, as scoring gives every worker the same number of whole batches."""
    rows_at_once = min(work.rows_at_once, count) * work.layout.workers
    return math.ceil(count / rows_at_once) * rows_at_once


def training(work: Workload, steps: range, distilling: bool) -> Flops:
    rows = rows_a_step(work, distilling)
    networks = work.trained_networks(distilling)
    one_row = work.flops_of(work.step_cost(distilling))
    if work.recipe.resources.activation_checkpointing:
        one_row += networks * work.network.flops(work.tokens_read)
    optimizers = work.layout.workers * networks * work.update(distilling).flops

    dense = range(0) if distilling else work.dense_steps
    dense_steps = len(range(max(steps.start, dense.start), min(steps.stop, dense.stop)))
    dense_embedding = 4 * work.length * work.network.width * work.vocabulary
    return Flops(len(steps) * (rows * one_row + optimizers), dense_steps * rows * dense_embedding)


def scoring(work: Workload, rows: int, settings: Scoring) -> Flops:
    rows = _rows_scored(work, max(2, rows * without_repeats(settings, work.method).draws))
    return Flops(rows * work.flops_of(work.method.scoring_cost(settings.protocol)))


def sampling(work: Workload, settings: Sampling) -> Flops:
    batch = sample_batch(work.method, settings, torch.arange(1), work.length)
    share = Share.of(settings.count, 0, work.layout.workers, work.rows_at_once)
    rows = work.layout.workers * share.micro_batches * share.micro_rows
    cost = work.sampling_cost(sampler_of(work.method, settings.sampler, settings.guidance), batch)
    return Flops(rows * work.flops_of(cost))


def judging(work: Workload, rows: int, parameters: int) -> Flops:
    """Counts a judge's forward pass on each row."""
    return Flops(float32=2 * parameters * rows * work.length)


def judge_gradients(work: Workload, rows: int, parameters: int) -> Flops:
    """Counts a judge's forward and backward pass on each row."""
    return Flops(float32=3 * judging(work, rows, parameters).float32)
