import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from duo_scale.data.tokenizer import load_pretrained
from duo_scale.errors import StoreError
from duo_scale.storage.s3 import S3Store
from duo_scale.storage.store import open_store
from tests.tools.convert.files import DUO, MDLM
from tests.workbench import CROSS_ENTROPY, FAST, METHODS, settings

FILES = [
    "README.md",
    "config.json",
    "model.safetensors",
    "modeling_duo_scale.py",
    "tokenizer.json",
    "tokenizer_config.json",
]


def essentials(bench, name):
    run = bench.registry.get(name)
    recipe, tokenizer = run.record.recipe, run.record.tokenizer.model_dump(exclude={"file"})
    return run.finished.weights_sha256, recipe.objective, recipe.model, recipe.data.length, tokenizer


@pytest.mark.parametrize("kind", METHODS)
def test_export_then_import_is_exact(bench, tmp_path, kind):
    own = {
        "mdlm": ", time_conditioning: true",
        "d3pm-uniform": ", levels: 7",
        "plaid": ", embedding_width: 4",
    }
    bench.train(*settings(objective=f"{{kind: {kind}{own.get(kind, '')}}}", train__steps=1))
    exported = bench.json("export", "tiny", "--out", tmp_path / "new" / "model")
    imported = bench.json("import", exported["out"], "--name", "back")
    assert imported["weights_sha256"] == exported["weights_sha256"]
    assert essentials(bench, "back") == essentials(bench, "tiny")


def test_a_fast_student_comes_back_exactly_and_is_not_passed_off_as_the_authors_network(bench, tmp_path):
    brief = [*FAST, *CROSS_ENTROPY, *settings(train__steps=2, distill="{rounds: 1, steps: 2}")]
    bench.train(*brief)
    bench.distill("--teacher", "tiny", *brief)
    bench.json("export", "tiny-dcd1", "--out", out := tmp_path / "out")
    bench.json("import", out, "--name", "back")
    assert essentials(bench, "back") == essentials(bench, "tiny-dcd1")
    assert json.loads((out / "config.json").read_text())["model_type"] == "duo_scale"
    assert "local mixing over 5 positions" in (out / "README.md").read_text()


@pytest.mark.parametrize("folder", [DUO, MDLM])
def test_an_export_has_the_authors_layout(bench, tmp_path, folder):
    bench.json("import", folder, "--name", "theirs")
    out = tmp_path / "out"
    bench.json("export", "theirs", "--out", out)
    assert sorted(each.name for each in out.iterdir()) == FILES
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (out, folder))
    assert ours["duo_scale"]["version"] == 3 and ours.items() >= theirs.items()
    ours, theirs = (load_file(each / "model.safetensors") for each in (out, folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_transformers_loads_the_tokenizer_and_the_card_tells_the_lineage(bench, tmp_path):
    brief = settings(train__steps=1, distill__steps=1)
    bench.train(*brief)
    bench.distill("--teacher", "tiny", *brief)
    student, out = next(run for run in bench.registry.runs() if run.record.round == 2), tmp_path / "out"
    bench.json("export", student.name, "--out", out)
    loaded, tokenizer, text = load_pretrained(str(out)), student.tokenizer(), ["über the <b>& noise"]
    assert loaded.fingerprint == tokenizer.fingerprint and loaded.encode(text) == tokenizer.encode(text)
    card = (out / "README.md").read_text("utf-8")
    assert f"distilled from {student.record.parent}, round 2" in card and "trained from scratch" in card
    assert "corpus.txt" in card and str(tmp_path) not in card


def test_the_card_gives_bounds_and_neither_paths_nor_markup(bench, tmp_path):
    text = tmp_path / "<img src=x> | ![a](b).txt"
    text.write_text("1 2 3 4 5 6 7 8 9\n" * 9)
    bench.json("import", DUO, "--name", "theirs")
    bound = bench.json("evaluate", "theirs", "--data", text, "--on", "local")
    bench.json("export", "theirs", "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert f"{bound['nll']:.4f} ± " in card and r"&lt;img src=x&gt; &#124; !\[a\](b).txt" in card
    assert str(tmp_path) not in card and str(DUO) not in card


def test_only_an_earlier_export_is_replaced_and_only_by_a_whole_one(bench, tmp_path):
    bench.json("import", DUO, "--name", "duo")
    mdlm = bench.json("import", MDLM, "--name", "mdlm")
    for taken in (tmp_path, bench.text, bench.text / "below"):
        assert bench.run("export", "duo", "--out", taken).code == 2
    out = tmp_path / "exports/out"
    bench.json("export", "duo", "--out", out)
    (out / "LICENSE").write_text("mine")
    before = {each: each.read_bytes() for each in out.iterdir()}
    with mock.patch("os.fsync", side_effect=[None, OSError(28, "No space left on device")] * 2):
        for target in (out, out.with_name("new")):
            assert "No space left" in bench.run("export", "mdlm", "--out", target).err
    assert {each: each.read_bytes() for each in out.iterdir()} == before and list(out.parent.iterdir()) == [
        out
    ]
    bench.json("export", "mdlm", "--out", out)
    assert bench.json("import", out, "--name", "mdlm") == mdlm and (out / "LICENSE").exists()


def test_the_root_the_export_and_the_source_may_be_in_s3(bench, bucket):
    bench.root, out = f"{bucket}/root", f"{bucket}/out"
    first, write = bench.json("import", MDLM, "--name", "theirs"), S3Store.write

    def fail_at_the_card(store, name, content):
        if name == "README.md":
            raise StoreError("the link is down")
        write(store, name, content)

    with mock.patch.object(S3Store, "write", fail_at_the_card):
        assert bench.run("export", "theirs", "--out", out).code == 1
    assert not open_store(out).list("")
    bench.json("export", "theirs", "--out", out)
    with mock.patch.object(S3Store, "write", fail_at_the_card):
        assert bench.run("export", "theirs", "--out", out).code == 1
    assert open_store(out).exists("model.safetensors")
    bench.json("export", "theirs", "--out", out)
    assert open_store(out).list("") == FILES
    for source in (out, f"{out}/model.safetensors"):
        assert bench.json("import", source, "--name", "back") == {**first, "ref": "back@0"}
    assert bench.run("export", "theirs", "--out", bench.root).code == 2
    assert f"{bucket}/nothing has no model" in bench.run("import", f"{bucket}/nothing", "--name", "x").err
