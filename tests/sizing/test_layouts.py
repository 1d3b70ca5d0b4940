"""The paper's network on 8, 64 and 512 ranks of torch's fake process group."""

import pytest
import torch

from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.gpus import GPUS
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tools.plan.fit import fit
from duo_scale.training.batches import Share
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import choose_layout, mesh_shape
from duo_scale.training.state import TrainState
from tests.sizing.peaks import fake_world

OWT = load_recipe("owt")


@pytest.mark.parametrize(
    ("workers", "per_node", "rank", "mesh"),
    [(8, 8, 0, (8,)), (64, 8, 63, (8, 8)), (512, 8, 259, (64, 8)), (512, 1, 511, (512,))],
)
def test_a_rank_holds_the_shards_that_the_plan_counts(workers, per_node, rank, mesh):
    work = Workload(OWT, 50258, Layout(workers, per_node))
    with torch.device("meta"):
        network = work.method.network()
    assert sum(weight.numel() for weight in network.parameters()) == work.parameters == 169_627_218
    with fake_world(work.layout, rank) as world:
        state = TrainState(
            network, OWT.train, AdamW(), Constant(), choose_layout(world, torch.bfloat16), seed=0
        )
        state.make_optimizer_state()
        tensors = state.tensors()
    assert {tuple(tensor.device_mesh.shape) for tensor in tensors.values()} == {mesh} == {work.layout.mesh}
    # FSDP pads the shards of the weights and of their average. The last rank's moments are shorter.
    held = {name: tensor.to_local().untyped_storage().nbytes() for name, tensor in tensors.items()}
    assert 4 * sum(size for name, size in held.items() if name.startswith("model.")) == memory.state_bytes(
        work
    )
    assert sum(held.values()) <= memory.state_bytes(work)


@pytest.mark.parametrize(
    ("workers", "train", "distill"), [(2, (86, 3), (64, 1)), (8, (64, 1), (16, 1)), (512, (1, 1), (1, 1))]
)
def test_the_planned_micro_batches_are_every_ranks_and_cover_the_batch(workers, train, distill):
    card = GPUS["h100"]
    work = Workload(OWT, 50258, Layout(workers, 8), usable_bytes=card.usable_bytes)
    for stage, batch, expected in zip(fit(work, card).stages, (512, 128), (train, distill)):  # noqa: B905
        used = min(workers, batch)
        shares = [Share.of(batch, rank, used, stage.micro_batch) for rank in range(used)]
        assert [slot for share in shares for slot in share.slots] == list(range(batch))
        assert {(share.micro_rows, share.micro_batches) for share in shares} == {expected}
        assert (stage.micro_batch, stage.micro_batches) == expected
        assert stage.fits and stage.micro_batch == stage.largest_micro_batch


def test_the_planned_mesh_is_the_one_that_training_builds():
    for workers in range(1, 20):
        for per_node in range(1, 10):
            hosts = [str(rank // per_node) for rank in range(workers)]
            assert Layout(workers, per_node).mesh == mesh_shape(hosts)
