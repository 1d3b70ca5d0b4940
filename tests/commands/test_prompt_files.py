"""`sample --prompts` answers a file row by row, and every command can be told how to read its file."""

import datetime
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import duo_scale
from tests.release import probes
from tests.tools.convert.files import DUO
from tests.workbench import sentences, settings


@pytest.fixture
def imported(bench):
    """This model reads and writes ids, of which 0 is its EOS."""
    bench.json("import", DUO, "--name", "duo")
    return bench


def answers(bench, file, *options):
    outcome = bench.run("sample", "duo", "--steps", 2, "--prompts", file, *options)
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize(
    ("name", "content", "options", "others"),
    [
        ("a.txt", "1 2\n\n3\n", (), [{}, {}, {}]),
        ("a.csv", "prompt\n1 2\n\n3\n", (), [{}, {}, {}]),
        ("a.csv", "id,ask\na,1 2\nb,\nc,3\n", ("--column", "ask"), [{"id": each} for each in "abc"]),
        ("a.csv", "a,1 2\nb,\nc,3\n", ("--column", 2), [{"1": each} for each in "abc"]),
        (
            "a.jsonl",
            '{"prompt": "1 2", "response": "7"}\n{"prompt": null, "n": 1}\n{"m": {"a": [1]}, "prompt": "3"}',
            (),
            [{"input_response": "7"}, {"n": 1}, {"m": {"a": [1]}}],
        ),
    ],
)
def test_every_row_has_a_line_with_its_other_columns(imported, name, content, options, others):
    (file := imported.folder / name).write_text(content)
    lines = answers(imported, file, *options)
    first, last = duo_scale.load("duo", imported.root).sample(prompts=["1 2", "3"], steps=2)
    assert lines == [
        {"prompt": "1 2", "response": first.text, "cut_off": first.cut_off, **others[0]},
        {"prompt": "", "response": None, "cut_off": False, **others[1]},
        {"prompt": "3", "response": last.text, "cut_off": last.cut_off, **others[2]},
    ]


def test_each_answer_to_a_parquet_row_has_its_columns(imported):
    table = pyarrow.table({"day": [datetime.date(2020, 1, 2), None], "prompt": [None, "3"]})
    pyarrow.parquet.write_table(table, file := imported.folder / "a.parquet")
    lines = answers(imported, file, "--count", 2, "--json")
    assert [line["day"] for line in lines] == ["2020-01-02", "2020-01-02", None, None]
    assert lines[0].keys() == lines[3].keys() and lines[0]["tokens"] is None and lines[3]["tokens"][1] == 3


@pytest.mark.parametrize(("options", "room"), [((), 8), (("--new-tokens", 3), 3), (("--new-tokens", 20), 20)])
def test_an_answer_that_fills_its_room_is_marked(imported, options, room):
    (file := imported.folder / "a.txt").write_text("1 2")
    lines = answers(imported, file, "--count", 100, *options)
    assert {line["cut_off"] for line in lines} == {False, True}
    assert all(line["cut_off"] == (len(line["response"].split()) >= room) for line in lines)


def test_the_advice_to_name_a_column_can_be_followed(bench):
    (file := bench.folder / "a.csv").write_text(
        "\n".join(["id;body", *(f"1;{each}" for each in sentences(60))])
    )
    train = "train", bench.recipe, "--on", "local", "--name", "run", *settings(train__steps=1)
    for command in (train, ("evaluate", "run")):
        assert "`--column NAME`" in bench.run(*command, "--data", file).err
        result = bench.json(*command, "--data", file, "--column", "body", "--delimiter", ";")
    source = {"url": file, "column": "body"}
    assert duo_scale.evaluate("run", data=source, root=bench.root).nll == result["nll"]
    assert "--column says how to read --data" in bench.run(*train, "--column", "body").err


def test_every_command_that_reads_a_source_has_every_option_that_an_error_advises():
    code = "".join(path.read_text() for path in (Path(duo_scale.__file__).parent / "data").rglob("*.py"))
    advised = {f"--{name.replace('_', '-')}" for name in re.findall(r"\boption\(['\"](\w+)", code)}
    readers = [flags for flags in probes.flags().values() if flags.keys() & {"--data", "--prompts"}]
    assert "--column" in advised and len(readers) == 10
    assert [advised - flags.keys() for flags in readers] == [set()] * 10
