"""Exports of plug-ins' models, against the models that they were made from."""

import json
import os
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import duo_scale
from duo_scale.errors import DamagedError
from duo_scale.runtime.hardware import Numerics
from duo_scale.tasks.networks import load_network
from tests.api.test_own_components import HELPERS, LOSS, Notebook
from tests.commands.test_pairs import reversals
from tests.workbench import Workbench, settings

pytestmark = pytest.mark.usefixtures("own_module_cache")

TESTS = Path(__file__).parents[2]
CPU = torch.device("cpu")
TOKENS = torch.arange(24).view(2, 12) % 4
ALPHA = torch.tensor([0.2, 0.7], dtype=torch.float64)

# A package whose network has constants that no checkpoint holds, made from the seed and the token counts.
PACKAGE = {
    "__init__.py": "from .method import Shifted\n",
    "method.py": """
import torch
import yaml
from duo_scale import ext


@ext.register("shifted")
class Shifted(ext.MaskedDiffusion):
    needs_counts = True

    def network(self):
        network = super().network()
        embedding = network.vocab_embed
        embedding.register_buffer("shift", torch.randn(self.dit.width), persistent=False)
        embedding.scale = torch.tensor(self.vocabulary.counts).float().std().log()
        embedding.register_forward_hook(lambda layer, _, stream: stream * layer.scale + layer.shift)
        return network
""",
}
RUNS = {
    "hybrid": {
        "plugins": "[code/llama.py, code/gidd.py]",
        "objective": "{kind: gidd}",
        "model__kind": "llama",
    },
    "loss": {"plugins": "[code/idea.py]", "objective": "{kind: cross-entropy}"},
    "shifted": {"plugins": "[code/shifted]", "objective": "{kind: shifted}", "seed": 3},
    "causal": {"plugins": "[code/llama.py]", "objective": "{kind: ar}", "model__kind": "llama"},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A bench in which each of RUNS has been trained, and exported after its plug-ins' files were deleted."""
    with Workbench(tmp_path_factory.mktemp("plugins")) as bench, pytest.MonkeyPatch.context() as patch:
        patch.chdir(bench.folder)
        code = bench.folder / "code"
        (code / "shifted").mkdir(parents=True)
        for name in ("ideas/llama.py", "ideas/gidd.py", "plugin/idea.py"):
            shutil.copy(TESTS / name, code)
        for name, source in PACKAGE.items():
            (code / "shifted" / name).write_text(source)
        pairs = settings(data__train=reversals(bench.folder / "pairs.jsonl", 60), data__tokenizer="chars")
        for name, changes in RUNS.items():
            data = pairs if name == "hybrid" else ()
            bench.train("--name", name, *settings(train__steps=4, train__lr=0.02, **changes), *data)
        shutil.rmtree(code)
        for name in RUNS:
            bench.json("export", name, "--out", bench.folder / name)
        yield bench


def load(folder, **options):
    is_causal = "CausalLM" in (folder / "config.json").read_text()
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    return auto.from_pretrained(folder, trust_remote_code=True, **options)


def our_logits(bench, name, tokens=TOKENS, alpha=ALPHA):
    network, _ = load_network(bench.registry.resolve(name), CPU, Numerics())
    logits = network(tokens) if name == "causal" else network(tokens, alpha)
    return logits.at(slice(None)).unflatten(0, tokens.shape)


def run(model, tokens=TOKENS, **options):
    return model(tokens, **options) if model.causal else model(tokens, -ALPHA.log(), **options)


def our_samples(bench, name, **options):
    return [sample.tokens for sample in duo_scale.load(name, bench.root).sample(steps=3, seed=5, **options)]


def code_in_card(folder, language):
    blocks = (folder / "README.md").read_text("utf-8").split(f"```{language}\n")[1:]
    return [block.partition("```")[0] for block in blocks]


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", RUNS)
def test_its_logits_and_samples_are_ours(shared, name):
    model, loading = load(shared.folder / name, output_loading_info=True)
    assert not any(loading.values()), loading
    torch.testing.assert_close(run(model).logits, our_logits(shared, name))

    def generate(*prompt, **options):
        return model.generate(*prompt, seed=5, **options, **{} if model.causal else {"steps": 3}).tolist()

    assert generate(num_return_sequences=3) == our_samples(shared, name, count=3)
    assert generate(do_sample=False) == our_samples(shared, name, temperature=0)
    row = duo_scale.load(name, shared.root).encode("ab")
    # The model of pairs is given a prompt with its EOS, and answers within one row.
    prompt, new_tokens = (row, 5) if name == "hybrid" else (row[:-1], 20)
    shaped = {"temperature": 0.8, "top_p": 0.9}
    theirs = generate(torch.tensor([prompt]), max_new_tokens=new_tokens, num_return_sequences=4, **shaped)
    assert theirs == our_samples(shared, name, prompt="ab", new_tokens=new_tokens, count=4, **shaped)


def test_generate_takes_the_plugins_other_sampler_and_torchs_seed_and_refuses_the_rest(shared):
    model = load(shared.folder / "loss")
    chosen = {"sampler": "renoise", "greedy_tail": True}
    assert model.generate(steps=3, seed=5, **chosen).tolist() == our_samples(shared, "loss", **chosen)
    torch.manual_seed(0)
    first, second = model.generate(steps=1), model.generate(steps=1)
    torch.manual_seed(0)
    assert model.generate(steps=1).equal(first) and not second.equal(first)
    with pytest.raises(TypeError, match="no option top_k"):
        model.generate(top_k=3)


def test_a_causal_network_has_transformers_own_generate_with_padding(shared):
    model = load(shared.folder / "causal")
    present = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = model.generate(TOKENS[:, :4], attention_mask=present, **options)
    alone = our_logits(shared, "causal", result.sequences[:1, 2:-1])[0, 1:]
    torch.testing.assert_close(torch.stack(result.logits)[:, 0], alone, atol=1e-4, rtol=0)


def test_it_is_trained_on_and_saved_with_its_code_and_its_tie(shared, tmp_path):
    model = load(shared.folder / "hybrid")
    output = run(model, labels=TOKENS, output_hidden_states=True, attention_mask=TOKENS > 0)
    assert [state.shape for state in output.hidden_states] == [(2, 12, 16)] * 3
    embedding = model.backbone.embed.embedding
    torch.testing.assert_close(output.hidden_states[-1] @ embedding.T, output.logits)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again.backbone.output_layer.linear.weight is again.backbone.embed.embedding
    assert run(again).logits.equal(run(model).logits)
    assert not run(again).logits.equal(our_logits(shared, "hybrid"))
    assert contents(tmp_path / "plugins") == contents(shared.folder / "hybrid/plugins")


@pytest.mark.parametrize("name", ["hybrid", "shifted"])
def test_it_runs_in_bfloat16(shared, name):
    logits = run(load(shared.folder / name, dtype=torch.bfloat16)).logits
    assert logits.dtype == torch.bfloat16
    assert run(load(shared.folder / name).to(torch.bfloat16)).logits.equal(logits)
    torch.testing.assert_close(logits.float(), our_logits(shared, name), atol=0.2, rtol=0.05)


@pytest.mark.parametrize("name", ["hybrid", "shifted"])
def test_the_cards_command_imports_it_exactly_and_without_its_plugins_is_refused(shared, bench, name):
    folder = shared.folder / name
    refused = bench.run("import", folder, "--name", "model")
    assert refused.code == 2 and "name it with --plugin" in refused.err and not bench.registry.runs()
    command = code_in_card(folder, "sh")[-1].replace("\\\n", "").splitlines()[0]
    words = [word.replace("FOLDER", str(folder)) for word in shlex.split(command)[1:]]
    bench.json(*(next(Path(word).parent.glob("*.py")) if word.endswith("*.py") else word for word in words))
    assert our_logits(bench, "model").equal(our_logits(shared, name))
    assert bench.run("registry", "verify").code == 0
    bench.json("export", "model", "--out", bench.folder / "again")
    assert (bench.folder / "again/config.json").read_text() == (folder / "config.json").read_text()


def test_the_card_says_what_to_install(shared):
    words = code_in_card(shared.folder / "shifted", "sh")[0].split()
    assert words[:4] == ["pip", "install", "DUO_SCALE", f"PyYAML=={metadata.version('PyYAML')}"]
    assert [word.partition("==")[0] for word in words[4:]] == ["torch", "transformers"]
    assert not any(
        str(shared.folder).encode() in (file or b"") for file in contents(shared.folder / "hybrid").values()
    )


def test_the_next_export_removes_its_code_even_after_a_kill_but_not_after_an_edit(shared, tmp_path):
    out = shutil.copytree(shared.folder / "hybrid", tmp_path / "out")
    replace = os.replace

    def replace_until_the_card(source, target):
        if Path(target) == out / "README.md":
            raise KeyboardInterrupt
        replace(source, target)

    with mock.patch("os.replace", replace_until_the_card):
        assert shared.run("export", "shifted", "--out", out).code
    assert not (out / "config.json").exists()
    shared.json("export", "loss", "--out", out)
    assert contents(out) == contents(shared.folder / "loss")

    (code,) = out.glob("plugins/*/idea.py")
    code.write_text(code.read_text() + "# Mine.\n")
    before = contents(out)
    refused = shared.run("export", "hybrid", "--out", out)
    assert refused.code == 2 and "idea.py has changed" in refused.err and contents(out) == before
    with mock.patch.dict("duo_scale.recipes.plugins._LOADED", clear=True), pytest.raises(DamagedError):
        load(out)


def test_a_notebooks_loss_is_exported_once_it_is_in_a_file(bench, request):
    cells = Notebook()
    request.addfinalizer(cells.restart)
    cells.run(HELPERS + LOSS)
    duo_scale.train(bench.recipe, root=bench.root, overrides=["objective={kind: mine}", "train.steps=2"])
    out = bench.folder / "out"
    assert "an export needs a file" in bench.run("export", "tiny", "--out", out).err
    file = bench.folder / "mine.py"
    file.write_text(HELPERS.replace("floor=0.1", "floor=0.2") + LOSS)
    assert "in the same way" in bench.run("export", "tiny", "--out", out, "--plugin", file).err
    file.write_text(HELPERS + LOSS)
    bench.json("export", "tiny", "--out", out, "--plugin", file)
    ours = our_samples(bench, "tiny")
    cells.restart()
    assert [path.name for path in out.glob("plugins/*/*.py")] == ["mine.py"]
    assert load(out).generate(steps=3, seed=5).tolist() == ours


@pytest.mark.slow
def test_a_stranger_runs_the_cards_example_from_a_folder_and_from_the_hubs_cache(shared, bench):
    """The process has neither the root nor the plug-ins that this user has named."""
    folder = shutil.copytree(shared.folder / "hybrid", bench.folder / "copy")
    cached = bench.folder / "hf/hub/models--someone--shifted"
    shutil.copytree(shared.folder / "shifted", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    code = ""
    for place, name in ((str(folder), "hybrid"), ("someone/shifted", "shifted")):
        code += f"FOLDER = {place!r}\n{code_in_card(shared.folder / name, 'python')[0]}"
        code += "print('rows', model.generate(steps=3, seed=5).tolist())\n"
    environment = {"HF_HOME": str(bench.folder / "hf"), "XDG_DATA_HOME": str(bench.folder / "home")}
    outcome = bench.finish(
        bench.start("-c", code, prefix=(sys.executable,), HF_HUB_OFFLINE="1", **environment)
    )
    assert outcome.code == 0, outcome.err
    rows = [json.loads(line[5:]) for line in outcome.out.splitlines() if line.startswith("rows ")]
    assert rows == [our_samples(shared, "hybrid"), our_samples(shared, "shifted")]
    # Trusting a model in transformers does not make its code trusted in every root.
    assert not (bench.folder / "home").exists()
