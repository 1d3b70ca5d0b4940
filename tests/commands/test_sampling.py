"""Long text, watching, frontiers and the metrics of samples, as a user meets them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import duo_scale
from duo_scale.evaluation.metrics import Mauve, Repetition, Samples
from duo_scale.registry.results import MetricResult, RealTextResult
from tests.data.preparing import write_records
from tests.methods.test_contract import LENGTH, on_repeated_words
from tests.report.roots import words_in
from tests.workbench import CROSS_ENTROPY, settings

BRIEF = settings(train__steps=4, distill="null")


@pytest.mark.parametrize("kind", ["duo", "mdlm", "ar"])
def test_a_sliding_window_carries_the_text_on_beyond_the_row(bench, kind):
    """Every row of the training text is one word repeated, so a window must go on with the word before."""
    # The paper's loss leaves so small a Duo unsure of a row's last word.
    loss = CROSS_ENTROPY * (kind == "duo")
    bench.train(*on_repeated_words(bench), *settings(objective__kind=kind), *loss)
    model = duo_scale.load("tiny", bench.root)
    if kind == "mdlm":
        row = model.encode("b b b b b b")
        p = model.probabilities([*row[:3], model.mask, *row[4:]])
        assert p.argmax(-1).tolist() == row and p[2].max() == 1 > p[3].max()
    (long,) = model.sample(prompt="a " * 20 + "c " * 5, new_tokens=30, temperature=0)
    assert long.text.split()[1:] == ["a"] * 20 + ["c"] * 35
    (usual,) = model.sample(prompt="b " * 20, temperature=0)
    assert usual.text.split()[1:] == ["b"] * (20 + (LENGTH - 2) // 2)
    answers = model.sample(prompts=["d d", "a " * 9], new_tokens=2, temperature=0)
    assert [each.text for each in answers] == ["d d", "a a"]
    one_row, longer = (
        model.sample(count=3, prompt="a", seed=3, temperature=5, **each) for each in ({}, {"new_tokens": 20})
    )
    assert [each.tokens[:-1] for each in one_row] == [each.tokens[: LENGTH - 1] for each in longer]
    if kind != "ar":
        (filled,) = model.sample(infill="a a a {1} a a a a a a b b b b b b {2} b", temperature=0)
        assert "".join(filled.text.split()[1:]) == "a" * 10 + "b" * 9


@pytest.mark.parametrize(("kind", "sampler"), [("duo", "psi"), ("mdlm", "remdm"), ("sedd-absorb", "remdm")])
def test_what_is_watched_is_the_sample_that_the_command_gives(bench, kind, sampler):
    bench.train(*BRIEF, *settings(objective__kind=kind))
    options = "sample", "tiny", "--steps", 5, "--sampler", sampler, "--temperature", 0.8
    stored, watched = bench.json(*options), bench.run(*options, "--watch")
    states = duo_scale.load("tiny", bench.root).denoise(steps=5, sampler=sampler, temperature=0.8)
    assert (
        len(states) == stored["network_calls"] == 6
        and states[-1].tokens == stored["tokens"] != states[0].tokens
    )
    assert ("░" in states[0].text) == (kind != "duo") and "░" not in states[-1].text
    assert (
        watched.out == bench.run(*options).out
        and watched.err.startswith("   1  ")
        and "\n   6  " in watched.err
    )
    assert (
        "does not suit" in bench.run("sample", "tiny", "--sampler", "remdm" if kind == "duo" else "psi").err
    )


def test_repetition_is_the_share_of_ngrams_seen_before():
    rows = Samples([], [[1, 2, 1, 2, 1], [1, 2, 3, 4], [7]])
    assert Repetition(n=2).measure(rows) == [0.5, 0, 0]


def test_mauve_tells_a_distribution_from_another_and_not_from_itself():
    first, second, other = np.random.default_rng(0).normal(size=(3, 500, 4)) + np.eye(4)[[0, 0, 1], None] * 4
    same, apart = (Mauve().measure(Samples([], [], each, Samples([], [], first))) for each in (second, other))
    assert same > 0.9 and apart < 0.1


@pytest.fixture
def mauve_of_few(monkeypatch):
    """Lets a test of how the figure is stored and shown take it on a handful of samples."""
    monkeypatch.setattr(Mauve, "least_samples", 2)


FRONTIER = settings(
    evaluate="{sample_steps: [2, 3], samples: 12, judge: 'builtin:ar', samplers: [psi], "
    "metrics: [mauve, repetition], frontier: {temperatures: [0.02, 0.1, 1], sample_steps: [3]}}"
)


def test_one_setting_gives_frontiers_with_real_text_and_plan_prices_them(bench, mauve_of_few):
    def planned():
        tasks = bench.json("plan", bench.recipe, *BRIEF, *FRONTIER)["tasks"]
        return [task for task in tasks if task["kind"] in ("sample", "judge")]

    # Duo has 2 + 2 sets for each of two samplers, and the Transformer 2 + 2. Each is judged, and has a MAUVE.
    assert [task["gpu_hours_left"] > 0 for task in planned()] == [True] * (3 * 12 + 1)
    bench.json("reproduce", bench.recipe, "--on", "local", *BRIEF, *FRONTIER)
    assert {task["state"] for task in planned()} == {"done"}
    run = bench.registry.get("tiny")
    assert [each.count for each in run.results(RealTextResult)] == [12]
    assert {(each.metric.kind, each.judge) for each in run.results(MetricResult)} == {
        ("mauve", "tiny-ar@4"),
        ("repetition", None),
    }
    page = Path(bench.root, "report.html").read_text()
    assert {"real text", "Duo, sampler psi (schedule cap)"} <= words_in(page)
    assert "at the entropy of real text" in page and "after network call 4 of 4" in page

    command = "judge", "tiny", "--judge", "tiny-ar", "--steps", 3, "--count", 12, "--frontier", "--json"
    command += ("--set", "resources.precision=float32")
    outcome = bench.run(*command, *(f"--temperature={each}" for each in (0.02, 0.1, 1)), "--metric", "mauve")
    *drawn, real = map(json.loads, outcome.out.splitlines())
    assert (
        "Nothing to do" in outcome.err
        and [each["temperature"] for each in drawn] == [0.02, 0.1, 1]
        and real["ref"] is None
    )
    pairs = write_records(bench.folder / "pairs.jsonl", [{"prompt": "a", "response": "the"}])
    assert "give plain text" in bench.run(*command, "--data", pairs).err
    assert "at least 3" in bench.run(*command, "--top-p", 0.9, "--top-p", 1).err
    assert "float32</small>" not in page and "(float32)" not in page
    assert "needs a judge" in bench.run("plan", bench.recipe, "--set", "evaluate.frontier={}").err


@pytest.mark.slow
def test_it_is_all_the_same_on_two_workers(bench, mauve_of_few):
    bench.train(*BRIEF)
    bench.train(*BRIEF, *settings(objective__kind="ar"), "--name", "ar")
    items = [{"prompt": "the " * count, "response": "teacher"} for count in (1, 2, 9)]
    file = write_records(bench.folder / "items.jsonl", items)
    commands = [
        (
            "judge",
            "tiny",
            "--judge",
            "ar",
            "--steps",
            2,
            "--count",
            7,
            "--sampler",
            "psi",
            "--metric",
            "mauve",
        ),
        # One worker's answers take more calls than the other's.
        ("sample", "ar", "--prompts", file, "--new-tokens", 14),
        ("score", "tiny", "--data", file, "--draws", 4, "--max-too-long", 1),
    ]
    found = []
    for workers in (1, 2):
        outcomes = [bench.run(*command, "--on", "local", "--workers", workers) for command in commands]
        assert [each.code for each in outcomes] == [0, 0, 0], [each.err for each in outcomes]
        scores = [json.loads(line)["log_likelihood"] for line in outcomes[2].out.splitlines()]
        found.append((outcomes[0].out, outcomes[1].out, pytest.approx(scores, rel=1e-5) if found else scores))
        for folder in ("samples", "quality", "metric", "item-scores"):
            for results in Path(bench.root).glob(f"runs/*/{folder}"):
                shutil.rmtree(results)
    assert found[0] == found[1]
