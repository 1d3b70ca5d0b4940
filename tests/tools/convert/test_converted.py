"""Exports of converted models and of models with blocks, against the runs that they were made from."""

import json
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
import yaml

import duo_scale
from duo_scale.models.hf_causal import LORA_SCALE
from duo_scale.registry import weights
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.storage.store import open_store
from duo_scale.tools.convert import exporting
from duo_scale.tools.convert.card import model_card
from tests.commands.test_converting import CHAT_TEMPLATE, use_convert
from tests.commands.test_pairs import reversals
from tests.tools.convert.test_plugins import code_in_card
from tests.workbench import Workbench, settings

pytestmark = pytest.mark.usefixtures("own_module_cache")

# Each run's family, method and rank of LoRA. Rows have 14 tokens, in blocks of 4.
RUNS = {
    "gpt2-uniform": ("gpt2", "udlm", 2),
    "gpt2-masked": ("gpt2", "mdlm", 0),
    "llama-uniform": ("llama", "udlm", 2),
    "llama-masked": ("smollm2", "mdlm", 2),
    "qwen-causal": ("qwen2", "ar", 2),
}
WITH_BLOCKS = [name for name in RUNS if name != "qwen-causal"]
PLUGIN = """
from duo_scale import ext


@ext.register("own-masked")
class OwnMasked(ext.MaskedDiffusion):
    title = "Own"
"""


class Exported:
    def __init__(self, bench, family, kind, lora):
        self.bench = bench
        self.folder = bench.folder / "out"
        self.source = use_convert(bench, family, distill=None)
        objective = "{kind: ar}" if kind == "ar" else f"{{kind: {kind}, block: 4}}"
        bench.train(*settings(objective=objective, model__lora=lora, train__steps=4, train__lr=0.03))
        with mock.patch.object(weights, "FILE_BYTES", 2**13 if lora else 2**28):
            bench.json("export", "tiny", "--out", self.folder)
        self.ours = duo_scale.load("tiny", bench.root)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        self.theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder, trust_remote_code=kind != "ar", output_loading_info=True
        )
        assert not any(loading.values()), loading


@pytest.fixture(scope="module")
def exports(tmp_path_factory, own_module_cache):
    return {name: Exported(Workbench(tmp_path_factory.mktemp(name)), *run) for name, run in RUNS.items()}


@pytest.mark.parametrize("name", ["gpt2-uniform", "llama-uniform"])
def test_lora_is_merged_as_peft_merges_it_and_the_export_loads_without_its_code(exports, name):
    export = exports[name]
    plain = transformers.AutoModelForCausalLM.from_pretrained(export.folder)
    assert type(plain) is type(export.source) and len(list(export.folder.glob("model-*-of-*"))) > 2
    source = transformers.AutoModelForCausalLM.from_pretrained(export.bench.folder / "source")
    source.resize_token_embeddings(plain.config.vocab_size, mean_resizing=False)
    config = peft.LoraConfig(
        r=2, lora_alpha=2 * LORA_SCALE, target_modules="all-linear", fan_in_fan_out="gpt2" in name
    )
    adapted = peft.get_peft_model(source, config)
    adapters = {key: value for key, value in export.bench.weights("tiny").items() if ".lora_" in key}
    assert len(adapters) == sum(weight.requires_grad for weight in adapted.parameters())
    for key, value in adapters.items():
        assert value.any()
        source.base_model.get_parameter(key.removeprefix("body.")).data.copy_(value)
    expected = adapted.merge_and_unload().state_dict()
    for key, value in plain.state_dict().items():
        # The rows after the source's 283 are those of added tokens.
        torch.testing.assert_close(value[:283], expected[key][:283])
    is_tied = plain.get_input_embeddings().weight is plain.get_output_embeddings().weight
    assert is_tied == ("gpt2" in name)


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_a_blocks_logits_are_ours_with_and_without_the_cache(exports, name):
    export = exports[name]
    network = export.ours.network
    clean, noisy = torch.randint(280, (2, 3, 18), generator=torch.Generator().manual_seed(0))
    expected = network.block_layout.predict(network, clean, noisy, torch.full((3, 18), 0.5))
    expected = expected.at(slice(None)).unflatten(0, (3, 18))
    for cache in ({}, None):
        blocks = [
            export.theirs.block_logits(clean[:, :start], noisy[:, start : start + 4], cache)
            for start in range(0, 18, 4)
        ]
        torch.testing.assert_close(torch.cat(blocks, 1), expected, atol=1e-4, rtol=0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(export.folder)
    present = (torch.arange(18) > 1).expand(3, -1)
    assert export.theirs(clean, attention_mask=present).logits.equal(
        plain(clean, attention_mask=present).logits
    )


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_greedy_samples_are_ours_alone_and_in_a_padded_batch(exports, name, monkeypatch):
    """In one step, only uniform diffusion's starting noise is random. Both samplers are given the same."""
    export = exports[name]
    monkeypatch.setattr(UniformSampler, "start", lambda _, batch: torch.full((1, batch.length), 7))
    monkeypatch.setattr(torch, "randint", lambda _, shape, **options: torch.full(shape, 7))
    prompts = ["the", "the teacher leads a student"]
    inputs = export.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    options = {"steps": 1, "max_new_tokens": 21, "pad_token_id": 0}
    together = export.theirs.generate(**inputs, do_sample=False, **options)
    assert together[:, : inputs.input_ids.shape[1]].equal(inputs.input_ids)
    for prompt, new in zip(prompts, together[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
        (sample,) = export.ours.sample(prompt=prompt, steps=1, temperature=0, new_tokens=21)
        start = [0, *export.tokenizer.encode(prompt)]
        assert len(set(new)) > 2 and sample.tokens == start + new
        (alone,) = export.theirs.generate(torch.tensor([start]), temperature=0, **options).tolist()
        assert alone == sample.tokens


def calls_of(model, **options):
    """Returns the generated rows, and the tokens that each network call read."""
    read = []
    with model.base_model.register_forward_pre_hook(
        lambda _, __, given: read.append(given["input_ids"].clone()), with_kwargs=True
    ):
        return model.generate(**options), read


def test_each_block_takes_its_steps_and_is_streamed_before_the_next(exports):
    model = exports["llama-masked"].theirs
    streamer = mock.Mock()
    rows, read = calls_of(model, max_new_tokens=9, steps=2, streamer=streamer, eos_token_id=[], seed=0)
    # A block's first call also caches the one before.
    assert [tokens.shape[1] for tokens in read] == [4, 4, 8, 5, 9, 5]
    assert [token for call in streamer.put.mock_calls for token in call.args[0].flatten()] == rows[0].tolist()
    streamer.end.assert_called_once()
    assert len(calls_of(model, max_new_tokens=3)[1]) == 4
    _, read = calls_of(model, max_new_tokens=2, steps=3, num_return_sequences=200, seed=0)
    masked = [(tokens[:, 1:] == model.config.mask_token_id).double().mean() for tokens in read]
    assert masked == pytest.approx([1, 2 / 3, 1 / 3], abs=0.06)


@pytest.mark.parametrize("name", ["gpt2-uniform", "gpt2-masked"])
def test_draws_follow_the_temperature_and_the_nucleus_and_end_at_a_true_eos(exports, name):
    model = exports[name].theirs

    def predicting(p):
        logits = torch.full((model.config.vocab_size,), -1e4)
        logits[:3] = torch.tensor(p).log()
        return model.lm_head.register_forward_hook(lambda _, __, own: logits.expand_as(own).clone())

    p = torch.tensor([0.1, 0.3, 0.6])
    many = {"max_new_tokens": 10, "num_return_sequences": 100, "eos_token_id": [], "seed": 0, "steps": 2}
    with predicting(p.tolist()):
        for options, expected in [({"temperature": 0.5}, p**2), ({"top_p": 0.8}, p * (p > 0.1))]:
            shares = model.generate(**many, **options)[:, 1:].flatten().bincount() / 1000
            torch.testing.assert_close(shares, expected / expected.sum(), atol=0.05, rtol=0)
    with predicting([0.9, 0.1, 0.0]):
        greedy = {"max_new_tokens": 20, "steps": 1, "do_sample": False}
        rows, read = calls_of(model, input_ids=torch.tensor([[5, 6]]), **greedy)
        assert rows.tolist() == [[5, 6, 0]] and len(read) == 1
        # Rows in training ended in the block from 12 to 16.
        assert model.generate(torch.full((1, 11), 5), **greedy)[0, 11:].tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_k": 5}, "no option top_k"),
        ({"stopping_criteria": [print]}, "no option stopping_criteria"),
        ({"max_new_tokens": 39}, "the most is 39"),
        ({"input_ids": torch.ones(1, 12, dtype=torch.long)}, "give max_new_tokens"),
        ({"input_ids": torch.tensor([[5, 6, 7], [5, 0, 0]])}, "give their attention_mask"),
    ],
)
def test_generate_refuses_what_it_cannot_heed(exports, options, cause, monkeypatch):
    model = exports["gpt2-uniform"].theirs
    monkeypatch.setattr(model.generation_config, "pad_token_id", 0)
    with pytest.raises((TypeError, ValueError), match=cause):
        model.generate(**options)


def test_it_keeps_its_sampler_when_it_is_saved_and_in_a_pipeline(exports, tmp_path):
    export = exports["llama-masked"]
    export.theirs.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    options = {"max_new_tokens": 6, "steps": 2, "do_sample": False}
    (row,) = export.theirs.generate(torch.tensor([export.tokenizer.encode("the")]), **options)
    pipeline = transformers.pipeline("text-generation", again, tokenizer=export.tokenizer)
    assert pipeline("the", return_tensors=True, **options)[0]["generated_token_ids"] == row.tolist()


def test_a_causal_run_is_an_ordinary_model_with_no_code(exports):
    export = exports["qwen-causal"]
    assert type(export.theirs) is transformers.Qwen2ForCausalLM and not list(export.folder.glob("*.py"))
    (sample,) = export.ours.sample(prompt="the teacher", temperature=0, new_tokens=4)
    prompt = [0, *export.tokenizer.encode("the teacher")]
    assert export.theirs.generate(torch.tensor([prompt]), max_new_tokens=4).tolist() == [sample.tokens]
    (example,) = code_in_card(export.folder, "python")
    assert "trust_remote_code" not in example
    exec(example, {"FOLDER": export.folder})


def test_the_card_names_the_source_and_no_file_names_its_folder(exports, tmp_path):
    export = exports["gpt2-uniform"]
    card = (export.folder / "README.md").read_text("utf-8")
    assert "made from source, whose licence still applies" in card and "from scratch" not in card
    assert "Without `trust_remote_code=True`" in card and "base_model" not in card
    assert f"{export.theirs.num_parameters():,}" in card
    assert not any(bytes(export.bench.folder) in file.read_bytes() for file in export.folder.iterdir())

    def from_the_hub(lineage, *arguments):
        run = lineage[0].run
        model = run.record.recipe.model.model_copy(update={"source": "openai-community/gpt2"})
        recipe = run.record.recipe.model_copy(update={"model": model})
        run.record = run.record.model_copy(update={"recipe": recipe})
        return model_card(lineage, *arguments)

    with mock.patch.object(exporting, "model_card", from_the_hub):
        export.bench.json("export", "tiny", "--out", tmp_path)
    metadata = yaml.safe_load((tmp_path / "README.md").read_text("utf-8").split("---")[1])
    assert metadata["base_model"] == "openai-community/gpt2"


def test_shards_go_to_a_bucket_as_they_are_made_and_a_later_export_removes_them(exports, bucket):
    bench = exports["llama-uniform"].bench
    out = open_store(f"{bucket}/out")
    shards_before = []

    def watched(entry):
        for weight in weights.stream_weights(entry):
            shards_before.append(sum(name.startswith("model-") for name in out.list("")))
            yield weight

    with (
        mock.patch.object(weights, "FILE_BYTES", 2**13),
        mock.patch.object(exporting, "stream_weights", watched),
    ):
        bench.json("export", "tiny", "--out", out.url)
    shards = set(json.loads(out.read("model.safetensors.index.json"))["weight_map"].values())
    assert shards <= set(out.list("")) and shards_before[-1] >= len(shards) - 2 > 0
    for place in (out.url, exports["llama-uniform"].folder):
        refused = bench.run("import", place, "--name", "back")
        assert refused.code == 2 and "cannot be imported" in refused.err and "model.source" in refused.err
    bench.json("export", "tiny", "--out", out.url)
    assert [name for name in out.list("") if "safetensors" in name] == ["model.safetensors"]


def test_an_export_can_be_the_source_of_another_run(exports, bench):
    use_convert(bench, distill=None)
    export = exports["llama-masked"]
    bench.train(*settings(model__source=export.folder, objective="{kind: ar}", train__steps=0))
    bench.json("export", "tiny", "--out", out := bench.folder / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert type(again) is transformers.LlamaForCausalLM
    torch.testing.assert_close(again.model.layers.state_dict(), export.theirs.model.layers.state_dict())


@pytest.mark.slow
def test_a_chat_models_card_runs_without_duo_scale_and_peft(bench):
    use_convert(bench, "llama", chat_template=CHAT_TEMPLATE)
    pairs = reversals(bench.folder / "pairs.jsonl", 60)
    bench.train("--data", pairs, "--name", "chat", *settings(data__length=40, model__lora=2, train__steps=1))
    bench.json("export", "chat", "--out", out := bench.folder / "out")
    (example,) = code_in_card(out, "python")
    assert "apply_chat_template" in example
    code = f"import sys; sys.modules['duo_scale'] = sys.modules['peft'] = None; FOLDER = {str(out)!r}\n"
    code += example + "assert prompt[0] == 0 and rows.shape[1] > len(prompt)"
    process = bench.start("-c", code, prefix=(sys.executable,), HF_HOME=str(bench.folder), HF_HUB_OFFLINE="1")
    outcome = bench.finish(process)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("network", ["dit", "hf"])
def test_any_other_model_with_blocks_is_run_by_duo_scale(bench, network):
    changes = settings(objective="{kind: udlm, block: 4}")
    if network == "hf":
        use_convert(bench)
        (plugin := bench.folder / "own.py").write_text(PLUGIN)
        changes = settings(plugins=f"[{plugin}]", objective="{kind: own-masked, block: 4}", model__lora=2)
    bench.train(*changes, *settings(train__steps=2))
    exported = bench.json("export", "tiny", "--out", out := bench.folder / "out")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(out, trust_remote_code=True)
    ours = duo_scale.load("tiny", bench.root, plugins=[plugin] if network == "hf" else [])
    prompt = torch.tensor([ours.encode("the teacher")[:-1]])
    for new_tokens in (None, 25, 50):
        (sample,) = ours.sample(prompt="the teacher", seed=5, new_tokens=new_tokens)
        assert theirs.generate(prompt, seed=5, max_new_tokens=new_tokens).tolist() == [sample.tokens]
    tokens = torch.arange(12)[None]
    expected = ours.network.block_layout.predict(ours.network, tokens, tokens, torch.ones(1, 12))
    torch.testing.assert_close(theirs(tokens).logits[0], expected.at(slice(None)))
    imported = bench.run("import", out, "--name", "back", "--json")
    card = (out / "README.md").read_text("utf-8")
    if network == "hf":
        assert imported.code == 2 and "cannot be imported" in imported.err
        assert "peft==" in card and "licence" in card and "duo-scale import" not in card
        assert str(bench.folder) not in (out / "config.json").read_text()
    else:
        assert json.loads(imported.out)["weights_sha256"] == exported["weights_sha256"]
        assert duo_scale.load("back", bench.root).sample(seed=5) == ours.sample(seed=5)
        assert "own code" not in card
