import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from duo_scale.data.tokenizer import train_bpe
from duo_scale.errors import StoreError
from duo_scale.runtime.hardware import Numerics
from duo_scale.tasks.networks import load_network
from tests.tools.convert.files import DUO, MDLM, TENSORS, hub_folder, refusal, with_vocabulary
from tests.workbench import flip_a_byte, sentences

QKV, ROTARY = "backbone.blocks.1.attn_qkv.weight", "backbone.rotary_emb.inv_freq"


@pytest.mark.parametrize(("folder", "method"), [(DUO, "duo"), (MDLM, "mdlm")])
def test_an_import_gives_the_authors_logits(bench, folder, method):
    outcome = bench.run("import", folder, "--name", "theirs", "--json")
    assert "shown as their numbers" in outcome.err
    result, expected = json.loads(outcome.out), json.loads((folder / "expected.json").read_text())
    entry = bench.registry.resolve(result["ref"])
    network, sha256 = load_network(entry, torch.device("cpu"), Numerics())
    logits = network(torch.tensor(expected["tokens"]), torch.tensor(expected["alpha"])).at(slice(None))
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]).flatten(0, 1), atol=1e-4, rtol=0)
    assert (result["method"], result["weights_sha256"]) == (method, sha256)
    assert result["parameters"] == sum(each.numel() for name, each in TENSORS.items() if name != ROTARY)
    tokenizer = entry.run.tokenizer()
    assert tokenizer.mask == (39 if method == "mdlm" else 40)
    assert tokenizer.encode(["10 0 38"]) == [[10, 0, 38]] and tokenizer.decode([0, 10, 0]) == "0 10 0"


@pytest.mark.parametrize("folder", [DUO, MDLM])
def test_the_other_commands_take_an_import(bench, folder):
    bench.json("import", folder, "--name", "theirs")
    bench.text.write_text("\n".join(" ".join(str(n * k % 39) for k in range(9)) for n in range(60)))
    assert bench.json("sample", "theirs", "--steps", 2, "--prompt", "7 8", "--on", "local")["tokens"][1] == 7
    assert bench.json("evaluate", "theirs", "--data", bench.text, "--on", "local")["nll"] > 0
    run = bench.registry.get("theirs")
    recipe = run.record.recipe
    changes = {
        "data.tokenizer": run.store.url_of(run.record.tokenizer.file.name),
        "objective": {"kind": recipe.objective.kind},
        "model": recipe.model.model_dump(),
        "distill.rounds": 1,
    }
    overrides = [part for key, value in changes.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    bench.distill("--teacher", "theirs", *overrides)
    assert [str(each.record.parent) for each in bench.registry.runs() if each.record.round] == ["theirs@0"]


@pytest.mark.parametrize("command", ["list", "show", "verify", "prune"])
def test_the_registrys_commands_take_an_import(bench, command):
    bench.json("import", DUO, "--name", "theirs")
    assert bench.run("registry", command, "theirs").code == 0


def test_the_same_weights_in_other_files_are_the_same_import(bench, tmp_path):
    first = bench.json("import", DUO, "--name", "theirs")
    sharded = hub_folder(tmp_path / "sharded", cond_dim=129, hidden_dim=768, auto_map={"AutoModel": "a.B"})
    (sharded / "model.safetensors").unlink()
    places = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(TENSORS)}
    for file in set(places.values()):
        save_file({name: TENSORS[name] for name in places if places[name] == file}, sharded / file)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    pickled = hub_folder(tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save(TENSORS, pickled / "pytorch_model.bin")
    size = bench.registry.root.size("")
    for source in (DUO, DUO / "model.safetensors", DUO / "config.json", sharded, pickled):
        assert bench.json("import", source, "--name", "theirs") == first
    assert bench.registry.root.size("") == size


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(bench, tmp_path, dtype):
    halves = {name: each.to(dtype) for name, each in TENSORS.items()}
    bench.json("import", hub_folder(tmp_path / "half", halves), "--name", "half")
    assert torch.equal(bench.weights("half")[QKV.removeprefix("backbone.")], halves[QKV].float())


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({QKV: None}, {}, f"missing: {QKV}"),
        ({"backbone.vocab_embed.embedding": None}, {}, "backbone.vocab_embed.embedding is missing"),
        ({"backbone.sigma_map.mlp.0.weight": None}, {}, "missing: backbone.sigma_map.mlp.0.weight"),
        ({name: None for name in TENSORS if "blocks.1" in name}, {}, "missing: backbone.blocks.1."),
        ({"backbone.blocks.2.norm1.weight": torch.ones(32)}, {}, "unexpected: backbone.blocks.2.norm1"),
        ({"head": torch.ones(1)}, {}, "unexpected: head"),
        ({QKV: torch.ones(32, 96)}, {}, f"{QKV} has the shape [32, 96], not [96, 32]"),
        ({QKV: torch.full((96, 32), torch.nan)}, {}, f"{QKV} holds NaN"),
        ({QKV: torch.ones(96, 32, dtype=torch.int8)}, {}, f"{QKV} holds torch.int8"),
        ({ROTARY: TENSORS[ROTARY] ** 2}, {}, f"{ROTARY} is not the rotary embedding"),
        ({ROTARY: None}, {"n_heads": None}, "add --heads"),
        ({}, {"model_type": "gpt2", "model_length": None}, "add --method and --length"),
        ({}, {"model_length": "long"}, "config.json: model_length"),
        ({}, {"causal": "false"}, "causal must be true or false"),
        ({}, {"causal": True}, "unexpected: backbone.blocks.0.adaLN_modulation"),
        ({}, {"duo_scale": {"version": 5}}, "upgrade duo-scale"),
    ],
)
def test_a_faulty_folder_is_refused(bench, tmp_path, tensors, config, message):
    assert message in refusal(bench, hub_folder(tmp_path / "faulty", tensors, **config))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", (DUO / "model.safetensors").read_bytes()[:9000], "cut short"),
        ("model.safetensors", b"", "neither a safetensors file nor"),
        ("config.json", b"{", "not valid JSON"),
    ],
    ids=["pointer", "cut", "empty", "config"],
)
def test_a_broken_file_is_refused(bench, tmp_path, name, content, message):
    folder = hub_folder(tmp_path / "broken")
    (folder / name).write_bytes(content)
    assert message in refusal(bench, folder)


def test_slips_in_the_command_are_explained(bench, tmp_path):
    assert "there is no model at" in refusal(bench, "downloads/last.ckpt")
    assert "has no model.safetensors" in refusal(bench, tmp_path)
    assert "the kinds are" in refusal(bench, DUO, "--method", "bert")
    assert "shows 2" in refusal(bench, DUO, "--heads", 4)
    assert "setting of mdlm" in refusal(bench, DUO, "--time-conditioning")
    assert "cannot name a run" in bench.run("import", DUO, "--name", "../up").err


def test_a_tokenizer_must_fit(bench, tmp_path):
    tokenizer, file = train_bpe("bpe:270", sentences(50)), tmp_path / "tokenizer.json"
    file.write_text(tokenizer.definition, "utf-8")
    assert "has 270 tokens, but the network of duo-tiny has 40" in refusal(bench, DUO, "--tokenizer", file)
    # The 271st id is the authors' padding or mask.
    for name, original, size in (("exact", DUO, 270), ("padded", DUO, 271), ("masked", MDLM, 271)):
        folder = hub_folder(tmp_path / name, with_vocabulary(size), original)
        shutil.copy(file, folder)
        (folder / "tokenizer_config.json").write_text('{"model_max_length": 1024}')
        bench.json("import", folder, "--name", name)
        stored = bench.registry.get(name).tokenizer()
        assert (stored.name, stored.mask) == (name, 270)
        assert stored.encode(["the noise"]) == tokenizer.encode(["the noise"])


def test_a_hub_name_fetches_no_code(bench, tmp_path):
    from huggingface_hub.errors import EntryNotFoundError

    folder, fetched = hub_folder(tmp_path / "repository"), []
    (folder / "modeling_duo.py").write_text("raise SystemExit")

    def download(model, name, revision):
        assert (model, revision) == ("someone/duo", "v1")
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return str(folder / name)

    with mock.patch("huggingface_hub.hf_hub_download", download):
        bench.json("import", "someone/duo@v1", "--name", "theirs")
    assert fetched == ["config.json", "model.safetensors"]
    assert bench.registry.get("theirs").record.imported.source == "someone/duo@v1"


def test_a_name_holds_one_model(bench):
    bench.json("import", DUO, "--name", "theirs")
    for arguments, change in (([MDLM], "other weights"), ([DUO, "--length", 20], "another length")):
        outcome = bench.run("import", *arguments, "--name", "theirs")
        assert outcome.code == 2 and change in outcome.err
    bench.train("--set", "train.steps=1")
    outcome = bench.run("import", DUO, "--name", "tiny")
    assert outcome.code == 2 and "was trained here" in outcome.err


@pytest.mark.parametrize("step", ["_write", "finish"])
def test_importing_again_mends_an_interruption_or_damage(bench, step):
    with mock.patch(f"duo_scale.registry.weights.{step}", side_effect=StoreError("the disk is full")):
        assert bench.run("import", DUO, "--name", "theirs").code == 1
    assert bench.run("import", MDLM, "--name", "theirs").code == 2
    result = bench.json("import", DUO, "--name", "theirs")
    run = bench.registry.get("theirs")
    flip_a_byte(run.store, run.finished.weights.name)
    assert bench.json("import", DUO, "--name", "theirs") == result
    bench.json("registry", "prune")
    assert len(run.store.list("checkpoints")) == 1 and not bench.json("registry", "verify")["damage"]
