"""`duo-scale plan`, as a user runs it."""

import os
import shutil
import socket

import pytest

from duo_scale.config.recipe import Cadence
from duo_scale.registry.records import Checkpoint, Launched
from duo_scale.registry.results import BoundResult
from duo_scale.tools.plan.storage import checkpoints_kept
from tests.workbench import settings


@pytest.fixture
def offline(bench, monkeypatch):
    """A workbench on which any use of the network fails the test."""

    def refuse(*arguments, **_):
        pytest.fail(f"the plan used the network: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return bench


@pytest.fixture
def copied(reproduced, offline):
    """A finished reproduction that the test may change."""
    shutil.copytree(reproduced.root, offline.root)
    offline.recipe = reproduced.recipe
    return offline


def states(plan):
    return {(task["kind"], task["name"]): task["state"] for task in plan["tasks"]}


def test_the_papers_run_is_planned_offline_and_nothing_is_written(offline):
    plan = offline.json("plan", "owt")
    assert (plan["parameters"], plan["vocabulary"], plan["warnings"]) == (169_627_218, 50258, [])
    kinds = [task["kind"] for task in plan["tasks"]]
    counts = {"prepare": 9, "train": 1, "distill": 5, "evaluate": 9, "sample": 48, "judge": 48, "report": 1}
    assert kinds == [kind for kind, count in counts.items() for _ in range(count)]
    assert set(states(plan).values()) == {"to do"}
    assert (plan["tokens"]["train"], plan["tokens"]["distill"]) == (10**6 * 512 * 1024, 50_000 * 128 * 1024)
    assert plan["tokens"]["corpus_estimated"] and plan["tokens"]["corpus"] == pytest.approx(8.94e9, rel=0.01)
    assert plan["memory"]["fits"] and plan["memory"]["micro_batch"] == 64
    # Six FLOPs for each weight that multiplies, and attention.
    flops = 524.288e9 * (6 * (12 * 12 * 768**2 + 768 * 50304) + 12 * 12 * 1024 * 768)
    assert plan["tasks"][9]["gpu_hours"] == pytest.approx(flops / (989e12 * 0.3) / 3600, rel=0.02)
    text = offline.run("plan", "owt", "--price", 2).out
    assert "assumption" in text and "48 sets" in text and len(text.splitlines()) < 42
    assert not os.path.exists(offline.root)


def test_the_advice_for_a_small_card_makes_the_run_fit(offline):
    def memory(card, *more):
        return offline.json("plan", "owt", "--gpu", card, *settings(model__blocks=24), *more)["memory"]

    assert memory("16:100")["fits"]
    for card, given in (("16:100", settings(resources__micro_batch=16)), ("6.2:100", [])):
        before = memory(card, *given)
        assert not before["fits"]
        assert ("resources.activation_checkpointing=true" in before["overrides"]) == (not given)
        after = memory(card, *(part for override in before["overrides"] for part in ("--set", override)))
        assert after["fits"] and after["micro_batch"] == after["largest_micro_batch"]
    assert "choose a larger GPU" in " ".join(offline.run("plan", "owt", "--gpu", "3:100").out.split())


def test_only_a_number_of_gpus_that_fits_is_recommended(offline):
    nowhere = "plan", "owt", "--gpu", "3:100"
    plan = offline.json(*nowhere)
    assert plan["recommended_workers"] is None and not any(each["fits"] for each in plan["scaling"])
    text = offline.run(*nowhere).out
    assert "recommended" not in text and text.count("does not fit") == len(plan["scaling"])

    # The optimiser's state of 4.7B parameters is too much for one card, but not for a node.
    large = "plan", "owt", *settings(model="{width: 3072, blocks: 38, heads: 24}")
    plan = offline.json(*large, "--workers", 1)
    table = {each["workers"]: each for each in plan["scaling"]}
    assert not table[1]["fits"] and table[8]["fits"]
    assert max(each["efficiency"] for each in table.values() if each["fits"]) == 1
    assert offline.json(*large, "--workers", plan["recommended_workers"])["memory"]["fits"]
    assert "use 8 GPUs" in " ".join(offline.run(*large, "--workers", 1).out.split())


def test_more_gpus_cost_more_hours_and_a_stage_takes_no_more_than_its_batch(offline):
    plans = {workers: offline.json("plan", "owt", "--workers", workers) for workers in (8, 64, 128, 512)}
    table = {each["workers"]: each for each in plans[8]["scaling"]}
    hours = [plan["tasks"][9]["gpu_hours"] for plan in plans.values()]
    assert hours == pytest.approx([table[workers]["gpu_hours"] for workers in plans], rel=0.01)
    assert 1.05 * hours[0] < hours[1] < hours[2] < hours[3] / 2
    best = table[plans[8]["recommended_workers"]]
    assert best["efficiency"] >= 0.8 > table[2 * best["workers"]]["efficiency"]
    assert plans[512]["tasks"][10]["gpu_hours"] == plans[128]["tasks"][10]["gpu_hours"]
    assert "only 128 of the 512 workers" in plans[512]["warnings"][0]


def test_what_cannot_be_known_offline_is_said(offline):
    plan = offline.json(
        "plan", "owt", "--data", offline.folder / "gone.txt", *settings(data__tokenizer="a/b")
    )
    assert plan["vocabulary_assumed"] and plan["tokens"]["corpus"] is None
    said = " ".join(plan["warnings"])
    assert "gone.txt does not exist" in said and "a/b" in said and "unknown until it is read" in said


def test_a_limit_shrinks_the_corpus_and_the_download(offline):
    whole, part = (
        offline.json(
            "plan", offline.recipe, *settings(data__train=f"{{url: {offline.text}, limit: {limit}}}")
        )
        for limit in (1000, 50)
    )
    assert part["tokens"]["corpus"] == pytest.approx(whole["tokens"]["corpus"] / 4, rel=0.02)
    assert offline.json("plan", "owt", "--scale", "tiny")["storage"]["download_bytes"] == 0


@pytest.mark.parametrize("mistake", [("--gpu", "h1000"), ("--utilisation", 30), ("--price", "nan")])
def test_a_mistake_names_its_option(offline, mistake):
    outcome = offline.run("plan", "owt", *mistake)
    assert outcome.code == 2 and mistake[0] in outcome.err


def test_a_finished_reproduction_has_nothing_left_and_fills_the_space_planned(copied):
    fresh = copied.json("plan", copied.recipe, "--root", copied.folder / "empty")
    plan, root = copied.json("plan", copied.recipe), copied.registry.root
    assert set(states(plan).values()) == {"done"} and plan["cost"]["gpu_hours_left"] == 0
    assert plan["parameters"] == copied.registry.get("tiny").finished.parameters
    assert not plan["tokens"]["corpus_estimated"]
    assert 0.5 < fresh["tokens"]["corpus"] / plan["tokens"]["corpus"] < 3
    assert plan["storage"]["checkpoints"] == sum(len(run.checkpoints) for run in copied.registry.runs())
    manifests = [f"data/{name}" for name in root.list("data")]
    shards = [path for folder in manifests for path in root.child(folder).local_path.rglob("*")]
    stored = sum(path.stat().st_size for path in shards if path.is_file() and path.suffix != ".json")
    assert plan["storage"]["shard_bytes"] == stored

    more = states(copied.json("plan", copied.recipe, *settings(evaluate__sample_steps="[2, 8]")))
    assert (more["sample", "tiny@12 (2 steps)"], more["sample", "tiny@12 (8 steps)"]) == ("done", "to do")
    other = copied.json("plan", copied.recipe, *settings(train__lr=0.5))
    assert "train.lr was 0.01" in other["warnings"][0]
    assert (states(other)["prepare", "train"], states(other)["train", "tiny"]) == ("done", "to do")
    # The run's shards outlive its text.
    moved = copied.json("plan", copied.recipe, *settings(data__train=copied.folder / "gone.txt"))
    assert set(states(moved).values()) == {"done"}


def test_baselines_are_priced_after_the_main_run(offline):
    alone, plan = (offline.json("plan", "owt", *option) for option in ([], ["--baselines", "all"]))
    assert plan["tasks"][: len(alone["tasks"]) - 1] == alone["tasks"][:-1]
    hours = {task["name"]: task["gpu_hours"] for task in plan["tasks"] if task["kind"] == "train"}
    assert len(hours) == 9 and hours["owt-ar"] < hours["owt-mdlm"] == hours["owt"] < hours["owt-plaid"]
    assert 8.5 < plan["cost"]["gpu_hours"] / alone["cost"]["gpu_hours"] < 9
    assert "baseline  owt-mdlm " in offline.run("plan", "owt", "--baselines", "mdlm").out


def test_a_further_distiller_is_planned_as_it_would_be_alone(offline):
    base = "plan", "owt", "--workers", 64, *settings(evaluate__sample_steps="[]")
    dcd = offline.json(*base)
    alone = offline.json(
        *base, *settings(distill="null"), *settings(distill="{kind: moment-matching, batch: 32}")
    )
    both = offline.json(*base, *settings(distill__also="{moment-matching: {batch: 32}}"))
    untaught = offline.json(*base, *settings(distill="null"))

    def rounds(plan):
        return [task for task in plan["tasks"] if task["kind"] == "distill"]

    def stage_bytes(plan):
        return {stage["stage"]: stage["bytes"] for stage in plan["memory"]["stages"]}

    def stored_by_rounds(plan):
        return plan["storage"]["total_bytes"] - untaught["storage"]["total_bytes"]

    assert rounds(both) == rounds(dcd) + rounds(alone)
    assert stage_bytes(both)["distill (dcd)"] == stage_bytes(dcd)["distill"]
    assert stage_bytes(both)["distill (moment-matching)"] == stage_bytes(alone)["distill"]
    assert stored_by_rounds(both) == stored_by_rounds(dcd) + stored_by_rounds(alone)
    # A checkpoint holds the EMA, and the weights and two moments of both the student and the critic.
    checkpoints = alone["storage"]["checkpoints"] - untaught["storage"]["checkpoints"]
    assert stored_by_rounds(alone) == 4 * alone["parameters"] * (7 * checkpoints + 1)
    assert "distill.also.moment-matching.batch is 32" in " ".join(both["warnings"])


def test_the_gradient_moment_keeps_all_workers_waiting_for_the_first(offline):
    changes = settings(distill="null", evaluate__sample_steps="[8]", evaluate__metrics="[gradient-moment]")
    tasks = offline.json("plan", "owt", "--workers", 4, *changes)["tasks"]
    judging, metric = (task for task in tasks if task["kind"] == "judge")
    # A forward pass on each sample gives its features. A sample and a real row then take three passes each.
    assert metric["flops"] == pytest.approx((1 + 6) * judging["flops"])
    assert metric["gpu_hours"] == pytest.approx((1 + 4 * 6) * judging["gpu_hours"])


def test_a_zero_shot_set_on_the_web_is_known_by_its_result(copied):
    web = "http://127.0.0.1:9/text.txt"
    sets = settings(evaluate__zero_shot=f"{{local: {copied.text}, web: '{web}'}}")
    assert states(copied.json("plan", copied.recipe, *sets))["evaluate", "local (paper)"] == "to do"
    only_local = settings(evaluate__zero_shot=f"{{local: {copied.text}}}")
    copied.json("reproduce", copied.recipe, "--on", "local", *only_local)
    plan = states(copied.json("plan", copied.recipe, *sets))
    assert (plan["evaluate", "local (paper)"], plan["evaluate", "web (paper)"]) == ("done", "to do")

    run = copied.registry.get("tiny")
    result = next(each for each in run.results(BoundResult) if each.data.sources == [str(copied.text)])
    assert result.label == "local"
    sets = settings(evaluate__zero_shot=f"{{local: '{web}'}}")
    assert states(copied.json("plan", copied.recipe, *sets))["evaluate", "local (paper)"] == "to do"
    run.add_result(
        "web", result.model_copy(update={"data": result.data.model_copy(update={"sources": [web]})})
    )
    assert states(copied.json("plan", copied.recipe, *sets))["evaluate", "local (paper)"] == "done"


def test_a_speed_logged_on_gpus_replaces_the_assumption(copied):
    registry, changes = copied.registry, settings(name="long", train__steps=1000, cadence__validation_rows=1)
    finished = registry.get("tiny")
    train = finished.record.recipe.train.model_copy(update={"steps": 1000})
    recipe = finished.record.recipe.model_copy(update={"train": train})
    run = registry.create(finished.record.model_copy(update={"name": "long", "recipe": recipe}))
    for step, device, rate in ((100, "NVIDIA H100", 10), (200, "NVIDIA H100", 84), (300, "cpu", 1)):
        launch = Launched(launch=str(step), code_version="", workers=1, device=device, precision="bfloat16")
        history = [{"step": step, "tokens_per_second": rate}]
        index = finished.checkpoints[0].index
        run.journal.append(launch)
        run.journal.append(
            Checkpoint(step=step, folder=str(step), index=index, milestone=False, history=history)
        )

    plan = copied.json("plan", copied.recipe, *changes)
    task = plan["tasks"][2]
    assert (task["state"], task["steps_done"], task["tokens_left"]) == ("started", 300, 700 * 84)
    # A step has 84 tokens, so it takes a second. Validation adds a little.
    assert task["gpu_hours_left"] * 3600 == pytest.approx(700, rel=0.02)
    text = " ".join(copied.run("plan", copied.recipe, *changes).out.split())
    assert "step 300 of 1,000" in text and "84 tokens/s on 1 × NVIDIA H100" in text
    assert copied.json("plan", copied.recipe, *changes, "--utilisation", 0.5)["cost"]["measured"] == []


@pytest.mark.parametrize(("width", "is_used"), [(16, True), (32, False)])
def test_a_rehearsal_of_the_same_network_gives_the_pace(copied, width, is_used):
    finished = copied.registry.get("tiny")
    run = copied.registry.create(finished.record.model_copy(update={"name": "real-small"}))
    history, index = [{"step": 4, "tokens_per_second": 84}], finished.checkpoints[0].index
    run.journal.append(Launched(launch="1", code_version="", workers=1, device="H100", precision="bfloat16"))
    run.journal.append(Checkpoint(step=4, folder="4", index=index, milestone=False, history=history))
    plan = copied.json("plan", copied.recipe, *settings(name="real", train__steps=3600, model__width=width))
    assert [each["run"] for each in plan["cost"]["measured"]] == (["real-small"] if is_used else [])
    assert (plan["tasks"][2]["gpu_hours"] == pytest.approx(1, rel=0.02)) == is_used


@pytest.mark.parametrize(
    ("first", "last", "kept"), [(0, 10**6, 3 + 9 + 1), (10_000, 20_000, 3), (0, 1500, 2)]
)
def test_the_checkpoints_kept_are_the_last_the_milestones_and_the_best(first, last, kept):
    assert checkpoints_kept(first, last, Cadence()) == kept


def test_a_sweep_costs_what_its_trials_cost(offline):
    base = "owt", *settings(train__steps=1000, objective__curriculum__steps=500)
    space = "{space: {model.blocks: [6, 24]}, seeds: [0, 1, 2]}"
    sweep = offline.json("plan", *base, *settings(sweep=space))
    alone = [
        offline.json("plan", *base, "--workers", 1, *settings(model__blocks=blocks)) for blocks in (6, 24)
    ]
    hours = [next(task["gpu_hours"] for task in plan["tasks"] if task["kind"] == "train") for plan in alone]
    assert [task["kind"] for task in sweep["tasks"]] == ["prepare"] * 2 + ["train"] * 6 + ["report"]
    assert sweep["cost"]["gpu_hours"] == pytest.approx(3 * sum(hours))
    assert sweep["tokens"]["train"] == 6 * 1000 * 512 * 1024
    assert sweep["memory"]["peak_bytes"] == alone[1]["memory"]["stages"][0]["bytes"]
