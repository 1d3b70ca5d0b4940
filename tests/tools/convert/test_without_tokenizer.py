"""A model that was imported with no tokenizer takes ids, and refuses text."""

import json

import pytest
import tokenizers

import duo_scale
from duo_scale.data.numerals import numerals
from duo_scale.errors import UserError
from tests.tools.convert.files import DUO
from tests.workbench import settings

REFUSAL = "imported with no tokenizer, so it takes token ids"


def as_released(size, has_mask):
    definition = json.loads(numerals(size, has_mask).to_str())
    definition["normalizer"] = None
    definition["model"]["unk_token"] = "<|endoftext|>"
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


@pytest.fixture(params=[numerals, as_released])
def imported(request, bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("duo_scale.tools.convert.vocabulary.numerals", request.param)
        bench.json("import", DUO, "--name", "bare")
    return bench


def test_text_is_refused_everywhere(imported):
    text = imported.text
    for command in (
        ("sample", "bare", "--prompt", "7 noise"),
        ("sample", "bare", "--prompt", "7 40"),
        ("sample", "bare", "--infill", "7 {2} noise"),
        ("sample", "bare", "--prompts", text),
        ("evaluate", "bare", "--data", text),
        ("score", "bare", "--data", text),
        ("train", "finetune", "--data", text, "--on", "local", *settings(init_from="bare")),
    ):
        outcome = imported.run(*command)
        assert outcome.code == 2 and REFUSAL in outcome.err, command
    assert "a judge of text cannot read" in imported.run("judge", "bare", "--judge", "./judge").err
    model = duo_scale.load("bare", imported.root)
    for call in (model.encode, model.score, model.score_each, lambda text: model.sample(prompt=text)):
        with pytest.raises(UserError, match=REFUSAL):
            call("the noise")
    assert model.encode("10 0 39") == [0, 10, 0, 39, 0]


def test_its_export_refuses_text_too(imported):
    imported.json("export", "bare", "--out", out := imported.folder / "out")
    exported = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert exported.encode("10 0 39").ids == [10, 0, 39] and exported.get_vocab_size() == 40
    with pytest.raises(Exception, match="UNK"):
        exported.encode("noise")
