import codecs

import pytest

from duo_scale.data.sources import Corpus, json_records
from duo_scale.old_formats.packing_v1 import SourceV1
from tests.data.sources.reading import INPUTS, corpus, refusal, texts, write

DOCUMENTS = [" A café, 表 and 🙂. ", 'She said "hi".']
SAMPLES = {
    "a.txt": ' A café, 表 and 🙂. \n\nShe said "hi".\n',
    "a.csv": 'id,text\n1," A café, 表 and 🙂. "\n\n2,"She said ""hi""."\n',
    "a.jsonl": '{"text": " A café, 表 and \\ud83d\\ude42. "}\n\n{"text": "She said \\"hi\\"."}\n',
    "a.json": '[\n{"n": -1.5e3, "text": " A café, 表 and 🙂. ", "ok": false},\n"She said \\"hi\\"."\n]\n',
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("piece", [5, 2**18])
def test_marks_and_line_endings_change_nothing(tmp_path, monkeypatch, name, piece):
    monkeypatch.setattr(json_records, "PIECE_CHARACTERS", piece)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        for ending in ("\n", "\r\n", "\r"):
            saved = ("\ufeff" + SAMPLES[name].replace("\n", ending)).encode(encoding)
            assert texts(write(tmp_path / name, saved)) == DOCUMENTS


def test_only_the_marks_of_utf_8_16_and_32_count(tmp_path):
    assert texts(write(tmp_path / "a.txt", "+/v8 is 1+1, café")) == ["+/v8 is 1+1, café"]
    assert texts(write(tmp_path / "a.txt", "„1•3 é".encode("cp1252")), encoding="cp1252") == ["„1•3 é"]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_files_joined_with_cat(tmp_path, name):
    assert texts(write(tmp_path / name, SAMPLES[name].encode("utf-8-sig") * 2)) == DOCUMENTS * 2


def test_lines_paragraphs_and_files(tmp_path):
    path = write(tmp_path / "a.txt", "\n one\ntwo\x0c\u2028more \n \t\nthree\n\n")
    assert texts(path) == [" one", "two\x0c\u2028more ", "three"]
    assert texts(path, strip=True) == ["one", "two\x0c\u2028more", "three"]
    assert texts(path, documents="paragraph") == [" one\ntwo\x0c\u2028more ", "three"]
    assert texts(path, documents="file") == [" one\ntwo\x0c\u2028more \n \t\nthree"]


def test_blank_records_are_counted_afresh(tmp_path):
    source = corpus(write(tmp_path / "a.txt", "a\n\n \nb"), expected_records=4)
    assert [each.text for each in (*source, *source)] == ["a", "b", "a", "b"]
    assert source.blank == 2
    assert "has 4 records, not the 2 expected" in refusal(tmp_path / "a.txt", expected_records=2)


def test_legacy_encoding_must_be_named(tmp_path):
    path = write(tmp_path / "a.txt", b"plain\r\n" * 50_000 + "café €5\r\n".encode("cp1252"))
    message = refusal(path)
    assert "a.txt, line 50001: byte 0xe9" in message and "--encoding" in message
    assert texts(path, encoding="windows-1252")[-1] == "café €5"


def test_a_named_encoding_never_garbles_other_files(tmp_path):
    write(tmp_path / "old.txt", "café".encode("cp1252"))
    write(tmp_path / "marked.txt", "naïve".encode("utf-8-sig"))
    assert texts(tmp_path, encoding="cp1252") == ["naïve", "café"]
    for text in ("naïve", "a" + "表" * 5000, "a naïve " * 5000, "x é", "½ § ¶ © ® ± ¿"):
        write(tmp_path / "new.txt", text)
        assert "new.txt looks like UTF-8" in refusal(tmp_path, encoding="cp1252")


def test_utf16_without_a_mark(tmp_path):
    path = write(tmp_path / "a.txt", "one\ntwo".encode("utf-16-le"))
    assert "--encoding utf-16-le" in refusal(path)
    assert "--encoding utf-16-le" in refusal(path, encoding="utf-16")
    assert texts(path, encoding="utf-16-le") == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\nb\0c\n", "line 2: there is a NUL"),
        (b"a\n\xe8\xa1", "line 2: byte 0xe8 0xa1"),
        (codecs.BOM_UTF16_LE + b"a\0\n\0\x00\xd8b\0", "line 2: byte 0x00 0xd8"),
        ('\n{"text": "a"}\n', "line 2: this is named like plain text but looks like JSON"),
        ("id\ttext\n1\ta\n", "--format tsv"),
        ('text, label\nGood, 1\n"Bad, sadly", 0\n', "--format csv"),
        ("Text, Star rating\n" + "Good, 5\n" * 9, "--format csv"),
        ("<!DOCTYPE html>\n", "web page"),
    ],
)
def test_refuses_what_is_not_text(tmp_path, content, cause):
    assert cause in refusal(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize(
    "lines",
    [
        ["Text, images and sound.", "A page can hold all three, and this one holds only words."],
        ["Text, images and sound", "They are ordinary prose, with commas, as prose has."],
        ["Text, images and sound", "are what a page holds, they say"],
        ["Text; or, a history"],
    ],
)
def test_prose_that_starts_with_the_word_text_is_no_table(tmp_path, lines):
    assert texts(write(tmp_path / "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize("title", ["", "Molecules\n\n"])
def test_a_table_is_refused_whatever_its_columns_are_called(tmp_path, delimiter, title):
    table = (INPUTS / "table.txt").read_text().replace(",", delimiter)
    path = write(tmp_path / "a.txt", title + table)
    kind = "tsv" if delimiter == "\t" else "csv"
    assert f"looks like a table. Pass `--format {kind}`" in refusal(path)
    found = texts(path, format=kind, column="smiles", skip_lines=title.count("\n"))
    assert found == ["CCO", "CC(=O)O", "c1ccccc1", "CCN"]


@pytest.mark.parametrize(
    "content",
    [
        "1,CCO,46.07\n2,CCN,45.08\n3,CO,32.04\n",
        'question,answer\n"Why, then?",Because.\nWho?,"Me, I think."\n',
        "Good day, all.\tBonjour.\nThanks.\tMerci.\nYes.\tOui.\n",
        "name, city\n" + "Ann, Paris\n" * 9,
    ],
)
def test_tables_without_a_header_or_without_numbers_are_refused(tmp_path, content):
    assert "looks like a table" in refusal(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, it rained.", "Later, it stopped.", "Then, we left."] * 10,
        ["Roses are red,", "violets are blue,", "and so on,"],
        ["\tAn indented line.", "\tAnother.", "\tA third."],
        ["Some 1,000 came.", "Then 2,500 left.", "It cost 3,000."],
        ["On May 5, 1990", "On June 6, 1991", "On July 7, 1992"],
        ["int a = 1;", "int b = 2;", "int c = 3;"],
        ["He came; he saw.", "She left; it rained.", "We ate; we slept."],
        ["One,two and a typo.", "A line.", "Another line."],
        ["> A quotation", "and its answer"],
        ["> Really?", "Yes"],
    ],
)
def test_prose_with_as_many_marks_in_each_line_is_text(tmp_path, lines):
    assert texts(write(tmp_path / "a.txt", "\n".join(lines))) == lines


def test_packing_version_1_still_reads_a_table_as_text():
    assert len(list(Corpus([SourceV1(url=str(INPUTS / "table.txt"))]))) == 5


def test_a_flood_of_blank_lines_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", '"a"\n"b"\n' + "\n" * 2_000_001)
    assert "line 2000003: over 2,000,000 blank lines" in refusal(path)


def test_format_overrules_appearances(tmp_path):
    path = write(tmp_path / "a.txt", '{"text": "a"}\n')
    assert texts(path, format="text") == ['{"text": "a"}']
    assert texts(path, format="jsonl") == ["a"]
    assert texts(write(path, "Images, text, and sound\n")) == ["Images, text, and sound"]
