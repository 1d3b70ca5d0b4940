"""Teachers with several distillers: their students' names, and quality against network calls."""

import math

import matplotlib
import pytest

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.student_samples import SampleFigures
from duo_scale.registry.sweeps import SweepFolder, SweepRecord, Trial
from duo_scale.report.drawing import STYLE
from duo_scale.report.few_steps_figure import few_steps_figure
from duo_scale.report.html import write_html
from duo_scale.report.run_figures import sampling_figures
from duo_scale.report.sections import Report
from duo_scale.tools.convert.card import _lineage_row
from duo_scale.tools.convert.examples import with_duo_scale, with_transformers
from tests.report.roots import words_in

BOTH = "distill.rounds=2", "distill.also=moment-matching"
PPL = "generative perplexity"


def family(root, name, *changes, recipe="owt", history=None):
    teacher = root.train(name, recipe, *BOTH, *changes)
    return {"teacher": teacher, **root.distil(teacher, history)}


def texts(table):
    """Returns the cells' texts, without the names of their runs."""
    return [
        [" | ".join(span.text for span in cell.spans if span.style != "runs") for cell in row.cells]
        for row in table.rows
    ]


def drawn(shown):
    with matplotlib.rc_context(STYLE):
        figure = few_steps_figure(shown)
    return words_in(figure.source), figure.caption


def test_a_student_is_named_after_its_own_distiller_and_only_the_papers_meets_its_figures(root):
    runs = family(root, "owt")
    for run, ppl in zip(runs.values(), (120, 110, 100, 50), strict=True):
        root.sample(run, 8, ppl)
    cells = root.cells(table=4, metric=PPL, seeds=1)
    assert [(cell["model"], cell["distiller"], cell["published"], cell["status"]) for cell in cells] == [
        ("Duo", "", "121.02", "comparable"),
        ("Duo with DCD, round 1", "DCD", "108.88", "comparable"),
        ("Duo with DCD, round 2", "DCD", "100.61", "comparable"),
        ("Duo with moment matching", "moment matching", "", "not comparable"),
    ]
    report = root.report()
    assert [run.name for run in report.runs] == ["owt", "owt-dcd1", "owt-dcd2", "owt-mm1"]
    after = "DCD, round 2: 100.0 (5.00) at 8 steps | moment matching: 50.00 (5.00) at 8 steps"
    assert texts(report.summary)[0][-1] == after
    rounds, matching = report.sections[0].findings
    assert rounds.title.endswith("Duo with DCD") and len(matching.rows) == 2
    page = write_html(report, "")
    assert "Duo, with 2 rounds of DCD and with moment matching" in page
    assert "gamma:" in page and "null" not in page


def test_labels_say_only_what_sets_teachers_apart_or_one_teachers_students(root):
    for kind in ("duo", "mdlm"):
        for width, steps in ((64, 100), (128, 300)):
            changes = f"objective.kind={kind}", f"model.width={width}", f"distill.steps={steps}"
            runs = family(root, f"{kind}-{width}", *changes, "model.heads=4", recipe="owt-fast")
    recipe = runs["mm1"].record.recipe
    slower = recipe.model_copy(update={"distill": recipe.distill.model_copy(update={"lr": 1e-5})})
    root.train("slow-mm1", slower, teacher=runs["teacher"])
    (section,) = root.report().sections
    labels = [variant.label for variant in section.comparison.variants if variant.round < 2]
    assert labels[-6:-3] == [
        "Duo (cross-entropy, width 128)",
        "Duo with DCD (cross-entropy, width 128), round 1",
        "Duo with moment matching (cross-entropy, width 128)",
    ]
    assert [label for label in labels if label.startswith("MDLM with moment")] == [
        "MDLM with moment matching (width 128, distill lr 1e-05)",
        "MDLM with moment matching (width 128, distill lr 6e-05)",
        "MDLM with moment matching (width 64)",
    ]
    assert section.comparison.description.endswith("all have mixing 5, optimizer muon, schedule wsd.")


def test_quality_is_read_at_the_entropy_of_real_text_where_a_frontier_reaches_it(root):
    for seed, shift in enumerate((-0.1, 0.1)):
        runs = family(root, f"duo{seed}", f"seed={seed}")
        for name, level in (("teacher", 6), ("dcd1", 9), ("dcd2", 5.5), ("mm1", 4)):
            root.sample(runs[name], 64, 200, text=f"{name} at 64")
            # The log perplexity is `level` at an entropy of 5, and rises by one for each nat.
            entropies = (3.0, 3.5, 4.0) if name == "dcd2" else (4.0, 5.0, 6.0)
            for temperature, entropy in zip((0.8, 0.9, 1.0), entropies, strict=True):
                ppl = math.exp(level + shift + entropy - 5)
                root.sample(runs[name], 2, ppl, entropy, temperature=temperature, text=f"{name} of {seed}")
        root.measure(runs["mm1"], "pooled-entropy", 6 + shift, steps=2)
        root.measure(runs["mm1"], "pooled-entropy", 1.0, steps=2, temperature=0.8)
    root.real_text(runs["teacher"], 15, 5.4)
    report = root.report()
    (shown,) = report.few_steps
    table = shown.table
    assert table.header[1:5] == [
        "Gen. ppl at real entropy",
        "Gen. ppl at temperature 1",
        "Entropy",
        "pooled-entropy",
    ]
    assert [row.group for row in table.rows[::3]] == [
        "3 network calls (2 steps)",
        "65 network calls (64 steps)",
    ]
    assert texts(table)[:4] == [
        ["moment matching", f"{math.exp(4.4):.2f}", f"{math.exp(5):.1f}", "6.00", "6", "2"],
        ["teacher", f"{math.exp(6.4):.1f}", f"{math.exp(7):.0f}", "6.00", "–", "2"],
        # Its perplexity is the lowest at temperature 1, but only through its low entropy.
        ["DCD, round 2", "not reached", f"{math.exp(4.5):.2f}", "4.00", "–", "2"],
        ["teacher", "–", "200.0", "5.00", "–", "2"],
    ]
    assert shown.models[-1].points[0].matched.by_seed == pytest.approx([math.exp(4.3), math.exp(4.5)])
    assert [samples for _, samples in shown.samples.texts] == [["teacher of 0"], ["dcd2 of 0"], ["mm1 of 0"]]
    assert report.samples is None
    words, caption = drawn(shown)
    assert {"3", "65", "602", "81.5", "entropy (nats)", "DCD, round 2"} <= words
    assert "where the point is hollow" in caption and "mean of 2 seeds" in caption


def test_without_a_frontier_it_is_at_temperature_1_with_the_samples_that_all_have(root):
    runs = family(root, "owt")
    for name, step_counts in (("teacher", (1, 4, 8)), ("dcd1", (1, 8)), ("mm1", (1, 4, 8))):
        for steps in step_counts:
            root.sample(runs[name], steps, 900 / steps, text=f"{name} at {steps}")
    root.sample(runs["mm1"], 4, 1.5, judge="another/judge")
    (shown,) = root.report().few_steps
    assert shown.table.header == ["Model", "Gen. ppl at temperature 1", "Entropy", "Seeds"]
    assert shown.table.rows[0].group == "2 network calls (1 step)" and "1.50" not in str(texts(shown.table))
    assert shown.samples.texts[1] == ("DCD, round 1", ["dcd1 at 8"])
    words, caption = drawn(shown)
    assert "entropy (nats)" in words and "at temperature 1. One seed" in caption


def test_a_sweeps_trials_join_their_teachers_figure_only_when_they_are_named(root):
    runs = family(root, "owt")
    recipe = load_recipe("owt", ["name=trial", "distill.kind=moment-matching", "distill.lr=0.01"])
    trial = Trial(setting="trial", labels={}, recipe=recipe, teacher="owt@1000000", distiller="mm")
    SweepFolder(root.store, "rates").define(SweepRecord(recipe=load_recipe("sweep-quick"), trials=[trial]))
    for run in (runs["mm1"], root.train("trial-mm1", recipe, teacher=runs["teacher"])):
        root.sample(run, 4, 50)

    def labels(*patterns):
        return [model.label for model in Report(root.registry, patterns).few_steps[0].models]

    assert labels("owt") == ["moment matching"]
    assert labels("trial-mm1") == ["moment matching (distill lr 0.01)", "moment matching (distill lr 6e-05)"]


@pytest.mark.parametrize("has_samples", [False, True])
def test_a_students_curves_show_its_critic_and_its_samples_and_never_a_meaningless_bound(root, has_samples):
    row = {"loss": -0.5, "critic_loss": 8.0, "validation_nll": 77.0, "validation_stderr": 0.1}
    if has_samples:
        row |= SampleFigures(4.0, 0.1, 5.0, 5.0, 5.2, 5.1).as_row()
    teacher = root.train("owt", "owt", "distill.kind=moment-matching")
    root.distil(teacher, [{"step": step, **row} for step in (5000, 10000)])
    (results,) = root.report().own_results
    with matplotlib.rc_context(STYLE):
        words = words_in(" ".join(figure.source for figure in sampling_figures(results)))
    assert {"student's loss", "critic's loss", "moment matching"} <= words
    assert not any("KL" in word or "validation bound" in word for word in words)
    assert ("teacher" in words) == has_samples and "77.000" not in str(texts(results.lineage_table))


def test_a_students_card_says_how_it_was_distilled_and_how_to_sample_it(root):
    runs = family(root, "owt", "distill.also={moment-matching: {sampling_steps: 16, steps: 300}}")
    teacher, dcd, matching = (with_duo_scale(runs[name].record) for name in ("teacher", "dcd2", "mm1"))
    assert "distilled" not in teacher and "--steps" not in teacher
    assert "with DCD, round 2 (10,000 training steps of 128 rows a round" in dcd and "--steps 8" in dcd
    assert "with moment matching (300 training steps" in matching and "17 network calls" in matching
    assert "steps=16" in with_transformers(runs["mm1"].record, "The", "MaskedLM")
    assert (
        _lineage_row(root.registry.resolve("owt-mm1"))[1]
        == "distilled from owt@1000000, with moment matching"
    )
