"""The recipe `convert` goes through the real commands, from tiny models that transformers saved."""

import json
import math
import pty
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import duo_scale
from duo_scale.recipes.options import resolve_recipe
from duo_scale.registry.results import SampleResult
from duo_scale.tasks.items import framing_of
from tests.commands.test_pairs import reversals
from tests.sources import FAMILIES, save_source, source_model
from tests.workbench import TINY, Workbench, assert_same_weights, settings

CHAT_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def use_convert(bench, family="gpt2", model=None, **changes):
    """Makes the bench's recipe `convert` at the tests' size, and returns the source model."""
    model_type, own = FAMILIES[family]
    model = model or source_model(model_type, **own)
    recipe = {key: TINY[key] for key in ("train", "cadence", "resources")} | {
        "extends": "convert",
        "data": {"train": str(bench.text), "length": 14, "hold_out": 0.1},
        "model": {"source": save_source(bench.folder / "source", model, changes.pop("chat_template", None))},
        "distill": {"steps": 4, "batch": 5, "lr": 0.003, "warmup": 2},
        "evaluate": {"sample_steps": [2], "samples": 3, "judge": None},
    }
    Path(bench.recipe).write_text(yaml.safe_dump(recipe | changes))
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    with Workbench(tmp_path_factory.mktemp("converted")) as bench:
        use_convert(bench)
        # As the manual has it: the recipe alone is not whole.
        recipe = yaml.safe_load(Path(bench.recipe).read_text())
        source = recipe.pop("model")["source"]
        (bench.folder / "convert.yaml").write_text(yaml.safe_dump(recipe))
        arguments = "--set", f"model.source={source}", "--data", bench.text, "--on", "local"
        bench.json("reproduce", bench.folder / "convert.yaml", *arguments, "--baselines", "ar")
        yield bench


def test_reproduce_converts_distils_and_reports(converted):
    runs = {run.name: run.record.method.block for run in converted.registry.readable_runs()}
    assert runs == {"convert-corpus": 4, "convert-corpus-mm1": 4, "convert-corpus-ar": None}
    page = next(Path(converted.root).rglob("report.html")).read_text("utf-8")
    assert "convert-corpus" in page and "_name_or_path" not in page
    assert "output_layer.linear.weight" not in converted.weights("convert-corpus")


def test_a_sample_goes_beyond_the_row_in_one_cache_and_beyond_the_positions_in_windows(converted):
    sample = "sample", "convert-corpus-mm1", "--on", "local", "--steps", 2
    drawn = converted.json(*sample, "--new-tokens", 30)
    assert (len(drawn["tokens"]), drawn["network_calls"]) == (31, 2 * 8)
    assert drawn["tokens_per_call"] == 30 / 16
    assert converted.json(*sample, "--new-tokens", 3)["network_calls"] == 2
    assert len(converted.json(*sample, "--new-tokens", 70)["tokens"]) == 71


def test_a_sample_with_a_prompt_ends_at_eos(converted):
    model = duo_scale.load("convert-corpus", converted.root)
    network = model.network
    network.output_layer._frozen[1][model.encode("")[-1]] = 100
    (sample,) = model.sample(prompt="the teacher", new_tokens=20)
    assert sample.text == "<|endoftext|>the teacher"
    for new_tokens in (20, 200):
        assert len(model.denoise(prompt="the teacher", new_tokens=new_tokens)) == 4


def test_at_a_terminal_the_text_is_shown_as_it_comes(converted):
    def stored():
        return len(converted.registry.get("convert-corpus").results(SampleResult))

    before = stored()
    terminal, end = pty.openpty()
    with open(end, "w") as stream, open(terminal, "rb", buffering=0) as screen:
        converted.run("sample", "convert-corpus", "--prompt", "the", "--new-tokens", 8, terminal=stream)
        shown = screen.read(2**16).decode(errors="replace")
    assert shown.count("<|endoftext|>the") > 4 and "tokens a call" in shown and stored() == before


def test_the_entropy_bounded_sampler_reports_its_tokens_for_each_call(converted):
    sample = "sample", "convert-corpus", "--on", "local", "--sampler"
    assert converted.json(*sample, "{kind: entropy-bounded, bound: 0}")["network_calls"] == 13
    loose = converted.json(*sample, "{kind: entropy-bounded, bound: 100}")
    assert (loose["network_calls"], loose["tokens_per_call"]) == (4, 14 / 4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--infill", "the {3} token"], "cannot infill"),
        (["--prompt", "the", "--guidance", 2], "objective.prompt_dropout"),
    ],
)
def test_what_it_cannot_sample_is_refused(converted, options, reason):
    refused = converted.run("sample", "convert-corpus", "--on", "local", *options)
    assert refused.code == 2 and reason in refused.err


def test_before_training_blocks_of_one_score_and_write_as_the_source_does(bench):
    source = use_convert(bench, "qwen2")
    bench.train(*settings(train__steps=0, objective__block=1, model__lora=2, data__length=24))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.folder / "source")
    model = duo_scale.load("tiny", bench.root)
    size = len(model.probabilities([0])[0])

    def log_p(ids):
        with torch.no_grad():
            return source(torch.tensor([ids])).logits[0, :, :size].log_softmax(-1)

    prompt, whole = ([0, *tokenizer.encode(text)] for text in ("the teacher", "the teacher leads a student"))
    exact = log_p(whole)[range(len(prompt) - 1, len(whole) - 1), whole[len(prompt) :]].mean()
    (score,) = model.score_each([" leads a student"], prompts="the teacher", draws=2000)
    assert abs(score.nll + exact) < 4 * score.stderr < 0.2 * score.nll
    (sample,) = model.sample(prompt="the teacher", temperature=0, new_tokens=20)
    assert sample.tokens[len(prompt) :] == log_p(sample.tokens).argmax(-1)[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bloom", {}, "which is of the type bloom: it cannot take our attention mask"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "our attention mask"),
        ("nemotron", {}, "our attention mask"),
        ("granite", {"logits_scaling": 4.0}, "it predicts otherwise"),
        ("mistral", {"sliding_window": 12}, "reads at most 12 tokens"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_by_name(bench, model_type, changes, reason):
    model = source_model(model_type, **changes) if model_type != "bloom" else _bloom()
    use_convert(bench, model=model)
    refused = bench.run("train", bench.recipe, "--on", "local")
    assert refused.code == 2 and reason in refused.err and str(bench.folder / "source") in refused.err
    assert not bench.registry.readable_runs()


def _bloom():
    config = transformers.BloomConfig(vocab_size=283, hidden_size=16, n_layer=1, n_head=2)
    return transformers.BloomForCausalLM(config)


def test_a_models_own_code_is_never_run(bench):
    use_convert(bench)
    source = bench.folder / "source"
    (source / "own.py").write_text(f"open({str(bench.folder / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (source / "config.json").write_text(json.dumps(own))
    refused = bench.run("train", bench.recipe, "--on", "local")
    assert refused.code == 2 and "own code is never run" in refused.err
    assert not (bench.folder / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["convert", "--data", "x.txt"], "--set model.source=NAME"),
        (settings(objective__block="null"), "denoises only in blocks"),
        (settings(model__source="./no/such/folder"), "cannot read the config.json of ./no/such/folder"),
        (["quickstart", *settings(objective__block=4)], "objective.block needs a network that honours"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_at_once(converted, arguments, reason):
    recipe = [converted.recipe] if arguments[0] == "--set" else []
    refused = converted.run("plan", *recipe, *arguments)
    assert refused.code == 2 and reason in refused.err


def test_lora_stores_only_adapters_agrees_on_three_workers_and_resumes_bit_identically(bench):
    use_convert(bench, "smollm2")
    lora = settings(model__lora=2, resources__activation_checkpointing=True)
    whole = bench.train(*lora, "--name", "whole")
    index = bench.registry.resolve("whole").read_index()
    assert index.tensors and all(".lora_" in name for name in index.tensors)
    assert all(weight.any() for weight in bench.weights("whole").values())
    bench.train(*lora, "--until", 5)
    assert bench.train(*lora)["weights_sha256"] == whole["weights_sha256"]
    bench.train(*lora, "--name", "three", "--workers", 3)
    assert_same_weights(bench.weights("three"), bench.weights("whole"))


def test_a_rehearsal_and_a_further_run_keep_what_suits_the_blocks(converted):
    data = str(converted.text)
    further = resolve_recipe("convert", ["init_from=convert-corpus"], data=data, root=converted.root)
    assert further.data.length == 14
    source = f"model.source={further.model.settings['source']}"
    assert resolve_recipe("convert", [source], data=data, scale="small").evaluate.sample_steps == (1, 2)


def test_a_run_goes_on_after_its_sources_configuration_is_edited(bench):
    use_convert(bench)
    whole = bench.train("--name", "whole")
    bench.train("--until", 5)
    path = bench.folder / "source" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"activation_function": "relu"}))
    assert bench.train()["weights_sha256"] == whole["weights_sha256"]


def test_a_whole_model_and_its_student_agree_on_three_workers(converted):
    data = "--data", converted.text
    converted.train(*data, "--name", "three", "--workers", 3)
    first, second = converted.weights("three"), converted.weights("convert-corpus")
    # Attention ignores a bias of its keys, whose gradient is only rounding, which Adam magnifies.
    names = [name for name in first if not name.endswith("c_attn.bias")]
    assert_same_weights({name: first[name] for name in names}, {name: second[name] for name in names})
    converted.distill(*data, "--teacher", "convert-corpus", "--name", "paused", "--until", 2)
    resumed = converted.distill(*data, "--teacher", "convert-corpus", "--name", "paused")
    assert resumed["weights_sha256"] == converted.registry.get("convert-corpus-mm1").finished.weights_sha256


def test_a_chat_model_learns_to_answer_with_and_without_its_prompt(bench):
    use_convert(bench, "llama", chat_template=CHAT_TEMPLATE)
    pairs = reversals(bench.folder / "pairs.jsonl", 60)
    changes = settings(data__length=30, objective__kind="mdlm", objective__prompt_dropout=0.3)
    bench.train("--data", pairs, "--name", "chat", *changes)
    model = duo_scale.load("chat", bench.root)
    plain, same, guided = (
        model.sample(prompts=["abc", "c"], **more) for more in ({}, {"guidance": 1}, {"guidance": 9})
    )
    assert plain == same != guided
    (long,) = model.sample(prompt="abc" * 5, new_tokens=50)
    assert len(long.tokens) == 39
    ((layout,),) = map(framing_of(bench.registry.get("chat"), None), [("abc", ("c",))])
    assert len(layout.rows[0].tokens) % 4 == 0 and len(layout.rows[0].tokens) < 30
    assert math.isfinite(model.score_each(["cba"], prompts="abc", draws=4)[0].nll)


@pytest.mark.parametrize("distiller", ["dcd", "sdtt"])
def test_a_dit_in_blocks_is_trained_and_distilled(bench, distiller):
    method = settings(objective__kind="mdlm") if distiller == "sdtt" else []
    bench.json(
        "reproduce", bench.recipe, "--on", "local", *method, *settings(objective__block=5, distill__rounds=1)
    )
    (result, *_) = bench.registry.get(f"tiny-{distiller}1").results(SampleResult)
    assert result.network_calls == 3 * result.settings.steps


@pytest.mark.parametrize("lora", [0, 16])
def test_plan_prices_a_7b_conversion_from_its_configuration_alone(bench, lora):
    transformers.LlamaConfig().save_pretrained(bench.folder / "7b")
    changes = settings(model__source=bench.folder / "7b", model__lora=lora, evaluate__judge="null")
    planned = bench.json("plan", "convert", "--data", bench.text, "--workers", 8, *changes)
    assert 6.7e9 < planned["parameters"] < 6.8e9
