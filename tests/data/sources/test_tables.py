import csv
import io
import random

import pytest

from tests.data.sources.reading import refusal, texts, write


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,c',
        "id;text\n1;a, b\n2;c\n",
        "id\ttext\n1\ta, b\n2\tc\n",
        "id|TEXT \n1|a, b\n2|c\n",
        "sep=:\nid:text\n1:a, b\n2:c\n",
        'id, text\n1, "a, b"\n2, c\n',
        'id, text,\n1, "a, b",\n2, c,\n',
        '"id"; "text"\n"1"; "a, b"\n"2"; "c"\n',
        '\n,,\nid,text,\n1,"a, b",\n,,\n  \n2,c,\n\n',
        '"last, first";text\nx, y;a, b\nx, y;c\n',
        'text\n"a, b"\nc\n',
        '"long\nname",text\n1,"a, b"\n2,c\n',
    ],
)
def test_dialects_give_the_same_documents(tmp_path, content):
    assert texts(write(tmp_path / "a.CSV", content)) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "option", "value"),
    [
        ("a.csv", "last, first, middle;text\nx, y, z;a, b\nx, y, z;c\n", "delimiter", ";"),
        ("a.tsv", 'id,text\n1,"a, b"\n2,c', "delimiter", ","),
        ("a.csv", 'Survey answers (spring)\n\nid,text\n1,"a, b"\n2,c\n', "skip_lines", 1),
        ("a.csv", '"Spring" survey, by text;;\n;;\nid;text;score\n1;a, b;0\n2;c;0\n', "skip_lines", 2),
        ("a.tsv", "# Exported: 2024-03-26\n# Source: survey\nid\ttext\n1\ta, b\n2\tc\n", "skip_lines", 2),
        ("a.tsv", 'id\ttext\n1\t"a, b"\n2\tc\n', "quoting", True),
    ],
)
def test_a_refusal_names_the_option_that_reads_the_table(tmp_path, name, content, option, value):
    path = write(tmp_path / name, content)
    assert f"(recipe key `{option}`)" in refusal(path)
    assert texts(path, **{option: value}) == ["a, b", "c"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_reads_back_what_a_csv_writer_wrote(tmp_path, delimiter, quoting):
    rng = random.Random(0)
    for _ in range(50):
        documents = ["".join(rng.choices(' ,;|\t"\né', k=rng.randrange(8))) + "a" for _ in range(5)]
        saved = io.StringIO()
        csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows(
            [("id", "text"), *enumerate(documents)]
        )
        assert texts(write(tmp_path / "a.csv", saved.getvalue())) == documents


def test_cells_stay_text(tmp_path):
    cells = ["007", "NA", "null", "1e5", "TRUE", " padded ", "back\\slash", '5" nail', "x" * 1_000_000]
    assert texts(write(tmp_path / "a.csv", "id,text\n" + "".join(f"1,{cell}\n" for cell in cells))) == cells


def test_tables_without_a_header(tmp_path):
    path = write(tmp_path / "a.csv", '"3","Rates rise","Again, they say."\n"4","A probe","It lands; ok."\n')
    expected = ["Rates rise Again, they say.", "A probe It lands; ok."]
    assert texts(path, column=[2, 3]) == texts(path, column=["2", "3"], header=False) == expected
    assert "--no-header" in refusal(path)
    assert "from 1 to 3" in refusal(path, column=4)
    assert "from 1 to 3" in refusal(path, header=False)
    assert texts(write(path, "one\ntwo\n"), header=False) == ["one", "two"]
    assert texts(write(path, "1;a\n2;b, c\n"), column=2) == ["a", "b, c"]
    assert texts(write(path, '1,"a, ""b"", c"\n2, d\n'), column=2) == ['a, "b", c', " d"]
    assert texts(write(path, "1, a\n2, b\n"), column=2) == [" a", " b"]
    assert texts(write(path, '1, "a, b"\n2, c\n'), column=2) == ["a, b", "c"]


def test_ambiguity_is_settled_by_an_option(tmp_path):
    path = write(tmp_path / "a.csv", "id,text\n1,a\n")
    assert "may be a header or data" in refusal(path, column=2)
    assert texts(path, column=2, header=True) == ["a"]
    assert "--delimiter" in refusal(write(path, "1;a,b\n2;c,d\n"), column=2)
    assert texts(path, column=2, delimiter=";") == ["a,b", "c,d"]
    assert "--column 1" in refusal(write(path, "text,text\na,b\n"))
    assert texts(path, column=2, header=True) == ["b"]


@pytest.mark.parametrize(
    "cells",
    [['"Hello," she said.', '"Bye"'], ['"Never closed', "next"], ['"Bye"', 'a 5" nail']],
)
def test_tsv_written_without_quoting_keeps_its_quotes(tmp_path, cells):
    rows = "".join(f"1\t{cell}\n" for cell in cells)
    for content, options in (("id\ttext\n" + rows, {}), (rows, {"column": 2})):
        path = write(tmp_path / "a.tsv", content)
        assert "--no-quoting" in refusal(path, **options)
        assert texts(path, quoting=False, **options) == cells


def test_tsv_that_reads_both_ways(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"a\n2\tb"\n')
    assert "line 2: a field starts with a quote" in refusal(path)
    assert "line 2: a field starts with a quote" in refusal(path, format="tsv")
    assert texts(path, quoting=False) == ['"a', 'b"']
    assert texts(path, quoting=True) == texts(path, format="csv") == ["a\n2\tb"]


def test_tsv_that_reads_one_way_needs_no_option(tmp_path):
    assert texts(write(tmp_path / "a.tsv", 'a, b\ttext\n1\ta 5" nail, "bent"\n')) == ['a 5" nail, "bent"']
    assert texts(write(tmp_path / "a.tsv", '"id"\t"text"\n"1"\t"a ""b"""\n')) == ['a "b"']


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: this row has 3 fields and the first has 2"),
        ("sep=,\nid,text\n\n1\n", "line 4: this row has 1 field and"),
        ("text\na, b\n", "line 2: this row has 2 fields"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote opened in this row is never closed"),
        ('id,text\n1,"a\n2,"b"\n', "line 2: a quote in this row is unclosed"),
        ("id,body\n1,a\n", "line 1: there is no column 'text' among 'id', 'body'"),
        ("My export, May\n\nid,text\n1,a\n", "--skip-lines"),
        ("My export\nid,text\nnumber,text\n1,a\n", "--skip-lines"),
        ("id,kind\n1,text\n2,image\n", "no column 'text' among 'id', 'kind'"),
        (",kind\n0,text\n1,image\n", "no column 'text' among '', 'kind'"),
        ("word\nimage\ntext\nsound\n", "no column 'text' among 'word'"),
        ("sentence\nFirst one.\nText, images\nThe last, one.\n", "no column 'text' among 'sentence'"),
        ("sentence\nfirst one\ntext, images\nthe last, one\n", "no column 'text' among 'sentence'"),
        ("sentence\nFirst one.\nText;images\nlast;one\n", "no column 'text' among 'sentence'"),
        ("\n\nid,text\n1,a\n2\n", "line 5: this row has 1 field"),
    ],
)
def test_broken_tables_name_their_line(tmp_path, content, cause):
    assert cause in refusal(write(tmp_path / "a.csv", content))
