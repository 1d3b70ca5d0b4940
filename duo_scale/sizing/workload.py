"""What a recipe asks of each worker: the sizes that memory and cost are worked out from."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from duo_scale.config.recipe import Recipe
from duo_scale.config.training import Optimization
from duo_scale.diffusion.schedule import GaussianWindow, temperature
from duo_scale.diffusion.truncation import top_k_needed
from duo_scale.methods.base import Method
from duo_scale.methods.distiller import Distiller
from duo_scale.models.head import VOCABULARY_MULTIPLE
from duo_scale.models.network import Cost, Network
from duo_scale.models.parameters import gathered_groups, has_tied_output, parameters_of
from duo_scale.recipes.components import build, distiller_choice, distiller_of, method_of
from duo_scale.runtime.scratch import fits_on_host
from duo_scale.sampling.autoregressive import LeftToRight
from duo_scale.sampling.base import SampleBatch, Sampler, Vocabulary
from duo_scale.training.optimizers import Optimizer, groups_of

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Layout:
    """Workers fill one node after another, one a GPU."""

    workers: int
    gpus_per_node: int

    @property
    def nodes(self) -> int:
        return math.ceil(self.workers / self.gpus_per_node)

    @property
    def mesh(self) -> tuple[int, ...]:
        """This is what `training.sharding.mesh_shape` gives, without the time to import FSDP."""
        even = self.nodes > 1 and self.gpus_per_node > 1 and self.workers % self.gpus_per_node == 0
        return (self.nodes, self.gpus_per_node) if even else (self.workers,)

    @property
    def shards(self) -> int:
        return self.mesh[-1]


@dataclass(frozen=True)
class Unit:
    """The parameters that are gathered and reduced together, on the meta device."""

    weights: Sequence[Tensor]

    @functools.cached_property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    @functools.cached_property
    def trained(self) -> "Unit":
        return Unit([weight for weight in self.weights if weight.requires_grad])

    @functools.cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        return [(len(weight), weight.shape[1:].numel()) for weight in self.weights]

    def shard(self, shards: int) -> int:
        """Returns the numbers that one worker holds. Rows are padded until they divide."""
        return sum(math.ceil(rows / shards) * columns for rows, columns in self._shapes)


@dataclass(frozen=True)
class Update:
    """What an optimiser holds, in numbers, and the FLOPs that every worker spends on a step."""

    sharded_state: int
    # The weights that it needs whole on every worker, and its state for those.
    whole_weights: int
    whole_state: int
    flops: int


def _update(optimizer: Optimizer, network: Network) -> Update:
    sharded_state = 0
    whole_weights = 0
    whole_state = 0
    for name, group in groups_of(network).items():
        size = network.get_parameter(name).numel()
        if group in optimizer.elementwise:
            sharded_state += optimizer.state_tensors(group) * size
        else:
            whole_weights += size
            whole_state += optimizer.state_tensors(group) * size
    matrices = [matrix for matrix in network.matrices() if matrix.requires_grad]
    return Update(sharded_state, whole_weights, whole_state, optimizer.flops(matrices))


@dataclass(frozen=True)
class Workload:
    """A recipe on some number of workers. Its network is on the meta device."""

    recipe: Recipe
    vocabulary: int
    layout: Layout
    # A CPU has other chunks and dropout masks. It is there to hold the estimate against measurements.
    device: str = "cuda"
    # What tensors may take of a GPU, where that is to decide the micro-batch.
    usable_bytes: int | None = None

    def on(self, workers: int) -> "Workload":
        """Returns the same work on another number of workers."""
        if workers == self.layout.workers:
            return self
        other = replace(self, layout=replace(self.layout, workers=workers))
        # Nothing that is cached depends on the layout, and some of it is slow to work out.
        vars(other).update(vars(self) | vars(other))
        return other

    def with_recipe(self, recipe: Recipe) -> "Workload":
        """Returns the work of another recipe on the same workers."""
        return self if recipe == self.recipe else replace(self, recipe=recipe)

    def for_each_distiller(self) -> list["Workload"]:
        """Returns this work once for each of the recipe's distillers, with that one as its only one."""
        return [alone.on(self.layout.workers) for alone in self._distillations]

    @functools.cached_property
    def _distillations(self) -> list["Workload"]:
        recipes = [alone for alone in self.recipe.for_each_distiller if distiller_choice(alone)]
        return [self.with_recipe(alone) for alone in recipes]

    def with_batch(self, batch: int, precision: str, micro_batch: int | None = None) -> "Workload":
        """Returns the same work with another training batch, precision and micro-batch."""
        resources = {"precision": precision, "micro_batch": micro_batch}
        changes = {
            "train": self.recipe.train.model_copy(update={"batch": batch}),
            "resources": self.recipe.resources.model_copy(update=resources),
        }
        return replace(self, recipe=self.recipe.model_copy(update=changes))

    def settings(self, distilling: bool) -> Optimization:
        return self.recipe.distill if distilling and self.recipe.distill else self.recipe.train

    def batch(self, distilling: bool) -> int:
        return self.settings(distilling).batch

    def has_frozen_teacher(self, distilling: bool) -> bool:
        return distilling and self.recipe.distill is not None and self.recipe.distill.teacher_mode == "frozen"

    def held_teachers(self, distilling: bool) -> int:
        """Counts a frozen teacher, and the first teacher, which scores the student's samples.

        The two may be one network in a first round, but the estimate is to hold for every round.
        """
        if not distilling:
            return 0
        return 2 if self.has_frozen_teacher(distilling) else 1

    def for_stage(self, distilling: bool) -> "Workload":
        """Returns the work on the workers that a stage asks for, which are at most as many as its rows."""
        return self.on(min(self.layout.workers, self.batch(distilling)))

    @property
    def length(self) -> int:
        return self.recipe.data.length

    @property
    def tokens_read(self) -> int:
        return self.network.tokens_read(self.length)

    @property
    def precision(self) -> str:
        if self.recipe.resources.precision != "auto":
            return self.recipe.resources.precision
        return "bfloat16" if self.device == "cuda" else "float32"

    @property
    def rows_at_once(self) -> int:
        return self.recipe.resources.rows_at_once(self.length)

    @property
    def padded_vocabulary(self) -> int:
        return self.vocabulary + -self.vocabulary % VOCABULARY_MULTIPLE

    @functools.cached_property
    def method(self) -> Method:
        # The tokenizer may not be at hand. Where it has no id to spare for a mask, this is one row short.
        return method_of(self.recipe, Vocabulary(self.vocabulary))

    @functools.cached_property
    def network(self) -> Network:
        with torch.device("meta"):
            return self.method.network()

    @functools.cached_property
    def distiller(self) -> Distiller:
        return distiller_of(self.recipe, self.method)

    def step_cost(self, distilling: bool) -> Cost:
        """Returns the work of one update on one row."""
        return self.distiller.cost() if distilling else self.method.training_cost(distilling=False)

    def trained_networks(self, distilling: bool) -> int:
        return 1 + len(self.distiller.auxiliary_networks) if distilling else 1

    def flops_of(self, cost: Cost) -> float:
        return self.network.flops_of(cost, self.length, self.padded_vocabulary)

    def sampling_cost(self, sampler: Sampler, batch: SampleBatch) -> Cost:
        cost = sampler.cost(batch)
        network = self.network
        if not isinstance(sampler, LeftToRight) or network.new_caches(batch.length):
            return cost
        # With no cache, each call reads all the text so far.
        read = sum(map(network.flops, range(batch.length - sampler.calls(batch), batch.length)))
        return cost._replace(body=read / max(1, network.flops(batch.length)))

    @functools.cached_property
    def units(self) -> list[Unit]:
        """The network's parts: first what lies outside its units, then those, and last the output layer.

        A tied output layer counts with the embeddings, and the last unit is then empty.
        """
        groups = [parameters_of(group) for group in gathered_groups(self.network)]
        if self.has_tied_output:
            groups.append([])
        inside = {weight for group in groups for weight in group}
        outside = [weight for weight in self.network.parameters() if weight not in inside]
        return [Unit(weights) for weights in (outside, *groups)]

    @functools.cached_property
    def has_tied_output(self) -> bool:
        return has_tied_output(self.network)

    def update(self, distilling: bool) -> Update:
        return self._updates[distilling]

    @functools.cached_property
    def _updates(self) -> list[Update]:
        optimizers = [build(Optimizer, self.settings(distilling).optimizer) for distilling in (False, True)]
        return [_update(optimizer, self.network) for optimizer in optimizers]

    def checkpoint_bytes(self, distilling: bool) -> int:
        """Counts any EMA, and each trained network's weights and optimiser state. Nothing frozen is in it."""
        update = self.update(distilling)
        one_network = self.trained_parameters + update.sharded_state + update.whole_state
        average = self.trained_parameters if self.settings(distilling).ema else 0
        return FLOAT_BYTES * (average + self.trained_networks(distilling) * one_network)

    @property
    def final_weight_bytes(self) -> int:
        """A finished run holds its frozen weights, and the others as one file if they are not too many."""
        trained = FLOAT_BYTES * self.trained_parameters
        frozen = FLOAT_BYTES * self.parameters - trained
        return frozen + trained if fits_on_host(trained) else frozen

    @property
    def parameters(self) -> int:
        return sum(unit.parameters for unit in self.units)

    @property
    def trained_parameters(self) -> int:
        return sum(unit.trained.parameters for unit in self.units)

    @functools.cached_property
    def _least_sigma(self) -> float:
        curriculum = self.recipe.curriculum
        assert curriculum is not None
        return GaussianWindow(curriculum.window, self.vocabulary).least_sigma

    def _top_k(self, step: int) -> int | None:
        """Returns how many ids the curriculum keeps for a token at `step`, or None for the dense softmax."""
        curriculum = self.recipe.curriculum
        tau = temperature(curriculum, step) if curriculum else 0
        return top_k_needed(tau, self._least_sigma, self.vocabulary) if tau else 1

    @functools.cached_property
    def _curriculum_steps(self) -> range:
        curriculum = self.recipe.curriculum
        return range(min(curriculum.steps, self.recipe.train.steps) if curriculum else 0)

    @functools.cached_property
    def dense_steps(self) -> range:
        """The steps whose τ is too warm to truncate. τ moves one way, so they are the first or the last."""
        steps = self._curriculum_steps
        if not steps:
            return steps
        starts_dense = self._top_k(0) is None
        turn = bisect.bisect(steps, False, key=lambda step: (self._top_k(step) is None) != starts_dense)
        return steps[:turn] if starts_dense else steps[turn:]

    @functools.cached_property
    def largest_top_k(self) -> int:
        """τ moves one way, so the most ids are kept at one end of the steps that are not dense."""
        steps = self._curriculum_steps
        dense = self.dense_steps
        ends = 0, len(steps) - 1, dense.start - 1, dense.stop
        return max((self._top_k(step) or 0 for step in ends if step in steps), default=1)
