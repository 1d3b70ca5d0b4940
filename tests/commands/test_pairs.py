import copy
import csv
import json
import math
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import duo_scale
from duo_scale.config.choice import Choice
from duo_scale.config.recipe import Scoring
from duo_scale.config.training import Curriculum
from duo_scale.data.pairs import example_tokens, mark_prompts
from duo_scale.evaluation.bound import estimate_bound
from duo_scale.methods.distiller import DistillationLoss, Distiller
from duo_scale.methods.prompts import Prompted
from duo_scale.models.dit import DiTShape
from duo_scale.recipes.components import build
from duo_scale.runtime.world import World
from duo_scale.sampling.base import Vocabulary
from duo_scale.training.batches import Share
from tests.data.preparing import arguments, prepared, refusal, write_records
from tests.workbench import METHODS, assert_same_weights, settings

PAIRS = [("Name a fruit.", "A pear."), ('Say "<|endoftext|>",\nüber', "No; 007")]
SHAPE = DiTShape(width=8, blocks=1, heads=2, time_width=4, dropout=0)
EOS, MASK, PI = 0, 4, torch.tensor([0.4, 0.3, 0.2, 0.1])
CPU = torch.device("cpu")


def rows_of(examples, length):
    return mark_prompts(np.array([[EOS, *example_tokens(*each, length, EOS), EOS] for each in examples]), EOS)


def method_of(kind, **chosen):
    size = 4 + (METHODS[kind].process == "absorbing")
    return METHODS[kind](vocabulary=Vocabulary(size, EOS, MASK), architecture=SHAPE, **chosen)


def reversals(path, count):
    generator = random.Random(0)
    words = ["".join(generator.choices("abc", k=generator.randint(1, 4))) for _ in range(count)]
    return write_records(path, [{"prompt": word, "response": word[::-1]} for word in words])


def test_pairs_give_the_same_rows_however_they_are_saved(bench):
    folder, table = bench.folder, pd.DataFrame(PAIRS, columns=["prompt", "response"])
    table.to_csv(folder / "excel.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    (folder / "titled.csv").write_text("Our examples,,\n" + table.to_csv(index_label="id"), "utf-8")
    table.to_csv(folder / "bare.csv", header=False, index=False, quoting=csv.QUOTE_ALL)
    table.rename(columns={"prompt": "Q", "response": "A"}).to_parquet(folder / "named.parquet")
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
    pd.DataFrame({"messages": chats}).to_parquet(folder / "chat.parquet")
    shared = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in PAIRS]
    sources = [
        [write_records(folder / "a.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])],
        [write_records(folder / "b.jsonl", [{"messages": each} for each in chats])],
        [write_records(folder / "c.jsonl", [{"conversations": each} for each in shared])],
        [write_records(folder / "d.jsonl", [{"prompt": [q], "completion": [a]} for q, a in chats])],
        [folder / "excel.csv"],
        [folder / "titled.csv", "--skip-lines", 1],
        [write_records(folder / "e.jsonl", [{"messages": json.dumps(each)} for each in chats])],
        [folder / "chat.parquet"],
        [folder / "bare.csv", "--prompt-column", 1, "--response-column", 2],
        [folder / "named.parquet", "--prompt-column", "Q", "--response-column", "A"],
    ]
    expected = [
        [~each for each in (256, *q.encode(), 256)] + [*a.encode(), *[256] * (38 - len((q + a).encode()))]
        for q, a in PAIRS
    ]
    for source in sources:
        assert prepared(bench, *source, length=40).read(0, 2).tolist() == expected, source


def test_a_chats_earlier_turns_are_its_prompt(bench):
    turns = [("system", "Be brief."), ("user", "When?"), ("assistant", "At noon.")]
    chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    (row,) = prepared(bench, write_records(bench.folder / "a.jsonl", [{"messages": chat}]), length=64).read(
        0, 1
    )
    assert bytes((~row[row < 0])[1:-1].tolist()) == b"system: Be brief.\nuser: When?"
    pd.DataFrame({"messages": [chat]}).to_csv(bench.folder / "a.csv")
    assert "line 2" in (error := refusal(bench, bench.folder / "a.csv")) and "not in JSON" in error
    unanswered = write_records(bench.folder / "b.jsonl", [{"messages": chat}, {"messages": chat[:2]}])
    manifest = prepared(bench, unanswered, length=64).manifest
    assert (manifest.rows, manifest.blank_documents) == (1, 1)


def test_long_examples_are_counted_and_never_cut(bench):
    records = [{"prompt": "ab", "response": "x" * size} for size in (11, 12, 1, 0)]
    path = write_records(bench.folder / "a.jsonl", records)
    command = arguments(bench, path)
    refused = bench.run(*command)
    assert refused.code == 2 and "1 of 3 examples" in refused.err and "data.length of 17" in refused.err
    counts = bench.json(*command, "--max-too-long", 0.34)
    assert (counts["rows"], counts["too_long"], counts["blank_documents"]) == (2, 1, 1)
    assert "3 of the 3 examples" in refusal(bench, path, length=5)
    assert "with a weight" in refusal(bench, path, bench.text)


@pytest.mark.parametrize("kind", ["duo", "mdlm", "d3pm-uniform", "d3pm-absorb", "ar"])
def test_the_conditional_bound_meets_the_oracle(kind):
    method, examples = method_of(kind), [([3, 3, 3], [1, 2]), ([3], [2, 1, 1, 3])]
    network = method.network().eval()
    network.output_layer.linear.bias.data[:4] = PI.log()
    rows = rows_of(examples, 9)

    class Rows:
        def __init__(self):
            self.rows, self.length = rows.shape

        def read(self, start, stop):
            return rows[start:stop]

    scoring = Scoring(protocol="strict", draws=1 if kind == "ar" else 20_000)
    score = estimate_bound(network, method.bound("strict"), Rows(), scoring, 4096, World(CPU, alone=True))
    # Each response is followed by two EOS, of which a left-to-right model needs only the first.
    tokens = [token for _, response in examples for token in (*response, *[EOS] * (1 if kind == "ar" else 2))]
    assert score.tokens == 8
    assert score.nll == pytest.approx(
        float(-PI[tokens].log().sum()) / 8, abs=1e-6 if kind == "ar" else 3 * score.stderr
    )
    assert kind == "ar" or score.stderr < 0.06


@pytest.mark.parametrize(
    "kind, tau",
    [("duo", 0.001), ("duo", 10), *((kind, None) for kind in METHODS if kind not in ("plaid", "ar"))],
)
def test_student_and_teacher_see_the_prompt_clean_and_only_the_rest_is_scored(kind, tau):
    method = method_of(kind, **({"curriculum": Curriculum(steps=9, tau=tau)} if tau else {}))
    network, inputs, outputs = method.network(), [], []
    torch.nn.init.normal_(network.output_layer.linear.weight)
    network.vocab_embed.register_forward_hook(lambda *call: inputs.append(call[2]))

    def keep(_, __, result):
        result[0].retain_grad() if result[0].requires_grad else None
        outputs.append(result[0])

    network.output_layer.register_forward_hook(keep)
    (batch,) = Share(32, range(32), 1, 32, has_prompts=True).split(
        rows_of([([1, 2, 3], [3, 1])] * 32, 10), 0, 0, CPU
    )
    teacher, objectives = copy.deepcopy(network), [Prompted(method)]
    torch.nn.init.normal_(teacher.output_layer.linear.weight)
    if method.distiller:
        distiller = build(Distiller, Choice(kind=method.distiller, delta=0.5), method=method)
        objectives.append(DistillationLoss(distiller, teacher))
    for objective in objectives:
        objective.loss(network, batch)[0].backward()
        assert not outputs[-1].grad[:, :5].any() and outputs[-1].grad[:, 5:].any()
    clean = network.vocab_embed.embedding[batch.tokens]
    assert all(torch.equal(each[:, :5], clean[:, :5]) and not torch.equal(each, clean) for each in inputs)


def test_text_beside_pairs_in_one_batch_loses_what_it_would_alone():
    rows = np.concatenate([rows_of([([1], [2])], 8), [[0, 1, 0, 2, 3, 0, 1, 0]]])
    (batch,) = Share(2, range(2), 1, 2, has_prompts=True).split(rows, 0, 0, CPU)
    for kind in ("ar", "udlm"):
        method = method_of(kind)
        network = method.network()
        mixed, alone = (
            Prompted(method).loss(network, each)[1] for each in (batch, replace(batch, given=None))
        )
        assert mixed[1] == alone[1] and mixed[0] != alone[0]


@pytest.mark.parametrize("kind", ["duo", "mdlm", "ar"])
def test_a_model_of_pairs_is_reproduced_and_answers_a_file(bench, kind):
    data = reversals(bench.folder / "pairs.jsonl", 60)
    chosen = settings(objective__kind=kind, data__tokenizer="chars", data__train=data)
    result = bench.json("reproduce", bench.recipe, "--on", "local", *chosen)
    assert result["samples"] == [] and math.isfinite(result["unigram_nll"])
    (bench.folder / "asked.csv").write_text("id,Prompt\r\n1,abc\r\n2,c\r\n", "utf-8-sig")
    asked = "sample", "tiny", "--prompts", bench.folder / "asked.csv", "--count", 3, "--on", "local"
    answers = [json.loads(line) for line in bench.run(*asked).out.splitlines()]
    assert [each["prompt"] for each in answers] == ["abc"] * 3 + ["c"] * 3
    assert all(set(each["response"]) <= set("abc") for each in answers) and answers[0].keys() == {
        "prompt",
        "response",
        "cut_off",
        "id",
    }
    bench.json("export", "tiny", "--out", bench.folder / "out")
    bench.json("import", bench.folder / "out", "--name", "back")
    samples = duo_scale.load("back", bench.root).sample(prompts=["abc", "c"], count=3)
    assert [each.text for each in samples] == [each["response"] for each in answers]
    assert samples[0].tokens[:5] == [3, 0, 1, 2, 3] and samples[3].tokens[:3] == [3, 2, 3]
    (bench.folder / "long.txt").write_text("a\n" + "b" * 9)
    assert (
        "prompt 2, 'bbbbbbbbb', has 10 tokens"
        in bench.run("sample", "tiny", "--prompts", bench.folder / "long.txt").err
    )


def test_padding_that_is_not_learnt_yet_is_not_taken_for_a_blow_up(bench):
    data = reversals(bench.folder / "pairs.jsonl", 60)
    bench.train(*settings(data__tokenizer="chars", data__train=data, data__length=64, train__steps=1))
    (run,) = bench.json("status")["runs"]
    assert run["validation_nll"] > 5 * math.log(4) and run["warnings"] == []


@pytest.mark.slow
def test_a_mixture_of_pairs_and_text_trains_alike_on_any_number_of_workers(bench):
    pairs = reversals(bench.folder / "pairs.jsonl", 60)
    chosen = settings(
        data__train=f"[{{url: {bench.text}, weight: 3}}, {{url: {pairs}, weight: 1}}]", model__dropout=0
    )
    bench.train(*chosen)
    bench.train(*chosen, "--name", "three", "--workers", 3, "--until", 5)
    bench.train(*chosen, "--name", "three", "--workers", 2)
    assert_same_weights(bench.weights("tiny"), bench.weights("three"))
