"""Examples that do not fit a row are counted in every figure, and many of them are refused."""

from pathlib import Path

import pytest

import duo_scale
from tests.data.preparing import prepared, write_records
from tests.workbench import settings

ON_PAIRS = settings(data__tokenizer="bytes", data__length=12, train__steps=1)


def write_pairs(path, count, long_ones):
    """A long one needs a row of 25 tokens, but for the last, which needs 30."""
    sizes = dict.fromkeys(long_ones, 20) | dict.fromkeys(long_ones[-1:], 25)
    return write_records(path, [{"prompt": "ab", "response": "x" * sizes.get(at, 3)} for at in range(count)])


def test_training_refuses_to_lose_more_than_a_hundredth_unless_the_recipe_asks(bench):
    changes = *ON_PAIRS, *settings(data__train=write_pairs(bench.folder / "a.jsonl", 100, [3, 4, 5, 95]))
    for _ in range(2):
        refused = bench.run("train", bench.recipe, "--on", "local", *changes)
        assert refused.code == 2 and not bench.registry.names()
        assert "data.length of 30" in refused.err and "--set data.max_too_long=0.1" in refused.err
    bench.train(*changes, *settings(data__length=30), "--name", "whole")
    assert bench.json("evaluate", "whole")["examples_left_out"] == 0

    bench.train(*changes, *settings(data__max_too_long=0.1))
    assert bench.json("evaluate", "tiny")["examples_left_out"] == 1
    assert duo_scale.history("tiny", bench.root).validation_examples_left_out.tolist() == [1]
    assert bench.json("status", "tiny")["runs"][0]["warnings"] == [
        "tiny's training leaves out 3 examples that are too long",
        "tiny's validation leaves out 1 example that is too long",
    ]
    assert "(without 1 example that is too long)" in Path(bench.json("report")["report"]).read_text()


def test_evaluate_refuses_or_says_what_it_leaves_out(bench):
    bench.train(*ON_PAIRS, *settings(data__train=write_pairs(bench.folder / "a.jsonl", 40, [])))
    few = write_pairs(bench.folder / "few.jsonl", 200, [0, 1])
    assert "leaving out 2 examples that are too long" in bench.run("evaluate", "tiny", "--data", few).out
    many = write_pairs(bench.folder / "many.jsonl", 200, range(150))
    with pytest.raises(duo_scale.DuoScaleError, match=r"150 of 200 examples.*data.length of 30"):
        duo_scale.evaluate("tiny", data=many, root=bench.root)
    score = duo_scale.evaluate("tiny", data=many, max_too_long=0.75, root=bench.root)
    assert (score.examples_left_out, score.tokens) == (150, 50 * 4)
    rows = prepared(bench, many, "--max-too-long", 1, length=12).store.url
    assert "--max-too-long 0.75" in bench.run("evaluate", "tiny", "--data", rows).err
