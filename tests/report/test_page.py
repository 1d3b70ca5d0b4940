"""What a reader meets first, and the files that take the results elsewhere."""

import math
from pathlib import Path

import pandas as pd
import pytest

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.sweeps import SweepFolder, SweepRecord
from duo_scale.report.page import write_report
from duo_scale.report.sweep_figures import colour_limits
from duo_scale.sweeps.space import trials_of
from tests.report.roots import Root, words_in
from tests.report.test_files import HOSTILE

OWN = "owt", "data.train=mine.txt"


def page_of(root):
    return Path(write_report(root.registry)).read_text("utf-8")


def test_it_opens_with_the_runs_and_keeps_the_paper_out_of_other_experiments(root):
    for name, kind, ppl in (("mine", "duo", 31.0), ("masked", "mdlm", 29.0)):
        run = root.train(name, *OWN, f"objective.kind={kind}")
        root.score(run, ppl)
        root.sample(run, 8, 120.0, text=f"a sample of {name}")
    root.score(root.train("short", *OWN, "data.length=64", until=1000), 77.0)
    ours, appendix = page_of(root).split('<section id="paper">')
    summary = ours.split("<section")[1]
    assert all(
        each in summary
        for each in ("31.00", "120.0 (5.00) at 8 steps", "a sample of mine", "1,000 of 1,000,000")
    )
    assert not any(each in ours for each in (">not run<", "Not comparable", ">gap", ">paper ", "Table 1"))
    assert ours.count("<h2>Comparison") == 1 and 'href="#paper"' in ours and "25.20" in appendix
    assert root.cells(status="not run") == []


def test_runs_are_chosen_by_name_or_pattern(bench):
    root = Root(bench.root)
    root.train("a-dcd1", teacher=root.train("a"))
    root.train("b1", "owt-ar"), root.train("b2", "owt-mdlm")

    def runs(*names):
        return set(pd.read_csv(bench.json("report", *names)["curves"]).run)

    assert runs("b*") == {"b1", "b2"} and runs("a-dcd1", "b2") == {"a", "a-dcd1", "b2"}
    assert (
        not root.store.exists("report.html")
        and "no run or sweep matches 'c*'" in bench.run("report", "c*").err
    )


def swept(root, level_of):
    recipe = load_recipe("sweep-quick")
    SweepFolder(root.store, recipe.name).define(
        SweepRecord(recipe=recipe, trials=(trials := trials_of(recipe)))
    )
    for number, trial in enumerate(trials):
        root.train(trial.run, trial.recipe, level=level_of(number))
    return root.report().sweeps[0]


def test_a_sweeps_results_can_be_got_out(root):
    swept(root, lambda number: 3 + number % 6 / 10)
    assert {"τ", "window noisy, steps 300"} <= words_in(page_of(root))
    trials, curves = (
        pd.read_csv(root.store.local_path / f"report-{each}.csv") for each in ("trials", "curves")
    )
    assert len(trials) == 18 and len(curves) == 18 * 12 and len(root.cells()) == 6
    assert trials.groupby(["setting.window", "setting.steps"]).score.mean()["paper", 100] == pytest.approx(
        3 + 1 / 3
    )
    assert float(root.cell(model="window paper, steps 100")["ours"]) == pytest.approx(3 + 1 / 3)


@pytest.mark.parametrize(("effect", "least", "most"), [(0.001, 0, 0.3), (1, 1, 1)])
def test_the_heat_map_is_faint_where_seeds_cannot_tell_settings_apart(root, effect, least, most):
    sweep = swept(root, lambda number: 3 + effect * (number % 6) + 0.05 * math.sin(2 * number * number))
    scores = [each.score for each in sweep.ranking.places]
    low, high = colour_limits(sweep, min(scores), max(scores))
    assert least <= (max(scores) - min(scores)) / (high - low) <= most


def test_every_result_is_a_line_and_every_table_is_in_latex(root):
    run = root.train("run", *OWN)
    root.score(run, 30.0)
    root.score(run, 31.0, protocol="strict")
    root.sample(run, 8, 120.0, judge=HOSTILE)
    root.sample(run, 8, 60.0, judge=HOSTILE, temperature=0.5)
    page_of(root)
    results = pd.read_csv(root.store.local_path / "report-results.csv")
    assert dict(results[results.kind == "bound"].set_index("protocol").value) == pytest.approx(
        {"paper": 30, "strict": 31}
    )
    judged = results[results.metric == "generative perplexity"].set_index("temperature")
    assert dict(judged.value) == pytest.approx({1: 120, 0.5: 60}) and set(judged.judge) == {f"'{HOSTILE}"}
    latex = root.store.read("report.tex").decode()
    assert (
        latex.count(r"\begin{tabular}") == sum(bool(table.rows) for _, table in root.report().tables()) >= 6
    )
    assert latex.isascii() and r"\textbf{30.00}" in latex and r"\# \$d\$" in latex
