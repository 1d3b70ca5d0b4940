import contextlib
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import duo_scale
from duo_scale.backends.local import LocalBackend
from duo_scale.backends.ray.backend import RayBackend
from duo_scale.registry.weights import weights_sha256
from tests.workbench import flip_a_byte, sentences, settings


@pytest.fixture
def copied(reproduced, bench):
    """A moved root works as it is."""
    shutil.copytree(reproduced.root, bench.root)
    return bench


@contextlib.contextmanager
def no_workers():
    """One mock in place of both backends."""
    launch = mock.Mock()
    with mock.patch.object(LocalBackend, "start", launch), mock.patch.object(RayBackend, "start", launch):
        yield launch


def refusal(bench, *arguments):
    with no_workers() as launch:
        outcome = bench.run(*arguments)
    assert (outcome.code, outcome.out, launch.called) == (2, "", False), outcome.err
    return outcome.err.splitlines()[-1]


def snapshot(root):
    """Every file but the index of launches, which any reader may bring up to date."""
    files = [path for path in Path(root).rglob("*") if path.is_file() and path.name != "launches.json"]
    return {path: path.stat().st_mtime_ns for path in files}


def test_run_again_it_redoes_nothing(reproduced):
    reproduced.run("report")
    before = snapshot(reproduced.root)
    with no_workers() as launch:
        assert reproduced.json("reproduce", reproduced.recipe) == reproduced.outcome
    assert not launch.called and snapshot(reproduced.root) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (settings(trian__steps=3), "unknown key trian (did you mean train?)"),
        (settings(objective__curriculum__window__gamma="[-40, -2]"), "is impossible with 283 tokens"),
        (settings(distill__window__t="[1.0e-9, 0.5]"), "is impossible with 283 tokens"),
        (settings(data__tokenizer="bpe:10"), "257 or more"),
        (settings(data__hold_out=500), "leaves nothing to train on"),
        (settings(data__length=5000), "too few for one row"),
        (["--data", "no-such-file.txt"], "no-such-file.txt"),
        (["--root", "ftp://localhost/x"], "use a folder or an s3:// URL"),
    ],
)
def test_mistakes_are_refused_before_any_worker_starts(bench, changes, message):
    assert message in refusal(bench, "reproduce", bench.recipe, *changes)
    assert bench.registry.runs() == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (settings(train__lr=0.02), "train.lr was 0.01 and is now 0.02"),
        (settings(objective__curriculum__tau=0.1), "objective.curriculum.tau was 0.05"),
        (settings(distill__kl="teacher-student"), "run tiny-dcd1 already exists"),
        (settings(data__hold_out=0.2), "training data was"),
        (["--name", "tiny-dcd1"], "distillation round was 1"),
    ],
)
def test_a_changed_recipe_under_an_existing_name_is_refused(copied, changes, message):
    assert message in refusal(copied, "reproduce", copied.recipe, *changes)


def test_changed_text_is_refused_and_moved_or_deleted_text_is_not(bench):
    first = bench.train("--until", 4)
    text = bench.text.read_text()
    bench.text.write_text("Another first line.\n" + text)
    assert "training data was" in refusal(bench, "train", bench.recipe)
    (bench.folder / "moved.txt").write_text(text)
    assert bench.train("--until", 4, *settings(data__train=bench.folder / "moved.txt")) == first
    bench.text.unlink()
    assert bench.train(*settings(cadence__log_every=1, resources__micro_batch=7))["finished"]


def test_a_tokenizer_that_does_not_match_the_data_is_refused(copied):
    other, out = copied.folder / "other.txt", copied.folder / "prepared"
    other.write_text("\n".join(sentences(200)).upper())
    copied.json("prepare", other, "--out", out, "--tokenizer", "bpe:290", "--length", 12)
    for command in (
        ("train", copied.recipe, "--data", out),
        ("train", copied.recipe, "--name", "new", *settings(data__validation=out)),
        ("distill", copied.recipe, "--teacher", "tiny", "--name", "new", "--data", other),
        ("evaluate", "tiny", "--data", out),
    ):
        assert "the tokenizer does not match the data" in refusal(copied, *command)
    assert copied.train("--data", out, *settings(data__tokenizer="bpe:290"))["ref"] == "tiny-prepared@12"


def test_distilling_on_other_text_is_told_the_teachers_tokenizer_and_length(copied):
    other = copied.folder / "other.txt"
    other.write_text("\n".join(sentences(200, seed=1)).upper())
    command = "distill", copied.recipe, "--teacher", "tiny", "--name", "new", "--data", other, "--on", "local"
    tokenizer = refusal(copied, *command).partition("Set data.tokenizer to ")[2].strip()
    outcome = copied.run(*command, *settings(data__tokenizer=tokenizer, data__length=10, distill__rounds=1))
    assert outcome.code == 0 and "rows of 12 tokens, and is asked to teach rows of 10" in outcome.err


def test_a_round_keeps_the_teacher_it_was_pinned_to(bench):
    bench.train("--until", 4)
    assert bench.distill("--teacher", "tiny", "--until", 1)["ref"] == "tiny-4-dcd1@1"
    bench.distill("--teacher", "tiny", "--name", "tiny")
    assert "teacher was tiny@4 and is now tiny@12" in refusal(bench, "reproduce", bench.recipe)
    bench.train(*settings(cadence__keep=1))
    assert "teacher was tiny@4" in refusal(bench, "distill", bench.recipe, "--teacher", "tiny")
    assert bench.distill("--teacher", "tiny@4")["ref"] == "tiny-4-dcd2@8"


def test_a_new_run_can_start_from_a_checkpoint(copied):
    fork = "--name", "fork", *settings(start_from="tiny@8")
    assert "the same network" in refusal(copied, "train", copied.recipe, *fork, *settings(model__blocks=1))
    assert "must be above" in refusal(copied, "train", copied.recipe, *fork, *settings(train__steps=8))
    assert copied.train(*fork)["weights_sha256"] == weights_sha256(copied.weights("tiny"))
    assert (
        copied.train("--name", "longer", *settings(start_from="fork@12", train__steps=13))["ref"]
        == "longer@13"
    )
    assert "from tiny@8" in copied.run("registry", "show", "longer").out


def test_a_damaged_result_is_worked_out_again(copied):
    evaluate = "evaluate", "tiny", *settings(resources__precision="float32")
    expected, store = copied.json(*evaluate), copied.registry.get("tiny").store
    for name in store.list("bound"):
        flip_a_byte(store, f"bound/{name}")
    assert copied.run("report").code == 0 and copied.json(*evaluate) == pytest.approx(expected)
    assert len(json.loads(copied.run("registry", "verify", "--json").out)["damage"]) == 1


def test_running_out_of_gpu_memory_names_the_remedy(bench):
    with mock.patch("duo_scale.models.dit.DiT.forward", side_effect=torch.OutOfMemoryError):
        outcome = bench.run("train", bench.recipe, "--on", "local")
    assert outcome.code == 1 and "resources.micro_batch" in outcome.err


def test_show_follows_a_student_back_to_its_data(reproduced):
    shown = reproduced.json("registry", "show", "tiny-dcd2")
    assert [each["ref"] for each in shown["lineage"]] == ["tiny-dcd2@8", "tiny-dcd1@4", "tiny@12"]
    parameters = sum(each.numel() for each in reproduced.weights("tiny").values())
    assert [each["parameters"] for each in shown["lineage"]] == [parameters] * 3
    assert shown["parent_weights"]["weights_sha256"] == weights_sha256(
        reproduced.weights("tiny-dcd1", "model")
    )
    assert shown["weights_sha256"] == weights_sha256(load_file(shown["safetensors"]))
    assert shown["recipe"]["train"]["betas"] == [0.9, 0.999] and shown["code_version"].startswith(
        duo_scale.__version__
    )
    text = reproduced.run("registry", "show", "tiny-dcd2").out
    assert (
        text.index("taught by tiny@12")
        < text.index(shown["train_data"]["fingerprint"][:12])
        < text.index("corpus.txt")
    )


def test_status_list_and_references(bench):
    assert bench.json("status") == {"runs": [], "launches": []} and "no runs" in bench.run("status").out
    bench.train("--until", 9)
    (status,) = bench.json("status")["runs"]
    assert (status["state"], status["step"], status["checkpoints"]) == ("unfinished", 9, [4, 8, 9])
    (Path(bench.root) / "runs/broken").mkdir()
    (broken := Path(bench.root) / "runs/broken/run.json").write_text("{")
    for command in ("status", "report"):
        assert (outcome := bench.run(command)).code == 0 and "without that run" in outcome.err
    broken.unlink()
    assert "4 8 9" in bench.run("registry", "list").out and "9/12" in bench.run("status").out
    bounds = {
        step: bench.json("registry", "show", f"tiny@{step}")["metrics"]["validation_nll"] for step in (8, 9)
    }
    assert bench.json("registry", "show", "tiny@best")["step"] == min(bounds, key=bounds.get)
    assert "one of the steps 4, 8, 9" in refusal(bench, "sample", "tiny@5")
    assert "did you mean tiny?" in refusal(bench, "evaluate", "tinny")
    assert "no run '../root'" in refusal(bench, "registry", "show", "../root")


def test_evaluate_agrees_with_validation_and_takes_plain_text(copied):
    same_rows = copied.json("evaluate", "tiny", "--rows", 9)
    assert same_rows["nll"] == pytest.approx(
        copied.registry.get("tiny").history[-1]["validation_nll"], rel=1e-6
    )
    assert (same_rows["tokens"], same_rows["ppl"]) == (9 * 12, math.exp(same_rows["nll"]))
    text = copied.json("evaluate", "tiny@8", "--data", copied.text, "--protocol", "strict")
    assert text["ref"] == "tiny@8" and text["tokens"] > 3000 and 0 < text["stderr"] < 1


def test_the_command_line_and_the_python_api_draw_the_same_samples(copied):
    lines = copied.run(
        "sample", "tiny-dcd2", "--steps", 3, "--count", 2, "--prompt", "the noise", "--json"
    ).out
    printed = [json.loads(line) for line in lines.splitlines()]
    model = duo_scale.load("tiny-dcd2", copied.root, device="cpu")
    samples = model.sample(steps=3, count=2, prompt="the noise")
    assert [(each.text, each.tokens) for each in samples] == [
        (each["text"], each["tokens"]) for each in printed
    ]
    assert all(each.text.startswith("<|endoftext|>the noise") and len(each.tokens) == 12 for each in samples)
    assert printed[0]["network_calls"] == 4 and samples[0] != samples[1]
    assert (
        model.sample(steps=3, prompt="the noise")
        == samples[:1]
        != model.sample(steps=3, prompt="the noise", seed=1)
    )
    long = copied.json("sample", "tiny", "--prompt", "x y " * 20, "--steps", 2)
    assert long["text"].startswith("<|endoftext|>" + "x y " * 20) and long["network_calls"] == 3


def test_the_api_scores_familiar_text_better_than_strange_text(reproduced):
    model = duo_scale.load("tiny", reproduced.root, device="cpu")
    familiar, strange = model.score(sentences(10, seed=1)), model.score("QZXJ#%" * 20)
    assert familiar.nll + 3 * familiar.stderr < strange.nll and strange.tokens == 12 * 12
    assert model.score("a", protocol="strict").tokens == 3
    for mistake in (
        lambda: model.score(""),
        lambda: model.sample(steps=0),
        lambda: duo_scale.load("x", reproduced.root),
    ):
        with pytest.raises(duo_scale.DuoScaleError):
            mistake()


def test_the_report_shows_both_bounds_and_keeps_text_as_text(reproduced, bench):
    page, outcome = Path(reproduced.outcome["report"]).read_text(), reproduced.outcome
    assert f"<b>{outcome['ppl']:.1f}</b>" in page and f"<b>{math.exp(outcome['unigram_nll']):.1f}</b>" in page
    assert page.count("<img") == 4 and "http://" not in page and "https://" not in page
    odd = bench.text.rename(bench.folder / "<i>$(x) 'y'.txt")
    assert bench.train("--data", odd, "--until", 2)["ref"] == "tiny-i-x-y@2"
    page = Path(bench.json("report", "--out", bench.folder / "copy.html")["report"]).read_text()
    assert "&lt;i&gt;$(x)" in page and "<i>" not in page and "Not evaluated yet" in page


def test_help_needs_no_torch_and_local_training_needs_no_ray(bench):
    def loaded(*arguments):
        script = "import sys\nfrom duo_scale.cli.main import main\ntry: main()\nfinally: print(*sys.modules)"
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        )
        return set(done.stdout.split())

    assert "torch" not in loaded("train", "--help")
    modules = loaded("train", bench.recipe, "--on", "local", "--root", bench.root, "--until", "1")
    assert "torch" in modules and not {"ray", "datasets", "transformers"} & modules
