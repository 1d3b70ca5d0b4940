"""The example plug-ins go through the real commands, on prompts and responses."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import duo_scale
from duo_scale.registry.results import SampleResult
from tests.commands.test_pairs import reversals
from tests.workbench import TINY, Workbench, assert_same_weights, settings

HERE = Path(__file__).parent


def use_recipe(bench, name):
    """Makes the bench's recipe one of the examples, at the tests' size, on prompts and responses."""
    pairs = reversals(bench.folder / "pairs.jsonl", 60)
    recipe = {key: TINY[key] for key in ("train", "cadence", "resources")}
    recipe |= {
        "extends": str(HERE / f"{name}.yaml"),
        "name": name,
        "data": {"train": str(pairs), "tokenizer": "chars", "length": 12, "hold_out": 0.1},
        "model": {"width": 16, "blocks": 2, "heads": 2},
        "distill": {"rounds": 1, "steps": 4, "batch": 5, "lr": 0.003, "warmup": 2},
        "evaluate": {"sample_steps": [2], "samples": 3, "judge": None},
    }
    Path(bench.recipe).write_text(yaml.safe_dump(recipe))


def answers(bench, ref, *options):
    prompts = bench.folder / "prompts.txt"
    prompts.write_text("abc\nc\n")
    outcome = bench.run("sample", ref, "--prompts", prompts, "--steps", 3, "--count", 3, *options)
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("hybrid")) as bench:
        use_recipe(bench, "hybrid")
        bench.json("reproduce", bench.recipe, "--on", "local")
        yield bench


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("blocks")) as bench:
        use_recipe(bench, "blocks")
        bench.json("reproduce", bench.recipe, "--on", "local")
        yield bench


def test_a_new_process_is_recorded_and_reported_and_is_not_distilled(hybrid):
    (run,) = hybrid.registry.readable_runs()
    traits = run.record.method
    assert (traits.process, traits.has_mask_token, traits.distiller) == ("hybrid", True, None)
    page = next(Path(hybrid.root).rglob("report.html")).read_text("utf-8")
    assert "GIDD" in page and "llama" in page


def test_its_tied_embeddings_are_one_tensor_that_both_ends_use(hybrid):
    weights = hybrid.weights("hybrid")
    assert "embed.embedding" in weights and "output_layer.linear.weight" not in weights
    network = duo_scale.load("hybrid", hybrid.root)._network
    assert torch.equal(network.output_layer.linear.weight, weights["embed.embedding"])
    assert torch.equal(network.embed.embedding, weights["embed.embedding"])


def test_it_answers_prompts_and_may_change_an_unmasked_token(hybrid):
    drawn = answers(hybrid, "hybrid", "--on", "local")
    assert [answer["prompt"] for answer in drawn] == ["abc"] * 3 + ["c"] * 3
    assert all(set(answer["response"]) <= set("abc") for answer in drawn)
    model = duo_scale.load("hybrid", hybrid.root)
    p = model.probabilities([0, 1, model.mask])
    assert p.max() < 1 and not p[:, model.mask].any()


def test_what_does_not_suit_it_is_refused_with_the_reason(hybrid):
    refused = hybrid.run("sample", "hybrid", "--sampler", "remdm")
    assert refused.code == 2 and "made for the absorbing process, and GIDD's is hybrid" in refused.err
    refused = hybrid.run("distill", hybrid.recipe, "--teacher", "hybrid", *settings(distill__kind="dcd"))
    assert refused.code == 2 and "made for the uniform process, and GIDD's is hybrid" in refused.err


def test_it_resumes_bit_identically(hybrid, bench):
    use_recipe(bench, "hybrid")
    bench.train("--until", 5)
    assert bench.train()["weights_sha256"] == hybrid.registry.get("hybrid").finished.weights_sha256


def test_three_workers_agree_with_one_and_resume_bit_identically(hybrid, bench):
    use_recipe(bench, "hybrid")
    whole = bench.train("--workers", 3, "--name", "whole")
    assert_same_weights(bench.weights("whole"), hybrid.weights("hybrid"))
    bench.train("--workers", 3, "--until", 5)
    assert bench.train("--workers", 3)["weights_sha256"] == whole["weights_sha256"]


def test_the_block_sampler_answers_alike_on_one_worker_and_on_three(blocks):
    sampler = "--sampler", "{kind: blockwise, block: 5}", "--on", "local"
    alone = answers(blocks, "blocks-critic1", *sampler)
    assert all(set(answer["response"]) <= set("abc") for answer in alone)
    (result,) = blocks.registry.get("blocks-critic1").results(SampleResult)
    # Each of three blocks takes four steps, and one call for the caches.
    assert result.network_calls == 15
    # More samples are not stored yet, and begin with the same ones.
    together = answers(blocks, "blocks-critic1", *sampler, "--workers", 3, "--count", 4)
    assert together[:3] == alone[:3]


def test_two_networks_are_distilled_and_resumed_and_agree_on_three_workers(blocks):
    student = blocks.weights("blocks-critic1", "model")
    assert not torch.equal(student["embed.embedding"], blocks.weights("blocks")["embed.embedding"])
    blocks.distill("--teacher", "blocks", "--name", "paused", "--until", 2)
    resumed = blocks.distill("--teacher", "blocks", "--name", "paused")
    assert resumed["weights_sha256"] == blocks.registry.get("blocks-critic1").finished.weights_sha256
    blocks.distill("--teacher", "blocks", "--name", "three", "--workers", 3)
    assert_same_weights(blocks.weights("three-critic1", "model"), student)
