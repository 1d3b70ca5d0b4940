"""The example of docs/extending.md goes wherever a built-in method does."""

import ast
import csv
import hashlib
import json
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import duo_scale
from duo_scale.config.recipe import Sampling
from duo_scale.recipes.components import method_of
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.results import MetricResult, SampleResult
from duo_scale.sampling.base import Vocabulary
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.drawing import sample_batch
from duo_scale.tools.plan import compute
from tests.plugin.copied import HERE, copy_example
from tests.workbench import Workbench, flip_a_byte, settings

SHA256 = hashlib.sha256((HERE / "idea.py").read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("example")) as bench:
        copy_example(bench)
        judged = settings(evaluate__judge="builtin:ar", evaluate__judge_steps=4)
        bench.json("reproduce", bench.recipe, "--on", "local", *judged)
        yield bench


def test_it_imports_only_the_public_interface_and_is_the_docs_example():
    source = (HERE / "idea.py").read_text()
    ours = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [line for line in ours if "duo_scale" in line] == ["from duo_scale import ext"]
    page = (HERE.parents[1] / "docs/extending.md").read_text()
    assert source in page and (HERE / "recipe.yaml").read_text() in page


def test_its_sampler_and_metric_are_used_and_its_hash_is_in_the_lineage(done):
    run = done.registry.get("idea-dcd2")
    samples = {(each.settings.sampler, each.settings.steps): each for each in run.results(SampleResult)}
    assert {
        (sampler and sampler.kind, steps, each.network_calls) for (sampler, steps), each in samples.items()
    } == {(kind, steps, steps + 1) for kind in (None, "renoise") for steps in (2, 4)}
    assert len({str(each.tokens) for each in samples.values()}) == len(run.results(MetricResult)) == 4
    for result in run.results(MetricResult):
        rows = samples[result.settings.sampler, result.settings.steps].tokens
        shares = [len(set(pairwise(row))) / 11 for row in rows]
        assert result.value == pytest.approx(sum(shares) / len(shares))
    assert (
        done.run("registry", "show", "idea-dcd2", "--json").out.count(f'"plugins": ["idea.py@{SHA256}"]') >= 3
    )


def test_it_is_in_the_report(done):
    page = Path(done.root, "report", "report.html")
    page = page if page.exists() else next(Path(done.root).rglob("report.html"))
    for word in ("Cross-entropy", "renoise", "distinct", f"idea.py@{SHA256[:12]}"):
        assert word in page.read_text()
    with page.with_name("report.csv").open(encoding="utf-8-sig") as file:
        assert any("Cross-entropy" in row["model"] for row in csv.DictReader(file))


def test_the_plan_prices_its_own_network_and_sampler(done):
    network = method_of(load_recipe(done.recipe), Vocabulary(283)).network()
    with FlopCounterMode(display=False) as counter:
        for block in network.blocks:
            block(torch.zeros(1, 12, 15))
    plan = done.json("plan", done.recipe, "--workers", 1)
    assert plan["parameters"] == done.registry.get("idea").finished.parameters
    row = counter.get_total_flops() + 2 * 12 * 15 * 384
    prices = [task["flops"] for task in plan["tasks"] if task["kind"] == "sample"]
    # Five samples take two batches of three, and two steps take three calls.
    assert 6 * 3 * row in prices and len(prices) == 12
    assert len({task["name"] for task in plan["tasks"] if task["kind"] == "sample"}) == 12


def test_the_plan_prices_a_causal_network_with_no_cache_for_reading_its_text_again(done):
    work = Workload(load_recipe(done.recipe, ["objective=ar", "distill=null"]), 256, Layout(1, 1), "cpu")
    settings, network = Sampling(steps=1, count=1), work.method.network()
    batch = sample_batch(work.method, settings, torch.arange(1), work.length)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        list(work.method.own_sampler().sample(network, batch))
    assert compute.sampling(work, settings).total == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_commands_and_python_choose_its_sampler_and_metric(done):
    asked = "--steps", 3, "--count", 2, "--sampler", "renoise"
    judged = done.json(
        "judge", "idea", *asked, "--judge", "idea-judge", "--metric", "{kind: distinct, n: 12}"
    )
    assert (judged["sampler"], judged["metrics"]) == ("renoise", {"distinct (n 12)": 1.0})
    drawn = [
        json.loads(line)["text"] for line in done.run("sample", "idea", *asked, "--json").out.splitlines()
    ]
    model = duo_scale.load("idea", done.root)
    assert [each.text for each in model.sample(steps=3, count=2, sampler="renoise")] == drawn
    assert "does not suit Transformer" in done.run("sample", "idea-judge", *asked).err


@pytest.mark.slow
def test_a_stranger_can_read_the_root_but_runs_no_code_unasked(done, bench):
    shutil.copytree(done.root, bench.root)

    def stranger(*arguments):
        return bench.finish(bench.start(*arguments, XDG_DATA_HOME=str(bench.folder / "home")))

    for command in (["registry", "list"], ["registry", "verify"], ["report"]):
        assert stranger(*command).code == 0
    refused = stranger("sample", "idea")
    assert refused.code == 2 and f"plugins/{SHA256}" in refused.err and "--plugin" in refused.err
    assert stranger("sample", "idea", "--plugin", f"{bench.root}/plugins/{SHA256}/idea.py").code == 0
    flip_a_byte(bench.registry.root, f"plugins/{SHA256}/idea.py")
    damaged = bench.run("registry", "verify")
    assert damaged.code and "a plug-in of idea" in damaged.out + damaged.err


def test_it_resumes_bit_identically_and_only_with_the_same_code(bench):
    plugin = copy_example(bench)
    whole = bench.train("--name", "whole")
    bench.train("--until", 5)
    plugin.write_text(plugin.read_text().replace("train.lr / 3", "train.lr / 2"))
    refused = bench.run("train", bench.recipe, "--on", "local")
    assert refused.code == 2 and f"was idea.py@{SHA256[:12]} and is now" in refused.err
    advice = shlex.split(refused.err.strip().rpartition(", add ")[2].rstrip("."))
    assert bench.train(*advice)["weights_sha256"] == whole["weights_sha256"]


def test_it_is_swept_against_duo_and_its_winner_is_a_recipe(bench):
    copy_example(bench)
    methods = {"duo": {"kind": "duo"}, "mine": {"kind": "cross-entropy", "clean_weight": 1}}
    space = {"objective": {"named": methods}, "train.optimizer.beta": [0.5, 0.9]}
    sweep = settings(
        sweep=json.dumps({"space": space, "seeds": [0]}), train__steps=4, cadence__variance_batches=0
    )
    outcome = bench.json("sweep", bench.recipe, "--on", "local", *sweep)
    runs = bench.registry.readable_runs()
    assert sorted(run.record.method.title for run in runs) == ["Cross-entropy"] * 2 + ["Duo"] * 2
    assert len({run.finished.weights_sha256 for run in runs}) == 4
    winner = load_recipe(outcome["winner_recipe"])
    assert (winner.objective, winner.model, winner.train) in [
        (run.record.recipe.objective, run.record.recipe.model, run.record.recipe.train) for run in runs
    ]


def test_its_network_trains_in_bfloat16_with_recomputation(bench):
    copy_example(bench)
    bench.train("--name", "plain")
    bench.train(*settings(resources__precision="bfloat16", resources__activation_checkpointing=True))
    plain, narrow = (bench.registry.get(name).history[-1]["validation_nll"] for name in ("plain", "idea"))
    assert narrow != plain and narrow == pytest.approx(plain, rel=0.02)
    assert (
        bench.json("evaluate", "idea", *settings(resources__precision="bfloat16"))["precision"] == "bfloat16"
    )
