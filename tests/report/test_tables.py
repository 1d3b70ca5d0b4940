import math
import statistics

import pytest

from duo_scale.recipes.load import load_recipe
from duo_scale.recipes.scale import scaling
from duo_scale.report.formatting import format_number
from duo_scale.report.published import PAPER

PPL = "generative perplexity"


def test_the_published_figures_add_up_to_the_papers():
    """The sums were taken from the paper's text, so any changed digit shows."""
    tables, quality = PAPER.likelihood, PAPER.quality
    sums = [sum(value or 0 for row in tables[n].rows for value in row.values) for n in (1, 2, 3)]
    sums.append(
        sum(sum(values) for rounds in quality.values() for each in rounds for values in each.values())
    )
    assert sums == pytest.approx([119.74, 2834.8, 783.3, 10176.33], abs=1e-6)
    assert quality["duo"][5][PPL][0] == 79.24 and quality["mdlm"][0]["entropy"][-1] == 5.63


def test_a_cell_has_ours_its_error_the_published_figure_and_the_gap(root):
    run = root.train("owt")
    root.score(run, 26.0)
    root.score(run, 27.0, protocol="strict")
    root.score(run, 90.0, "ptb")
    cell = root.cell(table=1, method="duo")
    assert [float(cell[key]) for key in ("ours", "stderr", "published", "gap")] == pytest.approx(
        [26, 0.26, 25.2, 0.8]
    )
    assert cell["status"] == root.cell(table=2, method="duo", column="PTB")["status"] == "comparable"
    assert root.cell(table=2, method="duo", column="Arxiv")["status"] == "not run"
    mdlm = root.cell(table=1, method="mdlm")
    assert mdlm["status"] == "not run" and "Sahoo" in mdlm["published_note"] and not mdlm["ours"]
    assert root.cells(table=4) == [] and [table.number for table in root.report().not_run] == [3, 4]


def test_lm1b_fills_table_3_and_quoted_models_are_marked(root):
    root.score(root.train("lm1b-udlm", "lm1b-udlm"), 37.0)
    root.score(root.train("lm1b-plaid", "lm1b-plaid"), 90.0)
    assert root.cell(table=3, method="udlm")["status"] == "comparable"
    assert root.cell(table=3, method="plaid", published="")["status"] == "measured"
    quoted = {cell["model"] for cell in root.cells(status="quoted")}
    assert quoted == {"DiffusionBERT", "Diffusion-LM", "BERT-Mouth", "Transformer-XL Base", "OmniNet-T"}
    assert root.cells(table=1) == []
    root.score(root.train("lm1b-transformer-xl", "lm1b-transformer-xl"), 25.0)
    cell = root.cell(table=3, method="transformer-xl")
    assert (cell["status"], float(cell["published"]), cell["gap"]) == ("not comparable", 23.5, "")
    assert cell["reasons"] == "the published figure is per word and not per token"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (scaling(load_recipe("owt"), "small"), "a scaled run (small)"),
        (["data.length=512"], "length 512 (paper: 1024)"),
        (["data.train=mine.txt"], "not the paper's text"),
        (["model.blocks=6"], "other network: blocks 6 (paper: 12)"),
        (["objective.curriculum.tau=0"], "tau 0 (paper: 0.001)"),
        (["objective.curriculum=null"], "no curriculum"),
        (["objective.curriculum.window={alpha: [0.1, 0.9]}"], "window alpha 0.1 to 0.9"),
        (["train.lr=0.001"], "lr 0.001 (paper: 0.0003)"),
        (["seed=7", "resources.workers=3", "cadence.keep=9", "data.train.revision=abc"], None),
    ],
)
def test_only_the_papers_recipe_is_comparable(root, changes, reason):
    root.score(root.train("run", "owt", *changes), 26.0)
    cell = root.cell(table=1, method="duo")
    assert (
        cell["status"] == ("not comparable" if reason else "comparable") and (reason or "") in cell["reasons"]
    )


def test_a_partial_score_is_not_comparable(root):
    run = root.train("owt")
    root.score(run, 90.0, "ptb", data=root.pin(run.record.recipe, "ptb", documents=10))
    root.score(run, 90.0, "wikitext", rows=5)
    root.score(run, 90.0, "lambada", protocol="strict")
    root.score(run, 90.0, "arxiv", step=1000)
    root.score(root.train("owt-mdlm", "owt-mdlm", until=5000), 90.0, "pubmed")
    assert {cell["column"]: cell["reasons"] for cell in root.cells(table=2, status="not comparable")} == {
        "PTB": "not scored on the paper's text",
        "Wikitext": "only some rows were scored",
        "Lambada": "the strict protocol, which the paper does not use",
        "Arxiv": "not the last checkpoint",
        "Pubmed": "unfinished",
    }
    caveats = dict(root.report().sections[0].tables[0].caveats)
    assert caveats["unfinished"] == "MDLM" and caveats["only some rows were scored"] == "Wikitext"


def test_seeds_share_a_row_and_other_settings_do_not(root):
    for seed, ppl in enumerate((25.0, 26.0, 28.0)):
        root.score(root.train(f"duo-{seed}", "owt", f"seed={seed}"), ppl)
    root.score(root.train("duo-2-again", "owt", "seed=2"), 28.0)
    root.score(root.train("duo-3", "owt", "seed=3", until=10), 999.0)
    root.score(root.train("window", "owt", "objective.curriculum.tau=0"), 30.0)
    root.score(root.train("plain", "owt", "objective.curriculum=null"), 31.0)
    cells = {cell["model"]: cell for cell in root.cells(table=1, method="duo")}
    assert set(cells) == {"Duo (tau 0.001)", "Duo (tau 0)", "Duo (no curriculum)"}
    nats, pooled = [math.log(ppl) for ppl in (25, 26, 28)], cells["Duo (tau 0.001)"]
    assert pooled["seeds"] == "3" and float(pooled["nats"]) == pytest.approx(statistics.mean(nats))
    assert float(pooled["nats_stderr"]) == pytest.approx(
        math.hypot(statistics.stdev(nats) / math.sqrt(3), 0.01)
    )


def test_seeds_in_another_precision_are_not_averaged_in_and_are_labelled(root):
    for seed, precision in enumerate(("bfloat16", "bfloat16", "float32")):
        root.score(root.train(f"duo-{seed}", "owt", f"seed={seed}"), 25.0 + seed, precision=precision)
    root.score(root.registry.get("duo-0"), 80.0, "ptb", precision="bfloat16")
    root.score(root.train("owt-mdlm", "owt-mdlm"), 23.0, precision="float32")
    duo, mdlm = (root.cell(table=1, method=kind) for kind in ("duo", "mdlm"))
    assert (duo["runs"], duo["precision"], duo["reasons"]) == ("duo-0@1000000 duo-1@1000000", "bfloat16", "")
    assert mdlm["reasons"] == "computed in float32, and most other figures in bfloat16"


def test_models_meet_only_on_the_same_rows(root):
    run = root.train("owt")
    root.score(run, 26.0)
    root.score(root.train("short", "owt", "data.length=128"), 40.0)
    for name in ("theirs", "also-theirs"):
        root.score(root.train(name, imported="folder"), 25.0)
    root.hf_model("org/gpt2", run, 22.0, run.record.validation_data)
    assert [cell["model"] for cell in root.cells(comparison="short", seeds=1)] == ["Duo"]
    assert {
        cell["model"]: (cell["origin"], cell["status"]) for cell in root.cells(comparison="owt", seeds=1)
    } == {
        "org/gpt2": ("outside model", "not comparable"),
        "Duo": ("", "comparable"),
        "Duo (imported, theirs)": ("imported", "not comparable"),
        "Duo (imported, also-theirs)": ("imported", "not comparable"),
    }


def test_two_texts_of_one_name_get_two_columns(root):
    run, other = root.train("owt"), root.train("owt-ar", "owt-ar")
    root.score(run, 90.0, "ptb")
    root.score(other, 80.0, "ptb", data=root.pin(run.record.recipe, "ptb", documents=10))
    assert len({cell["column"] for cell in root.cells(table=2, seeds=1)}) == 2


def test_table_4_keeps_judges_apart_and_takes_only_plain_draws(root):
    base, ar = root.train("owt"), root.train("owt-ar", "owt-ar")
    first = root.train("owt-dcd1", teacher=base)
    for run in (base, first):
        root.sample(run, 8, 120.0)
        root.sample(run, 8, 50.0, judge="owt-ar@1000000")
    for odd in ({"top_p": 0.9}, {"prompt": "a"}, {"infill": "a {2}"}, {"greedy_tail": True}):
        root.sample(base, 8, 1.5, count=99, **odd)
    root.sample(ar, 1, 40.0)
    root.sample(ar, 1, 20.0, top_p=0.9)
    papers = {
        cell["model"]: cell for cell in root.cells(judge="openai-community/gpt2-large", metric=PPL, seeds=1)
    }
    assert {
        model: (round(float(cell["ours"])), cell["published"], cell["status"])
        for model, cell in papers.items()
    } == {
        "Duo": (120, "121.02", "comparable"),
        "Duo with DCD, round 1": (120, "108.88", "comparable"),
        "Transformer": (40, "", "measured"),
        "Transformer, top-p 0.9": (20, "", "measured"),
    }
    own = root.cells(judge="owt-ar@1000000", metric=PPL, seeds=1)
    assert [(round(float(each["ours"])), each["reasons"]) for each in own] == [
        (50, "the judge is not gpt2-large")
    ] * 2
    assert dict(root.report().sections[0].tables[1].caveats) == {"the judge is not gpt2-large": ""}
    assert len(root.cells(metric="entropy", seeds=1)) == len(root.cells(metric=PPL, seeds=1))


def test_only_the_papers_distillation_is_comparable(root):
    mdlm = root.train("owt-mdlm", "owt-mdlm")
    root.sample(root.train("owt-mdlm-sdtt1", "owt-mdlm", teacher=mdlm), 8, 600.0)
    root.sample(root.train("fast-sdtt1", "owt-mdlm", "distill.steps=5", teacher=mdlm), 8, 700.0)
    early = root.train("early-dcd1", teacher=root.train("early", until=10))
    root.sample(root.train("early-dcd2", teacher=early), 8, 100.0)
    assert {cell["model"]: cell["reasons"] for cell in root.cells(metric=PPL, seeds=1)} == {
        "MDLM with SDTT (distill steps 10000), round 1": "",
        "MDLM with SDTT (distill steps 5), round 1": "other distillation: steps 5 (paper: 10000)",
        "Duo with DCD, round 2": "not distilled from the end of the round before",
    }


def test_numbers_keep_a_sensible_precision():
    values = (25.204, 830.82, 1514.2, 3e9)
    assert [format_number(value) for value in values] == ["25.20", "830.8", "1514", "3.00e+09"]
    assert format_number(0.003, like=5.2) == "0.003"
    assert format_number(-0.001, like=5.2, sign="+") == "+0.00"
    assert format_number(-2, like=5, sign="+") == "−2.00"


def test_tables_name_each_run_and_put_the_lowest_perplexity_first(root):
    models = {"a": ("train.lr=0.1", 30), "b": ("train.lr=0.2", 20), "c": ("objective.kind=mdlm", 25)}
    for name, (change, ppl) in models.items():
        for seed in range(2):
            root.score(root.train(f"{name}{seed}", "owt", "data.train=mine.txt", change, f"seed={seed}"), ppl)
    report = root.report()
    (section,) = report.sections
    assert [[span.text for span in row.cells[0].spans] for row in report.summary.rows] == [
        ["b0", "b1"],
        ["c0", "c1"],
        ["a0", "a1"],
    ]
    for table in (*section.likelihood, *section.rivals):
        assert [row.cells[0].spans[-1].text for row in table.rows] == ["b0, b1", "c0, c1", "a0, a1"]
    assert [row.cells[3].spans[0].text for row in section.rivals[0].rows] == ["better", "better", "baseline"]
