import re
from pathlib import Path

from duo_scale.config.recipe import QUOTED
from duo_scale.markdown import escape
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.sweeps import SweepFolder, SweepRecord
from duo_scale.report.page import CSV, MARKDOWN, PAGE, write_report
from duo_scale.report.published import PAPER
from duo_scale.sweeps.space import trials_of
from tests.report.roots import Root

HOSTILE = "=1+1 <i>[a](https://b) | *c*\n# $d$"


def section_of(page, name):
    return page.split(f'id="run-{name}"')[1].split('<details class="run"')[0].split("</section>")[0]


def test_every_method_is_on_one_page(root):
    for kind, method in PAPER.methods.items():
        recipe = "owt" if kind == "duo" else f"{'lm1b' if kind in QUOTED else 'owt'}-{kind}"
        runs = [root.train(kind, recipe)]
        assert runs[0].record.method.model_dump() == method.model_dump(exclude={"colour"})
        root.score(runs[0], 30.0)
        if kind in ("duo", "mdlm"):
            runs.append(root.train(f"{kind}-{method.distiller}1", recipe, teacher=runs[0]))
        for run in runs:
            for settings in (
                ({"steps": 1}, {"steps": 1, "top_p": 0.9}) if kind == "ar" else ({"steps": 8}, {"steps": 16})
            ):
                root.sample(run, ppl=100.0, **settings)
    root.train("theirs", "owt-mdlm", imported="folder")
    page = Path(write_report(root.registry)).read_text("utf-8")
    for words in ("Figure 3", "Figure 4", "Figure 7", "Figures 2 and 8", "Published, not ours", "gradient"):
        assert words in page
    assert all(f"Table {number}. " in page for number in (1, 2, 3, 4))
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert not re.search(r'<details class="run"[^>]* open', page)
    for name in (*PAPER.methods.keys() - {"duo"}, "theirs"):
        assert not re.search("Duo|τ|curriculum", re.sub('src="[^"]*"', "", section_of(page, name))), name
    assert "bound" not in re.sub('src="[^"]*"', "", section_of(page, "ar"))
    assert "1 round of SDTT" in section_of(page, "mdlm") and "Imported from folder" in section_of(
        page, "theirs"
    )


def test_text_stays_text_in_every_file(root):
    data = {"data": {"train": HOSTILE}, "evaluate": {"zero_shot": {HOSTILE: "other.txt"}}}
    run = root.train("run", "owt-ar", data, imported=HOSTILE)
    root.score(run, 30.0)
    root.score(run, 30.0, HOSTILE)
    root.sample(run, 1, 30.0, judge=HOSTILE, text="<script>")
    root.hf_model(HOSTILE, run, 20.0, root.pin(run.record.recipe, "held-out"))
    page = Path(write_report(root.registry)).read_text("utf-8")
    assert "<i>" not in page and "<script>" not in page and "&lt;script&gt;" in page
    markdown = root.store.read(MARKDOWN).decode()
    assert escape(HOSTILE) == r"=1+1 &lt;i&gt;\[a\](https\://b) &#124; \*c\* \# \$d\$"
    assert markdown.count("=1+1") == markdown.count(escape(HOSTILE)) >= 4
    for table in (block.splitlines() for block in markdown.split("\n\n") if block.startswith("|")):
        assert len({line.count("|") for line in table}) == 1
    values = [value for cell in root.cells() for value in cell.values()]
    assert f"'{HOSTILE}" in values and not any(value.startswith("=") for value in values)


def test_a_sweep_fills_no_table_until_its_trials_are_scored(root):
    recipe = load_recipe("sweep-demo")
    trials = trials_of(recipe)
    SweepFolder(root.store, "grid").define(SweepRecord(recipe=recipe, trials=trials))
    runs = [root.train(trial.run, trial.recipe, level=3 + number / 9) for number, trial in enumerate(trials)]
    page = Path(write_report(root.registry)).read_text("utf-8")
    assert page.count("<img") == 6 and "Comparison" not in page and "Summary" not in page
    assert (
        "| tau | window | Bound (nats a token) | Each seed | Step | State |"
        in root.store.read(MARKDOWN).decode()
    )
    for run in runs:
        root.score(run, 30.0)
    assert "Duo (tau 0.01, window alpha 0.05 to 0.95)" in [cell["model"] for cell in root.cells(seeds=2)]


def test_a_report_is_written_again_only_when_it_must_be(root):
    run = root.train("run", "owt-ar", imported="folder")

    def written():
        write_report(root.registry)
        return [(root.store.local_path / name).stat().st_ino for name in (PAGE, MARKDOWN, CSV)]

    assert written() == written()
    root.score(run, 18.0)
    root.hf_model("org/model", run, 20.0, root.pin(run.record.recipe, "held-out"))
    written()
    assert b"org/model" in root.store.read(CSV) and b"**18.00" in root.store.read(MARKDOWN)
    root.store.delete(CSV)
    assert written()


def test_the_command_names_and_copies_every_file(bench):
    assert "no runs" in bench.run("report").err
    Root(bench.root).train("run", "owt-ar", imported="folder")
    own = bench.json("report")
    copies = bench.json("report", "--out", bench.folder / "out" / "v1.2.html")
    assert [Path(each).name for each in copies.values()][2:5] == ["v1.2.csv", "v1.2.tex", "v1.2-results.csv"]
    assert all(Path(own[key]).read_bytes() == Path(copies[key]).read_bytes() for key in own)
    assert bench.json("report", "--out", copies["report"]) == copies
    (bench.folder / "notes.md").write_text("mine")
    for out, words in (
        ("notes.html", "is not a report"),
        ("x.md", "names the HTML page"),
        ("out", "names the HTML page"),
    ):
        outcome = bench.run("report", "--out", bench.folder / out)
        assert outcome.code and words in " ".join(outcome.err.split())
    assert (bench.folder / "notes.md").read_text() == "mine"
