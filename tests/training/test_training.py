"""The sharded loop against a plain one, and against itself on other layouts."""

import copy
import json
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import settings as property_settings
from hypothesis import strategies as st

from duo_scale.data.shards import Dataset
from duo_scale.data.stream import RowStream
from duo_scale.diffusion.noise import derive_seed
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.recipes.components import distiller_of, method_of
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.weights import weights_sha256
from duo_scale.sampling.base import Vocabulary
from duo_scale.training.batches import Share
from duo_scale.training.sharding import mesh_shape
from tests.workbench import CROSS_ENTROPY, FAST, Workbench, assert_same_weights, isolation, settings

NO_DROPOUT = settings(model__dropout=0)


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("one")) as bench:
        bench.outcome = bench.json("reproduce", bench.recipe, "--on", "local", *NO_DROPOUT)
        yield bench


def plain_loop(network, schedule, data, seed, objective_at, steps):
    """Whole batches and stock PyTorch, with the published formulas for the warm-up and the average."""
    average = copy.deepcopy(network).eval()
    optimizer = torch.optim.AdamW(network.parameters(), betas=schedule.betas, weight_decay=0)
    share = Share.of(schedule.batch, 0, 1, schedule.batch)
    with RowStream(data, schedule.batch, seed, share.slots, 0) as stream:
        for step in range(steps):
            (batch,) = share.split(next(stream), seed, step, torch.device("cpu"))
            optimizer.zero_grad()
            objective_at(step, average).loss(network, batch)[0].backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), schedule.clip)
            optimizer.param_groups[0]["lr"] = schedule.lr * min(1, (step + 1) / schedule.warmup)
            optimizer.step()
            decay = min(schedule.ema, (2 + step) / (11 + step))
            for averaged, weight in zip(average.parameters(), network.parameters(), strict=True):
                averaged.data = decay * averaged.data + (1 - decay) * weight.data
    return {"model": network.state_dict(), "ema": average.state_dict()}


def ingredients(bench):
    recipe, record = load_recipe(bench.recipe, ["model.dropout=0"]), bench.registry.get("tiny").record
    torch.manual_seed(derive_seed(recipe.seed, "weights"))
    data = Dataset.open(bench.registry.root, record.train_data.ref)
    return recipe, method_of(recipe, record.tokenizer).network(), data


def test_training_matches_a_plain_loop(one_worker):
    recipe, network, data = ingredients(one_worker)
    objective = method_of(recipe, Vocabulary(network.vocabulary))
    expected = plain_loop(network, recipe.train, data, derive_seed(0, "train"), lambda *_: objective, 12)
    for which, weights in expected.items():
        assert_same_weights(one_worker.weights("tiny", which), weights)
    assert max(row["grad_norm"] for row in one_worker.registry.get("tiny").history) > recipe.train.clip


@pytest.mark.parametrize("teacher", ["frozen", "ema"])
@pytest.mark.parametrize("kl", ["student-teacher", "teacher-student"])
def test_rounds_match_one_plain_loop_that_swaps_its_teacher(one_worker, teacher, kl):
    name, changes = f"{teacher}-{kl}", {"teacher_mode": teacher, "kl": kl}
    one_worker.distill("--teacher", "tiny", "--name", name, *settings(distill=json.dumps(changes)))
    recipe, student, data = ingredients(one_worker)
    student.load_state_dict(one_worker.weights("tiny"))
    schedule, frozen = recipe.distill.model_copy(update=changes), copy.deepcopy(student)

    def objective_at(step, average):
        if step % 4 == 0:
            frozen.load_state_dict(student.state_dict())
        method = method_of(recipe, Vocabulary(student.vocabulary))
        distiller = distiller_of(recipe.model_copy(update={"distill": schedule}), method, step // 4 + 1)
        return DistillationLoss(distiller, frozen if teacher == "frozen" else average)

    expected = plain_loop(student, schedule, data, derive_seed(0, "distill"), objective_at, 8)
    for which, weights in expected.items():
        assert_same_weights(one_worker.weights(f"{name}-dcd2", which), weights)


@pytest.mark.slow
def test_three_workers_give_the_same_weights_bounds_and_samples(one_worker, bench):
    """Shards, shares and micro-batches are all uneven. The test under torchrun has even shards."""
    changes = settings(resources__activation_checkpointing=True, resources__micro_batch=2)
    outcome = bench.json("reproduce", bench.recipe, "--on", "local", "--workers", 3, *NO_DROPOUT, *changes)
    for ref in outcome["refs"]:
        assert_same_weights(bench.weights(ref), one_worker.weights(ref))
    assert outcome["nll"] == pytest.approx(one_worker.outcome["nll"], rel=1e-5)
    ours, theirs = (each.registry.get("tiny") for each in (bench, one_worker))
    assert ours.launches[0].workers == 3
    for metric in ("loss", "grad_norm"):
        assert [row[metric] for row in ours.history] == pytest.approx(
            [row[metric] for row in theirs.history], rel=1e-4
        )
    samples = (
        each.run("sample", "tiny", "--steps", 4, "--count", 5, "--json") for each in (bench, one_worker)
    )
    assert next(samples).out == next(samples).out


@pytest.mark.slow
def test_the_fast_recipe_goes_from_one_worker_to_three_and_back_with_the_same_weights(bench):
    """Three workers leave one with a short shard of every matrix."""
    fast = *FAST, *CROSS_ENTROPY, *NO_DROPOUT
    bench.train(*fast, "--name", "alone")
    bench.train(*fast, "--until", 2)
    bench.train(*fast, "--until", 10, "--workers", 3)
    bench.train(*fast)
    assert [launch.workers for launch in bench.registry.get("tiny").launches] == [1, 3, 1]
    for which in ("model", "ema"):
        assert_same_weights(bench.weights("tiny", which), bench.weights("alone", which))


@pytest.mark.slow
def test_two_nodes_under_torchrun_replicate_and_resume_on_one_worker(one_worker, bench):
    script = bench.folder / "two_nodes.py"
    script.write_text(
        "import os, socket\n"
        "socket.gethostname = lambda: f\"node{int(os.environ['RANK']) // 2}\"\n"
        "from duo_scale.training import sharding\n"
        "build = sharding.mesh_of\n"
        "sharding.mesh_of = lambda *given: print(f'mesh {(mesh := build(*given)).shape}') or mesh\n"
        "from duo_scale.cli.main import main\n"
        "main()\n"
    )
    # torchrun's own rendezvous listens on every interface.
    torchrun = (
        *isolation(),
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    arguments = "train", bench.recipe, "--on", "local", "--until", 9, "--json", *NO_DROPOUT
    process = bench.start(
        *arguments, prefix=(*torchrun, "--nproc-per-node=4", script), GLOO_SOCKET_IFNAME="lo"
    )
    outcome = bench.finish(process)
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out)["ref"] == "tiny@9"
    assert "mesh (2, 2)" in outcome.err and "All-reduce among 4 workers on 2 nodes" in outcome.err
    # So small a network computes for far less time than any link takes.
    assert "Communication will dominate" in outcome.err
    # Only the first node's two workers save, a file for each of the four kinds of tensor.
    files = bench.registry.resolve("tiny@9").read_index().files
    assert sorted(file.name.split("-")[-2] for file in files) == ["0"] * 4 + ["1"] * 4
    bench.train(*NO_DROPOUT)
    assert_same_weights(bench.weights("tiny"), one_worker.weights("tiny"))


def test_bfloat16_follows_float32(one_worker, bench):
    bench.json(
        "reproduce", bench.recipe, "--on", "local", *NO_DROPOUT, *settings(resources__precision="bfloat16")
    )
    ours, theirs = (
        [row["loss"] for row in each.registry.get("tiny").history] for each in (bench, one_worker)
    )
    assert ours == pytest.approx(theirs, rel=0.02) and ours != theirs
    assert {tensor.dtype for tensor in bench.weights("tiny-dcd2").values()} == {torch.float32}


def test_the_seed_decides_the_weights(reproduced, bench):
    same, other = (bench.train("--name", f"seed{n}", "--until", 4, *settings(seed=n)) for n in (0, 1))
    assert same["weights_sha256"] == weights_sha256(reproduced.weights("tiny@4")) != other["weights_sha256"]


@property_settings(derandomize=True, max_examples=200)
@given(st.integers(1, 600), st.integers(1, 70), st.integers(1, 40))
def test_shares_cover_the_batch_once_in_equal_micro_batches(batch, workers, most_rows):
    shares = [Share.of(batch, rank, workers, most_rows) for rank in range(workers)]
    assert [slot for share in shares for slot in share.slots] == list(range(batch))
    assert len({(share.micro_batches, share.micro_rows) for share in shares}) == 1
    assert all(len(s.slots) <= s.micro_batches * s.micro_rows and s.micro_rows <= most_rows for s in shares)


@pytest.mark.parametrize(
    ("hosts", "shape"), [("aaaa", (4,)), ("aabbcc", (3, 2)), ("abc", (3,)), ("aab", (3,))]
)
def test_nodes_replicate_only_when_they_are_alike(hosts, shape):
    assert mesh_shape(hosts) == shape


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_gpus_follow_the_cpu_through_pauses_and_both_teachers(one_worker, bench, workers):
    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} GPU(s)")
    on_gpu = "--workers", workers, *NO_DROPOUT, *settings(resources__device="cuda")
    exact, fast = settings(resources__precision="float32"), settings(resources__compile="auto")
    # The dense softmax draws its noise from the device's own generator, so τ stays where it is sparse.
    cold = settings(objective__curriculum__tau=0.01)
    ema = settings(distill__teacher_mode="ema")
    name = "--name", f"cold{workers}"
    one_worker.train(*name, *NO_DROPOUT, *cold)
    expected = one_worker.weights(one_worker.distill("--teacher", name[1], *ema)["ref"])

    for pause in (["--until", 3], []):
        bench.train(*on_gpu, *exact, *cold, *pause)
    for pause in (["--until", 6], []):
        bench.distill("--teacher", "tiny", *on_gpu, *exact, *ema, *pause)
    assert_same_weights(bench.weights("tiny-dcd2"), expected)

    bench.json("reproduce", bench.recipe, "--on", "local", "--name", "fast", *on_gpu, *fast, *cold)
    ours, theirs = ([row["loss"] for row in bench.registry.get(run).history] for run in ("fast", "tiny"))
    assert bench.registry.get("fast").launches[0].precision == "bfloat16" and ours == pytest.approx(
        theirs, rel=0.02
    )
