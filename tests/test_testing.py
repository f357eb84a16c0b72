import inspect
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench import testing

TIMERS = [
    testing.bench_gpu_time_with_cuda_event,
    testing.bench_gpu_time_with_cudagraph,
    testing.bench_gpu_time_with_cupti,
]
LENGTHS = torch.tensor([3, 5], dtype=torch.int32), torch.tensor([7, 5], dtype=torch.int32)


def test_arguments_come_in_flashinfers_order():
    start = "fn dry_run_iters repeat_iters dry_run_time_ms repeat_time_ms"
    flush, end = (
        "l2_flush l2_flush_size_mb l2_flush_device sleep_after_run",
        "input_args input_kwargs cold_l2_cache aggregate_op",
    )
    assert [" ".join(inspect.signature(timer).parameters) for timer in (*TIMERS, testing.bench_gpu_time)] == [
        f"{start} {flush} {end}",
        f"{start} num_iters_within_graph {flush} {end}",
        f"{start} {flush} use_cuda_graph {end}",
        f"{start} {flush} enable_cupti use_cuda_graph num_iters_within_graph {end}",
    ]


@given(st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_flops_count_the_pairs_that_the_mask_leaves(queries, keys, causal):
    if causal and queries > keys:
        with pytest.raises(ValueError, match="causal"):
            testing.attention_flops(1, queries, keys, 1, 1, 1, causal)
        return
    mask = torch.ones(queries, keys)
    pairs = int((mask.tril(keys - queries) if causal else mask).sum())
    assert testing.attention_flops(3, queries, keys, 192, 128, 4, causal) == 3 * pairs * 4 * 2 * (192 + 128)


def test_lengths_by_sequence_add_up_exactly():
    flops = testing.attention_flops_with_actual_seq_lens(*LENGTHS, 8, 8, 2, True)
    assert flops.item() == (18 + 15) * 2 * 2 * 16
    assert testing.attention_tflops_per_sec_with_actual_seq_lens(*LENGTHS, 8, 8, 2, True, 2.0) == pytest.approx(
        flops.item() / 2e9
    )
    long = torch.tensor([2**20 + 1] * 2, dtype=torch.int32)
    assert testing.attention_flops_with_actual_seq_lens(long, long, 1, 1, 1, False).item() == 8 * (2**20 + 1) ** 2


def test_rates():
    assert testing.attention_tflops_per_sec(1, 1000, 1000, 250, 250, 1, False, 0.5) == pytest.approx(2)
    size = 8 * 4 * (16 * 2 + 8 * 4) + 12 * 2 * (16 * 1 + 8 * 2)
    types = torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.float32
    assert testing.attention_tb_per_sec(2, 4, 6, 16, 8, 4, 2, 1e-3, *types) == pytest.approx(size / 1e6)
    assert testing.attention_tb_per_sec_with_actual_seq_lens(*LENGTHS, 16, 8, 4, 2, 1e-3, *types) == pytest.approx(
        size / 1e6
    )


@pytest.mark.parametrize("ms", [math.nan, 0, -1, math.inf])
def test_a_time_that_is_none_is_an_error(ms):
    for rate, arguments in [
        (testing.attention_tflops_per_sec, (1, 1, 1, 1, 1, 1, False)),
        (testing.attention_tb_per_sec, (1, 1, 1, 1, 1, 1, 1)),
        (testing.attention_tflops_per_sec_with_actual_seq_lens, (*LENGTHS, 1, 1, 1, False)),
        (testing.attention_tb_per_sec_with_actual_seq_lens, (*LENGTHS, 1, 1, 1, 1)),
    ]:
        with pytest.raises(ValueError, match="time must be"):
            rate(*arguments, ms)


def test_set_seed_covers_every_generator():
    first, second, other = (
        (testing.set_seed(s), random.random(), np.random.rand(), torch.rand(()).item()) for s in (1, 1, 2)
    )
    assert first == second and all(a != b for a, b in zip(first[1:], other[1:], strict=True))


def test_sleep_after_kernel_run(monkeypatch):
    monkeypatch.setattr(testing.time, "sleep", (slept := []).append)
    for ms in 2, 1000, math.inf:
        testing.sleep_after_kernel_run(ms)
    assert slept == [0.01, 1.0, 0.01]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("timer", TIMERS)
def test_without_a_gpu_no_other_clock_stands_in(timer):
    with pytest.raises(RuntimeError, match="need a GPU"):
        timer(lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cuda_graph": True}, {"enable_cupti": True}, {"enable_cupti": True, "use_cuda_graph": True}],
    ids=str,
)
@pytest.mark.parametrize("more", [{}, {"sleep_after_run": True, "l2_flush": True, "l2_flush_size_mb": 200}], ids=str)
def test_timers_return_one_float_a_repeat(options, more):
    x = torch.zeros(1 << 26, device="cuda")
    times = testing.bench_gpu_time(torch.add, 1, 5, input_args=(x, 1), input_kwargs={"out": x}, **options, **more)
    assert [type(ms) for ms in times] == [float] * 5 and x[0] >= 6


@pytest.mark.gpu
def test_a_long_op_gets_enough_samples_for_a_spread():
    assert len(testing.bench_gpu_time(lambda: torch.cuda._sleep(400_000_000))) >= 8
