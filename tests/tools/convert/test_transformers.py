"""An export in transformers, against the network that it was made from."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from duo_scale.runtime.hardware import Numerics
from duo_scale.tasks.networks import load_network
from tests.workbench import Workbench, settings

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("own_module_cache")


def exported(bench, kind, mixing):
    bench.train(*settings(objective__kind=kind, model__mixing=mixing))
    bench.json("export", "tiny", "--out", out := bench.folder / "out")
    auto = transformers.AutoModelForCausalLM if kind == "ar" else transformers.AutoModelForMaskedLM
    theirs, loading = auto.from_pretrained(out, trust_remote_code=True, output_loading_info=True)
    assert not any(loading.values()), loading
    ours, _ = load_network(bench.registry.resolve("tiny"), CPU, Numerics.choose(CPU, "float32", "none"))
    return theirs, ours, torch.randint(280, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind, mixing", [("duo", 0), ("duo", 5), ("mdlm", 0), ("sedd-uniform", 0)])
def test_a_denoiser_gives_the_same_logits_and_samples_as_the_oracle_says(bench, kind, mixing):
    theirs, ours, tokens = exported(bench, kind, mixing)
    alpha = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(
        theirs(tokens, -alpha.log()).logits.flatten(0, 1), ours(tokens, alpha).at(slice(None))
    )
    rows = theirs.generate(tokens[:2, :4], torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]), steps=2)
    assert rows.shape == (2, 12) and rows[0, :3].equal(tokens[0, 1:4]) and rows[1, :4].equal(tokens[1, :4])
    if kind == "sedd-uniform":
        greedy = theirs.generate(steps=2, do_sample=False)
        assert greedy.equal(theirs.generate(steps=2, top_p=1e-9, seed=0))
        assert not greedy.equal(theirs.generate(steps=2, seed=0))
        with pytest.raises(TypeError, match="takes no labels"):
            theirs(tokens, labels=tokens)
    else:
        head, pi = theirs.backbone.output_layer.linear, torch.tensor([0.6, 0.3, 0.1])
        head.weight.data.zero_(), head.bias.data.fill_(-1e4), head.bias.data[:3].copy_(pi.log())
        torch.manual_seed(0)
        drawn = theirs.generate(steps=3, num_return_sequences=20, max_length=250)
        torch.testing.assert_close(drawn.flatten().bincount() / 5000, pi, atol=0.025, rtol=0)
        for options, expected in [
            ({"temperature": 0.5}, pi**2 / (pi**2).sum()),
            ({"top_p": 0.8}, pi[:2] / 0.9),
            ({"do_sample": False}, torch.ones(1)),
        ]:
            drawn = theirs.generate(steps=1, num_return_sequences=4, max_length=250, **options)
            torch.testing.assert_close(drawn.flatten().bincount() / 1000, expected, atol=0.05, rtol=0)


@pytest.fixture(scope="module")
def models(tmp_path_factory, own_module_cache):
    """An exported denoiser and an exported Transformer."""
    found = {}
    for kind in ("duo", "ar"):
        with Workbench(tmp_path_factory.mktemp(kind)) as bench:
            found[kind], _, _ = exported(bench, kind, 0)
    return found


@pytest.mark.parametrize("new_tokens", [3, 25])
def test_new_tokens_follow_the_input_and_the_network_reads_whole_rows(models, new_tokens):
    model = models["duo"]
    prompts = torch.tensor([[0, 0, 5, 6], [5, 7, 8, 9]])
    read = []
    with model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].clone())):
        rows = model.generate(
            prompts, prompts > 0, steps=1, max_new_tokens=new_tokens, num_return_sequences=2
        )
    assert rows.shape == (4, 4 + new_tokens) and rows[:, :4].equal(prompts.repeat_interleave(2, 0))
    assert all(row.shape[1] == 12 and (row[:, 0] == 5).all() for row in read)
    if new_tokens == 25:
        # Each row takes two calls, and the second row goes on from the second half of the first.
        assert read[2][2, 1:6].equal(rows[2, 6:11])


def test_a_denoisers_generate_takes_configs_seeds_and_an_end(models, monkeypatch):
    model = models["duo"]
    prompt = torch.tensor([[5, 6]])
    options = {"max_new_tokens": 6, "temperature": 0.7, "do_sample": True}
    (row,) = model.generate(prompt, steps=2, seed=1, num_beams=1, top_k=0, use_cache=True, **options).tolist()
    config = transformers.GenerationConfig(**options)
    assert model.generate(prompt, steps=2, seed=1, generation_config=config).tolist() == [row]
    monkeypatch.setattr(model, "generation_config", config)
    assert model.generate(prompt, steps=2, seed=1).tolist() == [row]
    assert model.generate(prompt, steps=2, seed=2).tolist() != [row]
    ended = model.generate(prompt, steps=2, seed=1, eos_token_id=[row[2]], pad_token_id=1)
    assert ended.tolist() == [row[:3] + [1] * 5]
    assert model.generate(prompt, steps=2, do_sample=False).equal(
        model.generate(prompt, steps=2, do_sample=False)
    )


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"top_k": 5}, "no option top_k"),
        ({"num_beams": 2}, "no option num_beams"),
        ({"repetition_penalty": 0}, "no option repetition_penalty"),
        ({"forced_eos_token_id": 0}, "no option forced_eos_token_id"),
        ({"return_dict_in_generate": True}, "no option return_dict_in_generate"),
        ({"generation_config": transformers.GenerationConfig(min_new_tokens=2)}, "no option min_new_tokens"),
        ({"max_new_tokens": 2, "max_length": 9}, "not both"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"top_p": 0}, "top_p above 0"),
        ({"input_ids": torch.ones(1, 12, dtype=torch.long)}, "leaves no room"),
    ],
)
def test_a_denoisers_generate_refuses_what_it_cannot_heed(models, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        models["duo"].generate(**options)


def test_the_transformer_samples_when_it_is_given_a_temperature_or_a_nucleus(models):
    def generate(**options):
        torch.manual_seed(0)
        return models["ar"].generate(torch.tensor([[5, 6]]), max_new_tokens=6, **options).tolist()

    assert generate() == generate(temperature=0, do_sample=True) == generate(top_p=1e-9)
    assert generate(temperature=5.0) == generate(temperature=5.0, do_sample=True) != generate()
    with pytest.raises(TypeError, match="no option output_attentions"):
        generate(output_attentions=True, return_dict_in_generate=True)


@pytest.mark.parametrize("kind", ["duo", "ar"])
def test_forward_gives_a_loss_and_hidden_states_and_refuses_the_rest(models, kind):
    model = models[kind]
    tokens = torch.arange(24).view(2, 12)
    output = model(tokens, labels=tokens.masked_fill(tokens % 12 < 4, -100), output_hidden_states=True)
    scored = output.logits[:, 3:-1] if kind == "ar" else output.logits[:, 4:]
    torch.testing.assert_close(output.loss, F.cross_entropy(scored.mT, tokens[:, 4:]))
    embedded, _, last = output.hidden_states
    assert embedded.equal(model.backbone.vocab_embed.embedding[tokens])
    assert model.backbone.output_layer.linear(last).equal(model(tokens, return_dict=False)[0])
    for name, value in {"output_attentions": True, "position_ids": tokens, "inputs_embeds": embedded}.items():
        with pytest.raises(TypeError, match=f"no option {name}"):
            model(tokens, **{name: value})


@pytest.mark.parametrize("mixing", [0, 3])
def test_the_transformer_generates_as_it_scores_with_padding(bench, mixing):
    theirs, ours, tokens = exported(bench, "ar", mixing)
    torch.testing.assert_close(theirs(tokens).logits.flatten(0, 1), ours(tokens).at(slice(None)))
    present = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"max_new_tokens": 5, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    result = theirs.generate(tokens[:2, :4], attention_mask=present, **options)
    alone = ours(result.sequences[:1, 2:-1]).at(slice(1, None))
    torch.testing.assert_close(torch.stack(result.logits)[:, 0], alone, atol=1e-4, rtol=0)


def test_the_tokenizer_gives_generate_just_what_it_takes(models):
    theirs = models["ar"]
    out = Path(theirs.name_or_path)
    # transformers 4 goes by this key, and without it adds token_type_ids.
    names = json.loads((out / "tokenizer_config.json").read_text())["model_input_names"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    inputs = tokenizer("the", return_tensors="pt")
    assert names == list(inputs) == ["input_ids", "attention_mask"]
    stopping = {"stop_strings": ["the end"], "tokenizer": tokenizer}
    assert (
        theirs.generate(**inputs, **stopping, max_new_tokens=1).shape[1] == inputs["input_ids"].shape[1] + 1
    )


@pytest.mark.slow
def test_the_model_cards_example_runs_without_duo_scale(bench):
    bench.train()
    bench.json("export", "tiny", "--out", out := bench.folder / "out")
    example = (out / "README.md").read_text().partition("```python")[2].partition("```")[0]
    code = f"import sys, torch; torch.manual_seed(0); sys.modules['duo_scale'] = None; FOLDER = {str(out)!r}"
    # So small a model may draw EOS at once, and the example then prints an empty line.
    code += example + "assert rows[0, : len(prompt)].tolist() == prompt and len(rows.unique()) > len(prompt)"
    process = bench.start("-c", code, prefix=(sys.executable,), HF_HOME=str(bench.folder), HF_HUB_OFFLINE="1")
    outcome = bench.finish(process)
    assert outcome.code == 0 and outcome.out, outcome.err
