"""A recipe's label, and the time that it takes to reach another recipe's bound."""

import re

from duo_scale.report.html import write_html
from duo_scale.report.markdown import write_markdown
from tests.report.roots import words_in

ROW_TOKENS = 512 * 1024


def trained(root, recipe, steps, seed, ppl, seconds_a_step=1.0):
    # The first stretch has the compiler's time in it.
    paces = [50 * seconds_a_step] + [seconds_a_step] * 9
    history = [
        {"step": steps * number / 10, "loss": 3.0, "tokens_per_second": ROW_TOKENS / pace}
        for number, pace in enumerate(paces, 1)
    ]
    changes = f"seed={seed}", f"train.steps={steps}", f"objective.curriculum.steps={steps // 2}"
    run = root.train(
        f"{'fast' if 'fast' in recipe else 'paper'}-{steps}-{seed}", recipe, *changes, history=history
    )
    for protocol in ("paper", "strict"):
        root.score(run, ppl, protocol=protocol)


def test_the_share_of_time_is_interpolated_between_budgets_and_is_a_limit_beyond_them(root):
    for seed in range(2):
        for steps, ppl in ((50, 64), (200, 16)):
            trained(root, "owt-fast", steps, seed, ppl, seconds_a_step=2)
        for steps, ppl in ((500, 100), (2000, 32), (8000, 10)):
            trained(root, "owt", steps, seed, ppl)
    report = root.report()
    ((table,),) = [section.costs for section in report.sections]
    assert [[cell.spans[0].text for cell in row.cells] for row in table.rows] == [
        ["Duo (fast)", "50", "100.0", "64.00", "2", ""],
        ["Duo (fast)", "200", "400.0", "16.00", "2", ""],
        ["Duo (paper)", "500", "500.0", "100.0", "2", "under 20.0%"],
        ["Duo (paper)", "2,000", "2000", "32.00", "2", "10.0% (10.0% to 10.0%)"],
        ["Duo (paper)", "8,000", "8000", "10.00", "2", "over 5.0%"],
    ]
    assert {"training time (worker seconds)", "Duo (fast)"} <= words_in(write_html(report, ""))


def test_a_perplexity_beyond_the_floats_is_not_given_as_a_figure(root):
    for steps, ppl in ((50, 64), (200, 16)):
        trained(root, "owt-fast", steps, 0, ppl)
    loose = root.train("loose", "owt-diffusion-lm")
    for protocol in ("paper", "strict"):
        root.score(loose, None, nll=1324, protocol=protocol)
    page = re.sub('src="[^"]*"', "", write_html(root.report(), ""))
    assert "over 1e300" in page and not re.search(r"e\+30\d|\d{300}", page)


def test_a_recipe_with_the_fast_ones_parts_is_passed_off_neither_as_ours_nor_as_the_papers(root):
    root.score(root.train("mine", "owt-fast"), 25)
    cell = root.cell(runs="mine@200000")
    assert (cell["model"], cell["status"]) == ("Duo (mine)", "not comparable")
    assert "optimizer muon" in cell["reasons"] and "fast" not in write_markdown(root.report())
    assert not root.report().sections[0].costs


def test_one_part_of_it_is_named_and_leaves_the_papers_label_alone(root):
    for name, changes in {
        "a": [],
        "b": ["model.mixing=3"],
        "c": ["objective.training_loss=cross-entropy"],
    }.items():
        root.score(root.train(name, "owt", *changes), 25)
    cells = [root.cell(runs=f"{name}@1000000") for name in "abc"]
    assert [(cell["model"], cell["status"]) for cell in cells] == [
        ("Duo", "comparable"),
        ("Duo (mixing 3)", "not comparable"),
        ("Duo (cross-entropy)", "not comparable"),
    ]
