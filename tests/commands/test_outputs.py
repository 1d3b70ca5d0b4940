"""Outside the root, a command replaces nothing but its own earlier output."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from tests.tools.convert.files import DUO, MDLM
from tests.workbench import settings

SWEEP = settings(train__steps=1, sweep="{space: {train.lr: [0.01]}, seeds: [0]}")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


@pytest.mark.parametrize(
    ("name", "content"),
    [("index.html", "<!doctype html><title>Mine</title>"), ("index-curves.csv", "run,step,loss\na,1,2\n")],
)
def test_a_report_replaces_no_other_file(bench, name, content):
    bench.json("import", DUO, "--name", "duo")
    (site := bench.folder / "site").mkdir()
    (site / name).write_text(content)
    outcome = bench.run("report", "--out", site / "index.html")
    assert outcome.code == 2 and f"{name} exists and is not a report" in outcome.err
    assert contents(site) == {name: content.encode()}


def test_a_sweep_replaces_only_a_winner_that_is_unedited(bench):
    def sweep(out, *more):
        return bench.run("sweep", bench.recipe, "--on", "local", *SWEEP, *more, "--out", out)

    recipe = Path(bench.recipe).read_bytes()
    assert sweep(bench.recipe).code == 2 and Path(bench.recipe).read_bytes() == recipe
    assert bench.registry.names() == []
    out = bench.folder / "best.yaml"
    assert sweep(out).code == 0
    # The releases wrote a plain copy.
    plain = shutil.copy(f"{bench.root}/sweeps/tiny/winner.yaml", bench.folder / "plain.yaml")
    assert sweep(plain, *settings(sweep="{space: {train.lr: [0.02]}}")).code == 0
    assert sweep(out).code == 0 and "lr: 0.01" in out.read_text() and "lr: 0.02" in plain.read_text()
    out.write_text(edited := out.read_text().replace("lr: 0.01", "lr: 0.5"))
    assert "unedited winner" in sweep(out).err and out.read_text() == edited


def test_prepare_leaves_another_manifest_alone(bench):
    (manifest := bench.folder / "manifest.json").write_text('{"name": "my app"}')
    outcome = bench.run("prepare", bench.text, "--out", bench.folder, "--tokenizer", "bytes", "--length", 8)
    assert outcome.code == 2 and "is not a data set's" in outcome.err and "my app" in manifest.read_text()


def test_an_export_that_is_killed_at_any_file_is_never_a_mixture(bench):
    models = {}
    for name, folder in (("duo", DUO), ("mdlm", MDLM)):
        bench.json("import", folder, "--name", name)
        bench.json("export", name, "--out", bench.folder / name)
        models[name] = contents(bench.folder / name)
    out, replace = bench.folder / "duo", os.replace

    for fatal in models["mdlm"]:

        def replace_until(source, target, fatal=fatal):
            if Path(target) == out / fatal:
                raise KeyboardInterrupt
            replace(source, target)

        # A kill also leaves the staged files behind.
        with mock.patch("os.replace", replace_until), mock.patch("shutil.rmtree"):
            assert bench.run("export", "mdlm", "--out", out).code
        assert not (out / "config.json").exists()
        assert "was cut short" in bench.run("import", out, "--name", "mixed").err
        bench.json("export", "duo", "--out", out)
        assert contents(out) == models["duo"] and sorted(os.listdir(out)) == sorted(models["duo"])


@pytest.mark.parametrize("changed", ["model.safetensors", "README.md", "licence"])
def test_an_export_that_the_user_has_made_their_own_stays(bench, changed):
    bench.json("import", DUO, "--name", "duo")
    bench.json("export", "duo", "--out", out := bench.folder / "out")
    if changed == "README.md":
        (out / changed).write_text("# My model")
    elif changed == "licence":
        card = out / "README.md"
        card.write_text(card.read_text("utf-8").replace("---\n", "---\nlicense: mit\n", 1), "utf-8")
    else:
        save_file({name: each + 1 for name, each in load_file(out / changed).items()}, out / changed)
    before = contents(out)
    assert bench.run("export", "duo", "--out", out).code == 2 and contents(out) == before
