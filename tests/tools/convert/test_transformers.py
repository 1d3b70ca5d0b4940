"""An export in transformers, against the network that it was made from."""

import json
import sys

import pytest
import torch
import transformers

from duo_scale.runtime.hardware import Numerics
from duo_scale.tasks.networks import load_network
from tests.workbench import settings

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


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
    if kind != "sedd-uniform":
        head, pi = theirs.backbone.output_layer.linear, torch.tensor([0.6, 0.3, 0.1])
        head.weight.data.zero_(), head.bias.data.fill_(-1e4), head.bias.data[:3].copy_(pi.log())
        torch.manual_seed(0)
        drawn = theirs.generate(steps=3, num_return_sequences=20, max_length=250)
        torch.testing.assert_close(drawn.flatten().bincount() / 5000, pi, atol=0.025, rtol=0)


@pytest.mark.parametrize("mixing", [0, 3])
def test_the_transformer_generates_as_it_scores_with_padding(bench, mixing):
    theirs, ours, tokens = exported(bench, "ar", mixing)
    torch.testing.assert_close(theirs(tokens).logits.flatten(0, 1), ours(tokens).at(slice(None)))
    present = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"max_new_tokens": 5, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    result = theirs.generate(tokens[:2, :4], attention_mask=present, **options)
    alone = ours(result.sequences[:1, 2:-1]).at(slice(1, None))
    torch.testing.assert_close(torch.stack(result.logits)[:, 0], alone, atol=1e-4, rtol=0)


def test_the_tokenizer_gives_generate_just_what_it_takes(bench):
    theirs, _, _ = exported(bench, "ar", 0)
    out = bench.folder / "out"
    # transformers 4 goes by this key, and without it adds token_type_ids.
    names = json.loads((out / "tokenizer_config.json").read_text())["model_input_names"]
    inputs = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)(
        "the", return_tensors="pt"
    )
    assert names == list(inputs) == ["input_ids", "attention_mask"]
    assert theirs.generate(**inputs, max_new_tokens=1).shape[1] == inputs["input_ids"].shape[1] + 1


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
