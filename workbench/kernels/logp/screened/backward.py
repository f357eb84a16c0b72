"""The screened backward pass on a GPU: the tails in FP8; then the rows that failed, exactly; then the heavy tokens.

The largest terms come last, so that they are rounded once. Counts on the device drive the tails. The others are sized
by the host, which waits for their counts once the tails are queued, so the device stays busy. A CUDA graph cannot
wait, and would have to multiply every row both ways, so it takes all rows exactly.
"""

import torch
from torch import Tensor

from workbench.kernels.logp import dispatch, linear_backward
from workbench.kernels.logp.checks import Copies
from workbench.kernels.logp.problem import Gradients, Problem, Upstream
from workbench.kernels.logp.rows import pack
from workbench.kernels.logp.screened.entries import entries
from workbench.kernels.logp.screened.forward import exact_part
from workbench.kernels.logp.screened.heavy import finish_head, finish_hidden, list_heavy
from workbench.kernels.logp.screened.kept import views
from workbench.kernels.logp.screened.tail import Tail
from workbench.kernels.logp.screened.tiles import backend_named


def backward(
    backend: str,
    p: Problem,
    stats: Tensor,
    buffer: Tensor | None,
    upstream: Upstream,
    gradients: Gradients,
    live: int | None,
) -> None:
    if p.x.is_cuda and torch.cuda.is_current_stream_capturing():
        return dispatch.run_here("backward", p._replace(screened=False), stats, None, upstream, gradients, None)
    p, kept = p._replace(entropy=upstream.entropy is not None), views(p, buffer, backend_named(backend).WIDTH)
    e = entries(p, pack(exact_part(p, kept.screened)), stats, upstream, kept)
    counts, (of_x, of_weight, of_bias) = Copies(e.counts), gradients
    sums = gradients._replace(bias=None if of_bias is None else stats.new_zeros(p.vocab))
    hidden_sums = Tail(backend_named(backend), p, kept, e, sums).run()
    if p.x.is_cuda:
        torch.cuda.current_blas_handle()  # made now, since a later capture could not

    listed, failed = counts.integers()
    if failed:
        exact = exact_part(p, kept.failed)._replace(workspace=kept.scratch * 3 // 4)
        linear_backward.backward(dispatch.tile_backend(backend), exact, stats, None, upstream, sums, failed, add=True)
    elif of_x is not None:
        of_x.zero_()
    if listed:
        heavy = list_heavy(kept, e, listed)
        if of_x is not None and hidden_sums is not None:
            finish_hidden(p, kept, e, heavy, hidden_sums, of_x)
        if of_weight is not None or of_bias is not None:
            finish_head(p, e, heavy, of_weight, sums.bias)
    if of_bias is not None and sums.bias is not None:
        of_bias.copy_(sums.bias)
