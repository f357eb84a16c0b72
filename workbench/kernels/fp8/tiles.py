"""The tiles of `csrc/fp8_gemm.cu`, and the model that picks one for a shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.kernels.fp8.problem import GROUP, groups_in

SHARED_BYTES = 227 << 10
SPLITS = 2, 3, 4, 6


class Tile(NamedTuple):
    warpgroups: int
    subtiles: int  # of 64 rows, a warpgroup
    width: int
    swapped: bool = False  # its rows are b's and its columns a's
    folded: bool = False  # its columns' operand first goes through fp8_fold.cu

    @property
    def height(self) -> int:
        return 64 * self.warpgroups * self.subtiles

    @property
    def small(self) -> bool:
        """For products of few tiles: it prefetches, and can split K."""
        return self.subtiles == 1 and self.width <= 128 and not self.folded

    def _fits(self, stages: int, split: int) -> bool:
        """In shared memory, as fp8_tile.cuh lays it out."""
        warps, stage = 4 * self.warpgroups, -(-(self.height + self.width) * (GROUP + 4) // 1024) * 1024
        inbox = -(-warps // split) * (split - 1) * 16 * self.width * 4
        return stages * stage + warps * 2816 + 512 + inbox <= SHARED_BYTES

    @property
    def stages(self) -> int:
        """A small tile keeps about 64 KB of b in flight. More only makes its first stage wait behind the rest."""
        wanted = max(round(512 / (self.height if self.swapped else self.width)), 4) if self.small else 6
        return next(stages for stages in range(min(wanted, 10), 0, -1) if self._fits(stages, 3 if self.small else 1))

    def can_split(self, blocks: int) -> bool:
        return self.small and self._fits(self.stages, blocks)


class Plan(NamedTuple):
    tile: Tile
    split: int = 1  # blocks that share a tile's groups
    paired: bool = False  # two blocks share a tile's rows

    @property
    def cluster(self) -> int:
        return self.split << self.paired

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Work items down and across."""
        rows, columns = (n, m) if self.tile.swapped else (m, n)
        return -(-rows // self.tile.height), -(-columns // (self.tile.width << self.paired))


def menu(a_scale_bytes: int, b_scale_bytes: int, blockwise: bool) -> list[Tile]:
    """Many widths, so that some width fills the last wave."""
    tiles = [Tile(warpgroups, 1, width) for warpgroups in (1, 2) for width in (32, 48, 56, 64, 96, 112, 128)]
    tiles += [Tile(1, 1, width, swapped=True) for width in (16, 32, 64, 128)] + [Tile(1, 1, 80)]
    tiles += [Tile(2, 2, width) for width in (64, 88, 96, 112, 128)]
    if blockwise:  # with one multiply, a wide tile is as good as a tall one
        return tiles + [Tile(2, 1, width) for width in (160, 176, 192)]
    tiles = [tile for tile in tiles if tile.width * b_scale_bytes % 16 == 0]
    for swapped, scale_bytes in (True, a_scale_bytes), (False, b_scale_bytes):
        if scale_bytes == 1:
            tiles += [Tile(2, *size, swapped, folded=True) for size in ((2, 128), (1, 128), (1, 176))]
    return tiles


def _plans(tiles: Sequence[Tile], m: int, n: int, k: int, resident: Sequence[int]) -> Iterator[Plan]:
    for tile in tiles:
        if tile.folded and k % 16:  # the fold reads whole 16 bytes
            continue
        down, across = Plan(tile).grid(m, n)
        # Multicast is worth about 1%, so only where it costs no wave.
        waves, paired_waves = -(-down * across // resident[1]), -(-down * -(-across // 2) // resident[2])
        yield Plan(tile, 1, across > 1 and paired_waves == waves)
        for split in SPLITS:
            if split <= groups_in(k) and down * across <= resident[split] and tile.can_split(split):
                yield Plan(tile, split)


def microseconds(plan: Plan, m: int, n: int, k: int, blockwise: bool, resident: Sequence[int]) -> float:
    """Good for ranking only. Fitted to timings of 300 cases on an H100, with M from 16 to 4,096."""
    tile, (down, across) = plan.tile, plan.grid(m, n)
    height, width, (rows, columns) = tile.height, tile.width, (n, m) if tile.swapped else (m, n)
    subtiles, by_blocks = height // 64, blockwise and not tile.swapped

    multiply_ns = 132 * tile.subtiles + 0.905 * subtiles * width
    if by_blocks:
        multiply_ns += 1.42 * subtiles * width / (width & -width)  # a product of scales for each run of columns
    elif not tile.folded:
        multiply_ns += (0.03 * subtiles + 0.822 * tile.warpgroups) * width
    load_ns = 1.81 * (height + width) + 0.68 * max(height - rows, 0)
    group, store = max(multiply_ns, load_ns) / 1e3, (0.0062 if tile.swapped else 0.0056) * subtiles * width

    waves = -(-down * across // resident[plan.cluster])
    compute = 1.67 + waves * (-(-groups_in(k) // plan.split) * group + store)
    reads_of_b = 1.14 if (across if tile.swapped else down) > 1 else 1  # L2 saves most of a second one, not all
    memory = ((m + reads_of_b * n) * k + 2 * m * n) / 3e6 + 0.7 * (group + store)
    split = 0.33 + 0.0044 * (plan.split - 1) * width if plan.split > 1 else 0
    fold = 1.03 + columns * k / 1.16e6 if tile.folded else 0
    return float((compute**6 + memory**6) ** (1 / 6)) + split + fold


def choose(tiles: Sequence[Tile], m: int, n: int, k: int, blockwise: bool, resident: Sequence[int]) -> Plan:
    """`resident[size]` clusters of that size run at once."""
    return min(_plans(tiles, m, n, k, resident), key=lambda plan: microseconds(plan, m, n, k, blockwise, resident))
