"""What a tokenizer makes of the text that a user gives: always the same, all of it, or a clear refusal."""

import json
import re
from unittest import mock

import pytest
import tokenizers

from duo_scale.config.recipe import Sampling
from duo_scale.data.tokenizer import Tokenizer, load_pretrained, train_bpe
from duo_scale.errors import UserError
from duo_scale.sampling.base import FREE
from duo_scale.tasks.conditioning import conditioning_rows
from tests.workbench import sentences

END = "<|endoftext|>"


def filled(tokenizer, template, word):
    """The text with the last token of `word` in every gap."""
    token = tokenizer.encode([f"a {word}"])[0][-1]
    run = mock.Mock(
        **{
            "tokenizer.return_value": tokenizer,
            "record.recipe.data.length": 64,
            "record.method.is_causal": False,
            "record.method.block": None,
        }
    )
    (given,) = conditioning_rows(Sampling(steps=1, count=1, infill=template), run)
    return [token if each == FREE else each for each in given[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("google-t5/t5-small", "FacebookAI/xlm-roberta-base"),
        *("google-bert/bert-base-uncased", "openai-community/gpt2"),
    ],
)
def test_infilling_adds_no_space_and_loses_none(name):
    tokenizer = load_pretrained(name)
    for template in ("the {1}, he said {1}ing now.", "a {1}5 or {1} {1}. so {1}", "a {1}s and {1}0 more"):
        assert tokenizer.decode(filled(tokenizer, template, "work")) == template.replace("{1}", "work")
    # Where the text itself breaks at the gaps, the tokens are those that training saw.
    assert [filled(tokenizer, "the {1}, the {1} is.", "work")] == tokenizer.encode(["the work, the work is."])


def without_unknown(model):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Tokenizer("small", backend.to_str(), 0, 0)


WORDS = {END: 0, "a": 1, "b": 2, ",": 3}
MODELS = {
    "words": tokenizers.models.WordLevel(WORDS, "[UNK]"),
    "pieces": tokenizers.models.WordPiece(WORDS),
    "unigram": tokenizers.models.Unigram([(word, -1.0) for word in WORDS]),
    "bpe": tokenizers.models.BPE(WORDS, [], unk_token="[UNK]"),
}


def test_a_tokenizer_of_whole_words_cannot_end_one_after_a_gap():
    tokenizer = without_unknown(MODELS["words"])
    assert filled(tokenizer, "{1}, a {1} a", "b") == [2, 3, 1, 2, 1]
    with pytest.raises(UserError, match="put a space before it"):
        filled(tokenizer, "{1}a", "b")


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("character", ["é", "\udcff"], ids=["unknown", "surrogate"])
def test_a_character_that_cannot_be_encoded_is_named(kind, character):
    with pytest.raises(UserError, match=re.escape(f"cannot encode {character!r}")):
        without_unknown(MODELS[kind]).encode(["a b", f"a {character} b"])


def test_prepare_names_what_it_cannot_encode(bench):
    (file := bench.folder / "tokenizer.json").write_text(without_unknown(MODELS["unigram"]).definition)
    bench.text.write_text("a b\n" + "ab" * 50 + "é\n", "utf-8")
    outcome = bench.run("prepare", bench.text, "--out", bench.root, "--tokenizer", file, "--length", 4)
    assert outcome.code == 2 and "cannot encode 'é'" in outcome.err


def test_bpe_dropout_is_left_off(bench):
    plain = train_bpe("bpe:283", sentences(50))
    definition = json.loads(plain.definition)
    definition["model"]["dropout"] = 0.5
    (file := bench.folder / "tokenizer.json").write_text(json.dumps(definition))
    options = "--tokenizer", file, "--length", 12, "--json"
    first, second = (bench.run("prepare", bench.text, "--out", bench.folder / out, *options) for out in "ab")
    assert json.loads(first.out)["fingerprint"] == json.loads(second.out)["fingerprint"]
    assert "BPE dropout" in first.err
    # A run of format version 1 stores the tokenizer with its dropout.
    assert Tokenizer("old", file.read_text(), 0, 0).encode(sentences(9)) == plain.encode(sentences(9))
