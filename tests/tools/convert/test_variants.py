"""Checkpoints of the authors' code, run otherwise than by its defaults."""

import pytest
import torch

from tests.tools.convert.files import DUO, MODEL, TENSORS, checkpoint, hub_folder, refusal


@pytest.mark.parametrize(
    ("plain", "compiled"),
    [
        ("backbone.", "backbone._orig_mod."),
        ("backbone.", "_orig_mod.backbone."),
        ("backbone.", "_orig_mod."),
        ("blocks.1.", "blocks.1._orig_mod."),
    ],
)
def test_a_compiled_model_is_imported(bench, plain, compiled):
    state = {name.replace(plain, compiled): tensor for name, tensor in TENSORS.items()}
    teacher = {"_orig_mod.teacher.weight": torch.ones(1)}
    file = checkpoint(bench.folder / "compiled.ckpt", state_dict=state | teacher)
    folder = hub_folder(bench.folder / "hub", dict.fromkeys(TENSORS) | state)
    sources = {"plain": DUO, "lightning": file, "hub": folder}
    found = {bench.json("import", path, "--name", name)["weights_sha256"] for name, path in sources.items()}
    assert len(found) == 1


def test_a_tensor_that_differs_from_its_compiled_twin_is_refused(bench):
    twin = {"backbone._orig_mod.vocab_embed.embedding": TENSORS["backbone.vocab_embed.embedding"] + 1}
    assert "both compiled and not" in refusal(bench, hub_folder(bench.folder / "hub", twin))


@pytest.mark.parametrize(
    ("schedule", "noted"), [("cosine", True), ("log-linear", False), ("loglinear", False)]
)
def test_another_noise_schedule_gets_a_notice(bench, schedule, noted):
    config = {"algo": {"name": "duo"}, "model": MODEL, "noise": {"type": schedule}}
    outcome = bench.run("import", checkpoint(bench.folder / "a.ckpt", config), "--name", "a")
    assert outcome.code == 0 and (f"noise schedule '{schedule}'" in outcome.err) == noted
