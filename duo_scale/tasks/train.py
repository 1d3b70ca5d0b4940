"""Training and distillation: the same loop, with another objective and another start."""

import contextlib
import copy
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
from duo_scale.models.dit import Denoiser
from duo_scale.models.network import Network
from duo_scale.recipes.components import build, distiller_of
from duo_scale.registry import retention
from duo_scale.registry.blow_ups import blow_up, blow_up_in
from duo_scale.registry.catalog import Entry
from duo_scale.registry.links import parent_of
from duo_scale.registry.records import Launched
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.weights import finish, finish_untrained, read_weights
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.rates import peak_rate
from duo_scale.tasks.context import Context
from duo_scale.tasks.networks import load_network, method_in
from duo_scale.tasks.pretrained import pretrained_in, starting_weights
from duo_scale.tasks.register import lower_rate_advice, register
from duo_scale.tasks.specs import TrainTask
from duo_scale.tasks.tuning import training_numerics, worker_share
from duo_scale.tasks.validation import Validation
from duo_scale.training import checkpoints
from duo_scale.training.bandwidth import log_bandwidth
from duo_scale.training.callbacks import Callback, GradientVariance
from duo_scale.training.checkpoints import Checkpointer
from duo_scale.training.divergence import DivergenceWatch
from duo_scale.training.loop import Loop
from duo_scale.training.monitor import Monitor
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.state import TrainingLoss, TrainState
from duo_scale.training.tensorboard_logger import TensorBoardLogger
from duo_scale.training.throughput import Throughput
from duo_scale.training.trace import traced
from duo_scale.version import code_version

log = logging.getLogger(__name__)


class Training:
    def __init__(self, task: TrainTask, context: Context) -> None:
        self._task, self._context, self._recipe, self._world = task, context, task.recipe, context.world
        self._distillation = task.distillation
        self._settings: Optimization = self._distillation or task.recipe.train
        # Distillation counts its steps from 0 again, and must not replay the batches of pre-training.
        self._seed = derive_seed(task.recipe.seed, "distill" if task.round else "train")
        self._world.on_leader(lambda: register(task, context.registry).name)
        self._run = context.registry.get(task.run)
        self._method = method_in(self._run.record)
        self._distiller = distiller_of(task.recipe, self._method, task.round) if task.round else None
        self._numerics = training_numerics(task, self._run, context)
        self._share = worker_share(task, self._run, self._world, self._numerics)

    def run(self) -> None:
        if not self._run.record.last_step:
            self._world.on_leader(self._keep_as_published)
            return
        checkpointer = Checkpointer(self._run, self._world, self._launch(), self._prune)
        state = self._initial_state()
        if checkpointer.restore(state):
            log.info("Resuming %s at step %d.", self._run.name, state.step)
        elif self._run.record.first_step:
            self._take_over_from_parent(state)
        last_step = self._run.record.last_step
        try:
            with self._loop_and_batches(state, checkpointer) as (loop, batches):
                loop.run(batches, min(last_step, self._task.until or last_step))
        except NonFiniteError as error:
            raise NonFiniteError(f"{error}. {self._world.on_leader(self._last_good_checkpoint)}") from None
        except DivergedError as error:
            raise DivergedError(f"{error}. {self._world.on_leader(self._way_on_from_blow_up)}") from None
        if state.step == last_step:
            self._world.on_leader(lambda: finish(Entry(self._run, self._run.checkpoints[-1])))

    def _keep_as_published(self) -> None:
        weights = {name: each.clone() for name, each in self._initial_network().state_dict().items()}
        finish_untrained(self._run, {"ema": weights})

    @contextlib.contextmanager
    def _loop_and_batches(
        self, state: TrainState, checkpointer: Checkpointer
    ) -> Iterator[tuple[Loop, Iterator[list[Batch]]]]:
        world, root, batch = self._world, self._context.registry.root, self._settings.batch
        data, validation = (
            Dataset.open(root, ref) for ref in (self._task.data.train, self._task.data.validation)
        )
        share = dataclasses.replace(
            self._share, shuffles_times=len(data.parts) > 1, has_prompts=data.has_pairs
        )
        objective = self._objective(state)
        logger = (
            TensorBoardLogger(root, self._run.name, state.step, self._hparams()) if world.is_leader else None
        )
        if logger and 0 < state.step == self._run.shared_steps:
            for row in self._run.history:
                logger.add(row)
            logger.publish()
        throughput, callbacks = self._throughput(state), self._callbacks()
        log_bandwidth(world, state.gradient_bytes, throughput.least_step_seconds)
        validate = Validation(
            self._run, self._recipe, state, objective, data, validation, share, world, callbacks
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
        with RowStream(data, batch, self._seed, share.lanes, state.step) as stream:
            batches = (
                share.split(rows, self._seed, step, world.device)
                for step, rows in enumerate(throughput.timed(stream), state.step)
            )
            if (traced_steps := self._recipe.cadence.trace_steps) and world.is_leader:
                batches = traced(batches, state.step, traced_steps, self._run.store)
            with contextlib.closing(batches):
                yield loop, batches

    def _throughput(self, state: TrainState) -> Throughput:
        length, rows = self._recipe.data.length, self._settings.batch
        cost = self._distiller.cost() if self._distiller else self._method.training_cost(distilling=False)
        row = state.model.flops_of(cost, length)
        peak = sum(self._world.gather(peak_rate(self._world.device, self._numerics.dtype)))
        return Throughput(rows * length, rows * row, peak)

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

    def _initial_network(self) -> Network:
        # Every worker builds the same whole network, so the start does not depend on their number.
        torch.default_generator.manual_seed(derive_seed(self._recipe.seed, "weights"))
        network = self._method.network()
        if self._task.parent and not self._run.record.first_step:
            network.load_state_dict(read_weights(self._parent_entry()))
        elif (published := pretrained_in(self._recipe)) and not self._task.round:
            network.load_state_dict(starting_weights(published, self._context.registry.root))
        return network

    def _starting_network(self) -> Network:
        """Returns the network as the run began, whole and ready to be scored."""
        self._context.watchdog.expect(f"a validation of the start of {self._run.name}")
        with torch.random.fork_rng(devices=[]):
            network = self._initial_network()
        weights = read_weights(self._parent_entry()) if self._run.record.first_step else network.state_dict()
        device = self._world.device
        numerics = Numerics.choose(device, self._recipe.resources.precision, "none")
        return network.for_inference(weights, device, numerics)

    def _initial_state(self) -> TrainState:
        network = self._initial_network()
        network.tune(self._numerics, self._recipe.resources.activation_checkpointing)
        optimizer, schedule = (
            build(Optimizer, self._settings.optimizer),
            build(Schedule, self._settings.schedule),
        )
        names = self._distiller.auxiliary_networks if self._distiller else ()
        auxiliary = {name: copy.deepcopy(network) for name in names}
        return TrainState(
            network,
            self._settings,
            optimizer,
            schedule,
            self._world,
            self._numerics.dtype,
            self._seed,
            auxiliary,
        )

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

    def _objective(self, state: TrainState) -> TrainingLoss:
        record = self._run.record
        if self._distillation is None or self._distiller is None or record.parent is None:
            return Prompted(self._method)
        teacher: Denoiser = state.ema
        if self._distillation.teacher_mode == "frozen":
            entry = self._parent_entry()
            teacher, sha256 = load_network(entry, self._world.device, self._numerics, record.parent.weights)
            if sha256 != record.parent.weights_sha256:
                raise UserError(f"{entry.ref} no longer has the weights that {record.name} is pinned to")
        return DistillationLoss(self._distiller, teacher, state.auxiliary)

    def _hparams(self) -> dict[str, str | float]:
        """The columns of TensorBoard's HParams table."""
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

    def _way_on_from_blow_up(self) -> str:
        """Names only a checkpoint that was validated, as the damage may have come at any step after one."""
        run = self._run
        validated = [each for each in run.checkpoints if VALIDATION_METRIC in each.metrics]
        good = [each.step for each in validated if not blow_up_in(each.metrics, run.record)]
        ways = [
            f"The last good checkpoint is {run.name}@{good[-1]}" if good else "No good checkpoint was saved",
            lower_rate_advice(run.record, self._context.registry),
        ]
        if good and not self._task.round:
            ways.append(f"Adding --set start_from={run.name}@{good[-1]} keeps the steps up to there")
        ways.append("To go on with this run all the same, add --set cadence.patience=null")
        return ". ".join(ways)

    def _last_good_checkpoint(self) -> str:
        run = self._run
        anew = lower_rate_advice(run.record, self._context.registry)
        good = next((each.step for each in reversed(run.checkpoints) if not blow_up(run, each.step)), None)
        if good is None:
            return f"No good checkpoint was saved. {anew}"
        ways = [f"The last good checkpoint is {run.name}@{good}, and the same command would repeat this step"]
        if self._numerics.dtype != torch.float32:
            ways.append("Try --set resources.precision=float32")
        ways.append(anew)
        if not self._task.round:
            ways.append(f"Adding --set start_from={run.name}@{good} keeps the steps up to there")
        return ". ".join(ways)
