"""What each query sees, on every back end and every rung."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.kernels.attention.oracle import assert_right, each_backend, each_gpu_backend, each_kernel, each_way


def layer(way, kind, tokens, position, dim=64):
    rows = (position + tokens) // 4 + 3
    options = {"compressed": way.randn(rows, dim), "ratio": 4, "position": position} if kind != "raw" else {}
    options |= {"indices": way.indices(tokens, 150, rows)} if "indices" in kind else {}
    return options | ({"mask": way.randn(tokens, rows) * 2} if "mask" in kind else {})


KINDS = "raw", "compressed", "indices", "mask", "indices and mask"


def marks(way, rows, first, dim=64):
    """Row i is 1 in one column. With q = 0 the result then counts the keys, so that a single lost one shows."""
    return torch.eye(dim, device=way.device, dtype=way.dtype)[(first + torch.arange(rows, device=way.device)) % dim]


@each_way
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(way, kind):
    q, kv, sinks = way.inputs()
    way.check(q, kv, sinks, **layer(way, kind, len(q), 900))


@each_way
@pytest.mark.parametrize(("kind", "window"), [("raw", 128), ("raw", 300), ("compressed", 128), ("indices", 128)])
def test_the_models_shape_from_the_first_token(way, kind, window):
    q, kv, sinks = way.inputs(history=0, heads=64, dim=512)
    options = layer(way, kind, len(q), 0, 512) | {"window": window}
    way.check(q, kv, sinks, **options)
    counted = {"compressed": marks(way, len(options["compressed"]), 5, 512)} if kind != "raw" else {}
    way.check(q * 0, marks(way, len(kv), 0, 512), sinks, **options | counted)


@each_way
@pytest.mark.parametrize(("heads", "dim"), [(1, 64), (17, 96), (128, 128), (70, 200), (16, 320)])
def test_other_head_counts_and_widths(way, heads, dim):
    q, kv, _ = way.inputs(min(way.tokens, 300), heads=heads, dim=dim)
    way.check(q, kv, scale=0.2, slack=3, **layer(way, "indices", len(q), 900, dim))


@each_backend
@pytest.mark.parametrize(("heads", "dim"), [(1, 162), (3, 101), (8, 512), (70, 64)])
def test_queries_that_share_a_tile_and_a_key_that_only_some_of_them_may_see(way, heads, dim):
    q, kv, sinks = way.inputs(min(way.tokens, 300), heads=heads, dim=dim)
    if way.attend.keywords["backend"] == "hopper" and dim % 8:
        way = way._replace(attend=wb.prefill_attention)
    options = layer(way, "compressed", len(q), 900, dim) | {"window": 3}
    clean = way.check(q, kv, sinks, **options)
    kv[150 + 2, 0] = torch.nan
    out = way.attend(q, kv, sinks, **options)
    assert out[2:5].isnan().all() and torch.equal(out[:2], clean[:2]) and torch.equal(out[5:], clean[5:])


@each_way
@pytest.mark.parametrize("window", [0, 1, 17, 63, 64, 65, 128, 129, 200, 10**6])
def test_the_window_is_exact(way, window):
    q, kv, sinks = way.inputs(history=250)
    way.check(q * 0, marks(way, len(kv), 0), sinks, window=window)
    way.check(q, kv[250:], sinks, window=window)


@each_way
@pytest.mark.parametrize("count", [513, 1025, 4200])
@pytest.mark.parametrize("kind", ["raw", "compressed", "indices"])
def test_thousands_of_keys_are_all_counted(way, count, kind):
    q, rows = way.randn(3, 2, 512) * 0, marks(way, count, 0, 512)
    if kind == "raw":
        way.check(q, rows, window=0)
    else:
        listed = {"indices": torch.arange(count, device=way.device).flip(0).expand(3, -1)} if kind == "indices" else {}
        way.check(q, marks(way, 3, 7, 512), compressed=rows, ratio=2, position=2 * count - 3, **listed)


@each_way
@pytest.mark.parametrize(("tokens", "ratio"), [(11, 4), (3, 4), (4, 4), (5, 128)])
@pytest.mark.parametrize("spare", [0, 2])
def test_an_unfinished_group_is_not_visible(way, tokens, ratio, spare):
    q, kv, sinks = way.inputs(tokens, history=0)
    options = {"compressed": way.randn(tokens // ratio + spare, 64) + 9, "ratio": ratio}
    way.check(q * 0, kv, sinks, **options)
    way.check(q * 0, kv, sinks, **options, indices=torch.arange(5, device=way.device).expand(tokens, -1))


@each_way
def test_a_repeated_index_counts_twice(way):
    listed = torch.tensor([[5, 9, 5, -1, 5]], device=way.device)
    options = {"compressed": marks(way, 10, 0), "ratio": 1, "position": 20, "indices": listed}
    out = way.attend(way.randn(1, 1, 64) * 0, marks(way, 1, 30), **options)
    assert (out[0, 0, [5, 9, 30]].float() * 5).round().tolist() == [3, 1, 1] and out.count_nonzero() == 3


@each_way
@pytest.mark.parametrize(
    ("dtype", "index"), [(torch.int32, 2**31 - 1), (torch.int32, -(2**31)), (torch.int64, 2**32 + 1), (torch.int64, -1)]
)
def test_whole_tiles_of_indices_that_name_no_row(way, dtype, index):
    q, kv, sinks = way.inputs()
    options = layer(way, "indices and mask", len(q), 900)
    options["indices"] = options["indices"].to(dtype)
    options["indices"][:, :130] = options["indices"][::2] = index
    way.check(q, kv, sinks, **options)


@each_way
@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min, -1e30, -1e9, -1e4])
@pytest.mark.parametrize("window", [8, 128])
def test_whole_tiles_of_masked_keys(way, value, window):
    q, kv, sinks = way.inputs()
    options = layer(way, "mask", len(q), 900)
    options["mask"] = options["mask"].float()
    options["mask"][:, :130] = options["mask"][::2] = value
    way.check(q, kv, sinks, window=window, **options)


@each_kernel
@pytest.mark.parametrize("window", [8, 100])
@pytest.mark.parametrize("kind", ["compressed", "indices and mask"])
def test_rows_that_are_not_seen_may_hold_anything(way, kind, window):
    q, kv, sinks = way.inputs(9)
    options = layer(way, kind, 9, 900) | {"window": window}
    spoilt, rows = kv.clone(), options["compressed"].clone()
    spoilt[-1] = spoilt[: 151 - window] = rows[909 // 4 :] = torch.nan
    if kind != "compressed":
        options["indices"][options["indices"] == 0], options["mask"][:, 1], rows[:2] = -1, -torch.inf, torch.inf
    out = way.attend(q, spoilt, sinks, **options | {"compressed": rows})
    assert torch.equal(out[:-1], way.check(q, kv, sinks, **options)[:-1]) and out[-1].isnan().all()


@each_kernel
@pytest.mark.parametrize(("heads", "dim"), [(64, 512), (5, 200)])
@pytest.mark.parametrize("window", [100, 128, 192])
def test_wide_rows_that_come_in_whole_tiles_are_counted_and_end_where_they_should(way, heads, dim, window):
    for visible in 0, 1, 33, 97, 129, 230:
        q, kv, rows = way.randn(1, heads, dim) * 0, marks(way, 300, 0, dim), marks(way, 240, 7, dim)
        options = {"window": window, "compressed": rows, "ratio": 400, "position": 400 * visible + 299}
        clean = way.check(q, kv, **options)
        kv[:-window] = rows[visible:] = torch.nan
        assert torch.equal(way.attend(q, kv, **options), clean)


@each_way
@pytest.mark.parametrize("slope", [-0.3, 0.02, 0.3, 3])
def test_scores_that_rise_or_fall_from_tile_to_tile(way, slope):
    q, kv, sinks = way.inputs()
    options = layer(way, "compressed", len(q), 1500)
    q[..., 0], options["compressed"][:, 0] = 8, slope * torch.arange(len(options["compressed"]), device=way.device)
    way.check(q, kv, sinks, slack=10 + 100 * abs(slope), **options)


@each_way
def test_sinks_of_any_size_and_type(way):
    q, kv, _ = way.inputs()
    sinks = torch.tensor([-torch.inf, -1e4, 0, 8, 1e4], device=way.device)
    for dtype in torch.float32, way.dtype:
        assert not way.check(q, kv, sinks.to(dtype))[:, -1].any()


@each_kernel
@pytest.mark.parametrize("kind", ["raw", "compressed", "indices and mask"])
def test_a_prompt_in_chunks_that_end_anywhere(way, kind):
    count, window = (500, 128) if way.device == "cuda" else (21, 6)
    q, kv, sinks = way.inputs(count, history=0)
    options = layer(way, kind, count, 0) | {"window": window}
    whole, ends = way.check(q, kv, sinks, **options), [0, 1, 3, 10, count // 2 + 1, count - 1, count]
    for start, stop in itertools.pairwise(ends):
        part = options | {"position": start}
        if kind != "raw":  # only the rows that exist so far
            part["compressed"] = options["compressed"][: stop // 4]
        if "mask" in kind:
            part |= {"indices": options["indices"][start:stop], "mask": options["mask"][start:stop, : stop // 4]}
        for first in 0, max(start - window + 1, 0):
            out = way.attend(q[start:stop], kv[first:stop], sinks, **part)
            tolerance = {"rtol": 0, "atol": 0} if way.device == "cuda" else {}
            torch.testing.assert_close(out, whole[start:stop], **tolerance)


@each_way
def test_strided_views(way):
    count = way.tokens
    wide = way.randn(5, count, 2, 160)
    for q, kv in (
        (wide[:, :, 0, :64], way.randn(count + 9, 128)[:, 64:]),
        (wide[:, :, 1, 1:129:2], way.randn(64, count).T),
    ):
        options = {"compressed": way.randn(80, 67)[::2, 3:], "ratio": 4, "position": 100}
        options |= {"indices": way.indices(70, count, 40).T, "mask": way.randn(40).expand(count, -1)}
        inputs = q.transpose(0, 1), kv, way.randn(10)[::2]
        before = [x.clone() for x in inputs]
        way.check(*inputs, **options)
        assert all(map(torch.equal, inputs, before))
    way.check(wide[:1, :1, 0, :64].expand(count, 5, -1), kv[:1].expand(count, -1))


@each_backend
def test_no_tokens_no_heads_and_no_indices(way):
    for tokens, heads in (0, 5), (3, 0):
        assert way.attend(*way.inputs(tokens, heads=heads)).shape == (tokens, heads, 64)
    q, kv, sinks = way.inputs(3)
    out = way.attend(q, kv, sinks, **layer(way, "compressed", 3, 900), indices=way.indices(3, 0, 8))
    assert_right(out, q, kv, sinks)


@each_backend
def test_any_lengths(way):
    @settings(max_examples=12 if way.device == "cpu" else 60)
    @given(
        *(st.integers(*each) for each in ((1, way.tokens), (0, 300), (0, 999), (0, 300), (1, 9), (1, 200), (1, 200)))
    )
    def check(tokens, history, before, window, ratio, rows, listed):
        q, kv, sinks = way.inputs(tokens, history)
        options = {"window": window, "compressed": way.randn(rows, 64), "ratio": ratio, "position": history + before}
        way.check(q, kv, sinks, **options, indices=way.indices(tokens, listed, rows) if listed % 3 else None)

    check()


@each_gpu_backend
def test_more_than_two_to_the_31_values_and_no_memory_beside_the_result(way):
    count = 65_600
    q = torch.empty(count, 64, 512, device="cuda", dtype=way.dtype).normal_()
    kv, sinks, options = way.randn(count, 512), way.randn(64).float(), layer(way, "indices", count, 0, 512)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = way.attend(q, kv, sinks, **options)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    last = options | {"indices": options["indices"][-200:], "position": count - 200}
    assert_right(out[-200:], q[-200:], kv[-400:], sinks, **last)
    assert torch.equal(out, way.attend(q, kv, sinks, **options))
