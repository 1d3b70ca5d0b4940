"""What is learnt from a chat or a pair, in every container."""

import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from duo_scale.config.source import PromptSource
from duo_scale.data.sources.prompts import read_prompts
from tests.data.preparing import examples, opened, prepared, refusal, write_records
from tests.workbench import settings

INPUTS = Path(__file__).with_name("inputs")
HULL = "When is high tide in Hull?"
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Hull"}}</tool_call>'
LEARNT = {
    "chat-turns": [
        ("Name a tree.", "An oak."),
        ("user: Name a tree.\nassistant: An oak.\nuser: And a bird?", "A wren."),
        ("Name a river.", "The Nile."),
        ("Name a metal.", "Tin."),
        ("Name a fish.", "A pike."),
    ],
    "chat-not-to-learn": [
        ("user: Two and two?\nassistant: Five.\nuser: Try again.", "Four."),
        ("Five and five?", "Ten."),
    ],
    "chat-columns": [
        ('system: Answer in French.\n<tools>[{"name": "tide"}]</tools>\nuser: Name a fruit.', "Une pomme.")
    ],
    "chat-tools": [
        (HULL, CALL),
        (f"user: {HULL}\nassistant: {CALL}\ntool: 14:05", "At five past two."),
        (HULL, f"Let me look.\n{CALL}"),
    ],
    "pairs-mixed": [("Name a tree.", "An oak."), ("Name a bird.", "A wren.")],
}


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]


def learnt(bench, *source):
    data = prepared(bench, *source, length=200)
    return [(bytes(prompt[1:-1]).decode(), bytes(response).decode()) for prompt, response in examples(data)]


def learnt_from(bench, *records):
    return learnt(bench, write_records(bench.folder / "records.jsonl", records))


@pytest.mark.parametrize("name", LEARNT)
def test_every_wanted_answer_is_learnt_from_json_and_from_csv(bench, name):
    path = INPUTS / f"{name}.jsonl"
    assert learnt(bench, path) == LEARNT[name]
    records = [json.loads(line) for line in path.read_text().splitlines()]
    cells = [
        {key: json.dumps(value) if isinstance(value, list) else value for key, value in record.items()}
        for record in records
    ]
    pd.DataFrame(cells).to_csv(bench.folder / "a.csv", index=False)
    assert learnt(bench, bench.folder / "a.csv") == LEARNT[name]


@pytest.mark.parametrize("name", ["chat-not-to-learn", "chat-columns", "chat-tools", "pairs-mixed"])
def test_parquet_which_fills_absent_keys_with_nulls_gives_the_same(bench, name):
    records = [json.loads(line) for line in (INPUTS / f"{name}.jsonl").read_text().splitlines()]
    path = bench.folder / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
    assert learnt(bench, path) == LEARNT[name]


@pytest.mark.parametrize("name", LEARNT)
def test_what_datasets_makes_of_a_file_gives_the_same(bench, name):
    """It stores turns that differ in their keys or types as Arrow's JSON."""
    folder = bench.folder / "set"
    folder.mkdir()
    shutil.copyfile(INPUTS / f"{name}.jsonl", folder / "train.jsonl")
    loaded = datasets.load_dataset(str(folder), split="train", cache_dir=str(bench.folder / "cache"))
    loaded.to_parquet(bench.folder / "a.parquet")
    loaded.save_to_disk(bench.folder / "saved")
    for source in (f"hub:{folder}", bench.folder / "a.parquet", bench.folder / "saved"):
        assert learnt(bench, source) == LEARNT[name], source


def test_a_null_text_does_not_hide_the_chat_beside_it(bench):
    assert learnt_from(bench, {"text": None, "messages": chat("a", "b")}) == [("a", "b")]


def test_a_chat_in_a_named_csv_column_is_a_chat(bench):
    path = bench.folder / "a.csv"
    pd.DataFrame({"id": [7], "dialogue": [json.dumps(chat("a", "b"))]}).to_csv(path, index=False)
    assert learnt(bench, path, "--column", "dialogue") == [("a", "b")]
    assert learnt(bench, path, "--column", 2, "--header") == [("a", "b")]
    pd.DataFrame({"dialogue": [chat("a", "b")]}).to_csv(path)
    assert "not in JSON" in refusal(bench, path, "--column", "dialogue")


def test_of_trls_prompt_and_completion_only_the_completion_is_learnt(bench):
    turns = chat("a", "b", "c", "d")
    wanted = {"prompt": turns[:3], "completion": turns[3:], "label": True}
    rejected = {"prompt": "e", "completion": "f", "label": False}
    assert learnt_from(bench, wanted, rejected) == [("user: a\nassistant: b\nuser: c", "d")]


def test_llama_factorys_calls_and_history_are_learnt(bench):
    turns = [("human", HULL), ("function_call", '{"name": "tide", "arguments": {"port": "Hull"}}')]
    turns += [("observation", "14:05"), ("gpt", "At five past two.")]
    record = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert learnt_from(bench, record) == LEARNT["chat-tools"][:2]
    record = {"system": "s", "history": [["a", "b"]], "prompt": "c", "response": "d"}
    assert learnt_from(bench, record) == [
        ("system: s\nuser: a", "b"),
        ("system: s\nuser: a\nassistant: b\nuser: c", "d"),
    ]


def test_a_file_of_prompts_is_laid_out_as_training_was():
    (row,) = read_prompts(PromptSource(url=str(INPUTS / "chat-columns.jsonl")))
    assert row.prompt == LEARNT["chat-columns"][0][0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [*chat("a", "b", "c"), {"role": "Ada", "content": "d"}]}, "the role 'ada' is unknown"),
        ({"messages": chat([{"type": "image"}], "b")}, "a part of the type 'image'"),
        ({"messages": [{"role": "assistant", "content": "b", "weight": 0.5}]}, "the `weight` 0.5"),
        ({"messages": chat("a", "b"), "label": 0}, "may be a class or a verdict"),
        ({"messages": chat("a", "b"), "tools": "a hammer"}, "`tools` must be JSON"),
        ({"messages": chat("a", "\ud83d")}, "lone surrogate"),
        ({"messages": chat(*"ab" * 1001)}, "1,001 answers, and the limit is 1,000"),
        ({"prompt": "a", "response": "b" * 2**20}, "the limit for a pair or a chat is 1,048,576"),
    ],
)
def test_what_cannot_be_learnt_as_meant_is_refused_with_its_line(bench, record, cause):
    path = write_records(bench.folder / "a.jsonl", [{"messages": chat("a", "b")}, record])
    error = refusal(bench, path)
    assert "a.jsonl, line 2" in error and cause in error


def test_a_chat_lies_on_one_side_of_the_held_out_split(bench):
    chats = [{"messages": chat(*letter * 6)} for letter in "abcdefghij"]
    path = write_records(bench.folder / "a.jsonl", chats)
    chosen = settings(data__train=path, data__tokenizer="bytes", data__length=64, data__hold_out=0.15)
    found = bench.json("prepare", "--recipe", bench.recipe, *chosen)
    train, held_out = (
        [bytes(response) for _, response in examples(opened(found[side]["url"]))]
        for side in ("train", "validation")
    )
    assert (len(train), len(held_out)) == (24, 6) and not set(train) & set(held_out)


@pytest.mark.parametrize("marked", ["{0}{1}", "{1}{0}", "{0}{1}{0}{0}\n"])
def test_text_that_has_its_bos_or_eos_gets_it_once(bench, marked):
    def write(name, form):
        lines = bench.text.read_text().splitlines()
        return write_records(bench.folder / name, [form.format("<|endoftext|>", line) for line in lines])

    assert prepared(bench, write("a.jsonl", marked)).fingerprint == prepared(bench, bench.text).fingerprint
    pair = {key: marked.format("<|endoftext|>", key) for key in ("prompt", "response")}
    assert learnt_from(bench, pair) == [("prompt", "response")]


def test_a_line_of_eos_alone_adds_no_second_one(bench):
    path = bench.folder / "stories.txt"
    path.write_text(bench.text.read_text().replace("\n", "\n<|endoftext|>\n"))
    assert prepared(bench, path).fingerprint == prepared(bench, bench.text).fingerprint
