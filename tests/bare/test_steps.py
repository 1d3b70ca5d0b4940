"""A step gives the same answer on any device, never waits for it, and compiles once."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.overrides import TorchFunctionMode

from duo_scale.diffusion.schedule import Ladder
from duo_scale.methods import autoregressive, d3pm, duo, mdlm, plaid, sdtt, sedd, udlm
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.moment_matching import MomentMatching
from duo_scale.models.dit import CausalTransformer, DiT
from duo_scale.models.gaussian import GaussianDiT
from duo_scale.runtime import compiler
from duo_scale.runtime.hardware import Numerics
from duo_scale.sampling.autoregressive import LeftToRight
from duo_scale.sampling.base import SampleBatch, Vocabulary
from duo_scale.sampling.gaussian import GaussianSampler
from duo_scale.sampling.masked import MaskedSampler, MaskedScoreSampler
from duo_scale.sampling.psi import Psi, Remdm
from duo_scale.sampling.uniform import UniformSampler, UniformScoreSampler
from duo_scale.tools.bench import dense_forms, fast_forms
from duo_scale.tools.bench.setup import CURRICULUM, LEVELS, OPTIMIZATION, Setup
from duo_scale.training.layout import Unsharded
from duo_scale.training.muon import Muon
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import Sharded
from duo_scale.training.state import TrainState
from tests.bare.conftest import ON_GPU

K = 1000
MASK = K - 1
IDS = Vocabulary(K, 0, MASK)
SMALL = Setup("cpu", 4, 1, length=32, vocabulary=K, width=32, blocks=2, heads=2, compile="none")
SHAPE = replace(SMALL.shape, dropout=0.0)
GAUSSIAN = functools.partial(GaussianDiT, embedding_width=8)


def curriculum(**changes):
    settings = SimpleNamespace(**{**vars(CURRICULUM), **changes})
    return duo.Duo(curriculum=settings, vocabulary=IDS)


def network_of(architecture, seed=0):
    torch.manual_seed(seed)
    network = architecture(SHAPE, K)
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return network


def frozen(architecture, device, numerics, seed=1):
    network = network_of(architecture, seed)
    return network.for_inference(network.state_dict(), torch.device(device), numerics)


def mixing(shape, vocabulary):
    return DiT(replace(shape, mixing=5), vocabulary)


def moment_matching(method):
    distiller = MomentMatching(method=method(vocabulary=IDS))
    return lambda teacher, **critic: DistillationLoss(distiller, teacher, critic)


def auxiliary_networks(name):
    return MomentMatching.auxiliary_networks if name.startswith("mm") else ()


# A network, and its objective given a teacher and any auxiliary networks.
OBJECTIVES = {
    "curriculum": (DiT, lambda _: curriculum()),
    "fast": (mixing, lambda _: udlm.Udlm(training_loss="cross-entropy")),
    "udlm": (DiT, lambda _: udlm.UniformBound()),
    "dcd": (DiT, lambda teacher: DistillationLoss(SMALL.distiller, teacher)),
    "ar": (CausalTransformer, lambda _: autoregressive.NextToken()),
    "mdlm": (DiT, lambda _: mdlm.MaskedBound(MASK)),
    "sdtt": (
        DiT,
        lambda teacher: DistillationLoss(sdtt.Sdtt(method=mdlm.MaskedDiffusion(vocabulary=IDS)), teacher),
    ),
    "mm": (DiT, moment_matching(udlm.Udlm)),
    "mm-masked": (DiT, moment_matching(mdlm.MaskedDiffusion)),
    "sedd-absorb": (DiT, lambda _: sedd.AbsorbingScoreBound(MASK)),
    "sedd-uniform": (DiT, lambda _: sedd.UniformScoreBound()),
    "d3pm-absorb": (DiT, lambda _: d3pm.AbsorbingSteps(Ladder(1000, False), MASK, 0.01)),
    "d3pm-uniform": (DiT, lambda _: d3pm.UniformSteps(Ladder(1000, True))),
    "plaid": (GAUSSIAN, lambda _: plaid.GaussianBound()),
}


def prepared(name, world, numerics, layout=Unsharded):
    """The state, the objective and a batch."""
    architecture, objective = OBJECTIVES[name]
    network = network_of(architecture)
    network.tune(numerics)
    optimizer = Muon() if name == "fast" else AdamW()
    weights = layout(world, numerics.dtype)
    state = TrainState(network, OPTIMIZATION, optimizer, Constant(), weights, 0, auxiliary_networks(name))
    batch = replace(SMALL, device_type=world.device.type).batch(0)
    return state, objective(frozen(DiT, world.device, numerics), **state.auxiliary), batch


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_step_has_the_plain_cpus_loss_and_gradient(name, world, caplog, monkeypatch):
    if name.startswith("mm"):
        # Rounding would tip the student's draws, and the two steps would then be on different tokens.
        for module in ("methods.moment_matching", "sampling.draws"):
            monkeypatch.setattr(f"duo_scale.{module}.inverse_cdf", lambda p, draw: (draw * MASK).long())
    architecture, objective = OBJECTIVES[name]
    plain = network_of(architecture)
    auxiliary = {role: network_of(architecture) for role in auxiliary_networks(name)}
    losses, _ = objective(frozen(DiT, "cpu", Numerics()), **auxiliary).loss(plain, SMALL.batch(0))
    loss = losses.flatten()[0]
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(plain.parameters()))])
    on_gpu = world.device.type == "cuda"
    for numerics, tolerance in ((Numerics(), 1e-3), (Numerics(torch.bfloat16, on_gpu, on_gpu), 0.1)):
        state, objective, batch = prepared(name, world, numerics)
        found = torch.cat([each.flatten() for each in state.peek_gradients(objective, [batch], 0)]).cpu()
        assert state.update(objective, [batch])[0].item() == pytest.approx(loss.item(), rel=tolerance)
        assert (found - expected).norm() < tolerance * expected.norm()
    assert "slower" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["curriculum", "fast", "dcd", "ar"])
def test_one_worker_does_the_arithmetic_of_fsdp(name, dtype, world):
    def trained(layout):
        state, objective, batch = prepared(name, world, Numerics(dtype), layout)
        for _ in range(2):
            state.update(objective, [batch, replace(batch, tokens=batch.tokens.flip(1))])
        return {
            name: state.layout.gather([tensor])[0]
            for name, tensor in state.tensors().items()
            if "momentum" not in name
        }

    # A GPU adds some gradients up in no fixed order.
    exact = {"rtol": 0, "atol": 0} if world.device.type == "cpu" else {"rtol": 0.02, "atol": 1e-4}
    torch.testing.assert_close(trained(Unsharded), trained(Sharded), **exact)


def test_attention_has_a_fused_kernel_and_a_growing_cache_avoids_cudnn(device):
    """torch chooses the kernel, as it does in a run."""
    network = frozen(CausalTransformer, device, Numerics(torch.bfloat16))
    tokens = torch.zeros(2, 32, dtype=torch.long, device=device)

    def kernels(*caches):
        with torch.autograd.profiler.profile() as profile:
            network(tokens, *caches)
        return {event.name for event in profile.function_events if "::_scaled_dot_product" in event.name}

    whole, cached = kernels(), kernels(network.new_caches(64))
    assert whole and cached and "math" not in str(whole | cached) and "cudnn" not in str(cached)


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU, made by duo-scale itself."""

    WAITING = frozenset(["item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"])

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in self.WAITING:
            self.calls.append(function.__name__)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("name", "layout"), [*((name, Unsharded) for name in OBJECTIVES), ("fast", Sharded)])
def test_a_step_never_waits_for_the_device(name, layout, world):
    state, objective, batch = prepared(name, world, Numerics(), layout)
    state.update(objective, [batch, batch])
    strict = world.device.type == "cuda"
    try:
        if strict:
            torch.cuda.set_sync_debug_mode("error")
        with HostReads() as reads:
            state.update(objective, [replace(SMALL, device_type=world.device.type).batch(1), batch])
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode("default")
    # These are on the host's own copy of the batch, as test_sampling.py shows without a GPU.
    assert reads.calls == (["nonzero"] * 2 if name in ("sdtt", "mm", "mm-masked") else [])


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is captured. None is turned into kernels, which would take minutes."""
    captured, compile = [], torch.compile

    def backend(graph, inputs):
        captured.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=backend))
    monkeypatch.setattr(compiler, "can_compile", lambda _: True)
    for forget in (compiler.compiled.cache_clear, counters.clear, torch._dynamo.reset):
        forget()
    yield captured
    compiler.compiled.cache_clear()
    torch._dynamo.reset()


@pytest.mark.parametrize(("layout", "dtype"), [(Sharded, torch.float32), (Unsharded, torch.bfloat16)])
def test_nothing_is_compiled_again_when_tau_changes_or_the_curriculum_ends(layout, dtype, world, graphs):
    state, _, batch = prepared("curriculum", world, Numerics(dtype, True, True), layout)
    objective, taus = curriculum(steps=4, schedule="log-linear", tau=0.5, final_tau=1e-4), set()
    for step in range(6):
        state.update(objective, [replace(batch, step=step)] * 2)
        taus.add(objective.describe(step)["tau"])
    # One graph for all the blocks, and one for the loss unless a GPU's kernel takes its place.
    assert (len(taus), len(graphs), dict(counters["graph_break"])) == (
        5,
        1 + (world.device.type == "cpu"),
        {},
    )


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name not in ("curriculum", "udlm")])
def test_no_objective_breaks_or_repeats_a_graph(name, world, graphs):
    state, objective, batch = prepared(
        name, world, Numerics(torch.float32, True, name in ("ar", "dcd", "fast"))
    )
    for step in range(2):
        state.update(objective, [replace(batch, step=step)])
    # A teacher's blocks have no gradients, and so a graph of their own. Plaid's loss is not compiled.
    # Moment matching has two losses.
    is_fused = world.device.type == "cuda" and name in ("ar", "dcd", "fast", "mdlm", "sdtt", "d3pm-absorb")
    expected = {"ar": 2, "fast": 2, "dcd": 3, "mm": 2, "mm-masked": 2, "plaid": 0}.get(name, 1) - is_fused
    assert (len(graphs), dict(counters["graph_break"])) == (expected, {})


def test_a_backward_graph_that_does_not_compile_falls_back(monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("no backward today")

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=refuse)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(compiler, "can_compile", lambda _: True)
    values = torch.arange(3.0, requires_grad=True)
    compiler.compiled(lambda each: each.square().sum(), "cpu")(values).backward()
    assert values.grad.tolist() == [0, 2, 4] and "no backward today" in caplog.text


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize(
    ("architecture", "sampler"),
    [
        (DiT, UniformSampler()),
        (DiT, UniformScoreSampler()),
        (DiT, Psi(eta=0.2)),
        (DiT, MaskedSampler()),
        (DiT, Remdm(eta=0.2)),
        (DiT, MaskedScoreSampler()),
        (CausalTransformer, LeftToRight()),
        (GAUSSIAN, GaussianSampler()),
    ],
)
def test_a_gpu_draws_the_cpus_samples(architecture, sampler, device):
    def sample(where):
        batch = SampleBatch(torch.arange(8, device=where), 32, IDS, LEVELS, ((5,),))
        return list(sampler.sample(frozen(architecture, where, Numerics()), batch))[-1].cpu()

    # Rounding may tip a draw, and the rest of that sample then differs.
    assert (sample(device) == sample("cpu")).all(-1).sum() >= 5


@pytest.mark.parametrize("case", ["curriculum_step", "dcd_step"])
def test_the_dense_baseline_trains_on_the_same_loss(case, world):
    setup = replace(SMALL, device_type=world.device.type, rows=64, length=64)
    ours, dense = (getattr(forms, case)(setup) for forms in (fast_forms, dense_forms))
    assert ours()[0].item() == pytest.approx(dense().item(), rel=0.1)
