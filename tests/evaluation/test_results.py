"""A stored result is the answer to the question that was asked, and says how it was made."""

import math
import shutil
import statistics
import typing

import pytest
import tokenizers
from pydantic import BaseModel

import duo_scale
from duo_scale.config.overrides import apply_overrides, nest
from duo_scale.config.recipe import Resources, Sampling, Scoring
from duo_scale.data.shards import Dataset
from duo_scale.registry.results import BoundResult
from duo_scale.tasks.evaluation_specs import EvaluateTask, HfScoreTask, JudgeTask, SampleTask
from tests.workbench import WORDS, sentences, settings

LOCAL = "--on", "local"
# Another value for each setting that can change a result.
IN_THE_KEY = {
    "steps": 3,
    "count": 3,
    "seed": 1,
    "prompt": "a",
    "prompts": ["a"],
    "infill": "{1}",
    "top_p": 0.5,
    "temperature": 0.5,
    "new_tokens": 3,
    "guidance": 2.0,
    "greedy_tail": True,
    "sampler": "tweedie",
    "form": "pair",
    "is_spread": True,
    "protocol": "strict",
    "draws": 2,
    "rows": 2,
    "label": "other",
    "precision": "bfloat16",
    "ref": "tiny@8",
    "judge": "tiny@8",
    **dict.fromkeys(("url", "mixture"), "the training data"),
}
WITHOUT_EFFECT = {
    # They change the order of sums at most. The device matters through the precision that `auto` picks.
    *("workers", "min_workers", "micro_batch", "compile", "activation_checkpointing", "device"),
    # They say which task this is and when it runs, or whose folder holds the result.
    *("kind", "baseline", "model"),
    # It decides only whether the task runs.
    "max_gpu_hours",
    # It decides only whether having no result is an error.
    "is_optional",
}


def every_setting(schema, prefix=""):
    for name, field in schema.model_fields.items():
        kind = field.annotation
        is_section = not typing.get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel)
        yield from every_setting(kind, f"{prefix}{name}.") if is_section else [prefix + name]


@pytest.fixture
def copied(reproduced, bench):
    shutil.copytree(reproduced.root, bench.root)
    return bench


@pytest.mark.parametrize("kind", [EvaluateTask, SampleTask, JudgeTask, HfScoreTask])
def test_every_setting_is_in_the_key_or_declared_to_have_no_effect(reproduced, kind):
    registry = reproduced.registry
    record = registry.get("tiny").record
    scoring = {"data": record.validation_data.ref, "settings": Scoring()}
    samples = SampleTask(ref="tiny@12", settings=Sampling(steps=2, count=2), resources=Resources())
    base = {
        EvaluateTask: EvaluateTask(ref="tiny@12", resources=Resources(), **scoring),
        SampleTask: samples,
        JudgeTask: JudgeTask(samples=samples, judge="tiny@12"),
        HfScoreTask: HfScoreTask(model="gpt2", **scoring),
    }[kind]

    def key(task):
        entry = [] if kind is HfScoreTask else [registry.resolve(getattr(task, "samples", task).ref)]
        data = [Dataset.open(registry.root, task.data)] if hasattr(task, "data") else []
        return task.key(*entry, *data, *[registry] * (kind is JudgeTask))

    for path in every_setting(kind):
        if (name := path.rpartition(".")[2]) in WITHOUT_EFFECT:
            continue
        assert name in IN_THE_KEY, f"put {path} in the key, or declare that it has no effect"
        change = nest(path, IN_THE_KEY[name])
        if path.startswith("data."):
            change = {
                "data": record.train_data.ref.model_dump() | {"rows": [0, 2] if name == "rows" else None}
            }
        other = kind.model_validate(apply_overrides(base.model_dump(), [change]))
        if name == "is_spread":
            # It says where a range of rows lies.
            refs = (base.data.model_copy(update={"rows": (0, 4), name: each}) for each in (False, True))
            assert len({key(base.model_copy(update={"data": ref})) for ref in refs}) == 2
        assert key(other) != key(base), path


def test_each_precision_has_its_own_result_and_the_report_names_it(copied):
    half, full = (
        copied.json("evaluate", "tiny", "--draws", 3, *LOCAL, *settings(resources__precision=precision))
        for precision in ("bfloat16", "float32")
    )
    assert (half["precision"], full["precision"]) == ("bfloat16", "float32")
    assert half["nll"] != full["nll"] and half["nll"] == pytest.approx(full["nll"], abs=0.05)
    copied.json("report")
    page = copied.registry.root.read("report.html").decode()
    assert ">bfloat16</td>" in page and "<small>(float32)</small>" in page


def test_a_result_says_how_it_was_made(copied):
    asked = "sample", "tiny", "--steps", 2, "--count", 1, "--top-p", 0.8, *LOCAL
    assert copied.json(*asked).items() >= {"sampler": "ancestral", "top_p": 0.8}.items()
    assert "ancestral sampler, top-p 0.8, float32" in copied.run(*asked).err
    assert "no EOS between documents" in copied.run("evaluate", "tiny", "--data", copied.text, "--no-eos").out


@pytest.fixture
def masked(bench):
    """MDLM, with a tokenizer whose mask can be decoded."""
    words = ["[MASK]", "[UNK]", ".", *WORDS]
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["[MASK]", "<|endoftext|>"])
    tokenizer.save(str(bench.folder / "tokenizer.json"))
    bench.train(*settings(objective__kind="mdlm", data__tokenizer=bench.folder / "tokenizer.json"))
    return bench


def test_masks_in_the_text_are_left_out_and_counted(masked):
    model = duo_scale.load("tiny", masked.root)
    plain = model.score("the token leads a student the signal follows a teacher", draws=2000)
    holed = model.score("the [MASK] leads [MASK] student [MASK] signal [MASK] a [MASK]", draws=2000)
    assert (plain.tokens, plain.tokens_left_out, holed.tokens, holed.tokens_left_out) == (12, 0, 7, 5)
    # Counting the masks would take five twelfths off.
    assert holed.nll == pytest.approx(plain.nll, rel=0.2)
    with pytest.raises(duo_scale.DuoScaleError, match="nothing but"):
        model.score("[MASK] [MASK] [MASK]")


def test_a_released_result_that_counted_masks_is_corrected(masked):
    (text := masked.folder / "holed.txt").write_text("\n".join(f"[MASK] {each}" for each in sentences(30)))
    right = masked.json("evaluate", "tiny", "--data", text)
    assert right["tokens_left_out"] > 20
    run = masked.registry.get("tiny")
    (key,) = run.result_keys(BoundResult)
    tokens = right["tokens"] + right["tokens_left_out"]
    wrong = {"tokens": tokens, "nll": right["nll"] * right["tokens"] / tokens, "tokens_left_out": None}
    run.store.write(f"bound/{key}.json", run.find_result(BoundResult, key).model_copy(update=wrong).encode())
    masked.json("report")
    assert f"{right['nll']:.3f} ±" in masked.registry.root.read("report.html").decode()
    assert masked.json("evaluate", "tiny", "--data", text) == right


@pytest.mark.parametrize("text", ["the token", " ".join(sentences(1, seed=3))], ids=["words", "sentence"])
def test_the_interval_of_a_short_text_covers_its_mean(reproduced, text):
    model = duo_scale.load("tiny", reproduced.root)
    scores = [model.score(text, seed=seed) for seed in range(200)]
    mean = model.score(text, draws=20_000, seed=1000).nll
    assert statistics.mean(abs(score.nll - mean) < 1.96 * score.stderr for score in scores) >= 0.92
    # Nor may it get there by being wide.
    typical = math.sqrt(statistics.mean(score.stderr**2 for score in scores))
    assert typical < 2 * statistics.stdev(score.nll for score in scores)
