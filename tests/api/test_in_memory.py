"""Recipes and data that are given as Python's values, and `command`."""

import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch

import duo_scale
from duo_scale.api import texts
from duo_scale.api.texts import Sources
from duo_scale.config.source import Source
from duo_scale.data.sources import Corpus, Pair
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.weights import weights_sha256
from tests.workbench import TINY, sentences


def documents(sources):
    return [document.text for document in Corpus([Source.model_validate(source) for source in sources])]


def test_a_dictionary_and_a_list_train_what_the_files_do(reproduced, bench):
    recipe, lines = {**TINY, "name": "mine"}, sentences(200)
    here = {"root": bench.root, "on": "local"}
    assert duo_scale.train(recipe, data=lines, until=5, **here) == "mine@5"
    # The same texts in another form, and in another place, are the same data.
    table = datasets.Dataset.from_dict({"id": range(200), "text": lines})
    assert duo_scale.train({**recipe, "data": {**TINY["data"], "train": table}}, **here) == "mine@12"
    assert len(bench.registry.root.list("texts")) == 1
    assert weights_sha256(bench.weights("mine")) == weights_sha256(reproduced.weights("tiny"))
    assert (
        bench.json("evaluate", "mine", "--set", "resources.micro_batch=4")["nll"] == reproduced.outcome["nll"]
    )
    from_file = bench.json("evaluate", "mine", "--data", bench.text, "--rows", 4)
    assert duo_scale.evaluate("mine", data=lines, rows=4, root=bench.root).nll == from_file["nll"]
    with pytest.raises(duo_scale.DuoScaleError, match="training data was"):
        duo_scale.train(recipe, data=lines[1:], **here)


def test_a_dictionary_extends_and_takes_pythons_types_and_stays_as_it_was():
    given = {"extends": "demo", "seed": np.int64(3), "train": {"betas": (0.8, 0.9)}, "plugins": []}
    recipe = load_recipe(given)
    assert recipe == load_recipe("demo", ["seed=3", "train.betas=[0.8, 0.9]", "name=notebook"])
    assert list(given) == ["extends", "seed", "train", "plugins"]
    with pytest.raises(duo_scale.DuoScaleError, match=r"train\.lr: a setting cannot be of type object"):
        load_recipe({"extends": "demo", "train": {"lr": object()}})


AWKWARD = ["two\nlines", " padded ", '{"text": "JSON"}', "über\u2028", "/", "x" * 5000, "nul\0"]


@pytest.mark.parametrize(
    "given",
    [
        tuple(AWKWARD),
        pandas.Series(AWKWARD),
        [{"text": text, "other": object()} for text in AWKWARD],
        datasets.Dataset.from_dict({"text": AWKWARD})["text"],
        datasets.Dataset.from_dict({"text": AWKWARD[::-1]}).select(range(6, -1, -1)).with_format("pandas"),
        datasets.Dataset.from_dict({"n": range(7)}).with_transform(
            lambda rows: {"text": [AWKWARD[n] for n in rows["n"]]}
        ),
    ],
)
def test_every_form_of_the_same_texts_is_read_as_written_and_stored_once(given, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_PART_BYTES", 30)
    sources = Sources(tmp_path).of(given)
    assert documents(sources) == AWKWARD
    assert sources == Sources(tmp_path).of(AWKWARD)


def test_an_interrupted_copy_is_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_PART_BYTES", 30)
    (source,) = Sources(tmp_path).of(AWKWARD)
    os.remove(f"{source['url']}/00001.jsonl")
    assert documents(Sources(tmp_path).of(AWKWARD)) == AWKWARD


def test_texts_in_a_bucket_keep_their_key(bucket):
    def signature():
        return Corpus([Source.model_validate(source) for source in Sources(bucket).of(AWKWARD)]).signature()

    assert signature() == signature()
    assert documents(Sources(bucket).of(AWKWARD)) == AWKWARD


def test_columns_and_pairs(tmp_path):
    table = datasets.Dataset.from_dict({"q": ["why"], "a": ["because"]})
    sources = Sources(tmp_path)
    pair = [Pair("why", "because")]
    assert documents(sources.of({"texts": table, "prompt_column": "q", "response_column": "a"})) == pair
    assert documents(sources.of([{"prompt": "why", "response": "because"}])) == pair


def test_a_list_of_paths_is_read_as_paths_unless_it_is_said_to_be_texts(bench):
    sources, paths = Sources(bench.root), [str(bench.text), "mistyped.txt", "s3://bucket/folder"]
    assert sources.of(paths) == paths
    assert sources.of([Path("gone")]) == ["gone"]
    assert sources.in_settings({"data.train": ["gone"]}, lists_are_paths=True) == {"data.train": ["gone"]}
    assert documents(sources.of({"texts": paths})) == paths


@pytest.mark.parametrize(
    "given, message",
    [
        (["Some text.", "more.txt"], "could be paths or texts: item 2"),
        ([], "is empty"),
        (["text", 7], "item 2: 7 is neither"),
        (["half \ud800"], "item 1: .*surrogates"),
        ({"a set"}, "cannot be given as set"),
        (pandas.DataFrame({"text": ["a"]}), "cannot be given as DataFrame"),
        (datasets.Dataset.from_dict({"body": ["a"]}), "no column 'text' among 'body'"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), r"data\['train'\]"),
    ],
)
def test_doubtful_data_is_refused_before_anything_is_written(bench, given, message):
    with pytest.raises(duo_scale.DuoScaleError, match=message):
        duo_scale.train(bench.recipe, data=given, root=bench.root)
    assert not os.path.exists(bench.root)


def test_several_histories_have_a_column_for_each_run(reproduced):
    runs = ["tiny@8", "tiny-dcd1"]
    table = duo_scale.history(runs, reproduced.root)
    assert list(table["loss"]) == runs
    for run in runs:
        assert table["loss"][run].dropna().equals(duo_scale.history(run, reproduced.root)["loss"])
    with pytest.raises(duo_scale.DuoScaleError, match=r"history\(\[A, B\]\)"):
        duo_scale.history(*runs)


def test_a_model_gives_the_module_that_it_runs(reproduced):
    model = duo_scale.load("tiny", reproduced.root, device="cpu")
    assert isinstance(model.network, torch.nn.Module)
    row = model.encode("the noise")
    logits = model.network(torch.tensor([row]), torch.tensor([0.9], dtype=torch.float64)).at(slice(None))
    torch.testing.assert_close(logits.float().softmax(-1), model.probabilities(row, 0.9))


def test_a_command_returns_what_its_json_prints(reproduced, bench, capsys):
    root = shutil.copytree(reproduced.root, bench.root)
    assert duo_scale.command("registry show", "tiny", root=root) == bench.json("registry", "show", "tiny")
    options = {"steps": 2, "greedy_tail": True, "prompt": "-the", "sampler": {"kind": "ancestral"}}
    (drawn,) = duo_scale.command("sample", "tiny", root=root, **options)
    assert drawn["tokens"] == duo_scale.load("tiny", root).sample(**options)[0].tokens
    pairs = [{"q": "the", "a": "noise"}]
    (scored,) = duo_scale.command(
        "score", "tiny", data=pairs, prompt_column="q", response_column="a", draws=2, root=root
    )
    assert (scored["prompt"], scored["response"]) == ("the", "noise")
    assert not capsys.readouterr().out
    assert duo_scale.command("status", root=root, json=False) is None
    assert "tiny-dcd1" in capsys.readouterr().out


def test_a_plan_takes_a_dictionary_and_texts_and_writes_nothing(bench):
    changes = {"distill.rounds": 1}
    plan = duo_scale.command("plan", TINY, data=sentences(200), overrides=changes, root=bench.root)
    assert [task["kind"] for task in plan["tasks"]].count("distill") == 1
    assert not os.path.exists(bench.root)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("sample tiny", {}, "there is no command"),
        ("tensorboard", {}, "%tensorboard"),
        ("sample", {"step": 2}, "no option step; it has steps"),
        ("sample", {"steps": 0}, "Invalid value for '--steps'"),
        ("sample", {"steps": [1, 2]}, "takes one value"),
        ("sample", {"greedy_tail": "no"}, "True or False"),
    ],
)
def test_a_mistake_in_a_command_is_named(name, options, message):
    with pytest.raises(duo_scale.DuoScaleError, match=message):
        duo_scale.command(name, "tiny", **options)
