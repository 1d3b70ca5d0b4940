import json

import pytest
import torch
from safetensors.torch import load_file

from duo_scale.diffusion.latents import SparseLatents
from duo_scale.methods.udlm import UniformBound
from duo_scale.models import cpu_forms
from duo_scale.models.dit import DiT, DiTShape
from duo_scale.runtime.hardware import Numerics
from tests.oracles import GPT2, REFERENCE, batch_of, doubles, random_network

TOKENS = torch.arange(24).view(2, 12) % 20


def test_the_papers_network_has_the_published_size():
    with torch.device("meta"):
        assert sum(each.numel() for each in DiT(DiTShape(), GPT2).parameters()) == 169_627_218


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_logits_match_the_authors_network(dtype, tolerance):
    expected = json.loads((REFERENCE / "duo-tiny/expected.json").read_text())
    stored = load_file(REFERENCE / "duo-tiny/model.safetensors")
    weights = {name: stored[f"backbone.{name}"] for name in expected["parameter_order"]}
    shape = DiTShape(width=32, blocks=2, heads=2, time_width=16)
    network = DiT(shape, 40).for_inference(weights, torch.device("cpu"), Numerics(dtype))
    logits = network(torch.tensor(expected["tokens"]), doubles(*expected["alpha"])).at(slice(None))
    assert logits.dtype == dtype
    torch.testing.assert_close(
        logits.float(), torch.tensor(expected["logits"]).flatten(0, 1), atol=tolerance, rtol=0
    )
    assert [name for name, _ in network.named_parameters()] == expected["parameter_order"]


def test_a_new_network_predicts_every_token_equally():
    network = DiT(DiTShape(width=16, blocks=1, heads=2), 20)
    assert not network(TOKENS, doubles(0.2, 0.9)).at(slice(None)).any()


def test_a_one_hot_soft_input_is_the_hard_input():
    network, alpha = random_network(20), doubles(0.2, 0.9)
    soft = SparseLatents(TOKENS, torch.stack([TOKENS.flip(1), TOKENS], -1), doubles(0, 1).expand(2, 12, 2))
    torch.testing.assert_close(network(soft, alpha).hidden, network(TOKENS, alpha).hidden)


def gradients(numerics, activation_checkpointing=False, dropout=0.0):
    network = random_network(20, dropout=dropout)
    network.tune(numerics, activation_checkpointing)
    UniformBound().loss(network, batch_of(TOKENS))[0].backward()
    return [each.grad for each in network.parameters()]


def test_activation_checkpointing_replays_the_same_dropout():
    plain = gradients(Numerics(), dropout=0.3)
    torch.testing.assert_close(gradients(Numerics(), True, dropout=0.3), plain, rtol=0, atol=0)
    assert not torch.equal(gradients(Numerics())[0], plain[0])


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients(caplog):
    torch.testing.assert_close(
        gradients(Numerics(compile_blocks=True), True), gradients(Numerics()), rtol=1e-3, atol=1e-5
    )
    assert "uncompiled" not in caplog.text


def test_dropout_in_bfloat16_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = cpu_forms.dropout(torch.ones(1001, 999, dtype=torch.bfloat16), 0.25).flatten().double()
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3], rel=2**-8)
    assert (kept == 0).double().mean() == pytest.approx(0.25, abs=0.002)
    # Neighbours share a random number.
    assert (
        torch.stack([kept[lag : lag - 4] for lag in range(4)]).corrcoef() - torch.eye(4)
    ).abs().max() < 0.005


def test_the_compilers_gelu_is_torchs(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    values = torch.linspace(-8, 8, 999).bfloat16()
    expected = torch.nn.functional.gelu(values.double(), approximate="tanh")
    torch.testing.assert_close(cpu_forms.Gelu()(values).double(), expected, rtol=2**-8, atol=1e-9)
