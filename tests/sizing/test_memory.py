"""The estimates of memory and FLOPs, against the real code on a CPU."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp_group
from torch.utils.flop_counter import FlopCounterMode

from duo_scale.config.recipe import BASELINES, Sampling
from duo_scale.models import dit, head
from duo_scale.recipes.load import load_recipe
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tools.plan import compute
from duo_scale.training.batches import Share
from duo_scale.training.state import TrainState
from tests.sizing import peaks
from tests.training.test_weight_layouts import PLUGIN

BFLOAT16 = "resources.precision=bfloat16"
CHECKPOINTED = "resources.activation_checkpointing=true"
MOMENT_MATCHING = "distill.kind=moment-matching"
WARM = "objective.curriculum.tau=0.5"
# Vocabulary, length, width, blocks and logits in a chunk. In each, something else takes most of the memory.
LOGITS = (4000, 64, 16, 1, 2**19)
ACTIVATIONS = (300, 64, 64, 3, 2**17)
WEIGHTS = (8000, 8, 128, 1, 2**25)
LATENTS = (4000, 256, 16, 1, 2**17)
BLOCKS = (500, 16, 128, 6, 2**25)


def workload(sizes, workers, changes, monkeypatch):
    vocabulary, length, width, blocks, chunk = sizes
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", chunk)
    model = f"model={{width: {width}, blocks: {blocks}, time_width: 16, heads: 2, dropout: 0.1}}"
    recipe = load_recipe("demo", ["resources.compile=none", f"data.length={length}", model, *changes])
    return Workload(recipe, vocabulary, Layout(workers, 4), "cpu")


@pytest.mark.parametrize(
    ("stage", "sizes", "workers", "rows", "micro_batches", "changes"),
    [
        ("train", LOGITS, 1, 4, 1, []),
        ("train", ACTIVATIONS, 4, 16, 1, [BFLOAT16]),
        ("train", ACTIVATIONS, 4, 16, 1, [CHECKPOINTED]),
        ("train", WEIGHTS, 8, 1, 2, [BFLOAT16]),
        ("train", LATENTS, 4, 2, 1, [WARM]),
        ("distill", LOGITS, 4, 4, 1, [BFLOAT16, "distill={teacher_mode: ema, kl: teacher-student}"]),
        ("distill", WEIGHTS, 4, 1, 2, []),
        ("distill", LOGITS, 1, 4, 1, [MOMENT_MATCHING]),
        ("distill", LOGITS, 4, 4, 1, [MOMENT_MATCHING, BFLOAT16]),
        ("distill", ACTIVATIONS, 4, 16, 1, [MOMENT_MATCHING]),
        ("distill", WEIGHTS, 4, 1, 2, [MOMENT_MATCHING]),
        ("evaluate", LOGITS, 1, 4, 1, [BFLOAT16]),
        ("sample", LOGITS, 1, 4, 1, []),
    ],
)
def test_the_estimate_is_just_above_the_allocators_peak(
    stage, sizes, workers, rows, micro_batches, changes, monkeypatch
):
    work = workload(sizes, workers, changes, monkeypatch)
    assert bool(work.dense_steps) == (WARM in changes)
    estimate, measured = peaks.estimated_and_measured(stage, work, rows, micro_batches)
    assert 1 <= estimate / measured < 1.2


@pytest.mark.parametrize(
    ("stage", "workers", "is_large", "rows", "micro_batches", "changes"),
    [
        ("train", 1, False, 1, 2, [BFLOAT16]),
        ("train", 1, False, 4, 1, ["train.ema=0"]),
        ("train", 3, False, 1, 2, []),
        ("train", 3, True, 1, 2, [BFLOAT16]),
        ("train", 3, True, 4, 1, []),
        ("distill", 3, True, 1, 1, []),
        ("distill", 3, True, 1, 1, [BFLOAT16]),
        ("distill", 3, False, 4, 1, [PLUGIN, "distill.kind=critic"]),
        ("train", 3, True, 1, 1, [PLUGIN, "model={kind: adapted, frozen: all, hidden: 2048}"]),
        ("train", 1, False, 1, 1, [PLUGIN, "model={kind: adapted, frozen: blocks, hidden: 2048}"]),
    ],
)
def test_the_estimate_holds_on_every_layout(
    stage, workers, is_large, rows, micro_batches, changes, monkeypatch
):
    if is_large:
        monkeypatch.setattr(memory, "_ASSUMED_USABLE_BYTES", 0)
    # As in a large network, each block is a group of its own.
    monkeypatch.setattr(dit, "_GROUP_PARAMETERS", 1)
    work = workload(BLOCKS, workers, changes, monkeypatch)
    assert memory.frees_gathered(work, stage == "distill") == is_large
    estimate, measured = peaks.estimated_and_measured(stage, work, rows, micro_batches)
    assert 1 <= estimate / measured < 1.15


def test_peeking_at_a_gradient_leaves_no_cast_copy_of_the_model(monkeypatch):
    work = workload(ACTIVATIONS, 1, [BFLOAT16], monkeypatch)
    with (
        peaks.fake_world(work.layout) as world,
        mock.patch.object(TrainState, "update", autospec=True) as update,
    ):
        peaks.training(work, world, Share.of(1, 0, 1, 1), distilling=False)()
        state, objective, batches = update.call_args.args
        state.peek_gradients(objective, batches, 1)
    assert {weight.dtype for weight in state.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("large", "reductions"), [(False, 3), (True, 3 * 4)])
def test_gradients_are_reduced_once_a_step_unless_the_network_is_large(large, reductions, monkeypatch):
    if large:
        monkeypatch.setattr(memory, "_ASSUMED_USABLE_BYTES", 0)
    work = workload(ACTIVATIONS, 2, [], monkeypatch)
    with (
        peaks.fake_world(work.layout) as world,
        mock.patch.object(fsdp_group, "foreach_reduce", wraps=fsdp_group.foreach_reduce) as reduce,
    ):
        peaks.training(work, world, Share.of(8, 0, 2, 1), distilling=False)()
    # There are four micro-batches. The groups are the blocks, the output layer and the embeddings.
    assert reduce.call_count == reductions


@pytest.mark.parametrize(("stage", "kind"), [*(("train", kind) for kind in BASELINES), ("distill", "mdlm")])
def test_no_baseline_needs_more_than_duo_is_given(stage, kind, monkeypatch):
    duo, baseline = (
        workload(LOGITS, 1, changes, monkeypatch) for changes in ([], [f"objective.kind={kind}"])
    )
    _, measured = peaks.estimated_and_measured(stage, baseline, 4)
    assert measured <= memory.training(duo, 4, 1, stage == "distill").total


def counted_flops(action):
    """The counter knows neither the CPU's fused attention nor a product added in place."""
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
    ):
        action()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("distilling", "changes"), [(False, [WARM, CHECKPOINTED]), (True, []), (True, ["objective.kind=mdlm"])]
)
def test_a_steps_flops_are_those_that_torch_counts(distilling, changes, monkeypatch):
    # Three rows in two micro-batches of two: the row of padding is computed too.
    batches = ["train.batch=3", "distill.batch=3", "resources.micro_batch=2"]
    work = workload((500, 32, 32, 1, 2**25), 1, [*batches, *changes], monkeypatch)
    with peaks.fake_world(work.layout) as world:
        counted = counted_flops(peaks.training(work, world, Share.of(3, 0, 1, 2), distilling))
    assert compute.training(work, range(1), distilling).total == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize("kind", ["duo", "mdlm"])
def test_moment_matchings_flops_are_those_that_torch_counts(kind, monkeypatch):
    changes = [f"objective.kind={kind}", MOMENT_MATCHING, "distill.batch=64", "resources.micro_batch=64"]
    work = workload((500, 32, 32, 1, 2**25), 1, changes, monkeypatch)
    with peaks.fake_world(work.layout) as world:
        counted = counted_flops(peaks.training(work, world, Share.of(64, 0, 1, 64), distilling=True))
    # The student's step needs logits for a random share of the tokens. A whole pass is over 5% of the sum.
    assert compute.training(work, range(1), distilling=True).total == pytest.approx(counted, rel=0.04)


@pytest.mark.parametrize("kind", ["duo", "mdlm", "sedd-uniform", "d3pm-absorb"])
def test_samplings_flops_leave_out_the_tokens_that_cannot_move(kind, monkeypatch):
    work = workload((500, 64, 16, 1, 2**25), 1, [f"objective.kind={kind}"], monkeypatch)
    counted = counted_flops(peaks.sampling(work, 8, steps=12))
    assert compute.sampling(work, Sampling(steps=12, count=8)).total == pytest.approx(counted, rel=0.02)


@pytest.mark.parametrize(("first", "last"), [(0.1, 0.001), (0.001, 0.1)])
def test_an_annealed_curriculum_is_dense_only_at_its_warm_end(first, last):
    annealed = f"objective.curriculum={{schedule: log-linear, tau: {first}, final_tau: {last}}}"
    work = Workload(load_recipe("owt", [annealed]), 50258, Layout(8, 8))
    dense = work.dense_steps
    assert 0 < len(dense) < 250_000
    assert dense.start == 0 if first > last else dense.stop == 500_000
    assert work.largest_top_k > 64
