import base64

import matplotlib

from duo_scale.report import sections
from duo_scale.report.drawing import COLOURS, STYLE
from duo_scale.report.page import write_report
from duo_scale.report.run_figures import training_figures_by_model
from duo_scale.report.sections import Report
from duo_scale.report.training_figures import training_figures
from tests.report.roots import words_in


def validation_figure(root):
    (section,) = root.report().sections
    with matplotlib.rc_context(STYLE):
        return " ".join(words_in(training_figures(section)[0].source))


def test_a_recipes_own_model_comes_before_its_variations_in_style(root):
    root.train("owt", "owt")
    root.train("owt-hard", "owt", "objective.curriculum.tau=0")
    (section,) = root.report().sections
    numbers = {each.label: each.number for each in section.comparison.variants}
    assert numbers == {"Duo (tau 0.001)": 0, "Duo (tau 0)": 1}


def test_a_judge_is_drawn_only_where_no_other_autoregressive_model_is(root):
    root.train("owt-judge", "owt-ar", "train.steps=2000000")
    root.sample(root.train("owt", "owt"), 8, 100, judge="owt-judge@2000000")
    assert "Transformer" in validation_figure(root)
    root.train("owt-ar", "owt-ar")
    drawn = validation_figure(root)
    assert "steps 1000000" in drawn and "steps 2000000" not in drawn


def test_the_variants_of_a_lone_method_differ_in_colour(root):
    for rate in (1, 2, 3):
        root.train(f"owt-{rate}", "owt", f"train.lr={rate}e-4")
    (section,) = root.report().sections
    drawn = base64.b64decode(training_figures(section)[0].source.partition(",")[2]).decode()
    assert [colour in drawn for colour in COLOURS[:4]] == [True, True, True, False]


def test_a_models_curves_are_the_same_whatever_was_drawn_on_the_axes_before(root):
    root.score(root.train("high", "owt", level=900.0), 30)
    root.train("short", "owt-mdlm", "train.steps=120", level=0.1)
    root.train("exact", "owt-ar")
    root.train("unvalidated", "owt", history=[{"step": 1e6, "loss": 2.0}])
    models = root.report().own_results
    with matplotlib.rc_context(STYLE):
        alone = [figure for each in models for figure in training_figures_by_model([each])]
        assert list(training_figures_by_model(models * 2)) == alone * 2
    assert len({figure[0].source for figure in alone}) == 4


def test_writing_a_report_keeps_no_journal_in_memory(root, monkeypatch):
    root.sample(run := root.train("owt", "owt"), 8, 100)
    root.score(run, 30)
    root.train("owt-dcd1", "owt", teacher=run)
    reports = []
    monkeypatch.setattr(sections, "Report", lambda *given: reports.append(Report(*given)) or reports[0])
    write_report(root.registry)
    assert ["journal" in vars(each.stored) for each in reports[0].runs] == [False, False]
