import os
import pickle
import zipfile

import pytest
import torch

from tests.tools.convert.files import MODEL, ORDER, TENSORS, checkpoint, refusal

AVERAGES = [TENSORS[f"backbone.{name}"] for name in ORDER]


class Calls:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_the_moving_average_is_evaluated_and_the_raw_weights_are_kept(bench, tmp_path):
    path = checkpoint(tmp_path / "last.ckpt", tensors={"teacher.vocab_embed.embedding": torch.ones(2)})
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    result = bench.json("import", path, "--name", "averaged")
    assert (result["method"], result["length"]) == ("duo", 12)
    bench.json("import", path, "--name", "raw", "--no-ema")
    averaged, kept, raw = bench.weights("averaged"), bench.weights("averaged", "model"), bench.weights("raw")
    for name, average in zip(ORDER, AVERAGES, strict=True):
        assert torch.equal(averaged[name], average)
        assert torch.equal(kept[name], average + 1) and torch.equal(raw[name], average + 1)


def test_a_checkpoints_objects_are_never_run(bench, tmp_path):
    trace = tmp_path / "trace"
    payloads = [
        Calls(os.mkdir, str(trace)),
        Calls(open, str(trace), "w"),
        Calls(exec, f"open({str(trace)!r}, 'w')"),
        Calls(torch.save, 1, str(trace)),
    ]
    for number, payload in enumerate(payloads):
        path = checkpoint(tmp_path / "hostile.ckpt", callbacks={"hook": payload})
        bench.json("import", path, "--name", f"run{number}")
        bare = tmp_path / "bare.ckpt"
        bare.write_bytes(pickle.dumps(payload))
        as_weight = checkpoint(tmp_path / "weight.ckpt", state_dict={"backbone.x": payload})
        assert [bench.run("import", each, "--name", "other").code for each in (bare, as_weight)] == [2, 2]
        assert not trace.exists()
    # The payloads are live.
    pickle.loads(bare.read_bytes())
    assert trace.exists()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"algo": {"name": "distillation"}}, {"kind": "duo", "curriculum": None}),
        ({"algo": {"name": "mdlm", "time_conditioning": True}}, {"kind": "mdlm", "time_conditioning": True}),
        ({"parameterization": "subs"}, {"kind": "mdlm", "time_conditioning": False}),
        ({"algo": {"name": "d3pm", "T": 50}}, {"kind": "d3pm-absorb", "levels": 50}),
    ],
)
def test_the_method_is_read_from_either_code_base(bench, tmp_path, config, settings):
    bench.json("import", checkpoint(tmp_path / "a.ckpt", {**config, "model": MODEL}), "--name", "theirs")
    assert settings.items() <= bench.registry.get("theirs").record.recipe.objective.model_dump().items()


def test_the_authors_transformer_never_predicts_its_mask(bench, tmp_path):
    timeless = {name: None for name in TENSORS if "sigma_map" in name or "adaLN" in name}
    path = checkpoint(tmp_path / "ar.ckpt", {"algo": {"name": "ar"}, "model": MODEL}, timeless)
    assert bench.json("import", path, "--name", "theirs")["method"] == "ar"
    bias = bench.weights("theirs")["output_layer.linear.bias"]
    assert bias.softmax(0)[-1] == 0 and torch.equal(bias[:-1], AVERAGES[-3][:-1])


def test_options_stand_in_for_settings_that_cannot_be_read(bench, tmp_path):
    config = {"algo": {"name": "new"}, "model": {"length": "${eval:'6 * 2'}"}}
    path = checkpoint(tmp_path / "a.ckpt", config, ema=None)
    assert "add --method and --length" in refusal(bench, path)
    outcome = bench.run("import", path, "--name", "theirs", "--method", "mdlm", "--length", 9)
    assert outcome.code == 0 and "no moving average" in outcome.err
    recipe = bench.registry.get("theirs").record.recipe
    assert (recipe.objective.kind, recipe.data.length, recipe.model.settings["heads"]) == ("mdlm", 9, 2)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ema": {"shadow_params": AVERAGES[1:]}}, "has 29 tensors for the network's 30"),
        ({"ema": {"shadow_params": AVERAGES[::-1]}}, "[0] (backbone.vocab_embed.embedding) has the shape"),
        ({"ema": {"shadow_params": [each / 0 for each in AVERAGES]}}, "holds NaN"),
        ({"ema": {"shadow_params": [torch.ones(1).expand(10**6, 10**6)]}}, "larger than its storage"),
        ({"tensors": {"noise.scale": torch.ones(1)}}, "unexpected: noise.scale"),
        ({"state_dict": None}, "has no state_dict"),
    ],
)
def test_a_faulty_checkpoint_is_refused(bench, tmp_path, entries, message):
    assert message in refusal(bench, checkpoint(tmp_path / "faulty.ckpt", **entries))


def test_a_damaged_archive_is_refused(bench, tmp_path):
    path = checkpoint(tmp_path / "a.ckpt")
    whole = path.read_bytes()
    place = whole.index(AVERAGES[0].numpy().tobytes())
    for content in (whole[:50_000], whole[:place] + b"flip" + whole[place + 4 :]):
        path.write_bytes(content)
        assert "cut short or damaged" in refusal(bench, path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("last.ckpt", whole)
    assert "unpack it" in refusal(bench, path)
