"""flashinfer.testing's twelve functions, with its signatures and units, over the notebooks' timers and counts.

Times are in ms. docs/testing.md lists where the results differ.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workbench.measure import counts, timers
from workbench.measure.statistics import MIN_ROUNDS
from workbench.measure.trial import set_seed, tensors

__all__ = [
    "attention_flops",
    "attention_flops_with_actual_seq_lens",
    "attention_tb_per_sec",
    "attention_tb_per_sec_with_actual_seq_lens",
    "attention_tflops_per_sec",
    "attention_tflops_per_sec_with_actual_seq_lens",
    "bench_gpu_time",
    "bench_gpu_time_with_cuda_event",
    "bench_gpu_time_with_cudagraph",
    "bench_gpu_time_with_cupti",
    "set_seed",
    "sleep_after_kernel_run",
]
BF16 = torch.bfloat16


def sleep_after_kernel_run(execution_time: float) -> None:
    """Rests the card for 5 times a kernel's ms, and at most a second."""
    time.sleep(0.01 if math.isinf(execution_time) else min(execution_time / 200, 1.0))


def attention_flops(
    batch_size: int, qo_seqlen: int, kv_seqlen: int, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int, causal: bool
) -> int:
    pairs = batch_size * counts.attention_pairs(qo_seqlen, kv_seqlen, causal)
    return counts.attention_flops(pairs, num_qo_heads, head_dim_qk, head_dim_vo)


def attention_flops_with_actual_seq_lens(
    actual_seq_lens_q: Tensor, actual_seq_lens_kv: Tensor, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int,
    causal: bool,
) -> Tensor:  # fmt: skip
    queries, keys = actual_seq_lens_q.flatten().tolist(), actual_seq_lens_kv.flatten().tolist()
    if len(queries) != len(keys):
        raise ValueError(
            f"actual_seq_lens_kv must have {len(queries)} lengths, like actual_seq_lens_q, got {len(keys)}"
        )
    pairs = sum(counts.attention_pairs(q, kv, causal) for q, kv in zip(queries, keys, strict=True))
    flops = counts.attention_flops(pairs, num_qo_heads, head_dim_qk, head_dim_vo)
    return actual_seq_lens_q.new_tensor(flops, dtype=torch.float64)


def attention_tflops_per_sec(
    batch_size: int, qo_seqlen: int, kv_seqlen: int, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int,
    causal: bool, time: float,
) -> float:  # fmt: skip
    flops = attention_flops(batch_size, qo_seqlen, kv_seqlen, head_dim_qk, head_dim_vo, num_qo_heads, causal)
    return counts.tflops(flops, time)


def attention_tflops_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor, actual_seq_lens_kv: Tensor, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int,
    causal: bool, ms: float,
) -> float:  # fmt: skip
    lengths = actual_seq_lens_q, actual_seq_lens_kv
    flops = attention_flops_with_actual_seq_lens(*lengths, head_dim_qk, head_dim_vo, num_qo_heads, causal)
    return counts.tflops(flops.item(), ms)


def attention_tb_per_sec(
    batch_size: int, qo_seqlen: int, kv_seqlen: int, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int,
    num_kv_heads: int, time: float, q_dtype: torch.dtype = BF16, k_dtype: torch.dtype = BF16,
    v_dtype: torch.dtype = BF16, o_dtype: torch.dtype = BF16,
) -> float:  # fmt: skip
    query_side = qo_seqlen * num_qo_heads * (head_dim_qk * q_dtype.itemsize + head_dim_vo * o_dtype.itemsize)
    key_side = kv_seqlen * num_kv_heads * (head_dim_qk * k_dtype.itemsize + head_dim_vo * v_dtype.itemsize)
    return counts.gb_per_s(batch_size * (query_side + key_side), time) / 1e3


def attention_tb_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor, actual_seq_lens_kv: Tensor, head_dim_qk: int, head_dim_vo: int, num_qo_heads: int,
    num_kv_heads: int, time: float, q_dtype: torch.dtype = BF16, k_dtype: torch.dtype = BF16,
    v_dtype: torch.dtype = BF16, o_dtype: torch.dtype = BF16,
) -> float:  # fmt: skip
    queries, keys = int(actual_seq_lens_q.sum()), int(actual_seq_lens_kv.sum())
    sizes = head_dim_qk, head_dim_vo, num_qo_heads, num_kv_heads
    return attention_tb_per_sec(1, queries, keys, *sizes, time, q_dtype, k_dtype, v_dtype, o_dtype)


def _across_ranks(values: list[float], aggregate_op: Callable[..., float]) -> list[float]:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return values
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, values)
    return [aggregate_op(each) for each in zip(*everyone, strict=True)]


def bench_gpu_time(
    fn: Callable[..., Any], dry_run_iters: int | None = None, repeat_iters: int | None = None,
    dry_run_time_ms: int = 25, repeat_time_ms: int = 100, l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None, l2_flush_device: str | None = None, sleep_after_run: bool = False,
    enable_cupti: bool = False, use_cuda_graph: bool = False, num_iters_within_graph: int = 10,
    input_args: tuple[Any, ...] = (), input_kwargs: dict[str, Any] | None = None, cold_l2_cache: bool = True,
    aggregate_op: Callable[..., float] = max,
) -> list[float]:  # fmt: skip
    """One time a call of `fn(*input_args, **input_kwargs)`: by CUDA events, a CUDA graph, or CUPTI."""
    if not torch.cuda.is_available():
        raise RuntimeError("GPU times need a GPU, and torch finds none. wb.race times on the CPU too")
    least = {"repeat_iters": (repeat_iters, 1), "num_iters_within_graph": (num_iters_within_graph, 1)}
    for name, (value, low) in (least | {"dry_run_iters": (dry_run_iters, 0)}).items():
        if value is not None and value < low:
            raise ValueError(f"{name} must be at least {low}, got {value}")
    on_gpu = [tensor.device for tensor in tensors((input_args, input_kwargs)) if tensor.is_cuda]
    device = torch.device(l2_flush_device or (on_gpu[0] if on_gpu else "cuda"))
    cold = (cold_l2_cache if l2_flush is None else l2_flush) and (l2_flush_size_mb or True)

    with torch.cuda.device(device):
        step = timers.Step(lambda _: fn(*input_args, **input_kwargs or {}))
        step.run(None)
        if enable_cupti and use_cuda_graph:
            captured = timers.capture(lambda run=step.run: run(None))  # type: ignore[misc]
            step = timers.Step(lambda _: captured.replay())
        # Ranks must agree on the number of calls, which may be collectives: so the pace too takes a fixed number.
        pace = timers.Pace(*_across_ranks(list(timers.pace(step, device, calls=3)), max))
        calls = num_iters_within_graph if use_cuda_graph and not enable_cupti else 1
        if use_cuda_graph and not enable_cupti:
            sample = timers.graph(step, cold, calls=calls)
        else:
            sample = (timers.cupti if enable_cupti else timers.events)(step, cold, pace.head_start_ms())
        sample_ms = calls * (pace.total_ms + timers.FLUSH_MS * bool(cold))
        warm_up = max(int(dry_run_time_ms / sample_ms), 1) if dry_run_iters is None else dry_run_iters
        repeats = repeat_iters or max(int(repeat_time_ms / sample_ms), MIN_ROUNDS)
        if not sleep_after_run:  # in one go, since a pause after the warm-up would let the clocks recover
            return _across_ranks(sample(warm_up + repeats)[warm_up:], aggregate_op)
        times = sample(warm_up)[:0] if warm_up else []
        for _ in range(repeats):
            sleep_after_kernel_run(calls * pace.total_ms)
            times += sample(1)
        return _across_ranks(times, aggregate_op)


def bench_gpu_time_with_cuda_event(
    fn: Callable[..., Any], dry_run_iters: int | None = None, repeat_iters: int | None = None,
    dry_run_time_ms: int = 25, repeat_time_ms: int = 100, l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None, l2_flush_device: str | None = None, sleep_after_run: bool = False,
    input_args: tuple[Any, ...] = (), input_kwargs: dict[str, Any] | None = None, cold_l2_cache: bool = True,
    aggregate_op: Callable[..., float] = max,
) -> list[float]:  # fmt: skip
    return bench_gpu_time(**locals())


def bench_gpu_time_with_cudagraph(
    fn: Callable[..., Any], dry_run_iters: int | None = None, repeat_iters: int | None = None,
    dry_run_time_ms: int = 25, repeat_time_ms: int = 100, num_iters_within_graph: int = 10,
    l2_flush: bool | None = None, l2_flush_size_mb: int | None = None, l2_flush_device: str | None = None,
    sleep_after_run: bool = False, input_args: tuple[Any, ...] = (), input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True, aggregate_op: Callable[..., float] = max,
) -> list[float]:  # fmt: skip
    return bench_gpu_time(**locals(), use_cuda_graph=True)


def bench_gpu_time_with_cupti(
    fn: Callable[..., Any], dry_run_iters: int | None = None, repeat_iters: int | None = None,
    dry_run_time_ms: int = 25, repeat_time_ms: int = 100, l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None, l2_flush_device: str | None = None, sleep_after_run: bool = False,
    use_cuda_graph: bool = False, input_args: tuple[Any, ...] = (), input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True, aggregate_op: Callable[..., float] = max,
) -> list[float]:  # fmt: skip
    return bench_gpu_time(**locals(), enable_cupti=True)
