"""`compare`: on runs that were really trained, and its refusals on roots of records alone."""

import dataclasses
import json
import math

import numpy as np
import pytest
from scipy import stats

import duo_scale
from duo_scale.registry.launches import Launch
from duo_scale.registry.results import BoundResult
from duo_scale.report.sections import Report
from duo_scale.report.variants import variants_of
from tests.report.roots import Root
from tests.workbench import Workbench, sentences, settings

QUICK = settings(train__steps=4, objective__curriculum="null", cadence__checkpoint_every=2)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("study")) as bench:
        for seed in range(3):
            bench.train("--name", f"slow-{seed}", *QUICK, *settings(seed=seed, train__lr=0.001))
            bench.train("--name", f"quick-{seed}", *QUICK, *settings(seed=seed, train__lr=0.03))
        yield bench


def test_seeds_are_grouped_and_paired_and_scored_only_once(study):
    alone = study.json("evaluate", "slow-1")
    found = study.json("compare", "slow-*", "quick-2", "quick-0", "quick-1")
    slow, quick = found["groups"]
    assert (slow["refs"], quick["seeds"]) == (["slow-0@4", "slow-1@4", "slow-2@4"], [2, 0, 1])
    assert slow["nll_by_seed"][1] == alone["nll"] and slow["tokens_trained"] == 4 * 7 * 12
    assert len(study.registry.get("slow-1").result_keys(BoundResult)) == 1

    (difference,) = found["differences"]
    expected = stats.ttest_rel(np.roll(quick["nll_by_seed"], -1), slow["nll_by_seed"]).confidence_interval()
    low, high = difference["interval"]
    assert difference["nll"] == pytest.approx(quick["nll"] - slow["nll"])
    # The error of rows and noise comes on top of the seeds'.
    assert low < expected.low < expected.high < high
    assert (difference["seeds"], difference["training"], difference["scoring"]) == (3, "paired", "paired")
    assert difference["settings"] == {"train.lr": [0.03, 0.001]} and found["notes"] == []

    launches = study.registry.root.list("launches")
    again = duo_scale.compare("slow-*", ["quick-2", "quick-0", "quick-1"], root=study.root)
    assert json.loads(json.dumps(dataclasses.asdict(again))) == found
    assert study.registry.root.list("launches") == launches
    headline, *_, header, setting = str(again.differences[0]).splitlines()
    assert "recipe of quick-2" in headline and "that of slow-0" in headline
    assert header.split() == ["setting", "quick-2", "slow-0"]
    assert setting.split() == ["train.lr", "0.03", "0.001"]

    # The report takes quick-0 as its baseline, so it has the same interval the other way round.
    (section,) = Report(study.registry, ["slow-*", "quick-*"]).sections
    in_report = section.rivals[0].rows[-1].cells[1].spans[0].text
    assert in_report == f"{-difference['nll']:+.3f} ({-high:+.3f} to {-low:+.3f})"


def test_a_name_that_is_as_close_to_several_runs_is_offered_them_all(study):
    assert "did you mean quick-0 or quick-1 or quick-2?" in study.run("compare", "slow-0", "quick").err


def test_one_seed_says_what_its_interval_leaves_out_and_pairing_narrows_it(study):
    result = duo_scale.compare("slow-0", "quick-0", root=study.root)
    (difference,) = result.differences
    stderrs = [duo_scale.evaluate(run, root=study.root).stderr for run in ("slow-0", "quick-0")]
    low, high = difference.interval
    assert high - low < math.hypot(*stderrs)
    assert "covers only rows and noise, not training" in str(result)
    assert "slow-0 has other seeds, which count if you name them: slow-1, slow-2." in result.notes
    assert study.run("compare", "slow-0", "quick-0").out == f"{result}\n"


def test_budgets_and_seeds_that_differ_are_named_on_given_text(study):
    text = study.folder / "other.txt"
    text.write_text("\n".join(sentences(9, seed=1)), "utf-8")
    found = study.json("compare", "slow-*", "slow-[01]@2", "--data", text)
    assert [group["name"] for group in found["groups"]] == ["slow-0@4", "slow-0@2"]
    notes = "\n".join(found["notes"])
    assert "budgets differ: slow-0@2 had 168 tokens in 2 steps, and slow-0@4 336 in 4" in notes
    assert "slow-2 is left out of the difference, as neither slow-0@2 nor" in notes
    assert found["text"].endswith("other.txt") and found["differences"][0]["seeds"] == 2


def test_two_versions_of_a_plug_in_are_two_models_and_the_launch_carries_both(study):
    plugin = study.folder / "scaled.py"
    for weight in 1, 2:
        plugin.write_text(
            "from duo_scale import ext\n"
            "@ext.register('scaled')\n"
            "class Scaled(ext.UniformDiffusion):\n"
            "    def loss(self, model, batch):\n"
            "        total, rows = super().loss(model, batch)\n"
            f"        return {weight} * total, rows\n"
        )
        changes = settings(plugins=[str(plugin)], objective="{kind: scaled}", train__steps=2)
        study.train("--name", f"scaled-{weight}", *changes)
    root = study.registry.root
    earlier = set(root.list("launches"))
    assert list(study.json("compare", "scaled-*")["differences"][0]["settings"]) == ["objective.plugin"]
    (launch,) = set(root.list("launches")) - earlier
    assert len(Launch.find(root, launch).record.plugins) == 2


def test_a_fine_tune_is_described_by_the_names_of_its_start_and_text(study):
    text = study.folder / "poems.txt"
    text.write_text("\n".join(sentences(40, seed=2)), "utf-8")
    data = settings(data__train=text, data__tokenizer="run:slow-0", init_from="slow-0", train__lr=0.001)
    study.train("--name", "tuned", *QUICK, *data)
    assert "held out different text" in study.run("compare", "slow-0", "tuned").err
    found = study.json("compare", "slow-0", "tuned", "--data", text, "--rows", 4)
    assert found["differences"][0]["settings"] == {"start": ["slow-0@4", None]}
    assert found["groups"][1]["tokens_trained"] == 2 * found["groups"][0]["tokens_trained"]
    assert "tuned and slow-0 were trained on different text." in found["notes"]
    variants = variants_of(Report(study.registry, ["slow-0", "tuned"]).models)
    assert {variant.label for variant in variants} == {
        "Duo (on corpus.txt)",
        "Duo (on poems.txt, from slow-0@4)",
    }


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("records")) as bench:
        root = Root(bench.root)
        root.train("owt")
        root.train("again")
        root.train("second", "owt", "seed=2")
        root.train("short", "owt", "data.length=128")
        root.train("lm1b", "lm1b")
        root.train("wiki", "owt", "data.train=hub:some/wiki")
        root.distil(root.train("fast", "owt-fast", "distill.rounds=1"))
        root.train("theirs", imported="theirs.ckpt")
        root.train("others", imported="others.ckpt")
        yield bench


@pytest.mark.parametrize(
    "refs, reason",
    [
        ("owt", "needs two models, and got owt@1000000"),
        ("owt second", "differ only in their seeds"),
        ("owt again fast", "owt and again have the same settings and seed"),
        ("owt short", "rows have 1024 and 128 tokens"),
        ("owt lm1b", "data.tokenizer=run:owt"),
        ("owt wiki", "held out different text"),
        ("owt fast-mm1", "fast-mm1 was distilled with moment matching"),
        ("theirs others", "all imported"),
        ("owt openai-community/gpt2", "--rows-of"),
        ("owt fats", "did you mean fast?"),
        ("owt idea*", "matches 'idea*'"),
    ],
)
def test_what_does_not_compare_is_refused_before_any_work(records, refs, reason):
    outcome = records.run("compare", *refs.split())
    assert outcome.code == 2 and reason in outcome.err
    assert records.registry.root.list("launches") == []
