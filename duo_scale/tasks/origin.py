"""What a run starts from: its first weights, its parent's state, and its teachers."""

from dataclasses import dataclass

import torch

from duo_scale.errors import DamagedError, UserError
from duo_scale.methods.base import Method
from duo_scale.models.network import Network
from duo_scale.models.parameters import WeightStream
from duo_scale.registry.catalog import Entry
from duo_scale.registry.links import parent_of
from duo_scale.registry.records import Parent, WeightSet
from duo_scale.registry.run import Run
from duo_scale.registry.weights import finish_untrained, in_order, stream_weights
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.scratch import room_for
from duo_scale.tasks.context import Context
from duo_scale.tasks.networks import (
    empty_network,
    inference_network,
    load_network,
    method_in,
    parameter_shapes,
    random_weights,
)
from duo_scale.tasks.pretrained import pretrained_in, starting_weights
from duo_scale.tasks.specs import TrainTask
from duo_scale.tasks.student_validation import first_teacher
from duo_scale.training import checkpoints
from duo_scale.training.layout import WeightLayout
from duo_scale.training.state import TrainState


@dataclass(frozen=True)
class Origin:
    """Makes or loads the weights that one run starts from or is taught by, laid out as its own are."""

    task: TrainTask
    run: Run
    context: Context
    method: Method
    numerics: Numerics
    layout: WeightLayout

    def begin(self, state: TrainState) -> None:
        """Fills the state of a run that has no checkpoint yet."""
        if not self.run.record.first_step:
            state.start_from(self.weights())
            return
        try:
            checkpoints.load(state, self._parent_entry(), self.context.world)
        except DamagedError as error:
            raise DamagedError(
                f"{error}. Restore it, or delete this run, which has no checkpoint yet, with "
                f"`duo-scale registry delete {self.run.name}`"
            ) from None

    def keep_as_published(self) -> None:
        """Finishes a run that takes no step."""
        shapes = parameter_shapes(self.method)
        with room_for(sum(shape.numel() for shape in shapes.values()) * torch.float32.itemsize):
            weights = {name: weight.clone() for name, weight in self.weights() if name in shapes}
        finish_untrained(self.run, {"ema": weights})

    def weights(self) -> WeightStream:
        """Yields whole weights, so the start does not depend on the number of workers."""
        recipe = self.task.recipe
        if self.task.parent:
            yield from stream_weights(self._parent_entry())
        elif pretrained_in(recipe):
            yield from starting_weights(self.method, recipe.seed, self.context.registry.root)
        else:
            yield from in_order(random_weights(self.method, recipe.seed))

    def network(self) -> Network:
        """Returns the network as the run began, ready to be scored."""
        self.context.watchdog.expect(f"a validation of the start of {self.run.name}")
        recipe = self.task.recipe
        network = empty_network(self.method, recipe.seed)
        if self.layout.frees_gathered:
            return self._sharded_for_inference(network, self.weights())
        device = self.context.world.device
        numerics = Numerics.choose(device, recipe.resources.precision, "none")
        network, _ = inference_network(network, self.weights(), device, numerics)
        return network

    def frozen_teacher(self) -> Network | None:
        """Returns None if the run is no student, or is taught by its own EMA."""
        distillation = self.task.distillation
        if distillation is None or distillation.teacher_mode != "frozen":
            return None
        return self._load_teacher(self._parent_entry(), self._pinned.weights, self._pinned.weights_sha256)

    def first_teacher(self, frozen_teacher: Network | None) -> Network:
        """Returns the teacher of the first round, which may be the frozen one that is loaded already."""
        parent = self._parent_entry()
        first = first_teacher(self.context.registry, parent)
        if frozen_teacher is not None and first.ref == parent.ref and self._pinned.weights == "ema":
            return frozen_teacher
        return self._load_teacher(first, "ema")

    @property
    def _pinned(self) -> Parent:
        assert self.run.record.parent is not None
        return self.run.record.parent

    def _parent_entry(self) -> Entry:
        parent = parent_of(self.context.registry, self.run)
        assert parent is not None
        return parent

    def _load_teacher(self, entry: Entry, which: WeightSet, pinned_sha256: str | None = None) -> Network:
        if self.layout.frees_gathered:
            record = entry.run.record
            network = empty_network(method_in(record), record.recipe.seed)
            return self._sharded_for_inference(network, stream_weights(entry, which))
        teacher, sha256 = load_network(entry, self.context.world.device, self.numerics, which)
        if pinned_sha256 is not None and sha256 != pinned_sha256:
            raise UserError(f"{entry.ref} no longer has the weights that {self.run.name} is pinned to")
        return teacher

    def _sharded_for_inference(self, network: Network, weights: WeightStream) -> Network:
        network.tune(self.numerics)
        placed = self.layout.place_for_inference(network)
        self.layout.fill(placed, weights, placed.weights)
        return network
