import json
import os
import subprocess
import sys

import pytest
from pydantic import ValidationError

from duo_scale.config.source import Source
from duo_scale.data.sources import Corpus
from duo_scale.errors import SourceMissingError
from tests.data.sources.reading import corpus, refusal, texts, write


def test_sources_keep_their_order_and_detokenizers(tmp_path):
    first = Source(url=str(write(tmp_path / "z.txt", "z")), detokenizer="ptb")
    second = Source.model_validate(str(write(tmp_path / "a.txt", "a")))
    assert [each[:2] for each in Corpus([first, second])] == [("z", "ptb"), ("a", None)]


def test_signature_follows_content_and_options_but_not_spelling(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", "text\na")
    monkeypatch.chdir(tmp_path)
    original = json.dumps(corpus(path).signature())
    assert json.dumps(corpus("./a.csv", documents="line", column=[]).signature()) == original
    assert json.dumps(corpus(path, strip=True).signature()) != original
    os.utime(write(path, "text\nb"), (1e9, 1e9))
    assert json.dumps(corpus(path).signature()) != original


def test_progress_rises_to_one(tmp_path):
    paths = [write(tmp_path / name, ("x" * 999 + "\n") * 2000) for name in ("a.txt", "b.txt")]
    source = Corpus([Source(url=str(path)) for path in paths])
    for _ in range(2):
        fractions = [source.fraction_read() for _ in source]
        assert fractions == sorted(fractions)
        assert fractions[1000] == pytest.approx(0.25, abs=0.1)
        assert fractions[3000] == pytest.approx(0.75, abs=0.1)
        assert source.fraction_read() == 1


def test_a_limit_counts_each_sources_records_and_reads_no_further(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": " "}\n{"text": "b"}\n{broken\n')
    assert texts(path, limit=2) == ["a"] and texts(path, limit=3) == ["a", "b"]
    assert "line 4" in refusal(path, limit=4)
    for name in "xy":
        write(tmp_path / f"folder/{name}.txt", f"{name}1\n{name}2\n")
    both = Corpus([Source(url=str(path), limit=1), Source(url=str(tmp_path / "folder"), limit=3)])
    assert [document.text for document in both] == ["a", "x1", "x2", "y1"]
    assert corpus(path, limit=2).signature() != corpus(path, limit=3).signature()


def test_expected_records_are_held_against_a_source_that_ends_before_its_limit(tmp_path):
    path = write(tmp_path / "a.txt", "a\nb\nc\n")
    assert texts(path, limit=2, expected_records=100) == ["a", "b"]
    assert texts(path, limit=4, expected_records=3) == ["a", "b", "c"]
    assert "has 3 records, not the 100 expected" in refusal(path, limit=4, expected_records=100)


def test_python_docs():
    paragraphs = texts("builtin:python-docs")
    assert 1_000_000 < sum(map(len, paragraphs)) < 1_700_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert all(text == " ".join(text.split()) and text.strip("-=+ ") for text in paragraphs)
    assert "Text wrapping and filling." in paragraphs
    assert any(text.startswith("Assert statements are a convenient way") for text in paragraphs)
    assert len(corpus("builtin:python-docs").signature()[0]["sha256"]) == 64
    with pytest.raises(SourceMissingError, match="python-docs"):
        corpus("builtin:shakespeare")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "a.txt", "encoding": "base64"}, "not an encoding"),
        ({"url": "a.csv", "delimiter": "::"}, "one character"),
        ({"url": "a.txt", "limit": 0}, "greater than or equal to 1"),
        ({"url": "a.txt", "subset": "test"}, "--subset"),
        ({"url": "hub:org/name", "format": "csv"}, "--format"),
    ],
)
def test_options_are_checked(options, cause):
    with pytest.raises(ValidationError, match=cause):
        Source(**options)


def test_importing_is_light():
    code = "import sys, duo_scale.data.sources; print({'torch', 'datasets', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
