"""A sampler's steps queue their work without waiting for the device."""

from dataclasses import replace

import pytest
import torch

from duo_scale.diffusion.schedule import linear_levels
from duo_scale.models import head
from duo_scale.models.dit import CausalTransformer, DiT
from duo_scale.runtime.hardware import Numerics
from duo_scale.sampling import nucleus
from duo_scale.sampling.autoregressive import LeftToRight
from duo_scale.sampling.base import FREE, SampleBatch
from duo_scale.sampling.gaussian import GaussianSampler
from duo_scale.sampling.masked import MaskedSampler, MaskedScoreSampler
from duo_scale.sampling.psi import Psi, Remdm
from duo_scale.sampling.uniform import UniformSampler, UniformScoreSampler
from duo_scale.training.batches import Share
from tests.bare.conftest import ON_GPU
from tests.bare.test_steps import GAUSSIAN, IDS, OBJECTIVES, auxiliary_networks, frozen

SAMPLERS = {
    "ancestral": (DiT, UniformSampler()),
    "tweedie": (DiT, UniformScoreSampler()),
    "psi": (DiT, Psi(eta=0.2)),
    "psi-loop": (DiT, Psi(schedule="loop", eta=0.2)),
    "masked": (DiT, MaskedSampler()),
    "remdm": (DiT, Remdm(eta=0.2)),
    "left-to-right": (CausalTransformer, LeftToRight()),
    "gaussian": (GAUSSIAN, GaussianSampler()),
}
MANNERS = [{"greedy_tail": True}, {"top_p": 0.9, "temperature": 0.8}]
BATCH = SampleBatch(torch.arange(4), 8, IDS, linear_levels(3), ((5, FREE, 7),))


@pytest.fixture
def meta(monkeypatch):
    """A device whose tensors have no values, so whatever would wait for a GPU fails on it."""
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "meta", 2**20)
    monkeypatch.setitem(nucleus.PIECE_ELEMENTS, "meta", 2**20)
    return torch.device("meta")


def moved(batch, device):
    """The batch on `device`, after the one read of its rows' numbers that comes before the first step."""
    result = replace(batch, indices=batch.indices.to(device))
    vars(result)["on_host"] = batch
    return result


@pytest.mark.parametrize("manner", MANNERS, ids=str)
@pytest.mark.parametrize("name", SAMPLERS)
def test_no_step_reads_from_the_device(name, manner, meta):
    architecture, sampler = SAMPLERS[name]
    batch = moved(replace(BATCH, **manner), meta)
    states = list(sampler.sample(frozen(architecture, meta, Numerics()), batch))
    assert len(states) == sampler.calls(batch)
    assert all(state.is_meta for state in states)


def test_sedds_absorbing_sampler_must_read_its_scores(meta):
    with pytest.raises(NotImplementedError, match="meta tensor"):
        next(MaskedScoreSampler().sample(frozen(DiT, meta, Numerics()), moved(BATCH, meta)))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("manner", MANNERS, ids=str)
@pytest.mark.parametrize("name", SAMPLERS)
def test_no_step_after_the_first_waits_for_a_gpu(name, manner, device):
    architecture, sampler = SAMPLERS[name]
    batch = replace(BATCH, indices=BATCH.indices.to(device), **manner)
    states = sampler.sample(frozen(architecture, device, Numerics(torch.bfloat16)), batch)
    next(states)
    try:
        torch.cuda.set_sync_debug_mode("error")
        rest = list(states)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(rest) == sampler.calls(batch) - 1


@pytest.mark.parametrize("name", ["sdtt", "mm", "mm-masked"])
def test_a_distiller_that_draws_tokens_reads_nothing_from_the_device(name, meta):
    network = frozen(DiT, meta, Numerics())
    _, make_objective = OBJECTIVES[name]
    objective = make_objective(network, **dict.fromkeys(auxiliary_networks(name), network))
    for batch in Share.of(4, 0, 1, 2).split(torch.ones(4, 8, dtype=torch.long), 0, 0, meta):
        assert objective.loss(network, batch)[0].is_meta


def test_the_hosts_copy_of_a_micro_batch_has_its_rows_and_noise(device):
    share = replace(Share.of(10, 1, 2, 2), shuffles_times=True, has_prompts=True)
    for batch in share.split(torch.arange(-20, 20).view(5, 8), 3, 7, torch.device(device)):
        copy = batch.on_host()
        assert torch.equal(copy.tokens, batch.tokens.cpu())
        assert torch.equal(copy.noise.keys, batch.noise.keys.cpu())
        torch.testing.assert_close(copy.time, batch.time.cpu(), rtol=1e-15, atol=0)
