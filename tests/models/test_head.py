import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from duo_scale.diffusion import uniform
from duo_scale.diffusion.categorical import kl_student_teacher, kl_teacher_student
from duo_scale.models import head
from duo_scale.models.head import Logits, pad_vocabulary
from tests import dense
from tests.oracles import GPT2, doubles, reference

ALPHAS = doubles(1e-5, 0.002, 0.4, 0.999, 1 - 1e-6)
ROWS, LENGTH, WIDTH = len(ALPHAS), 7, 8
ROW_WEIGHTS = doubles(0.5, 1, 2, 0, 0.25)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Chunks of 16 tokens at GPT-2's vocabulary: they cut rows apart, and the last is short."""
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 2**20)


def layer(vocabulary, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (ROWS, LENGTH, WIDTH), (vocabulary, WIDTH), (vocabulary,)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def lazy(tensors, compile=False):
    return Logits(tensors[0], *pad_vocabulary(*tensors[1:]), len(tensors[2]), compile)


def multiplied_out(tensors):
    return F.linear(*(each.double() for each in tensors)).flatten(0, 1)


def tokens(vocabulary):
    generator = torch.Generator().manual_seed(2)
    clean, other = torch.randint(vocabulary, (2, ROWS, LENGTH), generator=generator)
    clean[:, 0] = vocabulary - 1
    return clean, torch.where(torch.arange(LENGTH) % 2 == 0, clean, other)


def assert_matches(fast, token_losses, tensors, tolerance, gradient_slack=1):
    """Row by row, so that a large loss near α = 1 cannot hide an error near α = 0."""
    total, rows = fast
    expected = token_losses.view(ROWS, LENGTH).mean(-1)
    torch.testing.assert_close(rows, expected.detach(), rtol=tolerance, atol=tolerance / 100)
    torch.testing.assert_close(total, expected @ ROW_WEIGHTS, rtol=tolerance, atol=0)
    found, wanted = (torch.autograd.grad(3 * each, tensors) for each in (total, expected @ ROW_WEIGHTS))
    for ours, theirs in [*zip(found[0], wanted[0], strict=True), *zip(found[1:], wanted[1:], strict=True)]:
        assert (ours - theirs).double().norm() <= gradient_slack * tolerance * (theirs.double().norm() + 0.01)


@pytest.mark.parametrize("case", reference("uniform.jsonl"))
def test_loss_and_posterior_match_the_reference(case):
    logits, clean, noisy = doubles(case["logits"]), torch.tensor([case["x"]]), torch.tensor([case["z"]])
    for nelbo in (uniform.nelbo, dense.nelbo):
        loss = nelbo(logits, clean, noisy, doubles(case["alpha_t"]), doubles(case["dalpha_dt"]))
        assert loss.item() == pytest.approx(case["nelbo"], abs=1e-9, rel=0)
    p, levels = logits.softmax(-1)[0], (case["alpha_t"], case["alpha_s"])
    from_p, from_uniform = uniform.posterior_moves(p[case["z"]], *levels, 6)
    mixture = from_p * p + from_uniform / 6 + (1 - from_p - from_uniform) * F.one_hot(noisy[0], 6)
    assert mixture.tolist() == pytest.approx(case["posterior"], abs=1e-9, rel=0)
    assert dense.posterior(p, noisy[0], *levels).tolist() == pytest.approx(case["posterior"], abs=1e-9, rel=0)
    assert from_p + from_uniform <= uniform.most_movement(*levels)


CASES = [
    (6, torch.float64, False, 1e-7),
    (128, torch.float64, False, 1e-7),
    (GPT2, torch.float64, False, 1e-7),
    (GPT2, torch.float32, False, 1e-4),
    (GPT2, torch.bfloat16, False, 6e-2),
    pytest.param(GPT2, torch.float32, True, 1e-4, marks=pytest.mark.slow),
]


def one_chunk_shape(monkeypatch):
    """Each shape is compiled anew, which takes seconds. Chunks of 5 tokens still cut rows apart."""
    monkeypatch.setattr(Logits, "tokens_per_chunk", 5)


@pytest.mark.parametrize(("vocabulary", "dtype", "compile", "tolerance"), CASES)
def test_chunked_nelbo_has_the_dense_values_and_gradients(vocabulary, dtype, compile, tolerance, monkeypatch):
    if compile:
        one_chunk_shape(monkeypatch)
    tensors, (clean, noisy), slopes = layer(vocabulary, dtype, 0), tokens(vocabulary), -1 - ALPHAS
    fast = lazy(tensors, compile).row_losses(
        uniform.nelbo, clean, noisy, ALPHAS, slopes, row_weights=ROW_WEIGHTS
    )
    levels = ALPHAS.repeat_interleave(LENGTH), slopes.repeat_interleave(LENGTH)
    expected = dense.nelbo(multiplied_out(tensors), clean.flatten(), noisy.flatten(), *levels)
    assert_matches(fast, expected, tensors, tolerance)


@pytest.mark.parametrize(("vocabulary", "dtype", "compile", "tolerance"), CASES)
@pytest.mark.parametrize("divergence", [kl_student_teacher, kl_teacher_student])
def test_chunked_kl_has_the_dense_values_and_gradients(
    divergence, vocabulary, dtype, compile, tolerance, monkeypatch
):
    # The other direction is the cheapest to compile, so it is the one that meets a short last chunk.
    if compile and divergence is kl_student_teacher:
        one_chunk_shape(monkeypatch)
    student, teacher = layer(vocabulary, dtype, 0), [each.detach() for each in layer(vocabulary, dtype, 1)]
    fast = lazy(student, compile).row_losses(
        divergence, lazy(teacher), torch.ones(ROWS), row_weights=ROW_WEIGHTS
    )
    pair = multiplied_out(student), multiplied_out(teacher)
    expected = dense.kl(*(pair if divergence is kl_student_teacher else reversed(pair)))
    assert_matches(fast, expected, student, tolerance)


@pytest.mark.parametrize("divergence", [kl_student_teacher, kl_teacher_student])
def test_the_small_divergence_of_a_close_student_survives_float32(divergence):
    """Distillation starts here. The divergence is some 4e-4, so a normaliser off by 1e-5 would show."""
    teacher, other = (multiplied_out(layer(GPT2, torch.float32, seed)).detach().float() for seed in (0, 1))
    student = teacher + 0.01 * other
    pair = student.double(), teacher.double()
    expected = dense.kl(*(pair if divergence is kl_student_teacher else reversed(pair)))
    assert (divergence(student, teacher, 1) - expected).norm() < 6e-4 * expected.norm()


def test_reconstruction_is_the_last_step_of_the_sampler():
    logits, (clean, noisy) = (
        multiplied_out(layer(6, torch.float64, 0)),
        (each.flatten() for each in tokens(6)),
    )
    expected = -dense.posterior(logits.softmax(-1), noisy, 0.9, 1.0).gather(1, clean[:, None])[:, 0].log()
    torch.testing.assert_close(uniform.reconstruction(logits, clean, noisy, doubles(0.9)), expected)


def test_no_tensor_grows_with_tokens_times_vocabulary():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    tensors, (clean, noisy) = layer(GPT2, torch.float32, 0), tokens(GPT2)
    with Largest() as largest:
        lazy(tensors).row_losses(uniform.nelbo, clean, noisy, ALPHAS, -ALPHAS, row_weights=ROW_WEIGHTS)[
            0
        ].backward()
    assert GPT2 < largest.elements <= 2**20 < ROWS * LENGTH * GPT2
