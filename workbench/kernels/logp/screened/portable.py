"""The job of tiles.py in portable Triton: a program a tile."""

import triton
import triton.language as tl

from workbench.kernels.bands import tile_of_program
from workbench.kernels.fp8.formats import operand
from workbench.kernels.fp8.portable import card
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.screened import product, rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.layout import token_slot
from workbench.kernels.logp.screened.tiles import RECORD, Job, saturated
from workbench.kernels.logp.softmax import exponential, soft_cap, through_cap

WIDTH, multiply = 128, product.multiply
BM, BN, BK, BAND = map(tl.constexpr, (128, WIDTH, 64, 16))
MASKED, STEP, STEP_BIAS = map(tl.constexpr, (rules.MASKED, rules.STEP, rules.STEP_BIAS))


@triton.jit
def _reduce(z: Val, record: Ptr, tile: Int, columns: Int, to: Ptr, ENTROPY: tl.constexpr) -> tuple[Val, Val, Val]:
    """Returns the logits as they were summed, with their best and second."""
    column = tl.arange(0, BN)[None, :]
    target = tl.load(record + fields.TARGET).to(tl.int32, bitcast=True) - tile * 256
    hit = column == target[:, None]
    tl.store(record + fields.PICKED, tl.sum(tl.where(hit, z, 0.0), 1), (target >= 0) & (target < 256))
    z = tl.where(hit | (column >= columns), MASKED, z)
    z = (z.to(tl.int32, bitcast=True) & ~255 | column).to(tl.float32, bitcast=True)
    best = tl.max(z, 1)
    second = tl.max(tl.where(z == best[:, None], float("-inf"), z), 1)
    e, x = exponential(z, best[:, None], tl.load(record + fields.SCALE)[:, None])
    tl.store(to, best)
    tl.store(to + 1, second)
    tl.store(to + 2, tl.sum(e, 1))
    tl.store(to + 3, tl.sum(e * x, 1) if ENTROPY else 0.0)
    return z, best, second


@triton.jit
def _save(z: Val, best: Val, second: Val, record: Ptr, codes: Ptr, tops: Ptr) -> None:
    step, hashed = 1 / tl.load(record + fields.SCALE) * STEP, second.to(tl.uint32, bitcast=True) * 0x1E3779B1 >> 8
    origin = second + (hashed.to(tl.float32) * 2.0**-24 - 0.5) * step
    levels = tl.minimum(tl.maximum((origin[:, None] - z) * (1 / step)[:, None] + 0.5, 0.0), 15.0).to(tl.int32)
    words = tl.sum(levels.reshape(BM, BN // 8, 8) << 4 * tl.arange(0, 8)[None, None, :], 2)
    tl.store(codes[:, None] + tl.arange(0, BN // 8)[None, :], words)
    tl.store(tops, best)
    tl.store(tops + 1, origin - STEP_BIAS * step)


@triton.jit
def gradient_codes(
    z: Val, record: Ptr, gain: Val, softcap: Val | None, ENTROPY: tl.constexpr, NATIVE: tl.constexpr
) -> Val:
    e, x = exponential(z, tl.load(record + fields.ORIGIN), tl.load(record + fields.SCALE))
    bracket = tl.load(record + fields.CONSTANT) * gain
    if ENTROPY:
        bracket = bracket + tl.load(record + fields.SLOPE) * gain * x
    return saturated(through_cap(e * bracket, z, softcap), NATIVE)


@kernel("terms_pitch", "first", "rows", "first_tile", "tiles", "part_tiles", "saved_tiles")
def _screened_tiles(
    hidden: Ptr, head: Ptr, pitch: Int, depth: Int, terms: Ptr, terms_pitch: Int, tile_records: Ptr, records: Ptr,
    count: Ptr, first: Int, rows: Int, padded_rows: Int, first_tile: Int, tiles: Int, part_tiles: Int,
    softcap: Val | None, partials: Ptr | None, tops: Ptr | None, all_tiles: Int, saved_tiles: Int, out: Ptr,
    out_pitch: Int, BIAS: tl.constexpr, ENTROPY: tl.constexpr, ENCODING: tl.constexpr,
) -> None:  # fmt: skip
    block, tile = tile_of_program(tl.cdiv(rows, BM), tiles, BAND)
    if block * BM >= tl.load(count) - first:
        return
    row, column, k = block * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN), tl.arange(0, BK)
    a = hidden + (tile // part_tiles * padded_rows + row).to(tl.int64)[:, None] * pitch + k[None, :]
    b = head + token_slot(column).to(tl.int64)[None, :] * pitch + k[:, None]
    z = tl.zeros((BM, BN), tl.float32)
    for done in range(0, depth, BK):
        inside = k < depth - done
        x, y = tl.load(a + done, inside[None, :], 0), tl.load(b + done, inside[:, None], 0)
        z = tl.dot(operand(x, ENCODING), operand(y, ENCODING), z, max_num_imprecise_acc=BK)

    record, tile_gain = records + row * RECORD, tl.load(tile_records + 2 * tile)
    gain = tl.load(record + fields.GAIN) * tile_gain * (4 if ENCODING == "fnuz" else 1)
    z = z * gain[:, None] + tl.load(record + fields.OFFSET)[:, None]
    z += tl.load(record + fields.ALONG)[:, None] * tl.load(terms + token_slot(column))[None, :]
    if BIAS:
        z += tl.load(terms + terms_pitch + token_slot(column))[None, :]
    z = soft_cap(z, softcap)

    if partials is not None:
        to = partials + (row.to(tl.int64) * all_tiles + first_tile + tile) * 4
        z, best, second = _reduce(z, record, first_tile + tile, tl.load(tile_records + 2 * tile + 1), to, ENTROPY)
        if first_tile + tile < saved_tiles:
            place = row.to(tl.int64) * saved_tiles + first_tile + tile
            _save(z, best, second, record, out + place * (BN // 8), tops + 2 * place)
    else:
        out += row.to(tl.int64)[:, None] * out_pitch + column[None, :]
        tl.store(out, gradient_codes(z, record[:, None], tile_gain, softcap, ENTROPY, ENCODING == "e4m3"))


def run(job: Job) -> None:
    (encoding, stages), (codes, terms, tiles) = card(job.hidden.device), job.head
    _screened_tiles[(-(-job.rows // BM.value) * job.tiles,)](
        job.hidden, codes, codes.stride(0), codes.shape[1], terms, terms.stride(0), tiles, job.records,
        job.scored, job.first, job.rows, job.padded_rows, job.first_tile, job.tiles, job.part_tiles,
        job.softcap, job.partials, job.tops, *job.reduced_tiles, job.out, job.pitch,
        job.bias, job.entropy, encoding, num_warps=8, num_stages=stages,
    )  # fmt: skip
