"""e4m3 and e8m0 in Triton. Both travel as bytes, since many cards have no such types."""

import triton
import triton.language as tl

from workbench.kernels.launch import Val

NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def decode_scale(stored: Val) -> Val:
    """fp32 from fp32, bf16 or the byte of an e8m0, in which 0 is 2^-127 and 255 is NaN."""
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        stored = tl.where(exponent == 255, NAN_BITS, tl.maximum(exponent << 23, 1 << 22)).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def encode_e4m3(x: Val, NATIVE: tl.constexpr) -> Val:
    """The byte nearest to an fp32 that is NaN or rounds to at most 448, with ties to even."""
    if NATIVE:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # the last bit of 2^14 is e4m3's, 2^-9
        magnitude = tl.where(x != x, 0x7F, tl.where(size < 121 << 23, subnormal, normal))
        code = (magnitude | ((bits >> 24) & 0x80)).to(tl.uint8)
    return code


@triton.jit
def decode_e4m3(code: Val) -> Val:
    """fp16, which holds every e4m3 exactly, and takes fewer instructions to reach than bf16."""
    wide = code.to(tl.int16)
    magnitude = tl.where(wide & 0x7F == 0x7F, 0x7E00, (wide & 0x7F) << 7)
    return (magnitude | ((wide >> 7) << 15)).to(tl.int16).to(tl.float16, bitcast=True) * 256


@triton.jit
def halved_in_fnuz(code: Val) -> Val:
    """The byte of half the value in MI300's encoding. That has a bias larger by one, and NaN in the place of -0."""
    return tl.where(code & 0x7F == 0x7F, 0x80, tl.where(code == 0x80, 0, code)).to(tl.uint8)


@triton.jit
def operand(code: Val, ENCODING: tl.constexpr) -> Val:
    """An e4m3 byte as a card's matrix units take it: see `card` in portable.py."""
    if ENCODING == "e4m3":
        x = code.to(tl.float8e4nv, bitcast=True)
    elif ENCODING == "fnuz":
        x = halved_in_fnuz(code).to(tl.float8e4b8, bitcast=True)
    else:
        x = decode_e4m3(code)
    return x
