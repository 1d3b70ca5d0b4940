"""Tied and frozen weights, the optional EMA and large networks, on one worker and on three."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from duo_scale.errors import UserError
from duo_scale.recipes.components import method_of
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.student_samples import SAMPLE_KEYS
from duo_scale.registry.weights import weights_sha256
from duo_scale.runtime import scratch
from duo_scale.runtime.hardware import Numerics
from duo_scale.sampling.base import Vocabulary
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.networks import load_network, method_in, random_weights
from duo_scale.training.optimizers import groups_of
from tests.workbench import Workbench, assert_same_weights, flip_a_byte, settings

PLUGIN = f"plugins={json.dumps([str(Path(__file__).with_name('adapted.py'))])}"


def adapted(frozen):
    return "--set", PLUGIN, "--set", f"model={{kind: adapted, frozen: '{frozen}'}}"


# The tied embeddings train in the first, and only the adapters and the last norm in the second.
TIED = adapted("blocks")
LORA = adapted("all")
CRITIC = settings(distill="{kind: critic, rounds: 2, lr: 0.003}")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Undisturbed runs on one worker. Tests must not change them."""
    with Workbench(tmp_path_factory.mktemp("alone")) as bench:
        bench.train(*TIED)
        bench.distill(*TIED, *CRITIC, "--teacher", "tiny")
        bench.train(*LORA, "--name", "lora")
        yield bench


def sha256(bench, run):
    return bench.registry.get(run).finished.weights_sha256


def test_tied_and_frozen_weights_resume_to_the_bit(alone, bench):
    bench.train(*TIED, "--until", 5)
    assert bench.train(*TIED)["weights_sha256"] == sha256(alone, "tiny")
    bench.distill(*TIED, *CRITIC, "--teacher", "tiny", "--until", 6)
    resumed = bench.distill(*TIED, *CRITIC, "--teacher", "tiny")
    assert resumed["weights_sha256"] == sha256(alone, "tiny-critic2")

    start = random_weights(method_in(bench.registry.get("tiny").record), seed=0)
    end = bench.weights("tiny-critic2")
    assert end.keys() == start.keys() and "output_layer.linear.weight" not in end
    unchanged = {name for name in end if torch.equal(start[name], end[name])}
    assert unchanged == {name for name in end if ".up." in name or ".down." in name}


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_three_workers_agree_with_one_and_resume_to_the_bit(alone, bench, monkeypatch, is_large):
    """A large network is made in files, freed as it runs, saved without a copy and taught by shards."""
    monkeypatch.setenv("EVERY_NETWORK_IS_LARGE", "1" if is_large else "")
    three = *TIED, "--workers", 3, *settings(resources__micro_batch=2, cadence__sample_texts=2)
    whole = bench.train(*three)
    assert_same_weights(bench.weights("tiny"), alone.weights("tiny"))
    finished = bench.registry.get("tiny").finished
    assert (finished.weights is None) == is_large
    assert finished.frozen == alone.registry.get("tiny").finished.frozen

    # Without its last checkpoint, the run redoes the steps after the one before.
    store = bench.registry.get("tiny").store
    journal = bench.registry.get("tiny").journal.entries
    store.delete("journal/snapshot-older.json")
    store.delete("journal/snapshot-recent.json")
    for number in sorted(journal)[-2:]:
        store.delete(f"journal/{number:08d}.json")
    assert bench.registry.get("tiny").step == 8
    assert bench.train(*three)["weights_sha256"] == whole["weights_sha256"]

    # From one worker to three within a round, on to the next round, and back to one.
    distill = *CRITIC, "--teacher", "tiny"
    bench.distill(*TIED, *distill, "--until", 1)
    bench.distill(*three, *distill, "--until", 6, *settings(resources__micro_batch=1))
    bench.distill(*TIED, *distill)
    for which in ("model", "ema"):
        assert_same_weights(bench.weights("tiny-critic2", which), alone.weights("tiny-critic2", which))
    # Three workers validated the end of the first round.
    ours, theirs = (root.registry.get("tiny-critic1").history[-1] for root in (bench, alone))
    assert [ours[key] for key in SAMPLE_KEYS] == pytest.approx([theirs[key] for key in SAMPLE_KEYS], rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_tied_weights_train_and_run_in_bfloat16(bench, optimizer):
    asked = *adapted(""), *settings(train__optimizer=optimizer, train__steps=4)
    bench.train(*asked, *settings(resources__precision="bfloat16"))
    bench.train(*asked, "--name", "exact")
    rounded, exact = ([row["loss"] for row in bench.registry.get(run).history] for run in ("tiny", "exact"))
    assert rounded == pytest.approx(exact, rel=0.02) and rounded != exact

    logits = []
    for dtype in (torch.bfloat16, torch.float32):
        network, _ = load_network(bench.registry.resolve("tiny"), torch.device("cpu"), Numerics(dtype))
        assert network.output_layer.linear.weight is network.embed.embedding
        assert network.embed.embedding.dtype == torch.float32
        logits.append(network(torch.arange(12)[None], torch.tensor([0.5])).at(slice(None)))
        assert logits[-1].dtype == dtype
    torch.testing.assert_close(logits[0].float(), logits[1], atol=0.05, rtol=0.05)


def test_a_tied_weight_is_optimized_once_as_an_embedding():
    network = method_of(load_recipe("demo", adapted("blocks")[1::2]), Vocabulary(9)).network()
    groups = groups_of(network)
    assert groups["embed.embedding"] == "embeddings" and "output" not in groups.values()


def test_a_run_stores_its_frozen_weights_once(alone):
    run = alone.registry.get("lora")
    work = Workload(run.record.recipe, run.record.tokenizer.size, Layout(1, 1))
    trained = 2 * (2 * 16 + 16 * 2) + 16
    frozen = run.finished.parameters - trained
    assert (work.trained_parameters, work.checkpoint_bytes(distilling=False)) == (trained, 16 * trained)
    # What lies beyond the numbers themselves is the files' headers, and the index.
    assert 4 * frozen < run.store.size("frozen") < 4 * frozen + 1000
    assert len(run.checkpoints) == 3 and run.store.size("checkpoints") < 3 * (16 * trained + 10_000)
    assert run.finished.weights.size < 4 * trained + 1000
    assert run.finished.weights_sha256 == weights_sha256(alone.weights("lora"))


def test_frozen_weights_pass_to_other_runs_and_outlive_pruning(alone, bench):
    shutil.copytree(alone.root, bench.root)
    longer = bench.train(*LORA, "--name", "on", *settings(start_from="lora@8"))
    assert longer["weights_sha256"] == sha256(alone, "lora")
    bench.train(*LORA, "--name", "tuned", *settings(init_from="lora", seed=1, train__steps=2))
    assert bench.registry.get("tuned").finished.frozen == alone.registry.get("lora").finished.frozen
    bench.json("registry", "prune", "--no-milestones")
    assert bench.json("registry", "verify")["damage"] == []

    run = bench.registry.get("lora")
    flip_a_byte(run.store, run.finished.frozen[0].name)
    assert "frozen/" in bench.run("registry", "verify", "--json").out
    bench.run("registry", "verify", "--repair")
    assert bench.json("registry", "verify")["damage"] == []


def test_frozen_weights_that_are_lost_are_made_again(alone, bench):
    bench.train(*LORA, "--until", 8)
    bench.registry.get("tiny").store.delete("frozen")
    assert bench.train(*LORA)["weights_sha256"] == sha256(alone, "lora")
    assert [checkpoint.step for checkpoint in bench.registry.get("tiny").checkpoints] == [4, 8, 12]


def test_with_no_ema_the_weights_stand_for_it(bench, reproduced):
    bench.train(*settings(train__ema=0), "--until", 5)
    bench.train(*settings(train__ema=0))
    entry = bench.registry.resolve("tiny")
    assert not entry.read_index().has_ema
    assert entry.finished.weights_sha256 == weights_sha256(reproduced.weights("tiny", "model"))
    # A run that does keep an EMA starts it from those weights. This one then stands still.
    bench.train("--name", "on", *settings(start_from="tiny@12", train__steps=13, train__lr=1e-30))
    assert_same_weights(bench.weights("on"), bench.weights("tiny"))


@pytest.mark.parametrize("changes", [[], ["objective=plaid"], adapted("all")[1::2]])
def test_a_network_that_is_made_in_files_has_the_same_weights(changes, monkeypatch):
    method = method_of(load_recipe("demo", changes), Vocabulary(300))
    in_memory = random_weights(method, seed=3)
    monkeypatch.setattr(scratch, "MOST_HOST_BYTES", 0)
    monkeypatch.setattr(scratch, "_LEAST_FILE_BYTES", 256)
    in_files = random_weights(method, seed=3)
    assert all(weight.untyped_storage().filename for weight in in_files.values() if weight.nbytes >= 256)
    assert weights_sha256(in_files) == weights_sha256(in_memory)


def test_tensors_in_files_keep_their_aliases_and_need_a_folder(monkeypatch, tmp_path):
    def made():
        torch.manual_seed(0)
        first = torch.empty(600, 600)
        parameter = torch.nn.Parameter(first)
        torch.nn.init.trunc_normal_(first)
        return parameter.detach().T.clone() / float(first.std())

    with scratch.room_for(2**40):
        in_a_file = made()
    assert in_a_file.untyped_storage().filename and torch.equal(in_a_file, made())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="Set TMPDIR"), scratch.room_for(2**40):
        made()
