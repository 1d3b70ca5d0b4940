"""Runs of plug-ins whose code exists nowhere, so a report that tried to load it would fail."""

import html
import subprocess
import sys
from pathlib import Path

import pytest

from duo_scale.config.recipe import Recipe
from duo_scale.markdown import escape
from duo_scale.recipes.load import load_recipe
from duo_scale.report.page import MARKDOWN, write_report
from tests.report.roots import words_in

PLUGIN, SHORT = "idea.py@" + "ab" * 32, "idea.py@abababababab"
PPL = "generative perplexity"


def choice(kind, plugin=PLUGIN, **settings):
    return {"kind": kind, "plugin": plugin, **settings}


def recipe(objective=None, model=None, **train):
    tree = load_recipe("owt").model_dump(mode="json")
    tree |= {"objective": objective or tree["objective"], "model": model or tree["model"]}
    return Recipe.model_validate({**tree, "train": tree["train"] | train, "plugins": [PLUGIN]})


def traits(title, process="uniform"):
    return {"title": title, "process": process, "distiller": None}


def test_an_unheard_of_method_has_its_own_rows_and_curves(root):
    # A plug-in may use the name of one of Duo's settings for something else.
    mine = root.train("mine", recipe(choice("mine", window=3)), method=traits("My idea", "hybrid"))
    for run, ppl in ((mine, 24.0), (root.train("owt"), 26.0)):
        root.score(run, ppl)
        root.sample(run, 8, 4 * ppl)
    own = root.cells(method="mine", seeds=1)
    assert [(cell["table"], cell["model"], cell["published"]) for cell in own] == [
        (table, "My idea", "") for table in "144"
    ]
    assert {cell["reasons"] for cell in own} == {"a method that the paper does not have"}
    assert root.cell(table=1, method="duo")["status"] == "comparable"
    page = Path(write_report(root.registry)).read_text("utf-8")
    figures = page.split('id="runs"')[0].split("<figure")[1:]
    assert ["My idea" in words_in(each) for each in figures] == [True, True, True, False, True]
    assert "Another process (hybrid)" in page
    assert f"objective mine from {SHORT}" in page and escape(SHORT) in root.store.read(MARKDOWN).decode()


@pytest.mark.parametrize(
    ("part", "label", "reason"),
    [
        ({"model": choice("conv", width=64)}, "Duo (model conv)", "other network: conv"),
        ({"optimizer": choice("lion")}, "Duo (optimizer lion)", "other training: optimizer lion"),
        ({"schedule": choice("wsd", decay=0.1)}, "Duo (schedule wsd)", "other training: schedule wsd"),
    ],
)
def test_a_replaced_part_is_named_and_not_comparable(root, part, label, reason):
    root.score(root.train("mine", recipe(**part)), 24.0)
    alone = root.cell(table=1, method="duo")
    assert (alone["model"], alone["status"]) == (label, "not comparable")
    assert alone["reasons"].startswith(reason) and SHORT in alone["reasons"]
    root.score(root.train("owt"), 26.0)
    statuses = {cell["model"]: cell["status"] for cell in root.cells(table=1, method="duo")}
    assert statuses == {"Duo": "comparable", label: "not comparable"}


def test_two_versions_of_a_plugin_do_not_share_a_row(root):
    for seed, plugin in enumerate((PLUGIN, "idea.py@" + "cd" * 32)):
        edited = recipe(optimizer=choice("lion", plugin)).model_copy(update={"seed": seed})
        root.score(root.train(f"mine-{seed}", edited), 24.0)
    first, second = (cell["model"] for cell in root.cells(table=1, seeds=1))
    assert SHORT in first and "idea.py@cdcdcdcdcdcd" in second


def test_each_sampler_has_its_own_row_and_claims_rest_on_the_methods_own(root):
    run = root.train("owt")
    student = root.train("owt-dcd1", teacher=run)
    root.sample(run, 8, 120.0)
    root.sample(student, 8, 60.0)
    for k, ppl in ((5, 30.0), (50, 70.0)):
        root.sample(run, 8, ppl, count=99, sampler=choice("top-k", k=k))
    assert {
        cell["model"]: (round(float(cell["ours"])), cell["published"], cell["status"], cell["sampler"][:5])
        for cell in root.cells(metric=PPL, seeds=1)
    } == {
        "Duo": (120, "121.02", "comparable", ""),
        "Duo with DCD, round 1": (60, "108.88", "comparable", ""),
        f"Duo, sampler top-k (k 5, {SHORT})": (30, "", "not comparable", "top-k"),
        f"Duo, sampler top-k (k 50, {SHORT})": (70, "", "not comparable", "top-k"),
    }
    rounds = root.report().sections[0].findings[0]
    assert rounds.rows[0].cells[2].spans[0].text.startswith("−50.0%")


def test_mauve_is_shown_only_on_enough_samples_and_apart_for_each_judge(root):
    run = root.train("owt", "owt")
    real = run.record.validation_data.model_copy(update={"rows": 200})
    for steps, count, rows, weights, value in [
        (8, 200, 200, "a", 0.1),
        (8, 200, 200, "b", 0.2),
        (16, 199, 200, "a", 0.3),
        (32, 200, 199, "a", 0.4),
    ]:
        about = {
            "judge": "./judge",
            "judge_sha256": 64 * weights,
            "data": real.model_copy(update={"rows": rows}),
        }
        root.measure(run, "mauve", value, about=about, steps=steps, count=count)
    assert sorted(cell["ours"] for cell in root.cells(table="Sample metrics")) == ["0.1", "0.2"]


def test_a_metric_is_averaged_over_seeds_as_it_stands(root):
    for seed, value in enumerate((0.001, 0.003)):
        run = root.train(f"owt-{seed}", "owt", f"seed={seed}")
        root.measure(run, choice("distinct", n=2), value, steps=8)
        root.measure(run, choice("distinct", n=2), 9.0, steps=8, count=2)
        root.measure(run, choice("distinct", n=2), 7.0, steps=8, count=99, prompt="a")
    root.measure(run, choice("distinct", n=3), 0.5, 0.1, steps=8, sampler=choice("top-k"))
    pooled, other = root.cells(table="Sample metrics")
    assert (pooled["metric"], pooled["steps"], pooled["seeds"]) == (f"distinct (n 2, {SHORT})", "8", "2")
    assert [float(pooled["ours"]), float(pooled["stderr"])] == pytest.approx([0.002, 0.001])
    assert (pooled["nats"], pooled["status"]) == ("", "measured")
    assert (other["sampler"], other["ours"], other["stderr"]) == (f"top-k ({SHORT})", "0.5", "0.1")
    page = Path(write_report(root.registry)).read_text("utf-8")
    assert "<strong>0.002</strong>" in page and "distinct" in words_in(page)


@pytest.mark.parametrize("text", ["=1+1 <i>[a](b) | *c*\n# $\\oops{$", "_hidden\x1b"])
def test_a_plugins_words_stay_text(root, text):
    mine = root.train("mine", recipe(choice("mine"), choice(text, **{text: text})), method=traits(text))
    for run in (mine, root.train("owt")):
        root.score(run, 30.0)
        root.sample(run, 8, 30.0, sampler=choice(text), judge="\udc80")
        root.measure(run, choice(text), 1.0, steps=8)
    page = Path(write_report(root.registry)).read_text("utf-8")
    assert "<i>" not in page and html.escape(text[:8]) in page
    shown = "".join(each if each.isprintable() else " " for each in text)
    assert {shown.strip(), f"{shown} (model {shown})"} <= {each.strip() for each in words_in(page)}
    markdown = root.store.read(MARKDOWN).decode()
    assert markdown.count(escape(text[:4])) == markdown.count(escape(text)) > 4
    assert not any(value.startswith("=") for cell in root.cells() for value in cell.values())


def test_only_writing_a_report_loads_its_libraries():
    imports = "import sys, duo_scale.report.page, duo_scale.sweeps.ranking"
    code = f"{imports}; print({{'pandas', 'scipy', 'matplotlib'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
