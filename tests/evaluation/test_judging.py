"""Generative perplexity and outside models, against what transformers computes itself."""

import json
import math
import random
import shutil

import pytest
import torch
import transformers

import duo_scale
from duo_scale.config.source import Source
from duo_scale.data.shards import Dataset
from duo_scale.data.sources import Corpus
from duo_scale.evaluation.generative import counted, featurize, judge_texts
from duo_scale.evaluation.hf_model import copy_model, load_judge
from duo_scale.evaluation.metrics import Mauve, Samples
from duo_scale.registry.hf_model import HfModel, hf_store
from duo_scale.registry.results import MetricResult, QualityResult
from duo_scale.runtime.world import World
from duo_scale.tasks import judge as judge_task
from duo_scale.tasks.context import Context
from tests.workbench import Workbench, settings

JUDGE, END = "distilbert/distilgpt2", "<|endoftext|>"
LOCAL = "--on", "local"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs tiny and ar, and a small causal model in the folder `model` that shares their tokenizer."""
    with Workbench(tmp_path_factory.mktemp("judging")) as bench:
        bench.train()
        bench.train(*settings(objective__kind="ar"), "--name", "ar")
        tokenizer, bench.model = bench.registry.get("tiny").tokenizer(), bench.folder / "model"
        (file := bench.folder / "tokenizer.json").write_text(tokenizer.definition)
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token=END).save_pretrained(
            bench.model
        )
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=tokenizer.size, n_positions=16, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5
        )
        bench.causal = transformers.GPT2LMHeadModel(config).eval()
        bench.causal.save_pretrained(bench.model)
        yield bench


@torch.no_grad()
def direct(model, tokenizer, texts, context):
    """The mean loss and the number of tokens, with every EOS but the first ignored through its label."""
    total = count = 0
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=context)["input_ids"]
        ends = [place for place, token in enumerate(ids) if token == tokenizer.eos_token_id]
        labels = [-100 if place in ends[1:] else token for place, token in enumerate(ids)]
        if scored := sum(label != -100 for label in labels[1:]):
            total += scored * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
            count += scored
    return total / count, count


@pytest.mark.slow
def test_generative_perplexity_is_what_transformers_computes(trained):
    asked = "tiny", "--steps", 4, "--count", 5, *LOCAL
    found = trained.json("judge", *asked, "--judge", JUDGE)
    samples = [json.loads(line) for line in trained.run("sample", *asked, "--json").out.splitlines()]
    model = transformers.AutoModelForCausalLM.from_pretrained(JUDGE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(JUDGE)
    nll, tokens = direct(model, tokenizer, [sample["text"] for sample in samples], 1024)
    assert (found["gen_ppl"], found["tokens"]) == (pytest.approx(math.exp(nll), rel=1e-4), tokens)
    assert found["network_calls"] == 5 and found["entropy"] > 0 and found["stderr"] > 0

    copy = next(each for each in HfModel.all(trained.registry.root) if each.record.name == JUDGE)
    texts = [f"{END}One.{END}Two.{END}", f"A cat [PAD] sat.{END} Then{END}", END, "and so on, " * 300]
    verdict = judge_texts(load_judge(copy, torch.device("cpu")), texts, World("cpu"))
    # In nats: this loss is near 0, and on some CPUs that of transformers is 2e-6 from the float64 one.
    assert (verdict.nll, verdict.tokens) == pytest.approx(direct(model, tokenizer, texts, 1024), abs=1e-5)


def test_the_features_are_those_that_mauve_takes_itself(trained):
    from mauve.utils import featurize_tokens_from_model

    copy_model(str(trained.model), hf_store(trained.registry.root, "features"))
    judge = load_judge(HfModel.open(trained.registry.root, "features"), torch.device("cpu"))
    texts = ["the teacher", "a"]
    theirs = featurize_tokens_from_model(
        trained.causal, [*map(torch.tensor, judge.tokenizer.encode(texts))], 1
    )
    torch.testing.assert_close(torch.from_numpy(featurize(judge, texts, World("cpu"))), theirs)


def mauve_of_real_and_shuffled(root, url, count=300, size=32):
    """Three random sets of passages: the reference, one as it is, and one with its words shuffled."""
    chance, words = (
        random.Random(0),
        [word for each in Corpus([Source(url=url)]) for word in each.text.split()],
    )
    passages = [words[at : at + size] for at in chance.sample(range(0, len(words) - size, size), 3 * count)]
    passages[2 * count :] = [chance.sample(each, size) for each in passages[2 * count :]]
    copy_model(JUDGE, hf_store(root, "mauve"))
    judge = load_judge(HfModel.open(root, "mauve"), torch.device("cpu"))
    real, *others = featurize(judge, [*map(" ".join, passages)], World("cpu")).reshape(3, count, -1)
    return [Mauve().measure(Samples([], [], each, Samples([], [], real))) for each in others]


@pytest.mark.exhaustive
def test_mauve_is_near_one_for_real_text_and_far_lower_for_shuffled_words(bench):
    real, shuffled = mauve_of_real_and_shuffled(bench.registry.root, "builtin:python-docs")
    # Shuffling costs this terse text less than it costs prose.
    assert real > 0.9 and shuffled < real - 0.25


def test_only_the_first_end_of_text_counts():
    assert counted(torch.tensor([5, 0, 5, 0, 0, 5]), 0).tolist() == [True, True, False, False, True]
    assert counted(torch.tensor([0, 5, 0, 5]), 0).tolist() == [True, False, True]


def test_an_autoregressive_run_judges_with_its_own_likelihood(trained):
    found = trained.json("judge", "ar", "--steps", 8, "--steps", 16, "--count", 3, "--judge", "ar", *LOCAL)
    model, run = duo_scale.load("ar", trained.root), trained.registry.get("ar")
    losses = []
    for sample in model.sample(count=3):
        ids = torch.tensor(run.tokenizer().encode([sample.text])[0][:11])
        logits = model._network(ids[None]).at(slice(None))
        losses.append(
            torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[ids[1:] != ids[0]]
        )
    assert found["nll"] == pytest.approx(torch.cat(losses).mean().item())
    assert [result.judge for result in run.results(QualityResult)] == ["ar@12"]


def test_a_run_judges_a_sample_that_lacks_its_bos_as_if_it_had_one(trained):
    context = Context(trained.registry, World("cpu"), None, None)
    judge = judge_task.judge_named("ar@12", context)
    bare, framed = (judge_texts(judge, [start + "the noise leads"], context.world) for start in ("", END))
    assert bare == framed


def test_a_causal_model_is_scored_on_the_same_rows_and_needs_no_network_later(trained, tmp_path):
    folder = shutil.copytree(trained.model, tmp_path / "a model")
    found, ours = (
        trained.json("evaluate", *what, *LOCAL) for what in ([folder, "--rows-of", "tiny"], ["tiny"])
    )
    data = Dataset.open(trained.registry.root, trained.registry.get("tiny").record.validation_data.ref)
    rows = torch.tensor(data.read(0, data.rows).astype("int64"))
    assert found["nll"] == pytest.approx(trained.causal(rows, labels=rows).loss.item(), rel=1e-5)
    assert found["tokens"] == ours["tokens"]
    assert trained.json("evaluate", folder, "--data", data.store.url, *LOCAL)["nll"] == found["nll"]
    assert trained.json("evaluate", folder, "--data", trained.text, *LOCAL)["tokens"] % 16 == 0


@pytest.mark.parametrize("kind", ["mpt", "roberta"])
def test_a_judge_reads_as_far_as_its_positions_go(trained, tmp_path, kind):
    folder = shutil.copytree(trained.model, tmp_path / kind)
    own = {"max_seq_len": 7} if kind == "mpt" else {"max_position_embeddings": 9, "is_decoder": True}
    shape = {"vocab_size": 283, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **shape, **own)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    found = trained.json("judge", "tiny", "--steps", 2, "--count", 1, "--judge", folder, *LOCAL)
    assert found["tokens"] == 6
    assert "reads at most 7 tokens" in trained.run("evaluate", folder, "--rows-of", "tiny", *LOCAL).err
    copy = next(each for each in HfModel.all(trained.registry.root) if each.record.name == str(folder))
    assert HfModel(copy.store, copy.record.model_copy(update={"context": 1024})).record.context == 7


def test_a_model_that_reads_ahead_or_other_ids_is_refused(trained, tmp_path):
    bert = shutil.copytree(trained.model, tmp_path / "bert")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 1.0}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=300, **shape)).save_pretrained(bert)
    assert "looks at later tokens" in trained.run("evaluate", bert, "--rows-of", "tiny", *LOCAL).err
    trained.json(
        "prepare", trained.text, "--out", tmp_path / "rows", "--tokenizer", "bpe:270", "--length", 12
    )
    assert (
        "cannot read these rows"
        in trained.run("evaluate", trained.model, "--data", tmp_path / "rows", *LOCAL).err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["judge", "tiny", "--judge", "tiny"], "must be autoregressive"),
        (["judge", "tiny", "--judge", "gpt2"], "OWNER/NAME"),
        (["judge", "tiny", "--judge", "./no/such/folder"], "cannot load ./no/such/folder"),
        (["evaluate", "some/model"], "give --data, or --rows-of"),
        (["evaluate", "tiny", "--rows-of", "ar"], "is for a Hugging Face model"),
        (["sample", "ar", "--infill", "a {2} b"], "can neither infill"),
        (["sample", "tiny", "--infill", "a b"], "has no gap"),
        (["sample", "tiny", "--infill", "a {x}"], "marks no gap"),
        (["sample", "tiny", "--watch", "--count", 2], "shows one sample"),
        (["sample", "tiny", "--infill", "{1}", "--prompt", "a"], "not both"),
        (["distill", "demo", "--teacher", "ar"], "Transformer cannot be distilled"),
    ],
)
def test_mistakes_are_named(trained, arguments, message):
    outcome = trained.run(*arguments, *LOCAL)
    assert outcome.code == 2 and message in outcome.err


def test_infilling_keeps_the_text_around_its_gaps(trained):
    tokenizer = trained.registry.get("tiny").tokenizer()
    (before, after), asked = (
        tokenizer.encode(["{a}", " the"]),
        ("sample", "tiny", "--infill", "{{a}} {2} the", *LOCAL),
    )
    first, second = (trained.json(*asked, "--seed", seed)["tokens"] for seed in (0, 1))
    gap = slice(1 + len(before), 3 + len(before))
    for tokens in (first, second):
        assert tokens[: gap.stop + len(after)] == [tokenizer.bos, *before, *tokens[gap], *after]
    assert first[gap] != second[gap]


def test_a_judge_that_cannot_be_had_holds_up_nothing_and_is_tried_again(trained, tmp_path):
    command = "reproduce", trained.recipe, "--model", "tiny", *LOCAL
    changes = settings(distill="null", evaluate=f"{{judge: {tmp_path}/judge, sample_steps: [7]}}")

    def judged():
        return [
            each for each in trained.registry.get("tiny").results(QualityResult) if each.settings.steps == 7
        ]

    # Only a run that has begun goes on without a folder that is not there.
    assert trained.run(*command, *changes, "--name", "new").code == 2
    outcome = trained.run(*command, *changes)
    assert outcome.code == 0 and "Leaving out generative perplexity" in outcome.err and not judged()
    shutil.copytree(trained.model, tmp_path / "judge")
    assert trained.json(*command, *changes)["refs"] == [] and len(judged()) == 1


@pytest.mark.parametrize("is_run", [True, False])
def test_the_gradient_moment_is_the_mean_product_of_two_differences(trained, is_run):
    count = 64
    asked = "tiny", "--steps", 2, "--count", count, *LOCAL
    judge = "ar" if is_run else trained.model
    options = "--judge", judge, "--metric", "gradient-moment", "--data", trained.text
    found = trained.json("judge", *asked, *options)["metrics"]["gradient-moment"]

    run = trained.registry.get("tiny")
    tokenizer = run.tokenizer()
    (result,) = [result for result in run.results(MetricResult) if result.value == found]
    real = judge_task.real_rows(Dataset.open(trained.registry.root, result.data.ref), count)
    drawn = [json.loads(line)["tokens"] for line in trained.run("sample", *asked, "--json").out.splitlines()]
    network = duo_scale.load("ar", trained.root)._network.requires_grad_() if is_run else trained.causal

    def gradient(row):
        (ids,) = tokenizer.encode([tokenizer.decode(row[1:-1])])
        if is_run:
            ids = torch.tensor(ids if ids[0] == tokenizer.bos else [tokenizer.bos, *ids])[:11]
            logits = network(ids[None]).at(slice(None))
        else:
            ids = torch.tensor(ids[:16])
            logits = network(ids[None]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        gradients = torch.autograd.grad(losses[counted(ids, tokenizer.eos)].mean(), network.parameters())
        return torch.nn.utils.parameters_to_vector(gradients).double()

    differences = torch.stack(
        [gradient(ours) - gradient(theirs) for ours, theirs in zip(drawn, real, strict=True)]
    )
    products = differences @ differences.T
    assert found == pytest.approx(
        (products.sum() - products.trace()).item() / (count * (count - 1)), rel=1e-4
    )
