"""Training and distillation: the same loop, with another objective and another start."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from duo_scale.config.training import Optimization
from duo_scale.data.shards import Dataset
from duo_scale.data.stream import RowStream
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import (
    DamagedError,
    DivergedError,
    NonFiniteError,
    StoppedError,
    StoreError,
    SupersededError,
    UserError,
)
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.prompts import Prompted
from duo_scale.models.network import Network
from duo_scale.models.parameters import WeightStream
from duo_scale.recipes.components import build, distiller_of
from duo_scale.registry import retention
from duo_scale.registry.catalog import Entry
from duo_scale.registry.links import parent_of
from duo_scale.registry.records import Launched, WeightSet
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.weights import finish, finish_untrained, in_order, stream_weights
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.rates import peak_rate
from duo_scale.sizing import memory
from duo_scale.tasks.advice import advice_on_divergence, advice_on_non_finite
from duo_scale.tasks.context import Context
from duo_scale.tasks.networks import (
    empty_network,
    inference_network,
    load_network,
    method_in,
    parameter_shapes,
    random_weights,
    seeded_for_weights,
)
from duo_scale.tasks.pretrained import pretrained_in, starting_weights
from duo_scale.tasks.register import register
from duo_scale.tasks.specs import TrainTask
from duo_scale.tasks.student_validation import StudentValidation, first_teacher
from duo_scale.tasks.tuning import training_numerics, workload_of
from duo_scale.tasks.validation import Validation
from duo_scale.training import checkpoints
from duo_scale.training.bandwidth import log_bandwidth
from duo_scale.training.batches import Share
from duo_scale.training.callbacks import Callback, GradientVariance, Outcome, notify
from duo_scale.training.checkpoints import Checkpointer
from duo_scale.training.divergence import DivergenceWatch
from duo_scale.training.loop import Loop
from duo_scale.training.monitor import Monitor
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainingLoss, TrainState
from duo_scale.training.tensorboard_logger import TensorBoardLogger
from duo_scale.training.throughput import Throughput
from duo_scale.training.trace import traced
from duo_scale.version import code_version

log = logging.getLogger(__name__)


class Training:
    """Starts or resumes one run on this worker, and takes it as far as its task asks."""

    def __init__(self, task: TrainTask, context: Context) -> None:
        self._task = task
        self._context = context
        self._recipe = task.recipe
        self._world = context.world
        self._distillation = task.distillation
        self._settings: Optimization = self._distillation or task.recipe.train
        # Distillation counts its steps from 0 again, and must not replay the batches of pre-training.
        self._seed = derive_seed(task.recipe.seed, "distill" if task.round else "train")
        self._world.on_leader_without_timeout(lambda: register(task, context.registry).name)
        self._run = context.registry.get(task.run)
        self._method = method_in(self._run.record)
        self._distiller = distiller_of(task.recipe, self._method, task.round) if task.round else None
        self._numerics = training_numerics(task, self._run, context)
        work = workload_of(task, self._run, self._world, self._numerics)
        distilling = bool(task.round)
        micro_rows = memory.training_share(work, distilling).micro_rows
        self._share = Share.of(task.batch, self._world.rank, self._world.size, micro_rows)
        self._layout = choose_layout(
            self._world, self._numerics.dtype, memory.frees_gathered(work, distilling)
        )

    def run(self) -> None:
        if not self._run.record.last_step:
            self._world.on_leader_without_timeout(self._keep_as_published)
            return
        checkpointer = Checkpointer(self._run, self._world, self._launch(), self._prune)
        state = self._empty_state()
        if checkpointer.restore(state, self._starting_weights):
            log.info("Resuming %s at step %d.", self._run.name, state.step)
        elif self._run.record.first_step:
            self._take_over_from_parent(state)
        else:
            state.start_from(self._starting_weights())
        checkpointer.store_frozen(state)
        callbacks = self._callbacks()
        with self._announced(state, callbacks):
            self._train(state, checkpointer, callbacks)

    def _train(self, state: TrainState, checkpointer: Checkpointer, callbacks: list[Callback]) -> None:
        last_step = self._run.record.last_step
        try:
            with self._loop_and_batches(state, checkpointer, callbacks) as (loop, batches):
                loop.run(batches, min(last_step, self._task.until or last_step))
        except NonFiniteError as error:
            advice = self._world.on_leader(lambda: advice_on_non_finite(self._run, self._context.registry))
            raise NonFiniteError(f"{error}. {advice}") from None
        except DivergedError as error:
            advice = self._world.on_leader(lambda: advice_on_divergence(self._run, self._context.registry))
            raise DivergedError(f"{error}. {advice}") from None
        if state.step == last_step:
            self._world.on_leader_without_timeout(lambda: finish(Entry(self._run, self._run.checkpoints[-1])))

    @contextlib.contextmanager
    def _announced(self, state: TrainState, callbacks: list[Callback]) -> Iterator[None]:
        """Tells the first worker's callbacks that the run starts, and then how it ends."""
        listeners = callbacks if self._world.is_leader else []
        name = self._run.name
        recipe = self._recipe.model_dump(mode="json")
        notify(listeners, state.step, lambda callback: callback.on_start(name, state.step, recipe))
        outcome: Outcome = "failed"
        try:
            yield
            outcome = "finished" if state.step == self._run.record.last_step else "paused"
        except (StoppedError, SupersededError, KeyboardInterrupt):
            outcome = "stopped"
            raise
        finally:
            notify(listeners, state.step, lambda callback: callback.on_end(name, state.step, outcome))

    def _keep_as_published(self) -> None:
        weights = self._new_weights()
        names = parameter_shapes(self._method)
        finish_untrained(self._run, {"ema": {name: weights[name] for name in names}})

    @contextlib.contextmanager
    def _loop_and_batches(
        self, state: TrainState, checkpointer: Checkpointer, callbacks: list[Callback]
    ) -> Iterator[tuple[Loop, Iterator[list[Batch]]]]:
        world = self._world
        root = self._context.registry.root
        data = Dataset.open(root, self._task.data.train)
        validation = Dataset.open(root, self._task.data.validation)
        share = dataclasses.replace(
            self._share, shuffles_times=len(data.parts) > 1, has_prompts=data.has_pairs
        )
        frozen_teacher = self._frozen_teacher()
        objective = self._objective(state, frozen_teacher)
        logger = self._logger(state.step) if world.is_leader else None
        throughput = self._throughput(state)
        log_bandwidth(world, state.gradient_bytes, throughput.least_step_seconds)
        of_student = self._student_validation(validation, frozen_teacher) if self._task.round else None
        validate = Validation(
            self._run, self._recipe, state, objective, data, validation, share, world, callbacks, of_student
        )
        divergence = DivergenceWatch(
            self._run.record,
            self._recipe.cadence,
            world.on_leader(lambda: [row for row in self._run.history if VALIDATION_METRIC in row]),
            lambda: validate.bound_of(self._starting_network()),
        )
        loop = Loop(
            state=state,
            objective=objective,
            settings=self._settings,
            cadence=self._recipe.cadence,
            world=world,
            monitor=Monitor(
                self._run,
                world,
                throughput,
                self._context.report,
                logger,
                self._context.watchdog,
                callbacks,
                list(state.auxiliary),
            ),
            checkpointer=checkpointer,
            validate=validate,
            divergence=divergence,
            should_stop=self._context.should_stop,
        )
        with RowStream(data, self._settings.batch, self._seed, share.slots, state.step) as stream:
            batches = (
                share.split(rows, self._seed, step, world.device)
                for step, rows in enumerate(throughput.timed(stream), state.step)
            )
            traced_steps = self._recipe.cadence.trace_steps
            if traced_steps and world.is_leader:
                batches = traced(batches, state.step, traced_steps, self._run.store)
            with contextlib.closing(batches):
                yield loop, batches

    def _student_validation(self, held_out: Dataset, frozen_teacher: Network | None) -> StudentValidation:
        """Reads the first teacher now and keeps it, so that no validation depends on its run."""
        parent = self._parent_entry()
        first = first_teacher(self._context.registry, parent)
        pinned = self._run.record.parent
        assert pinned is not None
        if frozen_teacher is not None and first.ref == parent.ref and pinned.weights == "ema":
            teacher = frozen_teacher
        else:
            teacher = self._load_teacher(first, "ema")
        return StudentValidation(
            self._method, self._recipe, held_out, teacher, self._world, self._layout.frees_gathered
        )

    def _logger(self, step: int) -> TensorBoardLogger:
        logger = TensorBoardLogger(self._context.registry.root, self._run.name, step, self._hparams())
        # A trial that took its first steps over from another shows their curves too.
        if 0 < step == self._run.shared_steps:
            for row in self._run.history:
                logger.add(row)
            logger.publish()
        return logger

    def _throughput(self, state: TrainState) -> Throughput:
        length = self._recipe.data.length
        rows = self._settings.batch
        cost = self._distiller.cost() if self._distiller else self._method.training_cost(distilling=False)
        row_flops = state.model.flops_of(cost, length)
        peak = sum(self._world.gather(peak_rate(self._world.device, self._numerics.dtype)))
        return Throughput(rows * length, rows * row_flops, peak)

    def _callbacks(self) -> list[Callback]:
        cadence = self._recipe.cadence
        variance = [GradientVariance(batches=cadence.variance_batches)] if cadence.variance_batches else []
        return [*variance, *(build(Callback, choice) for choice in cadence.callbacks)]

    def _launch(self) -> Launched:
        device = self._world.device
        return Launched(
            launch=self._context.launch,
            code_version=code_version(),
            workers=self._world.size,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            precision=self._numerics.precision,
        )

    def _new_weights(self) -> dict[str, Tensor]:
        """Returns the weights of a run that has no parent: published ones, or random ones."""
        published = pretrained_in(self._recipe)
        if published is None:
            return random_weights(self._method, self._recipe.seed)
        with seeded_for_weights(self._recipe.seed):
            return starting_weights(published, self._context.registry.root)

    def _starting_weights(self) -> WeightStream:
        """Yields whole weights, so the start does not depend on the number of workers."""
        if self._task.parent:
            yield from stream_weights(self._parent_entry())
        else:
            yield from in_order(self._new_weights())

    def _starting_network(self) -> Network:
        """Returns the network as the run began, ready to be scored."""
        self._context.watchdog.expect(f"a validation of the start of {self._run.name}")
        network = empty_network(self._method, self._recipe.seed)
        weights = self._starting_weights()
        if self._layout.frees_gathered:
            return self._sharded_for_inference(network, weights)
        device = self._world.device
        numerics = Numerics.choose(device, self._recipe.resources.precision, "none")
        network, _ = inference_network(network, weights, device, numerics)
        return network

    def _sharded_for_inference(self, network: Network, weights: WeightStream) -> Network:
        network.tune(self._numerics)
        placed = self._layout.place_for_inference(network)
        self._layout.fill(placed, weights, placed.weights)
        return network

    def _empty_state(self) -> TrainState:
        network = empty_network(self._method, self._recipe.seed)
        network.tune(self._numerics, self._recipe.resources.activation_checkpointing)
        optimizer = build(Optimizer, self._settings.optimizer)
        schedule = build(Schedule, self._settings.schedule)
        auxiliary = self._distiller.auxiliary_networks if self._distiller else ()
        return TrainState(network, self._settings, optimizer, schedule, self._layout, self._seed, auxiliary)

    def _take_over_from_parent(self, state: TrainState) -> None:
        try:
            checkpoints.load(state, self._parent_entry(), self._world)
        except DamagedError as error:
            raise DamagedError(
                f"{error}. Restore it, or delete {self._run.store.url}, which has no checkpoint yet"
            ) from None

    def _parent_entry(self) -> Entry:
        parent = parent_of(self._context.registry, self._run)
        assert parent is not None
        return parent

    def _objective(self, state: TrainState, frozen_teacher: Network | None) -> TrainingLoss:
        if self._distiller is None:
            return Prompted(self._method)
        teacher = state.ema if frozen_teacher is None else frozen_teacher
        return DistillationLoss(self._distiller, teacher, state.auxiliary)

    def _frozen_teacher(self) -> Network | None:
        """Returns None if the run is no student, or is taught by its own EMA."""
        if self._distillation is None or self._distillation.teacher_mode != "frozen":
            return None
        pinned = self._run.record.parent
        assert pinned is not None
        return self._load_teacher(self._parent_entry(), pinned.weights, pinned.weights_sha256)

    def _load_teacher(self, entry: Entry, which: WeightSet, pinned_sha256: str | None = None) -> Network:
        if self._layout.frees_gathered:
            record = entry.run.record
            network = empty_network(method_in(record), record.recipe.seed)
            return self._sharded_for_inference(network, stream_weights(entry, which))
        teacher, sha256 = load_network(entry, self._world.device, self._numerics, which)
        if pinned_sha256 is not None and sha256 != pinned_sha256:
            raise UserError(f"{entry.ref} no longer has the weights that {self._run.name} is pinned to")
        return teacher

    def _hparams(self) -> dict[str, str | float]:
        """Returns the columns of TensorBoard's HParams table."""
        curriculum = None if self._task.round else self._recipe.curriculum
        own: dict[str, str | float] = {
            "method": self._recipe.objective.kind,
            "seed": self._recipe.seed,
            "lr": self._settings.lr,
            "tau": curriculum.tau if curriculum else 0,
            "curriculum_steps": curriculum.steps if curriculum else 0,
        }
        return own | self._task.labels

    def _prune(self) -> None:
        cadence = self._recipe.cadence
        try:
            for removal in retention.removable(self._context.registry, self._run, cadence.keep):
                retention.remove(self._run, removal)
        except (StoreError, DamagedError, UserError) as error:
            log.warning("Old checkpoints stay for now: %s.", error)
