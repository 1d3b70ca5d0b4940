"""Triton kernels that give a loss and its gradient together. Importing this needs Triton.

One program takes one token. It reads the token's padded logits in whole blocks, and overwrites them with the
gradient of the weighted loss, so no other tensor of that size exists. Sums over K are in float32, and the
terms that nearly cancel in float64, as in the plain forms.
"""

import triton
import triton.language as tl


@triton.jit
def _load(row: tl.tensor, ids: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads logits, with −inf as padding. Masking by K itself would split the load into single numbers."""
    return tl.where(ids < K, tl.load(row + ids, ids < WIDTH).to(tl.float32), -float("inf"))


@triton.jit
def _normaliser(
    row: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit, and the sum of exp(logit − largest)."""
    top = tl.full((), -float("inf"), tl.float32)
    total = tl.full((), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        logits = _load(row, start + tl.arange(0, BLOCK), K, WIDTH)
        higher = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher))
        top = higher
    return top, total


@triton.jit
def _log1p(values: tl.tensor) -> tl.tensor:
    """Returns log(1 + x), which Triton lacks. The second term puts back what adding 1 has rounded away."""
    shifted = 1 + values
    return tl.log(shifted) + (values - (shifted - 1)) / shifted


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    clean: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes `categorical.cross_entropy`, whose gradient is p less onehot(x)."""
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * WIDTH
    x = tl.load(clean + token)
    scale = tl.load(scales + token).to(tl.float64)
    own = tl.load(row + x).to(tl.float32)
    top, total = _normaliser(row, K, WIDTH, BLOCK)
    tl.store(losses + token, scale * (top - own + tl.log(total)))
    factor = (scale * tl.load(weights + token)).to(tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp(_load(row, ids, K, WIDTH) - top) / total
        tl.store(row + ids, factor * tl.where(ids == x, p - 1, p), ids < WIDTH)


@triton.jit
def nelbo(
    logits: tl.tensor,
    clean: tl.tensor,
    noisy: tl.tensor,
    alphas: tl.tensor,
    slopes: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes `uniform.nelbo`. With q_j = c·p_j/(1 + c·p_j), ∂l_j/∂logit_k is q_j·(δ_jk − p_k)."""
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * WIDTH
    x = tl.load(clean + token)
    z = tl.load(noisy + token)
    logit_x = tl.load(row + x).to(tl.float64)
    logit_z = tl.load(row + z).to(tl.float64)
    alpha = tl.load(alphas + token).to(tl.float64)
    c = K * alpha / (1 - alpha)
    scale = tl.load(slopes + token) / (K * alpha)
    top, total = _normaliser(row, K, WIDTH, BLOCK)
    c_narrow = c.to(tl.float32)
    lifts = tl.zeros((BLOCK,), tl.float32)
    shares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        odds = tl.exp(_load(row, start + tl.arange(0, BLOCK), K, WIDTH) - top) * (c_narrow / total)
        lifts += _log1p(odds)
        shares += odds / (1 + odds)

    odds_x = c * tl.exp(logit_x - top) / total
    odds_z = c * tl.exp(logit_z - top) / total
    l_x = _log1p(odds_x)
    l_z = _log1p(odds_z)
    q_x = odds_x / (1 + odds_x)
    q_z = odds_z / (1 + odds_z)
    rest = tl.sum(lifts).to(tl.float64) - K * l_z
    peak = _log1p(c)
    rate = K / (1 - alpha)
    kept = rate * (1 / (1 + c) - 1 / (1 + odds_z)) + (rest + (K - 1) * peak) / (1 + c)
    moved = rate * q_z + rest + c * (l_x - l_z) - (1 + c) * peak
    tl.store(losses + token, scale * tl.where(x == z, kept, moved))

    # The weighted loss's derivatives by every l_j, and what l_x and l_z add to it, each times its q.
    factor = scale * tl.load(weights + token)
    by_all = factor * tl.where(x == z, 1 / (1 + c), 1)
    by_x = factor * tl.where(x == z, 0, c) * q_x
    by_z = (factor * (rate / (1 + odds_z) - tl.where(x == z, 0, c)) - K * by_all) * q_z
    by_p = (by_all * tl.sum(shares) + by_x + by_z).to(tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp(_load(row, ids, K, WIDTH) - top) / total
        gradient = p * (by_all.to(tl.float32) * c_narrow / (1 + c_narrow * p) - by_p)
        gradient += tl.where(ids == x, by_x.to(tl.float32), 0) + tl.where(ids == z, by_z.to(tl.float32), 0)
        tl.store(row + ids, gradient, ids < WIDTH)


@triton.jit
def posterior_cross_entropy(
    logits: tl.tensor,
    clean: tl.tensor,
    noisy: tl.tensor,
    alphas: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes `uniform.posterior_cross_entropy`.

    The posterior is p_j·(1 + c·[j = z])/(1 + c·p_z), and the gradient is that less onehot(x).
    """
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * WIDTH
    x = tl.load(clean + token)
    z = tl.load(noisy + token)
    logit_x = tl.load(row + x).to(tl.float64)
    logit_z = tl.load(row + z).to(tl.float64)
    alpha = tl.load(alphas + token).to(tl.float64)
    c = K * alpha / (1 - alpha)
    scale = 1 / tl.maximum(1 - alpha, 0.1)
    top, total = _normaliser(row, K, WIDTH, BLOCK)
    odds_z = c * tl.exp(logit_z - top) / total
    nll = top - logit_x + tl.log(total.to(tl.float64))
    tl.store(losses + token, scale * (nll + _log1p(odds_z) - tl.where(x == z, _log1p(c), 0)))

    factor = scale * tl.load(weights + token)
    by_p = (factor / (1 + odds_z)).to(tl.float32)
    by_x = tl.where(x == z, 0, -factor).to(tl.float32)
    by_z = (factor * tl.where(x == z, -1, odds_z) / (1 + odds_z)).to(tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        gradient = by_p * tl.exp(_load(row, ids, K, WIDTH) - top) / total
        tl.store(row + ids, gradient + tl.where(ids == x, by_x, 0) + tl.where(ids == z, by_z, 0), ids < WIDTH)


@triton.jit
def divergence(
    student: tl.tensor,
    teacher: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STUDENT_FIRST: tl.constexpr,
) -> None:
    """Computes KL(student ‖ teacher), or the other way round."""
    token = tl.program_id(0).to(tl.int64)
    row = student + token * WIDTH
    other = teacher + token * WIDTH
    scale = tl.load(scales + token)
    first, second = (row, other) if STUDENT_FIRST else (other, row)
    top, total = _normaliser(first, K, WIDTH, BLOCK)
    second_top, second_total = _normaliser(second, K, WIDTH, BLOCK)
    gaps = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        ours = _load(first, ids, K, WIDTH) - top
        theirs = _load(second, ids, K, WIDTH) - second_top
        gaps += tl.where(ids < K, tl.exp(ours) * (ours - theirs), 0)
    mean_gap = tl.sum(gaps) / total
    tl.store(losses + token, scale * (mean_gap + tl.log(second_total.to(tl.float64) / total)))
    factor = (scale * tl.load(weights + token)).to(tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        ours = _load(first, ids, K, WIDTH) - top
        theirs = _load(second, ids, K, WIDTH) - second_top
        if STUDENT_FIRST:
            gradient = tl.where(ids < K, tl.exp(ours) / total * (ours - theirs - mean_gap), 0)
        else:
            gradient = tl.exp(theirs) / second_total - tl.exp(ours) / total
        tl.store(row + ids, factor * gradient, ids < WIDTH)
