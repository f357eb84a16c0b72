"""Finds the largest count that fits in memory, in few trials: the large ones are slow, and each may compile."""

from collections.abc import Callable, Iterator

from workbench.measure.race import Row

PRECISION, GRAIN = 0.03, 64  # how near the largest count that fits comes to the smallest that does not
MOST, LONGEST_MS = 1 << 24, 60_000  # where the search stops, though memory has not run out


def _predicted(fits: list[Row], room_mib: float) -> float:
    """Where the line through the last two trials meets the room."""
    if len(fits) < 2 or (growth := fits[-1]["total_mib"] - fits[-2]["total_mib"]) <= 0:
        return MOST
    last = fits[-1]
    return float(last["tokens"] + (room_mib - last["total_mib"]) / growth * (last["tokens"] - fits[-2]["tokens"]))


def search(trial: Callable[[int], Row], first: int, room_mib: float) -> Iterator[Row]:
    """Doubles up to the predicted limit, and then closes in. `total_mib` in a trial's row includes its inputs."""
    fits, failures, count, stride = list[Row](), list[int](), first, PRECISION
    while True:
        yield (row := {"tokens": count} | trial(count))
        if row["status"] == "oom":
            failures.append(count)
        elif row["status"] == "ok" and count < MOST and row["ms"] < LONGEST_MS:
            fits.append(row)
        else:
            return
        low = fits[-1]["tokens"] if fits else 0
        if failures and failures[-1] - low <= max(PRECISION * low, GRAIN):
            return
        if failures:
            wanted = max((low + failures[-1]) / 2, failures[-1] / (1 + PRECISION * 2 ** (len(failures) - 1)) + GRAIN)
            wanted = min(wanted, failures[-1] - 1)
        elif (wanted := _predicted(fits, room_mib) * (1 - PRECISION / 2)) < low * (1 + stride):
            wanted, stride = low * (1 + stride), 2 * stride
        count = max(int(min(wanted, 2 * low or wanted, MOST)) // GRAIN * GRAIN, low // GRAIN * GRAIN + GRAIN)
