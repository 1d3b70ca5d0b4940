"""lm-eval, on tasks in local files."""

import importlib.util
import json
from pathlib import Path

import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import duo_scale
from duo_scale.config.recipe import HarnessSettings
from duo_scale.errors import UserError
from duo_scale.evaluation.harness import sampling_for
from duo_scale.registry.results import HarnessResult
from tests.data.preparing import write_records
from tests.workbench import sentences, settings

LAST_WORD = {
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
}
TASKS = {
    "last_word": {**LAST_WORD, "output_type": "loglikelihood"},
    "choice": {
        **LAST_WORD,
        "output_type": "multiple_choice",
        "doc_to_choice": ["noise.", "the teacher."],
        "doc_to_target": 0,
    },
    "whole": {"doc_to_text": "", "doc_to_target": "{{text}}", "output_type": "loglikelihood_rolling"},
    "go_on": {
        **LAST_WORD,
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["s"], "max_gen_toks": 5, "do_sample": False},
    },
}


def write_tasks(folder):
    data = write_records(folder / "texts.jsonl", [{"text": each} for each in sentences(8, seed=5)])
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        whole = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **task}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(whole))
    return [str(folder / f"{name}.yaml") for name in TASKS]


def answers(model, tasks):
    manager = TaskManager(include_defaults=False)
    found = lm_eval.evaluate(model, manager.load(tasks), bootstrap_iters=0)
    return {
        name: [each for doc in found["samples"][name] for each in doc["filtered_resps"]] for name in TASKS
    }


def test_a_transformer_scores_as_it_does_through_the_hugging_face_backend(bench):
    bench.train(*settings(objective__kind="ar", data__length=96, train__steps=40))
    bench.json("export", "tiny", "--out", folder := bench.folder / "exported")
    tasks, options = (
        write_tasks(bench.folder),
        {"backend": "causal", "device": "cpu", "trust_remote_code": True},
    )
    ours = answers(duo_scale.load("tiny", bench.root).for_lm_eval(), tasks)
    # Every row of ours begins with BOS. Before a whole document, lm-eval puts one of its own.
    theirs = answers(HFLM(str(folder), add_bos_token=True, max_length=95, **options), tasks)
    theirs["whole"] = answers(HFLM(str(folder), max_length=95, **options), tasks)["whole"]
    assert ours["go_on"] == theirs["go_on"] and any(ours["go_on"])
    for name in ("last_word", "choice"):
        assert [*sum(ours[name], ())] == pytest.approx([*sum(theirs[name], ())], abs=1e-4)
    assert ours["whole"] == pytest.approx(theirs["whole"], abs=1e-3)


def test_a_model_of_pairs_is_asked_as_it_was_trained(bench):
    records = [{"prompt": prompt, "response": response} for prompt, response in ("ay", "bn")]
    data = write_records(bench.folder / "pairs.jsonl", records * 20)
    changes = settings(data__train=data, data__tokenizer="bytes", data__length=40, objective__kind="ar")
    bench.train(*changes, *settings(train__steps=60, train__lr=0.03, model__dropout=0, train__ema=0.5))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(bench.folder / "cache")}
    task = {"task": "choice", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_choice": ["y", "n"], "fewshot_split": "test"}
    task |= {"doc_to_text": "{{prompt}}", "doc_to_target": "{{response}}"}
    (file := bench.folder / "choice.yaml").write_text(yaml.safe_dump(task))
    found = bench.json("lm-eval", "tiny", file)
    assert found["form"] == "pair" and found["tasks"]["choice"]["metrics"]["acc"][0] == 1

    model = duo_scale.load("tiny", bench.root)

    def first_document(**options):
        manager = TaskManager(include_defaults=False)
        outcome = lm_eval.simple_evaluate(
            model.for_lm_eval(),
            tasks=[str(file)],
            task_manager=manager,
            limit=1,
            bootstrap_iters=0,
            **options,
        )
        (sample,) = outcome["samples"]["choice"]
        return sample["arguments"][0][0], [score for score, _ in sample["filtered_resps"]]

    def scores_after(prompt):
        return pytest.approx([each.log_likelihood for each in model.score_each(["y", "n"], prompts=prompt)])

    assert first_document() == ("a", scores_after("a"))
    chat, scores = first_document(num_fewshot=1, apply_chat_template=True, fewshot_as_multiturn=True)
    assert chat in ("user: a\nassistant: y\nuser: a", "user: b\nassistant: n\nuser: a")
    assert scores == scores_after(chat)

    # What an earlier release stored names no form.
    run = bench.registry.get("tiny")
    (result,) = run.results(HarnessResult)
    spaced = {"settings": HarnessSettings(), "metrics": {"acc": (0.4321, None)}}
    run.add_result("earlier", result.model_copy(update=spaced))
    sheet = Path(bench.json("report")["results"]).read_text()
    assert "acc,1.0" in sheet and "0.4321" not in sheet

    # The model card has the results of its own checkpoint.
    run.add_result("other-step", result.model_copy(update={"step": 4, "metrics": {"acc": (0.1234, None)}}))
    bench.json("export", "tiny", "--out", bench.folder / "out")
    card = (bench.folder / "out/README.md").read_text("utf-8")
    assert "| choice | acc | 1 | 40 | 0 | seed 0, form pair, float32" in card
    assert "0.4321" not in card and "0.1234" not in card and "not been evaluated" not in card


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "top_k": 40}, {"num_beams": 4}, {"repetition_penalty": 1.2}, {"max_length": 9}],
)
def test_a_generation_setting_that_would_be_dropped_is_refused_by_name(options):
    with pytest.raises(UserError, match=list(options)[-1]):
        sampling_for(options, ["a"], HarnessSettings())


@pytest.mark.parametrize(
    "options", [{"top_k": 40}, {"do_sample": True, "top_k": 1}, {"num_beams": 1, "repetition_penalty": 1.0}]
)
def test_generation_settings_that_amount_to_greedy_decoding_are_heeded(options):
    assert sampling_for(options, ["a"], HarnessSettings()).temperature == 0


def test_the_command_stores_each_task_for_the_report_and_redoes_nothing(bench):
    bench.train()
    tasks = write_tasks(bench.folder)
    command = "lm-eval", "tiny", *tasks, "--draws", 4, "--steps", 2, "--limit", 5
    refused = bench.run(*command)
    assert refused.code == 2 and "may lose their start" in refused.err
    command = *command, "--max-too-long", 1
    found = bench.json(*command)
    assert found["tasks"]["choice"]["prompts_cut"] > 0 == found["tasks"]["whole"]["prompts_cut"]
    assert found["is_bound"] and found["tasks"].keys() == TASKS.keys()
    assert (
        found["tasks"]["last_word"]["documents"] == 5
        and found["tasks"]["last_word"]["metrics"]["perplexity"][0] > 1
    )
    launches = len(bench.registry.root.list("launches"))
    again = bench.run(*command)
    assert "lower bound" in again.out and len(bench.registry.root.list("launches")) == launches
    assert len(bench.registry.get("tiny").results(HarnessResult)) == 4

    bench.json("report")
    page, sheet = (Path(bench.root, f"report.{each}").read_text() for each in ("html", "csv"))
    assert "a bound: 4 draws, 2 steps" in page and "the first 5 (prompts that lost their start" in page
    assert json.dumps(found["tasks"]["whole"]["metrics"]["bits_per_byte"][0]) in sheet
    planned = bench.json("plan", bench.recipe, *(part for each in tasks for part in ("--lm-eval", each)))[
        "tasks"
    ]
    assert [task["flops"] > 0 for task in planned if task["kind"] == "score"] == [True] * 4

    Path(tasks[0]).write_text(Path(tasks[0]).read_text().replace("texts.jsonl", "gone.jsonl"))
    broken = bench.run("lm-eval", "tiny", tasks[0])
    assert broken.code == 2 and "gone.jsonl" in broken.err


@pytest.mark.parametrize(
    ("command", "package"),
    [(["lm-eval", "tiny", "a"], "lm-eval"), (["judge", "tiny", "--metric", "mauve"], "mauve-text")],
)
def test_a_missing_package_is_answered_with_the_command_that_installs_it(
    reproduced, monkeypatch, command, package
):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name in ("mauve", "lm_eval") else find(name, *rest),
    )
    outcome = reproduced.run(*command)
    assert outcome.code == 2 and f"-m pip install '{package}>=" in outcome.err
