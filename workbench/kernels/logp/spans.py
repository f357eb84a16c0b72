"""Which rank holds which rows of a split head: the table that the ranks exchange before a call."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from workbench.kernels import expect

# The table's columns. ROWS and CHECKSUM describe the targets. VOCAB is 0, which no target fits, if ranks disagree.
START, SIZE, ROWS, CHECKSUM, VOCAB = range(5)


def is_dtensor(value: object) -> bool:
    """Without importing it, which takes longer than importing this package."""
    return hasattr(value, "device_mesh")


def local_head(weight: Any, bias: Any, group: Any, vocab_start: int | None) -> tuple[Tensor, Tensor | None, Any]:
    """This rank's rows of a DTensor head, and the group that they are split over, if any."""
    if group is not None or vocab_start is not None:
        raise ValueError("weight is a DTensor, which tells its own group and vocab_start: leave both unset")
    if bias is not None and not is_dtensor(bias):
        raise TypeError(f"bias must be a DTensor like weight, got {type(bias).__name__}")
    mesh, placements = weight.device_mesh, weight.placements
    split = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
    if len(split) > 1 or any(placements[dim] != dist.tensor.Shard(0) for dim in split):  # type: ignore[attr-defined]
        raise ValueError(f"weight must be Shard(0) on one mesh dimension and replicated on the rest, got {placements}")
    local_bias = None if bias is None else bias.redistribute(mesh, placements).to_local()
    return weight.to_local(), local_bias, mesh.get_group(split[0]) if split else None


def never_empty(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A rank with no rows must still take part. It gets one of zeros, on which no token is scored."""
    if isinstance(weight, Tensor) and weight.ndim == 2 and weight.shape[0] == 0:
        return pad(weight, (0, 0, 0, 1)), None if bias is None else pad(bias, (0, 1))
    return weight, bias


def exchange(group: Any, vocab_start: int | None, size: int, target: Tensor) -> Tensor:
    """Returns a row a rank. It stays on the device, so that the host need not wait for it."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed group that this rank is in, got {group!r}")
    start = -1 if vocab_start is None else expect.whole("vocab_start", vocab_start)
    if vocab_start is not None and start < 0:
        raise ValueError(f"vocab_start must be 0 or more, got {start}")
    checksum = (target.flatten() * torch.arange(1, target.numel() + 1, device=target.device)).sum()
    table = checksum.new_zeros(group.size(), 5)
    own = [checksum.new_full((), n) for n in (start, size, target.numel())]
    table[group.rank(), :VOCAB] = torch.stack([*own, checksum])
    dist.all_reduce(table, group=group)
    given, sizes = table[:, START], table[:, SIZE]
    table[:, START] = (sizes.cumsum(0) - sizes).where(given < 0, given)
    starts, order = table[:, START].sort()
    sizes = sizes[order]
    ends = sizes.cumsum(0)
    tiled = ((starts + sizes == ends) | (sizes == 0)).all()  # each token is on exactly one rank
    table[:, VOCAB] = ends[-1] * (tiled & _same_targets(table))
    return table


def _same_targets(table: Tensor) -> Tensor:
    return (table[:, ROWS:VOCAB] == table[0, ROWS:VOCAB]).all()


def refuse(table: Tensor) -> NoReturn:
    """Says why its vocabulary is 0."""
    if not _same_targets(table):
        raise ValueError(
            f"target must be the same on every rank of the group, and differs (rows: {table[:, ROWS].tolist()}). "
            "Ranks with their own batches, as under FSDP, each need the whole head and no group"
        )
    found = ", ".join(f"[{start}, {start + size})" for start, size in table[:, :ROWS].tolist())
    raise ValueError(f"vocab_start must give each token from 0 on to exactly one rank, got {found}")
