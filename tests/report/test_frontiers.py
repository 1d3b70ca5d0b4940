import math

import pytest

from tests.report.roots import Root

TITLE = "Generative perplexity at the entropy of real text"


def draw_line(root, run, level, entropies=(4.0, 5.0, 6.0), key="temperature", **settings):
    """Log perplexity is `level` at an entropy of 5, and rises by one for each nat."""
    for value, entropy in zip((0.8, 0.9, 1.0), entropies, strict=True):
        root.sample(run, 8, math.exp(level + entropy - 5), entropy, **{key: value}, **settings)


def test_each_frontier_is_read_at_the_entropy_of_real_text(tmp_path):
    root = Root(tmp_path)
    for seed, shift in enumerate((-0.1, 0, 0.1)):
        run = root.train(f"duo{seed}", "owt", f"seed={seed}")
        draw_line(root, run, 4 + shift)
        # It looks far better at every temperature, but is worse at equal entropy.
        draw_line(
            root, root.train(f"duo{seed}-dcd1", run.record.recipe, teacher=run), 4.2 + shift, (3.0, 4.0, 5.5)
        )
    draw_line(root, run, 3, (3.0, 4.0, 5.0), "top_p", sampler="psi")
    root.real_text(run, 15, 5.4)
    (table,) = root.report().sections[0].at_equal_entropy
    plain, distilled, psi = ([cell.spans[0] for cell in row.cells] for row in table.rows)
    assert "entropy of 5.400 nats, and a generative perplexity of 15.00" in table.introduction
    assert float(root.cell(table=TITLE, round=0)["nats"]) == pytest.approx(4.4)
    margin = math.hypot(1.96 * math.hypot(0.02, 0.02), 4.3027 * 0.1 / math.sqrt(3))
    assert plain[1].details == [f"({math.exp(4.4 - margin):.2f} to {math.exp(4.4 + margin):.1f})"]
    assert distilled[3].text.startswith("+22.1%") and distilled[2].text == "3"
    assert psi[0].text.endswith("over nuclei") and psi[1].text == "not reached: entropy 3.00 to 5.00"
    # The paper's table keeps to temperature 1.
    cell = root.cell(table=4, method="duo", round=0, steps=8, sampler="", metric="generative perplexity")
    assert float(cell["nats"]) == pytest.approx(5)
    # So do its claims, in which round 1 has a log perplexity of 4.7 against 5.
    rounds = next(table for table in root.report().sections[0].findings if "each round" in table.title)
    assert rounds.rows[0].cells[2].spans[0].text.startswith("−25.9%") and len(rounds.header) == 4


def test_a_seed_with_other_temperatures_still_counts_and_one_with_too_few_is_owned_up_to(root):
    grids = (0.7, 0.8, 0.9, 1.0), (0.8, 0.9, 1.0), (0.6, 0.8, 1.0), (1.0,)
    for seed, temperatures in enumerate(grids):
        teacher = root.train(f"duo{seed}", "owt", f"seed={seed}")
        student = root.train(f"duo{seed}-dcd1", teacher.record.recipe, teacher=teacher)
        for temperature in temperatures:
            entropy = 6 * temperature
            root.sample(student, 8, math.exp(seed + entropy), entropy, temperature=temperature)
    root.real_text(teacher, 15, 5.5)
    report = root.report()
    ((point,),) = [model.points for model in report.few_steps[0].models]
    assert point.matched.by_seed == pytest.approx([math.exp(seed + 5.5) for seed in range(3)])
    assert "(3 seeds)" in report.few_steps[0].table.rows[0].cells[1].spans[0].details
    (row,) = report.sections[0].at_equal_entropy[0].rows
    assert row.cells[2].spans[0].text == "3 of 4"
    (frontier,) = report.sections[0].frontiers[0].frontiers
    assert [tuple(means.index) for means in frontier.mean_curves()] == list(grids[:3])
