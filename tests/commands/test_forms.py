"""A model that learnt both text and pairs is asked in the form that an item has."""

import json
import math

import pytest

import duo_scale
from tests.data.preparing import write_records
from tests.workbench import Workbench, settings

EOS = 256


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("forms")) as bench:
        pairs = write_records(bench.folder / "pairs.jsonl", [{"prompt": "ab", "response": "ba"}] * 20)
        sources = [{"url": str(bench.text), "weight": 99}, {"url": str(pairs), "weight": 1}]
        bench.train(*settings(data__train=sources, data__tokenizer="bytes", objective__kind="ar"))
        yield bench


def log_likelihood(model, given, scored):
    row = [EOS, *given, *scored]
    p = model.probabilities(row)
    return pytest.approx(
        sum(math.log(p[at - 1, row[at]]) for at in range(1 + len(given), len(row))), rel=1e-4
    )


def test_each_item_is_scored_in_its_own_form_or_in_the_one_asked_for(both):
    model = duo_scale.load("tiny", both.root)
    records = [{"prompt": "the", "response": " a"}, {"prompt": "ab", "response": "ba"}]
    command = "score", "tiny", "--data", write_records(both.folder / "items.jsonl", records)

    def scored(*options):
        lines = map(json.loads, both.run(*command, *options).out.splitlines())
        return [(line["form"], line["log_likelihood"]) for line in lines]

    continuation = "text", log_likelihood(model, b"the", b" a")
    answer = "pair", log_likelihood(model, [*b"ab", EOS], [*b"ba", EOS])
    assert scored() == [continuation, answer]
    assert scored("--form", "text") == [continuation, ("text", log_likelihood(model, b"ab", b"ba"))]
    assert scored("--form", "pair")[0] == ("pair", log_likelihood(model, [*b"the", EOS], [*b" a", EOS]))
    assert model.score_each([" a"], prompts="the")[0].log_likelihood == continuation[1]


def test_a_bare_prompt_has_the_form_of_most_training_rows_also_after_an_export(both):
    both.json("export", "tiny", "--out", both.folder / "out")
    both.json("import", both.folder / "out", "--name", "back")
    asked = "--prompt", "the", "--temperature", 0
    text, pair = (both.json("sample", "tiny", *asked, "--form", form) for form in ("auto", "pair"))
    assert text["text"].startswith("<|endoftext|>the") and text["tokens"][4] != EOS
    assert pair["tokens"][:5] == [EOS, *b"the", EOS]
    assert duo_scale.load("back", both.root).sample(prompt="the", temperature=0)[0].tokens == text["tokens"]


def test_a_chat_is_answered_as_a_pair(both):
    chat = {"messages": [{"role": "user", "content": "ab"}]}
    answer = both.json("sample", "tiny", "--prompts", write_records(both.folder / "chats.jsonl", [chat]))
    assert answer["form"] == "pair" and answer["tokens"][:4] == [EOS, *b"ab", EOS]


def chat_of(question, answer, **marks):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **marks}]
    }


def scores_of(bench, records):
    out = bench.run("score", "tiny", "--data", write_records(bench.folder / "items.jsonl", records)).out
    return [(line["form"], line["log_likelihood"]) for line in map(json.loads, out.splitlines())]


def test_a_records_form_is_its_own_and_marks_for_training_leave_none_out(both):
    model = duo_scale.load("tiny", both.root)
    records = [
        chat_of("a ", "b", weight=0),
        {"prompt": "a ", "response": "b"},
        {"prompt": "Q", "response": "y", "label": 0},
        {"prompt": "Q", "response": " n", "label": False},
    ]
    assert scores_of(both, records) == [
        ("pair", log_likelihood(model, [*b"a ", EOS], [*b"b", EOS])),
        ("text", log_likelihood(model, b"a", b" b")),
        ("pair", log_likelihood(model, [*b"Q", EOS], [*b"y", EOS])),
        ("text", log_likelihood(model, b"Q", b" n")),
    ]


def test_a_bos_or_eos_written_in_the_text_is_not_scored(both):
    model = duo_scale.load("tiny", both.root)
    mark = "<|endoftext|>"
    assert model.score(f"{mark}the{mark}").nll == model.score("the").nll
    marked = model.score_each([f"{mark}the{mark}", f" a{mark}", f"b{mark}"], prompts=["", f"{mark}the", "a"])
    assert marked == model.score_each(["the", " a", "b"], prompts=["", "the", "a"])
    assert scores_of(both, [{"text": f"the{mark}"}]) == [("text", log_likelihood(model, b"", b"the"))]


def test_chats_beside_bare_prompts_need_a_form(both):
    prompts = write_records(both.folder / "mixed.jsonl", [{"text": "the"}, chat_of("ab", "ba")])
    refused = both.run("sample", "tiny", "--prompts", prompts)
    assert refused.code == 2 and "1 of the 2 prompts are chats" in refused.err and "--form" in refused.err
    assert len(both.run("sample", "tiny", "--prompts", prompts, "--form", "text").out.splitlines()) == 2
