"""A row's uniform number, in NumPy. Every back end takes the same one, so they draw the same tokens."""

import numpy as np

WORD = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)


def uniform(seed: np.ndarray, offset: np.ndarray, stream: np.ndarray) -> np.ndarray:
    """53 bits of Philox4x32-10, with the seed as its key and (offset, stream, 0) as its counter. All are int64."""
    seed, offset, c = (each.astype(np.uint64) for each in (seed, offset, stream))
    a, b, d, low, high = offset & WORD, offset >> HALF, np.zeros_like(c), seed & WORD, seed >> HALF
    for _ in range(10):
        x, y = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = y >> HALF ^ b ^ low, y & WORD, x >> HALF ^ d ^ high, x & WORD
        low, high = low + np.uint64(0x9E3779B9) & WORD, high + np.uint64(0xBB67AE85) & WORD
    return (a << np.uint64(21) | b >> np.uint64(11)) * 2.0**-53
