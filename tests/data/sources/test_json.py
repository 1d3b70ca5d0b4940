import json
import random

import pytest

from duo_scale.data.sources import json_records
from tests.data.sources.reading import corpus, refusal, texts, write


@pytest.mark.parametrize("name", ["a.json", "a.JSONL"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"text": "a"}\n"b"', ["a", "b"]),
        ('{"Text": "a", "text": "b"}', ["b"]),
        ('{"text": ["a", "b"], "hash": 18446744073709551615}', ["a\nb"]),
        (r'"\ud83d\ude42 \\ud83d \u0000"', ["🙂 \\ud83d \0"]),
        (" \n", []),
        ("", []),
    ],
)
def test_a_record_a_line_is_read_under_either_name(tmp_path, name, content, expected):
    assert texts(write(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[{"text": "a"}, {"id": 1, " Text ": "b"}]', ["a", "b"]),
        ('["a", "b"]', ["a", "b"]),
        ('{\n  "text": "a"\n}', ["a"]),
        ('{\n  "text": "a"\n}\n{\n  "text": "b"\n}{"text": "c"}', ["a", "b", "c"]),
        ("[]", []),
    ],
)
def test_other_shapes_are_json_and_not_json_lines(tmp_path, content, expected):
    assert texts(write(tmp_path / "a.json", content)) == expected
    misnamed = write(tmp_path / "a.jsonl", content)
    assert "`--format json`" in refusal(misnamed)
    assert texts(misnamed, format="json") == expected


@pytest.mark.parametrize("other", ["NaN", '"\\ud83d"'])
def test_what_python_writes_in_other_fields_is_read_as_json_lines(tmp_path, other):
    path = write(tmp_path / "a.json", f'{{"text": "a", "other": {other}}}\n')
    assert "`--format jsonl`" in refusal(path)
    assert texts(path, format="jsonl") == ["a"]


def test_columns_join_and_nulls_are_blank(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"a": "x", "b": "y"}\n\n{"a": null, "b": ""}\n{"a": "z", "b": null}')
    source = corpus(path, column=["b", "a"], expected_records=3)
    assert [document.text for document in source] == ["y x", "z"]
    assert source.blank == 1


@pytest.mark.parametrize("piece", [4, 7, 64])
def test_any_chunking_agrees_with_the_standard_parser(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(json_records, "PIECE_CHARACTERS", piece)
    rng = random.Random(piece)
    extras = [None, True, -1.5e-30, 2**70, {"text": [1, {}]}]
    records = [
        {"x": rng.choice(extras), "text": "a" + "".join(rng.choices('é🙂"\\\n]}, ', k=rng.randrange(30)))}
        for _ in range(200)
    ]
    for indent in (None, 2):
        path = write(tmp_path / "a.json", json.dumps(records, indent=indent))
        assert texts(path) == [record["text"] for record in records]


@pytest.mark.parametrize(("name", "piece"), [("a.jsonl", 4), ("a.json", 4), ("a.json", 2**18)])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"body": "a"}', "no column 'text' among 'body'. Choose one with `--column"),
        ('{"text": "a", "text": "b"}', "2 columns are named 'text'"),
        ('{"text": 7}', "7 (int), not text"),
        ('{"text": {"en": "a"}}', "a nested object"),
        ('{"text": ["a", 1]}', "other things than strings"),
        ('{"text": "\\ud83d"}', "lone surrogate \\ud83d"),
        ('{"text": "a', "cut short"),
        ('"a', "cut short"),
        ('"\\ud83d"', "lone surrogate \\ud83d"),
        ('"\\ud83d\\u0041"', "lone surrogate \\ud83d"),
        ('"\\ud83d\\n"', "lone surrogate \\ud83d"),
        ('{"text": "a\n{"text": "b"}', "not valid JSON"),
        ("[1]", "an object or a string"),
        pytest.param('{"x": ' + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"x": ' * 100_000, "nested too deeply", id="deep-objects"),
    ],
)
def test_broken_records_name_their_line(tmp_path, monkeypatch, name, piece, record, cause):
    monkeypatch.setattr(json_records, "PIECE_CHARACTERS", piece)
    message = refusal(write(tmp_path / name, '{"text": "fine"}\n\n' + record))
    assert f"{name}, line 3: " in message and cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('["a", "b"', "cut short"),
        ('["a",\n"b" "c"]', "line 2: this is not valid JSON"),
        ('["a",\n]', "line 2: this is not valid JSON"),
        ('["\\ude00"]', "not valid JSON"),
        ('["a"]\n["b"]', "line 2: more follows"),
        ('["a"]\n{"text": "b"}', "line 2: more follows"),
    ],
)
def test_broken_arrays(tmp_path, content, cause):
    assert cause in refusal(write(tmp_path / "a.json", content))
