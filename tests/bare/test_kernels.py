"""The fused losses against the plain ones in float64: on a GPU, or else in Triton's interpreter."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from duo_scale.diffusion.categorical import cross_entropy, kl_student_teacher, kl_teacher_student
from duo_scale.diffusion.uniform import nelbo, posterior_cross_entropy
from duo_scale.models.head import by_autograd, unpadded_loss
from duo_scale.runtime import fusion

# The padding gives ∞ − ∞, which the kernels drop and the interpreter warns of.
pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:invalid value")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSSES = [nelbo, posterior_cross_entropy, cross_entropy, kl_student_teacher, kl_teacher_student]
ALPHAS = [1e-5, 0.002, 0.4, 0.999, 1 - 1e-6] * 2


@pytest.fixture(autouse=True)
def triton(monkeypatch):
    monkeypatch.setattr(fusion, "_HAS_PASSED", {})
    pytest.importorskip("triton")


def chunk(loss, vocabulary, dtype):
    """Token weights, padded logits and the loss's other arguments. Half of the tokens are left clean."""
    generator, count = torch.Generator().manual_seed(0), len(ALPHAS)
    logits, other = (3 * torch.randn(2, count, vocabulary + -vocabulary % 128, generator=generator)).to(dtype)
    # The padding must count for nothing, and a banned token for next to nothing.
    logits[:, vocabulary:], logits[:, 1], other[:, 1] = 50, -1e6, -1e6
    clean, noisy = torch.randint(2, vocabulary, (2, count), generator=generator)
    clean[0], noisy[:5] = vocabulary - 1, clean[:5]
    noisy[0] = clean[0]
    alpha, weights = torch.tensor(ALPHAS, dtype=torch.float64), torch.linspace(0.5, 2, count).double()
    arguments = {
        nelbo: (clean, noisy, alpha, -1 - alpha),
        posterior_cross_entropy: (clean, noisy, alpha),
        cross_entropy: (clean, alpha),
    }.get(loss, (other, alpha))
    return [each.to(DEVICE) for each in (weights, logits, *arguments)]


def plain(loss):
    return functools.partial(by_autograd, unpadded_loss, loss)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(6, torch.float32), (128, torch.float32), (50258, torch.float32), (5000, torch.bfloat16)],
)
def test_a_kernel_has_the_plain_loss_and_gradient_for_each_token(loss, vocabulary, dtype):
    tensors = chunk(loss, vocabulary, dtype)
    losses, gradient = plain(loss)(
        vocabulary, *(each.double() if each.dim() == 2 else each for each in tensors)
    )
    found_losses, found = fusion.launch(loss, vocabulary, *tensors)
    torch.testing.assert_close(found_losses, losses, rtol=1e-4, atol=1e-6)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    assert ((found - gradient).norm(dim=-1) <= tolerance * gradient.norm(dim=-1) + 1e-6).all()
    assert found is tensors[1] and not found[:, vocabulary:].any()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_passes_its_own_check_and_leaves_the_chunk_alone(loss, dtype):
    tensors = chunk(loss, 1000, dtype)
    assert fusion.fused(loss, plain(loss), 1000, *tensors)
    assert all(map(torch.equal, tensors, chunk(loss, 1000, dtype)))


@pytest.mark.parametrize(("kernel", "cause"), [("divergence", "loss differs"), ("missing", "AttributeError")])
def test_a_wrong_or_broken_kernel_is_left_out_with_one_notice(kernel, cause, monkeypatch, caplog):
    loss = kl_student_teacher
    monkeypatch.setitem(
        fusion._KERNELS, loss, (f"duo_scale.diffusion.kernels:{kernel}", {"STUDENT_FIRST": False})
    )
    for _ in range(2):
        assert fusion.fused(loss, plain(loss), 1000, *chunk(loss, 1000, torch.float32)) is None
    assert caplog.text.count(cause) == 1


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from duo_scale.diffusion import kernels
from duo_scale.runtime.fusion import BLOCK, WARPS

types = dict.fromkeys(["logits", "student", "teacher"], "*bf16") | dict.fromkeys(["clean", "noisy"], "*i64")
cases = [(kernels.nelbo, {}), (kernels.posterior_cross_entropy, {}), (kernels.cross_entropy, {})]
for kernel, own in cases + [(kernels.divergence, {"STUDENT_FIRST": each}) for each in (True, False)]:
    constants = {"K": 50258, "WIDTH": 50304, "BLOCK": BLOCK, **own}
    signature = {name: types.get(name, "*fp64") for name in kernel.arg_names}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(signature) - len(constants))}
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        code = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS}).asm
        print(bool(code["cubin"]), "ld.global.v4" in code["ptx"], "st.global.v4" in code["ptx"])
"""


def test_every_kernel_compiles_for_an_a100_and_an_h100_with_loads_of_16_bytes():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", COMPILING], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 30, done.stdout + done.stderr
