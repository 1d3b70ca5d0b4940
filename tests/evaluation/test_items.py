"""log p(response | prompt): the oracle, the rows that are scored, the command and the Python API."""

import json
import math

import pytest
import torch

import duo_scale
from duo_scale.config.recipe import ItemScoring
from duo_scale.data.tokenizer import load_pretrained
from duo_scale.errors import UserError
from duo_scale.evaluation.conditional import ItemScorer
from duo_scale.evaluation.items import Framing, grouped
from duo_scale.registry.results import ItemsResult
from duo_scale.runtime.world import World
from duo_scale.sampling.base import Vocabulary
from tests.data.preparing import write_records
from tests.oracles import IgnoresItsInput
from tests.workbench import METHODS, settings

BYTES = load_pretrained("bytes")
ITEMS = [{"prompt": "the teacher", "response": each} for each in (" leads", " follows a", " <b>&")]


def oracle_scorer(kind, length=16, pairs=False, **options):
    size = BYTES.size + (METHODS[kind].process == "absorbing")
    pi = torch.full((size,), 1e-9, dtype=torch.float64)
    pi[[*b"abc", BYTES.eos]] = pi.new_tensor([0.4, 0.3, 0.2, 0.1])
    method, network = METHODS[kind](vocabulary=Vocabulary(size, BYTES.bos, BYTES.mask)), IgnoresItsInput(pi)
    call = (lambda tokens: network(tokens, None)) if method.is_causal else network
    framing = Framing(BYTES, length, method.is_causal, "pair" if pairs else "text")
    return ItemScorer(call, method, framing, ItemScoring(**options), 512, World("cpu", alone=True)), network


@pytest.mark.parametrize("kind", ["ar", "duo", "mdlm", "d3pm-uniform"])
def test_the_oracle_scores_the_response_alone_however_long(kind):
    scorer, _ = oracle_scorer(kind, draws=1500, greedy_steps=4)
    items = [("zz", ("aa", "bcb")), ("z" * 30, ("aaa",)), ("", ("abc" * 9,))]
    scores = [each for own in scorer(items) for each in own]
    for score, chance in zip(scores, [0.4**2, 0.3 * 0.2 * 0.3, 0.4**3, 0.024**9], strict=True):
        assert score.log_likelihood == pytest.approx(math.log(chance), abs=4 * score.stderr + 1e-5)
        assert score.stderr < -0.3 * math.log(chance)
    assert [(each.tokens, each.tokens_cut, each.is_greedy) for each in scores] == [
        (2, 0, True), (3, 0, False), (3, 19, True), (27, 0, False),
    ]  # fmt: skip


def test_a_model_of_pairs_is_also_scored_on_ending_its_answer():
    ((exact,),), ((bound,),) = (
        oracle_scorer(kind, 8, True, draws=1500)[0]([("z", ("ab",))]) for kind in ("ar", "mdlm")
    )
    assert exact.log_likelihood == pytest.approx(math.log(0.4 * 0.3 * 0.1), abs=1e-5) and exact.tokens == 3
    assert bound.log_likelihood == pytest.approx(math.log(0.4 * 0.3 * 0.1**3), abs=4 * bound.stderr)
    with pytest.raises(UserError, match="no room"):
        oracle_scorer("mdlm", 8, True)[0]([("z", ("abcab",))])


@pytest.mark.parametrize("prompt", ["zz", "z" * 30])
def test_choices_meet_the_same_times_and_noise_and_the_prompt_stays_clean(prompt):
    scorer, network = oracle_scorer("mdlm", draws=64)
    scorer([(prompt, ("abca", "cb"))])
    (long, long_alpha), _, (short, short_alpha), _ = network.inputs
    assert torch.equal(long_alpha, short_alpha) and (long == BYTES.mask).any()
    assert torch.equal(long[:, :-3] == BYTES.mask, short[:, :-1] == BYTES.mask)
    assert (short[:, 1:-3] == ord("z")).all() and (short[:, -1] == BYTES.eos).all()


@pytest.mark.parametrize("form", ["text", "pair"])
def test_the_length_that_is_named_is_the_least_that_cuts_no_prompt(form):
    item = "z" * 30, ("a", "abc")
    needed = Framing(BYTES, 16, False, form).needed_length(item)
    cuts = [Framing(BYTES, length, False, form)(item)[0].tokens_cut for length in (needed - 1, needed)]
    assert cuts == [1, 0]


def test_documents_have_noise_of_their_own():
    scorer, network = oracle_scorer("mdlm", draws=8)
    scorer(grouped([("", "abc"), ("", "cba")]).items)
    assert len(network.inputs[0][1].unique()) == 16


def lines(outcome):
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_the_command_stores_what_the_model_gives_whatever_else_is_scored(bench):
    bench.train()
    long = {"prompt": "a token " * 20, "response": "leads"}
    file = write_records(bench.folder / "items.jsonl", [*ITEMS, long, ITEMS[0]])
    refused = bench.run("score", "tiny", "--data", file, "--draws", 8)
    assert refused.code == 2 and "1 of the 2 prompts" in refused.err and "--max-too-long 0.5" in refused.err
    command = "score", "tiny", "--data", file, "--draws", 8, "--max-too-long", 0.5
    outcome = bench.run(*command)
    found, model = lines(outcome), duo_scale.load("tiny", bench.root)
    assert "lower bound" in outcome.err
    assert found[0] == found[4] and found[3]["tokens_cut"] > 0 and found[0]["is_bound"]
    (alone,) = model.score_each(["leads"], prompts=long["prompt"], draws=8, max_too_long=1)
    assert alone.tokens_cut == found[3]["tokens_cut"]
    with pytest.raises(UserError, match="lose their start"):
        model.score_each(["leads"], prompts=long["prompt"])
    assert alone.log_likelihood == pytest.approx(found[3]["log_likelihood"], rel=1e-5)
    again = bench.run(*command)
    assert "Nothing to do" in again.err and lines(again) == found
    assert lines(bench.run(*command, "--seed", 1)) != found
    assert len(bench.registry.get("tiny").results(ItemsResult)) == 2

    documents = lines(bench.run("score", "tiny", "--data", bench.text, "--draws", 2))
    assert len(documents) == 200 and {each["prompt"] for each in documents} == {""}
    planned = [bench.json("plan", bench.recipe, "--score", file, "--draws", n)["tasks"][-2] for n in (8, 16)]
    assert planned[0]["kind"] == "score" and planned[1]["flops"] == 2 * planned[0]["flops"] > 0


def test_a_causal_score_is_the_sum_of_the_models_own_log_probabilities(bench):
    bench.train(*settings(objective__kind="ar", data__length=32))
    model = duo_scale.load("tiny", bench.root)
    row, prompt = model.encode("the teacher leads a")[:-1], model.encode("the teacher")[:-1]
    p = model.probabilities(row)
    expected = sum(math.log(p[at - 1, row[at]]) for at in range(len(prompt), len(row)))
    for asked, answer in [("the teacher", " leads a"), ("the teacher ", "leads a")]:
        (score,) = model.score_each([answer], prompts=asked)
        assert score.log_likelihood == pytest.approx(expected, rel=1e-5) and score.stderr == 0
    with pytest.raises(UserError, match="2 prompts for 1 texts"):
        model.score_each(["a"], prompts=["a", "b"])
    with pytest.raises(UserError, match="token ids below"):
        model.probabilities([10**6])
