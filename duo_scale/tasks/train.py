"""Training and distillation: the same loop, with another objective and another start."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import torch

from duo_scale.config.training import Optimization
from duo_scale.data.shards import Dataset
from duo_scale.data.stream import RowStream
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import DamagedError, DivergedError, NonFiniteError, StoreError, UserError
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.prompts import Prompted
from duo_scale.models.network import Network
from duo_scale.recipes.components import build, distiller_of
from duo_scale.registry import retention
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import Launched
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.weights import finish
from duo_scale.runtime.rates import peak_rate
from duo_scale.sizing import memory
from duo_scale.tasks.advice import advice_on_divergence, advice_on_non_finite
from duo_scale.tasks.context import Context
from duo_scale.tasks.networks import empty_network, method_in
from duo_scale.tasks.origin import Origin
from duo_scale.tasks.register import register
from duo_scale.tasks.specs import TrainTask
from duo_scale.tasks.student_validation import StudentValidation
from duo_scale.tasks.tracking import announced, callbacks_of, tensorboard_logger
from duo_scale.tasks.tuning import training_numerics, workload_of
from duo_scale.tasks.validation import Validation
from duo_scale.training.bandwidth import log_bandwidth
from duo_scale.training.batches import Share
from duo_scale.training.callbacks import Callback
from duo_scale.training.checkpoints import Checkpointer
from duo_scale.training.divergence import DivergenceWatch
from duo_scale.training.loop import Loop
from duo_scale.training.monitor import Monitor
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainingLoss, TrainState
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
        self._origin = Origin(task, self._run, context, self._method, self._numerics, self._layout)

    def run(self) -> None:
        if not self._run.record.last_step:
            self._world.on_leader_without_timeout(self._origin.keep_as_published)
            return
        checkpointer = Checkpointer(self._run, self._world, self._launch(), self._prune)
        state = self._empty_state()
        if checkpointer.restore(state, self._origin.weights):
            log.info("Resuming %s at step %d.", self._run.name, state.step)
        else:
            self._origin.begin(state)
        checkpointer.store_frozen(state)
        callbacks = callbacks_of(self._run, self._recipe.cadence)
        with announced(self._run, self._recipe, state, callbacks if self._world.is_leader else []):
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
        frozen_teacher = self._origin.frozen_teacher()
        objective = self._objective(state, frozen_teacher)
        logger = tensorboard_logger(self._task, self._run, root, state.step) if world.is_leader else None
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
            lambda: validate.bound_of(self._origin.network()),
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
        teacher = self._origin.first_teacher(frozen_teacher)
        return StudentValidation(
            self._method, self._recipe, held_out, teacher, self._world, self._layout.frees_gathered
        )

    def _throughput(self, state: TrainState) -> Throughput:
        length = self._recipe.data.length
        rows = self._settings.batch
        cost = self._distiller.cost() if self._distiller else self._method.training_cost(distilling=False)
        row_flops = state.model.flops_of(cost, length)
        peak = sum(self._world.gather(peak_rate(self._world.device, self._numerics.dtype)))
        return Throughput(rows * length, rows * row_flops, peak)

    def _launch(self) -> Launched:
        device = self._world.device
        return Launched(
            launch=self._context.launch,
            code_version=code_version(),
            workers=self._world.size,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            precision=self._numerics.precision,
        )

    def _empty_state(self) -> TrainState:
        network = empty_network(self._method, self._recipe.seed)
        network.tune(self._numerics, self._recipe.resources.activation_checkpointing)
        optimizer = build(Optimizer, self._settings.optimizer)
        schedule = build(Schedule, self._settings.schedule)
        auxiliary = self._distiller.auxiliary_networks if self._distiller else ()
        return TrainState(network, self._settings, optimizer, schedule, self._layout, self._seed, auxiliary)

    def _objective(self, state: TrainState, frozen_teacher: Network | None) -> TrainingLoss:
        if self._distiller is None:
            return Prompted(self._method)
        teacher = state.ema if frozen_teacher is None else frozen_teacher
        return DistillationLoss(self._distiller, teacher, state.auxiliary)

    def _prune(self) -> None:
        cadence = self._recipe.cadence
        try:
            for removal in retention.removable(self._context.registry, self._run, cadence.keep):
                retention.remove(self._run, removal)
        except (StoreError, DamagedError, UserError) as error:
            log.warning("Old checkpoints stay for now: %s.", error)
