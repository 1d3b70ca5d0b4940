import math
import statistics

import pandas as pd
import pytest

from duo_scale.evaluation.contrast import Contrast, contrast
from duo_scale.report.formatting import change_span, difference_span
from duo_scale.report.markdown import write_markdown
from duo_scale.report.table import Span

SHORT = "train.steps=400"
CURRICULUM = "objective.curriculum.steps=200"


def finding(root, question):
    (section,) = root.report().sections
    (only,) = [each for each in section.findings if question in each.title]
    return [[cell.spans[0].text for cell in row.cells] for row in only.rows]


def seeds(*values, stderr=math.nan):
    return pd.DataFrame({"value": values, "stderr": stderr})


def test_pairing_removes_what_a_seed_does_to_both_models():
    found = contrast(seeds(1.0, 5.1, 9.2), seeds(1.3, 5.3, 9.3))
    assert (found.gap, found.seeds) == (pytest.approx(-0.2), 3)
    # The 97.5% point of Student's t with two degrees of freedom has a closed form.
    critical = 0.95 * math.sqrt(2 / (1 - 0.95**2))
    assert found.margin == pytest.approx(critical * 0.1 / math.sqrt(3), rel=1e-3) and not found.is_clear


def test_one_seed_falls_back_on_the_scoring_error_or_has_no_interval():
    found = contrast(seeds(1.0, stderr=0.03), seeds(2.0, stderr=0.04))
    assert found.margin == pytest.approx(statistics.NormalDist().inv_cdf(0.975) * 0.05, rel=1e-3)
    assert found.is_clear and not contrast(seeds(1.0), seeds(2.0)).is_clear
    assert contrast(seeds(1.0), seeds()) is None


def test_an_interval_that_just_leaves_out_zero_keeps_its_sign():
    found = Contrast(-0.004, 0.0039, 3)
    assert difference_span(found) == Span("−0.004 (−0.008 to −0.000)", "strong")
    assert change_span(found) == Span("−0.4% (−0.8 to −0.0)", "strong")


def test_the_order_of_the_bounds_has_each_verdict_and_leaves_out_unequal_runs(root):
    scores = {"owt-mdlm": (20, 21, 22), "owt": (25, 26.3, 27.5), "owt-udlm": (25.2, 26, 27.6)}
    scores["owt-sedd-uniform"] = (22, 22.8, 24.1)
    for recipe, values in scores.items():
        for seed, ppl in enumerate(values):
            name = f"{recipe}-s{seed}" if seed else recipe
            root.score(root.train(name, recipe, f"seed={seed}"), ppl)
    root.score(root.train("owt-judge", "owt-ar", "train.steps=2000000"), 10)
    root.score(root.train("owt-ar", "owt-ar", until=10), 500)
    root.score(root.registry.get("owt"), 99, rows=10)
    rows = finding(root, "order")
    assert [(row[0], row[3], row[4]) for row in rows] == [
        ("MDLM", "3", "as in the paper"),
        ("Duo", "3", "cannot tell"),
        ("UDLM", "3", "reversed"),
    ]
    assert rows[0][2].startswith("−20.1% (")


def test_the_curriculum_is_measured_during_its_steps_and_against_each_half(root):
    def history(variance, bounds):
        return [
            {
                "step": step,
                "loss": 3,
                "validation_nll": bound,
                "loss_variance": variance if step <= 200 else 9,
            }
            for step, bound in zip((100, 200, 300, 400), bounds, strict=True)
        ]

    for seed in range(2):
        own = [SHORT, f"seed={seed}"]
        name = f"-s{seed}" if seed else ""
        root.train(f"owt{name}", "owt", *own, CURRICULUM, history=history(1, (5, 4, 3.5, 2.5 + seed)))
        hard = [*own, CURRICULUM, "objective.curriculum.tau=0"]
        root.train(f"owt-window{name}", "owt", *hard, history=history(2, (5, 4, 3.5, 3.5)))
        root.train(f"owt-udlm{name}", "owt-udlm", *own, history=history(4, (5, 4.5, 4, 3)))
    variance = finding(root, "variance")
    assert [(*row[:2], row[2].split()[0], row[3]) for row in variance] == [
        ("Duo (tau 0.001)", "UDLM", "−75.0%", "–"),
        ("Duo (tau 0)", "UDLM", "−50.0%", "–"),
        ("Duo (tau 0.001)", "Duo (tau 0)", "−50.0%", "–"),
    ]
    assert finding(root, "sooner")[0][2:] == ["−0.500 (−0.500 to −0.500)", "–", "350; never"]


def test_rounds_are_held_against_each_other_the_teacher_and_sdtt(root):
    for name, suffix, start in (("owt", "dcd", 100), ("owt-mdlm", "sdtt", 200)):
        run = root.train(name, name)
        for number in range(3):
            run = root.train(f"{name}-{suffix}{number}", name, teacher=run) if number else run
            for steps, share in ((8, 1), (16, 0.8), (64, 0.6), (128, 0.65)):
                root.sample(run, steps, start * share * 0.8**number, entropy=5 - 0.1 * number)
    root.sample(run, 8, 1, judge="another/judge")
    rounds = finding(root, "last? Duo with DCD")
    assert [(*row[:2], row[2].split()[0], row[5].split()[0]) for row in rounds] == [
        ("round 1", "undistilled", "−20.0%", "−0.100"),
        ("round 2", "round 1", "−20.0%", "−0.100"),
        ("round 2", "undistilled", "−36.0%", "−0.200"),
    ]
    assert ["Duo with DCD, round 2", "60.00, at 64 steps", "16", "16"] in finding(root, "How many steps")
    assert [row[3].split()[0] for row in finding(root, "stand against")] == 4 * ["−50.0%"]
    assert "| round 1 / owt-dcd1 | undistilled / owt | **−20.0% (" in write_markdown(root.report())
