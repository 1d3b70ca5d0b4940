"""Our path through each case: the code that a run uses. Each function returns the action to time."""

from collections.abc import Callable
from typing import Any

import torch

from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.diffusion.latents import Trajectory
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.runtime.world import World
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tools.bench.setup import DISTILLATION, LEVELS, OPTIMIZATION, Setup
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainingLoss, TrainState

Action = Callable[[], Any]


def _training(setup: Setup, objective: TrainingLoss) -> Action:
    if not torch.distributed.is_initialized():
        join_on_loopback(torch.distributed.HashStore(), 0, 1, setup.device_type)
    network = setup.network()
    network.tune(setup.numerics)
    layout = choose_layout(World(setup.device_type), setup.numerics.dtype)
    state = TrainState(network, OPTIMIZATION, AdamW(), Constant(), layout, seed=0)
    return lambda: state.update(objective, [setup.batch(state.step)])


def curriculum_step(setup: Setup) -> Action:
    return _training(setup, setup.method)


def dcd_step(setup: Setup) -> Action:
    return _training(setup, DistillationLoss(setup.distiller, setup.frozen_network(setup.numerics, seed=1)))


def sampling(setup: Setup) -> Action:
    """Returns a whole run of the sampler, as its steps differ in cost."""
    network = setup.frozen_network(setup.numerics)
    sample = torch.no_grad()(UniformSampler().sample)
    # This compiles and allocates, in less time than a whole run would take on a CPU.
    list(sample(network, setup.sample_batch([0.5, 1])))
    return lambda: list(sample(network, setup.sample_batch(LEVELS)))


def latents(setup: Setup) -> Action:
    batch = setup.batch(0)
    window = GaussianWindow(DISTILLATION.window, setup.vocabulary)
    noisier = window.at(batch.time).mu
    cleaner = window.at(batch.time / 2).mu

    def pair() -> tuple[torch.Tensor, torch.Tensor]:
        trajectory = Trajectory.draw(batch.tokens, setup.vocabulary, batch.noise)
        return trajectory.at(noisier), trajectory.at(cleaner)

    return pair
