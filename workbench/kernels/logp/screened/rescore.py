"""A program a row: lowers a threshold, and computes in full the logits above it, until the predicted error is small.

Reading the kept rows of the head bounds it. `logp` is that of the first threshold that passes, so its bits do not
depend on what else is wanted. Gradients and the entropy need a lower one.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import Packing, addressing, load_rows
from workbench.kernels.logp.screened import choice, rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.choice import CAPACITY, MASKED, square, within_limit
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.tiles import RECORD
from workbench.kernels.logp.softmax import LN2, exponential, finish_row, log_probability, rebase, row_offset, soft_cap

REACH, TRIES = tl.constexpr(rules.REACH), tl.constexpr(rules.TRIES)
SCREENED, ONLY_LOGP, EXACT = map(tl.constexpr, (rules.SCREENED, rules.ONLY_LOGP, rules.EXACT))
SUMMARY, VERDICT, COUNT = map(tl.constexpr, (rules.SUMMARY, rules.VERDICT, rules.COUNT))
CEILING, TOTAL, MOMENT, POSITION = map(tl.constexpr, (rules.CEILING, rules.TOTAL, rules.MOMENT, rules.POSITION))
TOKENS = tl.constexpr(8)


@triton.jit
def _exact_logits(
    state: Ptr, step: Int, weight: Ptr, pitch: Int, weight_step: Int, depth: Int, bias: Ptr | None, bias_step: Int,
    softcap: Val | None, tokens: Ptr, logits: Ptr, begin: Int, end: Int, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    for start in range(begin, end, TOKENS):
        place = start + tl.arange(0, TOKENS)
        listed = place < end
        token, sums = tl.load(tokens + place, listed, 0).to(tl.int64), tl.zeros((TOKENS, CHANNELS // 8), tl.float32)
        for done in range(0, depth, CHANNELS):
            channel = done + tl.arange(0, CHANNELS)
            mine = tl.load(state + channel.to(tl.int64) * step, channel < depth, 0.0).to(tl.float32)
            products = load_rows(weight, token * pitch, channel, weight_step, listed, depth) * mine[None, :]
            sums += tl.sum(products.reshape(TOKENS, CHANNELS // 8, 8), 2)
        z = tl.sum(sums, 1)
        if bias is not None:
            z += tl.load(bias + token * bias_step).to(tl.float32)
        tl.store(logits + place, soft_cap(z, softcap), listed)


@kernel("inner", "outer_stride", "inner_stride", "targets", "ignore_index", "first")
def _rescore(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    weight: Ptr, pitch: Int, weight_step: Int, depth: Int, bias: Ptr | None, bias_step: Int, softcap: Val | None,
    targets: Ptr, ignore_index: Int, scored: Ptr, order: Ptr, first: Int, records: Ptr, partials: Ptr, all_tiles: Int,
    finer: Val, limit: Val, tokens: Ptr, logits: Ptr, summary: Ptr, screened: Ptr, failed: Ptr, logp: Ptr,
    entropy: Ptr | None, stats: Ptr, TILES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0).to(tl.int64)
    row, record = tl.load(order + first + here), records + (first + here) * RECORD
    target, summary = tl.load(targets + row).to(tl.int64), summary + row.to(tl.int64) * SUMMARY
    tokens, logits = tokens + row.to(tl.int64) * CAPACITY, logits + row.to(tl.int64) * CAPACITY
    count, verdict = 0, SCREENED
    if first + here >= tl.load(scored):
        blank = tl.where(target == ignore_index, 0.0, float("nan"))
        tl.store(logp + row, blank)
        if entropy is not None:
            tl.store(entropy + row, blank)
    else:
        scale = tl.load(record + fields.SCALE)
        nat, worst_error = 1 / (scale * LN2), tl.load(record + fields.WORST)
        variance, worst = square(tl.load(record + fields.USUAL) / nat), square(worst_error / nat)
        partials += here * all_tiles * 4
        tiles, top = choice.load_tiles(partials, all_tiles, scale, None, TILES)
        bf16, aim = choice.yardstick(tiles, top, tl.load(record + fields.PICKED), scale, variance, entropy is not None)
        wanted, threshold = tl.maximum(aim - finer * nat, MASKED / 2), tl.minimum(aim, top - REACH * worst_error)
        tl.store(tokens, target)
        count, verdict, computed, tries = 1, EXACT, 0, tl.where(worst < float("inf"), TRIES, 0)
        above, residuals, squares, chosen = float("inf"), 0.0, 0.0, 0.0
        while tries > 0:
            threshold = tl.where(threshold > MASKED / 2, threshold, MASKED / 2)
            again, _ = choice.load_tiles(partials, all_tiles, scale, top, TILES)  # held, they would halve the occupancy
            count = choice.list_between(again, threshold, above, all_tiles, tokens, logits, count)
            tail, moment, ceiling, exposure = choice.tail_below(again, top, scale, threshold, bf16, entropy is not None)
            scores_pass, all_pass = within_limit(exposure, variance, worst, 0.0, limit)
            above, lower, tries = threshold, threshold - nat, tl.where(count > CAPACITY, 0, tries - 1)
            if (count <= CAPACITY) & tl.where(verdict == EXACT, scores_pass, all_pass):
                place = tl.arange(0, CAPACITY)
                other = (place > 0) & (place < count)
                tl.debug_barrier()  # here and below, a thread reads what others have written
                rough = tl.load(logits + place, other, 0.0)
                tl.debug_barrier()
                state = hidden + row_offset(row, inner, outer_stride, inner_stride, ALIGN)
                _exact_logits(
                    state, step, weight, pitch, weight_step, depth, bias, bias_step, softcap, tokens, logits, computed,
                    count, CHANNELS,
                )  # fmt: skip
                tl.debug_barrier()
                z, picked, computed = tl.load(logits + place, other, float("-inf")), tl.load(logits), count

                # The kept tokens show the noise as it is, and any error that they share beyond chance.
                residual, shown = tl.where(other, z - rough, 0.0) / nat, tl.maximum(count - 1, 1).to(tl.float32)
                residuals, squares = residuals + tl.sum(residual, 0), squares + tl.sum(square(residual), 0)
                drift = tl.maximum(tl.abs(residuals) / shown - 3 * tl.sqrt(variance / shown), 0.0)
                seen = tl.where(squares / shown < variance, variance, squares / shown)
                scores_pass, all_pass = within_limit(exposure, seen, worst, drift, limit)

                peak = tl.maximum(tl.maximum(tl.max(z, 0), picked), threshold)
                e, x = exponential(z, peak, scale)
                rest = rebase(top, tail, moment, peak, scale)
                total = tl.sum(e, 0) + rest[0]
                if scores_pass & (verdict == EXACT):
                    chosen, verdict = log_probability(picked, peak, total, scale)[0], ONLY_LOGP
                    lower, tries = tl.where(threshold > wanted, wanted, lower), TRIES
                if all_pass & ~(threshold > wanted):
                    sums = peak, total, tl.sum(e * x, 0) + rest[1]
                    finish_row(*sums, picked, scale, row >= 0, 0.0, row, row >= 0, logp, entropy, stats)
                    rest = rebase(top, tail, moment, ceiling, scale)
                    tl.store(summary + CEILING, ceiling)
                    tl.store(summary + TOTAL, rest[0])
                    tl.store(summary + MOMENT, rest[1])
                    verdict, tries = SCREENED, 0
            threshold = lower
        tl.store(logp + row, chosen)
        tl.store(summary + POSITION, (first + here).to(tl.int32).to(tl.float32, bitcast=True))
    tl.store(summary + VERDICT, verdict)
    tl.store(summary + COUNT, count)
    tl.store(screened + row, tl.where((first + here < tl.load(scored)) & (verdict == SCREENED), target, -1))
    tl.store(failed + row, tl.where(verdict == SCREENED, -1, target))


def rescore(p: Problem, packing: Packing, rows: range, partials: Tensor, kept: Kept, scores: Scores) -> None:
    """Finishes the packed `rows`."""
    assert p.weight is not None
    tiles, depth = partials.shape[1], p.weight.shape[1]
    block, channels = (
        triton.next_power_of_2(tiles),
        min(triton.next_power_of_2(max(depth, 8)), 4096 // p.x.itemsize),
    )
    _rescore[(len(rows),)](
        *addressing(p.x), p.weight, *p.weight.stride(), depth, p.bias, 1 if p.bias is None else p.bias.stride(0),
        p.softcap, p.target, p.ignore_index, packing.scored, packing.order, rows.start, kept.records, partials, tiles,
        *rules.finer(p), *kept[:5], *scores[:3], block, channels, num_warps=min(max(block // 256, 4), 16),
    )  # fmt: skip
