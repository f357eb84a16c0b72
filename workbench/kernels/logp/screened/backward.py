"""The screened backward pass on a GPU: the rows that failed, exactly; then the others' tails; then their kept tokens.

The largest terms come last, so that they are rounded once. The host waits for the count of each kind of row, which
sizes the products. A CUDA graph cannot, and would have to multiply every row both ways, so it takes all rows exactly.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.kernels.logp import dispatch
from workbench.kernels.logp.problem import Gradients, Problem, Upstream
from workbench.kernels.logp.rows import pack
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.entries import entries, finish_head, finish_hidden
from workbench.kernels.logp.screened.forward import exact_part
from workbench.kernels.logp.screened.frame import frame_of
from workbench.kernels.logp.screened.tail import Tail


def counts(exact: Tensor, screened: Tensor, starts: Tensor) -> Callable[[], list[int]]:
    """Of the exact rows, the screened rows, and their kept tokens. Reading them waits for no later kernel."""
    values = torch.stack([exact.sum(), screened.sum(), starts[-1]]).to("cpu", non_blocking=starts.is_cuda)
    copied = torch.cuda.current_stream().record_event() if starts.is_cuda else None

    def read() -> list[int]:
        if copied is not None:
            copied.synchronize()
        return values.tolist()

    return read


def backward(
    backend: str,
    p: Problem,
    stats: Tensor,
    saved: Tensor | None,
    upstream: Upstream,
    gradients: Gradients,
    live: int | None,
) -> None:
    if p.x.is_cuda and torch.cuda.is_current_stream_capturing():
        return dispatch.run_here("backward", p._replace(screened=False), stats, None, upstream, gradients, None)
    kept, target = rules.kept_views(p, saved), p.target.view(-1)
    exact = kept.summary[:, rules.VERDICT] != rules.SCREENED
    sizes = kept.summary[:, rules.COUNT].masked_fill(exact, 0)
    screened, starts = sizes > 0, torch.nn.functional.pad(sizes.cumsum(0, dtype=torch.int64), (1, 0))
    p, read = p._replace(entropy=upstream.entropy is not None), counts(exact, screened, starts)
    failed, packing = exact_part(p, target.where(exact, -1)), pack(exact_part(p, target.where(screened, -1)))
    frame, (of_x, of_weight, of_bias) = frame_of(p, packing), gradients
    sums = gradients._replace(bias=None if of_bias is None else stats.new_zeros(p.vocab))
    tail = Tail(backend, p, packing, frame, saved, sums)
    if p.x.is_cuda:
        torch.cuda.current_blas_handle()  # made now, since a later capture could not

    exact_rows, rows, listed = read()
    if exact_rows:
        failed = failed._replace(workspace=tail.spare_bytes)
        dispatch.run_here("backward", failed, stats, None, upstream, sums, exact_rows)
    else:
        for gradient in of_x, of_weight:
            if gradient is not None:
                gradient.zero_()
    if rows:
        e = entries(p, packing, stats, upstream, kept, starts, rows, listed, tail.records)
        hidden_sums = tail.add(rows, e)
        if of_x is not None and hidden_sums is not None:
            finish_hidden(p, packing, e, tail.records, frame, hidden_sums, of_x)
        if of_weight is not None or of_bias is not None:
            finish_head(p, e, of_weight, sums.bias)
    if of_bias is not None and sums.bias is not None:
        of_bias.copy_(sums.bias)
