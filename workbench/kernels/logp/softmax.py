"""The softmax arithmetic that every Triton kernel of the family shares.

A set of logits z is summed up as (top, total, moment): its maximum, and with x = (z - top) * scale, the sums of
2^x and of x 2^x. scale is log2(e) / temperature. The target stays out of the sums until a row is finished, so
that log p and 1 - p keep their digits near p = 1.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import LOG2E, Int, Ptr, Val
from workbench.kernels.logp import problem

LN2 = tl.constexpr(0.6931471805599453)
LARGEST = tl.constexpr(3.4028234663852886e38)
STATS = tl.constexpr(problem.STATS)
TOP, LOG_SUM, PICKED = map(tl.constexpr, (problem.TOP, problem.LOG_SUM, problem.PICKED))
MISS, ENTROPY, SHIFT = map(tl.constexpr, (problem.MISS, problem.ENTROPY, problem.SHIFT))


@triton.jit
def row_offset(row: Val, inner: Int, outer_stride: Int, inner_stride: Int, ALIGN: tl.constexpr) -> Val:
    return tl.multiple_of((row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * inner_stride, ALIGN)


@triton.jit
def scale_of(temperature: Val) -> tuple[Val, Val]:
    """Also returns whether the temperature is valid. 0 counts as 1."""
    valid = (temperature >= 0) & (temperature <= LARGEST)
    return tl.minimum(tl.div_rn(LOG2E, tl.where(valid & (temperature > 0), temperature, 1.0)), LARGEST), valid


@triton.jit
def row_settings(
    targets: Ptr, temperatures: Ptr | None, temperature: Val, row: Val, mask: Val, vocab: Int, ignore_index: Int,
) -> tuple[Val, Val, Val, Val]:  # fmt: skip
    """Returns the target, the scale, whether the row is scored, and its result if not."""
    target = tl.load(targets + row, mask, 0).to(tl.int64)
    if temperatures is not None:
        divisor = tl.load(temperatures + row, mask, 1.0)
    else:
        divisor = (target * 0).to(tl.float32) + temperature
    scale, valid = scale_of(divisor)
    live = mask & valid & (target >= 0) & (target < vocab) & (target != ignore_index)
    scale = tl.where(live, scale, LOG2E)
    return tl.where(live, target, -1).to(tl.int32), scale, live, tl.where(target == ignore_index, 0.0, float("nan"))


@triton.jit
def soft_cap(z: Val, softcap: Val | None) -> Val:
    """The hardware's tanh has 11 bits, and the form by exp loses digits near 0, where the series takes over."""
    if softcap is not None:
        x = z * (1 / softcap)
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 - s * (1382 / 155925)))))
        z = softcap * tl.where(s < 0.125, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    return z


@triton.jit
def through_cap(gradient: Val, capped: Val, softcap: Val | None) -> Val:
    if softcap is not None:
        t = tl.maximum(capped * (1 / softcap), -1.0)
        gradient = gradient * (1 - t * t)
    return gradient


@triton.jit
def exponential(z: Val, top: Val, scale: Val) -> tuple[Val, Val]:
    """Returns 2^x, and x made finite where 2^x is 0, so that their product is 0 there."""
    x = (z - top) * scale
    return tl.exp2(x), tl.maximum(x, -256.0)


@triton.jit
def rebase(top: Val, total: Val, moment: Val, new_top: Val, scale: Val) -> tuple[Val, Val]:
    """The online-softmax update: the same sums against a higher maximum."""
    factor, shift = exponential(top, new_top, scale)
    return total * factor, tl.fma(total, shift, moment) * factor


@triton.jit
def log_probability(picked: Val, top: Val, others: Val, scale: Val) -> tuple[Val, Val]:
    """From the sum of the others' 2^x. Also returns the log of the whole sum."""
    total = others + exponential(picked, top, scale)[0]
    # log1p(others) where the target leads: the quotient undoes the rounding of 1 + others.
    log1p = tl.where(total == 1, others, tl.log(total) * tl.div_rn(others, tl.where(total == 1, 1.0, total - 1)))
    log_sum = tl.where(picked == top, log1p, tl.log(total))
    return (picked - top) * scale * LN2 - log_sum, log_sum


@triton.jit
def finish_row(
    top: Val, total: Val, moment: Val, picked: Val, scale: Val, live: Val, blank: Val, row: Val, mask: Val, logp: Ptr,
    entropy: Ptr | None, stats: Ptr,
) -> Val:  # fmt: skip
    """Adds the target's logit, `picked`, to the sums of the others, and writes the row's results. Returns its top."""
    new_top = tl.maximum(top, picked)
    others, moment = rebase(top, total, moment, new_top, scale)
    mass, x = exponential(picked, new_top, scale)
    total = others + mass
    chosen, log_sum = log_probability(picked, new_top, others, scale)
    tl.store(logp + row, tl.where(live, chosen, blank), mask)
    mine = stats + row.to(tl.int64) * STATS
    tl.store(mine + TOP, new_top, mask)
    tl.store(mine + LOG_SUM, log_sum, mask)
    tl.store(mine + PICKED, picked, mask)
    tl.store(mine + MISS, others / total, mask)
    if entropy is not None:
        nats = log_sum - tl.fma(mass, x, moment) * LN2 / total
        tl.store(entropy + row, tl.where(live, nats, blank), mask)
        tl.store(mine + ENTROPY, nats, mask)
    return new_top


@triton.jit
def row_gradient(
    stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, row: Val, live: Val, scale: Val, softcap: Val | None,
    FINITE: tl.constexpr = False,
) -> tuple[Val, Val, Val, Val]:  # fmt: skip
    """Returns (top, constant, slope, hit). A logit's gradient is 2^x (constant + slope x); the target's is `hit`.

    With FINITE, a `logp` of -inf has none.
    """
    mine = stats + row.to(tl.int64) * STATS
    top, log_sum = tl.load(mine + TOP, live, 0.0), tl.load(mine + LOG_SUM, live, 0.0)
    picked = tl.load(mine + PICKED, live, 0.0)
    inverse_total = tl.exp2(-log_sum * LOG2E)
    g = tl.load(of_logp + row, live & (picked != float("-inf")) if FINITE else live, 0.0) * (scale * LN2)
    constant, slope, hit = -g * inverse_total, tl.zeros_like(g), g * tl.load(mine + MISS, live, 0.0)
    if of_entropy is not None:  # d entropy / dz = -p (log p + entropy)
        slope = -tl.load(of_entropy + row, live, 0.0) * (scale * LN2) * inverse_total
        offset = slope * (tl.load(mine + ENTROPY, live, 0.0) - log_sum)
        slope = slope * LN2
        mass, x = exponential(picked, top, scale)
        constant, hit = constant + offset, hit + mass * (offset + slope * x)
    return top, constant, slope, through_cap(hit, picked, softcap)


@triton.jit
def tree_sum(x: Val) -> Val:
    """Of each row. tl.sum's order follows the layout, which follows the alignment. A sum of two has no order."""
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x, 1)
